import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.integrate import solve_ivp

from fermsense.core.errors import RecipeError
from fermsense.simulators import PLANTS, glutamate, lysozyme, simulate
from fermsense.simulators.fermenter import STEP_H

parametrize_process = pytest.mark.parametrize("process_name", PLANTS)


def run_to_end(plant, feed_rate):
    """Return the final true values at a constant `feed_rate`."""
    while not plant.finished:
        plant.step(feed_rate)
    return plant.truth()


@pytest.mark.parametrize(
    ("process_name", "module", "sample_count"), [("lysozyme", lysozyme, 60), ("glutamate", glutamate, 20)]
)
def test_table_is_tidy_with_dense_readings_and_sparse_lab_results(process_name, module, sample_count):
    table = simulate(process_name, 3)
    assert list(table) == ["batch", "time_h", *module.INPUTS, *module.TARGETS]
    assert table.attrs["units"] == module.UNITS
    assert table[module.INPUTS].notna().all(axis=None)
    assert table.groupby("batch")[module.TARGETS].count().to_numpy().tolist() == [[sample_count] * 3] * 3
    assert table.groupby("batch").time_h.diff().dropna().eq(STEP_H).all()
    assert table.select_dtypes("number").min(axis=None) >= 0


@pytest.mark.slow
@parametrize_process
def test_batch_depends_only_on_seed_and_index(process_name):
    two_batches = simulate(process_name, 2, seed=1)
    pd.testing.assert_frame_equal(two_batches, simulate(process_name, 5, seed=1).head(len(two_batches)))
    assert not two_batches.equals(simulate(process_name, 2, seed=2))


@parametrize_process
def test_parameter_spread_matches_documentation(process_name):
    plant = PLANTS[process_name](2000)
    for parameter, nominal in plant.kinetics.items():
        assert np.std(plant.parameters[parameter] / nominal) == pytest.approx(0.1, rel=0.1)


@pytest.mark.slow
@parametrize_process
def test_measurement_noise_matches_documentation(process_name):
    plant_class = PLANTS[process_name]
    truth, measured = simulate(process_name, 100, noise=False), simulate(process_name, 100)
    for column, tag in (plant_class.sensors | plant_class.assays).items():
        span = tag.high - tag.low
        noise_std = 0.01 * span if column in plant_class.sensors else 0.02 * truth[column] + 0.005 * span
        is_unclipped = truth[column] > 4 * noise_std
        z_scores = ((measured[column] - truth[column]) / noise_std)[is_unclipped]
        assert (z_scores.mean(), z_scores.std()) == pytest.approx((0, 1), abs=0.07), column


@parametrize_process
def test_euler_integration_matches_lsoda(process_name):
    class UndisturbedPlant(PLANTS[process_name]):
        def balances(self, state, feed, drift):
            return super().balances(state, feed, dict.fromkeys(self.disturbances, 0))

    plant = UndisturbedPlant()
    feed_rate = plant.feed_limits[1] / 4
    state_names = list(plant.start())
    initial_values = [np.ravel(value)[0] for value in plant.start().values()]

    def compute_derivatives(_, values):
        state = dict(zip(state_names, values[:, None], strict=True))
        derivatives, _ = plant.balances(state, np.array([feed_rate]), {})
        return [derivatives[name][0] for name in state_names]

    time_span = (0, plant.duration_h)
    solution = solve_ivp(compute_derivatives, time_span, initial_values, "LSODA", rtol=1e-7, dense_output=True)
    while not plant.finished:
        plant.step(feed_rate)
        expected, actual = dict(zip(state_names, solution.sol(plant.time_h), strict=True)), plant.truth()
        for target, tag in plant.assays.items():
            assert actual[target][0] == pytest.approx(expected[target], abs=0.01 * tag.high)


def test_mean_glutamate_matches_published_time_course():
    mean_by_age = simulate("glutamate", 100).groupby("time_h").glutamate.mean()
    assert (mean_by_age[8] + mean_by_age[10]) / 2 == pytest.approx(20, abs=2)
    assert mean_by_age[20] == pytest.approx(60, abs=2)
    assert mean_by_age[[34, 36, 38]].between(70, 75).all()


def test_lysozyme_has_lag_growth_and_decline_phases():
    mean_by_age = simulate("lysozyme", 30, noise=False).groupby("time_h")[lysozyme.TARGETS].mean().dropna()
    assert mean_by_age.biomass[3] < 1
    assert mean_by_age.biomass.max() > 1.05 * mean_by_age.biomass[60] > 15
    assert mean_by_age.substrate[30] < mean_by_age.substrate[1] / 10
    assert mean_by_age.activity.idxmax() > mean_by_age.biomass.idxmax()


def test_sugar_mass_balance_closes():
    feed_rate = 30
    plant = glutamate.Plant(5)
    plant.parameters |= {"maintenance": 0, "death": 0}
    initial, final = plant.truth(), run_to_end(plant, feed_rate)
    fed_volume = feed_rate * plant.duration_h

    def compute_mass_change(name):
        return final[name] * final["volume"] - initial[name] * initial["volume"]

    consumed_mass = compute_mass_change("biomass") / plant.parameters["biomass_yield"]
    consumed_mass += compute_mass_change("glutamate") / plant.parameters["glutamate_yield"]
    fed_mass = fed_volume * glutamate.FEED_CONCENTRATION
    assert final["volume"] == pytest.approx(initial["volume"] + fed_volume)
    assert compute_mass_change("sugar") + consumed_mass == pytest.approx(fed_mass, rel=1e-3)


@parametrize_process
def test_feed_rate_is_clipped_to_pump_limits_for_each_batch(process_name):
    plant = PLANTS[process_name](2)
    final = run_to_end(plant, [-5, 1e9])
    substrate = final["sugar" if process_name == "glutamate" else "substrate"]
    assert tuple(final["feed"]) == plant.feed_limits
    assert substrate[0] < 0.1
    assert substrate[1] > 30
    assert np.isfinite(list(final.values())).all()
    with pytest.raises(ValueError, match="ended"):
        plant.step()


def test_nan_feed_rate_is_rejected():
    with pytest.raises(ValueError, match="not a number"):
        glutamate.Plant().step(np.nan)


def test_lab_results_are_reported_after_one_hour():
    plant = glutamate.Plant()
    initial_results = plant.lab_results()
    while not plant.reported():
        plant.step()
    assert (plant.time_h, plant.reported()) == (1, {0: initial_results})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("beer", 1), "lysozyme or glutamate, got 'beer'"),
        (("lysozyme", 0), "batches must be from 1 to 10,000, got 0"),
        (("lysozyme", 10**9), "batches must be from 1 to 10,000"),
        (("lysozyme", 1, -1), "seed must be 0 or more, got -1"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message):
    with pytest.raises(RecipeError, match=message):
        simulate(*arguments)


@pytest.mark.slow
def test_simulate_command_writes_table_and_reports_it_as_simulated(tmp_path):
    output_path = tmp_path / "table.csv"
    command = [Path(sys.executable).with_name("fermsense"), "simulate", "glutamate", "--batches", "2", "--seed", "3"]
    result = subprocess.run([*command, "--out", output_path], capture_output=True, text=True, check=True)
    assert "2 simulated glutamate batches" in result.stdout
    pd.testing.assert_frame_equal(pd.read_csv(output_path), simulate("glutamate", 2, seed=3))
