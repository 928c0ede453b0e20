"""Turns one fermenter's scans into batch rows, and backfills gaps from history. Used by polling and by `pull`."""

from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from math import ceil
from typing import NamedTuple
from zoneinfo import ZoneInfo

from fermsense.connectors.config.plant import FermenterConfig
from fermsense.connectors.polling.batch_detector import (
    MAX_RENAME_AGE_H,
    BatchDetector,
    BatchRow,
    BatchRun,
    BatchStartUnknownError,
    NoActiveBatchError,
    Observation,
    TimingNotResetError,
    parse_batch_name,
)
from fermsense.connectors.polling.debounce import (
    MAX_GLITCH_POLLS,
    MAX_GLITCH_S,
    AgeDebouncer,
    BatchContext,
    Debouncer,
    Scan,
    StartDebouncer,
)
from fermsense.connectors.polling.inputs import parse_inputs
from fermsense.connectors.polling.replay import replay_history
from fermsense.connectors.sources.base import (
    SECONDS_PER_HOUR,
    HistoryReader,
    Reading,
    SourceError,
    TagHistory,
    TagReadings,
    select_history,
)
from fermsense.connectors.sources.parsing import InvalidReadingError, format_value, parse_number

MAX_BACKFILL_S = 30 * 24 * SECONDS_PER_HOUR
BACKFILL_ROW_COUNT, MAX_BACKFILL_STEP_S = 2000, 60.0  # A long gap gets about 2,000 rows, at least one a minute.


