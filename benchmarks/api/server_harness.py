"""Starts and stops the server processes that the HTTP benchmarks measure."""

import os
import secrets
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import httpx
import psutil

TARGETS = ["biomass", "substrate", "activity"]
MODEL_PATH = "models/lysozyme.joblib"
API_KEY = secrets.token_hex(16)
HEADERS = {"Content-Type": "application/json", "Authorization": f"Bearer {API_KEY}"}
STARTUP_TIMEOUT_S = 60


class PostRequest(NamedTuple):
    path: str
    body: object


class RunningServer(NamedTuple):
    process: psutil.Process
    startup_s: float
    """From the start of the process to its first successful response."""


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@dataclass
class ServerSpec:
    """How to run and load a server. `{port}` in `command` and in the values of `environment` is replaced by `port`."""

    command: str
    requests: list[PostRequest]
    environment: dict[str, str] = field(default_factory=dict)
    port: int = field(default_factory=find_free_port)

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    @property
    def executable(self) -> Path:
        return Path(self.command.split()[0])

    def create_client(self) -> httpx.Client:
        return httpx.Client(base_url=self.url, headers=HEADERS, timeout=60, trust_env=False)


def build_fermsense_spec(samples: list[dict]) -> ServerSpec:
    """Return `fermsense serve`, with an API key, and a `predict` request for each of `samples`."""
    command = f"{Path(sys.executable).with_name('fermsense')} serve --models models --port {{port}}"
    requests = [PostRequest("/v1/models/lysozyme/predict", sample) for sample in samples]
    return ServerSpec(command, requests, {"FERMSENSE_WRITE_KEYS": API_KEY})


@contextmanager
def run_server(spec: ServerSpec, directory: Path) -> Iterator[RunningServer]:
    """Start the server in `directory` and wait for its first response. On exit, kill it and its children."""
    command = spec.command.format(port=spec.port).split()
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    environment |= {name: value.format(port=spec.port) for name, value in spec.environment.items()}
    log_path = directory / f"{spec.port}.log"
    with spec.create_client() as http, log_path.open("w") as log:
        start_time = time.perf_counter()
        process = psutil.Popen(command, cwd=directory, env=environment, stdout=log, stderr=log)
        try:
            while not _is_responding(http, spec.requests[0]):
                if process.poll() is not None or time.perf_counter() > start_time + STARTUP_TIMEOUT_S:
                    sys.exit(f"{spec.executable} did not start:\n{log_path.read_text()}")
                time.sleep(0.01)
            yield RunningServer(process, time.perf_counter() - start_time)
        finally:
            with suppress(psutil.NoSuchProcess):
                for member in [*process.children(recursive=True), process]:
                    member.kill()
            process.wait()


def _is_responding(http: httpx.Client, request: PostRequest) -> bool:
    try:
        return http.post(request.path, json=request.body).is_success
    except httpx.TransportError:
        return False
