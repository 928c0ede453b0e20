"""Escapes text so that a spreadsheet never evaluates it as a formula (CSV injection). Standard library only."""

import re

# A spreadsheet splits lines at its locale's separator, which need not be the file's. A cell can therefore begin at
# the start of the text or after any separator inside it, whether or not the text is quoted.
_CELL_START = r"(?:^|(?<=[,;\t\r\n]))"
# Spreadsheets may strip spaces and quotes before a formula. Matching apostrophes too makes escaping reversible.
_FORMULA_AHEAD = r"""(?=(?:["']|[^\S\t\r\n])*[=+\-@\t\r])"""
_UNESCAPED_FORMULA = re.compile(_CELL_START + _FORMULA_AHEAD)
_FORMULA_ESCAPE = re.compile(f"{_CELL_START}'{_FORMULA_AHEAD}")


def escape_formula(text: str) -> str:
    """Return `text` with an apostrophe inserted wherever a formula could start: `a;=1` becomes `a;'=1`."""
    return _UNESCAPED_FORMULA.sub("'", text)


def unescape_formulas(text: str) -> str:
    """Return `text` without the apostrophes that `as_text` inserted."""
    return _FORMULA_ESCAPE.sub("", text) if "'" in text else text
