"""Compares `fermsense serve` with general-purpose model servers that run scikit-learn's Gaussian process.

    python benchmarks/api/serving.py DIRECTORY [--python312 python3.12] [--seconds 5] [--rounds 3] [--only NAME]

It requires wrk. Each peer is installed in its own virtual environment in DIRECTORY. Every server has one worker and
receives the same simulated load, one server at a time. Each figure is the median over the rounds.
"""

import argparse
import json
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count, islice
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import pandas as pd
import psutil
from peer_servers import PEERS_DIRECTORY, SHARED_KERNEL_PEER, build_peer_specs
from server_harness import (
    HEADERS,
    MODEL_PATH,
    TARGETS,
    PostRequest,
    RunningServer,
    ServerSpec,
    build_fermsense_spec,
    run_server,
)

import fermsense
from fermsense.simulators import simulate

FERMSENSE = "fermsense"
CONNECTION_COUNT = 16
BATCH_COUNT = 64
MAX_READINGS_PER_S = 4000
"""Above the server's capacity, so that wrk never repeats a reading."""


class LoadResult(NamedTuple):
    requests_per_s: float
    p99_ms: float


def apply_load(spec: ServerSpec, requests: list[PostRequest], duration_s: int, target_rate: float = 0) -> LoadResult:
    """Send `requests` cyclically with wrk: at `target_rate` requests/s, or as fast as possible if that is 0."""
    mean_delay_ms = 1000 * CONNECTION_COUNT / target_rate if target_rate else 0
    with TemporaryDirectory() as directory:
        requests_path = Path(directory, "requests")
        requests_path.write_text("".join(f"{path} {json.dumps(body)}\n" for path, body in requests))
        command = ["wrk", "-t1", f"-c{CONNECTION_COUNT}", f"-d{duration_s}", "-s", PEERS_DIRECTORY / "load.lua"]
        for name, value in HEADERS.items():
            command += ["-H", f"{name}: {value}"]
        command += [spec.url, "--", requests_path, str(mean_delay_ms)]
        output = subprocess.check_output(command, text=True)
    total_rate, p99_ms, failure_count = map(float, output.split()[-3:])
    if failure_count:
        print(f"{failure_count:.0f} requests to {spec.executable} failed.")
    return LoadResult(total_rate - failure_count / duration_s, p99_ms)


def generate_readings(spec: ServerSpec, batch: pd.DataFrame, inputs: list[str]) -> Iterator[PostRequest]:
    """Create batches that are 24 h old with hourly lab results, then yield a reading for each at 10 s intervals."""
    paths = [f"/v1/batches/{index}/readings" for index in range(BATCH_COUNT)]
    history = [
        {"time_h": row["time_h"], "readings": row[inputs].to_dict(), "results": row[TARGETS].dropna().to_dict()}
        for _, row in batch[batch["time_h"] <= 24].iterrows()
    ]
    with spec.create_client() as http:
        for path in paths:
            http.post(path, json=history).raise_for_status()
    for poll_index in count(1):
        time_h = 24 + poll_index / 360
        readings = {tag: round(float(np.interp(time_h, batch["time_h"], batch[tag])), 4) for tag in inputs}
        for path in paths:
            yield PostRequest(path, {"time_h": time_h, "readings": readings})


@contextmanager
def prepare_and_run_server(name: str, spec: ServerSpec, directory: Path) -> Iterator[RunningServer]:
    if name != FERMSENSE:
        # A pickle is only valid for the scikit-learn version that wrote it, so the peer's interpreter fits the model.
        subprocess.run([spec.executable.with_name("python"), "gp.py"], cwd=directory, check=True)
    with run_server(spec, directory) as server:
        yield server


def measure_startup_s(name: str, spec: ServerSpec, directory: Path) -> float:
    with prepare_and_run_server(name, spec, directory) as server:
        return server.startup_s


def measure_memory_mb(process: psutil.Process) -> float:
    return sum(member.memory_info().rss for member in [process, *process.children(recursive=True)]) / 1e6


def measure_load(specs: dict[str, ServerSpec], duration_s: int, round_count: int, rate: float = 0) -> pd.DataFrame:
    """Return each server's median `LoadResult`. The rounds are interleaved, so that noise affects all servers alike."""
    rounds = [
        [apply_load(spec, spec.requests, duration_s, rate) for spec in specs.values()] for _ in range(round_count)
    ]
    return pd.DataFrame(np.median(rounds, axis=0), index=list(specs), columns=LoadResult._fields)


def measure_servers(
    specs: dict[str, ServerSpec], directory: Path, readings: Iterator[PostRequest], duration_s: int, round_count: int
) -> pd.DataFrame:
    """Return a row of figures for each server. `readings` is the load for fermsense's `readings` route."""
    results = pd.DataFrame(index=list(specs))
    for name, spec in specs.items():
        results.loc[name, "start (s)"] = median(measure_startup_s(name, spec, directory) for _ in range(round_count))
    with ExitStack() as stack:
        servers = {
            name: stack.enter_context(prepare_and_run_server(name, spec, directory)) for name, spec in specs.items()
        }
        results["requests/s"] = measure_load(specs, duration_s, round_count)["requests_per_s"]
        best_peer_rate = results["requests/s"].drop([FERMSENSE, SHARED_KERNEL_PEER], errors="ignore").max()
        half_load = measure_load(specs, duration_s, round_count, best_peer_rate / 2)
        results["half load (requests/s)"] = half_load["requests_per_s"]
        results["p99 (ms)"] = half_load["p99_ms"]
        results["memory (MB)"] = [measure_memory_mb(server.process) for server in servers.values()]

        reading_rates = []
        for _ in range(round_count):
            requests = list(islice(readings, MAX_READINGS_PER_S * duration_s))
            reading_rates.append(apply_load(specs[FERMSENSE], requests, duration_s).requests_per_s)
        results.loc[FERMSENSE, "readings/s"] = median(reading_rates)
    return results


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path, help="where the peers are installed")
    parser.add_argument("--python312", default="python3.12", help="the interpreter for MLServer")
    parser.add_argument("--seconds", type=int, default=5, help="the duration of each round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="measure only the peers whose name contains this text")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    training_table = simulate("lysozyme", 12, seed=0)
    batch = simulate("lysozyme", 1, seed=1)
    model = fermsense.train(training_table, TARGETS)
    rows = batch[model.inputs].to_numpy().tolist()
    samples = [
        {"time_h": time_h, "readings": dict(zip(model.inputs, row, strict=True))}
        for time_h, row in zip(batch["time_h"], rows, strict=True)
    ]
    peer_specs = build_peer_specs(arguments.directory.resolve(), arguments.python312, rows)
    specs = {FERMSENSE: build_fermsense_spec(samples)}
    specs |= {name: spec for name, spec in peer_specs.items() if arguments.only in name}

    with TemporaryDirectory(dir=arguments.directory) as temporary_directory:
        directory = Path(temporary_directory, "work").resolve()
        shutil.copytree(PEERS_DIRECTORY, directory)
        model.save(directory / MODEL_PATH)
        labelled_rows = training_table.dropna()
        np.savez(directory / "rows.npz", x=labelled_rows[model.inputs], y=labelled_rows[TARGETS])
        readings = generate_readings(specs[FERMSENSE], batch, model.inputs)
        results = measure_servers(specs, directory, readings, arguments.seconds, arguments.rounds)
    print(results.round(2).to_string())


if __name__ == "__main__":
    main()
