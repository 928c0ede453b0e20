"""A mistyped time never freezes `present`, and a new run never merges into an old batch."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from fermsense.core.errors import ConflictError
from fermsense.service.batches.time_checks import check_time_jumps
from fermsense.service.schemas import BatchDeclaration
from fermsense.storage.records import BatchRecord
from tests.support.replica import open_replica
from tests.support.simulated_process import (
    assert_predictions_match,
    clear_lab_results,
    simulate_batch,
    to_samples,
    train_model,
)

pytestmark = pytest.mark.anyio
TABLE = simulate_batch(10)
SAMPLES = to_samples(TABLE)
NEW_RUN = [sample | {"time_h": sample["time_h"] + 0.1} for sample in to_samples(simulate_batch(12))]


@pytest.fixture
def database_url(tmp_path):
    return tmp_path / "db"


def convert_to_timestamp(sample, start):
    return {"timestamp": start + timedelta(hours=sample["time_h"]), "readings": sample["readings"]}


async def get_present_time(replica):
    return (await replica.get_latest_predictions())[0]["time_h"]


async def test_large_time_jump_is_rejected_until_confirmed(replica):
    start, mistyped = datetime(2026, 1, 1, tzinfo=UTC), SAMPLES[40] | {"time_h": 100}
    await replica.declare_batch("B", BatchDeclaration(start=start))
    for stored_samples in ([], SAMPLES[:40]):
        await replica.post_samples(*stored_samples)
        for request in ([mistyped], [SAMPLES[39], mistyped, SAMPLES[41]], [convert_to_timestamp(mistyped, start)]):
            with pytest.raises(ConflictError, match="confirm_time=true"):
                await replica.post_samples(*request)
    assert len(await replica.export_table()) == 40
    await replica.post_samples(mistyped, confirm_time=True)
    await replica.post_samples(SAMPLES[41] | {"time_h": 100.25})
    assert await get_present_time(replica) == 100.25


async def test_jump_consistent_with_wall_clock_is_accepted(replica):
    now = datetime.now(UTC)
    batch = BatchRecord("B", time_h=10, read_at=now - timedelta(hours=90))
    check_time_jumps(batch, [100], [train_model()], now)
    with pytest.raises(ConflictError):
        check_time_jumps(replace(batch, read_at=now), [100], [train_model()], now)
    await replica.declare_batch("B", BatchDeclaration(start=now - timedelta(hours=100)))
    await replica.post_samples(SAMPLES[40] | {"time_h": 100})
    await replica.post_samples(SAMPLES[0])  # Gap filling leaves the present at the current reading.
    assert await get_present_time(replica) == 100


@pytest.mark.parametrize(("index", "as_list"), [(0, False), (20, False), (20, True)])
async def test_present_ignores_isolated_reading_with_mistyped_time(
    replica, database_url, models_directory, index, as_list
):
    samples = [*SAMPLES[:index], SAMPLES[index] | {"time_h": 15.1}, *SAMPLES[index + 1 : index + 3]]
    requests = [samples] if as_list else [samples[:index], *([sample] for sample in samples[index:])]
    for request in requests:
        await replica.post_samples(*request)
    expected = train_model().predict(await replica.export_table())
    assert_predictions_match(await replica.get_latest_predictions(), expected[-2:-1])
    async with open_replica(database_url, models_directory) as other_replica:
        await other_replica.post_samples(SAMPLES[index + 3])
        assert await get_present_time(other_replica) == SAMPLES[index + 3]["time_h"]
        await other_replica.post_samples(*SAMPLES[index + 4 : 70])
    await replica.post_samples(SAMPLES[70])
    table = await replica.export_table()
    assert 15.1 in table.time_h.values
    assert_predictions_match(await replica.get_latest_predictions(), train_model().predict(table).tail(1))


async def test_sparse_readings_and_filled_gaps_are_accepted(replica):
    for index in (0, 32, 64, 16, 80):
        await replica.post_samples(SAMPLES[index])
    await replica.post_samples(*SAMPLES[1:80])
    expected = train_model().predict(clear_lab_results(TABLE))
    assert_predictions_match(await replica.get_latest_predictions(), expected.tail(1))


@pytest.mark.parametrize("ended", [True, False])
async def test_new_run_under_existing_name_is_rejected(replica, ended):
    await replica.post_samples(*SAMPLES)
    await replica.end_batch("B", ended)
    for request in (NEW_RUN[:1], NEW_RUN[1:2], NEW_RUN[40:41], NEW_RUN[:79]):
        with pytest.raises(ConflictError, match="new run"):
            await replica.post_samples(*request)
    assert len(await replica.export_table()) == len(TABLE)


async def test_ended_batch_accepts_late_readings_that_identify_its_run(replica):
    start = datetime(2026, 1, 1, tzinfo=UTC)
    await replica.declare_batch("B", BatchDeclaration(start=start))
    await replica.post_samples(*SAMPLES[:10], *SAMPLES[13:])
    await replica.end_batch("B")
    with pytest.raises(ConflictError, match="reopen"):
        await replica.post_samples(SAMPLES[10])
    await replica.post_samples(convert_to_timestamp(SAMPLES[10], start))
    await replica.post_samples(*SAMPLES[10:12])
    await replica.post_samples(SAMPLES[12], confirm_time=True)
    await replica.post_samples(SAMPLES[0])
    assert list((await replica.export_table()).time_h) == list(TABLE.time_h)
