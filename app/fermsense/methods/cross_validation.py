"""Cross-validation folds grouped by batch. Scoring hyperparameters on the training batches would reward overfitting."""

from typing import NamedTuple

import numpy as np

from fermsense.core.arrays import IntArray

SEGMENTS_PER_FOLD = 3


class Fold(NamedTuple):
    training_rows: IntArray
    validation_rows: IntArray


def split_batch_folds(batch_indices: IntArray, fold_count: int, max_rows: int, rng: np.random.Generator) -> list[Fold]:
    """Return up to `fold_count` folds over a random sample of at most `max_rows` rows. One row gives no folds.

    Whole batches are held out. If there is only one batch, contiguous segments of it are held out instead.
    """
    rows = np.sort(rng.permutation(len(batch_indices))[:max_rows])
    unique_batches, groups = np.unique(batch_indices[rows], return_inverse=True)
    if len(unique_batches) == 1:
        segment_count = min(SEGMENTS_PER_FOLD * fold_count, len(rows))
        groups = np.arange(len(rows)) * segment_count // len(rows)
    fold_indices = groups % fold_count
    if not fold_indices.any():
        return []
    return [Fold(rows[fold_indices != index], rows[fold_indices == index]) for index in np.unique(fold_indices)]


def assign_contiguous_folds(batch_indices: IntArray, fold_count: int = 5) -> IntArray:
    """Return each row's fold: a block of consecutive batches, so that replicates are held out together."""
    unique_batches, ranks = np.unique(batch_indices, return_inverse=True)
    return ranks * min(fold_count, len(unique_batches)) // len(unique_batches)
