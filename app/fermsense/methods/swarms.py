"""Box-constrained minimisation by the papers' metaheuristics: seagull optimisation (ISOA) and particle swarm (IPSO).

Search a scale or a variance by its logarithm. docs/papers.md lists the corrections and compares the variants.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from fermsense.core.arrays import FloatArray

type FitnessFunction = Callable[[FloatArray], float]

# u and v of the spiral r = u·exp(vθ). With the published u = v = 1, nearly every step leaves the bounds.
SPIRAL_RADIUS = 0.3
SPIRAL_GROWTH = 0.1
# w, and c₁ = c₂, of the velocity update.
INERTIA = 0.6
ACCELERATION = 1.7
MAX_SPEED = 0.2
"""Per round, as a fraction of the range between the bounds."""
CONVERGENCE_FRACTION = 0.01
"""The swarm has converged when its spread in fitness is this fraction of the initial spread."""


@dataclass(frozen=True)
class SearchResult:
    position: FloatArray
    fitness: float
    history: FloatArray
    """[rounds + 1]: the best fitness initially and after each round."""


class SearchAlgorithm(Protocol):
    """Minimises `fitness` between the bounds `low` and `high` [dimensions], with a population of `size`.

    It calls `fitness` at most `size` × (`rounds` + 1) times, always within the bounds. NaN counts as infinity.
    """

    def __call__(
        self,
        fitness: FitnessFunction,
        low: FloatArray,
        high: FloatArray,
        rng: np.random.Generator,
        *,
        size: int = ...,
        rounds: int = ...,
        improved: bool = ...,
    ) -> SearchResult: ...


class _SearchTracker:
    """Evaluates positions in the unit cube, and records the best."""

    def __init__(self, fitness: FitnessFunction, low: FloatArray, high: FloatArray) -> None:
        self.fitness, self.low, self.high = fitness, low, high
        self.best_position = np.full(len(low), 0.5)
        self.best_fitness = np.inf
        self.history: list[float] = []

    def evaluate_positions(self, positions: FloatArray) -> FloatArray:
        """Return the fitness [size] of `positions` [size, dimensions]."""
        scores = np.array([self.fitness(position) for position in self._scale_to_bounds(positions)], dtype=float)
        scores[np.isnan(scores)] = np.inf
        if scores.min() < self.best_fitness:
            self.best_position = positions[scores.argmin()].copy()
            self.best_fitness = float(scores.min())
        self.history.append(self.best_fitness)
        return scores

    def get_result(self) -> SearchResult:
        return SearchResult(self._scale_to_bounds(self.best_position), self.best_fitness, np.array(self.history))

    def _scale_to_bounds(self, positions: FloatArray) -> FloatArray:
        return np.minimum(self.low + positions * (self.high - self.low), self.high)


def seagull(
    fitness: FitnessFunction,
    low: FloatArray,
    high: FloatArray,
    rng: np.random.Generator,
    *,
    size: int = 20,
    rounds: int = 50,
    improved: bool = True,
) -> SearchResult:
    """Minimise `fitness` by the lysozyme paper's algorithm 1. `SearchAlgorithm` describes the arguments.

    The step weight A decreases from 2 along a tangent if `improved` (eq. 4), and otherwise linearly.
    """
    tracker = _SearchTracker(fitness, low, high)
    positions = rng.random((size, len(low)))
    tracker.evaluate_positions(positions)
    for remaining_fraction in 1 - np.arange(rounds) / rounds:
        step_weight = 2 * (np.tan(remaining_fraction * np.pi / 4) if improved else remaining_fraction)
        # Migration: the distance is |Cs + 2A²·rand·(best − position)|. Cs is A times the side of the unit cube,
        # because the published A·position would stall near the origin.
        attraction = 2 * step_weight**2 * rng.random((size, 1)) * (tracker.best_position - positions)
        distance = np.abs(step_weight + attraction)
        # Attack: the product of the coordinates of the spiral point (r·cos θ, r·sin θ, r·θ).
        angle = rng.uniform(0, 2 * np.pi, positions.shape)
        radius = SPIRAL_RADIUS * np.exp(SPIRAL_GROWTH * angle)
        spiral = radius**3 * np.cos(angle) * np.sin(angle) * angle
        positions = np.clip(tracker.best_position + distance * spiral, 0, 1)
        tracker.evaluate_positions(positions)
    return tracker.get_result()


def particles(
    fitness: FitnessFunction,
    low: FloatArray,
    high: FloatArray,
    rng: np.random.Generator,
    *,
    size: int = 20,
    rounds: int = 50,
    improved: bool = True,
) -> SearchResult:
    """Minimise `fitness` by the glutamate paper's particle swarm. `SearchAlgorithm` describes the arguments.

    If `improved`, a swarm that has converged restarts from chaotic positions and retains only its global best.
    """
    tracker = _SearchTracker(fitness, low, high)
    positions = rng.random((size, len(low)))
    velocities = rng.uniform(-MAX_SPEED, MAX_SPEED, positions.shape)
    scores = tracker.evaluate_positions(positions)
    personal_best, personal_best_scores = positions, scores
    finite_scores = scores[np.isfinite(scores)]
    initial_spread = np.median(finite_scores) - finite_scores.min() if len(finite_scores) else 0.0
    for _ in range(rounds):
        if improved and _has_converged(scores, tolerance=CONVERGENCE_FRACTION * initial_spread):
            positions, chaotic_values = _apply_logistic_map(rng.random((2, *positions.shape)))
            velocities = MAX_SPEED * (2 * chaotic_values - 1)
            personal_best, personal_best_scores = positions, np.full(size, np.inf)
        else:
            # v ← w·v + c₁r₁(personal best − x) + c₂r₂(global best − x)
            cognitive_gain, social_gain = ACCELERATION * rng.random((2, *positions.shape))
            cognitive_term = cognitive_gain * (personal_best - positions)
            social_term = social_gain * (tracker.best_position - positions)
            velocities = np.clip(INERTIA * velocities + cognitive_term + social_term, -MAX_SPEED, MAX_SPEED)
            positions = np.clip(positions + velocities, 0, 1)
        scores = tracker.evaluate_positions(positions)
        personal_best = np.where((scores < personal_best_scores)[:, None], positions, personal_best)
        personal_best_scores = np.minimum(scores, personal_best_scores)
    return tracker.get_result()


def _has_converged(scores: FloatArray, tolerance: float) -> bool:
    """The paper's test Σ((f − mean f) / F)² < 1, with f in units of `tolerance` to make it scale-invariant.

    F = max(1, max |f − mean f|) can be omitted: whenever it exceeds 1, so does the sum.
    """
    return bool(np.isfinite(scores).all() and np.linalg.norm(scores - scores.mean()) <= tolerance)


def _apply_logistic_map(values: FloatArray) -> FloatArray:
    """Return 4z(1 − z). Pass new random values each time: iteration can reach the fixed points 0 and 0.75."""
    return 4 * values * (1 - values)
