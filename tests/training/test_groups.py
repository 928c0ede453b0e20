"""The recipe's `group` column, which names each batch's campaign."""

import pytest

from fermsense.core.errors import TableError
from fermsense.model.recipe import Recipe
from fermsense.training.dataset.dataset import build_dataset
from tests.support.simulated_culture import INPUTS, TARGETS, simulate_batches

TABLE = simulate_batches(4)
RECIPE = Recipe(targets=TARGETS, group="campaign")


def test_batch_without_a_value_is_its_own_group_and_the_column_is_not_an_input():
    dataset = build_dataset(TABLE.assign(campaign=TABLE["batch"].map({"B0": 7, "B1": 7})), RECIPE)
    assert dataset.groups == {"B0": "7", "B1": "7", "B2": "batch B2", "B3": "batch B3"}
    assert dataset.inputs == INPUTS


@pytest.mark.parametrize(
    ("table", "message"),
    [(TABLE, "no column 'campaign'"), (TABLE.assign(campaign=TABLE["time_h"]), "changes within batch 'B0'")],
)
def test_invalid_group_column_is_refused(table, message):
    with pytest.raises(TableError, match=message):
        build_dataset(table, RECIPE)
