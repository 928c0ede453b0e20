"""Glitches in the age and start tags, and the real changes that must still be followed."""

from itertools import groupby

import pytest

from fermsense.connectors.polling.batch_detector import BatchRow, BatchRun
from tests.connectors.polling.historian import HOUR, MINUTE, START_TIME, FakeHistorian, select_new_rows

pytestmark = pytest.mark.anyio

AGE_GLITCHES = [("age_h", value) for value in (180.0, 2.0, 1.2, 0.0, 0.01, 0.6, -1.0, -9999.0, 65535.0, "Bad")]
START_GLITCHES = [("start", value) for value in (0, "", 65535, "Bad", START_TIME - 50 * HOUR, START_TIME + HOUR, 2**32)]


def make_values(minute):
    return {"batch": "B", "age_h": minute / 60, "start": START_TIME}


def group_ages_by_run(rows):
    return [[row.time_h for row in group] for _, group in groupby(rows, key=lambda row: row.run)]


def assert_one_complete_batch(rows, last_minute):
    [ages] = group_ages_by_run(rows)
    assert [age for age in ages if age > 0] == pytest.approx([minute / 60 for minute in range(1, last_minute + 1)])


@pytest.mark.parametrize("poll_count", [1, 5])
@pytest.mark.parametrize(("tag", "glitch"), AGE_GLITCHES + START_GLITCHES)
async def test_glitch_leaves_one_complete_batch_when_polled_and_when_replayed(tag, glitch, poll_count):
    if (tag, glitch, poll_count) == ("start", START_TIME + HOUR, 5):
        glitch -= 30 * MINUTE  # A start at the current time is a real restart after three polls.
    historian = FakeHistorian(**{tag: tag})
    for minute in range(1, 91):
        is_glitch = 60 <= minute < 60 + poll_count
        observation = await historian.poll_once(**make_values(minute) | ({tag: glitch} if is_glitch else {}))
        assert isinstance(observation, BatchRow)
        assert bool(observation.timing_problem) == is_glitch
    assert_one_complete_batch(historian.rows, 90)

    # As in `pull`, or a service that starts before, during or after the glitch.
    for first_minute in (1, 60, 80):
        reader = FakeHistorian(**{tag: tag}).reader
        reader.read_history = historian.read_history
        timestamps = [START_TIME + minute * MINUTE for minute in range(first_minute, 91)]
        chunks = [chunk async for chunk in reader.observe_history(timestamps, [], historian.timestamp)]
        assert_one_complete_batch(select_new_rows(chunks[0]), 90)


@pytest.mark.parametrize("glitch", [180.0, 65535.0, -9999.0])
async def test_stuck_timer_gives_no_estimate_and_loses_no_rows(glitch):
    historian = FakeHistorian(keeps_history=False, age_h="age_h")
    for minute in range(1, 61):
        observation = await historian.poll_once(
            **make_values(minute) | ({"age_h": glitch} if 30 <= minute < 45 else {})
        )
        assert isinstance(observation, BatchRow) != (35 <= minute < 45)
    assert_one_complete_batch(historian.rows, 60)


async def test_spike_during_preparation_starts_no_batch():
    historian = FakeHistorian(age_h="age_h")
    for age_h in (0.0, 0.0, 180.0, 180.0, 0.0, 65535.0, 0.0):
        await historian.poll_once(batch="B", age_h=age_h)
    assert historian.rows == []


@pytest.mark.parametrize(
    "runs",
    [
        pytest.param([[5 + minute / 60 + 3 * (minute >= 5) for minute in range(15)]], id="forward correction"),
        pytest.param([[5 + minute / 60 for minute in range(5)], [minute / 60 for minute in range(4)]], id="restart"),
        pytest.param([[step / 4 for step in range(1, 20)], [step / 4 for step in range(4)]], id="fast timer"),
        pytest.param([[float(step) for step in range(1, 20)]], id="very fast timer"),
    ],
)
async def test_real_timer_changes_are_followed_without_loss(runs):
    historian = FakeHistorian(keeps_history=False, age_h="age_h")
    for age_h in (age_h for ages in runs for age_h in ages):
        await historian.poll_once(batch="B", age_h=age_h)
    assert group_ages_by_run(historian.rows) == runs


async def test_paused_timer_continues_same_batch():
    historian = FakeHistorian(keeps_history=False, age_h="age_h")
    run = (await historian.poll_once(batch="B", age_h=5.0)).run
    for _ in range(60):
        await historian.poll_once()
    observation = await historian.poll_once(age_h=5.02)
    assert not getattr(observation, "is_idle", False)
    for minute in range(2, 30):
        observation = await historian.poll_once(age_h=5 + minute / 60)
    assert (observation.run, observation.time_h) == (run, pytest.approx(5 + 29 / 60))


@pytest.mark.parametrize(("tag", "reset_value"), [("age_h", 0.0), ("start", "")])
async def test_lasting_reset_ends_batch(tag, reset_value):
    historian = FakeHistorian(**{tag: tag})
    for minute in range(1, 30):
        await historian.poll_once(**make_values(minute))
    observations = [await historian.poll_once(**{tag: reset_value}) for _ in range(6)]
    assert observations[-1].is_idle


@pytest.mark.parametrize(("ended_h", "new_h"), [(0.2, 0.02), (30.0, 20.0)])
async def test_new_run_does_not_merge_into_ended_batch(ended_h, new_h):
    historian, ended_run = FakeHistorian(keeps_history=False, age_h="age_h"), BatchRun("B", START_TIME - 30 * HOUR)
    historian.reader.resume_batch(ended_run, ended_h, START_TIME, has_ended=True)
    assert (await historian.poll_once(batch="B", age_h=new_h)).run is not ended_run
