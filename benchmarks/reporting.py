"""Command-line options, error tables and plots that the benchmarks share."""

import argparse
import time
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from joblib import Memory, parallel_config

from fermsense.methods.factory import METHODS
from fermsense.model.summary import ErrorMetrics
from fermsense.training.pipeline import train_from_table

IMAGE_DIRECTORY = Path(__file__).parents[1] / "docs" / "images"
ASSAY_NOISE = "Assay noise"
FOLD_SEARCH_ROUNDS = 5


class TableSplit(NamedTuple):
    training: pd.DataFrame
    test: pd.DataFrame


class BenchmarkRun(NamedTuple):
    """The outcome of one method with one seed."""

    predictions: Any
    training_cpu_s: float


def parse_arguments(description, method_names):
    """Return the seeds, the selected method names, and a decorator that caches results on disk."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=5, help="The number of seeds.")
    parser.add_argument(
        "--only", nargs="+", choices=method_names, default=method_names, help="Run these methods and skip the plot."
    )
    parser.add_argument("--cache", help="A directory that caches results between runs. Clear it when a method changes.")
    arguments = parser.parse_args()
    return range(arguments.seeds), arguments.only, Memory(arguments.cache, verbose=0).cache


def build_method_with_search(name, create_trainer, search, training_batch_count):
    """Return the paper method `name` with the trainer `create_trainer(search)`.

    Training also fits once for each cross-validation fold, to calibrate intervals and to train forecasts. Those fits
    would take 80% of the time, so their searches are limited to `FOLD_SEARCH_ROUNDS`.
    """

    def fit_method(task):
        is_final_fit = len(np.unique(task.rows.batch_indices)) == training_batch_count
        task_search = search if is_final_fit else partial(search, rounds=FOLD_SEARCH_ROUNDS)
        return METHODS[name](task, trainer=create_trainer(task_search))

    return fit_method


def train_and_time(table, recipe, method):
    """Return the model, and the CPU seconds that training took on one core."""
    start = time.process_time()
    with parallel_config("sequential"):
        model = train_from_table(table, recipe, method=method)
    return model, time.process_time() - start


def split_batches(table, training_batch_count):
    """Return the first `training_batch_count` batches for training, and the others for testing."""
    is_training = table["batch"].isin(table["batch"].unique()[:training_batch_count])
    return TableSplit(table[is_training], table[~is_training])


def collect_metric(labs_by_seed, predictions_by_seed, targets, metric_name):
    """Return one field of `ErrorMetrics`, [targets, seeds]."""

    def compute_metric(labs, predictions):
        return getattr(ErrorMetrics.from_predictions(labs.to_numpy(), predictions.to_numpy()), metric_name)

    pairs = list(zip(labs_by_seed, predictions_by_seed, strict=True))
    return np.array(
        [[compute_metric(labs[name], predictions[name]) for labs, predictions in pairs] for name in targets]
    )


def print_table(header, rows):
    """Print a Markdown table of strings."""
    print("", f"| {' | '.join(header)} |", "|---" * len(header) + "|", sep="\n")
    for row in rows:
        print(f"| {' | '.join(row)} |")


def format_mean_and_deviation(metric):
    """Return "mean ± standard deviation" over the seeds, for each target of `metric` [targets, seeds]."""
    return [f"{values.mean():.2f} ± {values.std(ddof=len(values) > 1):.2f}" for values in metric]


def print_rmse_ratios(method_pairs, rmse_by_method, targets):
    """Print each pair's ratio of mean RMSEs, and the number of seeds on which the first method has the lower RMSE."""
    rows = []
    for name, baseline_name in method_pairs:
        if name in rmse_by_method and baseline_name in rmse_by_method:
            cells = [
                f"{rmse.mean() / baseline.mean():.2f} ({np.sum(rmse < baseline)} of {len(rmse)})"
                for rmse, baseline in zip(rmse_by_method[name], rmse_by_method[baseline_name], strict=True)
            ]
            rows.append([f"{name} / {baseline_name}", *cells])
    print_table(["RMSE ratio (seeds won)", *targets], rows)


def print_training_times(runs_by_method):
    """Print each method's mean training time over its `BenchmarkRun`s."""
    rows = [[name, f"{np.mean([run.training_cpu_s for run in runs]):.0f}"] for name, runs in runs_by_method.items()]
    print_table(["Training", "CPU seconds"], rows)


def plot_estimates(image_name, labs, predictions_by_method, units):
    """Save a figure like the papers', for one seed: each target over the test samples, above its absolute errors."""
    figure, axes = plt.subplots(2, len(units), figsize=(11, 5), sharex=True, layout="constrained")
    sample_numbers = np.arange(1.0, len(labs) + 1)
    batch_starts = np.flatnonzero(np.diff(pd.factorize(labs["batch"])[0])) + 1

    def insert_batch_gaps(values):
        return np.insert(np.asarray(values, dtype=float), batch_starts, np.nan)

    positions = insert_batch_gaps(sample_numbers)
    for (value_axes, error_axes), (target, unit) in zip(axes.T, units.items(), strict=True):
        value_axes.plot(sample_numbers, labs[target], "k.", markersize=3, label="lab result", zorder=3)
        for name, predictions in predictions_by_method.items():
            value_axes.plot(positions, insert_batch_gaps(predictions[target]), linewidth=1, label=name)
            error_axes.plot(positions, insert_batch_gaps(abs(predictions[target] - labs[target])), linewidth=0.8)
        value_axes.set(title=f"{target}, {unit} (simulated)")
        error_axes.set(xlabel="lab sample of the test batches")
    axes[1, 0].set_ylabel("absolute error")
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=6, frameon=False)
    figure.savefig(IMAGE_DIRECTORY / f"{image_name}.png", dpi=80)
