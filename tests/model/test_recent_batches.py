"""A model learns a campaign's shift from the batches that ended before this one."""

from functools import cache

import numpy as np
import pandas as pd
import pytest

import fermsense
from fermsense.core.errors import TableError
from tests.support.simulated_culture import compute_rmse, modify_column, simulate_batch, simulate_batches

pytestmark = pytest.mark.slow


def simulate_campaign(first_seed, biomass_factor, batch_count=3):
    """Return batches whose biomass is off by a factor that no sensor shows."""
    table = simulate_batches(batch_count, first_seed).drop(columns="sugar")
    return table.assign(biomass=biomass_factor * table["biomass"])


@cache
def train_model(adapt=True):
    factors = (1.0, 0.8, 1.2, 0.9, 1.1)
    table = pd.concat([simulate_campaign(3 * index, factor) for index, factor in enumerate(factors)])
    return fermsense.train(table, ["biomass"], adapt=adapt)


PREVIOUS, CURRENT = simulate_campaign(100, 1.3), simulate_campaign(110, 1.3, batch_count=1)
READINGS = CURRENT.drop(columns="biomass")


def test_recent_batches_of_a_campaign_halve_the_error():
    adapted, plain = train_model().predict(READINGS, previous=PREVIOUS), train_model().predict(READINGS)
    assert compute_rmse(CURRENT, adapted) < 0.5 * compute_rmse(CURRENT, plain)


def test_an_empty_table_or_adapt_false_changes_nothing():
    expected = train_model().predict(CURRENT)
    pd.testing.assert_frame_equal(train_model().predict(CURRENT, previous=PREVIOUS[:0]), expected)
    pd.testing.assert_frame_equal(train_model().predict(CURRENT, previous=pd.DataFrame()), expected)
    pd.testing.assert_frame_equal(train_model(adapt=False).predict(CURRENT, previous=PREVIOUS), expected)


def test_independent_batches_get_little_or_no_correction():
    model, table = fermsense.train(simulate_batches(20), ["biomass"]), simulate_batches(12, 100)
    readings = table.drop(columns=["biomass", "sugar"])
    adapted = pd.concat(
        model.predict(rows, previous=table[table["batch"] < name]) for name, rows in readings.groupby("batch")
    )
    assert compute_rmse(table, adapted) < 1.1 * compute_rmse(table, model.predict(readings))


@pytest.mark.parametrize("factor", [-9999, 1000, 0.001, 3])
def test_an_invalid_or_mistyped_result_is_left_out(factor):
    mistyped, removed = (
        pd.concat([PREVIOUS, modify_column(simulate_campaign(104, 1.3, 1), "biomass", 14, 14, lambda x, f=f: x * f)])
        for f in (factor, np.nan)
    )
    estimates = (train_model().predict(READINGS, previous=previous) for previous in (mistyped, removed))
    pd.testing.assert_frame_equal(*estimates)


@pytest.mark.parametrize("value", [9000.0, 1e308])
def test_confirmed_extreme_results_do_not_shift_the_next_batch(value):
    mistyped, removed = (
        modify_column(simulate_campaign(104, 1.3, 1), "biomass", 8, 20, lambda x, v=v: x * 0 + v)
        for v in (value, np.nan)
    )
    actual = train_model().predict(READINGS, previous=mistyped.assign(biomass_confirmed=mistyped["biomass"] == value))
    pd.testing.assert_frame_equal(actual, train_model().predict(READINGS, previous=removed))


def test_a_confirmed_extreme_result_gives_no_good_estimate_out_of_range():
    table = modify_column(CURRENT, "biomass", 8, 20, lambda x: x * 0 + 1e308)
    estimates = train_model().predict(table.assign(biomass_confirmed=True))
    assert (estimates["biomass"][estimates["biomass_quality"] == "good"] < 1000).all()


def test_a_failed_batch_does_not_shift_a_normal_one():
    failed = simulate_batch(100).drop(columns="sugar")
    failed = failed.assign(biomass=0.3 * failed["biomass"], temperature=37.0)
    adapted, plain = train_model().predict(READINGS, previous=failed), train_model().predict(READINGS)
    pd.testing.assert_frame_equal(adapted, plain)


def test_lone_samples_and_lab_feedback_use_the_correction():
    samples = READINGS.drop(columns="batch")
    adapted, plain = train_model().predict(samples, previous=PREVIOUS), train_model().predict(samples)
    assert compute_rmse(CURRENT, adapted) < 0.7 * compute_rmse(CURRENT, plain)
    adapted, plain = train_model().predict(CURRENT, previous=PREVIOUS), train_model().predict(CURRENT)
    assert compute_rmse(CURRENT, adapted) < 1.05 * compute_rmse(CURRENT, plain)


def test_previous_batches_need_a_batch_column():
    with pytest.raises(TableError, match="no column 'batch'"):
        train_model().predict(READINGS, previous=PREVIOUS.drop(columns="batch"))
