import pytest

from tests.support import simulated_process
from tests.support.server import ServerProcess


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The service with default settings and one model, `plant`."""
    directory = tmp_path_factory.mktemp("service")
    simulated_process.train_model().save(directory / "models/plant.joblib")
    with ServerProcess(directory) as server:
        yield server
    assert "Traceback" not in server.log


@pytest.fixture
def http(server):
    return server.http


@pytest.fixture
def model():
    """The model that is served as `plant`."""
    return simulated_process.train_model()
