"""Conversion of readings."""

import pytest

from fermsense.connectors.sources.base import Reading
from fermsense.connectors.sources.parsing import InvalidReadingError, parse_timestamp
from tests.connectors.plants import BERLIN, DST_END_TIME


def test_ambiguous_local_time_resolves_nearest_to_entry():
    for timestamp in (DST_END_TIME - 1800, DST_END_TIME + 1800):
        assert parse_timestamp(Reading("2026-10-25 02:30:00", timestamp + 5), BERLIN) == timestamp
    with pytest.raises(InvalidReadingError, match="timezone"):
        parse_timestamp(Reading("2026-10-25 02:30:00", 0), None)
