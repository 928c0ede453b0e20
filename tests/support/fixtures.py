"""Fixtures that tests/conftest.py makes available to every test."""

import pytest

from tests.support import simulated_process


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def models_directory(tmp_path):
    """A models directory with one model, `plant`."""
    (tmp_path / "models").mkdir()
    simulated_process.train_model().save(tmp_path / "models" / "plant.joblib")
    return tmp_path / "models"
