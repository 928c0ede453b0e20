import numpy as np
import pytest

from fermsense.features.reference_profile import ReferenceProfile

COVARIANCE = np.array([[1.0, 0.8, 0.3], [0.8, 1.0, -0.1], [0.3, -0.1, 1.0]])
READINGS = np.random.default_rng(0).multivariate_normal(np.zeros(3), COVARIANCE, size=(400, 48))
PROFILE = ReferenceProfile.fit(READINGS)
RESIDUALS, STAGES = np.array([[1.5, -0.5, 2.0]]), np.array([5])


def condition_gaussian(unknown_columns):
    """Return the conditional mean and covariance of `unknown_columns` in `RESIDUALS`, by the Schur complement."""
    covariance = np.linalg.inv(PROFILE.precision[STAGES[0]])
    known_columns = np.setdiff1d(range(3), unknown_columns)
    cross_covariance = covariance[np.ix_(unknown_columns, known_columns)]
    gain = cross_covariance @ np.linalg.inv(covariance[np.ix_(known_columns, known_columns)])
    prior_covariance = covariance[np.ix_(unknown_columns, unknown_columns)]
    return gain @ RESIDUALS[0, known_columns], prior_covariance - gain @ cross_covariance.T


def test_fit_recovers_covariance_in_every_stage():
    assert abs(np.linalg.inv(PROFILE.precision) - COVARIANCE).max() < 0.15


@pytest.mark.parametrize("missing_columns", [[0], [0, 2]])
def test_imputed_residuals_equal_gaussian_conditional_mean(missing_columns):
    incomplete, expected = RESIDUALS.copy(), RESIDUALS.copy()
    incomplete[0, missing_columns] = np.nan
    expected[0, missing_columns], _ = condition_gaussian(missing_columns)
    np.testing.assert_allclose(PROFILE.impute_residuals(incomplete, STAGES), expected)


@pytest.mark.parametrize("column", range(3))
def test_anomaly_score_equals_conditional_z_score(column):
    mean, covariance = condition_gaussian([column])
    expected = abs(RESIDUALS[0, column] - mean.item()) / np.sqrt(covariance.item())
    assert PROFILE.compute_anomaly_scores(RESIDUALS, STAGES)[0, column] == pytest.approx(expected)
