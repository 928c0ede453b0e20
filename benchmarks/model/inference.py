"""Inference time from Python and the command line, against scikit-learn's Gaussian process on the same 720 rows.

    python -m benchmarks.model.inference

The two are timed alternately, and each time is the minimum over the repeats. The data is simulated.
"""

import shutil
import subprocess
import sys
import timeit
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import joblib

import fermsense
from benchmarks.peers import gp
from fermsense.simulators import simulate

TARGETS = ["biomass", "substrate", "activity"]
ROW_COUNT = 100_000
FERMSENSE_EXECUTABLE = Path(sys.executable).with_name("fermsense")
BASELINE_SCRIPT = """
import gp, pandas
table = pandas.read_csv("table.csv")
pandas.DataFrame(gp.predict(gp.load_regressors(), table[{inputs}].to_numpy())).to_csv("baseline.csv", index=False)
"""


def print_timings(label, function, baseline_function, call_count=1):
    """Print the time per call of both functions, from repeats of `call_count` calls."""
    times_ms, baseline_times_ms = [], []
    for _ in range(7 if call_count > 1 else 2):
        times_ms.append(1000 * timeit.timeit(function, number=call_count) / call_count)
        baseline_times_ms.append(1000 * timeit.timeit(baseline_function, number=call_count) / call_count)
    time_ms, baseline_ms = min(times_ms), min(baseline_times_ms)
    print(f"{label:46} {time_ms:9.3f} ms against {baseline_ms:9.3f} ms: {baseline_ms / time_ms:5.2f} times as fast")


def main(working_directory):
    def build_command(*arguments):
        return partial(subprocess.run, arguments, cwd=working_directory, check=True, capture_output=True)

    training_table = simulate("lysozyme", 12, seed=0)
    model, samples = fermsense.train(training_table, TARGETS), training_table.dropna()
    training_x, training_y = samples[model.inputs].to_numpy(), samples[TARGETS].to_numpy()
    baseline = gp.fit_regressors(training_x, training_y)
    shared_baseline = gp.fit_regressors(training_x, training_y, shared_kernel=True)
    model.save(working_directory / "model.joblib")
    joblib.dump(baseline, working_directory / gp.PER_TARGET_PATH)
    shutil.copy(gp.__file__, working_directory)

    test_table = simulate("lysozyme", ROW_COUNT // 240, seed=1)[:ROW_COUNT]
    x = test_table[model.inputs].to_numpy()
    time_h, row = test_table["time_h"].to_numpy()[100:101], x[100:101]
    estimate_sample = partial(model.estimate_samples, time_h, row)
    for label, processes in {"one sample": baseline, "  against one kernel for all targets": shared_baseline}.items():
        print_timings(label, estimate_sample, partial(gp.predict, processes, row), call_count=300)

    predict_command = build_command(FERMSENSE_EXECUTABLE, "predict", "model.joblib", "table.csv", "--out", "out.csv")
    baseline_command = build_command(sys.executable, "-c", BASELINE_SCRIPT.format(inputs=model.inputs))
    tables = {
        "lone samples": test_table.drop(columns=["batch", *TARGETS]),
        "with history": test_table.drop(columns=TARGETS),
        "with history and labs": test_table,
    }
    for label, table in tables.items():
        table.to_csv(working_directory / "table.csv", index=False)
        print_timings(f"{ROW_COUNT:,} rows, {label}", partial(model.predict, table), partial(gp.predict, baseline, x))
        print_timings("  from the command line", predict_command, baseline_command)

    help_command = build_command(FERMSENSE_EXECUTABLE, "--help")
    empty_command = build_command(sys.executable, "-c", "pass")
    print_timings("fermsense --help, against python -c pass", help_command, empty_command, call_count=5)


if __name__ == "__main__":
    with TemporaryDirectory() as directory:
        main(Path(directory))
