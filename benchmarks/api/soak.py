"""Soak test: reports memory and latency while 200 running batches receive simulated readings and lab results.

    python benchmarks/api/soak.py [--readings 1000000] [--list 10]

The batches receive their readings in round-robin order, in groups of `--list`. The last reading of each group is sent
in a separate request, whose latency is measured.
"""

import argparse
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import numpy as np
from server_harness import MODEL_PATH, TARGETS, build_fermsense_spec, run_server

import fermsense
from fermsense.simulators import simulate

BATCH_COUNT = 200
REPORT_COUNT = 10
BATCH_DURATION_H = 60


def simulate_samples(inputs: list[str], sample_count: int) -> list[dict]:
    """Return one simulated batch, interpolated to `sample_count` samples, with its lab results."""
    batch = simulate("lysozyme", 1, seed=1)
    rng = np.random.default_rng(0)
    times_h = np.linspace(0, BATCH_DURATION_H, sample_count)
    series = {
        tag: np.interp(times_h, batch["time_h"], batch[tag]) * rng.normal(1, 1e-4, sample_count) for tag in inputs
    }
    samples = [
        {"time_h": time_h, "readings": {tag: values[index] for tag, values in series.items()}}
        for index, time_h in enumerate(times_h)
    ]
    lab_rows = batch.dropna()
    lab_indices = np.searchsorted(times_h, lab_rows["time_h"])
    for index, results in zip(lab_indices, lab_rows[TARGETS].to_dict("records"), strict=True):
        samples[index]["results"] = results
    return samples


def post_to_all_batches(http: httpx.Client, samples: list[dict]) -> list[float]:
    """Post `samples` to every batch, and return the latencies in ms of the last sample's requests."""
    *earlier_samples, last_sample = samples
    latencies_ms = []
    for batch_index in range(BATCH_COUNT):
        path = f"/v1/batches/{batch_index}/readings"
        if earlier_samples:
            http.post(path, json=earlier_samples).raise_for_status()
        start_time = time.perf_counter()
        http.post(path, json=last_sample).raise_for_status()
        latencies_ms.append(1000 * (time.perf_counter() - start_time))
    return latencies_ms


def run_soak_test(reading_count: int, group_size: int, directory: Path) -> None:
    model = fermsense.train(simulate("lysozyme", 12, seed=0), TARGETS)
    model.save(directory / MODEL_PATH)
    samples = simulate_samples(model.inputs, reading_count // BATCH_COUNT)
    spec = build_fermsense_spec(samples[:1])
    with run_server(spec, directory) as server, spec.create_client() as http:
        for group_starts in np.array_split(np.arange(0, len(samples), group_size), REPORT_COUNT):
            latencies_ms = []
            for start in group_starts:
                latencies_ms += post_to_all_batches(http, samples[start : start + group_size])
            posted_count = BATCH_COUNT * min(start + group_size, len(samples))
            print(
                f"{posted_count:9,} readings: {server.process.memory_info().rss / 1e6:.0f} MB,"
                f" median {np.median(latencies_ms):.1f} ms, p99 {np.quantile(latencies_ms, 0.99):.1f} ms,"
                f" database {(directory / 'fermsense.db').stat().st_size / 1e6:.0f} MB",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--readings", type=int, default=1_000_000, help="the total over all batches")
    parser.add_argument("--list", type=int, default=10, help="the number of readings per group")
    arguments = parser.parse_args()
    with TemporaryDirectory() as directory:
        run_soak_test(arguments.readings, arguments.list, Path(directory))


if __name__ == "__main__":
    main()
