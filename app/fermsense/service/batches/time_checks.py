"""Checks the times of incoming readings against the batch, the wall clock and the training batches' duration."""

from collections.abc import Sequence
from datetime import datetime, timedelta

import numpy as np

from fermsense.core.arrays import FloatArray
from fermsense.core.errors import ConflictError
from fermsense.model.model import Model
from fermsense.storage.reading_rows import OMITTED
from fermsense.storage.records import BatchRecord

HOUR = timedelta(hours=1)
# Multiples of the training duration. A reading is rejected only if it exceeds both.
MAX_AGE_FACTOR, MAX_GAP_FACTOR = 1.5, 0.5
ISOLATION_STEPS = 3  # A reading is isolated if the gap before it exceeds this many sampling intervals.
MAX_ISOLATED_COUNT = 3  # A longer series of isolated readings is sparse sampling, not mistyped times.
RECENT_READING_COUNT = 16  # The readings from which a batch's sampling interval is estimated.
MIN_LATENESS_H = 1.0  # A reading that is less late than this is never classified as a new run.
RUN_CONTEXT_H = 12.0  # How long before a late reading `check_same_run` needs the stored rows.
REGULAR_STEP_FACTOR = 1.5  # A gap up to this multiple of the sampling interval has no missing reading in it.


def check_time_jumps(batch: BatchRecord, times_h: Sequence[float], models: Sequence[Model], now: datetime) -> None:
    """Raise `ConflictError` if a time jumps far beyond the training duration and the wall clock does not explain it."""
    previous_h = max(batch.last_time_h, 0.0)
    if max(times_h) - previous_h <= batch.config.hold_h:
        return
    duration_h = max(target.band_time_h[-1] for model in models for target in model.diagnostics.targets.values())
    max_gap_h = max(MAX_GAP_FACTOR * duration_h, batch.config.hold_h)
    clock_age_h = previous_h + ((now - batch.read_at) / HOUR if batch.read_at else 0.0)
    for time_h in sorted(time_h for time_h in times_h if time_h > previous_h):
        is_jump = time_h > max(MAX_AGE_FACTOR * duration_h, max(previous_h, clock_age_h) + max_gap_h)
        if is_jump and not _matches_start(batch, time_h, now, max_gap_h):
            raise ConflictError(
                f"time_h: {time_h:g} h is {time_h - previous_h:g} h ahead of batch {batch.name!r}, and the training"
                f" batches lasted up to {duration_h:.4g} h. Nothing was stored. Correct the time, or if it is right,"
                " repeat the request with confirm_time=true."
            )
        previous_h = time_h


def find_present_time(
    batch: BatchRecord, stored_h: FloatArray, sent_h: Sequence[float], models: Sequence[Model]
) -> float:
    """Return the time of the reading that `present` reports: the last, except for isolated readings far ahead.

    `stored_h` has the last stored reading times, and `sent_h` the request's times in the order sent. If a batch
    continues from before an isolated reading, that reading's time is probably mistyped. It stays stored, and becomes
    the present again when the other readings reach it.
    """
    times_h, arrival_h = np.union1d(stored_h, sent_h), sent_h[-1]
    last_h = float(times_h[-1])
    if arrival_h == last_h:
        return last_h
    steps_h = np.diff(times_h[times_h <= arrival_h][-RECENT_READING_COUNT:])
    max_gap_h = ISOLATION_STEPS * max(np.median(steps_h) if len(steps_h) else 0.0, *(model.step_h for model in models))
    index = len(times_h) - 1
    while times_h[index] > arrival_h and times_h[index] - times_h[index - 1] > max_gap_h:
        index -= 1
    was_deferred = len(stored_h) and stored_h[-1] > batch.last_time_h
    is_continuation = times_h[index] == arrival_h and arrival_h not in stored_h
    is_current = batch.read_at and last_h == batch.time_h and _matches_start(batch, last_h, batch.read_at, max_gap_h)
    isolated_count = len(times_h) - 1 - index
    if (was_deferred or is_continuation) and isolated_count <= MAX_ISOLATED_COUNT and not is_current:
        return float(times_h[index])
    return last_h


