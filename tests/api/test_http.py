"""The HTTP contract, against a server process."""

import csv
import json
import re
from urllib.parse import quote

import pytest
from prometheus_client.parser import text_string_to_metric_families

from fermsense.api.json_bodies import MAX_BODY_BYTES, MAX_LIST_LENGTH
from fermsense.tables import read_table
from tests.support import simulated_process
from tests.support.simulated_process import (
    assert_predictions_match,
    clear_lab_results,
    parse_csv,
    to_lab_samples,
    to_samples,
)

pytestmark = pytest.mark.slow
TABLE = simulated_process.simulate_batch(10)
SAMPLE = to_samples(TABLE)[40]
PREDICT_PATH = "/v1/models/plant/predict"
JSON_HEADERS = {"Content-Type": "application/json"}


def build_sample(**readings):
    """Return `SAMPLE` with `readings` added or replaced."""
    return SAMPLE | {"readings": SAMPLE["readings"] | readings}


def test_predict_matches_the_python_api_for_a_sample_or_a_list(http, model):
    expected = model.predict(clear_lab_results(TABLE).drop(columns="batch"))
    assert_predictions_match(http.post(PREDICT_PATH, json=to_samples(TABLE)).json(), expected)
    prediction = http.post(PREDICT_PATH, json=SAMPLE).json()
    assert_predictions_match([prediction], expected[40:41])
    assert (prediction["model"], prediction["version"], prediction["time_h"]) == ("plant", model.version, 10)
    biomass = prediction["estimates"]["biomass"]
    assert biomass["unit"] == "g/L"
    assert sum(expert["weight"] for expert in biomass["experts"]) == pytest.approx(1, abs=0.01)
    assert http.post(PREDICT_PATH, json=[]).json() == []


@pytest.mark.parametrize("reading", [None, 1e6, -1e6, 1e308])
@pytest.mark.parametrize("path", [PREDICT_PATH, "/v1/batches/extreme {}/readings"])
def test_missing_or_extreme_readings_never_give_good_or_negative_estimates(http, path, reading):
    prediction = http.post(path.format(reading), json=build_sample(ph=reading, do=reading, feed=reading)).json()
    for estimate in prediction["estimates"].values():
        assert estimate["quality"] != "good"
        assert estimate["reasons"]
        assert estimate["quality"] == "bad" or 0 <= estimate["low"] <= estimate["value"] <= estimate["high"]


@pytest.mark.parametrize(
    ("body", "expected_message"),
    [
        (build_sample(pH=7), "no input 'pH'. Did you mean 'ph'?"),
        (SAMPLE | {"readings": {"ph": 7, "do": 40, "strain": "A"}}, "'feed' left out"),
        (build_sample(ph="Bad Data"), "'ph' must be a number"),
        (build_sample(ph=True), "readings.ph: "),
        (build_sample(ph=[7]), "readings.ph: "),
        (build_sample(ph=float("nan")), "readings.ph: Input should be a finite number"),
        (build_sample(do=float("-inf")), "readings.do: Input should be a finite number"),
        (build_sample(do=10**400), "readings.do: "),
        (SAMPLE | {"time_h": float("nan")}, "time_h: "),
        ({"readings": SAMPLE["readings"]}, "time_h: "),
        ({"time_h": 1}, "readings: a value is required."),
        ({"time_h": 1, "reading": {}}, "reading: unknown key. Did you mean 'readings'?"),
        (SAMPLE | {"results": {"suger": 1}}, "Did you mean 'sugar'?"),
        ([SAMPLE, build_sample(ph="x")], "[1].readings: 'ph'"),
        ([SAMPLE, build_sample(ph=float("inf"))], "[1].readings.ph: "),
        ("text", "body: "),
    ],
)
def test_invalid_sample_returns_422_naming_the_field(http, body, expected_message):
    response = http.post(PREDICT_PATH, content=json.dumps(body), headers=JSON_HEADERS)
    assert response.status_code == 422
    assert expected_message in response.json()["detail"]


@pytest.mark.parametrize(
    ("build_content", "expected_status", "expected_message"),
    [
        pytest.param(lambda: b" " * (MAX_BODY_BYTES + 1), 413, "8,000,000 bytes", id="large"),
        pytest.param(lambda: iter([b" " * 100_000] * 81), 413, "8,000,000 bytes", id="large, in chunks"),
        pytest.param(lambda: json.dumps([SAMPLE] * (MAX_LIST_LENGTH + 1)), 422, "at most 10,000", id="long"),
        pytest.param(lambda: b"[" * 1_000_000, 422, "recursion limit", id="nested lists"),
        pytest.param(lambda: b'{"readings":' * 500_000, 422, "recursion limit", id="nested objects"),
        pytest.param(lambda: b'{"time_h": 1, "readings": {"\xff": 1}}', 422, "Invalid JSON", id="not UTF-8"),
        pytest.param(lambda: b"", 422, "Invalid JSON", id="empty"),
    ],
)
def test_oversized_or_malformed_body_is_rejected(http, build_content, expected_status, expected_message):
    response = http.post("/v1/batches/limits/readings", content=build_content(), headers=JSON_HEADERS)
    assert response.status_code == expected_status
    assert expected_message in response.json()["detail"]
    assert http.get("/v1/batches/limits").status_code == 404


def test_byte_order_mark_is_accepted(http):
    content = json.dumps(SAMPLE).encode("utf-8-sig")
    assert http.post(PREDICT_PATH, content=content, headers=JSON_HEADERS).status_code == 200


def test_non_json_content_type_returns_415(http):
    response = http.post(PREDICT_PATH, content=json.dumps(SAMPLE), headers={"Content-Type": "text/plain"})
    assert response.status_code == 415


