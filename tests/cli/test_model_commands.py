"""The commands `train`, `evaluate` and `predict`, run as processes."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import fermsense
from tests.cli.helpers import run_command
from tests.support import simulated_culture
from tests.support.server import ServerProcess

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Contains the tables `past.csv` and `new.csv`, `models/plant.joblib`, and its training's output `train.log`."""
    directory = tmp_path_factory.mktemp("commands")
    simulated_culture.simulate_batches(4).to_csv(directory / "past.csv", index=False)
    simulated_culture.simulate_batch(100).to_csv(directory / "new.csv", index=False)
    process = run_command(directory, "train past.csv --targets biomass,sugar --out models/plant.joblib")
    (directory / "train.log").write_text(process.stdout)
    return directory


def test_train_prints_held_out_errors_and_version(directory):
    model = fermsense.load(directory / "models/plant.joblib")
    output = (directory / "train.log").read_text()
    assert "errors on held-out batches" in output
    assert f"{model.summary.errors['sugar']['labs'].rmse:.3g}" in output
    assert model.version in output


def test_predict_matches_the_python_api(directory):
    run_command(directory, "predict models/plant.joblib new.csv --out estimates.csv")
    expected = fermsense.load(directory / "models/plant.joblib").predict(pd.read_csv(directory / "new.csv"))
    actual = pd.read_csv(directory / "estimates.csv", keep_default_na=False)
    pd.testing.assert_frame_equal(actual[expected.columns], expected)


def test_concurrent_http_predictions_match_the_python_api(directory):
    model, table = fermsense.load(directory / "models/plant.joblib"), pd.read_csv(directory / "new.csv")
    rows = table[["time_h", *model.inputs]].to_dict("records")
    samples = [{"time_h": row.pop("time_h"), "readings": row} for row in rows]
    invalid_index = 40
    samples[invalid_index]["readings"]["co2"] = "high"
    # Concurrent requests share a micro-batch, in which only the invalid one may fail.
    with ServerProcess(directory) as server, ThreadPoolExecutor(16) as executor:
        responses = list(executor.map(lambda body: server.http.post("/v1/models/plant/predict", json=body), samples))
    assert responses.pop(invalid_index).status_code == 422
    expected = model.predict(table.drop(columns="batch", index=invalid_index))
    upper_limits = [response.json()["estimates"]["sugar"]["high"] for response in responses]
    np.testing.assert_allclose(upper_limits, expected["sugar_high"])


def test_recipe_paths_are_relative_to_the_recipe_and_options_override_fields(directory):
    recipe = 'table = "../past.csv"\ntargets = ["sugar"]\ninputs = ["do"]\nseed = 4\nunits = { sugar = "mM" }\n'
    (directory / "models/sugar.toml").write_text(recipe)
    run_command(directory, "train --recipe models/sugar.toml --inputs co2,base")
    model = fermsense.load(directory / "models/sugar.joblib")
    assert (model.inputs, model.units, model.recipe.seed) == (["co2", "base"], {"sugar": "mM"}, 4)


def test_evaluate_compares_a_forecast_with_the_no_change_baseline(directory):
    process = run_command(directory, "evaluate past.csv --targets biomass --horizon-h 2 --json")
    errors = json.loads(process.stdout)["errors"]["biomass"]
    assert errors["grey-gp"]["labs"]["relative_error"] < errors["no change"]["labs"]["relative_error"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train past.csv --out a.joblib", "--targets"),
        ("train past.csv --targets sugar", "--out"),
        ("train absent.csv --targets sugar --out a.joblib", "absent.csv"),
        ("train --recipe past.csv", "not TOML"),
        ("evaluate past.csv --targets sugar --methods unknown", "grey-gp"),
        ("predict past.csv new.csv --out out.csv", "not a fermsense model"),
        ("predict models/plant.joblib new.csv --out new.csv", "would overwrite"),
    ],
)
def test_invalid_arguments_print_one_line_without_a_traceback(directory, arguments, message):
    [line] = run_command(directory, arguments, expected_status=1).stderr.splitlines()
    assert message in line


def test_inference_imports_no_training_library(directory):
    code = """
import sys, numpy, fermsense
estimator = fermsense.load("models/plant.joblib").create_batch_estimator()
estimator.estimate_rows(numpy.zeros(1), numpy.ones((1, 5)), numpy.ones((1, 2))).get_target_estimates(0)
print({"pandas", "scipy", "sklearn"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", code], cwd=directory, text=True) == "set()\n"
