"""An in-memory historian with a `FermenterReader` on top."""

from fermsense.connectors.config.plant import FermenterConfig
from fermsense.connectors.polling.batch_detector import BatchRow
from fermsense.connectors.polling.debounce import Scan
from fermsense.connectors.polling.reader import FermenterReader
from fermsense.connectors.sources.base import Reading, select_history

START_TIME, MINUTE, HOUR = 1_800_000_000.0, 60, 3600


def make_fermenter(**settings):
    return FermenterConfig(**{"source": "s", "batch": "batch", "inputs": {"ph": "ph", "do": "do"}} | settings)


class FakeHistorian:
    """Stores by exception, and is polled once a minute. The pH changes at every step unless it is set."""

    def __init__(self, keeps_history=True, **settings):
        self.history, self.timestamp, self.keeps_history = {}, START_TIME, keeps_history
        self.reader = FermenterReader(make_fermenter(**settings), None, self.read_history, MINUTE)
        self.observations = []  # Of the last poll.
        self.rows = []  # The new rows of all polls.

    async def read_history(self, tags, start, end):
        return {tag: select_history(self.history[tag], start, end) if self.keeps_history else [] for tag in tags}

    def set_values(self, elapsed_s=MINUTE, **changes):
        self.timestamp += elapsed_s
        defaults = {"ph": self.timestamp % 997} | ({} if self.history else {"do": 40.0})
        for tag, value in (defaults | changes).items():
            if tag not in self.history or self.history[tag][-1].value != value:
                reading = value if isinstance(value, Reading) else Reading(value, self.timestamp)
                self.history.setdefault(tag, []).append(reading)

    async def poll_once(self, elapsed_s=MINUTE, **changes):
        """Advance the clock, set the tags, poll, and return the current observation."""
        self.set_values(elapsed_s, **changes)
        scan = Scan(self.timestamp, {tag: readings[-1] for tag, readings in self.history.items()})
        self.observations = [observation async for chunk in self.reader.backfill_gap(scan) for observation in chunk]
        self.observations += await self.reader.observe_scan(scan)
        self.rows += select_new_rows(self.observations)
        return self.observations[-1]

    @property
    def ages(self):
        """The ages of the last poll's new rows."""
        return [row.time_h for row in select_new_rows(self.observations)]


def select_new_rows(observations):
    return [row for row in observations if isinstance(row, BatchRow) and row.is_new]
