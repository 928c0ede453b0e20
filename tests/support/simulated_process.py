"""A small simulated process whose models train quickly, with helpers to compare responses with `Model.predict`."""

import io
from functools import cache

import numpy as np
import pandas as pd

import fermsense

INPUTS = ["ph", "do", "feed", "strain"]
TARGETS = ["biomass", "sugar"]
UNITS = {"biomass": "g/L", "sugar": "g/L", "feed": "L/h"}
STEP_H = 0.25


def simulate_batch(seed, hours=20, step_h=STEP_H, drift=1.0):
    """Return one batch with a lab sample every two hours. `drift` scales the biomass results but not the readings."""
    rng = np.random.default_rng(seed)
    time_h = np.arange(round(hours / step_h) + 1) * step_h
    biomass = 10 / (1 + 20 * np.exp(-rng.uniform(0.25, 0.35) * time_h))
    noise = rng.normal(size=(5, len(time_h)))
    sampling_mask = np.where(time_h % 2 == 0, 1, np.nan)
    table = pd.DataFrame(
        {
            "batch": f"B{seed}",
            "time_h": time_h,
            "ph": 7 - 0.05 * biomass + 0.01 * noise[0],
            "do": 90 - 6 * biomass + 0.5 * noise[1],
            "feed": 1 + 0.3 * biomass + 0.05 * noise[2],
            "strain": "AB"[seed % 2],
            "biomass": sampling_mask * np.abs(drift * biomass + 0.1 * noise[3]),
            "sugar": sampling_mask * (30 - (2 + 0.2 * (seed % 2)) * biomass + 0.3 * noise[4]),
        }
    )
    table.attrs["units"] = UNITS
    return table


@cache
def train_model(first_seed=0, inputs=tuple(INPUTS), targets=tuple(TARGETS), feed_unit="L/h", horizon_h=None):
    """Return a cached model trained on the six batches from `first_seed`."""
    table = pd.concat([simulate_batch(seed) for seed in range(first_seed, first_seed + 6)], ignore_index=True)
    table.attrs["units"] = UNITS | {"feed": feed_unit}
    constants = [tag for tag in inputs if tag == "strain"]
    return fermsense.train(table, targets=list(targets), inputs=list(inputs), horizon_h=horizon_h, constants=constants)


@cache
def train_campaign_model(first_seed=0, adapt=True, exclude_batches=()):
    """Return a cached model that adapts, because its campaigns of three batches differ by a drift in biomass."""
    drifts = np.repeat([1.0, 0.8, 1.2, 0.9], 3)
    table = pd.concat([simulate_batch(first_seed + index, drift=drift) for index, drift in enumerate(drifts)])
    options = {"constants": ["strain"], "adapt": adapt, "exclude_batches": list(exclude_batches)}
    return fermsense.train(table, targets=TARGETS, inputs=INPUTS, **options)


def to_samples(table, include_labs=False):
    """Return the table's rows as the dictionaries of a readings request."""
    samples = []
    for row in table.to_dict("records"):
        sample = {"time_h": row["time_h"], "readings": {tag: None if pd.isna(row[tag]) else row[tag] for tag in INPUTS}}
        results = {target: row[target] for target in TARGETS if include_labs and not pd.isna(row[target])}
        samples.append(sample | ({"results": results} if results else {}))
    return samples


def to_lab_samples(table):
    """Return the table's lab results as the dictionaries of a lab request."""
    samples = to_samples(table, include_labs=True)
    return [{"time_h": sample["time_h"], "results": sample["results"]} for sample in samples if "results" in sample]


def clear_lab_results(table):
    return table.assign(**dict.fromkeys(TARGETS, np.nan))


def parse_csv(text):
    return pd.read_csv(io.StringIO(text))


def assert_predictions_match(responses, expected):
    """Assert that `responses` have the values, intervals and qualities of `expected`, a table from `Model.predict`."""
    assert len(responses) == len(expected) > 0
    for target in responses[0]["estimates"]:
        estimates = [response["estimates"][target] for response in responses]
        for field, column in (("value", target), ("low", f"{target}_low"), ("high", f"{target}_high")):
            actual = np.array([estimate[field] for estimate in estimates], dtype=float)
            np.testing.assert_allclose(actual, expected[column], rtol=1e-7, atol=1e-8)
        assert [estimate["quality"] for estimate in estimates] == list(expected[f"{target}_quality"])
