"""The meaning of each column of a feature matrix."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fermsense.core.arrays import BoolArray, FloatArray, IntArray

TIME_COLUMN_COUNT = 4
"""Every row begins with the age, the constant 1, the standardised age and the standardised square root of the age."""
INTERCEPT_COLUMN = np.array([1])
TIME_COLUMN = np.array([2])
SQRT_TIME_COLUMN = np.array([3])


@dataclass(frozen=True)
class FeatureLayout:
    """Column indices. The time columns come first, then the stateless columns, then those that need batch history."""

    reading_columns: IntArray
    """The current readings and the batch constants."""
    integral_columns: IntArray
    """The running integral of each sensor."""
    moving_average_columns: IntArray
    """The moving average of each sensor."""
    rate_columns: IntArray
    """[sensors, basis functions]: running integrals of functions of each sensor, which can represent a rate."""
    trend_columns: IntArray
    """[sensors, basis functions]: running integrals of each sensor times a function of age, for a time-varying rate."""
    input_indices: IntArray
    """[features]: the input from which each column is computed, or −1 for none."""

    @property
    def stateless_column_count(self) -> int:
        """The number of leading columns that need no batch history."""
        return int(self.reading_columns.max(initial=TIME_COLUMN_COUNT - 1)) + 1

    def select_inputs(self, input_mask: BoolArray) -> Self:
        """Return the layout without the columns of the inputs that are False in `input_mask` [inputs]."""
        is_selected = np.append(input_mask, True)[self.input_indices]  # Index −1 reads the appended value.
        return replace(
            self,
            reading_columns=self.reading_columns[is_selected[self.reading_columns]],
            integral_columns=self.integral_columns[is_selected[self.integral_columns]],
            moving_average_columns=self.moving_average_columns[is_selected[self.moving_average_columns]],
            rate_columns=self.rate_columns[is_selected[self.rate_columns[:, 0]]],
            trend_columns=self.trend_columns[is_selected[self.trend_columns[:, 0]]],
        )

    def add_reading_columns(self, count: int) -> Self:
        """Return the layout after `insert_reading_columns` has inserted `count` columns."""
        return replace(
            self,
            reading_columns=np.r_[TIME_COLUMN_COUNT + np.arange(count), self.reading_columns + count],
            integral_columns=self.integral_columns + count,
            moving_average_columns=self.moving_average_columns + count,
            rate_columns=self.rate_columns + count,
            trend_columns=self.trend_columns + count,
            input_indices=np.insert(self.input_indices, [TIME_COLUMN_COUNT] * count, -1),
        )


def insert_reading_columns(x: FloatArray, readings: FloatArray) -> FloatArray:
    """Return `x` [rows, features] with `readings` [rows, count] inserted after the time columns."""
    return np.hstack([x[:, :TIME_COLUMN_COUNT], readings, x[:, TIME_COLUMN_COUNT:]])
