"""Crashes, a full disk, database outages, replicas and model reloads, against server processes.

KILL_ROUNDS sets the number of SIGKILLs in the crash test.
"""

import itertools
import os
import random
import resource
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

import httpx
import pandas as pd
import pytest

from tests.support import simulated_process
from tests.support.postgres import PASSWORD
from tests.support.server import ServerProcess, wait_until
from tests.support.simulated_process import assert_predictions_match, parse_csv, to_lab_samples, to_samples

pytestmark = pytest.mark.slow
KILL_ROUNDS = int(os.environ.get("KILL_ROUNDS", 3))
TABLE = simulated_process.simulate_batch(10)
SAMPLES = to_samples(TABLE, include_labs=True)
PREDICT_PATH = "/v1/models/plant/predict"
READINGS_PATH = "/v1/batches/B/readings"


class PlantRequest(NamedTuple):
    sent_at_h: float
    route: str
    body: dict

    def post_to_batch(self, http, batch_name):
        return http.post(f"/v1/batches/{batch_name}/{self.route}", json=self.body).raise_for_status().json()


def build_requests(table):
    """Return a batch's requests in the order of sending, with each lab result delayed by 1 h."""
    requests = [PlantRequest(sample["time_h"], "readings", sample) for sample in to_samples(table)]
    requests += [PlantRequest(sample["time_h"] + 1, "labs", sample) for sample in to_lab_samples(table)]
    return sorted(requests, key=lambda request: request.sent_at_h)


def assert_estimates_close(actual, expected):
    def flatten_estimates(prediction):
        return [estimate[field] for estimate in prediction["estimates"].values() for field in ("value", "low", "high")]

    assert flatten_estimates(actual) == pytest.approx(flatten_estimates(expected), rel=1e-7, abs=1e-8)


def assert_requests_stored(http, batch_name, requests):
    stored = parse_csv(http.get(f"/v1/batches/{batch_name}/table.csv").text).set_index("time_h").to_dict()
    for request in requests:
        values = request.body["results" if request.route == "labs" else "readings"]
        assert {column: stored[column][request.body["time_h"]] for column in values} == values


def test_sigkill_during_concurrent_writes_loses_no_acknowledged_request(
    tmp_path, models_directory, database_url, model
):
    step_h = 1 / 2 ** (KILL_ROUNDS + 4).bit_length()  # Gives enough requests for all rounds, at exact binary times.
    tables = {f"B{seed}": simulated_process.simulate_batch(seed, step_h=step_h) for seed in range(10, 16)}
    requests = {name: build_requests(table) for name, table in tables.items()}
    responses = {name: [] for name in tables}
    rng = random.Random(0)

    def send_remaining_requests(name):
        """Return True if all were acknowledged, and False if the connection was lost."""
        with httpx.Client(base_url=server.url, timeout=60, verify=False) as http:
            for request in requests[name][len(responses[name]) :]:
                try:
                    responses[name].append(request.post_to_batch(http, name))
                except httpx.TransportError:
                    return False
        return True

    def count_responses():
        return sum(map(len, responses.values()))

    with ServerProcess(tmp_path, "--database", database_url) as server, ThreadPoolExecutor(len(tables)) as executor:
        for _ in range(KILL_ROUNDS):
            kill_threshold = count_responses() + rng.randint(20, 80)
            outcomes = executor.map(send_remaining_requests, tables)
            while count_responses() < kill_threshold:
                time.sleep(0.002)
            server.kill()
            assert False in list(outcomes)
            server.start()
            for name in tables:
                if responses[name]:
                    assert_requests_stored(server.http, name, requests[name][: len(responses[name])])
        assert all(executor.map(send_remaining_requests, tables))

        for name, table in tables.items():
            batch = server.http.get(f"/v1/batches/{name}").json()
            assert_predictions_match(batch["present"], model.predict(table).tail(1))
        # The intermediate predictions also equal those of an uninterrupted run.
        for request, response in zip(requests["B10"], responses["B10"], strict=True):
            expected = request.post_to_batch(server.http, "uninterrupted")
            if request.route == "readings":
                assert_estimates_close(response, expected)


def test_alternating_between_two_replicas_equals_one_replica(tmp_path, models_directory, postgres_url, model):
    with (
        ServerProcess(tmp_path, "--database", postgres_url) as first,
        ServerProcess(tmp_path, "--database", postgres_url) as second,
    ):
        for request, replica in zip(build_requests(TABLE), itertools.cycle([first, second])):
            actual = request.post_to_batch(replica.http, "shared")
            expected = request.post_to_batch(first.http, "reference")
            if request.route == "readings":
                assert_estimates_close(actual, expected)
        batch = second.http.get("/v1/batches/shared").json()
    assert_predictions_match(batch["present"], model.predict(TABLE).tail(1))


def test_workers_share_batches_and_aggregate_metrics(tmp_path, models_directory, model):
    with ServerProcess(tmp_path, "--workers", 2, headers={"Connection": "close"}) as server:
        predictions = [server.http.post(READINGS_PATH, json=sample).json() for sample in SAMPLES]
        assert_predictions_match(predictions, model.predict(TABLE))
        expected_line = 'fermsense_request_seconds_count{route="/v1/batches/{batch}/readings",status="200"} 81.0'
        wait_until(lambda: expected_line in server.http.get("/metrics").text)
        assert server.stop() == 0


