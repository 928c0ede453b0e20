"""Determines from a fermenter's tags, scan by scan, which batch is running and its age."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from math import inf
from typing import NamedTuple
from zoneinfo import ZoneInfo

from fermsense.connectors.config.plant import FermenterConfig
from fermsense.connectors.polling.debounce import BatchContext, Scan, parse_age
from fermsense.connectors.polling.inputs import FreezeDetector, InputValues, parse_inputs
from fermsense.connectors.sources.base import SECONDS_PER_HOUR, Reading, TagReadings
from fermsense.connectors.sources.parsing import InvalidReadingError, matches_any, parse_text, parse_timestamp
from fermsense.service.schemas import MAX_HOURS

CLOCK_TOLERANCE_H = 0.1  # For clock skew and coarse timers.
MAX_RENAME_AGE_H = 1.0  # A name change up to this age is a late entry. A later one names the next batch.
MIN_STEP_H = 1e-6  # Keeps the ages of stored rows strictly increasing.


@dataclass(frozen=True, eq=False)
class BatchRun:
    """One batch, inoculated at Unix time `start`. Runs compare by identity, because names are reused."""

    name: str
    start: float


class BatchRow(NamedTuple):
    """The inputs of a running batch at age `time_h` and Unix time `timestamp`."""

    run: BatchRun
    time_h: float
    timestamp: float
    inputs: InputValues
    is_new: bool = True  # False repeats the last row's age, with the current faults, and is not stored.
    timing_problem: str = ""  # Set while a jump in the age or start tag is unconfirmed.


class NoActiveBatchError(Exception):
    """No estimate can be made. `is_idle` means that no batch is running; otherwise the tags are inconclusive."""

    def __init__(self, reason: str, is_idle: bool = False) -> None:
        self.reason = reason
        self.is_idle = is_idle


class BatchStartUnknownError(NoActiveBatchError):
    """The phase tag was already in a running phase when it was first read."""

    def __init__(self) -> None:
        super().__init__("the batch's start is unknown")


class TimingNotResetError(NoActiveBatchError):
    """The next batch is being prepared while the age or start tag still describes the previous one."""

    def __init__(self) -> None:
        super().__init__("the batch has a new name, but the start or age is still the previous batch's", is_idle=True)


type Observation = BatchRow | NoActiveBatchError


class BatchDetector:
    """A state machine over one fermenter's scans, which arrive in time order about `step_s` seconds apart."""

    def __init__(self, fermenter: FermenterConfig, timezone: ZoneInfo | None, step_s: float) -> None:
        self.fermenter = fermenter
        self.timezone = timezone
        self.step_s = step_s
        self.run: BatchRun | None = None  # Kept after its end, because its tag values may remain or return.
        self.is_idle = True
        self.time_h = -inf
        self._last_inputs: InputValues | None = None
        self._timer = _AgeTimer(fermenter.stale_s)
        self._freeze_detector = FreezeDetector(fermenter.stale_s)
        self._is_phase_running: bool | None = None
        self._last_idle_phase_time = -inf
        self._phase_start: float | None = None

    def resume_batch(self, run: BatchRun, time_h: float, timestamp: float, has_ended: bool) -> None:
        """Continue from a batch that had reached age `time_h` at Unix time `timestamp`."""
        self.run, self.time_h, self.is_idle = run, time_h, has_ended
        self._timer.resume_batch(time_h, timestamp)
        if not has_ended:
            self._is_phase_running, self._phase_start = True, run.start

    def replay_phases(self, history: Sequence[Reading]) -> None:
        """Find the start of the current batch in the phase tag's history."""
        self._is_phase_running, self._phase_start = None, None
        for reading in history:
            with suppress(InvalidReadingError):
                self._last_idle_phase_time = reading.timestamp if self._is_phase_running is False else -inf
                self._update_phase(reading, reading.timestamp)

    def get_context(self, readings: TagReadings) -> BatchContext:
        """Return what the batch and phase tags indicate, without changing any state."""
        phase = self.fermenter.phase
        with suppress(InvalidReadingError):
            if phase and not matches_any(readings[phase.tag], phase.running + phase.paused):
                return BatchContext.NO_BATCH
        with suppress(InvalidReadingError):
            name = parse_batch_name(self.fermenter, readings[self.fermenter.batch])
            if not name:
                return BatchContext.NO_BATCH
            if self.run and name != self.run.name:
                return BatchContext.NEW_BATCH
        return BatchContext.NEW_BATCH if self.is_idle else BatchContext.SAME_BATCH

    def observe_scan(self, scan: Scan) -> Observation:
        """Advance to `scan`, and return its row or the reason why it has none."""
        try:
            run, time_h = self._identify_run(scan)
            row = self._build_row(run, time_h, scan)
        except NoActiveBatchError as error:
            self.is_idle |= error.is_idle
            return error.with_traceback(None)
        self.is_idle = False
        return row

    def _identify_run(self, scan: Scan) -> tuple[BatchRun, float]:
        """Return the running batch and its age in hours, or raise `NoActiveBatchError`."""
        fermenter, readings = self.fermenter, scan.readings
        if fermenter.phase:
            with _require_valid_tag("phase"):
                self._update_phase(readings[fermenter.phase.tag], scan.timestamp)
            if self._is_phase_running is None:
                raise BatchStartUnknownError
            if not self._is_phase_running:
                raise NoActiveBatchError("not in a running phase", is_idle=True)
        with _require_valid_tag("batch"):
            name = parse_batch_name(fermenter, readings[fermenter.batch])
        if not name:
            raise NoActiveBatchError("no batch is running", is_idle=True)
        if fermenter.age_h:
            with _require_valid_tag("age"):
                run, time_h = self._identify_by_age(name, readings[fermenter.age_h], scan.timestamp)
        else:
            with _require_valid_tag("start"):
                run, time_h = self._identify_by_start(name, scan)
        with suppress(InvalidReadingError):  # The end tag may have no value until the batch ends.
            end = parse_timestamp(readings[fermenter.end], self.timezone) if fermenter.end else None
            if end and run.start < end < scan.timestamp:
                raise NoActiveBatchError("the batch has ended", is_idle=True)
        return run, time_h

    def _build_row(self, run: BatchRun, time_h: float, scan: Scan) -> BatchRow:
        fermenter, now = self.fermenter, scan.timestamp
        if run is not self.run:
            self.run, self.time_h, self._last_inputs = run, -inf, None
            self._freeze_detector = FreezeDetector(fermenter.stale_s)
        if time_h < self.time_h - fermenter.stale_s / SECONDS_PER_HOUR - CLOCK_TOLERANCE_H:
            raise NoActiveBatchError(f"the batch's age has decreased from {self.time_h:.2f} h to {time_h:.2f} h")

        inputs = self._freeze_detector.check_inputs(parse_inputs(fermenter, scan.readings, now), now)
        if self._last_inputs is None:
            is_new = time_h > self.time_h  # A resumed batch may have this age stored already.
            self._last_inputs = inputs
        else:
            is_new = not fermenter.age_h or self._timer.should_store_row(inputs.values != self._last_inputs.values)
        if is_new:
            self.time_h, self._last_inputs = max(time_h, self.time_h + MIN_STEP_H), inputs
        return BatchRow(run, self.time_h, now, inputs, is_new)

    def _update_phase(self, reading: Reading, now: float) -> None:
        phase = self.fermenter.phase
        assert phase
        if matches_any(reading, phase.running):
            # After a long gap, the reading's timestamp may be that of a server restart.
            max_gap_s = max(CLOCK_TOLERANCE_H * SECONDS_PER_HOUR, 3 * self.step_s)
            if not self._is_phase_running and now - self._last_idle_phase_time <= max_gap_s:
                is_timestamp_plausible = self._last_idle_phase_time < reading.timestamp <= now
                self._phase_start = reading.timestamp if is_timestamp_plausible else now
            self._is_phase_running = True
        elif self._is_phase_running is False or not matches_any(reading, phase.paused):
            self._is_phase_running, self._last_idle_phase_time, self._phase_start = False, now, None

    def _identify_by_start(self, name: str, scan: Scan) -> tuple[BatchRun, float]:
        """Return the run and its age in hours from the start tag, or else from the last phase transition."""
        tag, previous_run, now = self.fermenter.start, self.run, scan.timestamp
        start = parse_timestamp(scan.readings[tag], self.timezone) if tag else self._phase_start
        if start is None or not 0 <= now - start < MAX_HOURS * SECONDS_PER_HOUR:
            if tag:
                raise NoActiveBatchError("waiting for inoculation", is_idle=True)
            raise BatchStartUnknownError
        age_h = (now - start) / SECONDS_PER_HOUR
        if previous_run and abs(start - previous_run.start) < 1:
            if name == previous_run.name:
                return previous_run, (now - previous_run.start) / SECONDS_PER_HOUR
            if age_h > MAX_RENAME_AGE_H:
                raise TimingNotResetError
        return BatchRun(name, start), age_h

    def _identify_by_age(self, name: str, reading: Reading, now: float) -> tuple[BatchRun, float]:
        """Return the run and its extrapolated age in hours from a `reading` of the age tag."""
        timer, stale_s = self._timer, self.fermenter.stale_s
        age_h = parse_age(reading)
        if age_h <= 0:  # A timer stays at zero during preparation.
            timer.was_zero = True
            raise NoActiveBatchError("waiting for inoculation", is_idle=True)
        is_continuous = timer.is_continuous(age_h, now)
        if timer.has_restarted(age_h, now, self.is_idle):
            self.run, self.is_idle = None, True
        timer.record_reading(age_h, reading.timestamp, now)
        previous_run = self.run
        if previous_run and name != previous_run.name and is_continuous and age_h > MAX_RENAME_AGE_H:
            raise TimingNotResetError
        if now - timer.change_time > stale_s:
            raise NoActiveBatchError(f"the age has been constant at {age_h:g} h for over {stale_s:g} s")
        time_h = age_h + (now - timer.change_poll_time) / SECONDS_PER_HOUR
        if previous_run and name == previous_run.name:
            return previous_run, time_h
        return BatchRun(name, now - age_h * SECONDS_PER_HOUR), time_h


