"""Adaptive density-peak clustering (ADPC), which splits the training rows into process phases.

Equation numbers are those of the lysozyme paper, and docs/papers.md lists the departures from it.
"""

from dataclasses import dataclass

import numpy as np
lazy from scipy.spatial.distance import pdist, squareform

from fermsense.core.arrays import FloatArray, IntArray

NEIGHBOUR_FRACTION = 0.02
"""The conventional cut-off distance is this quantile of the pairwise distances."""
MIN_NEIGHBOURS = 8
"""The cut-off is raised to include this many neighbours on average, because a density from fewer is too noisy."""
MAX_CLUSTERS = 8


@dataclass(frozen=True)
class DensityPeakClusters:
    labels: IntArray
    """[rows]: the cluster of each row, from 0."""
    peak_indices: IntArray
    """[clusters]: the row at the density peak of each cluster."""
    density: FloatArray
    """[rows]: ρ, eq. 1."""
    distance: FloatArray
    """[rows]: δ, the distance to the nearest denser row, in cut-off distances."""
    decision_score: FloatArray
    """[rows]: D = ρ·lg δ, eq. 2."""


def find_clusters(x: FloatArray, min_cluster_size: int, cluster_count: int | None = None) -> DensityPeakClusters:
    """Split the scaled rows `x` into clusters of at least `min_cluster_size` rows, or return one cluster.

    `cluster_count` overrides the adaptive number of initial peaks. Time and memory are quadratic in the row count.
    """
    row_count = len(x)
    pair_distances = pdist(x)
    if not pair_distances.any():
        return DensityPeakClusters(
            labels=np.zeros(row_count, np.intp),
            peak_indices=np.zeros(1, np.intp),
            density=np.ones(row_count),
            distance=np.ones(row_count),
            decision_score=np.zeros(row_count),
        )
    cutoff_quantile = min(max(NEIGHBOUR_FRACTION, MIN_NEIGHBOURS / row_count), 0.5)
    distances = squareform(pair_distances / np.quantile(pair_distances[pair_distances > 0], cutoff_quantile))
    # Eq. 1: the Gaussian kernel density, excluding the row itself.
    density = np.exp(-(distances**2)).sum(axis=1) - 1

    density_order = np.argsort(-density, kind="stable")
    densest_row, other_rows = density_order[0], density_order[1:]
    density_rank = np.argsort(density_order)
    distances_to_denser = np.where(density_rank < density_rank[:, None], distances, np.inf)
    nearest_denser_row, distance = distances_to_denser.argmin(axis=1), distances_to_denser.min(axis=1)
    # δ is undefined for the densest row. The largest other δ ranks it first without dominating the gaps of eq. 3.
    distance[densest_row] = distance[other_rows].max()
    # Eq. 2.
    decision_score = density * np.log10(np.maximum(distance, 1e-6))

    candidates = other_rows[np.argsort(-decision_score[other_rows], kind="stable")]
    extra_peak_count = cluster_count - 1 if cluster_count else _count_before_largest_gap(decision_score[candidates])
    peaks = [densest_row, *(row for row in candidates[:extra_peak_count] if decision_score[row] > 0)]

    # Every other row joins the cluster of its nearest denser row.
    peak_by_row = np.arange(row_count)
    for row in density_order:
        if row not in peaks:
            peak_by_row[row] = peak_by_row[nearest_denser_row[row]]
    peak_by_row = _merge_small_clusters(peak_by_row, distances, min_cluster_size)
    peak_indices, labels = np.unique(peak_by_row, return_inverse=True)
    return DensityPeakClusters(labels, peak_indices, density, distance, decision_score)


def _count_before_largest_gap(descending_scores: FloatArray) -> int:
    """Return the number of scores before the largest relative gap (eq. 3).

    Each gap is divided by the mean of the later gaps. A ratio to the next gap alone would peak at any near tie.
    """
    gaps = -np.diff(np.maximum(descending_scores[: 2 * MAX_CLUSTERS], 0), append=0)
    candidate_count = min(MAX_CLUSTERS, len(gaps)) - 1
    ratios = [gaps[index] / max(gaps[index + 1 :].mean(), 1e-12) for index in range(candidate_count)]
    return int(np.argmax(ratios)) + 1 if ratios else 0


def _merge_small_clusters(peak_by_row: IntArray, distances: FloatArray, min_cluster_size: int) -> IntArray:
    """Return `peak_by_row` with each cluster below `min_cluster_size` merged into the one nearest to its peak."""
    while True:
        peaks, sizes = np.unique(peak_by_row, return_counts=True)
        if len(peaks) == 1 or sizes.min() >= min_cluster_size:
            return peak_by_row
        smallest_peak = peaks[sizes.argmin()]
        is_member = peak_by_row == smallest_peak
        nearest_outside_row = np.where(is_member, np.inf, distances[smallest_peak]).argmin()
        peak_by_row = np.where(is_member, peak_by_row[nearest_outside_row], peak_by_row)
