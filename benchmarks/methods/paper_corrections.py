"""Compares the lysozyme paper's steps as published with the corrected ones, on simulated batches.

    python -m benchmarks.methods.paper_corrections

Prints the measurements that support the departures in docs/papers.md.
"""

from functools import partial

import numpy as np
from scipy.optimize import minimize
from scipy.spatial.distance import pdist
from sklearn.preprocessing import minmax_scale, scale

from benchmarks.methods.swarms import tune_gaussian_process
from benchmarks.reporting import print_table
from fermsense.methods import grey
from fermsense.methods.density_peaks import NEIGHBOUR_FRACTION, find_clusters
from fermsense.methods.swarms import SPIRAL_GROWTH, SPIRAL_RADIUS, seagull
from fermsense.simulators import lysozyme, simulate

SEEDS = range(10)
MIN_CLUSTER_SIZE = 30
POPULATION_SIZE = 20
ROUND_COUNT = 50


def simulate_features(seed):
    return simulate("lysozyme", 12, seed).dropna()[["time_h", *lysozyme.INPUTS]].to_numpy()


def count_published_centres(x):
    """Return the number of centres by eq. 2 and 3, with δ in the units of `x`."""
    clusters = find_clusters(x, MIN_CLUSTER_SIZE)
    distance = clusters.distance * np.quantile(pdist(x), NEIGHBOUR_FRACTION)
    descending_scores = np.sort(clusters.density * np.log10(distance))[::-1]
    gaps = -np.diff(descending_scores)
    return int(np.argmax(gaps[:-1] / gaps[1:])) + 2


def compute_published_grades(x, centres):
    """Return eq. 5 and 6, [rows, centres]: deviations from each vector's mean, scaled by the compared extremes."""

    def compute_deviations(rows):
        return np.abs(rows - rows.mean(axis=1, keepdims=True))

    differences = np.abs(compute_deviations(x)[:, None] - compute_deviations(centres))
    min_difference = differences.min(axis=(1, 2), keepdims=True)
    max_difference = differences.max(axis=(1, 2), keepdims=True)
    return ((min_difference + max_difference / 2) / (differences + max_difference / 2)).mean(axis=2)


def evaluate_routing(x):
    """Return, for each grade, the fractions of rows routed correctly, unmatched, and matched after a large shift."""
    labels = find_clusters(x, MIN_CLUSTER_SIZE).labels
    centres, weights = np.stack([grey.compute_centroid(x[labels == label]) for label in np.unique(labels)], axis=1)
    equal_weights = np.full_like(weights, 1 / x.shape[1])
    entropy_weights = 2 * weights - equal_weights
    compute_grades = partial(grey.compute_grades, centres=centres)
    grade_functions = {
        "As published": partial(compute_published_grades, centres=entropy_weights * centres),
        "Unweighted centroid": partial(compute_published_grades, centres=centres),
        "Absolute differences, fixed scale, entropy weights": partial(compute_grades, weights=entropy_weights),
        "The same, half entropy weights (implemented)": partial(compute_grades, weights=weights),
        "The same, equal weights": partial(compute_grades, weights=equal_weights),
    }
    return {
        name: [
            np.mean(function(x).argmax(axis=1) == labels),
            np.mean(function(x).max(axis=1) < grey.GRADE_THRESHOLD),
            np.mean(function(x + 10).max(axis=1) >= grey.GRADE_THRESHOLD),
        ]
        for name, function in grade_functions.items()
    }


def run_published_seagull(fitness, low, high, rng, *, correct_attack=False):
    """Return the minimum fitness by algorithm 1. The migration step is always as published."""
    positions = rng.uniform(low, high, (POPULATION_SIZE, len(low)))
    best_fitness, best_position = min((fitness(position), tuple(position)) for position in positions)
    for remaining_fraction in 1 - np.arange(ROUND_COUNT) / ROUND_COUNT:
        step_weight = 2 * np.tan(remaining_fraction * np.pi / 4)
        attraction = 2 * step_weight**2 * rng.random((POPULATION_SIZE, 1)) * (best_position - positions)
        distance = np.abs(step_weight * positions + attraction)
        angle = rng.uniform(0, 2 * np.pi, positions.shape if correct_attack else (POPULATION_SIZE, 1))
        radius = SPIRAL_RADIUS * np.exp(SPIRAL_GROWTH * angle) if correct_attack else np.exp(angle)
        step = distance * radius**3 * np.cos(angle) * np.sin(angle) * angle
        positions = np.clip(step + (best_position if correct_attack else positions), low, high)
        candidates = [(fitness(position), tuple(position)) for position in positions]
        best_fitness, best_position = min((best_fitness, best_position), *candidates)
    return best_fitness


def run_random_search(fitness, low, high, rng):
    evaluation_count = POPULATION_SIZE * (ROUND_COUNT + 1)
    return min(map(fitness, rng.uniform(low, high, (evaluation_count, len(low)))))


SEARCHES = {
    "As published": run_published_seagull,
    "Random search": run_random_search,
    "Attack corrected": partial(run_published_seagull, correct_attack=True),
    "Attack and migration corrected (implemented)": lambda *problem: seagull(*problem).fitness,
    "L-BFGS": lambda fitness, low, high, _: minimize(fitness, (low + high) / 2, bounds=np.c_[low, high]).fun,
}


def main():
    features_by_seed = [simulate_features(seed) for seed in SEEDS]
    for scaler in (scale, minmax_scale):
        scaled_features = [scaler(x) for x in features_by_seed]
        implemented_counts = [len(find_clusters(x, MIN_CLUSTER_SIZE).peak_indices) for x in scaled_features]
        print(f"Centres as published, {scaler.__name__}:", [count_published_centres(x) for x in scaled_features])
        print(f"Centres as implemented, {scaler.__name__}:", implemented_counts)

    routing_by_seed = [evaluate_routing(scale(x)) for x in features_by_seed]
    rows = []
    for name in routing_by_seed[0]:
        fractions = np.mean([routing[name] for routing in routing_by_seed], axis=0)
        rows.append([name, *(f"{fraction:.0%}" for fraction in fractions)])
    print_table(["Grade", "Routed to the correct subset", "No expert matches", "Matches after a 10 sd shift"], rows)

    losses = {name: [tune_gaussian_process(search, seed) for seed in SEEDS] for name, search in SEARCHES.items()}
    print_table(["Search", "Mean −log likelihood"], [[name, f"{np.mean(loss):.1f}"] for name, loss in losses.items()])


if __name__ == "__main__":
    main()
