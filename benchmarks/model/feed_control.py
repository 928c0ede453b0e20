"""Feed advice in closed loop on the simulated glutamate plant, compared with feeding policies that need no advice.

    python -m benchmarks.model.feed_control [--seeds 3]

For each seed, a model is trained on normally fed batches, and each policy then feeds 20 other batches. Lab results
are delayed by 1 h, and the rate is set once an hour. Prints the tables of docs/feeding.md and saves its plot.

A policy takes the time, the readings and the reported lab results by time, and the set point. It returns each batch's
feed rate for the next hour.
"""

import argparse
from collections import defaultdict
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy.optimize import least_squares

from benchmarks.reporting import IMAGE_DIRECTORY, print_table
from fermsense.core.config import read_toml
from fermsense.model.recipe import parse_recipe
from fermsense.simulators import glutamate, simulate
from fermsense.simulators.glutamate import FEED_CONCENTRATION, FEED_LIMITS, SUGAR_SET_POINT
from fermsense.training.pipeline import train_from_table

RECIPE = parse_recipe(read_toml(Path(__file__).parents[2] / "models" / "glutamate.toml"))
TRAINING_BATCH_COUNT, TEST_BATCH_COUNT, TUNING_BATCH_COUNT = 12, 20, 200
FIRST_TEST_SEED, TUNING_SEED = 1000, 999
SET_POINTS = (10, SUGAR_SET_POINT, 35)
SCORING_START_H = 12
"""Until about then, the slowest batches are still consuming their initial charge, so no policy can lower the sugar."""
STEP_H = 0.25
KNOTS_H = [5, 7, 8, 9, 10, 12, 15, 19, 24, 30, 38]
SCHEDULE_SCALE = 10
"""Tuned rates are in this many L/h, so that the optimiser sees them on the same scale as the gains."""


class ClosedLoopRun(NamedTuple):
    """The true sugar and feed rate, each with a row per time and a column per batch."""

    sugar: pd.DataFrame
    feed: pd.DataFrame
    set_point: float


def run_closed_loop(policy, batch_count, seed, set_point=SUGAR_SET_POINT):
    plant = glutamate.Plant(batch_count, seed)
    readings_by_time, sugar_by_time, feed_by_time = {}, {}, {}
    while True:
        time_h = plant.time_h
        readings_by_time[time_h], truth = plant.readings(), plant.truth()
        sugar_by_time[time_h], feed_by_time[time_h] = truth["sugar"], truth["feed"]
        if plant.finished:
            return ClosedLoopRun(pd.DataFrame(sugar_by_time).T, pd.DataFrame(feed_by_time).T, set_point)
        if time_h % 1 == 0:
            rates = policy(time_h, readings_by_time, plant.reported(), set_point)
        plant.step(rates)


def compute_set_point_errors(run):
    """Return the true sugar minus the set point, [scored times, batches]."""
    return run.sugar.loc[SCORING_START_H:].to_numpy() - run.set_point


def compute_rms(values, axis=None):
    return np.sqrt(np.mean(np.square(values), axis=axis))


def feed_by_schedule(time_h, readings_by_time, results_by_time, set_point):
    return glutamate.scheduled_feed(time_h + 0.5)


def feed_by_operator_correction(time_h, readings_by_time, results_by_time, set_point):
    last_sugar = results_by_time[max(results_by_time)]["sugar"] if results_by_time else set_point
    return glutamate.compute_corrected_feed(time_h + 0.5, last_sugar)


def feed_by_tuned_controller(parameters, time_h, readings_by_time, results_by_time, set_point):
    """A schedule plus PID control on the lab results. `parameters` are the rates at `KNOTS_H`, then 0 or 6 gains.

    Before 10 h the reference is the mean sugar profile, so that an early result indicates a fast or a slow batch.
    """
    schedule, gains = np.split(parameters, [len(KNOTS_H)])
    rate = np.interp(time_h + 0.5, KNOTS_H, schedule * SCHEDULE_SCALE, left=0)
    if not len(gains) or len(results_by_time) < 2:
        return rate
    references = [compute_mean_sugar_profile()[age_h] if age_h < 10 else set_point for age_h in results_by_time]
    errors = np.array(references)[:, None] - [results["sugar"] for results in results_by_time.values()]
    errors[0] = 0
    error_terms = np.array([errors[-1], errors[-2], errors[5:].sum(axis=0)])
    early_gains, late_gains = gains[:3], gains[3:]
    current_gains = early_gains + (late_gains - early_gains) * np.clip((time_h - 10) / 10, 0, 1)
    return (rate + current_gains @ error_terms) * (time_h >= KNOTS_H[0])


