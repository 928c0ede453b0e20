"""Fits the limits beyond which a sensor is faulty. Readings are standardised, and each limit is [inputs]."""

from typing import NamedTuple

import numpy as np

from fermsense.core.arrays import BoolArray, FloatArray
from fermsense.features.input_ranges import is_saturated
from fermsense.features.reference_profile import STAGE_COUNT, ReferenceProfile, compute_stages
from fermsense.methods.cross_validation import assign_contiguous_folds
from fermsense.methods.partition import select_evenly_spaced

LIMIT_MARGIN = 1.5
"""A limit is this multiple of the jump, gap or missing duration in training. Flat periods get twice the margin."""
BATCH_QUANTILE = 0.9
"""Of the batches' largest jumps, gaps and flat periods, so that a fault in one batch does not set the limit."""
MAX_ANOMALY_BATCH_COUNT = 60
ANOMALY_QUANTILE, ANOMALY_MARGIN, MIN_ANOMALY_LIMIT = 0.99, 1.1, 3.5
"""The anomaly limit is this margin over that quantile of the held-out scores, and at least the minimum."""


class ScaledBatch(NamedTuple):
    time_h: FloatArray
    readings: FloatArray
    """[rows, inputs], with NaN for a missing reading or an outlier."""


def is_expected_constant(
    scaled_readings: FloatArray, residuals: FloatArray, set_point_tolerance: FloatArray, valid_range: FloatArray
) -> BoolArray:
    """Return where an unchanged reading is normal, [rows, inputs]: at its set point, or at either end of its range."""
    is_normal: BoolArray = (abs(residuals) <= set_point_tolerance) | is_saturated(scaled_readings, valid_range)
    return is_normal


def fit_set_point_tolerance(resampled_readings: FloatArray) -> FloatArray:
    """Return the largest residual at which an input is at its set point, [stages, inputs], or −1 if it has none.

    An input has a set point in a stage where its spread over all batches is comparable to its noise.
    `resampled_readings` is [batches, steps, inputs].
    """
    _, step_count, input_count = resampled_readings.shape
    tolerance = np.full((STAGE_COUNT, input_count), -1.0)
    stages = compute_stages(step_count)
    for stage in range(STAGE_COUNT):
        pooled = np.ma.masked_invalid(resampled_readings[:, abs(stages - stage) <= 1])
        if pooled.shape[1] <= 2:
            continue
        rows = pooled.reshape(-1, input_count)
        spread = np.ma.median(abs(rows - np.ma.median(rows, axis=0)), axis=0).filled(np.inf)
        # A second difference removes the trend, and has six times the variance of white noise.
        second_differences = np.ma.diff(pooled, 2, axis=1).reshape(-1, input_count)
        noise = np.ma.median(abs(second_differences), axis=0).filled(0) / np.sqrt(6)
        tolerance[stage] = np.where(spread <= 3 * noise + 0.02, 4 * spread + 0.05, -1.0)
    return tolerance


def fit_max_anomaly_score(resampled_readings: FloatArray) -> FloatArray:
    """Return the limit of the anomaly score, by cross-validation on `resampled_readings`, [batches, steps, inputs]."""
    batches = resampled_readings[select_evenly_spaced(len(resampled_readings), MAX_ANOMALY_BATCH_COUNT)]
    folds = assign_contiguous_folds(np.arange(len(batches)))
    held_out_scores = []
    for fold in np.unique(folds):
        profile = ReferenceProfile.fit(batches[folds != fold])
        for readings in batches[folds == fold]:
            step_indices = np.flatnonzero(~np.isnan(readings).all(axis=1))
            mean, stages = profile.interpolate_mean(step_indices.astype(float))
            residuals = profile.impute_residuals(readings[step_indices] - mean, stages)
            held_out_scores.append(profile.compute_anomaly_scores(residuals, stages))
    quantiles = np.quantile(np.concatenate(held_out_scores), ANOMALY_QUANTILE, axis=0)
    return np.maximum(ANOMALY_MARGIN * quantiles, MIN_ANOMALY_LIMIT)


def fit_max_jump(resampled_readings: FloatArray) -> FloatArray:
    """Return the limit of the change in one time step. `resampled_readings` is [batches, steps, inputs]."""
    largest_jumps = np.nan_to_num(abs(np.diff(resampled_readings, axis=1))).max(axis=1)
    return LIMIT_MARGIN * np.quantile(largest_jumps, BATCH_QUANTILE, axis=0) + 0.05


def fit_max_frozen_h(
    batches: list[ScaledBatch],
    profile: ReferenceProfile,
    set_point_tolerance: FloatArray,
    valid_range: FloatArray,
    step_h: float,
    typical_duration_h: float,
) -> FloatArray:
    """Return how long a reading may stay unchanged where it is not expected to be constant."""
    longest_flat_h = []
    for time_h, readings in batches:
        mean, stages = profile.interpolate_mean(time_h / step_h)
        is_live = np.diff(readings, axis=0, prepend=np.nan) != 0
        is_live |= is_expected_constant(readings, readings - mean, set_point_tolerance[stages], valid_range)
        last_change_h = np.maximum.accumulate(np.where(is_live, time_h[:, None], 0), axis=0)
        longest_flat_h.append((time_h[:, None] - last_change_h).max(axis=0))
    limit_h = 2 * LIMIT_MARGIN * np.quantile(longest_flat_h, BATCH_QUANTILE, axis=0)
    min_limit_h = max(2.5 * step_h, 0.02 * typical_duration_h)
    # A set point that differs only between batches cannot freeze.
    changes_in_batch = np.any([np.fmax.reduce(readings) > np.fmin.reduce(readings) for _, readings in batches], axis=0)
    return np.where(changes_in_batch, np.maximum(limit_h, min_limit_h), np.inf)


def fit_max_fault_duration_h(batches: list[ScaledBatch], typical_duration_h: float) -> FloatArray:
    """Return the total time in a batch that an input may be missing or faulty before its history is incomplete."""
    missing_h = [np.diff(time_h) @ np.isnan(readings[1:]) for time_h, readings in batches]
    limit_h: FloatArray = LIMIT_MARGIN * np.quantile(missing_h, BATCH_QUANTILE, axis=0) + 0.05 * typical_duration_h
    return limit_h


def fit_logger_startup_h(batches: list[ScaledBatch], typical_duration_h: float) -> float:
    """Return the median age by which every input has a reading, limited to 2% of a typical batch."""
    startup_h = []
    for time_h, readings in batches:
        first_rows = (~np.isnan(readings)).argmax(axis=0)
        startup_h.append(time_h[first_rows.max()])
    return min(float(np.median(startup_h)), 0.02 * typical_duration_h)
