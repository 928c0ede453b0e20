"""A simulated fed-batch with a closed-form solution: its cells consume about 100 g/h of sugar at any feed rate.

It starts with 100 L at 10 g/L and is fed 510 g/L, so 0.2 L/h keeps the sugar constant: 0.2 × (510 − 10) = 100 g/h.
"""

from functools import cache

import numpy as np
import pandas as pd

import fermsense

FEED_CONFIG = {
    "target": "sugar",
    "set_point": 10,
    "concentration": 510,
    "rate": "feed",
    "volume": "volume",
    "limits": [0, 1],
}
UNITS = {"sugar": "g/L", "feed": "L/h", "volume": "L"}
STEP_H = 0.25


def simulate_batch(until_h=20, rate=0.2, uptake=100.0, name="B"):
    """Return one batch's table, with an exact lab result every 2 h.

    `rate` is the feed rate in L/h, as a number or a function of time. `uptake` is in g/h.
    """
    time_h = np.arange(0, until_h + STEP_H / 2, STEP_H)
    feed = rate(time_h) if callable(rate) else np.full(len(time_h), rate)
    fed = np.cumsum(feed * np.diff(time_h, prepend=0))
    sugar = (1000 + 510 * fed - uptake * time_h) / (100 + fed)
    rng = np.random.default_rng(round(uptake * 100))
    return pd.DataFrame(
        {
            "batch": name,
            "time_h": time_h,
            "oxygen": 150 - uptake + rng.normal(0, 0.2, len(time_h)),
            "feed": feed,
            "fed": fed,
            "volume": 100 + fed,
            "weight": 1.03 * (100 + fed),
            "sugar": np.where(time_h % 2 == 0, sugar, np.nan),
        }
    )


def simulate_training_batches():
    """Return batches whose feed nearly equals their uptake, so that a model could confuse the two."""
    batches = [
        simulate_batch(20, rate=(uptake + (-1) ** index) / 500, uptake=uptake, name=f"B{index}")
        for index, uptake in enumerate([92, 95, 98, 102, 105, 108])
    ]
    table = pd.concat(batches, ignore_index=True)
    return table.assign(sugar=table["sugar"] + np.random.default_rng(0).normal(0, 0.02, len(table)))


def train_model(table=None, units=UNITS, inputs=("oxygen", "feed", "fed", "volume", "weight"), **feed_overrides):
    """Return a model with feed advice. An override of None removes that key from `FEED_CONFIG`."""
    table = simulate_training_batches() if table is None else table
    feed = {key: value for key, value in (FEED_CONFIG | feed_overrides).items() if value is not None}
    return fermsense.train(table, ["sugar"], inputs, horizon_h=2, units=units, feed=feed)


train_cached_model = cache(train_model)
