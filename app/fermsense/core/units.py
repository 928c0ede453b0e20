"""Compares unit labels. Equivalent spellings match; no value is ever converted."""

import re
import unicodedata
from collections import Counter
from functools import lru_cache

_SPELLINGS = {
    "h": "hr hrs hour hours",
    "min": "mins minute minutes",
    "s": "sec second seconds",
    "d": "day days",
    "L": "l lt ltr liter liters litre litres",
    "g": "gram grams",
    "kg": "kilogram kilograms",
    "C": "c °c degc celsius ℃",
    "F": "°f degf fahrenheit",
    "%": "percent pct",
    "rpm": "rpm",
    "bar": "bar",
    "ppm": "ppm",
    "vvm": "vvm",
    "gal": "gal gallon gallons",
}
_SYMBOLS = {spelling: symbol for symbol, spellings in _SPELLINGS.items() for spelling in spellings.split()}
_FACTOR = re.compile(r"\s*(/?)\s*(?:\(([^()]*)\)|([^\s/()^\d-]+|[\d.]+|\S))(?:\^?(-?\d+))?")


def is_same_unit(first: str, second: str) -> bool:
    """Return whether two labels name the same unit, such as `L/h` and `l hr-1`. The case of a prefix matters."""
    return first == second or _parse_unit(first) == _parse_unit(second)


@lru_cache(maxsize=1024)
def _parse_unit(label: str) -> dict[str, int]:
    """Return the exponent of each symbol in `label`."""
    text = unicodedata.normalize("NFKC", label.replace("º", "°")).translate(str.maketrans("μ−·⋅*", "u-   "))
    text = re.sub(r"(?i)(?:°|\bdeg(?:rees?)?)\s*(?=[cf])", "°", text).replace(" per ", "/")
    text = re.sub(r"%\s*", "% ", re.sub(r"(?<!\d)\.|\.(?!\d)", " ", text))
    exponents = Counter[str]()
    for slash, group, symbol, exponent in _FACTOR.findall(text):
        factors = _parse_unit(group) if group else {_normalize_symbol(symbol): 1}
        for name, power in factors.items():
            exponents[name] += power * int(exponent or 1) * (-1 if slash else 1)
    exponents.pop("1", None)
    return dict(exponents)


def _normalize_symbol(symbol: str) -> str:
    if symbol == "S":  # Siemens, not seconds.
        return symbol
    if re.fullmatch(r"[numcdhkN]l", symbol):
        return f"{symbol[0]}L"
    return _SYMBOLS.get(symbol.lower(), "C" if symbol.lower() == "°celsius" else symbol)
