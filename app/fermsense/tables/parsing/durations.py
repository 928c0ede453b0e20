"""Parses durations and times of day."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fermsense.tables.parsing.arrays import Floats, Mask, factorize_cells
from fermsense.tables.parsing.columns import Column

type Durations = NDArray[np.timedelta64]

ZERO_DURATION = np.timedelta64(0, "us")
MINUTE = np.timedelta64(60_000_000, "us")
HOUR = 60 * MINUTE
DAY = 24 * HOUR
_DURATION_GROUPS = (
    r"(?i)^\s*(?P<sign>-?)(?:(?P<days>\d+)(?:[.: ]| ?d(?:ays?)?,? ?))??(?P<hour>\d+):(?P<minute>0?[0-5]?\d)"
    r"(?::(?P<second>0?[0-5]?\d)(?:[.,](?P<fraction>\d+))?)?[\s\x{202f}]*(?:(?P<meridiem>[ap])\.?m\.?)?\s*$"
)


def convert_seconds(seconds: Floats) -> Durations:
    """Return `seconds` as durations, rounded to milliseconds so that 0.166666667 h is 10 min. NaT if out of range."""
    with np.errstate(invalid="ignore", over="ignore"):
        milliseconds = np.where(np.abs(seconds) < 1e11, np.round(seconds * 1000), np.nan)
        return milliseconds.astype("m8[ms]").astype("m8[us]")


def parse_durations(column: Column) -> Durations:
    """Parse cells such as `26:30`, `1.02:30:00`, `1d 2h 30m` or `2:30 PM`. Any other cell becomes NaT."""
    texts, codes = factorize_cells(column.cells)
    # Convert `2h 30m 5s` and `2h30` to the colon format.
    texts = pc.replace_substring_regex(texts, r"(?i)(\d+) ?h ?(\d+) ?m(?:in)?(?: ?(\d+) ?s)?$", r"\1:\2:0\3")
    texts = pc.replace_substring_regex(texts, r"(?i)(\d+) ?h(\d\d)?$", r"\1:0\2")
    groups = pc.extract_regex(texts, _DURATION_GROUPS)

    hours = parse_group(groups, "hour")
    is_pm = group_equals(groups, "meridiem", "P")
    hours = np.where(is_pm | group_equals(groups, "meridiem", "A"), hours % 12 + 12 * is_pm, hours)
    hours += 24 * parse_group(groups, "days")
    seconds = 3600 * hours + 60 * parse_group(groups, "minute") + parse_group(groups, "second")
    seconds += parse_group(groups, "fraction", "0.")
    if re.search(r"(?i)(?<![h:])\bm+:s+", f"{column.heading} {column.unit}"):  # The heading gives the format mm:ss.
        seconds /= 60
    return convert_seconds(np.where(group_equals(groups, "sign", "-"), -seconds, seconds))[codes]


def parse_group(groups: pa.StructArray, name: str, prefix: str = "0") -> Floats:
    """Return `prefix` + the digits of a regex group as numbers: 0 if the group is empty, NaN if nothing matched."""
    digits = pc.binary_join_element_wise(prefix, pc.struct_field(groups, name), "")
    return np.asarray(digits.cast(pa.float64()), dtype=float)


def group_equals(groups: pa.StructArray, name: str, text: str) -> Mask:
    """Return where a regex group, in upper case, equals `text`."""
    return np.asarray(pc.equal(pc.ascii_upper(pc.struct_field(groups, name)), text).fill_null(False))
