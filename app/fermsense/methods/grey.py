"""Grey relational analysis: selects the inputs that track a target, and grades a sample against each phase.

Samples and centres are standardised over all training rows. Equation numbers are those of the lysozyme paper, and
docs/papers.md lists the departures from it.
"""

import numpy as np

from fermsense.core.arrays import FloatArray, IntArray

GRADE_THRESHOLD = 0.7
"""The paper's critical grade, for both inputs and experts: a difference of 0.86 standard deviations in every input."""
HALF_GRADE_DISTANCE = 0.5 * 4.0
"""ρ·max Δ of eq. 5: the paper's ρ = 0.5, times a fixed range of ±2 standard deviations.

The paper takes the range from the compared rows, which gives a high grade even to a sample far from every phase.
"""


def compute_coefficients(values: FloatArray, reference: FloatArray) -> FloatArray:
    """Return the grey relational coefficients (eq. 5), elementwise: 1 for equal values, tending to 0 with distance."""
    return HALF_GRADE_DISTANCE / (np.abs(values - reference) + HALF_GRADE_DISTANCE)


def compute_grades(samples: FloatArray, centres: FloatArray, weights: FloatArray) -> FloatArray:
    """Return the grades [samples, centres]: eq. 6 as a weighted mean. `centres` and `weights` are [centres, inputs]."""
    grades: FloatArray = np.vecdot(compute_coefficients(samples[:, None, :], centres), weights)
    return grades


def compute_centroid(x: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the row of `x` [rows, inputs] with the highest total grade (eq. 7), and input weights that sum to 1.

    Entropy weights favour the inputs that vary most within a phase, and nearly ignore a constant input that
    identifies it. They are therefore averaged with equal weights.
    """
    centre = x[np.argmax([compute_coefficients(x, row).sum() for row in x])]
    entropy_weights = compute_entropy_weights(compute_coefficients(x, centre))
    return centre, (entropy_weights + 1 / x.shape[1]) / 2


def compute_entropy_weights(coefficients: FloatArray) -> FloatArray:
    """Return weights [inputs] that increase with the variation in each column of `coefficients` [rows, inputs]."""
    # Eq. 9: each column as a probability distribution.
    proportions = coefficients / coefficients.sum(axis=0)
    # Eq. 10 gives the entropy e, and this is (1 − e)·ln n. The floor gives equal weights if no column varies.
    divergence = np.maximum((proportions * np.log(proportions * len(coefficients))).sum(axis=0), 1e-12)
    # Eq. 11, in which the factor ln n cancels.
    weights: FloatArray = divergence / divergence.sum()
    return weights


def compute_input_grades(x: FloatArray, y: FloatArray) -> FloatArray:
    """Return the grade of each column of `x` (in any unit) against `y` or −`y`, whichever is higher; 0 if constant."""
    inputs, target = _standardise_columns(x), _standardise_columns(y[:, None])
    direct_grades = compute_coefficients(inputs, target).mean(axis=0)
    inverse_grades = compute_coefficients(inputs, -target).mean(axis=0)
    return np.where(np.ptp(x, axis=0) > 0, np.maximum(direct_grades, inverse_grades), 0.0)


def select_inputs(x: FloatArray, y: FloatArray) -> IntArray:
    """Return the indices of the columns of `x` that reach the grade threshold or, if none does, of the best one."""
    grades = compute_input_grades(x, y)
    return np.flatnonzero(grades >= min(GRADE_THRESHOLD, grades.max()))


def _standardise_columns(x: FloatArray) -> FloatArray:
    scale = np.where(np.ptp(x, axis=0) > 0, x.std(axis=0), 1.0)
    standardised: FloatArray = (x - x.mean(axis=0)) / scale
    return standardised
