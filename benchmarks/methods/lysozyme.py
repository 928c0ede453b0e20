"""The lysozyme paper's comparison on simulated batches: 12 for training (720 samples) and 3 for testing (180).

    python -m benchmarks.methods.lysozyme [--seeds 5]

Prints the tables of docs/papers.md and saves its plot.
"""

from functools import partial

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
from fermsense.methods.factory import METHODS
from fermsense.methods.papers import SeagullProcessTrainer
from fermsense.methods.swarms import seagull
from fermsense.model.recipe import Recipe
from fermsense.model.summary import ESTIMATION_MODES
from fermsense.simulators import simulate
from fermsense.simulators.lysozyme import INPUTS, TARGETS, UNITS

TRAINING_BATCH_COUNT = 12
TEST_BATCH_COUNT = 3
PLAIN_SEARCH = "isoa-gpr, plain search"


def build_gpr_method(name, search=seagull):
    return build_method_with_search(name, SeagullProcessTrainer, search, TRAINING_BATCH_COUNT)


VARIANTS = {
    "isoa-gpr-global": build_gpr_method("isoa-gpr-global"),
    "isoa-bp": METHODS["isoa-bp"],
    "isoa-gpr": build_gpr_method("isoa-gpr"),
    PLAIN_SEARCH: build_gpr_method("isoa-gpr", search=partial(seagull, improved=False)),
    "grey-gp": METHODS["grey-gp"],
}
METHOD_PAIRS = [
    ("isoa-gpr", "isoa-gpr-global"),
    ("isoa-gpr", "isoa-bp"),
    ("isoa-gpr", PLAIN_SEARCH),
    ("grey-gp", "isoa-gpr-global"),
    ("grey-gp", ASSAY_NOISE),
]


def simulate_split(seed, noise=True):
    table = simulate("lysozyme", TRAINING_BATCH_COUNT + TEST_BATCH_COUNT, seed, noise=noise)
    return split_batches(table, TRAINING_BATCH_COUNT)


def run_variant(name, seed):
    """Train one variant, and return its estimates at the lab samples of the test batches, by estimation mode."""
    training_table, test_table = simulate_split(seed)
    recipe = Recipe(targets=TARGETS, inputs=INPUTS, seed=seed)
    model, training_cpu_s = train_and_time(training_table, recipe, VARIANTS[name])
    tables_by_mode = {
        "sample": test_table.drop(columns=["batch", *TARGETS]),
        "sensors": test_table.drop(columns=TARGETS),
        "labs": test_table,
    }
    lab_index = test_table.dropna().index
    estimates = {mode: model.predict(table).loc[lab_index] for mode, table in tables_by_mode.items()}
    return BenchmarkRun(estimates, training_cpu_s)


def print_error_tables(mode, labs, estimates_by_method):
    rmse, rows = {}, []
    for name, by_seed in estimates_by_method.items():
        rmse[name] = collect_metric(labs, by_seed, TARGETS, "rmse")
        max_errors = collect_metric(labs, by_seed, TARGETS, "max_error").mean(axis=1)
        rows.append([name, *format_mean_and_deviation(rmse[name]), *(f"{error:.2f}" for error in max_errors)])
    metric_headers = [f"{metric} {target}" for metric in ("RMSE", "Maximum error") for target in TARGETS]
    print_table([f"Mode `{mode}`", *metric_headers], rows)
    print_rmse_ratios(METHOD_PAIRS, rmse, TARGETS)


def main(seeds, names, cache):
    labs = [simulate_split(seed).test.dropna() for seed in seeds]
    true_values = [simulate_split(seed, noise=False).test.dropna() for seed in seeds]
    runs = {name: [cache(run_variant)(name, seed) for seed in seeds] for name in names}
    for mode in ESTIMATION_MODES:
        estimates = {name: [run.predictions[mode] for run in runs[name]] for name in names}
        print_error_tables(mode, labs, estimates | {ASSAY_NOISE: true_values})
    print_training_times(runs)
    if names == list(VARIANTS):
        first_seed = {name: runs[name][0].predictions["sample"] for name in names if name != PLAIN_SEARCH}
        plot_estimates("lysozyme", labs[0], first_seed, {target: UNITS[target] for target in TARGETS})


if __name__ == "__main__":
    main(*parse_arguments(__doc__, list(VARIANTS)))
