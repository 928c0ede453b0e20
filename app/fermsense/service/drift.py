"""Tests whether a model's errors on recent lab results are larger than on its held-out batches.

The errors within one batch are strongly correlated, so the evidence grows with the number of batches, not of results.
"""

from math import sqrt

import numpy as np
lazy from scipy.special import betainc

from fermsense.core.arrays import BoolArray, FloatArray, IntArray

MIN_RESULT_COUNT = 8
EFFECTIVE_RESULTS_PER_BATCH = 4
"""The most independent results that one batch counts as in the coverage test."""
SIGNIFICANCE_LEVEL = 0.001
MIN_COVERAGE_SHORTFALL = 0.2
MAX_ERROR_RATIO = 2.0
"""The limit on the typical error, as a multiple of the held-out RMSE, from `FULL_EVIDENCE_BATCH_COUNT` batches on."""
FULL_EVIDENCE_BATCH_COUNT = 4
"""With fewer batches the limit is higher, in proportion to the standard error of a mean over batches."""
MEDIAN_TO_RMSE = 1.4826
"""The ratio of the RMSE to the median absolute error, for normally distributed errors."""


def find_retrain_reasons(
    errors: FloatArray, is_inside: BoolArray, batch_ids: IntArray, held_out_rmse: float, expected_coverage: float
) -> list[str]:
    """Return a message for each failed test. The arrays are [results].

    Both tests use rank statistics, which one mistyped result cannot trigger.
    """
    result_count, inside_count = len(errors), int(is_inside.sum())
    if result_count < MIN_RESULT_COUNT:
        return []
    batch_count = _compute_effective_batch_count(batch_ids)
    reasons = []

    coverage = inside_count / result_count
    sample_size = min(result_count, EFFECTIVE_RESULTS_PER_BATCH * batch_count)
    is_coverage_low = coverage < expected_coverage - MIN_COVERAGE_SHORTFALL
    if is_coverage_low and _compute_p_value(coverage, sample_size, expected_coverage) < SIGNIFICANCE_LEVEL:
        reasons.append(
            f"only {inside_count} of {result_count} lab results are inside the interval;"
            f" the expected coverage is {expected_coverage:.0%}"
        )

    typical_error = MEDIAN_TO_RMSE * float(np.median(np.abs(errors)))
    max_ratio = MAX_ERROR_RATIO * sqrt(max(FULL_EVIDENCE_BATCH_COUNT / batch_count, 1.0))
    if typical_error > max_ratio * held_out_rmse:
        reasons.append(
            f"the typical error is {typical_error:.3g}, over {max_ratio:.2g} times the held-out RMSE"
            f" of {held_out_rmse:.3g}"
        )
    return reasons


def _compute_p_value(coverage: float, sample_size: float, expected_coverage: float) -> float:
    """Return the binomial probability of at most `coverage`. The incomplete beta function allows fractional counts."""
    inside_count = coverage * sample_size
    return float(betainc(sample_size - inside_count, inside_count + 1, 1 - expected_coverage))


def _compute_effective_batch_count(batch_ids: IntArray) -> float:
    """Return Kish's effective count, (Σn)² / Σn² for n results per batch. A batch with few results adds little."""
    _, result_counts = np.unique(batch_ids, return_counts=True)
    return float(result_counts.sum() ** 2 / (result_counts**2).sum())