def test_model_routes_return_metadata(http, model):
    [metadata] = http.get("/v1/models").json()
    assert metadata == http.get("/v1/models/plant").json()
    assert (metadata["inputs"], metadata["targets"]) == (model.inputs, simulated_process.TARGETS)
    assert (metadata["name"], metadata["problem"], metadata["retrain"]) == ("plant", None, False)
    assert {"units", "ranges", "version", "errors", "live"} <= metadata.keys()


def test_unknown_model_returns_404_with_a_suggestion(http):
    response = http.post("/v1/models/plnat/predict", json=SAMPLE)
    assert response.status_code == 404
    assert "Did you mean 'plant'?" in response.text


def test_batch_life_cycle(http, model):
    url = "/v1/batches/life"
    assert http.post(f"{url}/labs", json=to_lab_samples(TABLE)[0]).status_code == 404
    assert http.put(url).json()["time_h"] is None
    declared = http.put(url, json={"start": "2027-01-04T08:00:00+01:00", "fermenter": "F1"}).json()
    assert (declared["start"], declared["fermenter"]) == ("2027-01-04T08:00:00+01:00", "F1")

    predictions = http.post(f"{url}/readings", json=to_samples(TABLE)).json()
    assert_predictions_match(predictions, model.predict(clear_lab_results(TABLE)))
    assert http.post(f"{url}/readings", json=build_sample(ph=1)).status_code == 409
    naive_sample = {"timestamp": "2027-01-04T09:00:00", "results": {"sugar": 1}}
    assert http.post(f"{url}/labs", json=naive_sample).status_code == 422
    utc_sample = naive_sample | {"timestamp": "2027-01-04T09:00:00Z"}
    assert http.post(f"{url}/labs", json=utc_sample).json()["stored"][0]["time_h"] == 2
    assert http.put(f"{url}/labs", json=to_lab_samples(TABLE)).status_code == 200
    labs = http.get(f"{url}/labs").json()
    assert len(labs["log"]) == len(labs["results"]) + 1 == 23

    [batch] = http.get("/v1/batches", params={"running": True, "fermenter": "F1"}).json()
    assert_predictions_match(batch["present"], model.predict(TABLE).tail(1))
    assert parse_csv(http.get(f"{url}/table.csv").text)[TABLE.columns].equals(TABLE.assign(batch="life"))
    page = http.get(f"{url}/estimates", params={"after_h": 1, "limit": 2}).json()
    assert [entry["estimates"] for entry in page] == [entry["estimates"] for entry in predictions[5:7]]

    assert http.delete(f"{url}/readings", params={"time_h": 20}).json()["time_h"] == 19.75
    assert http.delete(url).status_code == 409
    assert http.post(f"{url}/end").json()["ended_at"]
    assert http.get("/v1/batches", params={"running": True, "fermenter": "F1"}).json() == []
    assert http.delete(url).status_code == 204
    assert http.get(f"{url}/table.csv").status_code == 404


@pytest.mark.parametrize(
    "name", ["=1+1", "<b>x</b>", "24/017", 'a,"b"', "'; DROP TABLE batches; --", "Gärung №1", "007"]
)
def test_special_characters_in_names_round_trip_as_text(http, tmp_path, name):
    url = f"/v1/batches/{quote(name, safe='')}"
    assert http.put(url, json={"extra_tags": [name, "note"], "constants": {"note": name}}).json()["name"] == name
    assert http.post(f"{url}/readings", json=build_sample(**{name: -1.5})).status_code == 200
    response = http.get("/v1/batches")
    assert name in [batch["name"] for batch in response.json()]
    assert response.headers["content-type"] == "application/json"
    assert response.headers["x-content-type-options"] == "nosniff"

    table = http.get(f"{url}/table.csv")
    assert re.fullmatch(r"attachment; filename\*=UTF-8''[\w%.-]+", table.headers["content-disposition"])
    assert not any(cell.startswith("=") for row in csv.reader(table.text.splitlines()) for cell in row)
    (tmp_path / "table.csv").write_bytes(table.content)
    assert read_table(tmp_path / "table.csv").batch.tolist() == [name]


@pytest.mark.parametrize("name", ["a%00b", "a%0Ab", "a%20", "x" * 201])
def test_invalid_batch_name_returns_422(http, name):
    assert http.put(f"/v1/batches/{name}").status_code == 422


def test_metrics_count_requests_estimates_and_lab_results(http, model):
    def sum_metric(name, **labels):
        families = text_string_to_metric_families(http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == f"fermsense_{name}"]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def get_counts():
        return {
            "estimates": sum_metric("estimates_total", target="sugar"),
            "requests": sum_metric("request_seconds_count", route="/v1/models/{model}/predict", status="200"),
            "lab_results": sum_metric("lab_results"),
        }

    initial_counts = get_counts()
    http.post(PREDICT_PATH, json=[SAMPLE] * 3)
    http.post("/v1/batches/metered/readings", json=SAMPLE | {"results": {"sugar": 20}})
    increments = {name: count - initial_counts[name] for name, count in get_counts().items()}
    assert increments == {"estimates": 4, "requests": 1, "lab_results": 1}
    assert sum_metric("model_info", version=model.version) == sum_metric("store_up") == 1
    assert sum_metric("lab_rmse", target="sugar") > 0


def test_docs_page_loads_only_local_resources(http):
    links = re.findall(r"""(?:src=|href=|url: )["']([^"']+)""", http.get("/docs").text)
    assert len(links) >= 4
    assert all(link.startswith("/") and http.get(link).status_code == 200 for link in links)
