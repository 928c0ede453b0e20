"""A recipe with derived inputs gives the same estimates in Python, on the command line and over HTTP."""

import pandas as pd
import pytest

import fermsense
from tests.cli.helpers import run_command
from tests.support import simulated_ratio
from tests.support.server import ServerProcess
from tests.support.simulated_culture import modify_column

pytestmark = pytest.mark.slow

RECIPE = 'table = "past.csv"\ntargets = ["product"]\nout = "models/ratio.joblib"\nderived = { rq = "cer / our" }\n'


def test_all_interfaces_give_the_same_estimates(tmp_path):
    simulated_ratio.simulate_batches(5).to_csv(tmp_path / "past.csv", index=False)
    table = simulated_ratio.simulate_batch(100).drop(columns="product")
    table = modify_column(table, "our", 12, 20, lambda values: values.iloc[0])
    table.to_csv(tmp_path / "new.csv", index=False)
    (tmp_path / "ratio.toml").write_text(RECIPE)
    run_command(tmp_path, "train --recipe ratio.toml")
    expected = fermsense.load(tmp_path / "models/ratio.joblib").predict(table)
    assert "our is frozen" in expected["product_reasons"].iloc[-1]

    run_command(tmp_path, "predict models/ratio.joblib new.csv --out estimates.csv")
    actual = pd.read_csv(tmp_path / "estimates.csv").fillna({"product_reasons": ""})
    pd.testing.assert_frame_equal(actual[expected.columns], expected)

    with ServerProcess(tmp_path) as server:
        assert server.http.get("/v1/models/ratio").json()["inputs"] == ["cer", "our"]
        estimates = []
        for row in table.itertuples():
            sample = {"time_h": row.time_h, "readings": {"cer": row.cer, "our": row.our}}
            response = server.http.post("/v1/batches/B100/readings", json=sample).raise_for_status()
            estimates.append(response.json()["estimates"]["product"])
    assert [estimate["value"] for estimate in estimates] == pytest.approx(list(expected["product"]))
    assert ["; ".join(estimate["reasons"]) for estimate in estimates] == list(expected["product_reasons"])
