import numpy as np
import pytest
from sklearn.datasets import make_blobs, make_moons
from sklearn.metrics import adjusted_rand_score

from fermsense.methods.density_peaks import find_clusters


def make_separated_blobs(sizes, seed=0):
    return make_blobs(sizes, centers=8 * np.eye(6)[: len(sizes)], random_state=seed)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("sizes", [[40, 40], [30, 30, 30], [150, 100, 150, 120], [60] * 6])
def test_adaptive_cluster_count_recovers_separated_blobs(sizes, seed):
    x, expected_labels = make_separated_blobs(sizes, seed)
    clusters = find_clusters(x, min_cluster_size=5)
    assert adjusted_rand_score(expected_labels, clusters.labels) == 1
    assert clusters.labels[clusters.peak_indices].tolist() == list(range(len(sizes)))


def test_clusters_do_not_mix_non_convex_classes():
    x, classes = make_moons(400, noise=0.03, random_state=0)
    labels = find_clusters(x, min_cluster_size=5, cluster_count=8).labels
    assert all(len(set(classes[labels == label])) == 1 for label in set(labels))


def test_density_and_distance_match_analytic_values():
    # The pairwise distances are 1, 2 and 3. With three rows, the cut-off is their median, 2.
    clusters = find_clusters(np.array([[0.0], [1.0], [3.0]]), min_cluster_size=1)
    near, middle, far = np.exp([-0.25, -1, -2.25])
    assert clusters.density == pytest.approx([near + far, near + middle, middle + far])
    assert clusters.distance == pytest.approx([0.5, 1, 1])
    assert clusters.decision_score == pytest.approx([(near + far) * np.log10(0.5), 0, 0])


@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_labels_are_scale_invariant(scale):
    x, _ = make_separated_blobs([50, 50, 50])
    expected_labels = find_clusters(x, min_cluster_size=5).labels
    assert np.array_equal(find_clusters(x * scale, min_cluster_size=5).labels, expected_labels)


def test_small_cluster_merges_into_the_nearest_even_if_it_is_the_densest():
    rng = np.random.default_rng(0)
    x = np.vstack([rng.normal(0, 1, (60, 2)), rng.normal(30, 1, (60, 2)), rng.normal(38, 0.01, (20, 2))])
    labels = find_clusters(x, min_cluster_size=25, cluster_count=3).labels
    assert adjusted_rand_score([0] * 60 + [1] * 80, labels) == 1


@pytest.mark.parametrize("cluster_count", [1, 2, 3])
def test_cluster_count_limits_the_number_of_clusters(cluster_count):
    x, _ = make_separated_blobs([50] * 4)
    assert len(find_clusters(x, min_cluster_size=5, cluster_count=cluster_count).peak_indices) == cluster_count


@pytest.mark.parametrize("x", [np.ones((1, 3)), np.ones((30, 3)), np.eye(2), np.arange(9.0)[:, None]])
def test_identical_or_too_few_rows_form_one_cluster(x):
    clusters = find_clusters(x, min_cluster_size=5)
    assert clusters.labels.tolist() == [0] * len(x)
    assert len(clusters.peak_indices) == 1


def test_duplicate_rows_share_a_cluster():
    x = np.repeat([[0.0], [0.1], [0.2], [5.0], [5.1], [5.2]], 10, axis=0)
    assert adjusted_rand_score([0] * 30 + [1] * 30, find_clusters(x, min_cluster_size=5).labels) == 1
