"""Excludes invalid lab results from training data, where the validator's envelope must come from the same data.

The envelope starts as the median curve. A batch joins it only when all its results pass, so invalid batches never
admit each other, while a real spread between batches is admitted step by step.
"""

import logging
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import numpy as np

from fermsense.core.arrays import BoolArray, FloatArray, IntArray
from fermsense.features.batches import TrainingBatch
from fermsense.model.inference.lab_validation import (
    ISSUE_DESCRIPTIONS,
    MAX_AGE_FACTOR,
    NOISE_FRACTION,
    SLIP_FACTOR,
    LabIssue,
    LabValidator,
)
from fermsense.model.recipe import Recipe
from fermsense.model.summary import ExcludedLabResult

AGE_COUNT = 100
MIN_SHAPE_RESULTS = 3
MIN_NOISE_RESULTS = 6
MIN_SIGNAL_AUTOCORRELATION = 0.4
"""Results whose ranks have a lower lag-1 autocorrelation are noise."""
MAX_MAGNITUDE = 1e100
"""Results are clipped to this, so that their squares do not overflow."""
MAX_SHAPE_ERROR = 0.35
"""The relative RMS difference up to which a rescaled batch has the shape of the median curve."""
RUN_FACTOR = 10**0.5
"""Next to an invalid result, one this far outside the envelope is nearer to a tenfold error than to none."""

logger = logging.getLogger("fermsense.model")


class TargetSeries(NamedTuple):
    """One target's results in one batch, in time order and without NaN."""

    time_h: FloatArray
    values: FloatArray


def exclude_invalid_results(
    batches: list[TrainingBatch], confirmed_masks: list[BoolArray], recipe: Recipe, is_sensor: BoolArray
) -> tuple[list[TrainingBatch], list[ExcludedLabResult]]:
    """Return the batches without their invalid results or rows at impossible times, and the excluded results.

    Each of `confirmed_masks` is shaped like its batch's results. `is_sensor` marks the inputs that are not constants.
    """
    if not batches:
        return [], []
    duration_h = float(np.median([batch.time_h[-1] for batch in batches]))
    row_masks = [
        _find_possible_times(batch, is_sensor, duration_h) | is_confirmed.any(axis=1)
        for batch, is_confirmed in zip(batches, confirmed_masks, strict=True)
    ]
    issues = _validate_batches(batches, row_masks, recipe)

    valid_batches, excluded_results = [], []
    for batch, batch_issues, is_confirmed, rows in zip(batches, issues, confirmed_masks, row_masks, strict=True):
        is_excluded = (batch_issues != LabIssue.NONE) & ~is_confirmed
        excluded_results += [
            ExcludedLabResult(
                batch=batch.name,
                time_h=batch.time_h[row],
                target=recipe.targets[column],
                lab=batch.results[row, column],
                reason=ISSUE_DESCRIPTIONS[LabIssue(batch_issues[row, column])],
            )
            for column, row in np.argwhere(is_excluded.T)
        ]
        results = np.where(is_excluded, np.nan, batch.results)
        if rows.all():
            valid_batches.append(replace(batch, results=results))
        elif rows.any():
            valid_batches.append(
                replace(batch, time_h=batch.time_h[rows], readings=batch.readings[rows], results=results[rows])
            )
    for group in group_excluded_results(excluded_results):
        description = describe_excluded_results(group)
        logger.warning("%s To train on it, add it to `confirm_results`.", description, extra={"lab_results": group})
    return valid_batches, excluded_results


def group_excluded_results(results: list[ExcludedLabResult]) -> list[list[ExcludedLabResult]]:
    """Return one list for each batch and target."""
    return [list(group) for _, group in groupby(results, lambda result: (result.batch, result.target))]


def describe_excluded_results(group: list[ExcludedLabResult]) -> str:
    """Return a warning for the excluded results of one batch and target."""
    first = group[0]
    text = f"{first.target} {first.lab:g} in batch {first.batch!r} at {first.time_h:g} h {first.reason}."
    remainder = f" and {len(group) - 1} more of this batch, up to {group[-1].time_h:g} h" if len(group) > 1 else ""
    return f"{text} Training excluded it{remainder}."


