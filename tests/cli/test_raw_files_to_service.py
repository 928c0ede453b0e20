"""End to end: simulated raw files are trained on, and a held-out batch is served across a restart."""

import numpy as np
import pandas as pd
import pytest

import fermsense
from tests.cli.helpers import run_command
from tests.support.server import ServerProcess
from tests.support.simulated_culture import INPUTS, TARGETS, simulate_batch

pytestmark = pytest.mark.slow

BATCH_COUNT = 6
HELD_OUT_BATCH = "B5"
RECIPE = f"""
targets = ["biomass", "sugar"]
exclude_batches = ["{HELD_OUT_BATCH}"]

[data]
step = "15 min"
hold = "30 min"
starts = {{ path = "raw/starts.csv" }}

[[data.files]]
path = "raw/{{batch}}/online.csv"

[[data.files]]
path = "raw/{{batch}}/offgas.csv"
rename = {{ Concentration = "co2" }}

[[data.files]]
path = "raw/{{batch}}/lab.csv"
lab = true
"""


def write_raw_files(directory):
    """Write, for each batch, two logs with different intervals and formats, and a lab sheet."""
    start_times = {}
    for seed in range(BATCH_COUNT):
        name, batch = f"B{seed}", simulate_batch(seed, step_h=0.1)
        start_times[name] = pd.Timestamp("2024-03-14 08:00") + pd.Timedelta(days=2 * seed)
        batch.index = pd.Index(start_times[name] + pd.to_timedelta(batch["time_h"], "h").dt.round("s"), name="Time")
        offgas = batch[["co2"]].rename(columns={"co2": "Concentration"})
        if name == HELD_OUT_BATCH:
            offgas = offgas[~batch["time_h"].between(6.05, 7.45)]  # An outage that is longer than `hold`.
        (directory / name).mkdir(parents=True)
        batch[["do", "base", "temperature", "air"]].to_csv(
            directory / name / "online.csv", sep=";", decimal=",", date_format="%d.%m.%Y %H:%M:%S"
        )
        offgas[::2].to_csv(directory / name / "offgas.csv")
        batch[TARGETS].dropna().to_csv(directory / name / "lab.csv")
    pd.Series(start_times, name="start").to_csv(directory / "starts.csv", index_label="batch")


def post_rows(server, rows):
    """Post each row's readings and then its lab results. Return the estimates in the format of `fermsense predict`."""
    records = []
    for row in rows.astype(object).where(rows.notna(), None).to_dict("records"):
        sample = {"time_h": row["time_h"], "readings": {tag: row[tag] for tag in INPUTS}}
        response = server.http.post(f"/v1/batches/{HELD_OUT_BATCH}/readings", json=sample).raise_for_status()
        record = {}
        for target, estimate in response.json()["estimates"].items():
            record[target] = estimate["value"]
            record |= {f"{target}_{field}": estimate[field] for field in ("low", "high", "quality")}
            record[f"{target}_reasons"] = "; ".join(estimate["reasons"])
        records.append(record)
        if results := {target: row[target] for target in TARGETS if row[target] is not None}:
            lab_sample = {"time_h": row["time_h"], "results": results}
            server.http.post(f"/v1/batches/{HELD_OUT_BATCH}/labs", json=lab_sample).raise_for_status()
    return records


def test_served_estimates_match_predict_across_a_restart(tmp_path):
    write_raw_files(tmp_path / "raw")
    (tmp_path / "plant.toml").write_text(RECIPE)
    run_command(tmp_path, "train --recipe plant.toml --out models/plant.joblib")
    assert fermsense.load(tmp_path / "models/plant.joblib").summary.batches == BATCH_COUNT - 1

    run_command(tmp_path, "import --recipe plant.toml --out table.csv")
    rows = pd.read_csv(tmp_path / "table.csv").query("batch == @HELD_OUT_BATCH").reset_index(drop=True)
    np.testing.assert_allclose(rows["time_h"], np.arange(0, 24.25, 0.25))
    assert rows.loc[rows["co2"].isna(), "time_h"].tolist() == [6.75, 7.0, 7.25, 7.5]
    rows.to_csv(tmp_path / "held-out.csv", index=False)
    run_command(tmp_path, "predict models/plant.joblib held-out.csv --out expected.csv")
    expected = pd.read_csv(tmp_path / "expected.csv").drop(columns=["batch", "time_h", "timestamp"])
    expected = expected.astype(reason_types := {f"{target}_reasons": "str" for target in TARGETS})
    expected = expected.fillna(dict.fromkeys(reason_types, ""))

    restart_index = len(rows) // 2
    with ServerProcess(tmp_path) as server:
        records = post_rows(server, rows[:restart_index])
        assert server.stop() == 0
        records += post_rows(server.start(), rows[restart_index:])
    served = pd.DataFrame(records)
    pd.testing.assert_frame_equal(served, expected, rtol=1e-7, atol=1e-7)

    true_values = simulate_batch(BATCH_COUNT - 1, noise=0)
    for target in TARGETS:
        assert (served[f"{target}_quality"] == "good").mean() > 0.8
        assert ((served[target] - true_values[target]) ** 2).mean() ** 0.5 < 0.1 * true_values[target].std()
