import numpy as np
import pytest

from fermsense.features.batches import TrainingBatch
from fermsense.features.counters import CounterCorrector

TIME_H = np.arange(20.0)
READINGS = np.column_stack([5 * TIME_H, np.sin(TIME_H), 1000 + TIME_H])
"""A dosed total, an oscillating sensor, and a volume that rises from a large initial value."""


def fit_corrector(is_declared):
    batch = TrainingBatch("A", TIME_H, READINGS, np.empty((len(TIME_H), 0)))
    return CounterCorrector.fit([batch], np.array(is_declared))


def test_undeclared_input_is_a_counter_only_if_it_rises_from_zero():
    assert fit_corrector([False, False, False]).columns.tolist() == [0]
    assert fit_corrector([False, False, True]).columns.tolist() == [0, 2]


@pytest.mark.parametrize("is_declared", [False, True])
def test_nonzero_start_and_reset_are_corrected(is_declared):
    corrector = fit_corrector([is_declared, False, False])
    readings = READINGS.copy()
    readings[:10, 0] += 300
    readings[10:, 0] -= READINGS[9, 0]
    corrected = corrector.correct_readings(readings, corrector.create_state(), TIME_H <= 2)
    np.testing.assert_allclose(corrected.readings, READINGS)
    assert corrected.is_undeclared_correction.all(axis=0).tolist() == [not is_declared, False, False]