def _find_possible_times(batch: TrainingBatch, is_sensor: BoolArray, duration_h: float) -> BoolArray:
    """Return [rows]: the rows that are not far beyond both the last reading and the median `duration_h`."""
    reading_times_h = batch.time_h[~np.isnan(batch.readings[:, is_sensor]).all(axis=1)]
    # A reading after a gap that is longer than a whole batch has a mistyped time.
    gap_indices = np.flatnonzero(np.diff(reading_times_h) > MAX_AGE_FACTOR * duration_h)
    last_reading_h = float(reading_times_h[gap_indices[0]] if len(gap_indices) else reading_times_h.max(initial=0.0))
    return batch.time_h <= MAX_AGE_FACTOR * max(last_reading_h, duration_h)


def _validate_batches(batches: list[TrainingBatch], row_masks: list[BoolArray], recipe: Recipe) -> list[IntArray]:
    """Return each batch's `LabIssue`s [rows, targets]. A result outside `row_masks` has an impossible time."""
    issues = [np.where(np.isnan(batch.results), LabIssue.NONE, LabIssue.IMPOSSIBLE_TIME) for batch in batches]
    for column, target in enumerate(recipe.targets):
        masks = [rows & ~np.isnan(batch.results[:, column]) for batch, rows in zip(batches, row_masks, strict=True)]
        series_by_batch = {
            index: TargetSeries(batch.time_h[mask], batch.results[mask, column])
            for index, (batch, mask) in enumerate(zip(batches, masks, strict=True))
            if mask.any()
        }
        target_issues = _validate_target(list(series_by_batch.values()), recipe.bounds.get(target))
        for index, series_issues in zip(series_by_batch, target_issues, strict=True):
            issues[index][masks[index], column] = series_issues
    return issues


def _validate_target(series: list[TargetSeries], declared_bounds: tuple[float, float] | None) -> list[IntArray]:
    """Return the `LabIssue` of each result in `series`."""
    issues = [np.zeros(len(values), np.intp) for _, values in series]
    if len(series) < 2:
        return issues
    series = [TargetSeries(time_h, np.clip(values, -MAX_MAGNITUDE, MAX_MAGNITUDE)) for time_h, values in series]
    ages_h = np.linspace(0, max(time_h[-1] for time_h, _ in series), AGE_COUNT)
    curves = np.array([np.interp(ages_h, time_h, values) for time_h, values in series])
    has_signal = np.array([_has_signal(values) for _, values in series])
    median = _compute_median_curve(curves[has_signal] if has_signal.any() else curves)
    if not median.any():
        return issues
    bounds = np.array(_select_bounds(series, median, declared_bounds))
    levels = np.array([_compute_level(values, np.interp(time_h, ages_h, median)) for time_h, values in series])

    is_trusted = np.zeros(len(series), bool)
    while True:
        trusted_curves = np.vstack([median, curves[is_trusted]])
        trusted_values = np.concatenate([median, *(series[index].values for index in np.flatnonzero(is_trusted))])
        envelope = _Envelope(ages_h, trusted_curves, trusted_values, np.r_[1.0, levels[is_trusted]], bounds)
        for index in np.flatnonzero(~is_trusted):
            issues[index] = envelope.validate_series(series[index], levels[index])
        is_valid = np.array([not series_issues.any() for series_issues in issues])
        if (is_valid == is_trusted).all():
            return issues
        is_trusted = is_valid


class _Envelope:
    """The range of one target in the trusted batches: their `curves` [batches, ages], `values` and `levels`."""

    def __init__(
        self, ages_h: FloatArray, curves: FloatArray, values: FloatArray, levels: FloatArray, bounds: FloatArray
    ) -> None:
        self.ages_h = ages_h
        self.low, self.high = curves.min(axis=0), curves.max(axis=0)
        self.max_value = values.max()
        self.min_level, self.max_level = np.nanmin(levels), np.nanmax(levels)
        value_range = np.array([values.min(), self.max_value])
        self.validator = LabValidator.from_envelope(
            [""], ages_h, self.low[:, None], self.high[:, None], value_range[:, None], bounds[:, None]
        )

    def validate_series(self, series: TargetSeries, level: float) -> IntArray:
        """Return the `LabIssue` of each result. `level` is the batch's scale relative to the median curve, or NaN."""
        time_h, values = series
        issues = self.validator.validate_results(time_h, values[:, None])[:, 0]
        is_above = values > RUN_FACTOR * np.interp(time_h, self.ages_h, self.high)
        is_below = values < np.interp(time_h, self.ages_h, self.low) / RUN_FACTOR
        is_spike = is_above & (values > self.max_value) & _find_spikes(values)
        issues = np.maximum(issues, is_spike * LabIssue.TOO_LARGE)
        issues = _extend_runs(issues, LabIssue.TOO_LARGE, is_above & (values > 0))
        issues = _extend_runs(issues, LabIssue.TOO_SMALL, is_below & (values > 0))
        is_collapsed = _find_collapsed(values, np.interp(time_h, self.ages_h, self.validator.min_value[:, 0]))
        issues = np.maximum(issues, is_collapsed * LabIssue.TOO_SMALL)
        if level > SLIP_FACTOR * self.max_level:
            issues = np.maximum(issues, LabIssue.TOO_LARGE)
        elif level < self.min_level / SLIP_FACTOR:
            issues = np.maximum(issues, LabIssue.TOO_SMALL)
        return issues


