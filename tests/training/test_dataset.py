"""Selection and validation of the training data."""

import numpy as np
import pytest

import fermsense
from fermsense.core.errors import FermsenseError
from fermsense.model.recipe import Recipe
from fermsense.training.dataset.dataset import build_dataset
from tests.support.simulated_culture import INPUTS, simulate_batches

TABLE = simulate_batches(5)
TABLE_WITH_TEXT = TABLE.assign(do=TABLE["do"].astype(object).mask(TABLE.index == 7, "Bad"))


def test_default_inputs_omit_text_and_lab_columns():
    assert build_dataset(TABLE.assign(operator="night shift"), Recipe(targets=["biomass"])).inputs == INPUTS


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (TABLE.drop(columns="batch"), {}, "no column 'batch'"),
        (TABLE, {"targets": ["biomas"]}, "Did you mean 'biomass'"),
        (TABLE[TABLE["batch"] == "B0"], {}, "only in batch 'B0'"),
        (TABLE[:0], {"inputs": ["do"]}, "in no batch"),
        (TABLE.assign(biomass=5.0), {"inputs": ["do"]}, "'biomass' is 5 in every lab result"),
        (TABLE.assign(do=np.nan), {"inputs": ["do"]}, "'do' has no readings"),
        (TABLE_WITH_TEXT, {}, "'do' holds 'Bad' in data row 8"),
        (TABLE.assign(time_h=0.0), {}, "'time_h' is 0 throughout"),
        (TABLE, {"inputs": ["biomass"]}, "'biomass' is named twice"),
        (TABLE, {"constants": ["do"]}, "'do' changes within batch 'B0'"),
        (TABLE, {"exclude_batches": ["B9"]}, "exclude_batches names batch 'B9'"),
        (TABLE, {"exclude_results": [{"batch": "B9", "time_h": 2}]}, "exclude_results .* 'B9' at 2 h"),
        (TABLE, {"exclude_results": [{"batch": "B1", "time_h": 3}]}, "exclude_results .* 'B1' at 3 h"),
        (TABLE, {"bounds": {"biomass": [0, 5]}}, "Batch 'B0' has a result for 'biomass' far outside"),
        (TABLE, {"method": "unknown"}, "method: .*grey-gp"),
        pytest.param(TABLE, {"horizon_h": 30}, "at least one horizon after", marks=pytest.mark.slow),
        (TABLE, {"horizon": 2}, "horizon: unknown key"),
    ],
)
def test_invalid_table_or_recipe_raises_an_error_that_names_the_cause(table, options, message):
    with pytest.raises(FermsenseError, match=message):
        fermsense.train(table, **{"targets": ["biomass"]} | options)


@pytest.mark.parametrize(
    ("query", "factor"),
    [("batch == 'B2'", 3), ("batch == 'B2'", 1 / 3), ("time_h == 12", 10), ("batch == 'B2' and time_h == 12", 0.3)],
    ids=["high batch", "low batch", "pulse in every batch", "one low result"],
)
def test_plausible_results_are_not_excluded(query, factor):
    table = simulate_batches(6)
    table.loc[table.eval(query), "biomass"] *= factor
    assert build_dataset(table, Recipe(targets=["biomass"])).excluded_results == []
