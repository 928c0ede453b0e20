"""Debouncing of the tag that dates a batch, `age_h` or `start`.

One poll cannot tell a glitch in that tag from a restart or a correction. So scans are buffered from the first jump
until the tag either returns, and they are released with its value repaired, or confirms the jump, and they are
released unchanged. No readings are lost in either case.
"""

from abc import ABC, abstractmethod
from collections import deque
from enum import Enum, auto
from itertools import pairwise
from math import inf
from typing import NamedTuple
from zoneinfo import ZoneInfo

from fermsense.connectors.sources.base import SECONDS_PER_HOUR, Reading, TagReadings
from fermsense.connectors.sources.parsing import InvalidReadingError, parse_number, parse_timestamp

MAX_GLITCH_POLLS, MAX_GLITCH_S = 5, 120.0  # A jump counts as a glitch until it exceeds both limits.
RESTART_POLLS = 3  # A jump to the beginning of a batch is confirmed sooner.
AGE_TOLERANCE_H = 0.05
START_TOLERANCE_S = 360.0
MIN_AGE_H, MAX_AGE_H = -999, 9999  # Exclusive. Sentinels such as -9999, 32767 and 65535 are outside.


class Scan(NamedTuple):
    """The readings of a fermenter's tags at one Unix time."""

    timestamp: float
    readings: TagReadings


class BatchContext(Enum):
    """What the batch and phase tags indicate, without the debounced tag."""

    SAME_BATCH = auto()  # The running batch continues.
    NEW_BATCH = auto()  # A batch may start: none was running, or the name has changed.
    NO_BATCH = auto()


class _Point(NamedTuple):
    """A valid value of the debounced tag, at the Unix time of its scan."""

    timestamp: float
    value: float


def parse_age(reading: Reading) -> float:
    """Return a timer's value in hours, or raise `InvalidReadingError`."""
    age_h = parse_number(reading)
    if not MIN_AGE_H < age_h < MAX_AGE_H:
        raise InvalidReadingError(f"expected an age between {MIN_AGE_H} and {MAX_AGE_H} h, got {age_h:g}")
    return age_h


class Debouncer(ABC):
    """Buffers scans while the value of `tag` is unconfirmed, for up to `stale_s`. Zero or less means no batch."""

    def __init__(self, tag: str, stale_s: float) -> None:
        self.tag = tag
        self.pending: deque[Scan] = deque()
        self._stale_s = stale_s
        self._last_point: _Point | None = None  # The last accepted value.
        self._last_positive_point: _Point | None = None

    @property
    def has_reference(self) -> bool:
        return self._last_point is not None

    @property
    def is_overdue(self) -> bool:
        """Whether the pending jump has lasted longer than a glitch."""
        if len(self.pending) <= MAX_GLITCH_POLLS:
            return False
        return self.pending[-1].timestamp - self.pending[0].timestamp >= min(MAX_GLITCH_S, self._stale_s / 2)

    def resume_batch(self, value: float, timestamp: float) -> None:
        """Continue from a stored batch, for which the tag had `value` at `timestamp`."""
        self._last_point = self._last_positive_point = _Point(timestamp, value)

    def push_scan(self, scan: Scan, context: BatchContext) -> list[Scan]:
        """Add a scan, and return the scans that are now resolved, oldest first: none while a jump is pending."""
        point = self._parse_point(scan)
        if point and self._is_expected(point):
            is_glitch = bool(self.pending) and self.has_reference and self._is_same_run(point)
            if is_glitch:
                resolved_scans = [self._repair_scan(pending_scan, point) for pending_scan in self.pending]
                self.pending.clear()
            else:
                resolved_scans = self.flush_pending()
            self._accept_point(point, scan.readings[self.tag])
            return [*resolved_scans, scan]

        if context is not BatchContext.SAME_BATCH and point and self._is_beginning(point):
            self.pending.append(scan)
            return self.flush_pending()
        if context is BatchContext.NO_BATCH or (not point and context is BatchContext.NEW_BATCH):
            self.pending.clear()
            return [scan]

        self.pending.append(scan)
        if point and self._is_confirmed():
            return self.flush_pending()
        while len(self.pending) > MAX_GLITCH_POLLS + 1 and scan.timestamp - self.pending[1].timestamp > self._stale_s:
            self.pending.popleft()
        return []

    def flush_pending(self) -> list[Scan]:
        """Accept the pending jump, and return its scans."""
        points = self._get_pending_points()
        scans = list(self.pending)[len(self.pending) - len(points) :]
        for point, scan in zip(points, scans, strict=True):
            self._accept_point(point, scan.readings[self.tag])
        self.pending.clear()
        return scans

    def _get_pending_points(self) -> list[_Point]:
        """Return the longest run of valid, mutually consistent values at the end of the buffer."""
        points: list[_Point] = []
        for scan in reversed(self.pending):
            point = self._parse_point(scan)
            if not point or (points and not self._can_precede(point, points[-1])):
                break
            points.append(point)
        return points[::-1]

    def _parse_point(self, scan: Scan) -> _Point | None:
        try:
            return _Point(scan.timestamp, self._parse_value(scan.readings[self.tag]))
        except InvalidReadingError:
            return None

    def _is_expected(self, point: _Point) -> bool:
        if self._last_point is None or (self._last_point.value <= 0 and self._is_beginning(point)):
            return True
        return point.value > 0 and self._continues_run(point)

    def _accept_point(self, point: _Point, reading: Reading) -> None:
        self._last_point = point
        if point.value > 0:
            self._last_positive_point = point

    def _repair_scan(self, scan: Scan, following: _Point) -> Scan:
        """Return `scan` with the tag interpolated between the last accepted value and `following`."""
        assert self._last_point
        duration_s = following.timestamp - self._last_point.timestamp
        fraction = (scan.timestamp - self._last_point.timestamp) / duration_s if duration_s else 0.0
        value = self._last_point.value + fraction * (following.value - self._last_point.value)
        return Scan(scan.timestamp, {**scan.readings, self.tag: Reading(value, scan.timestamp)})

    @abstractmethod
    def _parse_value(self, reading: Reading) -> float: ...

    @abstractmethod
    def _continues_run(self, point: _Point) -> bool:
        """Return whether `point` is consistent with the last positive value."""

    @abstractmethod
    def _is_same_run(self, point: _Point) -> bool:
        """Return whether an expected `point` proves that the pending scans were a glitch."""

    @abstractmethod
    def _is_beginning(self, point: _Point) -> bool:
        """Return whether `point` means no batch, or one that began after the last accepted value."""

    @abstractmethod
    def _can_precede(self, earlier: _Point, later: _Point) -> bool:
        """Return whether two consecutive values can belong to one batch."""

    @abstractmethod
    def _is_confirmed(self) -> bool:
        """Return whether the pending jump is real."""


