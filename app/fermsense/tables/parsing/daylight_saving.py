"""Handles daylight saving time (DST), under which local time repeats an hour in autumn and skips one in spring."""

import numpy as np
import pandas as pd

from fermsense.core.errors import TableError
from fermsense.tables.errors import OptionRequiredError, format_option
from fermsense.tables.parsing.arrays import Indices
from fermsense.tables.parsing.columns import Column
from fermsense.tables.parsing.durations import HOUR, ZERO_DURATION
from fermsense.tables.parsing.timestamps import Timestamps
from fermsense.tables.spec import Dialect

_SUNDAY = 6


def detect_dst_transition(timestamps: Timestamps, column: Column) -> TableError | None:
    """Return the error to raise if `timestamps`, of unknown time zone, appear to cross a DST transition, else None.

    Ignoring a transition would shift every later row by an hour. `column` is the source of the timestamps.
    """
    step_rows = np.flatnonzero(timestamps[1:] != timestamps[:-1])
    steps = timestamps[step_rows + 1] - timestamps[step_rows]
    is_descending = np.sum(steps < ZERO_DURATION) > np.sum(steps > ZERO_DURATION)
    step_ends = timestamps[step_rows if is_descending else step_rows + 1]
    steps = -steps if is_descending else steps
    forward_steps = steps[steps > ZERO_DURATION]
    if not len(forward_steps):
        return None
    interval = np.median(forward_steps[:: len(forward_steps) // 1000 + 1])

    goes_back = (steps < ZERO_DURATION) & (steps >= -HOUR)
    # In a file sorted by local time, the repeated hour appears as duplicate timestamps within one hour only.
    is_duplicate = np.diff(step_rows, append=len(timestamps) - 1) > 1
    if is_duplicate.sum() >= HOUR / interval / 2:
        duplicate_hours = timestamps[step_rows[is_duplicate][:10_000] + 1].astype("M8[h]")
        if len(np.unique(duplicate_hours)) == 1:
            goes_back |= is_duplicate
    skips_hour = (steps > HOUR) & (steps <= HOUR + 1.5 * interval) & (interval <= HOUR) & (steps > 1.5 * interval)

    # Transitions occur early on a Sunday, in spring or autumn of either hemisphere.
    candidates = np.flatnonzero(goes_back | skips_hour)
    times = pd.DatetimeIndex(step_ends[candidates])
    is_dst_end = goes_back[candidates] & times.hour.isin([1, 2, 3]) & times.month.isin([4, 10, 11])
    is_dst_start = skips_hour[candidates] & times.hour.isin([2, 3, 4]) & times.month.isin([3, 9, 10])
    transitions = candidates[(times.day_of_week == _SUNDAY) & (is_dst_end | is_dst_start)]
    if not len(transitions):
        return None
    change = "repeats an hour, as at the end" if goes_back[transitions[0]] else "skips an hour, as at the start"
    return column.build_error(
        step_rows[transitions[0]] + 1,
        f"{change} of daylight saving time. Set the time zone, such as "
        f"{format_option('timezone', 'Europe/Berlin')}, or UTC if the clock has no daylight saving time.",
        OptionRequiredError,
    )


def convert_to_utc(
    local_times: Timestamps, column: Column, dialect: Dialect, series_labels: pd.Categorical[str] | None = None
) -> Timestamps:
    """Convert `local_times`, shape (row_count,), from `dialect.timezone` to UTC.

    A time in the repeated hour is resolved by the row order within its series (tag or batch, from `series_labels`),
    or else by `dialect.repeated_hour`. Raises `TableError` for a nonexistent or unresolved time.
    """
    dst_times = _localize_to_utc(local_times, dialect.timezone, is_dst=True)
    standard_times = _localize_to_utc(local_times, dialect.timezone, is_dst=False)
    if (is_nonexistent := np.isnat(dst_times) & ~np.isnat(local_times)).any():
        raise column.build_error(
            is_nonexistent.argmax(),
            f"does not exist in {dialect.timezone}: daylight saving time skips that hour. Check `timezone`.",
        )
    utc_times, later_times = np.minimum(dst_times, standard_times), np.maximum(dst_times, standard_times)
    ambiguous_rows = np.flatnonzero(utc_times < later_times)
    later_rows, unresolved_rows = _resolve_repeated_hour(local_times, ambiguous_rows, series_labels)
    if len(unresolved_rows) and dialect.repeated_hour is None:
        raise column.build_error(
            unresolved_rows[0],
            f"occurs twice in {dialect.timezone}, at the end of daylight saving time, and the row order is ambiguous. "
            f"Set {format_option('repeated_hour', 'first')} or {format_option('repeated_hour', 'second')}.",
            OptionRequiredError,
        )
    utc_times[later_rows] = later_times[later_rows]
    if dialect.repeated_hour == "second":
        utc_times[unresolved_rows] = later_times[unresolved_rows]
    return utc_times


def _localize_to_utc(local_times: Timestamps, timezone: str | None, is_dst: bool) -> Timestamps:
    ambiguous = np.full(len(local_times), is_dst)
    localized = pd.DatetimeIndex(local_times).tz_localize(timezone, ambiguous=ambiguous, nonexistent="NaT")
    return localized.tz_convert(None).to_numpy()


def _resolve_repeated_hour(
    local_times: Timestamps, ambiguous_rows: Indices, series_labels: pd.Categorical[str] | None
) -> tuple[Indices, Indices]:
    """Return those of `ambiguous_rows` that are in the second occurrence of the hour, and those left unresolved."""
    valid_times = local_times[~np.isnat(local_times)]
    if np.sum(valid_times[1:] < valid_times[:-1]) > np.sum(valid_times[1:] > valid_times[:-1]):
        ambiguous_rows = ambiguous_rows[::-1]
    group_keys = [local_times[ambiguous_rows].astype("M8[D]")]
    if series_labels is not None:
        group_keys.append(series_labels.codes[ambiguous_rows])

    is_later, is_resolved = np.zeros((2, len(local_times)), bool)
    for _, group in pd.Series(ambiguous_rows).groupby(group_keys, sort=False):
        rows = group.to_numpy()
        backward_steps = np.flatnonzero(np.diff(local_times[rows]) < ZERO_DURATION)
        is_duplicate = pd.Index(local_times[rows]).duplicated()
        if len(backward_steps) == 1:
            is_later[rows[backward_steps[0] + 1 :]] = is_resolved[rows] = True
        elif len(backward_steps) == 0 and 2 * is_duplicate.sum() == len(rows):
            is_later[rows[is_duplicate]] = is_resolved[rows] = True
    unresolved_rows = ambiguous_rows[~is_resolved[ambiguous_rows]]

    # A rarely stored tag has no backward step itself, but its position among the other tags' rows resolves it.
    backward_steps = np.flatnonzero(np.diff(local_times[ambiguous_rows]) < ZERO_DURATION)
    if series_labels is not None and len(backward_steps) == 1:
        is_later[np.intersect1d(unresolved_rows, ambiguous_rows[backward_steps[0] + 1 :])] = True
        unresolved_rows = unresolved_rows[:0]
    return np.flatnonzero(is_later), unresolved_rows
