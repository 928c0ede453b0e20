"""The substrate mass balance of a fed-batch.

    uptake = feed concentration × volume fed − substrate concentration × volume

This is the mass that the cells have consumed since inoculation, minus the initial charge. Unlike the substrate
concentration, it does not depend on the feed rate, as long as the cells are not short of substrate.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fermsense.core.arrays import BoolArray, FloatArray
from fermsense.features.input_statistics import InputStatistics
from fermsense.model.inference.lab_validation import MAX_MAGNITUDE
from fermsense.model.recipe import FeedConfig

PLAUSIBLE_RANGE_FACTOR = 2.0
"""A feed rate or a volume is a faulty reading if it is beyond the known range by this factor."""
NEGATIVE_RATE_TOLERANCE = 0.05
"""The noise of a stopped pump's rate, as a fraction of the largest plausible rate."""
TOTALISER_TOLERANCE = 0.02
"""The noise of a totaliser, as a fraction of its training range."""
MAX_INTERVAL_STEPS = 2.5
"""Feed readings further apart than both this many time steps and half the horizon have a gap between them."""


@dataclass(frozen=True)
class MassBalance:
    """The feed and the volume of one batch. Each array has a row for each row of readings."""

    feed: FeedConfig
    fed_volume: FloatArray
    volume: FloatArray
    """Both in the volume's unit."""
    gap_mask: BoolArray
    """The rows that follow an interval in which an unknown volume was fed."""
    valid_mask: BoolArray
    """[rows, feed.tags]: where a reading is present and plausible."""

    @classmethod
    def from_readings(
        cls,
        feed: FeedConfig,
        horizon_h: float,
        input_names: list[str],
        statistics: InputStatistics,
        time_h: FloatArray,
        readings: FloatArray,
    ) -> Self:
        """Build the balance from `readings` [rows, inputs] in time order. The inputs have these `statistics`."""
        feed_column = input_names.index(feed.tag)
        max_interval_h = max(horizon_h / 2, MAX_INTERVAL_STEPS * statistics.step_h)
        fed_volume, gap_mask, is_feed_valid = _integrate_feed(
            feed, time_h, readings[:, feed_column], statistics.training_range[:, feed_column], max_interval_h
        )
        if not isinstance(feed.volume, str):
            return cls(feed, fed_volume, feed.volume + fed_volume, gap_mask, is_feed_valid[:, None])

        volume_column = input_names.index(feed.volume)
        volume, is_volume_valid = _interpolate_volume(
            time_h, readings[:, volume_column], statistics.training_range[:, volume_column], fed_volume
        )
        return cls(feed, fed_volume, volume, gap_mask, np.column_stack([is_feed_valid, is_volume_valid]))

    def compute_uptake(self, substrate: FloatArray) -> FloatArray:
        """Return the uptake [rows], a mass, at the concentrations `substrate` [rows]. It is NaN where they are."""
        substrate_mass = np.clip(substrate, -MAX_MAGNITUDE, MAX_MAGNITUDE) * self.volume
        return self.feed.concentration * self.fed_volume - substrate_mass


def compute_feed_volume(
    remaining_mass: FloatArray, volume: float, concentration: float, set_point: float
) -> FloatArray:
    """Return the volume of feed at `concentration` that brings `remaining_mass` in `volume` to `set_point`."""
    return (set_point * volume - remaining_mass) / (concentration - set_point)


def _integrate_feed(
    feed: FeedConfig, time_h: FloatArray, values: FloatArray, training_range: FloatArray, max_interval_h: float
) -> tuple[FloatArray, BoolArray, BoolArray]:
    """Return the volume fed, the gap mask and the valid mask, each [rows], from the feed tag's `values`."""
    training_min, training_max = training_range
    max_rate = PLAUSIBLE_RANGE_FACTOR * max(feed.limits[1], training_max if feed.rate else 0.0)
    is_valid = abs(values) < MAX_MAGNITUDE
    if feed.rate:
        is_valid &= (values > -NEGATIVE_RATE_TOLERANCE * max_rate) & (values <= max_rate)
    valid_rows = np.flatnonzero(is_valid)
    intervals_h = np.diff(time_h[valid_rows], prepend=0.0)
    is_long_interval = intervals_h > max_interval_h

    if feed.rate:
        # A pump is set just after one reading, so the next reading shows the rate between the two.
        increments, is_unknown = values[valid_rows] * intervals_h, is_long_interval
    else:
        tolerance = TOTALISER_TOLERANCE * (training_max - training_min)
        increments, is_unknown = _compute_totaliser_increments(values[valid_rows], max_rate * intervals_h, tolerance)
        # A totaliser counts through a long interval, but its value at inoculation is unknown after a late start.
        is_unknown[:1] = is_long_interval[:1]
    fed_total = np.interp(time_h, np.r_[0.0, time_h[valid_rows]], np.r_[0.0, np.cumsum(increments)])

    # A row belongs to the interval that ends at the next valid reading. The interval after the last one is unknown.
    interval_indices = np.searchsorted(valid_rows, np.arange(len(time_h)))
    gap_mask = np.append(is_unknown, True)[interval_indices]
    return fed_total * (feed.scale or 1.0), gap_mask, is_valid


def _compute_totaliser_increments(
    totals: FloatArray, max_increments: FloatArray, tolerance: float
) -> tuple[FloatArray, BoolArray]:
    """Return a totaliser's increment before each reading, and where it is impossible and so counted as zero."""
    increments = np.diff(totals, prepend=totals[:1])
    is_reset = (increments < -tolerance) & (totals < -increments)
    increments = np.where(is_reset, totals, increments)
    is_impossible = (increments < -tolerance) | (increments > max_increments + tolerance)
    return np.where(is_impossible, 0.0, increments), is_impossible


def _interpolate_volume(
    time_h: FloatArray, values: FloatArray, training_range: FloatArray, fed_volume: FloatArray
) -> tuple[FloatArray, BoolArray]:
    """Return the volume and the valid mask, each [rows], from the volume tag's `values`."""
    training_min, training_max = training_range
    is_valid = values > max(training_min, 0.0) / PLAUSIBLE_RANGE_FACTOR
    is_valid &= values < training_max * PLAUSIBLE_RANGE_FACTOR
    if not is_valid.any():
        return np.full(len(time_h), np.nan), is_valid
    # Between its readings, the volume still rises with the feed.
    volume_without_feed = np.interp(time_h, time_h[is_valid], (values - fed_volume)[is_valid])
    return volume_without_feed + fed_volume, is_valid
