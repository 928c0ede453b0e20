import subprocess
import sys
from functools import partial

import numpy as np
import pytest
from sklearn.metrics.pairwise import polynomial_kernel, rbf_kernel
from sklearn.neural_network import MLPRegressor
from sklearn.svm import SVR

from fermsense.methods.experts import neural_network, svr
from fermsense.methods.swarms import particles

NOISE_STD = 0.1
RBF_WIDTH = 0.8
RBF_GAMMA = 1 / (2 * RBF_WIDTH**2)
SHORT_SEARCH = partial(particles, size=6, rounds=4)
parametrize_trainers = pytest.mark.parametrize("trainer", [svr, neural_network], ids=["svr", "neural_network"])


def compute_true_target(x):
    return np.sin(2 * x[:, 0]) + 0.5 * x[:, 1]


def generate_rows(row_count, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1.7, 1.7, (row_count, 2))
    return x, compute_true_target(x) + rng.normal(0, NOISE_STD, row_count)


def compute_mixed_kernel(x, other_x):
    return 0.3 * polynomial_kernel(x, other_x, degree=2) + 0.7 * rbf_kernel(x, other_x, gamma=RBF_GAMMA)


@pytest.mark.parametrize(
    ("polynomial_weight", "reference_options"),
    [
        (0, {"kernel": "rbf", "gamma": RBF_GAMMA}),
        (1, {"kernel": "poly", "degree": 2, "gamma": 1 / 2, "coef0": 1}),
        (0.3, {"kernel": compute_mixed_kernel}),
    ],
)
def test_svr_matches_scikit_learn(polynomial_weight, reference_options):
    x, y = generate_rows(60)
    test_x, _ = generate_rows(600, seed=1)
    expected = SVR(C=3, epsilon=0.05, **reference_options).fit(x, y).predict(test_x)
    regressor = svr.fit(x, y, np.array([3, RBF_WIDTH, polynomial_weight, 0.05]))
    assert regressor.predict(test_x) == pytest.approx(expected, abs=0.005)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_neural_network_matches_scikit_learn():
    x, y = generate_rows(60)
    test_x, _ = generate_rows(20, seed=1)
    reference = MLPRegressor(
        hidden_layer_sizes=(5,), activation="tanh", solver="lbfgs", alpha=0.1, max_iter=150, random_state=7
    )
    expected = reference.fit(x, y).predict(test_x)
    assert neural_network.fit(x, y, np.array([5, 0.1, 7])).predict(test_x) == pytest.approx(expected)


@pytest.mark.slow
@parametrize_trainers
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("batch_count", [1, 2, 4])
def test_tuned_regressor_has_an_rmse_below_the_noise(trainer, batch_count):
    x, y = generate_rows(80)
    test_x, _ = generate_rows(300, seed=1)
    hyperparameters = trainer.tune_hyperparameters(x, y, np.arange(80) % batch_count, np.random.default_rng(0))
    errors = trainer.fit(x, y, hyperparameters).predict(test_x) - compute_true_target(test_x)
    assert np.sqrt(np.mean(errors**2)) < NOISE_STD


@parametrize_trainers
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("row_count", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_identical_rows_give_a_constant_prediction(trainer, row_count):
    x, y = np.zeros((row_count, 2)), np.full(row_count, 0.4)
    hyperparameters = trainer.tune_hyperparameters(x, y, np.zeros(row_count, int), np.random.default_rng(0))
    regressor = trainer.fit(x, y, hyperparameters)
    assert regressor.predict(x) == pytest.approx(y, abs=0.01)
    assert regressor.predict(x[:0]).shape == (0,)


def test_search_does_not_leak_rows_of_a_batch_into_validation():
    # Features and target are constant within a batch and independent between batches, so only leakage can fit them.
    rng = np.random.default_rng(0)
    batch_indices = np.repeat(np.arange(20), 4)
    x, y = rng.normal(size=(20, 3))[batch_indices], rng.normal(size=20)[batch_indices]
    assert svr.search_hyperparameters(x, y, batch_indices, rng, search=SHORT_SEARCH).fitness > 0.5 * y.var()


@pytest.mark.parametrize(("kernel", "expected_weight"), [("polynomial", 1), ("rbf", 0)])
def test_kernel_option_fixes_the_polynomial_weight(kernel, expected_weight):
    x, y = generate_rows(40)
    rng = np.random.default_rng(0)
    result = svr.search_hyperparameters(x, y, np.arange(40) % 4, rng, kernel=kernel, search=SHORT_SEARCH)
    assert result.position[2] == expected_weight


@pytest.mark.slow
def test_tuning_is_deterministic_for_a_seed():
    x, y = generate_rows(200)
    batch_indices = np.arange(200) % 5

    def tune_regressors():
        rng = np.random.default_rng(3)
        return [
            *svr.search_hyperparameters(x, y, batch_indices, rng, search=SHORT_SEARCH).position,
            *neural_network.tune_hyperparameters(x, y, batch_indices, rng),
        ]

    assert tune_regressors() == tune_regressors()


def test_prediction_imports_neither_scipy_nor_scikit_learn():
    script = """
import sys
import numpy as np
from fermsense.methods import density_peaks, grey
from fermsense.methods.experts import neural_network, svr
x = np.eye(2)
svr.SupportVectorRegressor(x, x[0], 0, 1, 0.5).predict(x)
neural_network.NeuralNetwork(x, x[0], x[0], 0).predict(x)
grey.compute_grades(x, x, x)
print(sorted({"scipy", "sklearn"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
