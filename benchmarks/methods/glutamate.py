"""The glutamate paper's comparison on simulated batches: 4 for training and 2 for testing, with a 2 h horizon.

    python -m benchmarks.methods.glutamate [--seeds 5]

A forecast uses the paper's inputs up to its origin: time, dissolved oxygen and lab results. Prints the tables of
docs/papers.md and saves its plot. The paper's one-dimensional trial is in benchmarks/methods/swarms.py.
"""

import time
from dataclasses import dataclass
from functools import partial

from benchmarks.methods.swarms import tune_sugar_forecast
from benchmarks.reporting import (
    ASSAY_NOISE,
    BenchmarkRun,
    build_method_with_search,
    collect_metric,
    format_mean_and_deviation,
    parse_arguments,
    plot_estimates,
    print_rmse_ratios,
    print_table,
    print_training_times,
    split_batches,
    train_and_time,
)
from fermsense.methods.experts import svr
from fermsense.methods.factory import METHODS
from fermsense.methods.swarms import SearchAlgorithm, particles
from fermsense.model.recipe import Recipe
from fermsense.simulators import simulate
from fermsense.simulators.glutamate import INPUTS, TARGETS, UNITS

TRAINING_BATCH_COUNT = 4
TEST_BATCH_COUNT = 2
HORIZON_H = 2
SCORED_TARGETS = ["glutamate", "sugar"]
NO_CHANGE = "No change"
ALL_SENSORS = "grey-gp, with feed and volume"


@dataclass(frozen=True)
class SvrTrainer:
    """Trains the SVR with a configurable search and kernel."""

    search: SearchAlgorithm
    kernel: svr.KernelName = "mixed"
    fit = staticmethod(svr.fit)

    def tune_hyperparameters(self, x, y, batch_indices, rng):
        return svr.search_hyperparameters(x, y, batch_indices, rng, kernel=self.kernel, search=self.search).position


def build_svr_method(name, search=particles, kernel="mixed"):
    return build_method_with_search(name, partial(SvrTrainer, kernel=kernel), search, TRAINING_BATCH_COUNT)


SVR_ABLATIONS = {
    "ipso-svr, plain swarm": build_svr_method("ipso-svr", search=partial(particles, improved=False)),
    "ipso-svr, RBF alone": build_svr_method("ipso-svr", kernel="rbf"),
    "ipso-svr, polynomial alone": build_svr_method("ipso-svr", kernel="polynomial"),
}
VARIANTS = {
    "ipso-svr": build_svr_method("ipso-svr"),
    **SVR_ABLATIONS,
    "grey-svr": build_svr_method("grey-svr"),
    "grey-gp": METHODS["grey-gp"],
    ALL_SENSORS: METHODS["grey-gp"],
}


def simulate_split(seed, noise=True):
    table = simulate("glutamate", TRAINING_BATCH_COUNT + TEST_BATCH_COUNT, seed, noise=noise)
    return split_batches(table, TRAINING_BATCH_COUNT)


def select_scored_rows(table):
    """Return the lab samples that can be forecast: all but the first of each batch."""
    return table.dropna().query("time_h > 0")


def shift_to_next_sample(forecasts, test_table):
    """Return the forecast made at each lab sample, indexed by the next lab sample, which is one horizon later."""
    at_origins = forecasts.loc[test_table.dropna().index, SCORED_TARGETS]
    return at_origins.shift().loc[select_scored_rows(test_table).index]


def run_variant(name, seed):
    """Train one variant, and return its forecasts for the scored rows of the test batches."""
    training_table, test_table = simulate_split(seed)
    recipe = Recipe(targets=TARGETS, inputs=INPUTS if name == ALL_SENSORS else ["do"], horizon_h=HORIZON_H, seed=seed)
    model, training_cpu_s = train_and_time(training_table, recipe, VARIANTS[name])
    return BenchmarkRun(shift_to_next_sample(model.predict(test_table), test_table), training_cpu_s)


def measure_search_cpu_s(seed):
    start = time.process_time()
    tune_sugar_forecast(particles, seed)
    return time.process_time() - start


def main(seeds, names, cache):
    test_tables = [simulate_split(seed).test for seed in seeds]
    labs = [select_scored_rows(table) for table in test_tables]
    runs = {name: [cache(run_variant)(name, seed) for seed in seeds] for name in names}
    forecasts = {
        NO_CHANGE: [shift_to_next_sample(table, table) for table in test_tables],
        **{name: [run.predictions for run in runs[name]] for name in names},
        ASSAY_NOISE: [select_scored_rows(simulate_split(seed, noise=False).test) for seed in seeds],
    }

    rmse, rows = {}, []
    for name, by_seed in forecasts.items():
        rmse[name] = collect_metric(labs, by_seed, SCORED_TARGETS, "rmse")
        relative_errors = collect_metric(labs, by_seed, SCORED_TARGETS, "relative_error").mean(axis=1)
        rows.append([name, *format_mean_and_deviation(rmse[name]), *(f"{error:.2%}" for error in relative_errors)])
    metric_headers = [f"{metric} {target}" for metric in ("RMSE", "Relative,") for target in SCORED_TARGETS]
    print_table(["Method", *metric_headers], rows)

    method_pairs = [("ipso-svr", other) for other in (*SVR_ABLATIONS, "grey-svr")]
    method_pairs += [(name, NO_CHANGE) for name in names] + [("grey-gp", ASSAY_NOISE)]
    print_rmse_ratios(method_pairs, rmse, SCORED_TARGETS)
    print_training_times(runs)
    max_search_cpu_s = max(map(measure_search_cpu_s, seeds))
    print(f"\nOne full search (20 particles, 50 rounds, 76 rows): at most {max_search_cpu_s:.1f} s.")
    if names == list(VARIANTS):
        first_seed = {name: forecasts[name][0] for name in (NO_CHANGE, "ipso-svr", "grey-svr", "grey-gp")}
        plot_estimates("glutamate", labs[0], first_seed, {target: UNITS[target] for target in SCORED_TARGETS})


if __name__ == "__main__":
    main(*parse_arguments(__doc__, list(VARIANTS)))
