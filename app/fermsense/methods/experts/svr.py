"""The glutamate paper's ε-SVR with a mixed kernel, tuned by the improved particle swarm.

K = λ·(x·x′/d + 1)² + (1 − λ)·exp(−‖x − x′‖² / 2σ²) on d standardised inputs. The hyperparameters are [C, σ, λ, ε]:
the penalty, the RBF width, the polynomial weight and the half width of the insensitive tube.
"""

import warnings
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import numpy as np
lazy from sklearn import config_context
lazy from sklearn.exceptions import ConvergenceWarning
lazy from sklearn.svm import SVR

from fermsense.core.arrays import FloatArray, IntArray
from fermsense.methods.cross_validation import split_batch_folds
from fermsense.methods.swarms import SearchAlgorithm, SearchResult, particles

type KernelName = Literal["mixed", "polynomial", "rbf"]

POLYNOMIAL_WEIGHT_BOUNDS: dict[KernelName, tuple[float, float]] = {"mixed": (0, 1), "polynomial": (1, 1), "rbf": (0, 0)}
FOLD_COUNT = 4
MAX_TUNING_ROWS = 160
# With a large C and a flat kernel, the solver can take thousands of iterations per row without improving the fit.
TUNING_ITERATIONS_PER_ROW = 20
FITTING_ITERATIONS_PER_ROW = 200
BLOCK_ROW_COUNT = 256
"""The rows predicted in one step, which bounds the memory that a long table takes."""


class _KernelParts(NamedTuple):
    """The parts of the kernel matrix that do not depend on the hyperparameters, each [rows, other rows]."""

    polynomial: FloatArray
    squared_distances: FloatArray

    @classmethod
    def from_rows(cls, x: FloatArray, other_x: FloatArray) -> Self:
        dot_products = x @ other_x.T
        # ‖a − b‖² = ‖a‖² + ‖b‖² − 2a·b
        squared_distances = np.vecdot(x, x)[:, None] + np.vecdot(other_x, other_x) - 2 * dot_products
        return cls((dot_products / x.shape[1] + 1) ** 2, squared_distances)

    def compute_kernel(self, rbf_width: float, polynomial_weight: float) -> FloatArray:
        rbf = np.exp(self.squared_distances / (-2 * rbf_width**2))
        kernel: FloatArray = polynomial_weight * self.polynomial + (1 - polynomial_weight) * rbf
        return kernel


class _DualSolution(NamedTuple):
    support_indices: IntArray
    coefficients: FloatArray
    intercept: float


@dataclass(frozen=True)
class SupportVectorRegressor:
    support_vectors: FloatArray
    coefficients: FloatArray
    intercept: float
    rbf_width: float
    polynomial_weight: float

    def predict(self, x: FloatArray) -> FloatArray:
        """Return the support vector expansion Σ αᵢ·K(x, xᵢ) + b, [rows], at `x` [rows, columns]."""
        predictions = np.empty(len(x))
        for start in range(0, len(x), BLOCK_ROW_COUNT):
            rows = slice(start, start + BLOCK_ROW_COUNT)
            parts = _KernelParts.from_rows(x[rows], self.support_vectors)
            kernel = parts.compute_kernel(self.rbf_width, self.polynomial_weight)
            predictions[rows] = kernel @ self.coefficients + self.intercept
        return predictions


def fit(x: FloatArray, y: FloatArray, hyperparameters: FloatArray) -> SupportVectorRegressor:
    """Return a regressor trained on `x` [rows, columns] and `y` [rows]."""
    penalty, rbf_width, polynomial_weight, epsilon = map(float, hyperparameters)
    kernel = _KernelParts.from_rows(x, x).compute_kernel(rbf_width, polynomial_weight)
    support_indices, coefficients, intercept = _solve_dual(kernel, y, penalty, epsilon, FITTING_ITERATIONS_PER_ROW)
    return SupportVectorRegressor(x[support_indices], coefficients, intercept, rbf_width, polynomial_weight)


def tune_hyperparameters(x: FloatArray, y: FloatArray, batch_indices: IntArray, rng: np.random.Generator) -> FloatArray:
    """Return the hyperparameters with the lowest mean squared error on held-out batches."""
    return search_hyperparameters(x, y, batch_indices, rng).position


def search_hyperparameters(
    x: FloatArray,
    y: FloatArray,
    batch_indices: IntArray,
    rng: np.random.Generator,
    *,
    kernel: KernelName = "mixed",
    search: SearchAlgorithm = particles,
) -> SearchResult:
    """Return the best hyperparameters, their held-out error and its history. `kernel` can select one part only."""
    folds = split_batch_folds(batch_indices, FOLD_COUNT, MAX_TUNING_ROWS, rng)
    parts_by_fold = [_KernelParts.from_rows(x[np.concatenate(fold)], x[fold.training_rows]) for fold in folds]

    def compute_validation_mse(position: FloatArray) -> float:
        penalty, rbf_width, polynomial_weight, epsilon = _decode_position(position)
        errors = []
        for (training_rows, validation_rows), parts in zip(folds, parts_by_fold, strict=True):
            kernel_matrix = parts.compute_kernel(rbf_width, polynomial_weight)
            training_kernel, validation_kernel = np.split(kernel_matrix, [len(training_rows)])
            solution = _solve_dual(training_kernel, y[training_rows], penalty, epsilon, TUNING_ITERATIONS_PER_ROW)
            predictions = validation_kernel[:, solution.support_indices] @ solution.coefficients + solution.intercept
            errors.append(predictions - y[validation_rows])
        return float(np.mean(np.concatenate(errors) ** 2))

    distance_scale = np.sqrt(x.shape[1])  # Distances between standardised rows grow as √d.
    min_weight, max_weight = POLYNOMIAL_WEIGHT_BOUNDS[kernel]
    low = np.array([np.log(0.1), np.log(0.05 * distance_scale), np.sqrt(min_weight), np.log(0.003)])
    high = np.array([np.log(300), np.log(5 * distance_scale), np.sqrt(max_weight), np.log(0.5)])
    if not folds:
        return SearchResult(_decode_position((low + high) / 2), np.nan, np.empty(0))
    result = search(compute_validation_mse, low, high, rng)
    return SearchResult(_decode_position(result.position), result.fitness, result.history)


def _decode_position(position: FloatArray) -> FloatArray:
    """Return [C, σ, λ, ε] from [ln C, ln σ, √λ, ln ε]. That search space has a finer resolution at small values."""
    log_penalty, log_width, sqrt_weight, log_epsilon = position
    return np.array([np.exp(log_penalty), np.exp(log_width), sqrt_weight**2, np.exp(log_epsilon)])


def _solve_dual(
    kernel: FloatArray, y: FloatArray, penalty: float, epsilon: float, iterations_per_row: int
) -> _DualSolution:
    """Solve the dual ε-SVR problem for the precomputed `kernel` [rows, rows]."""
    solver = SVR(kernel="precomputed", C=penalty, epsilon=epsilon, max_iter=iterations_per_row * len(y))
    with (
        warnings.catch_warnings(action="ignore", category=ConvergenceWarning),
        config_context(assume_finite=True, skip_parameter_validation=True),
    ):
        solver.fit(kernel, y)
    return _DualSolution(solver.support_, solver.dual_coef_[0], float(solver.intercept_[0]))
