"""Feed advice from Python, on a simulated tank whose correct rates have a closed form."""

import numpy as np
import pandas as pd
import pytest

import fermsense
from fermsense.core.errors import RecipeError, SampleError, TableError
from tests.support import simulated_tank
from tests.support.simulated_tank import simulate_batch, simulate_training_batches

RATE_TOLERANCE = 0.015  # L/h. The normal rate is 0.2 L/h.


@pytest.fixture
def model():
    return simulated_tank.train_cached_model()


def get_rate(advice):
    return advice["rate"]["value"]


def remove_values(table, column, start_h, end_h=np.inf):
    return table.assign(**{column: table[column].mask(table["time_h"].between(start_h, end_h))})


def simulate_pump_failure():
    """Return a batch at 11 h whose feed stopped at 8 h."""
    return simulate_batch(11, lambda time_h: 0.2 * (time_h <= 8))


def test_rate_equals_the_uptake_at_the_set_point(model):
    advice = model.feed_advice(simulate_batch(11))
    assert (advice["time_h"], advice["for_time_h"], advice["quality"], advice["limited"]) == (11, 13, "good", False)
    assert get_rate(advice) == pytest.approx(0.2, abs=RATE_TOLERANCE)
    assert advice["rate"]["low"] < 0.2 < advice["rate"]["high"]
    assert advice["amount"]["value"] == pytest.approx(2 * get_rate(advice))
    assert advice["expected"]["low"] < advice["expected"]["value"] == pytest.approx(10)
    assert [advice[field]["unit"] for field in ("rate", "amount", "expected")] == ["L/h", "L", "g/L"]


def test_higher_set_point_increases_the_rate(model):
    # At 11 h there are 102.2 L with 1,022 g, of which 822 g would remain at 13 h. (12 × 102.2 − 822) / 498 = 0.812 L.
    advice = model.feed_advice(simulate_batch(11), set_point=12)
    assert get_rate(advice) == pytest.approx(0.406, abs=RATE_TOLERANCE)


@pytest.mark.parametrize("last_result_h", [0, 6, 20])
def test_pump_failure_is_compensated_with_or_without_a_later_lab_result(model, last_result_h):
    # After 3 h without feed there are 101.6 L with 716 g, of which 516 g would remain. (1,016 − 516) / 500 = 1 L.
    table = remove_values(simulate_pump_failure(), "sugar", last_result_h + 1)
    assert get_rate(model.feed_advice(table)) == pytest.approx(0.5, abs=2 * RATE_TOLERANCE)


def test_uptake_after_depletion_is_not_compensated(model):
    # With no feed, the 1,000 g are consumed by 10 h. At 15 h there are 0 g, not −500 g: (200 + 200) / 508 = 0.787 L.
    advice = model.feed_advice(remove_values(simulate_batch(15, 0.0), "sugar", 7), set_point=2)
    assert (advice["quality"], get_rate(advice)) == ("uncertain", pytest.approx(0.394, abs=RATE_TOLERANCE))
    assert "run out" in advice["reasons"][-1]


def test_feed_rate_outside_the_training_range_is_not_a_fault(model):
    table = simulate_batch(11, lambda time_h: np.where(time_h <= 8, 0.1, 0.5 + time_h / 1000))
    assert model.predict(table)["sugar_quality"].iloc[-1] == "uncertain"
    assert model.feed_advice(table)["quality"] == "good"


def test_higher_uptake_increases_the_rate(model):
    # 107 g/h on the normal feed leaves 945 g at 11 h, and 731 g at 13 h. (1,022 − 731) / 500 = 0.582 L.
    assert get_rate(model.feed_advice(simulate_batch(11, uptake=107))) == pytest.approx(0.291, abs=RATE_TOLERANCE)


@pytest.mark.parametrize(("set_point", "limit", "expected_sugar"), [(30, 1, 17.68), (2, 0, 8.04)])
def test_rate_is_clipped_to_the_pump_limits(model, set_point, limit, expected_sugar):
    advice = model.feed_advice(simulate_batch(11), set_point)
    assert advice["limited"]
    assert [advice["rate"][field] for field in ("low", "value", "high")] == [limit] * 3
    assert advice["expected"]["value"] == pytest.approx(expected_sugar, abs=0.15)


@pytest.mark.slow
def test_scaled_totaliser_with_an_initial_volume_gives_the_same_advice():
    def convert_to_ml(table):
        return table.assign(fed=1000 * table["fed"] + 50)

    feed = {"rate": None, "total": "fed", "volume": 100, "scale": 0.001, "limits": [0, 1000]}
    model = simulated_tank.train_model(convert_to_ml(simulate_training_batches()), {"fed": "mL"}, ["fed"], **feed)
    advice = model.feed_advice(convert_to_ml(simulate_pump_failure()))
    assert (get_rate(advice), advice["rate"]["unit"]) == (pytest.approx(500, abs=1000 * RATE_TOLERANCE), "mL/h")
    assert advice["amount"]["value"] == pytest.approx(1, abs=2 * RATE_TOLERANCE)


@pytest.mark.parametrize(
    ("tags", "reason"),
    [
        (["feed"], "feed is missing"),
        (["volume"], "volume is missing"),
        (["oxygen"], "no usable input"),
        (["oxygen", "feed", "fed", "volume", "weight"], "no usable input"),
    ],
)
def test_advice_is_bad_without_a_required_reading(model, tags, reason):
    table = simulate_batch(11)
    table.loc[table.index[-1], tags] = np.nan
    advice = model.feed_advice(table)
    assert [advice[field] for field in ("quality", "rate", "amount", "expected")] == ["bad", None, None, None]
    assert reason in advice["reasons"][0]