@cache
def compute_mean_sugar_profile():
    table = simulate("glutamate", TUNING_BATCH_COUNT, TUNING_SEED, noise=False)
    return table.groupby("time_h")["sugar"].mean().to_dict()


def tune_controller(initial_schedule, initial_gains=()):
    """Return parameters for `feed_by_tuned_controller`, optimised on the true sugar, which no real plant knows."""

    def compute_residuals(parameters):
        run = run_closed_loop(partial(feed_by_tuned_controller, parameters), TUNING_BATCH_COUNT, TUNING_SEED)
        return compute_set_point_errors(run).ravel()

    initial_parameters = np.r_[np.maximum(initial_schedule, 0.1), initial_gains]
    lower_bounds = np.r_[np.zeros(len(initial_schedule)), np.full(len(initial_gains), -np.inf)]
    return least_squares(compute_residuals, initial_parameters, bounds=(lower_bounds, np.inf), max_nfev=20).x


def build_model_inputs(model, readings_by_time, results_by_time):
    """Return the times [rows], the readings [batches, rows, inputs] and the lab results [batches, rows, targets]."""
    times_h = np.array(list(readings_by_time))
    readings = np.array([[row[name] for name in model.inputs] for row in readings_by_time.values()])
    results = np.full((len(times_h), len(model.targets), readings.shape[2]), np.nan)
    for sampled_h, sample in results_by_time.items():
        results[times_h == sampled_h] = [sample[name] for name in model.targets]
    return times_h, np.moveaxis(readings, 2, 0), np.moveaxis(results, 2, 0)


class AdvicePolicy:
    """Feeds at the advised rate, and records each batch's advice in `advices_by_time`."""

    def __init__(self, model):
        self.model = model
        self.advices_by_time = {}

    def __call__(self, time_h, readings_by_time, results_by_time, set_point):
        calculator = self.model.create_feed_calculator(set_point)
        times_h, readings, results = build_model_inputs(self.model, readings_by_time, results_by_time)
        sugar = results[:, :, self.model.targets.index("sugar")]
        advices = [calculator.compute_advice(times_h, *batch) for batch in zip(readings, sugar, strict=True)]
        self.advices_by_time[time_h] = advices
        return [advice["rate"]["value"] for advice in advices]


def feed_by_sugar_forecast(model, time_h, readings_by_time, results_by_time, set_point):
    """The normal schedule, plus the feed that corrects the forecast sugar's error."""
    times_h, readings, results = build_model_inputs(model, readings_by_time, results_by_time)
    forecasts = [
        model.create_batch_estimator().estimate_rows(times_h, *batch).value[-1, model.targets.index("sugar")]
        for batch in zip(readings, results, strict=True)
    ]
    missing_mass = (set_point - np.array(forecasts)) * readings_by_time[time_h]["volume"]
    correction = missing_mass / (FEED_CONCENTRATION - set_point) / model.horizon_h
    return np.clip(glutamate.scheduled_feed(time_h + 0.5) + correction, *FEED_LIMITS)


def compute_coverage(advices_by_time, run, horizon_h):
    """Return whether each advice's `expected` interval contains the true sugar one horizon later.

    The rate changes within the horizon, so the sugar is corrected to what the advised rate would have given.
    """
    is_covered = []
    for time_h, advices in advices_by_time.items():
        end_h = time_h + horizon_h
        if time_h < SCORING_START_H or end_h not in run.sugar.index:
            continue
        advised_rate = np.array([advice["rate"]["value"] for advice in advices])
        actual_rate = run.feed.loc[time_h + STEP_H : end_h].mean()
        volume = glutamate.INITIAL_VOLUME + run.feed.loc[:end_h].sum() * STEP_H
        sugar = run.sugar.loc[end_h]
        corrected_sugar = sugar + (advised_rate - actual_rate) * horizon_h * (FEED_CONCENTRATION - sugar) / volume
        is_covered += [
            advice["expected"]["low"] <= value <= advice["expected"]["high"]
            for advice, value in zip(advices, corrected_sugar, strict=True)
        ]
    return is_covered


