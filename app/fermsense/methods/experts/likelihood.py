"""The marginal likelihood of a Gaussian process, and the gradient-based search for its hyperparameters."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
lazy from scipy.linalg import lapack
lazy from scipy.optimize import minimize

from fermsense.core.arrays import FloatArray, IntArray
from fermsense.methods.experts.kernels import (
    AGE_GRID,
    DriftKernel,
    Kernel,
    compute_matern,
    compute_matern_derivative,
    look_up_by_age,
)


class _DriftParameters(NamedTuple):
    offset_variance: float
    random_walk_variance: float
    smooth_variance: float
    smooth_length_scale: float
    noise_variance: float


JITTER = 1e-5
"""Added to the noise variance to keep the covariance positive definite."""
SINGULAR_LOSS = 1e12
"""The loss when the Cholesky factorisation fails nevertheless."""
MAX_PRIOR_DEVIATIONS = 5.0
"""The bound on each hyperparameter, in standard deviations of its prior."""

# Every prior is log-normal, with a median and a standard deviation of the logarithm.
DRIFT_PRIOR_MEDIANS = _DriftParameters(0.02, 0.02, 0.02, 0.25, 0.01)
DRIFT_PRIOR_DEVIATIONS = _DriftParameters(2.0, 2.0, 2.0, 1.0, 2.0)
VARIANCE_PRIOR_DEVIATION = 1.5
LENGTH_PRIOR_DEVIATION = 1.0


class _TermCovariance(NamedTuple):
    """The covariance of one kernel term, with the intermediate values that its gradient reuses."""

    covariance: FloatArray
    variance: float
    scaled_x: FloatArray
    """The term's columns divided by their length scales."""
    pairwise: FloatArray
    """The squared distances (Matérn) or dot products (linear) of the rows of `scaled_x`."""


@dataclass(frozen=True)
class MaternTerm:
    """A Matérn term with one length scale for each column. `variance` and `length_scale` are prior medians."""

    columns: IntArray
    variance: float = 1.0
    length_scale: float = 2.0
    """Multiplied by √(column count), so that the prior correlation does not depend on the number of columns."""

    @property
    def median_length(self) -> float:
        return float(self.length_scale * len(self.columns) ** 0.5)

    def compute_covariance(self, x: FloatArray, variance: float, lengths: FloatArray) -> _TermCovariance:
        scaled_x = (x[:, self.columns] / lengths).reshape(len(x), -1)
        gram = scaled_x @ scaled_x.T
        # ‖a − b‖² = ‖a‖² + ‖b‖² − 2a·b
        squared_distances = np.add.outer(gram.diagonal(), gram.diagonal()) - 2 * gram
        return _TermCovariance(variance * compute_matern(squared_distances), variance, scaled_x, squared_distances)

    def compute_length_gradient(self, cache: _TermCovariance, covariance_gradient: FloatArray) -> FloatArray:
        """Return ∂loss/∂ln ℓ [columns], from `covariance_gradient` = ∂loss/∂K."""
        # Chain rule through the squared distance, with ∂‖a − b‖²/∂ln ℓₖ = −2(aₖ − bₖ)², summed over all pairs.
        scaled_x = cache.scaled_x
        distance_gradient = covariance_gradient * compute_matern_derivative(cache.pairwise)
        square_terms = (scaled_x * scaled_x).T @ distance_gradient.sum(axis=1)
        cross_terms = (scaled_x * (distance_gradient @ scaled_x)).sum(axis=0)
        gradient: FloatArray = cache.variance * (-4 * (square_terms - cross_terms))
        return gradient


@dataclass(frozen=True)
class LinearTerm:
    """A linear term. `columns` is [groups, columns], and the columns of a group share one length scale."""

    columns: IntArray
    variance: float = 1.0

    @property
    def median_length(self) -> float:
        return float(self.columns.size**0.5)

    def compute_covariance(self, x: FloatArray, variance: float, lengths: FloatArray) -> _TermCovariance:
        scaled_x = (x[:, self.columns.T] / lengths).reshape(len(x), -1)
        gram = scaled_x @ scaled_x.T
        return _TermCovariance(variance * gram, variance, scaled_x, gram)

    def compute_length_gradient(self, cache: _TermCovariance, covariance_gradient: FloatArray) -> FloatArray:
        """Return ∂loss/∂ln ℓ [groups], from `covariance_gradient` = ∂loss/∂K."""
        # ∂(a·b)/∂ln ℓₖ = −2aₖbₖ, summed over all pairs and over the columns of each group.
        by_column = (cache.scaled_x * (covariance_gradient @ cache.scaled_x)).sum(axis=0)
        gradient: FloatArray = cache.variance * (-2 * by_column.reshape(-1, len(self.columns)).sum(axis=0))
        return gradient


