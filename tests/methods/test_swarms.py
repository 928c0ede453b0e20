from functools import partial
from itertools import product

import numpy as np
import pytest
from scipy.optimize import rosen

from fermsense.methods.swarms import particles, seagull

LOW, HIGH = np.full(4, -5.0), np.full(4, 5.0)
OPTIMUM = np.array([3.0, -4.0, 0.5, -1.5])
DEFAULT_EVALUATION_COUNT = 20 * (50 + 1)
SEARCHES = {
    f"{algorithm.__name__}-improved={improved}": partial(algorithm, improved=improved)
    for algorithm, improved in product((seagull, particles), (True, False))
}


def compute_sphere(position):
    return np.sum((position - OPTIMUM) ** 2)


def compute_rastrigin(position):
    return compute_sphere(position) + np.sum(10 - 10 * np.cos(2 * np.pi * (position - OPTIMUM)))


@pytest.fixture(params=SEARCHES)
def search(request):
    return SEARCHES[request.param]


def test_converges_to_the_minimum_of_a_convex_function(search):
    assert search(compute_sphere, LOW, HIGH, np.random.default_rng(0)).position == pytest.approx(OPTIMUM, abs=0.1)


@pytest.mark.parametrize("fitness", [compute_rastrigin, rosen])
def test_outperforms_random_search_with_the_same_budget(search, fitness):
    rngs = [np.random.default_rng(seed) for seed in range(5)]
    search_minima = [search(fitness, LOW, HIGH, rng).fitness for rng in rngs]
    random_minima = [min(map(fitness, rng.uniform(LOW, HIGH, (DEFAULT_EVALUATION_COUNT, 4)))) for rng in rngs]
    assert np.median(search_minima) < np.median(random_minima) / 2


def test_respects_bounds_and_budget_and_returns_the_best_evaluation(search):
    positions = []

    def record_evaluation(position):
        positions.append(position)
        return compute_sphere(position)

    result = search(record_evaluation, LOW / 5, HIGH / 5, np.random.default_rng(0), size=7, rounds=9)
    scores = [compute_sphere(position) for position in positions]
    assert len(positions) == 70
    assert np.abs(positions).max() <= 1
    assert result.fitness == compute_sphere(result.position) == min(scores)
    assert np.array_equal(result.history, np.minimum.accumulate(scores)[6::7])


def test_result_is_invariant_to_the_scale_of_the_fitness(search):
    unscaled = search(compute_sphere, LOW, HIGH, np.random.default_rng(1))
    scaled = search(lambda position: compute_sphere(position) / 2**20, LOW, HIGH, np.random.default_rng(1))
    assert np.array_equal(unscaled.position, scaled.position)


def test_nan_fitness_counts_as_infinity(search):
    def compute_partial_sphere(position):
        return np.nan if position[0] < 0 else compute_sphere(position)

    assert search(compute_partial_sphere, LOW, HIGH, np.random.default_rng(0)).fitness < 0.05
    assert search(lambda _: np.nan, LOW, HIGH, np.random.default_rng(0), rounds=3).fitness == np.inf


def test_chaotic_restart_escapes_a_local_minimum():
    def compute_deceptive_fitness(position):
        """The global minimum is in one corner, far from a wide local minimum of 0."""
        return -1.0 if (position > 4.5).all() else float(np.sum((position + 2) ** 2))

    def count_successes(improved):
        search = partial(particles, compute_deceptive_fitness, LOW[:2], HIGH[:2], rounds=100, improved=improved)
        return sum(search(np.random.default_rng(seed)).fitness < 0 for seed in range(10))

    assert count_successes(improved=False) <= 3
    assert count_successes(improved=True) >= 8
