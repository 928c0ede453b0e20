"""The scale of each input, and the ranges outside which its readings are out of range or implausible."""

from typing import NamedTuple, Self

import numpy as np

from fermsense.core.arrays import BoolArray, FloatArray

VALID_MARGIN = 0.1
"""A reading is in range up to this fraction of the training range outside it."""
PLAUSIBLE_MARGIN = 3.0
"""A reading that is more than this many training ranges outside it is treated as missing."""
OUTLIER_QUANTILES, OUTLIER_MARGIN = (0.002, 0.998), 10
"""A training reading is an outlier beyond these quantiles by more than this many times the distance between them."""


class InputRanges(NamedTuple):
    """Ranges are [2, inputs]: the lower and the upper limit. The other fields are [inputs]."""

    centre: FloatArray
    scale: FloatArray
    is_varying: BoolArray
    training_range: FloatArray
    """In the input's unit."""
    valid_range: FloatArray
    plausible_range: FloatArray
    """Both standardised."""

    @classmethod
    def fit(cls, readings: FloatArray, is_categorical: BoolArray) -> Self:
        """Return the ranges of the training `readings`, [rows, inputs], ignoring outliers."""
        readings = _mask_outliers(readings)
        minimum, maximum = np.nanmin(readings, axis=0), np.nanmax(readings, axis=0)
        is_varying = maximum - minimum > 1e-9 * abs(maximum)
        centre = np.nanmean(readings, axis=0)
        # An input that never varied is valid within one unit of this scale: 0.1% of its value.
        scale = np.where(is_varying, np.nanstd(readings, axis=0), np.maximum(1e-3 * abs(centre), 1e-9))

        training_range = np.stack([minimum, maximum])
        scaled_range = (training_range - centre) / scale
        widths = np.where(is_varying, scaled_range[1] - scaled_range[0], 1 / VALID_MARGIN)
        signed_widths = np.array([[-1.0], [1.0]]) * widths
        valid_range = scaled_range + signed_widths * np.where(is_categorical, 1e-6, VALID_MARGIN)
        plausible_range = scaled_range + signed_widths * PLAUSIBLE_MARGIN
        return cls(centre, scale, is_varying, training_range, valid_range, plausible_range)

    def standardise_readings(self, readings: FloatArray) -> FloatArray:
        """Return the training `readings`, [rows, inputs], standardised, with NaN for the outliers."""
        is_outlier = (readings < self.training_range[0]) | (readings > self.training_range[1])
        return np.where(is_outlier, np.nan, (readings - self.centre) / self.scale)


def is_saturated(scaled_readings: FloatArray, valid_range: FloatArray) -> BoolArray:
    """Return where `scaled_readings` are at or beyond either end of the training range, as for a stopped pump."""
    margin = (valid_range[1] - valid_range[0]) * (VALID_MARGIN / (1 + 2 * VALID_MARGIN) + 1e-6)
    is_at_limit: BoolArray = (scaled_readings <= valid_range[0] + margin) | (scaled_readings >= valid_range[1] - margin)
    return is_at_limit


def _mask_outliers(readings: FloatArray) -> FloatArray:
    """Return `readings` with NaN for rare extreme values, such as a logger's −9999. An empty column becomes zero."""
    readings = np.where(np.isnan(readings).all(axis=0), 0.0, readings)
    low, high = np.nanquantile(readings, OUTLIER_QUANTILES, axis=0)
    margin = np.where(high > low, OUTLIER_MARGIN * (high - low), np.inf)
    return np.where((readings < low - margin) | (readings > high + margin), np.nan, readings)