def assert_recovery_from_outage(server, model, outage):
    """Check that only the requests that need the database fail inside the context manager `outage`."""
    http = server.http
    predictions = [http.post(READINGS_PATH, json=sample).json() for sample in SAMPLES[:40]]
    with outage:
        response = http.post(READINGS_PATH, json=SAMPLES[40] | {"readings": {"ph": 5.0}})
        assert response.status_code == 503
        assert "retry-after" in response.headers
        assert http.post(PREDICT_PATH, json=SAMPLES[0]).status_code == 200
        assert http.get("/readyz").json() == {"status": "ready", "models": 1, "store": "unavailable"}
        assert http.get("/v1/models").json()[0]["name"] == "plant"
        assert "fermsense_store_up 0.0" in http.get("/metrics").text
    predictions += [http.post(READINGS_PATH, json=sample).json() for sample in SAMPLES[40:]]
    assert_predictions_match(predictions, model.predict(TABLE))
    assert "fermsense_store_up 1.0" in http.get("/metrics").text
    assert "Database available again" in server.log


@contextmanager
def simulate_full_disk(server):
    """Limit the server's file size to the current size of SQLite's write-ahead log."""
    wal_size = (server.directory / "fermsense.db-wal").stat().st_size
    previous_limits = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (wal_size, resource.RLIM_INFINITY))
    try:
        yield
    finally:
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, previous_limits)


@contextmanager
def simulate_database_outage(postgres):
    postgres.stop()
    try:
        yield
    finally:
        postgres.start()


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="prlimit requires Linux.")
def test_full_disk_returns_503_until_space_is_available(tmp_path, models_directory, model):
    with ServerProcess(tmp_path) as server:
        assert_recovery_from_outage(server, model, simulate_full_disk(server))


def test_database_outage_returns_503_until_recovery(tmp_path, models_directory, postgres, postgres_url, model):
    with ServerProcess(tmp_path, "--database", postgres_url, "--log-level", "debug") as server:
        assert_recovery_from_outage(server, model, simulate_database_outage(postgres))
    assert PASSWORD not in server.log


def test_service_starts_while_the_database_is_unavailable(tmp_path, models_directory, postgres, postgres_url):
    postgres.stop()
    with ServerProcess(tmp_path, "--database", postgres_url) as server:
        statuses = [server.http.post(path, json=SAMPLES[0]).status_code for path in (PREDICT_PATH, READINGS_PATH)]
        postgres.start()
        assert statuses == [200, 503]
        assert server.http.post(READINGS_PATH, json=SAMPLES[0]).status_code == 200


def test_adding_corrupting_and_replacing_a_model_fails_no_request(tmp_path):
    model_path = tmp_path / "models/plant.joblib"
    old_model = simulated_process.train_model()
    new_model = simulated_process.train_model(first_seed=20)
    is_replaced = threading.Event()

    def post_until_new_version():
        predictions = []
        while not (is_replaced.wait(0.005) and predictions and predictions[-1]["version"] == new_model.version):
            sample = {"time_h": len(predictions) / 2000, "readings": SAMPLES[0]["readings"]}
            for path in (PREDICT_PATH, READINGS_PATH):
                predictions.append(server.http.post(path, json=sample).raise_for_status().json())
        return predictions

    with ServerProcess(tmp_path) as server, ThreadPoolExecutor() as executor:
        assert server.http.get("/readyz").status_code == 503
        old_model.save(model_path)
        wait_until(lambda: server.http.get("/readyz").is_success)
        future = executor.submit(post_until_new_version)
        try:
            model_path.write_bytes(model_path.read_bytes()[:500])
            load_error = wait_until(lambda: server.http.get("/v1/models").json()[0]["problem"])
            assert 'fermsense_model_refused{model="plant"} 1.0' in server.http.get("/metrics").text
            assert load_error[:20] in server.log
        finally:
            new_model.save(model_path)
            is_replaced.set()
        predictions = future.result(timeout=30)
        table = parse_csv(server.http.get("/v1/batches/B/table.csv").text)
    versions = [version for version, _ in itertools.groupby(prediction["version"] for prediction in predictions)]
    assert versions == [old_model.version, new_model.version]
    assert_predictions_match(predictions[-1:], new_model.predict(table).tail(1))


def test_graceful_shutdown_completes_a_request_in_progress(tmp_path, models_directory):
    def stream_body_with_sigterm():
        yield b'{"time_h": 0,'
        time.sleep(0.5)
        server.process.terminate()
        time.sleep(0.3)
        yield b'"readings": {"ph": 7}}'

    with ServerProcess(tmp_path) as server:
        headers = {"Content-Type": "application/json"}
        assert server.http.post(READINGS_PATH, content=stream_body_with_sigterm(), headers=headers).is_success
        assert server.process.wait(30) == 0
        assert [path.name for path in tmp_path.glob("fermsense.db*")] == ["fermsense.db"]
        table = parse_csv(server.start().http.get("/v1/batches/B/table.csv").text)
    pd.testing.assert_series_equal(table.ph, pd.Series([7.0], name="ph"))