@dataclass(frozen=True)
class FixedMaternTerm:
    """A Matérn term in one column. Its length scale is fixed, so it is fast to tune and experts can share it."""

    column: int
    length_scale: float
    variance: float = 1.0

    def compute_correlation(self, x: FloatArray) -> FloatArray:
        differences = np.subtract.outer(x[:, self.column], x[:, self.column])
        return compute_matern((differences / self.length_scale) ** 2)


type KernelTerm = MaternTerm | LinearTerm | FixedMaternTerm


class _Hyperparameters(NamedTuple):
    drift: _DriftParameters
    fixed_term_variances: FloatArray
    term_parameters: list[FloatArray]
    """For each other term: its variance, then its length scales."""


class MarginalLikelihood:
    """The negative log marginal likelihood of `y` [rows] at `x` [rows, features], as a function of hyperparameters.

    Hyperparameters are passed as z-scores of their log-normal priors, so 0 is the prior median. If `batch_indices` is
    None, the process has noise but no drift. `age_scale` is [AGE_GRID], as in `DriftKernel`.
    """

    def __init__(
        self,
        terms: Sequence[KernelTerm],
        x: FloatArray,
        y: FloatArray,
        batch_indices: IntArray | None,
        age_scale: FloatArray | None = None,
        has_smooth_drift: bool = True,
    ) -> None:
        self.x, self.y = x, y
        self.terms = [term for term in terms if not isinstance(term, FixedMaternTerm) and term.columns.size]
        self.fixed_terms = [term for term in terms if isinstance(term, FixedMaternTerm)]
        correlations = [term.compute_correlation(x) for term in self.fixed_terms]
        self.fixed_correlations = np.reshape(correlations, (len(correlations), len(x) ** 2))

        # Drift correlates only rows of the same batch, so it is computed for those pairs only.
        self.has_drift = batch_indices is not None
        self.age_scale = np.ones(len(AGE_GRID)) if age_scale is None else age_scale
        is_same_batch = np.zeros((0, 0)) if batch_indices is None else batch_indices[:, None] == batch_indices
        self.same_batch_pairs = np.nonzero(is_same_batch)
        age, other_age = (x[rows, 0] for rows in self.same_batch_pairs)
        self.pair_min_ages = np.minimum(age, other_age)
        self.pair_squared_distances = (np.sqrt(age) - np.sqrt(other_age)) ** 2
        self.pair_scales = look_up_by_age(self.age_scale, age) * look_up_by_age(self.age_scale, other_age)

        # The priors, in the order of `_Hyperparameters`.
        drift_medians = DRIFT_PRIOR_MEDIANS if has_smooth_drift else DRIFT_PRIOR_MEDIANS._replace(smooth_variance=0.0)
        medians = [np.array(drift_medians), np.array([term.variance for term in self.fixed_terms])]
        deviations = [np.array(DRIFT_PRIOR_DEVIATIONS), np.full(len(self.fixed_terms), VARIANCE_PRIOR_DEVIATION)]
        for term in self.terms:
            length_count = len(term.columns)
            medians.append(np.r_[term.variance, np.full(length_count, term.median_length)])
            deviations.append(np.r_[VARIANCE_PRIOR_DEVIATION, np.full(length_count, LENGTH_PRIOR_DEVIATION)])
        self.split_indices = np.cumsum([len(group) for group in medians])[:-1]
        self.prior_medians = np.concatenate(medians)
        self.prior_deviations = np.concatenate(deviations)

    def __call__(self, z_scores: FloatArray, with_gradient: bool = True) -> tuple[float, FloatArray]:
        """Return the loss, up to a constant, and its gradient. The latter is meaningless unless `with_gradient`."""
        drift, fixed_term_variances, term_parameters = self._decode_z_scores(z_scores)
        # K is the sum of the fixed terms, the noise, the drift and the other terms.
        covariance = (fixed_term_variances @ self.fixed_correlations).reshape(len(self.y), -1)
        covariance.flat[:: len(self.y) + 1] += drift.noise_variance + JITTER
        drift_covariances = self._compute_drift_covariances(drift)
        covariance[self.same_batch_pairs] += drift_covariances.sum(axis=0)
        caches = []
        for term, parameters in zip(self.terms, term_parameters, strict=True):
            caches.append(term.compute_covariance(self.x, variance=parameters[0], lengths=parameters[1:]))
            covariance += caches[-1].covariance

        # R&W algorithm 2.1, line 2: L = cholesky(K).
        cholesky, error_code = lapack.dpotrf(covariance.T, lower=1, overwrite_a=1)
        if error_code:
            return SINGULAR_LOSS, z_scores
        # Line 3: α = K⁻¹y.
        dual_coefficients = lapack.dpotrs(cholesky, self.y, lower=1)[0]
        # Line 7 and eq. 5.8: −ln p(y) = yᵀα / 2 + Σ ln Lᵢᵢ + constant.
        loss = float(self.y @ dual_coefficients / 2 + np.log(cholesky.diagonal()).sum())
        if not with_gradient:
            return loss, z_scores

        # Eq. 5.9: ∂loss/∂θ = tr(G·∂K/∂θ), with G = (K⁻¹ − ααᵀ) / 2.
        inverse_cholesky = lapack.dtrtri(cholesky, lower=1, overwrite_c=1)[0]
        precision = inverse_cholesky.T @ inverse_cholesky
        covariance_gradient = (precision - np.outer(dual_coefficients, dual_coefficients)) / 2
        # Each θ is a logarithm. For a variance, ∂K/∂θ is therefore the term's covariance itself.
        drift_derivatives = np.vstack([drift_covariances, self._compute_drift_length_derivative(drift)])
        gradients = [
            drift_derivatives @ covariance_gradient[self.same_batch_pairs],
            drift.noise_variance * covariance_gradient.trace(),
            fixed_term_variances * (self.fixed_correlations @ covariance_gradient.ravel()),
        ]
        for term, cache in zip(self.terms, caches, strict=True):
            gradients.append(np.vdot(covariance_gradient, cache.covariance))
            gradients.append(term.compute_length_gradient(cache, covariance_gradient))
        # Chain rule from θ to its z-score.
        return loss, np.hstack(gradients) * self.prior_deviations

    def build_kernels(self, z_scores: FloatArray) -> tuple[Kernel, DriftKernel]:
        """Return the kernels of one process with the hyperparameters `z_scores`."""
        drift, term_variances, term_parameters = self._decode_z_scores(z_scores)
        feature_count = self.x.shape[1]
        linear_variances = np.zeros(feature_count)
        matern_terms = [np.bincount([term.column], [term.length_scale**-2], feature_count) for term in self.fixed_terms]
        for term, parameters in zip(self.terms, term_parameters, strict=True):
            variance, lengths = parameters[0], parameters[1:]
            if isinstance(term, MaternTerm):
                matern_terms.append(np.bincount(term.columns, lengths**-2, feature_count))
                term_variances = np.append(term_variances, variance)
            else:
                linear_variances[term.columns.T] += variance / lengths**2
        kernel = Kernel(np.reshape(matern_terms, (-1, feature_count)), term_variances[None], linear_variances[None])
        drift_kernel = DriftKernel(
            offset_variance=np.array([drift.offset_variance * self.has_drift]),
            random_walk_variance=np.array([drift.random_walk_variance * self.has_drift]),
            smooth_variance=np.array([drift.smooth_variance * self.has_drift]),
            smooth_inverse_squared_length=np.array([drift.smooth_length_scale**-2]),
            noise_variance=np.array([drift.noise_variance + JITTER]),
            age_scale=self.age_scale[:, None],
        )
        return kernel, drift_kernel

    def _decode_z_scores(self, z_scores: FloatArray) -> _Hyperparameters:
        values = self.prior_medians * np.exp(z_scores * self.prior_deviations)
        drift, fixed_term_variances, *term_parameters = np.split(values, self.split_indices)
        return _Hyperparameters(_DriftParameters(*drift), fixed_term_variances, term_parameters)

    def _compute_drift_covariances(self, drift: _DriftParameters) -> FloatArray:
        """Return the terms of `DriftKernel`, [(offset, random walk, smooth), same-batch pairs]."""
        offset = np.full_like(self.pair_min_ages, drift.offset_variance)
        random_walk = drift.random_walk_variance * self.pair_min_ages
        smooth = drift.smooth_variance * compute_matern(self.pair_squared_distances / drift.smooth_length_scale**2)
        covariances: FloatArray = self.pair_scales * np.stack([offset, random_walk, smooth])
        return covariances

    def _compute_drift_length_derivative(self, drift: _DriftParameters) -> FloatArray:
        """Return ∂K/∂ln ℓ of the smooth term, [same-batch pairs]. The squared distance d² has ∂d²/∂ln ℓ = −2d²."""
        squared_distances = self.pair_squared_distances / drift.smooth_length_scale**2
        matern_derivative = compute_matern_derivative(squared_distances)
        derivative: FloatArray = -2 * drift.smooth_variance * self.pair_scales * matern_derivative * squared_distances
        return derivative


def optimise_hyperparameters(likelihood: MarginalLikelihood) -> FloatArray:
    """Return the maximum a posteriori z-scores. With 50 to 200 lab results, the prior matters as much as the data."""

    def compute_objective(z_scores: FloatArray) -> tuple[float, FloatArray]:
        loss, gradient = likelihood(z_scores)
        # A standard normal prior adds ‖z‖² / 2 to the negative log posterior.
        return loss + float(z_scores @ z_scores) / 2, gradient + z_scores

    initial_z_scores = np.zeros(len(likelihood.prior_medians))
    bounds = [(-MAX_PRIOR_DEVIATIONS, MAX_PRIOR_DEVIATIONS)] * len(initial_z_scores)
    options = {"maxiter": 40, "ftol": 1e-4}
    result = minimize(compute_objective, initial_z_scores, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
    return np.array(result.x)
