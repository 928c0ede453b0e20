"""Builds the standardised feature matrix from each row's readings and its batch's history."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fermsense.core.arrays import FloatArray, IntArray
from fermsense.features.batches import TrainingBatches
from fermsense.features.input_statistics import InputStatistics
from fermsense.methods.experts.kernels import AGE_GRID
from fermsense.methods.feature_layout import SQRT_TIME_COLUMN, TIME_COLUMN, TIME_COLUMN_COUNT, FeatureLayout

KNOT_QUANTILES = (1 / 6, 1 / 2, 5 / 6)
"""A rate is a piecewise linear function of each reading, with knots at these quantiles of the reading."""
CLIP_QUANTILES = (0.02, 0.98)
TREND_BASIS_COUNT = 2
"""The linear basis function is also integrated after multiplication by this many functions of age."""
MAX_FEATURE_MAGNITUDE = 20.0


@dataclass(frozen=True)
class FeatureExtractor:
    """Readings are standardised unless stated otherwise, and ages are in typical batch durations."""

    varying_inputs: IntArray
    """The numeric inputs that varied in training."""
    category_inputs: IntArray
    category_codes: FloatArray
    """The input and the category of each one-hot column."""
    clip_limits: FloatArray
    """[2, sensors]: readings are clipped to these before they enter the history, to limit an outlier's effect."""
    knots: FloatArray
    basis_scales: FloatArray
    basis_means: FloatArray
    """Each [basis functions, sensors]. A basis function is |reading − knot| × scale − mean.

    The first two have their knot at the lower clip limit, so they are linear. The first, which gives the plain
    integral, is not centred.
    """
    layout: FeatureLayout
    centre: FloatArray
    scale: FloatArray
    """Each [features]."""

    @classmethod
    def fit(cls, dataset: TrainingBatches, statistics: InputStatistics, scaled_readings: FloatArray) -> Self:
        """Return the extractor for a sample of `scaled_readings`, [rows, inputs]. `fit_scaling` completes it."""
        one_hot_columns = [
            (dataset.inputs.index(name), code)
            for name, categories in dataset.categories.items()
            for code in range(len(categories))
        ]
        category_inputs, category_codes = np.array(one_hot_columns, np.intp).reshape(-1, 2).T
        varying_inputs = np.setdiff1d(np.flatnonzero(np.ptp(scaled_readings, axis=0) > 1e-3), category_inputs)

        sensor_readings = scaled_readings[:, statistics.sensor_indices]
        clip_limits = np.quantile(sensor_readings, CLIP_QUANTILES, axis=0)
        clipped = np.clip(sensor_readings, *clip_limits)
        knots = np.vstack([clip_limits[0], clip_limits[0], np.quantile(clipped, KNOT_QUANTILES, axis=0)])
        basis_weights = [1, 1, *[0.7] * len(KNOT_QUANTILES)]
        basis_scales = np.outer(basis_weights, 1 / np.maximum(clipped.std(axis=0), 1e-3))
        basis_means = (abs(clipped[:, None] - knots) * basis_scales).mean(axis=0)
        basis_means[0] = 0

        layout = _build_layout(np.r_[varying_inputs, category_inputs], statistics.sensor_indices, len(knots))
        feature_count = len(layout.input_indices)
        return cls(
            varying_inputs=varying_inputs,
            category_inputs=category_inputs,
            category_codes=category_codes.astype(float),
            clip_limits=clip_limits,
            knots=knots,
            basis_scales=basis_scales,
            basis_means=basis_means,
            layout=layout,
            centre=np.zeros(feature_count),
            scale=np.ones(feature_count),
        )

    def fit_scaling(self, x: FloatArray) -> Self:
        """Return a copy that standardises features as in `x`, the unscaled features of the rows with lab results.

        The reading columns are already standardised. The rate and trend columns share one scale, which keeps their
        proportions.
        """
        layout, std = self.layout, x.std(axis=0)
        centre, scale = self.centre.copy(), self.scale.copy()

        columns = np.r_[TIME_COLUMN, SQRT_TIME_COLUMN, layout.moving_average_columns, layout.integral_columns]
        centre[columns] = x[:, columns].mean(axis=0)
        # The large scale suppresses a column that is constant in training.
        scale[columns] = np.where(std[columns] > 1e-6, std[columns], 1e6)

        rate_columns = np.c_[layout.rate_columns, layout.trend_columns]
        if rate_columns.size:
            centre[rate_columns] = x[:, rate_columns].mean(axis=0)
            scale[rate_columns] = max(np.sqrt(np.mean(std[rate_columns] ** 2)), 1e-6)
        return replace(self, centre=centre, scale=scale)

    def clip_readings(self, sensor_readings: FloatArray) -> FloatArray:
        """Return `sensor_readings`, [rows, sensors], limited to `clip_limits`."""
        clipped: FloatArray = np.minimum(np.maximum(sensor_readings, self.clip_limits[0]), self.clip_limits[1])
        return clipped

    def compute_basis(self, ages: FloatArray, clipped_readings: FloatArray) -> FloatArray:
        """Return the integrands of the history, [rows, (basis functions + `TREND_BASIS_COUNT`) × sensors]."""
        basis = abs(clipped_readings[:, None] - self.knots) * self.basis_scales - self.basis_means
        linear_basis = basis[:, 1]
        centred_ages = np.minimum(ages, 1.0)[:, None] * 3 - 1.5
        trends = linear_basis * centred_ages, linear_basis * (2 * abs(centred_ages) - 1.5)
        return np.concatenate([basis.reshape(len(ages), self.knots.size), *trends], axis=1)

    def assemble_features(
        self, ages: FloatArray, scaled_readings: FloatArray, readings: FloatArray, *history_features: FloatArray
    ) -> FloatArray:
        """Return the standardised features, [rows, features]. The unscaled `readings` supply the category codes.

        `history_features` are the moving averages and the integrals. Without them, only the stateless columns result.
        """
        # The age, the intercept, and the age and its square root, which `fit_scaling` standardises.
        time_features = np.empty((len(ages), TIME_COLUMN_COUNT))
        time_features[:] = np.minimum(ages, AGE_GRID[-1])[:, None]
        time_features[:, 1] = 1.0
        time_features[:, 3] = np.sqrt(time_features[:, 0])
        blocks = [time_features, scaled_readings.take(self.varying_inputs, axis=1)]
        if len(self.category_codes):
            blocks.append((readings[:, self.category_inputs] == self.category_codes).astype(float))
        return self.scale_features(np.concatenate([*blocks, *history_features], axis=1))

    def scale_features(self, x: FloatArray) -> FloatArray:
        """Return `x`, which has all the feature columns or only the stateless ones, standardised and clipped."""
        column_count = x.shape[1]
        scaled = (x - self.centre[:column_count]) / self.scale[:column_count]
        np.maximum(scaled, -MAX_FEATURE_MAGNITUDE, out=scaled)
        return np.minimum(scaled, MAX_FEATURE_MAGNITUDE, out=scaled)


def _build_layout(reading_inputs: IntArray, sensor_indices: IntArray, basis_count: int) -> FeatureLayout:
    """Return the layout of `assemble_features`, given the input of each reading column and the sensors."""
    # Each sensor has a moving average, and an integral of each basis function and of each trend.
    block_count = 1 + basis_count + TREND_BASIS_COUNT
    input_indices = np.r_[[-1] * TIME_COLUMN_COUNT, reading_inputs, np.tile(sensor_indices, block_count)]
    stateless_count = TIME_COLUMN_COUNT + len(reading_inputs)
    history_columns = np.arange(stateless_count, len(input_indices)).reshape(block_count, len(sensor_indices)).T
    return FeatureLayout(
        reading_columns=np.arange(TIME_COLUMN_COUNT, stateless_count),
        integral_columns=history_columns[:, 1],
        moving_average_columns=history_columns[:, 0],
        rate_columns=history_columns[:, 2:-TREND_BASIS_COUNT],
        trend_columns=history_columns[:, -TREND_BASIS_COUNT:],
        input_indices=input_indices.astype(np.intp),
    )
