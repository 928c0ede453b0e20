"""Feed advice, through the client and a server process."""

import pytest

import fermsense
from fermsense.client import ServiceError
from tests.support import simulated_tank
from tests.support.server import ServerProcess

pytestmark = pytest.mark.slow
TABLE = simulated_tank.simulate_batch(11, lambda time_h: 0.2 * (time_h <= 8))
SUGAR_RESULTS = TABLE.set_index("time_h")["sugar"].dropna()


@pytest.fixture(scope="module")
def forecast_model():
    return simulated_tank.train_cached_model()


@pytest.fixture(scope="module")
def client(tmp_path_factory, forecast_model):
    directory = tmp_path_factory.mktemp("service")
    training_table = simulated_tank.simulate_training_batches()
    forecast_model.save(directory / "models/forecast.joblib")
    fermsense.train(training_table, ["sugar"], ["oxygen"]).save(directory / "models/nowcast.joblib")
    fermsense.train(training_table, ["oxygen"], ["sugar"]).save(directory / "models/analyser.joblib")
    with ServerProcess(directory) as server, fermsense.Client(server.url) as client:
        yield client
    assert "Traceback" not in server.log


def create_batch(client, batch_name, models=("nowcast", "forecast")):
    """Declare a batch and post the readings of `TABLE`."""
    client.declare(batch_name, models=models)
    rows = TABLE.set_index("time_h")[simulated_tank.train_cached_model().inputs]
    client.add_readings(batch_name, [{"time_h": time_h, "readings": row.to_dict()} for time_h, row in rows.iterrows()])


def test_advice_equals_that_of_the_python_api(client, forecast_model):
    create_batch(client, "24/017")
    for time_h, sugar in SUGAR_RESULTS[::-1].items():
        client.add_lab("24/017", time_h, {"sugar": sugar})
    client.add_lab("24/017", 12, {"sugar": 3})  # Later than the last reading, so it must have no effect.
    model_fields = {"model": "forecast", "version": forecast_model.version}
    for set_point in (None, 12):
        expected = forecast_model.feed_advice(TABLE, set_point) | model_fields
        assert client.feed_advice("24/017", set_point=set_point) == expected


def test_model_with_the_target_as_an_input_does_not_change_the_advice(client, forecast_model):
    create_batch(client, "shared", ["forecast", "analyser"])
    for time_h, sugar in SUGAR_RESULTS.items():
        client.add_lab("shared", time_h, {"sugar": sugar})
    assert client.feed_advice("shared")["rate"] == forecast_model.feed_advice(TABLE)["rate"]


def test_rate_is_null_when_the_estimate_is_bad(client, forecast_model):
    create_batch(client, "faulty")
    empty_sample = {"time_h": 11.25, "readings": dict.fromkeys(forecast_model.inputs)}
    assert client.add_readings("faulty", empty_sample, "forecast")["estimates"]["sugar"]["quality"] == "bad"
    assert client.feed_advice("faulty")["rate"] is None


def test_rate_is_null_when_the_batch_has_ended(client):
    create_batch(client, "ended")
    client.end("ended")
    advice = client.feed_advice("ended")
    assert (advice["rate"], advice["reasons"]) == (None, ["the batch has ended"])


def test_invalid_request_returns_its_status_and_reason(client):
    create_batch(client, "nowcast-only", ["nowcast"])
    client.declare("empty", models=["forecast"])
    for arguments, expected_status, expected_message in [
        (("nowcast-only",), 422, r"\[feed\] section"),
        (("nowcast-only", "nowcast"), 422, r"\[feed\] section"),
        (("nowcast-only", "forecast", 600), 422, "set_point"),
        (("nowcast-only", "forecast", float("nan")), 422, "set_point"),
        (("nowcast-only", "forcast"), 404, "Did you mean 'forecast'"),
        (("unknown",), 404, "no batch"),
        (("empty",), 409, "no readings"),
    ]:
        with pytest.raises(ServiceError, match=expected_message) as error:
            client.feed_advice(*arguments)
        assert error.value.status == expected_status
