"""Lab entry, validation and export, through the client and a server process."""

import pytest

import fermsense
from fermsense.client import ServiceError
from tests.support import simulated_process
from tests.support.server import ServerProcess
from tests.support.simulated_process import assert_predictions_match, parse_csv, to_samples

pytestmark = pytest.mark.slow
TABLE = simulated_process.simulate_batch(10)


@pytest.fixture(scope="module")
def analyser_model():
    """A model whose input `sugar` is a target of `plant`."""
    return simulated_process.train_model(inputs=("do", "sugar"), targets=("biomass",))


@pytest.fixture(scope="module")
def server(tmp_path_factory, analyser_model):
    directory = tmp_path_factory.mktemp("service")
    simulated_process.train_model().save(directory / "models/plant.joblib")
    analyser_model.save(directory / "models/analyser.joblib")
    with ServerProcess(directory) as server:
        yield server
    assert "Traceback" not in server.log


@pytest.fixture
def client(server):
    with fermsense.Client(server.url) as client:
        yield client


def get_results(client, batch):
    return [(result["time_h"], result["value"], result["entered_as"]) for result in client.get_labs(batch)["results"]]


def assert_prediction_matches_export(client, batch):
    """Check the current prediction against `Model.predict` on the exported table, and return that table."""
    table = parse_csv(client.table_csv(batch))
    expected = simulated_process.train_model().predict(table)[table.time_h == 20]
    assert_predictions_match([client.present(batch)["plant"]], expected)
    return table


def test_correction_near_a_sampling_time_never_adds_a_result(client):
    client.add_readings("near", to_samples(TABLE), "plant")
    client.add_lab("near", 18.0167, {"biomass": 9.0})
    with pytest.raises(ServiceError, match=r"PUT with time_h 18\.0167.*409"):
        client.correct_lab("near", 18.02, {"biomass": 9.2})
    client.correct_lab("near", 18.0167, {"biomass": 9.2})
    client.add_lab("near", 18.25, {"biomass": 9.3})
    assert get_results(client, "near") == [(18.0167, 9.2, None), (18.25, 9.3, None)]


def test_detection_limits_are_halved_and_replicates_averaged(client, server):
    client.add_readings("entry", to_samples(TABLE), "plant")
    for _ in range(2):
        client.add_lab("entry", 0, {"biomass": "<0.8"})
        client.add_lab("entry", 16, {"biomass": [8.0, 9.0]})
        replicates = [{"time_h": 18, "results": {"biomass": value}} for value in (9.0, 9.5)]
        server.http.post("/v1/batches/entry/labs", json=replicates).raise_for_status()
    assert get_results(client, "entry") == [(0, 0.4, "<0.8"), (16, 8.5, "8.0; 9.0"), (18, 9.25, "9.0; 9.5")]
    for invalid_value in ("7.0", ">100", "<-1", "<1e999", [], [1, None]):
        with pytest.raises(ServiceError, match=r"results\.biomass.*422"):
            client.add_lab("entry", 2, {"biomass": invalid_value})


@pytest.mark.parametrize(("time_h", "value"), [(18, -5), (18, 9000), (8823, 9)])
def test_invalid_result_is_excluded_until_confirmed(client, time_h, value):
    batch = f"invalid {time_h} {value}"
    initial_estimate = client.add_readings(batch, to_samples(TABLE), "plant")[-1]["estimates"]["biomass"]["value"]
    for _ in range(2):
        [excluded] = client.add_lab(batch, time_h, {"biomass": value})
        assert f"biomass {value} at {time_h} h" in excluded["reason"]
    assert (client.get_labs(batch)["excluded"], get_results(client, batch)) == ([excluded], [])
    assert client.present(batch)["plant"]["estimates"]["biomass"]["value"] == pytest.approx(initial_estimate)
    assert "biomass_confirmed" not in assert_prediction_matches_export(client, batch)

    client.confirm_lab(batch, time_h, {"biomass": value})
    assert client.add_lab(batch, time_h, {"biomass": value}) == []
    assert get_results(client, batch) == [(time_h, value, None)]
    assert assert_prediction_matches_export(client, batch)["biomass_confirmed"].sum() == 1
    assert len(client.correct_lab(batch, time_h, {"biomass": 2 * value})) == 1


def test_result_entered_before_any_reading_is_valid(client):
    client.declare("early", models=["plant"])
    assert client.add_lab("early", 18, {"biomass": 9.0}) == []


def test_sensor_with_a_target_name_is_not_exported_as_lab_results(client, analyser_model):
    client.declare("online", models=["plant", "analyser"])
    samples = to_samples(TABLE, include_labs=True)
    for sample in samples:
        sample["readings"]["sugar"] = 30 - sample["time_h"]
    client.add_readings("online", samples)
    table = assert_prediction_matches_export(client, "online")
    assert table["sugar"].count() == TABLE["sugar"].count()
    assert list(table["sugar_online"]) == list(30 - TABLE.time_h)
    expected = analyser_model.predict(parse_csv(client.table_csv("online", "analyser")))
    assert_predictions_match([client.present("online")["analyser"]], expected.tail(1))


def test_confirm_time_accepts_a_time_jump(client):
    sample = to_samples(TABLE)[0] | {"time_h": 180}
    with pytest.raises(ServiceError, match="confirm_time"):
        client.add_readings("jump", sample, "plant")
    assert client.add_readings("jump", sample, "plant", confirm_time=True)["time_h"] == 180
