"""The peers' model: scikit-learn's Gaussian process. Run as a script, it fits the model to rows.npz and saves it."""

import os

import joblib
import numpy as np
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import Matern, WhiteKernel

PER_TARGET_PATH = "per_target.joblib"
SHARED_KERNEL_PATH = "shared_kernel.joblib"


def fit_regressors(x, y, shared_kernel=False):
    """Return a regressor for each column of `y` or, with `shared_kernel`, one for all columns.

    Only separate regressors allow each target its own length scales and noise level.
    """
    kernel = Matern(2 * x.std(axis=0), nu=2.5) + WhiteKernel(0.01)
    label_sets = [y] if shared_kernel else y.T
    return [GaussianProcessRegressor(kernel, normalize_y=True, optimizer=None).fit(x, labels) for labels in label_sets]


def predict(regressors, x):
    """Return [rows, 2 × targets]: each regressor's means, followed by its standard deviations."""
    return np.column_stack([output for regressor in regressors for output in regressor.predict(x, return_std=True)])


def load_regressors():
    return joblib.load(SHARED_KERNEL_PATH if "SHARED_KERNEL" in os.environ else PER_TARGET_PATH)


if __name__ == "__main__":
    training_data = np.load("rows.npz")
    joblib.dump(fit_regressors(**training_data), PER_TARGET_PATH)
    joblib.dump(fit_regressors(**training_data, shared_kernel=True), SHARED_KERNEL_PATH)
