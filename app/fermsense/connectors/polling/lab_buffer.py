"""Collects one batch's lab results from its lab tags, and dates each at the time when its sample was drawn."""

from collections.abc import Iterator, Mapping, Sequence
from math import inf
from typing import NamedTuple
from zoneinfo import ZoneInfo

from fermsense.connectors.config.plant import FermenterConfig, LabConfig
from fermsense.connectors.polling.batch_detector import CLOCK_TOLERANCE_H, BatchRun
from fermsense.connectors.sources.base import SECONDS_PER_HOUR, Reading
from fermsense.connectors.sources.parsing import InvalidReadingError, parse_number, parse_timestamp

ENTRY_TOLERANCE_H = 0.5  # By how much a sampling time may be later than the entry of its result.


class LabKey(NamedTuple):
    time_h: float
    target: str


class LabResults(NamedTuple):
    """The results that can be stored, and a description of each entry that cannot."""

    values: dict[LabKey, float]
    problems: list[str]


class _LabEntry(NamedTuple):
    """A result entered at Unix time `timestamp`. An error replaces a field that could not be parsed."""

    timestamp: float
    time_h: float | InvalidReadingError
    value: float | InvalidReadingError


class LabResultBuffer:
    """The readings of the lab tags during one `run`. Values are validated by the service, not here."""

    def __init__(self, fermenter: FermenterConfig, timezone: ZoneInfo | None, run: BatchRun) -> None:
        self.fermenter = fermenter
        self.timezone = timezone
        self.run = run
        self._readings: dict[str, dict[float, Reading]] = {tag: {} for tag in fermenter.lab_tags}
        self._entries: dict[str, list[_LabEntry]] | None = None  # By target; a cache.

    def add_readings(self, history: Mapping[str, Sequence[Reading]]) -> bool:
        """Add readings of the lab tags, and return whether any tag has a new value."""
        has_new_value = False
        for tag, tag_readings in self._readings.items():
            for reading in history[tag]:
                if reading.problem or reading.value in (None, "") or tag_readings.get(reading.timestamp) == reading:
                    continue
                previous = next(reversed(tag_readings.values()), None)
                has_new_value |= previous is None or previous.value != reading.value
                tag_readings[reading.timestamp] = reading
                self._entries = None
        return has_new_value

    def get_results(self, age_h: float, timestamp: float, next_start: float = inf) -> LabResults:
        """Return the results of a batch that had reached `age_h` at Unix time `timestamp`.

        An entry from `next_start` on may be the next batch's, so it is not reported as a problem.
        """
        if self._entries is None:
            self._entries = {target: self._parse_entries(lab) for target, lab in self.fermenter.labs.items()}
        results = LabResults({}, [])
        for target, entries in self._entries.items():
            for entry in entries:
                try:
                    time_h, value = self._validate_entry(entry, age_h, timestamp)
                    results.values[LabKey(time_h, target)] = value
                except InvalidReadingError as error:
                    if entry.timestamp < next_start:
                        results.problems.append(f"a result of labs.{target} was not stored: {error}")
        return results

    def _validate_entry(self, entry: _LabEntry, age_h: float, timestamp: float) -> tuple[float, float]:
        """Return the entry's age in hours and its value, or raise `InvalidReadingError`."""
        if isinstance(entry.value, InvalidReadingError):
            raise InvalidReadingError(str(entry.value))
        if isinstance(entry.time_h, InvalidReadingError):
            raise InvalidReadingError(f"{entry.value:g} has an invalid sampling time: {entry.time_h}")
        # The larger of two estimates covers timers that were paused, corrected or faster than the clock.
        age_from_start_h = (entry.timestamp - self.run.start) / SECONDS_PER_HOUR
        age_from_end_h = age_h - (timestamp - entry.timestamp) / SECONDS_PER_HOUR
        entry_age_h = max(age_from_start_h, age_from_end_h)
        if not 0 <= entry.time_h <= min(age_h + CLOCK_TOLERANCE_H, entry_age_h + ENTRY_TOLERANCE_H):
            raise InvalidReadingError(
                f"{entry.value:g} has a sampling time of {entry.time_h:.2f} h,"
                " which must be between inoculation and the batch's age when the result was entered"
            )
        return entry.time_h, entry.value

    def _parse_entries(self, lab: LabConfig) -> list[_LabEntry]:
        entries = self._pair_with_time_tag(lab, lab.time_tag) if lab.time_tag else self._date_by_timestamp(lab)
        return [entry for entry in entries if entry.timestamp >= self.run.start]

    def _date_by_timestamp(self, lab: LabConfig) -> Iterator[_LabEntry]:
        """Yield each change of the result tag. A repeated value is treated as a duplicate from the logger."""
        previous_value = None
        for timestamp, reading in sorted(self._readings[lab.tag].items()):
            time_h = (timestamp - self.run.start) / SECONDS_PER_HOUR
            try:
                value = parse_number(reading)
            except InvalidReadingError as error:
                yield _LabEntry(timestamp, time_h, error)
                continue
            if value != previous_value:
                yield _LabEntry(timestamp, time_h, value)
            previous_value = value

    def _pair_with_time_tag(self, lab: LabConfig, time_tag: str) -> Iterator[_LabEntry]:
        """Yield an entry whenever both the result and its sampling time are new, as they are entered separately."""
        events = [(timestamp, False, reading) for timestamp, reading in self._readings[time_tag].items()]
        events += [(timestamp, True, reading) for timestamp, reading in self._readings[lab.tag].items()]
        time_reading = result_reading = None
        is_time_new = is_result_new = False
        for timestamp, is_result, reading in sorted(events, key=lambda event: event[:2]):
            if is_result:
                is_result_new |= is_time_new or not result_reading or reading.value != result_reading.value
                result_reading = reading
            else:
                is_time_new |= not time_reading or reading.value != time_reading.value
                time_reading = reading
            if time_reading and result_reading and is_time_new and is_result_new:
                is_time_new = is_result_new = False
                yield _LabEntry(timestamp, self._parse_age(lab, time_reading), _parse_result(result_reading))

    def _parse_age(self, lab: LabConfig, reading: Reading) -> float | InvalidReadingError:
        """Return the batch age in hours at the sampling time in `reading`, or the parsing error."""
        try:
            if not lab.drawn:
                return parse_number(reading)
            drawn_time = parse_timestamp(reading, self.timezone)
        except InvalidReadingError as error:
            return error
        if not drawn_time:
            return InvalidReadingError("the tag is unset")
        return (drawn_time - self.run.start) / SECONDS_PER_HOUR


def _parse_result(reading: Reading) -> float | InvalidReadingError:
    try:
        return parse_number(reading)
    except InvalidReadingError as error:
        return error
