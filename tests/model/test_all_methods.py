"""Properties that a model of every method has."""

from typing import get_args

import numpy as np
import pandas as pd
import pytest

import fermsense
from fermsense.methods.factory import METHODS
from fermsense.model.recipe import MethodName
from tests.support.simulated_culture import (
    compute_rmse,
    iter_estimates,
    modify_column,
    simulate_batch,
    simulate_batches,
    train_model,
)

TEST_BATCHES = simulate_batches(6, first_seed=100)


@pytest.fixture(params=[pytest.param(method, marks=pytest.mark.slow) for method in METHODS])
def model(request):
    return train_model(request.param, batch_count=6)


def test_recipe_accepts_every_registered_method():
    assert set(get_args(MethodName.__value__)) == set(METHODS)


def test_estimates_are_accurate_and_intervals_cover_the_lab_results(model):
    estimates = model.predict(TEST_BATCHES)
    assert compute_rmse(TEST_BATCHES, estimates) < 0.2 * TEST_BATCHES["biomass"].std()
    results = TEST_BATCHES["biomass"].dropna()
    sampled_estimates = estimates.loc[results.index]
    assert results.between(sampled_estimates["biomass_low"], sampled_estimates["biomass_high"]).mean() > 0.7
    assert (estimates.filter(["biomass_low", "sugar_low"]) >= 0).all(axis=None)


def test_table_and_row_by_row_estimates_are_equal(model):
    table = simulate_batch(100).drop(range(30, 41))
    table = modify_column(table, "do", 3, 5, lambda _: np.nan)
    table = modify_column(table, "co2", 15, 15, lambda values: values + 3)
    expected = model.predict(table)
    for target in model.targets:
        actual = pd.DataFrame([estimates[target] for estimates in iter_estimates(table, model)])
        expected_numbers = expected[[target, f"{target}_low", f"{target}_high"]]
        np.testing.assert_allclose(actual[["value", "low", "high"]], expected_numbers, atol=1e-7)
        assert list(actual["quality"]) == list(expected[f"{target}_quality"])


def test_estimate_is_independent_of_later_rows_and_of_the_same_row_result(model):
    table = simulate_batch(101)
    truncated = modify_column(table[:49], "biomass", 12, 12, lambda _: np.nan)
    pd.testing.assert_frame_equal(model.predict(truncated), model.predict(table)[:49], atol=1e-8)


def test_estimate_lists_experts_with_grades_and_normalised_weights(model):
    for estimates in iter_estimates(simulate_batch(100)[::8], model):
        experts = estimates["biomass"]["experts"]
        assert sum(expert["weight"] for expert in experts) == pytest.approx(1)
        assert all(0 < expert["grade"] <= 1 + 1e-9 for expert in experts)


def test_save_and_load_preserve_the_model(model, tmp_path):
    model.save(tmp_path / "model.joblib")
    loaded = fermsense.load(tmp_path / "model.joblib")
    assert (loaded.version, loaded.summary) == (model.version, model.summary)
    pd.testing.assert_frame_equal(loaded.predict(TEST_BATCHES), model.predict(TEST_BATCHES))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["grey-gp", "isoa-gpr-global"])
def test_forecast_is_more_accurate_than_the_last_lab_result(method):
    table, horizon_row_count = simulate_batch(102), 8
    results = table["biomass"]
    forecasts = train_model(method, horizon_h=2.0, batch_count=6).predict(table)["biomass"]
    forecast_error = abs(forecasts.shift(horizon_row_count) - results).mean()
    no_change_error = abs(results.shift(horizon_row_count) - results).mean()
    assert forecast_error < no_change_error / 2
