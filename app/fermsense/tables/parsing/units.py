"""Recognises units of measurement, and separates them from the names in column headings."""

import re
from functools import lru_cache
from typing import NamedTuple

from fermsense.tables.parsing.names import Role, matches_role, normalize_name
from fermsense.tables.spec import SECONDS_PER_UNIT

_BASE_UNIT = (
    r"(?:[kmµμunpdc]?(?:g|l|mol|m|s|v|bar[ag]?|pa|w|u|iu|au|osm|eq|hz)|[ns]?(?:m[3³]|l)|cells?|cfu|rpm|upm"
    r"|[sn]?[lm]l?pm|sccm"
    r"|vvm|ppm|ppb|psi[ag]?|mmhg|atm|ntu|ftu|ebc|cu|pf|cp|min|hrs?|hours?|h|d|days?|sec|lbs?|gal|gpm"
    r"|lph)[23²³]?(?:\^?-1|⁻¹)?"
)
_POWER_OF_TEN = r"(?:[x×*] ?)?(?:10\^\d+|10[⁰-⁹³]+|1?e\d+)"
UNIT_PATTERN = (
    rf"(?:(?:{_POWER_OF_TEN} ?/?|1/)?{_BASE_UNIT}(?:(?: ?/ ?|[*·. ]){_BASE_UNIT})*|[°º] ?[cfk]|℃|deg\.? ?[cf]"
    r"|(?:vol|wt)?[.-]? ?% ?(?:sat\.?|do|air|vol|[vw]/[vw])?)"
)
# These count as units only in a unit row or in brackets. Elsewhere they are as likely to be names.
_CONTEXTUAL_UNIT = (
    rf"{UNIT_PATTERN}|-+|[1ckf]|ph(?: units?)?|od\d*|{'|'.join(SECONDS_PER_UNIT)}|[dhms]+(?:[:.][dhms]+)+"
)


class Heading(NamedTuple):
    name: str
    unit: str


class TimeHeading(NamedTuple):
    name: str
    seconds_per_unit: float | None


def is_unit(cell: str) -> bool:
    """Return whether `cell` is plausible in a row or column of units."""
    is_bracketed = cell[:1] + cell[-1:] in ("[]", "()")
    return len(cell) < 40 and (is_bracketed or _is_known_unit(cell))


def clean_unit(cell: str) -> str:
    """Return the unit in `cell` without brackets. A dash, which means dimensionless, becomes ""."""
    unit = re.sub(r"^\[(.*)\]$|^\((.*)\)$", r"\1\2", cell).strip()
    return unit if unit.strip("-") else ""


def is_same_unit(first: str, second: str) -> bool:
    """Return whether two units are equal apart from case, spaces and punctuation."""
    return normalize_name(first).replace(" ", "") == normalize_name(second).replace(" ", "")


@lru_cache(4096)
def split_unit(heading: str) -> Heading:
    """Return the name and unit in `DO [%]`, `DO (%)`, `DO, %`, `DO / %` or `DO %`. The unit is "" if there is none."""
    if len(heading) > 200:
        return Heading(heading, "")
    # A scale factor before the unit: `Viable (x10^6) cells/mL`.
    if match := re.fullmatch(rf"(.+?) ?\(({_POWER_OF_TEN})\) ?(\S*/\S+)", heading):
        return Heading(match[1], f"{match[2]} {match[3]}")
    # Square brackets hold a unit, unless they hold an array index such as `AI[3]`.
    if match := re.fullmatch(r"(.*?\S) ?\[(?!\d\d+\]|[02-9]\])([^\[\]]*)\]", heading):
        return Heading(match[1], clean_unit(match[2]))
    # Parentheses may also hold a remark, such as `Glucose (HPLC)`.
    match = re.fullmatch(r"(.*?\S) ?\((?![1F]\))([^()]+)\)", heading)
    if match and (_is_known_unit(match[2]) or re.search(r"(?i)[%°]|/(m?l|k?g|h|min)$", match[2])):
        return Heading(match[1], clean_unit(match[2]))
    for delimiter in re.finditer(r", ?| / | in | ", heading):
        name, unit = heading[: delimiter.start()], heading[delimiter.end() :]
        # After a single space, `A` or `h` is as likely to be the end of the name.
        is_unambiguous = delimiter[0] != " " or re.search("[/%°℃]|rpm$", unit)
        if name and is_unambiguous and _is_known_unit(unit):
            return Heading(name.strip(), clean_unit(unit))
    return Heading(heading, "")


def is_time_heading(heading: str) -> bool:
    """Return whether `heading`, without its unit, is a name for a time column."""
    return matches_role(split_unit(heading).name, Role.TIME)


def split_time_unit(name: str, unit: str) -> TimeHeading:
    """Return a time column's name without its unit, and the unit's length in seconds (None if unknown).

    If `unit` is empty, it is taken from the name, as in `age_h` or `Hours`.
    """
    if unit:
        return TimeHeading(name, SECONDS_PER_UNIT.get(unit.lower().rstrip(".")))
    *leading_words, last_word = normalize_name(name).split() or [""]
    if last_word in SECONDS_PER_UNIT and (leading_words or len(last_word) > 2):
        return TimeHeading(" ".join(leading_words) or "time", SECONDS_PER_UNIT[last_word])
    if leading_words and leading_words[0] in ("hours", "days", "minutes"):
        return TimeHeading(name, SECONDS_PER_UNIT[leading_words[0]])
    return TimeHeading(name, None)


def _is_known_unit(text: str) -> bool:
    return re.fullmatch(_CONTEXTUAL_UNIT, text, re.IGNORECASE) is not None