class AgeDebouncer(Debouncer):
    """For a timer in hours, which may pause, move in coarse steps or run faster than the clock."""

    def __init__(self, tag: str, stale_s: float) -> None:
        super().__init__(tag, stale_s)
        self._change_time = inf
        self._excess_gains_h: deque[float] = deque(maxlen=3)  # By how much its last steps exceeded the clock's.
        self._max_lag_h = 0.0

    def resume_batch(self, value: float, timestamp: float) -> None:
        super().resume_batch(value, timestamp)
        self._change_time = timestamp
        self._max_lag_h = self._stale_s / SECONDS_PER_HOUR  # The stored age may be extrapolated from a coarse timer.

    def _parse_value(self, reading: Reading) -> float:
        return parse_age(reading)

    def _compute_max_gain_h(self, elapsed_s: float) -> float:
        """Return the largest plausible increase of the timer in `elapsed_s`, given its recent step sizes."""
        step_h = 3 * max(self._excess_gains_h) if self._excess_gains_h else self._stale_s / SECONDS_PER_HOUR
        return elapsed_s / SECONDS_PER_HOUR + step_h + AGE_TOLERANCE_H

    def _continues_run(self, point: _Point) -> bool:
        if not self._last_positive_point:
            return False
        gain_h = point.value - self._last_positive_point.value
        max_gain_h = self._compute_max_gain_h(point.timestamp - self._change_time)
        return -AGE_TOLERANCE_H - self._max_lag_h <= gain_h <= max_gain_h

    def _is_same_run(self, point: _Point) -> bool:
        assert self._last_point
        elapsed_h = (point.timestamp - self._last_point.timestamp) / SECONDS_PER_HOUR
        return self._last_point.value <= 0 or point.value + AGE_TOLERANCE_H >= elapsed_h

    def _is_beginning(self, point: _Point) -> bool:
        assert self._last_point
        return point.value <= self._compute_max_gain_h(point.timestamp - self._last_point.timestamp)

    def _can_precede(self, earlier: _Point, later: _Point) -> bool:
        return earlier.value <= later.value

    def _is_confirmed(self) -> bool:
        points = self._get_pending_points()
        step_count = sum(earlier.value < later.value for earlier, later in pairwise(points))
        if step_count >= RESTART_POLLS - 1 and self._is_beginning(points[0]):
            is_from_zero = (
                points[0].value >= 0 and self._last_point is not None and points[-1].value < self._last_point.value
            )
            if is_from_zero:
                return True
        # A timer that is stuck at a positive value confirms nothing: it must keep counting.
        is_running_or_reset = step_count > 0 or points[-1].value <= 0
        is_persistent = self.is_overdue and len(points) > MAX_GLITCH_POLLS
        return step_count >= MAX_GLITCH_POLLS or (is_persistent and is_running_or_reset)

    def _accept_point(self, point: _Point, reading: Reading) -> None:
        if self._last_point and point.value > self._last_point.value >= 0:
            elapsed_h = (point.timestamp - self._last_point.timestamp) / SECONDS_PER_HOUR
            self._excess_gains_h.append(max(point.value - self._last_point.value - elapsed_h, 0.0))
        if not self._last_point:
            self._change_time = min(point.timestamp, reading.timestamp)
        elif point.value > 0 and point.value != self._last_point.value:
            self._change_time = point.timestamp
        self._max_lag_h = 0.0
        super()._accept_point(point, reading)


class StartDebouncer(Debouncer):
    """For a tag that holds the time of inoculation. Its values are Unix seconds, and zero when it is unset."""

    def __init__(self, tag: str, stale_s: float, timezone: ZoneInfo | None) -> None:
        super().__init__(tag, stale_s)
        self._timezone = timezone

    def _parse_value(self, reading: Reading) -> float:
        return parse_timestamp(reading, self._timezone) or 0.0

    def _continues_run(self, point: _Point) -> bool:
        return self._last_positive_point is not None and self._can_precede(self._last_positive_point, point)

    def _is_same_run(self, point: _Point) -> bool:
        return self._last_point is not None and self._can_precede(self._last_point, point)

    def _is_beginning(self, point: _Point) -> bool:
        assert self._last_point
        return point.value <= 0 or point.value >= self._last_point.timestamp - START_TOLERANCE_S

    def _can_precede(self, earlier: _Point, later: _Point) -> bool:
        return abs(earlier.value - later.value) < 1

    def _is_confirmed(self) -> bool:
        points = self._get_pending_points()
        has_just_started = 0 < points[0].value <= points[-1].timestamp and self._is_beginning(points[0])
        if has_just_started:
            return len(points) >= RESTART_POLLS
        return self.is_overdue and len(points) > MAX_GLITCH_POLLS
