"""Batch detection and backfilling, which polling and `pull` share."""

from datetime import UTC, datetime

import pytest

from fermsense.connectors.polling.batch_detector import BatchRow, BatchStartUnknownError, TimingNotResetError
from fermsense.connectors.sources.base import DigitalState, Reading
from tests.connectors.polling.historian import HOUR, MINUTE, START_TIME, FakeHistorian

pytestmark = pytest.mark.anyio

PHASE = {"tag": "phase", "running": ["Growth", 30]}


async def test_last_scan_at_age_zero_becomes_first_row():
    historian = FakeHistorian(age_h="age")
    for _ in range(3):
        assert (await historian.poll_once(batch="B1", age=0.0, ph=7.0)).reason == "waiting for inoculation"
    await historian.poll_once(age=0.01)
    assert historian.ages == [0, 0.01]
    assert historian.observations[0].inputs.values == {"ph": 7.0, "do": 40.0}


@pytest.mark.parametrize("timing", ["age_h", "start"])
async def test_new_name_with_previous_timing_is_not_a_batch(timing):
    historian = FakeHistorian(keeps_history=False, **{timing: timing})
    await historian.poll_once(batch="B1", age_h=50.0, start=START_TIME - 50 * HOUR)
    assert isinstance(await historian.poll_once(batch="B2", age_h=50.02), TimingNotResetError)
    assert isinstance(await historian.poll_once(age_h=50.04), TimingNotResetError)
    row = await historian.poll_once(age_h=0.01, start=historian.timestamp + 24)
    assert (row.run.name, row.time_h) == ("B2", pytest.approx(0.01))


async def test_previous_start_is_detected_from_history():
    historian = FakeHistorian(start="start")
    historian.set_values(batch="B1", start=START_TIME)
    for _ in range(30):
        historian.set_values(10 * MINUTE)
    historian.set_values(batch="B2")
    assert isinstance(await historian.poll_once(5 * MINUTE), TimingNotResetError)
    assert isinstance(await historian.poll_once(), TimingNotResetError)


async def test_name_entered_just_after_inoculation_is_accepted():
    historian = FakeHistorian(start="start")
    await historian.poll_once(batch="B1", start=START_TIME)
    assert (await historian.poll_once(batch="B2")).run.name == "B2"


async def test_reused_name_is_new_batch_but_tag_dropout_is_not():
    historian = FakeHistorian(keeps_history=False, age_h="age")
    first_run = (await historian.poll_once(batch="B", age=30.0)).run
    assert (await historian.poll_once(batch="", age=0.0)).is_idle
    assert not (await historian.poll_once(batch=Reading(None, historian.timestamp, "BadNoCommunication"))).is_idle
    assert (await historian.poll_once(batch="B\x00\x00", age=30.05)).run is first_run
    second_run = [await historian.poll_once(age=minute / 60) for minute in (1, 2, 3)][-1].run
    assert second_run is not first_run
    # Between two polls the batch ended and another started, whose age now exceeds the last age read.
    assert (await historian.poll_once(100 * HOUR, age=20.0)).run is not second_run


async def test_age_corrected_backwards_is_bad_until_it_catches_up():
    historian = FakeHistorian(keeps_history=False, age_h="age")
    run = (await historian.poll_once(batch="B", age=30.0)).run
    observations = [await historian.poll_once(age=29 + minute / 60) for minute in range(1, 7)]
    assert "has decreased" in observations[-1].reason
    assert (await historian.poll_once(HOUR, age=30.1)).run is run


async def test_coarse_age_is_extrapolated_until_stale():
    historian = FakeHistorian(keeps_history=False, age_h="age")
    await historian.poll_once(batch="B", age=5.0)
    assert not (await historian.poll_once()).is_new
    assert (await historian.poll_once()).time_h == pytest.approx(5 + 2 / 60)
    assert "has been constant at 5 h" in (await historian.poll_once(20 * MINUTE)).reason
    assert (await historian.poll_once(age=5.5)).time_h == 5.5


async def test_compressed_timer_dates_every_row():
    historian = FakeHistorian(age_h="age")
    historian.set_values(0, batch="B", age=0.0)
    for _ in range(8 * 60 - 1):
        historian.set_values()
    await historian.poll_once(age=8.0)
    assert historian.ages == pytest.approx([minute / 60 for minute in range(8 * 60 + 1)])


async def test_timer_dropout_in_history_is_repaired():
    historian = FakeHistorian(age_h="age")
    for minute in range(120):
        historian.set_values(batch="B", age=0.0 if minute == 90 else minute / 60)
    row = await historian.poll_once(age=2.0)
    assert row.run.start == pytest.approx(START_TIME + MINUTE)
    assert historian.ages == pytest.approx([minute / 60 for minute in range(121)])


async def test_phase_starts_batch_and_hold_does_not_end_it():
    historian = FakeHistorian(phase=PHASE)
    assert (await historian.poll_once(batch="B", phase="Sterilise")).is_idle
    assert (await historian.poll_once(phase="Held")).is_idle
    historian.set_values(20, phase="growth")
    first_row = await historian.poll_once(40)
    assert first_row.time_h == pytest.approx(40 / HOUR)
    production_state = DigitalState("Production")
    production_state.code = 30
    assert [(await historian.poll_once(phase=phase)).run for phase in ("Held", production_state, 30.0)] == [
        first_row.run
    ] * 3
    assert (await historian.poll_once(phase="Harvest")).is_idle
    assert (await historian.poll_once(phase="Growth")).run is not first_row.run


@pytest.mark.parametrize("keeps_history", [True, False])
async def test_start_of_running_phase_needs_history(keeps_history):
    historian = FakeHistorian(keeps_history, phase=PHASE)
    historian.set_values(batch="B", phase="Fill")
    historian.set_values(phase="Growth")
    for minute in range(119):
        historian.set_values(phase=30 if minute > 50 else "Growth")
    observation = await historian.poll_once()
    if keeps_history:
        assert historian.ages == pytest.approx([minute / 60 for minute in range(121)])
    else:
        assert (type(observation), observation.is_idle) == (BatchStartUnknownError, False)


async def test_end_time_ends_only_its_own_batch():
    historian = FakeHistorian(start="start", end="end")
    assert isinstance(await historian.poll_once(batch="B", start=START_TIME, end=START_TIME - HOUR), BatchRow)
    assert (await historian.poll_once(end=historian.timestamp)).reason == "the batch has ended"


@pytest.mark.parametrize("start", [0, "", None, datetime(1601, 1, 1, tzinfo=UTC), START_TIME + HOUR])
async def test_unset_or_future_start_is_idle(start):
    assert (await FakeHistorian(start="start").poll_once(batch="B", start=start)).is_idle
