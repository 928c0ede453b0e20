"""Models with derived inputs, on simulated batches."""

import numpy as np
import pandas as pd
import pytest

import fermsense
from fermsense.core.errors import TableError
from fermsense.model.recipe import Recipe
from fermsense.service.retraining import Retrainer
from fermsense.training.dataset.dataset import build_dataset
from fermsense.training.evaluation import evaluate_methods
from fermsense.web.report import render_model_report
from tests.support import simulated_tank
from tests.support.simulated_culture import iter_estimates, modify_column
from tests.support.simulated_ratio import DERIVED, simulate_batch, simulate_batches, train_model

UNSEEN = simulate_batch(100)


def test_model_takes_only_the_sources():
    model = train_model()
    assert model.inputs == model.summary.inputs == ["cer", "our"]
    assert model.summary.derived == DERIVED
    assert model.summary.relies_on["product"] == ["cer", "our", "rq"]
    assert "rq" in render_model_report(model, "ratio")


def test_derived_input_lowers_the_error():
    plain_model = fermsense.train(simulate_batches(), ["product"])
    errors = [model.summary.errors["product"]["sample"].rmse for model in (train_model(), plain_model)]
    assert errors[0] < 0.8 * errors[1]


def test_saved_model_gives_the_same_estimates(tmp_path):
    train_model().save(tmp_path / "model.joblib")
    # A column with the derived input's name is not read.
    actual = fermsense.load(tmp_path / "model.joblib").predict(UNSEEN.assign(rq=-1.0))
    pd.testing.assert_frame_equal(actual, train_model().predict(UNSEEN))


@pytest.mark.parametrize(
    ("change", "fault"), [(lambda values: values.iloc[0], "frozen"), (lambda _: 90, "out of range")]
)
def test_source_fault_marks_the_derived_input(change, fault):
    model, table = train_model(), modify_column(UNSEEN, "our", 8, 20, change)
    table["cer"] = table["our"] * UNSEEN["cer"] / UNSEEN["our"]  # The ratio itself stays normal.
    estimates = model.create_batch_estimator().estimate_rows(table["time_h"].to_numpy(), table[model.inputs].to_numpy())
    row = table["time_h"].searchsorted(14)
    assert model.predict(UNSEEN)["product_quality"][row] == "good"
    assert estimates.get_faults(row)["our"] == estimates.get_faults(row)["rq"] == fault
    estimate = model.predict(table).iloc[row]
    assert estimate["product_quality"] == "uncertain"
    assert f"our is {fault}" in estimate["product_reasons"]
    assert "rq is affected, because it is derived from" in estimate["product_reasons"]


@pytest.mark.filterwarnings("error")
def test_division_by_zero_is_a_missing_reading():
    estimates = train_model().estimate_samples(np.array([5.0]), np.array([[20.0, 0.0]]))
    assert estimates.get_faults(0)["rq"] == "missing"
    assert np.isfinite(estimates.value).all()


def test_formula_reads_corrected_counters_and_filled_constants():
    def add_columns(table):
        return table.assign(total=table["time_h"] * 2, mass=np.where(table["time_h"] == 0, 4.0, np.nan))

    recipe = {
        "derived": {"dose": "total / mass", "load": "dose * time_h"},
        "counters": ["total"],
        "constants": ["mass"],
    }
    table = add_columns(simulate_batches())
    table.loc[table["time_h"] > 10, "total"] -= 20
    batch = build_dataset(table, Recipe(targets=["product"], **recipe)).batches[0]
    np.testing.assert_allclose(batch.readings[:, -2:], np.c_[batch.time_h / 2, batch.time_h**2 / 2])

    model, reference = fermsense.train(table, ["product"], **recipe), add_columns(UNSEEN)
    expected = model.predict(reference.assign(mass=4.0))
    rows = [
        row["product"] for row in iter_estimates(modify_column(reference, "total", 10.1, 99, lambda x: x - 20), model)
    ]
    np.testing.assert_allclose([row["value"] for row in rows], expected["product"], rtol=1e-6)
    assert [row["quality"] for row in rows] == list(expected["product_quality"])
    without_sensors = reference.assign(cer=np.nan, our=np.nan, total=np.nan)
    assert set(model.predict(without_sensors)["product_quality"][4:]) == {"bad"}


@pytest.mark.parametrize(
    ("formula", "message"),
    [("cer / ours", "no column 'ours'"), ("log(-cer)", "no finite value"), ("strain * 2", "holds categories")],
)
def test_unusable_source_is_refused(formula, message):
    with pytest.raises(TableError, match=message):
        fermsense.train(
            simulate_batches().assign(strain="A"), ["product"], derived={"x": formula}, constants=["strain"]
        )


def test_evaluation_uses_derived_inputs():
    errors = evaluate_methods(simulate_batches(3), Recipe(targets=["product"], derived=DERIVED)).errors["product"]
    assert errors["grey-gp"]["sensors"].rmse < 0.5 * errors["average batch"]["sensors"].rmse


def test_retraining_keeps_derived_inputs_and_needs_no_group_column():
    old_table = simulate_batches(4).assign(campaign=1)
    old_model = fermsense.train(old_table, ["product"], derived=DERIVED, units={"rq": "1"}, group="campaign")
    new_model = Retrainer(old_model, [simulate_batch(seed) for seed in range(20, 24)]).train_final_model()
    assert (new_model.inputs, new_model.summary.derived) == (["cer", "our"], DERIVED)


def test_feed_advice_ignores_inputs_derived_from_the_feed():
    model = fermsense.train(
        simulated_tank.simulate_training_batches(),
        ["sugar"],
        ["oxygen", "feed", "volume"],
        horizon_h=2,
        feed=simulated_tank.FEED_CONFIG,
        derived={"demand": "150 - oxygen", "feed_per_demand": "(1 + feed) / demand"},
    )
    advice = model.feed_advice(simulated_tank.simulate_batch(10))
    assert advice["rate"]["value"] == pytest.approx(0.2, abs=0.01)
    assert not any("demand" in reason for reason in advice["reasons"])