def check_same_run(batch: BatchRecord, stored_rows: FloatArray, sent_rows: FloatArray, models: Sequence[Model]) -> None:
    """Raise `ConflictError` if `sent_rows` may belong to a new run under the batch's name.

    Both are [rows, 1 + tags], and `stored_rows` begins `RUN_CONTEXT_H` before `sent_rows`.
    """
    _, stored_indices, sent_indices = np.intersect1d(stored_rows[:, 0], sent_rows[:, 0], return_indices=True)
    old_rows, new_rows = stored_rows[stored_indices], sent_rows[sent_indices]
    is_repeated = (old_rows[:, 1:] == new_rows[:, 1:]) & (new_rows[:, 1:] != OMITTED)
    if is_repeated[new_rows[:, 0] > 0].any():
        return  # The request overlaps the stored readings. Unless it agrees with all of them, merging rejects it.
    if batch.ended_at:
        has_new_readings = len(old_rows) < len(sent_rows) or ((old_rows == OMITTED) & (new_rows != OMITTED)).any()
        if has_new_readings:
            raise ConflictError(
                f"Batch {batch.name!r} has ended, and the readings from {sent_rows[0, 0]:g} h may be of a new run."
                " Nothing was stored. Give a new run a new name. For late readings of this batch, reopen it, or repeat"
                " the request with confirm_time=true."
            )
        return
    training_step_h = min(model.step_h for model in models)
    if (time_h := _find_interleaved_time(batch, stored_rows, sent_rows, training_step_h)) is not None:
        raise ConflictError(
            f"Batch {batch.name!r} is at {batch.last_time_h:g} h and has no readings missing near {time_h:g} h, so"
            " this may be a new run. Nothing was stored. Give a new run a new name. For late readings of this batch,"
            " repeat the request with confirm_time=true."
        )


def _find_interleaved_time(
    batch: BatchRecord, stored_rows: FloatArray, sent_rows: FloatArray, training_step_h: float
) -> float | None:
    """Return the first late time in `sent_rows` that falls between regular, consecutive readings of the same tags.

    A time about `training_step_h` or more from both neighbours fills a gap, as when two senders alternate.
    """
    is_sent_tag = (sent_rows[:, 1:] != OMITTED).any(axis=0)
    stored_h = stored_rows[(stored_rows[:, 1:][:, is_sent_tag] != OMITTED).any(axis=1), 0]
    if len(stored_h) < RECENT_READING_COUNT:
        return None
    steps_h = np.diff(stored_h)
    max_step_h = REGULAR_STEP_FACTOR * np.quantile(steps_h, 0.1)
    if np.median(steps_h) > max_step_h:
        return None  # Irregular sampling does not show where readings are missing.
    late_h = np.setdiff1d(sent_rows[:, 0], stored_h)
    late_h = late_h[(late_h > stored_h[0]) & (late_h < min(stored_h[-1], batch.last_time_h - MIN_LATENESS_H))]
    indices = np.searchsorted(stored_h, late_h)
    distance_h = np.minimum(late_h - stored_h[indices - 1], stored_h[indices] - late_h)
    fills_gap = (steps_h[indices - 1] > max_step_h) | (REGULAR_STEP_FACTOR * distance_h >= training_step_h)
    interleaved_h = late_h[~fills_gap]
    return float(interleaved_h[0]) if len(interleaved_h) else None


def _matches_start(batch: BatchRecord, time_h: float, clock_time: datetime, tolerance_h: float) -> bool:
    """Return whether the batch's `start` makes `time_h` its age at the wall-clock time `clock_time`."""
    return batch.config.start is not None and abs((clock_time - batch.config.start) / HOUR - time_h) <= tolerance_h
