"""Compares each paper's improved search with the plain one, and runs the glutamate paper's one-dimensional trial.

    python -m benchmarks.methods.swarms [--seeds 10]

Prints the tables of docs/papers.md and saves its plots. All fermentation data here is simulated.
"""

import argparse
from functools import partial

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy.optimize import rosen
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, WhiteKernel
from sklearn.preprocessing import scale

from benchmarks.reporting import IMAGE_DIRECTORY, print_table
from fermsense.methods.experts import svr
from fermsense.methods.swarms import particles, seagull
from fermsense.simulators import glutamate, lysozyme, simulate

TEST_FUNCTIONS = {
    "Sphere": lambda x: x @ x,
    "Rosenbrock": lambda x: rosen(x + 1),
    "Rastrigin": lambda x: np.sum(x**2 + 10 - 10 * np.cos(2 * np.pi * x)),
}
TRIAL_POINT_COUNT = 50
TRIAL_NOISE_VARIANCE = 0.1
TRIAL_BASELINE = "Mixed kernel, improved swarm"
TRIAL_VARIANTS = {
    TRIAL_BASELINE: {},
    "Mixed kernel, plain swarm": {"search": partial(particles, improved=False)},
    "RBF alone": {"kernel": "rbf"},
    "Polynomial alone": {"kernel": "polynomial"},
}


def minimise_test_function(function, dimension_count, search, seed, rounds=50):
    """Run `search` with a random optimum, so that a bias towards the centre of the bounds gives no advantage."""
    rng = np.random.default_rng(seed)
    optimum = rng.uniform(-4, 4, dimension_count)
    bounds = np.full(dimension_count, 5.0)
    return search(lambda x: function(x - optimum), -bounds, bounds, rng, rounds=rounds)


def tune_gaussian_process(search, seed):
    """Run `search` over the 11 hyperparameters of a GP for biomass, on 120 rows of 12 batches."""
    rows = simulate("lysozyme", 12, seed).dropna().sample(120, random_state=seed)
    x = scale(rows[["time_h", *lysozyme.INPUTS]])
    kernel = ConstantKernel(1, (1e-2, 1e2)) * RBF(np.ones(x.shape[1]), (0.1, 100)) + WhiteKernel(0.1, (1e-4, 1))
    process = GaussianProcessRegressor(kernel, optimizer=None).fit(x, scale(rows.biomass))

    def compute_loss(position):
        return -process.log_marginal_likelihood(position, clone_kernel=False)

    return search(compute_loss, *kernel.bounds.T, np.random.default_rng(seed))


def tune_sugar_forecast(search, seed):
    """Run `search` over the hyperparameters of an SVR for the change in sugar in 2 h, on 76 rows of 4 batches."""
    rows = simulate("glutamate", 4, seed).dropna()
    rows = rows.assign(change=-rows.groupby("batch").sugar.diff(-1)).dropna()
    x = scale(rows[["time_h", "do", *glutamate.TARGETS]])
    batch_indices, _ = pd.factorize(rows.batch)
    return svr.search_hyperparameters(x, scale(rows.change), batch_indices, np.random.default_rng(seed), search=search)


