"""The example recipe's feed advice in closed loop on the simulated glutamate plant."""

import numpy as np
import pytest

from benchmarks.model.feed_control import (
    RECIPE,
    AdvicePolicy,
    compute_coverage,
    compute_rms,
    compute_set_point_errors,
    feed_by_operator_correction,
    feed_by_schedule,
    run_closed_loop,
)
from fermsense.simulators import simulate
from fermsense.training.pipeline import train_from_table

pytestmark = pytest.mark.slow

BATCH_COUNT, SEED = 5, 77


@pytest.fixture(scope="module")
def model():
    return train_from_table(simulate("glutamate", 8, 3), RECIPE.model_copy(update={"targets": ["sugar"]}))


def compute_rms_error(run):
    return compute_rms(compute_set_point_errors(run))


def test_advice_tracks_the_set_point_better_than_a_schedule_or_an_operator(model):
    policy = AdvicePolicy(model)
    run = run_closed_loop(policy, BATCH_COUNT, SEED)
    schedule_error = compute_rms_error(run_closed_loop(feed_by_schedule, BATCH_COUNT, SEED))
    operator_error = compute_rms_error(run_closed_loop(feed_by_operator_correction, BATCH_COUNT, SEED))
    assert compute_rms_error(run) < min(schedule_error / 2, operator_error)
    assert np.mean(compute_coverage(policy.advices_by_time, run, model.horizon_h)) > 0.8


def test_advice_tracks_a_set_point_outside_the_training_data(model):
    assert compute_rms_error(run_closed_loop(AdvicePolicy(model), BATCH_COUNT, SEED, set_point=35)) < 3


def run_with_record_from(model, start_h):
    """Return the RMS error, the coverage and the qualities of advice from 11 h on, given readings from `start_h`."""
    policy = AdvicePolicy(model)

    def compute_rates(time_h, readings_by_time, results_by_time, set_point):
        if time_h < 11:
            return feed_by_operator_correction(time_h, readings_by_time, results_by_time, set_point)
        recorded_readings = {age_h: readings for age_h, readings in readings_by_time.items() if age_h >= start_h}
        return policy(time_h, recorded_readings, results_by_time, set_point)

    run = run_closed_loop(compute_rates, 4 * BATCH_COUNT, SEED)  # With fewer batches, one dominates the RMS error.
    coverage = np.mean(compute_coverage(policy.advices_by_time, run, model.horizon_h))
    qualities = [advice["quality"] for advices in policy.advices_by_time.values() for advice in advices]
    return compute_rms_error(run), coverage, qualities


def test_advice_after_a_late_start_is_good_and_nearly_as_accurate_as_with_the_whole_record(model):
    reference_error, reference_coverage, _ = run_with_record_from(model, start_h=0)
    error, coverage, qualities = run_with_record_from(model, start_h=9)
    assert qualities.count("good") > 0.8 * len(qualities)
    assert error < 1.25 * reference_error
    assert coverage > max(reference_coverage - 0.05, 0.85)