def _extend_runs(issues: IntArray, issue: LabIssue, is_deviating: BoolArray) -> IntArray:
    """Return `issues`, with `issue` for every run of consecutive deviating results in which one already has it."""
    run_ids = np.cumsum(~is_deviating)
    is_in_run = is_deviating & np.isin(run_ids, run_ids[is_deviating & (issues == issue)])
    extended: IntArray = np.maximum(issues, is_in_run * issue)
    return extended


def _find_spikes(values: FloatArray) -> BoolArray:
    """Return where a result is over `SLIP_FACTOR` times both of its neighbours, and those are not zero."""
    padded = np.pad(values, 1, "reflect")
    larger_neighbour = np.maximum(padded[:-2], padded[2:])
    smaller_neighbour = np.minimum(padded[:-2], padded[2:])
    is_spike: BoolArray = (values > SLIP_FACTOR * larger_neighbour) & (smaller_neighbour > 0)
    return is_spike


def _find_collapsed(values: FloatArray, min_values: FloatArray) -> BoolArray:
    """Return where a result is near zero after its batch produced, which the stateless validator cannot know."""
    produced = np.maximum.accumulate(np.where((min_values > 0) & (values > min_values), values, 0.0))
    is_collapsed: BoolArray = (values > 0) & (values < min_values) & (values < produced / SLIP_FACTOR**2)
    return is_collapsed


def _compute_median_curve(curves: FloatArray) -> FloatArray:
    """Return the median of `curves` [batches, ages]. Of two middle values it is the one nearer zero, never a mean."""
    middle = np.sort(curves, axis=0)[[(len(curves) - 1) // 2, len(curves) // 2]]
    median: FloatArray = np.where(abs(middle[0]) <= abs(middle[1]), middle[0], middle[1])
    return median


def _has_signal(values: FloatArray) -> bool:
    """Return False for zeros or for uncorrelated noise around zero, as in a batch that does not produce."""
    if len(values) < MIN_NOISE_RESULTS or values.min() > np.median(values) / 2 > 0:
        return bool(values.any())
    ranks = np.searchsorted(np.sort(values), values)
    deviations = ranks - ranks.mean()
    return bool(deviations[1:] @ deviations[:-1] > MIN_SIGNAL_AUTOCORRELATION * (deviations @ deviations))


def _select_bounds(
    series: list[TargetSeries], median: FloatArray, declared: tuple[float, float] | None
) -> tuple[float, float]:
    """Return the declared bounds, or else zero as the lower bound unless several distinct results are negative."""
    peak = abs(median).max()
    if declared:
        # Bounds that most batches violate are an error in the recipe, which `build_dataset` reports.
        is_violated = abs(median - np.clip(median, *declared)).max() > NOISE_FRACTION * peak
        return (-np.inf, np.inf) if is_violated else declared
    values = np.unique(np.concatenate([values for _, values in series]))
    negative_count = np.count_nonzero((values < -NOISE_FRACTION * peak) & (values > -SLIP_FACTOR * peak))
    is_signed = negative_count >= MIN_SHAPE_RESULTS or median.min() < -NOISE_FRACTION * peak
    return (-np.inf if is_signed else 0.0), np.inf


def _compute_level(values: FloatArray, expected: FloatArray) -> float:
    """Return the factor that scales `expected` to `values`, or NaN if they differ in shape."""
    is_sizeable = abs(expected) > NOISE_FRACTION * abs(expected).max()
    if is_sizeable.sum() < MIN_SHAPE_RESULTS:
        return np.nan
    level = float(np.median(values[is_sizeable] / expected[is_sizeable]))
    has_same_shape = np.linalg.norm(values - level * expected) < MAX_SHAPE_ERROR * level * np.linalg.norm(expected)
    return level if has_same_shape else np.nan
