"""No saved text becomes a spreadsheet formula, whichever separator the spreadsheet splits at."""

import csv
import io
import re

import pandas as pd
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from fermsense.tables import read_table, write_table
from fermsense.tables.cells import escape_formula, unescape_formulas

DETERMINISTIC_SETTINGS = settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)

TEXTS = st.text("=+-@,;\t\r\n \u00a0\"'a2*", max_size=12)
# Reading trims trailing whitespace and converts line endings to LF, so these names end in a letter and have no CR.
FRAGMENTS = st.text("=+-@,;\t\n \"'a2*", max_size=5)
FORMULA_NAMES = st.tuples(
    st.just("") | st.builds("a{}{}".format, FRAGMENTS, st.sampled_from(",;\t\n")),
    st.text(" \"'", max_size=2),
    st.sampled_from("=+-@"),
    FRAGMENTS,
    st.just("x"),
).map("".join)


def find_formulas(csv_text):
    """Return the cells that start a formula after a split at each separator, with and without quote handling."""
    cells = re.split(r"[,;\t\r\n]", csv_text)
    for separator in ",;\t":
        cells += re.split(rf"[{separator}\r\n]", csv_text)
        cells += [cell for row in csv.reader(io.StringIO(csv_text, newline=""), delimiter=separator) for cell in row]
    return [cell for cell in cells if re.match(r'[\s"]*[=+\-@]', cell)]


@settings(DETERMINISTIC_SETTINGS, max_examples=300)
@given(TEXTS)
@example("a;=2*3;")
def test_escaped_text_has_no_formula_and_round_trips(text):
    csv_text = io.StringIO()
    csv.writer(csv_text).writerow([escape_formula(text), 1, escape_formula(text)])
    assert find_formulas(csv_text.getvalue()) == []
    assert unescape_formulas(escape_formula(text)) == text


@settings(DETERMINISTIC_SETTINGS, max_examples=30)
@given(FORMULA_NAMES)
@example("a;=2*3;")
def test_saved_batch_tag_and_category_names_have_no_formula_and_round_trip(tmp_path, name):
    table = pd.DataFrame({"batch": name, "time_h": [0.0, 1.0], name: [7.5, 7.25], "strain": name})
    path = tmp_path / "table.csv"
    write_table(table, path)
    assert find_formulas(path.read_text()) == []
    pd.testing.assert_frame_equal(read_table(path), table)


def test_text_without_a_formula_is_not_escaped():
    assert escape_formula("K-12, lot 'a'; x=1") == "K-12, lot 'a'; x=1"