def plot_runs(runs_by_policy):
    figure, axes = plt.subplots(
        2, len(runs_by_policy), figsize=(10, 4.4), sharex=True, sharey="row", layout="constrained"
    )
    for (sugar_axis, feed_axis), (name, run) in zip(axes.T, runs_by_policy.items(), strict=True):
        sugar_axis.plot(run.sugar, color="C0", linewidth=0.7)
        sugar_axis.axhline(run.set_point, color="k", linestyle="--", linewidth=0.8)
        sugar_axis.set(title=name, ylim=(0, 50))
        feed_axis.plot(run.feed, color="C1", linewidth=0.5, drawstyle="steps-pre")
        feed_axis.set(xlabel="time, h")
    axes[0, 0].set_ylabel("true sugar, g/L")
    axes[1, 0].set_ylabel("feed, L/h")
    figure.suptitle(f"{TEST_BATCH_COUNT} unseen simulated batches", fontsize=10)
    figure.savefig(IMAGE_DIRECTORY / "feeding.png", dpi=80)


def concatenate_errors(runs):
    return np.hstack([compute_set_point_errors(run) for run in runs])


def print_policy_table(runs_by_policy):
    advice_rms = compute_rms(concatenate_errors(runs_by_policy["Feed advice"]), axis=0)
    rows = []
    for name, runs in runs_by_policy.items():
        errors = concatenate_errors(runs)
        rms_by_seed = ", ".join(f"{compute_rms(compute_set_point_errors(run)):.2f}" for run in runs)
        advice_wins = f"{np.sum(advice_rms < compute_rms(errors, axis=0))} of {len(advice_rms)}"
        rows.append([name, f"{compute_rms(errors):.2f}", rms_by_seed, f"{abs(errors).max():.1f}", advice_wins])
    print_table(["Policy", "RMS error, g/L", "By seed", "Maximum error", "Batches in which advice is closer"], rows)


def print_set_point_table(runs, is_covered, is_good):
    """Each argument holds a list for each set point."""
    rows = []
    for set_point in SET_POINTS:
        errors = concatenate_errors(runs[set_point])
        fractions = f"{np.mean(is_covered[set_point]):.0%}", f"{np.mean(is_good[set_point]):.0%}"
        rows.append([f"{set_point:g}", f"{compute_rms(errors):.2f}", f"{errors.mean():+.2f}", *fractions])
    header = ["Set point, g/L", "RMS error", "Mean error", "True sugar within `expected`", "Advice marked `good`"]
    print_table(header, rows)


def main(seed_count):
    schedule = tune_controller([glutamate.scheduled_feed(age_h) / SCHEDULE_SCALE for age_h in KNOTS_H])
    baselines = {
        "Fixed schedule": feed_by_schedule,
        "Fixed schedule, tuned": partial(feed_by_tuned_controller, schedule),
        "Last lab value, as in training": feed_by_operator_correction,
        "Last lab value, tuned": partial(feed_by_tuned_controller, tune_controller(schedule, [1, 0, 0.1, 1, 0, 0.1])),
    }
    runs_by_policy, runs_by_set_point, is_covered, is_good = (defaultdict(list) for _ in range(4))
    for seed in range(seed_count):
        model = train_from_table(simulate("glutamate", TRAINING_BATCH_COUNT, seed), RECIPE)
        for name, policy in (baselines | {"Sugar forecast": partial(feed_by_sugar_forecast, model)}).items():
            runs_by_policy[name].append(run_closed_loop(policy, TEST_BATCH_COUNT, FIRST_TEST_SEED + seed))
        for set_point in SET_POINTS:
            policy = AdvicePolicy(model)
            run = run_closed_loop(policy, TEST_BATCH_COUNT, FIRST_TEST_SEED + seed, set_point)
            runs_by_set_point[set_point].append(run)
            is_covered[set_point] += compute_coverage(policy.advices_by_time, run, model.horizon_h)
            for advices in policy.advices_by_time.values():
                is_good[set_point] += [advice["quality"] == "good" for advice in advices]

    runs_by_policy["Feed advice"] = runs_by_set_point[SUGAR_SET_POINT]
    print_policy_table(runs_by_policy)
    print_set_point_table(runs_by_set_point, is_covered, is_good)
    plotted_policies = ("Fixed schedule, tuned", "Last lab value, tuned", "Feed advice")
    plot_runs({name: runs_by_policy[name][0] for name in plotted_policies})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    main(parser.parse_args().seeds)
