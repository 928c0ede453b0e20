import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from fermsense.methods.cross_validation import split_batch_folds


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(0, 9), min_size=2, max_size=60), st.integers(2, 5), st.integers(2, 80))
def test_folds_partition_the_sampled_rows_by_batch(batch_indices, fold_count, max_rows):
    batch_indices = np.array(batch_indices)
    folds = split_batch_folds(batch_indices, fold_count, max_rows, np.random.default_rng(0))
    sampled_rows = sorted(np.concatenate([fold.validation_rows for fold in folds]))
    assert 2 <= len(folds) <= fold_count
    assert len(sampled_rows) == len(set(sampled_rows)) == min(len(batch_indices), max_rows)
    is_single_batch = len(set(batch_indices[sampled_rows])) == 1
    for training_rows, validation_rows in folds:
        assert sorted([*training_rows, *validation_rows]) == sampled_rows
        assert is_single_batch or set(batch_indices[training_rows]).isdisjoint(batch_indices[validation_rows])


def test_single_batch_is_held_out_in_contiguous_segments():
    first_fold, _ = split_batch_folds(np.zeros(12, int), fold_count=2, max_rows=100, rng=np.random.default_rng(0))
    assert first_fold.validation_rows.tolist() == [0, 1, 4, 5, 8, 9]
