"""The lysozyme paper's ISOA-BP expert: a network with one hidden layer, tuned by the seagull search.

The hyperparameters are [hidden unit count, weight decay, seed of the initial weights].
"""

import warnings
from dataclasses import dataclass

import numpy as np
lazy from sklearn.exceptions import ConvergenceWarning
lazy from sklearn.neural_network import MLPRegressor

from fermsense.core.arrays import FloatArray, IntArray
from fermsense.methods.cross_validation import split_batch_folds
from fermsense.methods.swarms import seagull

# The search space: ln(hidden unit count) and ln(weight decay).
LOWER_BOUNDS = np.log([2, 1e-3])
UPPER_BOUNDS = np.log([20, 10])
# The search is short, because every candidate trains a network from scratch.
POPULATION_SIZE = 6
SEARCH_ROUNDS = 3
FOLD_COUNT = 2
MAX_TUNING_ROWS = 720
MAX_ITERATIONS = 150


@dataclass(frozen=True)
class NeuralNetwork:
    hidden_weights: FloatArray
    """[columns, hidden units]"""
    hidden_biases: FloatArray
    output_weights: FloatArray
    """Both [hidden units]."""
    output_bias: float

    def predict(self, x: FloatArray) -> FloatArray:
        """Return the forward pass [rows] of `x` [rows, columns]."""
        activations = np.tanh(x @ self.hidden_weights + self.hidden_biases)
        predictions: FloatArray = activations @ self.output_weights + self.output_bias
        return predictions


def fit(x: FloatArray, y: FloatArray, hyperparameters: FloatArray) -> NeuralNetwork:
    """Return a network trained on `x` [rows, columns] and `y` [rows]."""
    unit_count, weight_decay, seed = hyperparameters
    network = MLPRegressor(
        hidden_layer_sizes=(round(unit_count),),
        activation="tanh",
        solver="lbfgs",
        alpha=weight_decay,
        max_iter=MAX_ITERATIONS,
        random_state=int(seed),
    )
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        network.fit(x, y)
    hidden_weights, output_weights = network.coefs_
    hidden_biases, output_bias = network.intercepts_
    return NeuralNetwork(hidden_weights, hidden_biases, output_weights[:, 0], float(output_bias[0]))


def tune_hyperparameters(x: FloatArray, y: FloatArray, batch_indices: IntArray, rng: np.random.Generator) -> FloatArray:
    """Return the hyperparameters with the lowest mean squared error on held-out batches."""
    folds = split_batch_folds(batch_indices, FOLD_COUNT, MAX_TUNING_ROWS, rng)
    seed = rng.integers(2**31)

    def decode_position(position: FloatArray) -> FloatArray:
        unit_count, weight_decay = np.exp(position)
        return np.array([round(unit_count), weight_decay, seed])

    def compute_validation_mse(position: FloatArray) -> float:
        errors = []
        for training_rows, validation_rows in folds:
            network = fit(x[training_rows], y[training_rows], decode_position(position))
            errors.append(network.predict(x[validation_rows]) - y[validation_rows])
        return float(np.mean(np.concatenate(errors) ** 2))

    if not folds:
        return decode_position((LOWER_BOUNDS + UPPER_BOUNDS) / 2)
    best = seagull(compute_validation_mse, LOWER_BOUNDS, UPPER_BOUNDS, rng, size=POPULATION_SIZE, rounds=SEARCH_ROUNDS)
    return decode_position(best.position)
