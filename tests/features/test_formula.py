"""Formulas of derived inputs: their values, and the text that is refused."""

import numpy as np
import pytest

from fermsense.core.errors import RecipeError
from fermsense.features.transformers.formula import Formula
from fermsense.model.recipe import parse_recipe


def evaluate_formula(text, **columns):
    return Formula(text).evaluate_rows({name: np.array([value], float) for name, value in columns.items()}).item()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a + b * 2 - 1", 21),
        ("-a ** 2 / (b - 1)", -2),
        (" sqrt(b)\n + abs(-a)", 7),
        ("log(exp(a)) + log10(100)", 6),
        ("max(a, b) - min(a, 1e-1)", 8.9),
        ("`pump #1 (L/h)` * µ", 6),
    ],
)
def test_formula_value(text, expected):
    columns = {"a": 4, "b": 9, "pump #1 (L/h)": 2, "µ": 3}
    assert evaluate_formula(text, **columns) == pytest.approx(expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "text",
    ["1 / zero", "1 / (1 / zero)", "log(zero)", "sqrt(zero - 1)", "zero + 9 ** 9 ** 9", "gap ** 0", "max(gap, 1)"],
)
def test_non_finite_step_gives_missing_value(text):
    assert np.isnan(evaluate_formula(text, zero=0, gap=np.nan))


def test_off_gas_rates_match_hand_calculation():
    # 22.414 L/min is 60 mol/h, with 12.57 mol/h of O2, 0.024 of CO2 and 47.406 of inert gas. The off-gas is 80% inert,
    # so it is 59.2575 mol/h, with 10.66635 mol/h of O2 and 1.18515 of CO2.
    columns = {"o2": 18, "co2": 2, "air": 22.414, "volume": 20}
    assert evaluate_formula("our(o2, co2, air, volume)", **columns) == pytest.approx(95.1825)
    assert evaluate_formula("cer(o2, co2, air, volume)", **columns) == pytest.approx(58.0575)
    assert evaluate_formula("rq(o2, co2)", **columns) == pytest.approx(58.0575 / 95.1825)
    # With 40% O2 and no CO2, 24 mol/h of O2 enters. The off-gas is 45 mol/h, with 8.1 mol/h of O2.
    assert evaluate_formula("our(o2, co2, air, volume, co2_in=0, o2_in=40)", **columns) == pytest.approx(795)
    assert np.isnan(evaluate_formula("rq(o2, co2)", o2=90, co2=20))


@pytest.mark.parametrize(
    "text",
    [
        "__import__('pathlib').Path({path!r}).touch()",
        "open({path!r}, 'w')",
        "eval('1')",
        "a.__class__",
        "a[0]",
        "(lambda: a)()",
        "[a for a in a]",
        "(b := a)",
        "f'{{a}}'",
        "a if a else a",
        "a ^ 2",
        "a * True",
        "a * 1j",
        "a * 1e999",
        "a * " + "9" * 400,
        "log(a, out=a)",
        "log(*a)",
        "log(**a)",
        "our(a)",
        "a; a",
        "a # 2",
        "a\0",
        "`a",
        "",
        "2 + 2",
        "-" * 400 + "a",
        "(" * 240 + "a" + ")" * 240,
        "a + " * 200 + "a",
    ],
    ids=lambda text: repr(text[:30]),
)
def test_invalid_formula_is_refused_and_not_executed(text, tmp_path):
    path = tmp_path / "executed"
    with pytest.raises(RecipeError, match=r"derived\.x: "):
        parse_recipe({"targets": ["biomass"], "derived": {"x": text.format(path=str(path))}})
    assert not path.exists()


@pytest.mark.parametrize(
    ("derived", "message"),
    [
        ({"x": "biomass / a"}, "got 'biomass'"),
        ({"x": "x + 1"}, "got 'x'"),
        ({"x": "y", "y": "a"}, "got 'y'"),
        ({"biomass": "a"}, "names 'biomass'"),
        ({"time_h": "a"}, "names 'time_h'"),
    ],
)
def test_invalid_reference_is_refused(derived, message):
    with pytest.raises(RecipeError, match=message):
        parse_recipe({"targets": ["biomass"], "derived": derived})