class _AgeTimer:
    """The state of an age tag. It may move in coarse steps, between which the age is extrapolated by the clock."""

    def __init__(self, stale_s: float) -> None:
        self.age_h: float | None = None
        self.poll_time = -inf
        self.change_time = -inf
        self.change_poll_time = -inf  # Differs from `change_time` only for the first reading.
        self.was_zero = False
        self._max_extrapolation_h = stale_s / SECONDS_PER_HOUR
        self._max_lag_h = 0.0  # By how much the tag may be behind `age_h`.
        self._has_changed = False
        self._inputs_changed_since_step = False

    def resume_batch(self, time_h: float, timestamp: float) -> None:
        self.age_h, self.poll_time = time_h, timestamp
        self._max_lag_h = min(self._max_extrapolation_h, time_h / 2)

    def has_restarted(self, age_h: float, now: float, has_batch_ended: bool) -> bool:
        """Return whether `age_h` belongs to a new run. A small decrease in a running batch is only a correction."""
        if self.age_h is None:
            return False
        if age_h + CLOCK_TOLERANCE_H < (now - self.poll_time) / SECONDS_PER_HOUR:
            return True
        min_age_h = self.age_h - self._max_lag_h
        if self.was_zero or has_batch_ended:
            return age_h < min_age_h
        return age_h < min(min_age_h / 2, min_age_h - CLOCK_TOLERANCE_H)

    def is_continuous(self, age_h: float, now: float) -> bool:
        """Return whether the timer can have reached `age_h` from its last value without a reset."""
        gain_h = age_h - (self.age_h or 0)
        elapsed_h = (now - self.poll_time) / SECONDS_PER_HOUR
        return -self._max_lag_h <= gain_h <= elapsed_h + self._max_extrapolation_h

    def record_reading(self, age_h: float, source_timestamp: float, now: float) -> None:
        """Record that a poll at Unix time `now` read `age_h`, which the source dated `source_timestamp`."""
        is_first_reading = self.change_time == -inf
        self._has_changed = is_first_reading or age_h != self.age_h
        if self._has_changed:
            self.change_time = min(source_timestamp, now) if is_first_reading else now
            self.change_poll_time = now
            self._inputs_changed_since_step = False
        self.age_h, self.poll_time = age_h, now
        self.was_zero, self._max_lag_h = False, 0.0

    def should_store_row(self, inputs_changed: bool) -> bool:
        """Return whether this scan gets a row. The first change at a constant age may be a half-updated scan."""
        should_store = self._has_changed or (inputs_changed and self._inputs_changed_since_step)
        self._inputs_changed_since_step |= inputs_changed and not self._has_changed
        return should_store


def parse_batch_name(fermenter: FermenterConfig, reading: Reading) -> str:
    """Return the name in the batch tag, or an empty string if its value means no batch."""
    return "" if matches_any(reading, fermenter.no_batch) else parse_text(reading)


@contextmanager
def _require_valid_tag(role: str) -> Iterator[None]:
    """Convert an `InvalidReadingError` to a `NoActiveBatchError` that names the tag's `role`."""
    try:
        yield
    except InvalidReadingError as error:
        raise NoActiveBatchError(f"the {role} tag is invalid: {error}") from None
