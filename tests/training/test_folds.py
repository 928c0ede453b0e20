"""Cross-validation holds out contiguous blocks of batches, or whole groups."""

import numpy as np

from fermsense.model.recipe import Recipe
from fermsense.training.dataset.dataset import build_dataset
from fermsense.training.dataset.folds import assign_folds
from tests.support import simulated_culture

TABLE = simulated_culture.simulate_batches(10)
BATCH_NUMBERS = TABLE["batch"].str[1:].astype(int)


def get_folds(table, **options):
    dataset = build_dataset(table, Recipe(targets=["biomass", "sugar"], **options))
    return [fold.tolist() for fold in assign_folds(dataset)]


def test_folds_are_contiguous_in_run_order():
    assert get_folds(TABLE) == [[0, 1], [2, 3], [4, 5], [6, 7], [8, 9]]


def test_a_group_is_held_out_whole():
    table = TABLE.assign(campaign=np.array(list("zzzazaabbb"))[BATCH_NUMBERS])
    assert get_folds(table, group="campaign") == [[0, 1, 2, 4], [3, 5, 6], [7, 8, 9]]
    assert get_folds(TABLE.assign(campaign="only"), group="campaign") == get_folds(TABLE)


def test_no_fold_holds_all_results_of_a_target():
    folds = get_folds(TABLE.assign(sugar=TABLE["sugar"].where(BATCH_NUMBERS < 2)))
    assert sorted(index for fold in folds for index in fold) == list(range(10))
    assert not any({0, 1} <= set(fold) for fold in folds)
