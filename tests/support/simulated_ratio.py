"""A simulated process whose target depends only on the ratio of two sensors, for tests of derived inputs."""

from functools import cache

import numpy as np
import pandas as pd

import fermsense

DERIVED = {"rq": "cer / our"}


def simulate_batch(seed):
    """Return a batch of 20 h with a lab result every 2 h."""
    rng, time_h = np.random.default_rng(seed), np.arange(81) / 4
    our = 30 + 22 * np.sin(time_h / 2 + rng.uniform(0, 7)) + rng.normal(0, 0.1, 81)
    rq = 1 + 0.2 * np.sin(time_h / 3 + rng.uniform(0, 7))
    product = np.where(time_h % 2 == 0, 10 * rq + rng.normal(0, 0.02, 81), np.nan)
    return pd.DataFrame({"batch": f"B{seed}", "time_h": time_h, "cer": rq * our, "our": our, "product": product})


def simulate_batches(batch_count=10):
    return pd.concat([simulate_batch(seed) for seed in range(batch_count)], ignore_index=True)


@cache
def train_model():
    return fermsense.train(simulate_batches(), ["product"], inputs=["rq"], derived=DERIVED)
