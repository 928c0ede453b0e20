"""The default method's forecast errors against two baselines, cross-validated by batch.

    python -m benchmarks.model.forecasts DIRECTORY

Each subdirectory holds a tidy table, data.csv, and an about.json that lists its "inputs" and "targets". The horizon is
the table's median time between lab samples. Every forecast uses the lab results up to the time at which it is made.
"""

import argparse
import json
from pathlib import Path

from benchmarks.reporting import print_table
from fermsense import read_table
from fermsense.model.recipe import Recipe
from fermsense.training.evaluation import AVERAGE_BATCH, NO_CHANGE, evaluate_methods

HEADER = ["Table", "Horizon", "Target", "RMSE", "No change", "Average batch, shifted", "Ratio to no change", "Coverage"]


def evaluate_dataset(directory):
    """Yield a row of `HEADER` for each target of the data set in `directory`."""
    metadata = json.loads((directory / "about.json").read_text())
    targets = metadata["targets"]
    table = read_table(directory / "data.csv", targets)
    intervals_h = table.dropna(subset=targets, how="all").groupby("batch")["time_h"].diff()
    horizon_h = float(f"{intervals_h.median():.2g}")
    recipe = Recipe(targets=targets, inputs=metadata["inputs"], horizon_h=horizon_h)
    for target, errors in evaluate_methods(table, recipe).errors.items():
        forecast, no_change, average = (errors[name]["labs"] for name in (recipe.method, NO_CHANGE, AVERAGE_BATCH))
        rmse_cells = [f"{metrics.rmse:.3g}" for metrics in (forecast, no_change, average)]
        ratio = forecast.rmse / no_change.rmse
        yield [directory.name, f"{horizon_h:g} h", target, *rmse_cells, f"{ratio:.2f}", f"{forecast.coverage:.0%}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    metadata_paths = sorted(parser.parse_args().directory.glob("*/about.json"))
    print_table(HEADER, (row for path in metadata_paths for row in evaluate_dataset(path.parent)))