def compare_search_variants(search, dimension_count, tuning_problems, seeds):
    """Print and plot the improved and the plain `search`, with the same initial positions and budget."""
    problems = {
        f"{name}, {dimension_count}-D": partial(minimise_test_function, function, dimension_count)
        for name, function in TEST_FUNCTIONS.items()
    }
    problems["Rastrigin, 500 rounds"] = partial(problems[f"Rastrigin, {dimension_count}-D"], rounds=500)
    problems |= tuning_problems
    figure, all_axes = plt.subplots(1, len(problems), figsize=(13, 2.8), layout="constrained")
    rows = []
    for axes, (name, solve) in zip(all_axes, problems.items(), strict=True):
        final_fitness = []
        for label, improved in {"improved": True, "plain": False}.items():
            histories = np.array([solve(partial(search, improved=improved), seed).history for seed in seeds])
            lower_quartile, median, upper_quartile = np.quantile(histories, [0.25, 0.5, 0.75], axis=0)
            axes.plot(median, "-" if improved else "--", label=label)
            axes.fill_between(range(len(median)), lower_quartile, upper_quartile, alpha=0.2)
            final_fitness.append(histories[:, -1])
        axes.set_title(name, fontsize=10)
        axes.set(xlabel="round", yscale="linear" if name in tuning_problems else "log")
        counts = [str(sum(compare(*final_fitness))) for compare in (np.less, np.equal, np.greater)]
        rows.append([name, *(f"{np.median(fitness):.4g}" for fitness in final_fitness), ", ".join(counts)])
    print_table([search.__name__, "Improved", "Plain", "Improved wins, ties, loses"], rows)
    all_axes[0].set_ylabel("best fitness: median, quartiles")
    all_axes[0].legend()
    figure.savefig(IMAGE_DIRECTORY / f"search-{search.__name__}.png", dpi=80)


def fit_trial_curve(x, y, test_x, seed, options):
    """Return the predictions at `test_x` of an SVR that is tuned with `options`. `x` must have zero mean."""
    result = svr.search_hyperparameters(scale(x), scale(y), np.arange(len(x)), np.random.default_rng(seed), **options)
    regressor = svr.fit(scale(x), scale(y), result.position)
    return regressor.predict(test_x / x.std()) * y.std() + y.mean()


def run_one_dimensional_trial(seeds):
    """Fit noisy points of sin(x)/x, and print and plot each variant's error against the noise-free function."""
    x = np.linspace(-10, 10, TRIAL_POINT_COUNT)[:, None]
    test_x = np.linspace(-10, 10, 400)[:, None]
    true_curve = np.sinc(test_x[:, 0] / np.pi)
    noise = [np.random.default_rng([seed, 1]).normal(0, TRIAL_NOISE_VARIANCE**0.5, len(x)) for seed in seeds]
    y_by_seed = np.sinc(x[:, 0] / np.pi) + np.array(noise)

    curves, rmse, rows = {}, {}, []
    for name, options in TRIAL_VARIANTS.items():
        curves[name] = [fit_trial_curve(x, y, test_x, seed, options) for seed, y in zip(seeds, y_by_seed, strict=True)]
        rmse[name] = np.sqrt(np.mean((curves[name] - true_curve) ** 2, axis=1))
        baseline_win_count = sum(rmse[TRIAL_BASELINE] < rmse[name])
        rows.append([name, f"{rmse[name].mean():.3f}", f"{rmse[name].max():.3f}", str(baseline_win_count)])
    print_table(["One-dimensional trial", "Mean RMSE", "Worst", "Seeds on which the first row is better"], rows)

    median_index = np.argsort(rmse[TRIAL_BASELINE])[len(seeds) // 2]
    figure, axes = plt.subplots(figsize=(8, 3.2), layout="constrained")
    for name, line_style in zip(curves, ["-", "--", ":", "-."], strict=True):
        axes.plot(test_x, curves[name][median_index], line_style, label=name)
    axes.plot(test_x, true_curve, "k", linewidth=0.8, label="sin(x)/x")
    axes.plot(x, y_by_seed[median_index], ".", color="grey", label="Points of the median seed")
    axes.set(xlabel="x", ylabel="y")
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(IMAGE_DIRECTORY / "search-trial.png", dpi=80)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=10, help="The number of seeds.")
    seeds = range(parser.parse_args().seeds)
    compare_search_variants(seagull, 10, {"GP on simulated rows": tune_gaussian_process}, seeds)
    compare_search_variants(particles, 4, {"SVR on simulated rows": tune_sugar_forecast}, seeds)
    run_one_dimensional_trial(seeds)


if __name__ == "__main__":
    main()
