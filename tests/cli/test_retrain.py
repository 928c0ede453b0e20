"""The output of `fermsense retrain`."""

import pytest

from tests.cli.helpers import run_command
from tests.support import simulated_process

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


@pytest.fixture
def database_url(tmp_path):
    return tmp_path / "fermsense.db"


async def test_each_excluded_result_is_reported_once(replica, models_directory, database_url):
    for seed in range(10, 16):
        batch = simulated_process.simulate_batch(seed)
        # Both are within the old model's limits, so only the screening of the new batches excludes B11.
        batch["biomass"] *= 2.8 if seed == 11 else 0.45
        await replica.post_samples(*simulated_process.to_samples(batch, include_labs=True), batch=f"B{seed}")
    process = run_command(models_directory, f"retrain plant.joblib --database {database_url} --out new.joblib")
    [warning] = [line for line in (process.stdout + process.stderr).splitlines() if "Training excluded" in line]
    assert "in batch 'B11'" in warning
