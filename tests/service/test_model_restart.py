"""The last valid version of a model survives a restart, and replicas agree on it."""

import pickle
from contextlib import AsyncExitStack

import pytest

from fermsense.core.errors import NotFoundError, UnavailableError
from fermsense.storage import schema
from tests.support.replica import open_replica
from tests.support.simulated_process import (
    assert_predictions_match,
    simulate_batch,
    to_samples,
    train_model,
)

pytestmark = pytest.mark.anyio
TABLE = simulate_batch(10)
SAMPLES = to_samples(TABLE, include_labs=True)


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:1000])


def remove_file(path):
    path.unlink()


def save_incompatible_version(path):
    train_model(targets=("biomass",)).save(path)


@pytest.mark.parametrize("change_file", [truncate_file, save_incompatible_version, remove_file])
@pytest.mark.slow
async def test_restart_preserves_version_and_load_error(replica, database_url, models_directory, change_file):
    await replica.post_samples(*SAMPLES[:9])
    change_file(models_directory / "plant.joblib")
    for _ in range(2):
        await replica.registry.reload_models()
    async with open_replica(database_url, models_directory) as restarted:
        assert restarted.registry.load_errors == replica.registry.load_errors != {}
        assert restarted.registry["plant"].version == train_model().version
        predictions = await restarted.post_samples(*SAMPLES[9:])
        assert_predictions_match(predictions, train_model().predict(TABLE)[9:])


async def test_removed_model_is_not_restored(replica, database_url, models_directory):
    (models_directory / "plant.joblib").unlink()
    async with open_replica(database_url, models_directory) as restarted:
        with pytest.raises(NotFoundError):
            restarted.registry["plant"]
    (models_directory / "plant.joblib").write_bytes(b"not a model")
    async with open_replica(database_url, models_directory) as restarted:
        assert not restarted.registry.active_models


@pytest.mark.slow
async def test_replica_loads_missed_version_from_database(replica, database_url, models_directory):
    new_model = train_model(first_seed=20)
    new_model.save(models_directory / "plant.joblib")
    async with open_replica(database_url, models_directory):
        truncate_file(models_directory / "plant.joblib")
    await replica.registry.reload_models()
    assert replica.registry["plant"].version == new_model.version


async def test_stored_artifact_cannot_execute_code(replica, database_url, models_directory, caplog):
    with replica.store.database.begin_transaction(for_write=True) as connection:
        connection.execute(schema.model_versions.update().values(artifact=pickle.dumps(print)))
    truncate_file(models_directory / "plant.joblib")
    async with open_replica(database_url, models_directory) as restarted:
        await restarted.registry.reload_models()
        with pytest.raises(UnavailableError):
            restarted.registry["plant"]
    assert sum("builtins.print, which was not run" in getattr(record, "problem", "") for record in caplog.records) == 1


@pytest.mark.slow
async def test_files_are_served_during_database_outage_and_validated_afterwards(
    postgres, postgres_url, models_directory
):
    async with open_replica(postgres_url, models_directory) as replica:
        await replica.post_samples(SAMPLES[0])
    save_incompatible_version(models_directory / "plant.joblib")
    train_model().save(models_directory / "other.joblib")
    postgres.stop()
    async with AsyncExitStack() as stack:
        try:
            restarted = await stack.enter_async_context(open_replica(postgres_url, models_directory))
        finally:
            postgres.start()
        assert restarted.registry["plant"].targets == ["biomass"]
        await restarted.registry.reload_models()
        assert restarted.registry["plant"].version == train_model().version
    truncate_file(models_directory / "other.joblib")
    async with open_replica(postgres_url, models_directory) as restarted:
        assert restarted.registry["other"].version == train_model().version
