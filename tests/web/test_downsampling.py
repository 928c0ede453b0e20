import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from fermsense.web.downsampling import BUCKET_COUNT, TimeBuckets, merge_spans


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.sampled_from([1, 2, 50, 800, 801, 20_000]), st.sampled_from([0, 0.3, 1]))
def test_downsampling_returns_a_subset_that_contains_the_local_extrema(seed, row_count, missing_fraction):
    rng = np.random.default_rng(seed)
    time_h = np.cumsum(rng.uniform(0.001, 1, row_count) ** 4) + np.arange(row_count) * 1e-6
    values = np.where(rng.random(row_count) < missing_fraction, np.nan, rng.standard_cauchy(row_count))

    curve = TimeBuckets(time_h).downsample_columns({"value": values}, gap_h=1)

    sampled_time_h, sampled_values = np.array(curve["time_h"]), np.array(curve["value"])
    assert len(sampled_time_h) <= 2 * BUCKET_COUNT + 2
    assert (sampled_time_h[0], sampled_time_h[-1]) == (time_h[0], time_h[-1])
    np.testing.assert_array_equal(sampled_values, values[np.searchsorted(time_h, sampled_time_h)])
    bucket_width_h = np.ptp(time_h) / BUCKET_COUNT * 1.001
    for row in rng.choice(row_count, 50):
        neighbours = sampled_values[abs(sampled_time_h - time_h[row]) <= bucket_width_h]
        assert np.isnan(values[row]) or np.nanmin(neighbours) <= values[row] <= np.nanmax(neighbours)


def test_long_series_preserves_a_single_spike_a_single_flagged_row_and_a_gap():
    time_h = np.r_[np.linspace(0, 20, 250_000), np.linspace(30, 60, 250_000)]
    values = np.sin(time_h)
    values[[123_456, 123_457]] = np.nan, 9
    rows = np.arange(len(time_h))
    buckets = TimeBuckets(time_h)

    curve = buckets.downsample_columns({"value": values}, gap_h=1)

    assert len(curve["value"]) < 1000
    assert np.nanmax(curve["value"]) == 9
    [gap_index] = np.flatnonzero(np.isnan(curve["value"]))
    assert (curve["time_h"][gap_index - 1], curve["time_h"][gap_index + 1]) == (20, 30)
    assert buckets.find_spans(rows == 400_001) == [(time_h[400_001], time_h[400_002])]
    assert len(buckets.find_spans(rows % 2 == 0)) <= BUCKET_COUNT


def test_span_ends_at_the_next_unflagged_row():
    mask = np.array([1, 1, 0, 0, 1, 0, 1], dtype=bool)
    assert TimeBuckets(np.arange(7.0)).find_spans(mask) == [(0, 2), (4, 5), (6, 6)]


def test_overlapping_and_adjacent_spans_are_merged():
    assert merge_spans([(6, 7), (0, 4), (1, 2), (4, 5)]) == [(0, 5), (6, 7)]