def test_advice_is_bad_before_inoculation(model):
    assert model.feed_advice(simulate_batch(3).eval("time_h = time_h - 5"))["quality"] == "bad"


def test_advice_recovers_with_two_lab_results_after_a_gap_in_the_feed_record(model):
    table = simulate_batch(13, lambda time_h: 0.2 * ((time_h <= 5) | (time_h > 8)))
    table = remove_values(table, "feed", 4.5, 8.5)
    advices = [model.feed_advice(table[table["time_h"] <= now_h]) for now_h in (9.5, 11, 13)]
    assert [advice["quality"] for advice in advices] == ["bad", "uncertain", "good"]
    assert "next lab result" in advices[0]["reasons"][0]
    assert [get_rate(advice) for advice in advices[1:]] == pytest.approx([0.5, 0.5], abs=RATE_TOLERANCE)


@pytest.mark.parametrize("uptake", [93, 100, 107])
@pytest.mark.parametrize("feed_start_h", [0, 3])
@pytest.mark.parametrize("start_h", [4.5, 8.5, 12.5])
def test_advice_after_a_late_start_is_good_and_accurate_from_the_second_lab_result(
    model, start_h, feed_start_h, uptake
):
    table = simulate_batch(start_h + 4.5, lambda time_h: 0.2 * (time_h > feed_start_h), uptake)
    table = table[table["time_h"] >= start_h]
    advices = [model.feed_advice(table[table["time_h"] <= start_h + elapsed_h]) for elapsed_h in (1, 2.5, 4.5)]
    assert [advice["quality"] for advice in advices] == ["bad", "uncertain", "good"]

    last_row = table.iloc[-1]
    remaining_mass = 1000 + 510 * last_row["fed"] - uptake * (last_row["time_h"] + 2)
    true_rate = (10 * last_row["volume"] - remaining_mass) / 500 / 2
    assert get_rate(advices[-1]) == pytest.approx(true_rate, abs=RATE_TOLERANCE)


@pytest.mark.parametrize("mistyped_value", [100, 1, 1e300])
def test_mistyped_lab_result_does_not_change_the_rate(model, mistyped_value):
    table = simulate_batch(11)
    table.loc[table["time_h"] == 10, "sugar"] = mistyped_value
    advice = model.feed_advice(table)
    assert (advice["quality"], get_rate(advice)) == ("uncertain", pytest.approx(0.2, abs=RATE_TOLERANCE))


def test_volume_spike_is_reported(model):
    table = simulate_batch(11)
    table.loc[table.index[-1], "volume"] = 130
    assert "the balance relies on volume" in model.feed_advice(table)["reasons"][0]


def test_advice_is_unchanged_by_saving_and_by_row_order(model, tmp_path):
    model.save(tmp_path / "tank.joblib")
    table = simulate_batch(11)
    shuffled = table.drop(columns="batch").sample(frac=1, random_state=0)
    assert fermsense.load(tmp_path / "tank.joblib").feed_advice(shuffled) == model.feed_advice(table)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (pd.concat([simulate_batch(3), simulate_batch(3, name="C")]), "one batch"),
        (simulate_batch(3).drop(columns="feed"), "no column 'feed'"),
        (simulate_batch(3)[:0], "no row"),
    ],
)
def test_invalid_table_is_rejected(model, table, message):
    with pytest.raises(TableError, match=message):
        model.feed_advice(table)


@pytest.mark.parametrize("set_point", [-1, 510, np.nan])
def test_invalid_set_point_is_rejected(model, set_point):
    with pytest.raises(SampleError, match=f"set_point .* got {set_point}"):
        model.feed_advice(simulate_batch(3), set_point)


@pytest.mark.slow
def test_model_without_a_feed_section_gives_no_advice():
    model = fermsense.train(simulate_training_batches(), ["sugar"], ["oxygen"])
    with pytest.raises(RecipeError, match=r"\[feed\] section"):
        model.feed_advice(simulate_batch(3))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"rate": None}, "name the feed tag"),
        ({"total": "fed"}, "name the feed tag"),
        ({"concentration": None}, "feed.concentration: a value is required"),
        ({"volume": None}, "feed.volume: a value is required"),
        ({"volume": -3}, "number above 0"),
        ({"limits": [1, 0]}, "lowest, highest"),
        ({"set_point": 600}, "below the feed's concentration"),
        ({"target": "acid"}, "not among the targets"),
        ({"rate": "pump"}, "'pump', which is not among"),
        ({"units": {"feed": "mL/h", "volume": "L"}}, "feed.scale to the L/h in 1 mL/h"),
        ({"scale": 1000}, "times its volume"),
        ({"rate": None, "total": "oxygen"}, "Feed advice needs two batches|times its volume"),
        ({"table": remove_values(simulate_training_batches(), "feed", 1, 5)}, "Feed advice needs two batches"),
    ],
)
def test_invalid_feed_section_is_rejected(overrides, message):
    with pytest.raises(fermsense.FermsenseError, match=message):
        simulated_tank.train_model(**overrides)


def test_feed_section_requires_a_horizon():
    with pytest.raises(RecipeError, match="horizon_h"):
        fermsense.train(simulate_training_batches(), ["sugar"], feed=simulated_tank.FEED_CONFIG)
