"""Detection of bad, stale and frozen inputs."""

from datetime import UTC, datetime

import numpy as np
import pytest

from fermsense.connectors.polling.inputs import FreezeDetector, InputValues, parse_inputs
from fermsense.connectors.sources.base import Reading
from tests.connectors.polling.historian import HOUR, START_TIME, make_fermenter


def test_steady_value_is_not_stale_unless_all_inputs_are_or_tag_has_limit():
    readings = {"ph": Reading(7.0, START_TIME - 30 * HOUR), "do": Reading(40.0, START_TIME - 90)}
    assert parse_inputs(make_fermenter(age_h="a"), readings, START_TIME) == ({"ph": 7.0, "do": 40.0}, {})
    values, faults = parse_inputs(make_fermenter(age_h="a"), readings, START_TIME + HOUR)
    assert values == {"ph": None, "do": None}
    assert all("stale" in fault for fault in faults.values())
    fermenter_with_limit = make_fermenter(age_h="a", inputs={"ph": {"tag": "ph", "stale_s": 600}, "do": "do"})
    assert parse_inputs(fermenter_with_limit, readings, START_TIME).values == {"ph": None, "do": 40.0}


@pytest.mark.parametrize("value", ["1.#QNAN", "Bad Data", "NaN", "inf", float("nan"), "", None, datetime.now(UTC)])
def test_non_numeric_value_is_missing(value):
    readings = {"ph": Reading(value, START_TIME), "do": Reading(" 4e1", START_TIME)}
    values, faults = parse_inputs(make_fermenter(age_h="a"), readings, START_TIME)
    assert (values, list(faults)) == ({"ph": None, "do": 40.0}, ["ph"])


def find_frozen_polls(rows, poll_s=10):
    """Return the indices of the rows of input values that are reported as frozen."""
    detector = FreezeDetector(stale_s=1200)
    inputs = [InputValues({f"input{column}": value for column, value in enumerate(row)}, {}) for row in rows.tolist()]
    return [index for index, values in enumerate(inputs) if detector.check_inputs(values, index * poll_s).faults]


def test_noisy_inputs_that_stop_are_frozen_within_five_polls_and_recover():
    rows = np.random.default_rng(0).normal(size=(200, 4))
    rows[:, 3] = 30.0  # A setpoint.
    rows[50:100] = rows[49]
    assert find_frozen_polls(rows) == list(range(54, 100))


def test_inputs_that_never_change_are_frozen_after_stale_s():
    assert find_frozen_polls(np.ones((123, 3))) == [121, 122]


def test_single_input_that_stops_ramping_is_not_frozen():
    rows = np.ones((150, 3))
    rows[:, 0] = np.minimum(np.arange(150), 50)
    assert find_frozen_polls(rows) == []


@pytest.mark.parametrize("polls_per_scan", [2, 6, 30, 90])
def test_slow_scan_rate_is_not_frozen(polls_per_scan):
    assert find_frozen_polls(np.random.default_rng(0).normal(size=(40, 4)).repeat(polls_per_scan, axis=0)) == []


@pytest.mark.parametrize("change_probability", [0.05, 0.3, 0.9])
def test_storage_by_exception_is_not_frozen(change_probability):
    for seed in range(10):
        changes = np.random.default_rng(seed).random((2000, 3)) < change_probability
        assert find_frozen_polls(changes.cumsum(axis=0).astype(float)) == []
