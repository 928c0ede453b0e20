"""The order of writes."""

import asyncio
from contextlib import suppress
from itertools import count

from hypothesis import given, settings
from hypothesis import strategies as st

from fermsense.connectors.config.plant import FermenterConfig
from fermsense.connectors.polling.output_writer import OutputWriter
from fermsense.connectors.sources.base import SourceError
from fermsense.core.quality import QUALITY_NAMES

FERMENTER = FermenterConfig(
    source="s",
    batch="b",
    age_h="a",
    inputs={"ph": "ph"},
    heartbeat="heartbeat",
    outputs={"x": {"value": "x", "low": "low", "quality": "q"}},
)


def make_estimates(poll_index, quality):
    return {"x": {"value": poll_index, "low": poll_index, "quality": QUALITY_NAMES[quality]}}


def test_quality_is_written_first_when_it_worsens_and_last_when_it_improves():
    writer = OutputWriter(FERMENTER)
    calls = []

    async def write(values):
        calls[-1].append(dict(values))
        return {}

    for poll_index, quality in enumerate([2, 1, 2, 0]):
        calls.append([])
        asyncio.run(writer.publish_estimates(make_estimates(poll_index, quality), write))
    assert calls == [
        [{"x": 0, "low": 0}, {"q": 2}, {"heartbeat": 1}],
        [{"q": 1}, {"x": 1, "low": 1}, {"q": 1}, {"heartbeat": 2}],
        [{"x": 2, "low": 2}, {"q": 2}, {"heartbeat": 3}],
        [{"q": 0}, {"heartbeat": 4}],
    ]


# The quality, the tags that reject writes, the index of the write that raises, and whether that write is applied.
POLL = st.tuples(st.integers(0, 2), st.sets(st.sampled_from(["x", "low", "q"])), st.integers(0, 8), st.booleans())


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.lists(POLL, max_size=8))
def test_failures_never_overstate_quality_or_advance_heartbeat(polls):
    writer = OutputWriter(FERMENTER)
    tags = {"x": -1, "low": -1, "q": 2, "heartbeat": 0}
    true_qualities = {-1: 2}  # By poll index, which is also the value that the poll writes.

    async def run_poll(poll_index, quality, rejecting_tags, failing_call_index, is_applied):
        true_qualities[poll_index] = quality
        call_indices = count()

        async def write(values):
            is_failing = next(call_indices) == failing_call_index
            if is_applied or not is_failing:
                tags.update({tag: value for tag, value in values.items() if tag not in rejecting_tags})
            assert tags["q"] <= min(true_qualities[tags["x"]], true_qualities[tags["low"]])
            if "heartbeat" in values:
                assert tags["q"] == quality
                assert not quality or tags["x"] == tags["low"] == poll_index
            if is_failing:
                raise SourceError
            return dict.fromkeys(rejecting_tags & values.keys(), "refused")

        with suppress(SourceError):
            await writer.publish_estimates(make_estimates(poll_index, quality), write)

    for poll_index, arguments in enumerate(polls):
        asyncio.run(run_poll(poll_index, *arguments))
