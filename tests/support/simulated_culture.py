"""A small simulated culture with logistic growth, for tests of training and inference."""

from functools import cache

import numpy as np
import pandas as pd

import fermsense

INPUTS = ["co2", "do", "base", "temperature", "air"]
TARGETS = ["biomass", "sugar"]
UNITS = {"biomass": "g/L", "sugar": "g/L"}


def simulate_batch(seed, step_h=0.25, duration_h=24, noise=1.0):
    """Return one batch's table, with a lab sample every 2 h. `noise` scales every measurement error.

    `co2` and `do` indicate the growth rate, `base` is a counter of the growth, and `air` is constant.
    """
    rng = np.random.default_rng(seed)
    specific_rate, max_biomass, base_per_biomass = rng.uniform(0.3, 0.4), rng.uniform(16, 24), rng.uniform(0.8, 1.2)
    time_h = np.arange(round(duration_h / step_h) + 1) * step_h
    biomass = max_biomass / (1 + 60 * np.exp(-specific_rate * time_h))
    growth_rate = specific_rate * biomass * (1 - biomass / max_biomass)
    errors = noise * rng.normal(size=(5, len(time_h)))
    is_sampled = np.isclose((time_h + 1) % 2, 1)
    table = pd.DataFrame(
        {
            "batch": f"B{seed}",
            "time_h": time_h,
            "co2": 0.2 + growth_rate + 0.02 * errors[0],
            "do": 95 - 30 * growth_rate + 0.6 * errors[1],
            "base": (10 * base_per_biomass * (biomass - biomass[0])).round(3),
            "temperature": 30 + 0.05 * errors[2],
            "air": 2.0,
            "biomass": np.where(is_sampled, abs(biomass + 0.15 * errors[3]), np.nan),
            "sugar": np.where(is_sampled, np.maximum(40 - 2 * biomass + 0.3 * errors[4], 0), np.nan),
        }
    )
    table.attrs["units"] = UNITS
    return table


def simulate_batches(batch_count=10, first_seed=0):
    return pd.concat([simulate_batch(seed) for seed in range(first_seed, first_seed + batch_count)], ignore_index=True)


def drop_targets(table):
    return table.drop(columns=TARGETS)


@cache
def train_model(method="grey-gp", horizon_h=None, batch_count=10):
    targets = TARGETS if method == "grey-gp" else ["biomass"]  # The swarm searches are slow.
    return fermsense.train(simulate_batches(batch_count), targets, method=method, horizon_h=horizon_h)


def compute_rmse(table, estimates, target="biomass"):
    return float(((estimates[target] - table[target]) ** 2).mean() ** 0.5)


def iter_estimates(table, model=None):
    """Yield the estimates by target for each row of `table`, passing one row per call as a live batch does."""
    model = model or train_model()
    batch_estimator = model.create_batch_estimator()
    for row in table.reindex(columns=["time_h", *model.inputs, *model.targets]).to_dict("records"):
        readings = np.array([model.encode_readings(row)])
        results = np.array([[row[target] for target in model.targets]])
        yield batch_estimator.estimate_rows(np.array([row["time_h"]]), readings, results).get_target_estimates(0)


def get_last_estimate(table, target="biomass", model=None):
    return list(iter_estimates(table, model))[-1][target]


def modify_column(table, column, start_h, end_h, transform):
    """Return a copy of `table` with `transform` applied to `column` from `start_h` to `end_h`, inclusive."""
    table, rows = table.copy(), table["time_h"].between(start_h, end_h)
    table.loc[rows, column] = transform(table.loc[rows, column])
    return table
