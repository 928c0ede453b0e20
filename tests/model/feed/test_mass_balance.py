"""The mass balance, against values calculated in the comments."""

from types import SimpleNamespace

import numpy as np
import pytest
from numpy import nan

from fermsense.model.feed.mass_balance import MassBalance, compute_feed_volume
from fermsense.model.recipe import FeedConfig
from tests.support.simulated_tank import FEED_CONFIG

INPUT_STATISTICS = SimpleNamespace(step_h=1.0, training_range=np.array([[0.0, 100.0], [1.0, 110.0]]))
TOTALISER_CONFIG = FEED_CONFIG | {"rate": None, "total": "feed"}


def build_balance(feed, volume=100.0, time_h=None, config=FEED_CONFIG):
    """Return the balance of the readings `feed` and `volume`, which are 1 h apart by default."""
    time_h = np.array(range(len(feed)) if time_h is None else time_h, dtype=float)
    readings = np.column_stack(np.broadcast_arrays(feed, volume)).astype(float)
    return MassBalance.from_readings(FeedConfig(**config), 2.0, ["feed", "volume"], INPUT_STATISTICS, time_h, readings)


def test_feed_volume_accounts_for_dilution():
    # 1,000 L would be left with 14 g/L. 12.5 L at 500 g/L make that 20,250 g in 1,012.5 L, which is 20 g/L.
    assert compute_feed_volume(np.array([14_000.0]), 1000, 500, 20) == pytest.approx(12.5)


def test_uptake_is_the_fed_mass_minus_the_mass_in_the_tank():
    # At 2 h, 0.6 L at 510 g/L are 306 g, and 100.6 L at 8 g/L are 804.8 g.
    balance = build_balance([0.9, 0.2, 0.4], [100, 100.2, 100.6])
    assert balance.fed_volume == pytest.approx([0, 0.2, 0.6])
    assert balance.compute_uptake(np.array([10, nan, 8])) == pytest.approx([-1000, nan, 306 - 804.8], nan_ok=True)
    assert not balance.gap_mask.any()


@pytest.mark.parametrize("faulty_value", [nan, -5, 9999, 1e300])
def test_single_faulty_reading_is_interpolated(faulty_value):
    balance = build_balance([0.2, 0.2, faulty_value, 0.2], [100, 100.2, faulty_value, 100.6])
    assert balance.fed_volume == pytest.approx([0, 0.2, 0.4, 0.6])
    assert balance.volume == pytest.approx(100 + balance.fed_volume)
    assert not balance.gap_mask.any()


def test_long_interval_is_a_gap_for_a_rate_but_not_for_a_totaliser():
    time_h = [0, 1, 6, 7]
    assert build_balance([0.2, 0.2, 0.2, 0.2], time_h=time_h).gap_mask.tolist() == [False, False, True, False]
    balance = build_balance([0, 0.2, 1.2, 1.4], time_h=time_h, config=TOTALISER_CONFIG)
    assert balance.fed_volume == pytest.approx([0, 0.2, 1.2, 1.4])
    assert not balance.gap_mask.any()


@pytest.mark.parametrize("config", [FEED_CONFIG, TOTALISER_CONFIG])
def test_late_start_is_a_gap(config):
    assert build_balance([0.5, 0.7], time_h=[9, 10], config=config).gap_mask.tolist() == [True, False]


def test_totaliser_may_have_an_offset_and_a_reset():
    balance = build_balance([70, 70.2, 70.4, 0.1, 0.3], config=TOTALISER_CONFIG)
    assert balance.fed_volume == pytest.approx([0, 0.2, 0.4, 0.5, 0.7])
    assert not balance.gap_mask.any()


def test_totaliser_dropout_is_not_counted_as_feed():
    balance = build_balance([70, 70.2, 0, 70.6], config=TOTALISER_CONFIG)
    assert balance.fed_volume[-1] < 1
    assert balance.gap_mask[-1]


def test_volume_is_the_initial_volume_plus_the_scaled_feed():
    config = FEED_CONFIG | {"volume": 100, "scale": 0.001, "limits": [0, 1000]}
    assert build_balance([200, 200, 400], config=config).volume == pytest.approx([100, 100.2, 100.6])
