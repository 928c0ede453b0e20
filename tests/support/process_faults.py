"""Simulated batches with a process fault, in which every sensor reads correctly."""

import numpy as np
import pandas as pd

from fermsense.simulators import PLANTS


def simulate_process_fault(plant_name, batch_count, seed, onset_h, feed_rate=None, offsets=None):
    """Return the measured table and the true values of batches that have a fault from `onset_h` on.

    Until then they equal `simulate(plant_name, batch_count, seed)`. `feed_rate` replaces the normal feed. `offsets`
    moves the set point of each controlled variable that it names, such as `{"temperature": 5}`.
    """

    class FaultyPlant(PLANTS[plant_name]):
        def balances(self, state, feed, drift):
            changes, outputs = super().balances(state, feed, drift)
            for name, offset in (offsets or {}).items():
                controller_state = state | {name: state[name] - offset * (self.time_h >= onset_h)}
                changes[name] = super().balances(controller_state, feed, drift)[0][name]
            return changes, outputs

    plant = FaultyPlant(batch_count, seed)
    measured_rows, true_rows = [], []
    while True:
        keys = {"batch": [f"simulated-{number + 1:02}" for number in range(batch_count)], "time_h": plant.time_h}
        measured_rows.append(pd.DataFrame(keys | plant.readings() | (plant.lab_results() if plant.lab_due else {})))
        true_rows.append(pd.DataFrame(keys | plant.truth()))
        if plant.finished:
            break
        normal_rate = plant.usual_feed()
        plant.step(normal_rate if feed_rate is None else np.where(plant.time_h >= onset_h, feed_rate, normal_rate))
    return tuple(
        pd.concat(rows).sort_values(["batch", "time_h"], ignore_index=True) for rows in (measured_rows, true_rows)
    )
