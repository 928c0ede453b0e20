import numpy as np
import pytest
from scipy.stats import entropy
from sklearn.datasets import make_blobs
from sklearn.preprocessing import scale

from fermsense.methods import grey


def test_grades_match_analytic_values():
    # Differences of 0 and 2 give the coefficients 1 and 1/2. Differences of 6 and 1 give 1/4 and 2/3.
    centres = np.array([[1.0, 2.0], [-5.0, 1.0]])
    weights = np.array([[0.5, 0.5], [0.4, 0.6]])
    assert grey.compute_grades(np.array([[1.0, 0.0]]), centres, weights)[0] == pytest.approx([0.75, 0.5])


def test_centroid_matches_analytic_values():
    # The middle row has the highest total grade. Only the first input varies, so it gets all the entropy weight.
    centre, weights = grey.compute_centroid(np.array([[0.0, 7.0], [2.0, 7.0], [8.0, 7.0]]))
    assert centre.tolist() == [2, 7]
    assert weights == pytest.approx([0.75, 0.25])


def test_entropy_weights_match_the_published_formula():
    coefficients = np.random.default_rng(0).uniform(0.2, 1, (12, 4))
    entropies = entropy(coefficients, base=12)
    assert grey.compute_entropy_weights(coefficients) == pytest.approx((1 - entropies) / (4 - entropies.sum()))


@pytest.mark.parametrize("row_count", [1, 7])
def test_constant_inputs_get_equal_weights(row_count):
    _, weights = grey.compute_centroid(np.full((row_count, 4), 0.3))
    assert weights == pytest.approx([0.25] * 4)


def test_negated_and_distant_samples_are_below_the_threshold():
    centre = np.array([1.0, -1.0, 0.5, -0.5])
    samples = np.array([centre, -centre, centre + 20])
    identical_grade, negated_grade, distant_grade = grey.compute_grades(samples, centre[None], np.full((1, 4), 0.25))
    assert identical_grade == 1
    assert distant_grade < 0.1 < negated_grade < grey.GRADE_THRESHOLD


def test_grades_identify_the_cluster_independently_of_other_samples():
    x, labels = make_blobs(400, n_features=5, centers=4, cluster_std=2, random_state=0)
    x = scale(x)
    centres, weights = np.stack([grey.compute_centroid(x[labels == label]) for label in range(4)], axis=1)
    grades = grey.compute_grades(x, centres, weights)
    assert np.mean(grades.argmax(axis=1) == labels) > 0.9
    assert np.array_equal(grades, np.vstack([grey.compute_grades(row[None], centres, weights) for row in x]))


def test_selects_positively_and_negatively_correlated_inputs_in_any_unit():
    rng = np.random.default_rng(0)
    y, noise = rng.normal(size=(2, 500))
    x = np.column_stack([noise, 300 + 50 * y, np.full(500, 0.1), 0.001 * (noise - y)])
    assert grey.compute_input_grades(x, y)[1:3] == pytest.approx([1, 0])
    assert grey.select_inputs(x, y).tolist() == [1, 3]


def test_selects_one_input_if_none_reaches_the_threshold():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(2000, 3)), rng.normal(size=2000)
    assert grey.compute_input_grades(x, y).max() < grey.GRADE_THRESHOLD
    assert len(grey.select_inputs(x, y)) == 1
