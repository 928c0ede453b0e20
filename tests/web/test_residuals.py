import numpy as np
import pytest

from fermsense.web.residuals import Residuals, find_outlier_batches

HALF_WIDTH = 1.645  # Of the 90% interval of standard normal noise.


def simulate_residuals(seed, bias=0.0):
    """Return the batch named `B{seed}`, whose intervals are calibrated if `bias` is 0."""
    time_h = np.arange(15.0)
    estimate = 10 + 2 * time_h
    lab = estimate + bias + np.random.default_rng(seed).normal(size=len(time_h))
    return Residuals(f"B{seed}", time_h, lab, estimate, estimate - HALF_WIDTH, estimate + HALF_WIDTH)


def test_false_positive_rate_on_gaussian_noise_is_low():
    datasets = [[simulate_residuals(start + offset) for offset in range(8)] for start in range(0, 1000, 10)]
    assert np.mean([batch.detect_outliers() for batches in datasets for batch in batches]) < 0.001
    assert sum(len(find_outlier_batches(batches)) for batches in datasets) <= 1


@pytest.mark.parametrize("row", [0, 1, 7, 13, 14])
@pytest.mark.parametrize("factor", [0.1, 10])
def test_decimal_point_error_flags_the_result_but_not_the_batch(row, factor):
    batches = [simulate_residuals(seed) for seed in range(5)]
    batches[2].lab[row] *= factor
    assert np.flatnonzero(batches[2].detect_outliers()).tolist() == [row]
    assert find_outlier_batches(batches) == []


def test_constant_bias_flags_the_batch_but_not_its_results():
    batches = [simulate_residuals(seed, bias=8 if seed == 3 else 0) for seed in range(5)]
    [outlier] = find_outlier_batches(batches)
    assert outlier.batch == "B3"
    assert outlier.bias > 0
    assert not batches[3].detect_outliers().any()


def test_spike_in_the_estimate_does_not_flag_the_result():
    batch = simulate_residuals(0)
    for series in (batch.estimate, batch.low, batch.high):
        series[7] += 20
    assert not batch.detect_outliers().any()
