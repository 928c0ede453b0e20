"""Finds outlying lab results and batches in the residuals of held-out estimates.

The estimates use the sensors only, so they are independent of the batch's lab results.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from fermsense.core.arrays import BoolArray, FloatArray
from fermsense.model.summary import HeldOutBatch

OUTLIER_THRESHOLD = 2.0
"""In half-widths of the interval. Gaussian noise exceeds it once in thousands of results."""
ENDPOINT_OUTLIER_THRESHOLD = 4.0
"""For the first and last results, whose single neighbour cannot distinguish an outlier from a change of trend."""
OUTLIER_RMSE_RATIO = 2.5
"""An outlier batch's RMSE exceeds this multiple of the other batches' median RMSE."""
MIN_BATCH_COUNT = 4
MIN_RESULT_COUNT = 3


@dataclass(frozen=True)
class Residuals:
    """The lab results and estimates of one target in one held-out batch. Each array is [lab results]."""

    batch: str
    time_h: FloatArray
    lab: FloatArray
    estimate: FloatArray
    low: FloatArray
    high: FloatArray

    @classmethod
    def from_held_out(cls, held_out: HeldOutBatch) -> Self:
        curve = held_out.estimates["sensors"]
        series = np.array([held_out.time_h, held_out.lab, curve.value, curve.low, curve.high], dtype=float)
        is_complete = ~np.isnan(series).any(axis=0)
        return cls(held_out.batch, *series[:, is_complete])

    def detect_outliers(self) -> BoolArray:
        """Return a mask of the lab results that are far from both the estimate and the neighbouring results.

        A drifting batch shifts the neighbours too, and a sensor spike shifts only the estimate, so neither is flagged.
        """
        if len(self.lab) < MIN_RESULT_COUNT:
            return np.zeros(len(self.lab), dtype=bool)
        residuals = self.lab - self.estimate
        signs = np.sign(residuals)
        previous_residuals, next_residuals = _get_neighbours(residuals)
        neighbour_distances = np.minimum(signs * (residuals - previous_residuals), signs * (residuals - next_residuals))
        distances = np.minimum(abs(residuals), neighbour_distances)

        thresholds = np.full(len(residuals), OUTLIER_THRESHOLD)
        thresholds[[0, -1]] = ENDPOINT_OUTLIER_THRESHOLD
        half_widths = np.maximum(self.high - self.estimate, self.estimate - self.low)
        lab_deviations = signs * (self.lab - self._interpolate_neighbours())
        is_outlier: BoolArray = (distances > thresholds * half_widths) & (lab_deviations > distances / 2)
        return is_outlier

    def _interpolate_neighbours(self) -> FloatArray:
        """Return, for each lab result, the linear interpolation between the previous and the next one."""
        previous_time_h, next_time_h = _get_neighbours(self.time_h)
        previous_lab, next_lab = _get_neighbours(self.lab)
        span_h = next_time_h - previous_time_h
        fractions = np.divide(self.time_h - previous_time_h, span_h, out=np.zeros_like(span_h), where=span_h != 0)
        interpolated: FloatArray = previous_lab + fractions * (next_lab - previous_lab)
        return interpolated


def _get_neighbours(values: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return each element's predecessor and successor. At either end, the only neighbour is used for both."""
    padded = np.pad(values, 1, "reflect")
    return padded[:-2], padded[2:]


@dataclass(frozen=True)
class OutlierBatch:
    batch: str
    rmse: float
    reference_rmse: float
    """The median RMSE of the other batches."""
    bias: float
    """The mean of lab result minus estimate."""


def find_outlier_batches(batches: Sequence[Residuals]) -> list[OutlierBatch]:
    """Return the batches whose RMSE, without outlying lab results, is far above the other batches'."""
    errors_by_batch = {}
    for residuals in batches:
        errors = (residuals.lab - residuals.estimate)[~residuals.detect_outliers()]
        if len(errors) >= MIN_RESULT_COUNT:
            errors_by_batch[residuals.batch] = errors
    if len(errors_by_batch) < MIN_BATCH_COUNT:
        return []

    rmses = [float(np.sqrt(np.mean(errors**2))) for errors in errors_by_batch.values()]
    outliers = []
    for index, (batch_name, errors) in enumerate(errors_by_batch.items()):
        reference_rmse = float(np.median(np.delete(rmses, index)))
        if rmses[index] > OUTLIER_RMSE_RATIO * reference_rmse:
            outliers.append(OutlierBatch(batch_name, rmses[index], reference_rmse, float(errors.mean())))
    return outliers
