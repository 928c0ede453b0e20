"""Measures training on many simulated batches, each with 30 inputs and 20 lab samples of three targets.

    python benchmarks/training/scaling.py [BATCH_COUNT...]

Memory is the peak of the resident set size, summed over this process and its workers.
"""

import sys
import threading
import time
import timeit
from contextlib import suppress

import numpy as np
import pandas as pd
import psutil

import fermsense
from fermsense.simulators import PLANTS, simulate

SIMULATOR = PLANTS["lysozyme"]
TARGETS, SENSORS = list(SIMULATOR.assays), list(SIMULATOR.sensors)
EXTRA_INPUT_COUNT = 22
LAB_INTERVAL_H = 3
TIMED_CALL_COUNT = 200


def simulate_table(batch_count: int, seed: int) -> pd.DataFrame:
    """Return batches with the simulator's eight sensors, and extra inputs that are noisy mixtures of them."""
    table = simulate("lysozyme", batch_count, seed)
    table.loc[table["time_h"] % LAB_INTERVAL_H != 0, TARGETS] = np.nan
    spans = np.array([tag.high - tag.low for tag in SIMULATOR.sensors.values()])
    mixing_matrix = np.random.default_rng(0).normal(size=(len(SENSORS), EXTRA_INPUT_COUNT))
    noise = np.random.default_rng(seed).normal(0, 0.05, (len(table), EXTRA_INPUT_COUNT))
    extra_inputs = (table[SENSORS] / spans).to_numpy() @ mixing_matrix + noise
    return table.join(pd.DataFrame(extra_inputs).add_prefix("tag"))


def record_memory(samples_bytes: list[int]) -> None:
    """Append the total resident set size to `samples_bytes` five times a second. It never returns."""
    parent = psutil.Process()
    while True:
        with suppress(psutil.Error):  # A worker may exit between the listing and the query.
            processes = [parent, *parent.children(recursive=True)]
            samples_bytes.append(sum(process.memory_info().rss for process in processes))
        time.sleep(0.2)


def measure_latency(model: fermsense.Model, table: pd.DataFrame) -> float:
    """Return the time to estimate one sample, in seconds."""
    time_h, readings = np.array([25.0]), table[model.inputs].to_numpy()[100:101]
    durations_s = timeit.repeat(lambda: model.estimate_samples(time_h, readings), number=TIMED_CALL_COUNT)
    return min(durations_s) / TIMED_CALL_COUNT


def main(batch_counts: list[int]) -> None:
    test_table = simulate_table(20, seed=1)
    memory_samples_bytes: list[int] = []
    threading.Thread(target=record_memory, args=[memory_samples_bytes], daemon=True).start()
    for batch_count in batch_counts:
        table = simulate_table(batch_count, seed=0)
        start_time = time.perf_counter()
        model = fermsense.train(table, TARGETS)
        training_s = time.perf_counter() - start_time
        latency_s = measure_latency(model, test_table)
        errors = model.predict(test_table.drop(columns=TARGETS))[TARGETS] - test_table[TARGETS]
        rmse = ((errors**2).mean() ** 0.5).round(2).to_dict()
        print(
            f"{batch_count} batches, {table['biomass'].count()} lab samples:"
            f" {training_s:.0f} s, {max(memory_samples_bytes) / 1e9:.2f} GB;"
            f" an estimate takes {1e6 * latency_s:.0f} µs; RMSE {rmse}",
            flush=True,
        )


if __name__ == "__main__":
    main([int(argument) for argument in sys.argv[1:]] or [100, 1000])
