"""Simulated plants, for the demo, the tests and the benchmarks. docs/simulators.md describes them."""

import numpy as np
lazy import pandas as pd

from fermsense.core.errors import RecipeError
from fermsense.simulators import glutamate, lysozyme
from fermsense.simulators.fermenter import ArraysByName, Fermenter

PLANTS: dict[str, type[Fermenter]] = {"lysozyme": lysozyme.Plant, "glutamate": glutamate.Plant}
MAX_BATCH_COUNT = 10_000


def simulate(name: str, batches: int, seed: int = 0, *, noise: bool = True) -> pd.DataFrame:
    """Return a tidy table of `batches` simulated batches of the process `name`, with its default feed.

    With `noise=False`, the table has the true values of the same batches.
    """
    if name not in PLANTS:
        raise RecipeError(f"The simulator must be {' or '.join(PLANTS)}, got {name!r}.")
    if not 1 <= batches <= MAX_BATCH_COUNT:
        raise RecipeError(f"batches must be from 1 to {MAX_BATCH_COUNT:,}, got {batches:,}.")
    if seed < 0:
        raise RecipeError(f"seed must be 0 or more, got {seed}.")

    plant = PLANTS[name](batches, seed)
    values_by_time = _record_batches(plant, noise)
    tags = {**plant.sensors, **plant.assays}
    digit_count = max(2, len(str(batches)))
    batch_names = [f"simulated-{number:0{digit_count}}" for number in range(1, batches + 1)]

    table = pd.DataFrame(
        {"batch": pd.Index(batch_names).repeat(len(values_by_time)), "time_h": np.tile(list(values_by_time), batches)}
    )
    for column in tags:
        table[column] = np.column_stack([values[column] for values in values_by_time.values()]).ravel()
    table.attrs["units"] = {column: tag.unit for column, tag in tags.items()}
    return table


def _record_batches(plant: Fermenter, has_noise: bool) -> dict[float, ArraysByName]:
    """Run `plant` to its end, and return its values by age in hours. An assay is NaN where no lab sample is due."""
    empty_assays = dict.fromkeys(plant.assays, np.full(plant.batch_count, np.nan))
    values_by_time = {}
    while True:
        values = plant.readings() | plant.lab_results() if has_noise else plant.truth()
        values_by_time[plant.time_h] = values if plant.lab_due else values | empty_assays
        if plant.finished:
            return values_by_time
        plant.step()
