"""Pairing and dating of lab results."""

import pytest

from fermsense.connectors.polling.batch_detector import BatchRun
from fermsense.connectors.polling.lab_buffer import LabResultBuffer
from fermsense.connectors.sources.base import Reading
from tests.connectors.polling.historian import HOUR, START_TIME, make_fermenter


def test_lab_result_needs_new_value_and_new_sampling_time():
    fermenter = make_fermenter(age_h="a", labs={"x": {"tag": "x", "drawn": "t"}})
    buffer = LabResultBuffer(fermenter, None, BatchRun("B", START_TIME))

    def enter_tags(age_h, **values):
        timestamp = START_TIME + age_h * HOUR
        buffer.add_readings({tag: [Reading(values[tag], timestamp)] if tag in values else [] for tag in ("x", "t")})
        return buffer.get_results(age_h, timestamp).values

    assert enter_tags(-5, x=21.0, t=START_TIME - 6 * HOUR) == {}
    assert enter_tags(2, t=START_TIME + HOUR) == {}
    assert enter_tags(2.1, x=1.5) == {(1, "x"): 1.5}
    assert enter_tags(4, x=2.5) == {(1, "x"): 1.5}
    assert enter_tags(4.1, t=START_TIME + 3 * HOUR) == {(1, "x"): 1.5, (3, "x"): 2.5}
    assert enter_tags(9, x=2.5, t=START_TIME + 3 * HOUR) == {(1, "x"): 1.5, (3, "x"): 2.5}  # The server restarted.


@pytest.mark.parametrize(
    ("result", "age_h", "message"),
    [
        (1.5, -3.0, "-3.00 h"),
        (1.5, 8.0, "8.00 h"),
        (1.5, 1e9, "must be between"),
        (1.5, "noon", "'noon'"),
        ("<0.1", 1.0, "'<0.1'"),
    ],
)
def test_invalid_entry_is_reported_and_does_not_block_later_results(result, age_h, message):
    fermenter = make_fermenter(age_h="a", labs={"x": {"tag": "x", "age_h": "t"}})
    buffer = LabResultBuffer(fermenter, None, BatchRun("B", START_TIME))
    for entry_h, value, time_h in [(2, result, age_h), (4, 2.5, 3.0)]:
        timestamp = START_TIME + entry_h * HOUR
        buffer.add_readings({"x": [Reading(value, timestamp)], "t": [Reading(time_h, timestamp)]})
    # A sampling time that was in the future at entry stays invalid when the batch has passed it.
    values, [problem] = buffer.get_results(10, START_TIME + 10 * HOUR)
    assert values == {(3, "x"): 2.5}
    assert message in problem