class FermenterReader:
    """Passes scans, about `step_s` seconds apart, through a `Debouncer` and a `BatchDetector`."""

    def __init__(
        self, fermenter: FermenterConfig, timezone: ZoneInfo | None, read_history: HistoryReader, step_s: float
    ) -> None:
        self.fermenter = fermenter
        self.read_history = read_history
        self.step_s = step_s
        self.detector = BatchDetector(fermenter, timezone, step_s)
        self.last_scan_time: float | None = None
        self._previous_scan: Scan | None = None
        self._has_searched_phases = False
        self._has_seeded_debouncer = False
        self._debouncer: Debouncer | None = None
        if fermenter.age_h:
            self._debouncer = AgeDebouncer(fermenter.age_h, fermenter.stale_s)
        elif fermenter.start:
            self._debouncer = StartDebouncer(fermenter.start, fermenter.stale_s, timezone)

    def resume_batch(self, run: BatchRun, time_h: float, timestamp: float, has_ended: bool) -> None:
        """Continue from a stored batch that had reached age `time_h` at Unix time `timestamp`."""
        self.detector.resume_batch(run, time_h, timestamp, has_ended)
        self.last_scan_time = None if has_ended else timestamp
        if self._debouncer and not has_ended:
            self._debouncer.resume_batch(time_h if self.fermenter.age_h else run.start, timestamp)

    async def backfill_gap(self, scan: Scan) -> AsyncIterator[list[Observation]]:
        """Yield, in chunks, the observations of the polls that were missed before `scan`."""
        if self.last_scan_time is None:
            return
        timestamps = self._plan_timestamps(self.last_scan_time, scan.timestamp)[1:]
        fallbacks = [self._infer_markers(self.last_scan_time, scan.readings), scan.readings]
        async for observations in self.observe_history(timestamps, fallbacks, scan.timestamp):
            yield observations

    async def observe_history(
        self, timestamps: Sequence[float], fallbacks: Sequence[TagReadings], now: float
    ) -> AsyncIterator[list[Observation]]:
        """Yield the observations of `replay_history`, in chunks, without the rows that have no valid input."""
        async for scans in replay_history(self.read_history, self.fermenter, timestamps, fallbacks, now):
            observations = [observation for scan in scans for observation in await self.observe_scan(scan)]
            yield [
                observation
                for observation in observations
                if not isinstance(observation, BatchRow) or observation.inputs.has_valid_value
            ]

    async def observe_scan(self, scan: Scan) -> list[Observation]:
        """Return the observation for `scan`, preceded by those of backfilled and previously buffered scans."""
        resolved_scans, context = [scan], self.detector.get_context(scan.readings)
        if context is BatchContext.NEW_BATCH and not self.detector.run:
            context = BatchContext.SAME_BATCH  # The reader may have started in the middle of a batch.
        if self._debouncer:
            await self._seed_debouncer(self._debouncer, scan.timestamp)
            resolved_scans = self._debouncer.push_scan(scan, context)
        observations = []
        for resolved_scan in resolved_scans:
            observations += await self.detect_batch(resolved_scan)
        self.last_scan_time = scan.timestamp
        return observations or [self._observe_pending(scan, context)]

    async def _seed_debouncer(self, debouncer: Debouncer, now: float) -> None:
        """Replay the tag's recent history once, so that a glitch in the very first scan is detected too."""
        if self._has_seeded_debouncer or debouncer.has_reference:
            return
        self._has_seeded_debouncer = True
        start = now - max(MAX_GLITCH_S, (MAX_GLITCH_POLLS + 1) * self.step_s)
        with suppress(SourceError):
            history = await self.read_history([debouncer.tag], start, now)
            for reading in history[debouncer.tag]:
                # A start time is constant between readings, whereas a compressed timer keeps counting.
                timestamp = reading.timestamp if self.fermenter.age_h else max(reading.timestamp, start)
                scan = Scan(timestamp, {debouncer.tag: reading})
                debouncer.push_scan(scan, BatchContext.SAME_BATCH)
            debouncer.pending.clear()

    def _observe_pending(self, scan: Scan, context: BatchContext) -> Observation:
        """Return the observation for a scan that the debouncer has buffered."""
        assert self._debouncer
        detector, reading = self.detector, scan.readings[self._debouncer.tag]
        role = "age" if self.fermenter.age_h else "start"
        problem = f"the {role} tag has an unexpected value: {reading.problem or format_value(reading.value) or 'none'}"
        if not detector.run or context is not BatchContext.SAME_BATCH or self._debouncer.is_overdue:
            return NoActiveBatchError(problem)
        inputs = parse_inputs(self.fermenter, scan.readings, scan.timestamp)
        return BatchRow(detector.run, detector.time_h, scan.timestamp, inputs, is_new=False, timing_problem=problem)

    async def detect_batch(self, scan: Scan) -> list[Observation]:
        """Return the observation for a debounced scan. For a new batch, its earlier rows precede it."""
        detector, phase, previous_run = self.detector, self.fermenter.phase, self.detector.run
        observation = detector.observe_scan(scan)
        is_start_unknown = isinstance(observation, BatchStartUnknownError)
        if is_start_unknown and phase and not self._has_searched_phases:
            history = await self.read_history([phase.tag], scan.timestamp - MAX_BACKFILL_S, scan.timestamp)
            detector.replay_phases(history[phase.tag])
            observation = detector.observe_scan(scan)
        self._has_searched_phases = is_start_unknown
        observations = [observation]
        if isinstance(observation, BatchRow) and observation.run is not previous_run:
            observations = await self._begin_run(observation, scan)
        self._previous_scan = scan
        return observations

    async def _begin_run(self, row: BatchRow, scan: Scan) -> list[Observation]:
        """Return the rows of a newly detected batch, from inoculation up to and including `row`."""
        age_readings = await self._read_age_history(row.run, scan)
        reset = _find_last_reset(age_readings)
        # A timer that is preset, or faster than the clock, would date the start inside the previous batch.
        self.detector.run = run = BatchRun(row.run.name, max(row.run.start, reset.previous_end))
        row = row._replace(run=run)
        if inoculation_row := self._get_inoculation_row(run, scan.timestamp):
            return [inoculation_row, row]
        try:
            return [*await self._backfill_run(row, scan, reset.timestamp, age_readings), row]
        except TimingNotResetError as error:
            self.detector.resume_batch(BatchRun("", run.start), row.time_h, scan.timestamp, has_ended=True)
            return [error]

    def _get_inoculation_row(self, run: BatchRun, now: float) -> BatchRow | None:
        """Return the previous scan as the row at age zero, if the timer has just left zero."""
        tag, previous_scan = self.fermenter.age_h, self._previous_scan
        if not tag or not previous_scan or now - previous_scan.timestamp > 2 * self.step_s + 1:
            return None
        with suppress(InvalidReadingError):
            if parse_number(previous_scan.readings[tag]) == 0:
                inputs = parse_inputs(self.fermenter, previous_scan.readings, previous_scan.timestamp)
                return BatchRow(run, 0.0, previous_scan.timestamp, inputs)
        return None

    async def _read_age_history(self, run: BatchRun, scan: Scan) -> list[Reading]:
        """Return the timer's debounced readings from the start of `run` to `scan`, or none without timer history."""
        tag = self.fermenter.age_h
        if not tag or len(self._plan_timestamps(run.start, scan.timestamp)) < 2:
            return []
        history = (await self.read_history([tag], run.start, scan.timestamp))[tag]
        if not history:
            return []
        debouncer = AgeDebouncer(tag, self.fermenter.stale_s)
        resolved_scans = []
        for reading in [*history, scan.readings[tag]]:
            resolved_scans += debouncer.push_scan(Scan(reading.timestamp, {tag: reading}), BatchContext.SAME_BATCH)
        return [resolved_scan.readings[tag] for resolved_scan in [*resolved_scans, *debouncer.flush_pending()]]

    async def _backfill_run(
        self, first_row: BatchRow, first_scan: Scan, reset_time: float, age_readings: Sequence[Reading]
    ) -> list[BatchRow]:
        """Return the rows before `first_row` from history, dated by `age_readings` or else by the clock."""
        fermenter, run, now = self.fermenter, first_row.run, first_scan.timestamp
        if len(self._plan_timestamps(run.start, now)) < 2:
            return []
        age_tag = fermenter.age_h if age_readings else None

        async def read_debounced_history(tags: Sequence[str], start: float, end: float) -> TagHistory:
            history = await self.read_history(tags, start, end)
            return history | {age_tag: select_history(age_readings, start, end)} if age_tag else history

        rows: list[BatchRow] = []
        timestamps = self._plan_timestamps(max(run.start, reset_time), now)
        async for scans in replay_history(read_debounced_history, fermenter, timestamps, [first_scan.readings], now):
            for timestamp, readings in scans:
                with suppress(InvalidReadingError):
                    time_h = parse_number(readings[age_tag]) if age_tag else (timestamp - run.start) / SECONDS_PER_HOUR
                    inputs = parse_inputs(fermenter, readings, timestamp)
                    is_in_order = 0 <= time_h < first_row.time_h and (not rows or time_h > rows[-1].time_h)
                    if is_in_order and inputs.has_valid_value:
                        rows.append(BatchRow(run, time_h, timestamp, inputs))
                    name = parse_batch_name(fermenter, readings[fermenter.batch])
                    if time_h > MAX_RENAME_AGE_H and name not in ("", run.name):
                        raise TimingNotResetError
        return rows

    def _plan_timestamps(self, start: float, end: float) -> list[float]:
        """Return evenly spaced Unix times from `start` up to at least half a step before `end`."""
        start = max(start, end - MAX_BACKFILL_S)
        step_s = max(self.step_s, min((end - start) / BACKFILL_ROW_COUNT, MAX_BACKFILL_STEP_S))
        return [start + step_s * index for index in range(ceil((end - start) / step_s - 0.5))]

    def _infer_markers(self, gap_start: float, readings: TagReadings) -> TagReadings:
        """Return the marker tags at `gap_start` if one batch spans the gap. Many servers keep no history of them."""
        fermenter, detector, run = self.fermenter, self.detector, self.detector.run
        if not run or detector.is_idle or format_value(readings[fermenter.batch].value) != run.name:
            return {}
        values: dict[str, float | str | None] = {"batch": run.name, "age_h": detector.time_h, "start": run.start}
        values["phase"] = fermenter.phase.running[0] if fermenter.phase else None
        return {tag: Reading(values.get(key), gap_start) for key, tag in fermenter.marker_tags.items()}


class _TimerReset(NamedTuple):
    """Unix times, zero if unknown."""

    previous_end: float  # The earliest time at which the previous batch can have ended.
    timestamp: float  # The timer's last zero after that, or else its first reading.


def _find_last_reset(age_readings: Sequence[Reading]) -> _TimerReset:
    """Return the last reset in a timer's history. A zero after which the timer continues is no reset."""
    reset = _TimerReset(0.0, 0.0)
    previous_age_h = previous_time = 0.0
    zero_times: list[float] = []
    for reading in age_readings:
        with suppress(InvalidReadingError):
            age_h = parse_number(reading)
            if age_h <= 0:
                zero_times.append(reading.timestamp)
                continue
            if age_h < previous_age_h / 2 and zero_times:
                reset = _TimerReset(zero_times[0], zero_times[-1])
            elif age_h < previous_age_h / 2:
                reset = _TimerReset(previous_time, reading.timestamp)
            elif zero_times and not previous_age_h:
                reset = reset._replace(timestamp=zero_times[-1])
            previous_age_h, previous_time, zero_times = age_h, reading.timestamp, []
    return reset
