"""Min-max downsampling of time series, which preserves spikes, gaps and flagged spans."""

import numpy as np

from fermsense.core.arrays import BoolArray, FloatArray, IntArray

BUCKET_COUNT = 400
"""About one bucket for every two pixels of a chart's width."""
MIN_GAP_STEPS = 3
"""A gap is longer than this many median steps, so that a uniformly sparse series has none."""

type TimeSpan = tuple[float, float]
type Curve = dict[str, list[float]]


class TimeBuckets:
    """Ascending times, divided into buckets of equal duration. In a short series, each row is a bucket."""

    def __init__(self, time_h: FloatArray) -> None:
        self.time_h = time_h
        self.start_rows: IntArray = np.arange(len(time_h))
        if len(time_h) > 2 * BUCKET_COUNT:
            start_times_h = np.linspace(time_h[0], time_h[-1], BUCKET_COUNT, endpoint=False)
            self.start_rows = np.unique(np.searchsorted(time_h, start_times_h))
        self._row_counts = np.diff(self.start_rows, append=len(time_h))

    def find_minimum_rows(self, values: FloatArray) -> IntArray:
        """Return the row of each bucket's minimum, or its first row if all its `values` are NaN."""
        minima = np.fmin.reduceat(values, self.start_rows)
        is_minimum = values == minima.repeat(self._row_counts)
        is_minimum[self.start_rows[np.isnan(minima)]] = True
        rows = np.flatnonzero(is_minimum)
        return rows[np.searchsorted(rows, self.start_rows)]

    def downsample_columns(self, columns: dict[str, FloatArray], gap_h: float) -> Curve:
        """Return `time_h` and `columns` at each bucket's minima and maxima, with NaN in gaps longer than `gap_h`."""
        if not len(self.time_h):
            return {name: [] for name in ("time_h", *columns)}
        gap_rows = self._find_gap_rows(gap_h)
        end_rows = [0, len(self.time_h) - 1]
        extreme_rows = [self.find_minimum_rows(sign * values) for values in columns.values() for sign in (1, -1)]
        rows = np.unique(np.concatenate([end_rows, gap_rows, gap_rows + 1, *extreme_rows]))

        gap_indices = np.searchsorted(rows, gap_rows) + 1
        curve = {"time_h": np.insert(self.time_h[rows], gap_indices, self.time_h[gap_rows]).tolist()}
        for name, values in columns.items():
            curve[name] = np.insert(values[rows], gap_indices, np.nan).tolist()
        return curve

    def find_spans(self, mask: BoolArray) -> list[TimeSpan]:
        """Return the times from each run of True in `mask` to the next row. Runs within one bucket are merged."""
        rows = np.flatnonzero(mask)
        if not len(rows):
            return []
        bucket_indices = np.searchsorted(self.start_rows, rows, "right")
        run_ends = np.flatnonzero((np.diff(rows) > 1) & (np.diff(bucket_indices) > 0))
        start_rows = rows[np.r_[0, run_ends + 1]]
        stop_rows = np.minimum(rows[np.r_[run_ends, -1]] + 1, len(mask) - 1)
        return list(zip(self.time_h[start_rows].tolist(), self.time_h[stop_rows].tolist(), strict=True))

    def _find_gap_rows(self, gap_h: float) -> IntArray:
        """Return the last row before each gap that separates two buckets."""
        steps_h = np.diff(self.time_h)
        median_step_h = float(np.median(steps_h)) if len(steps_h) else 0.0
        rows = np.flatnonzero(steps_h > max(gap_h, MIN_GAP_STEPS * median_step_h))
        return np.intersect1d(rows, self.start_rows - 1)


def merge_spans(spans: list[TimeSpan]) -> list[TimeSpan]:
    """Return `spans` in ascending order, with those that overlap or touch merged."""
    merged: list[TimeSpan] = []
    for start_h, end_h in sorted(spans):
        if merged and start_h <= merged[-1][1]:
            previous_start_h, previous_end_h = merged[-1]
            merged[-1] = (previous_start_h, max(previous_end_h, end_h))
        else:
            merged.append((start_h, end_h))
    return merged
