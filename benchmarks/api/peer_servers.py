"""Installs and configures the general-purpose model servers that run the code in benchmarks/peers."""

import subprocess
import sys
from pathlib import Path

from server_harness import PostRequest, ServerSpec, find_free_port

PEERS_DIRECTORY = Path(__file__).parents[1] / "peers"
PACKAGES = {"fastapi": ["fastapi", "uvicorn[standard]"], "bentoml": ["bentoml"], "mlserver": ["mlserver"]}
SHARED_KERNEL_PEER = "FastAPI, one kernel for all targets"
MAX_BATCH_SIZE = 16


def install_peer(directory: Path, name: str, python: str) -> Path | None:
    """Install a peer in its own virtual environment. Return that environment's `bin` directory, or None on failure."""
    bin_directory = directory / name / "bin"
    try:
        if not bin_directory.exists():
            subprocess.run([python, "-m", "venv", directory / name], check=True)
        subprocess.run([bin_directory / "pip", "install", "-q", "scikit-learn", *PACKAGES[name]], check=True)
    except OSError, subprocess.CalledProcessError:
        print(f"Skipping {name}, which could not be installed with {python}.")
        return None
    return bin_directory


def build_peer_specs(directory: Path, python312: str, rows: list[list[float]]) -> dict[str, ServerSpec]:
    """Install the peers in `directory`, and return their specs by name, with one request for each of `rows`."""
    specs = {}
    requests = [PostRequest("/predict", {"x": [row]}) for row in rows]
    if bin_directory := install_peer(directory, "fastapi", sys.executable):
        command = f"{bin_directory}/uvicorn fastapi_server:app --no-access-log --port {{port}}"
        specs["FastAPI"] = ServerSpec(command, requests)
        specs[SHARED_KERNEL_PEER] = ServerSpec(command, requests, {"SHARED_KERNEL": "1"})
    if bin_directory := install_peer(directory, "bentoml", sys.executable):
        command = f"{bin_directory}/bentoml serve bentoml_server:GpService --host 127.0.0.1 --port {{port}}"
        environment = {"BENTOML_DO_NOT_TRACK": "True"}
        specs["BentoML"] = ServerSpec(command, requests, environment)
        specs["BentoML, batching"] = ServerSpec(command, requests, environment | {"BATCHING": "1"})
    if bin_directory := install_peer(directory, "mlserver", python312):
        specs["MLServer"] = _build_mlserver_spec(bin_directory, rows, batching=False)
        specs["MLServer, batching"] = _build_mlserver_spec(bin_directory, rows, batching=True)
    for spec in specs.values():
        spec.environment["PYTHONPATH"] = "."  # The working directory contains the peers' modules.
    return specs


def _build_mlserver_spec(bin_directory: Path, rows: list[list[float]], batching: bool) -> ServerSpec:
    tensors = [{"name": "x", "shape": [1, len(row)], "datatype": "FP64", "data": row} for row in rows]
    requests = [PostRequest("/v2/models/gp/infer", {"inputs": [tensor]}) for tensor in tensors]
    settings = {
        "HOST": "127.0.0.1",
        "HTTP_PORT": "{port}",
        "GRPC_PORT": find_free_port(),
        "METRICS_PORT": find_free_port(),
        "DEBUG": False,
        "PARALLEL_WORKERS": 0,
        "MODEL_NAME": "gp",
        "MODEL_IMPLEMENTATION": "mlserver_runtime.GpRuntime",
        "MODEL_MAX_BATCH_SIZE": MAX_BATCH_SIZE if batching else 0,
        "MODEL_MAX_BATCH_TIME": 0.005 if batching else 0,
    }
    environment = {f"MLSERVER_{name}": str(value) for name, value in settings.items()}
    return ServerSpec(f"{bin_directory}/mlserver start .", requests, environment)
