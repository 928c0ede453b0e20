"""The base class of the simulated processes: variation between batches, measurement noise and time stepping."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fermsense.core.arrays import FloatArray

type ArraysByName = dict[str, FloatArray]
"""A [batches] array for each named quantity."""

PARAMETER_LOG_STD = 0.10  # Between batches, of each kinetic parameter and the inoculum.
SENSOR_NOISE = 0.01  # As a fraction of the range.
ASSAY_RELATIVE_NOISE, ASSAY_NOISE_FLOOR = 0.02, 0.005  # As fractions of the value and of the range.
STEP_H = 0.25
SUBSTEP_COUNT = 10  # Euler steps in each step.
LAB_DELAY_H = 1.0
DRIFT_TIME_CONSTANT_H = 4.0


class Tag(NamedTuple):
    """A measured quantity. Its range, `low` to `high`, sets its noise and does not limit its value."""

    unit: str
    low: float
    high: float

    def compute_sensor_std(self) -> float:
        """Return the standard deviation of a reading's noise."""
        return SENSOR_NOISE * (self.high - self.low)

    def compute_assay_std(self, true_value: FloatArray) -> FloatArray:
        """Return the standard deviation of a lab result's noise."""
        return ASSAY_RELATIVE_NOISE * true_value + ASSAY_NOISE_FLOOR * (self.high - self.low)


class Fermenter(ABC):
    """Simulated batches that run in parallel from inoculation, in steps of `STEP_H` hours.

    A batch's kinetics, disturbances and noise depend only on the seed and its index, so two plants with the same seed
    differ only in their feed.
    """

    sensors: ClassVar[Mapping[str, Tag]]
    assays: ClassVar[Mapping[str, Tag]]
    kinetics: ClassVar[Mapping[str, float]]
    """The nominal value of each parameter that varies between batches."""
    disturbances: ClassVar[tuple[str, ...]]
    duration_h: ClassVar[float]
    lab_times_h: ClassVar[range]
    feed_limits: ClassVar[tuple[float, float]]

    def __init__(self, batches: int = 1, seed: int = 0) -> None:
        batch_rngs = np.random.default_rng(seed).spawn(batches)

        def draw_normal(*shape: int) -> FloatArray:
            """Return standard normal values, [*shape, batches]."""
            return np.stack([rng.standard_normal(shape) for rng in batch_rngs], axis=-1)

        row_count = round(self.duration_h / STEP_H) + 1
        self.batch_count = batches
        self.parameters: ArraysByName = {
            name: nominal * np.exp(PARAMETER_LOG_STD * draw_normal()) for name, nominal in self.kinetics.items()
        }
        self._noise = {name: draw_normal(row_count) for name in (*self.sensors, *self.assays)}
        self._drift = {name: _filter_noise(draw_normal(row_count)) for name in self.disturbances}
        self._step_index = 0
        self._lab_results_by_time: dict[float, ArraysByName] = {}
        self._feed_rate = np.zeros(batches)
        self._state = {name: np.full(batches, value, dtype=float) for name, value in self.start().items()}

    @property
    def time_h(self) -> float:
        return self._step_index * STEP_H

    @property
    def finished(self) -> bool:
        return self.time_h >= self.duration_h

    @property
    def lab_due(self) -> bool:
        return self.time_h in self.lab_times_h

    def truth(self) -> ArraysByName:
        """Return the true value of every sensor and assay. `feed` is the rate over the last step."""
        _, algebraic_values = self._evaluate_balances()
        values = self._state | algebraic_values | {"feed": self._feed_rate}
        return {name: values[name].copy() for name in (*self.sensors, *self.assays)}

    def readings(self) -> ArraysByName:
        """Return the current sensor readings, with noise."""
        truth = self.truth()
        return {
            name: self._add_noise(name, truth[name], tag.compute_sensor_std()) for name, tag in self.sensors.items()
        }

    def lab_results(self) -> ArraysByName:
        """Return the lab results of a sample drawn now, with noise."""
        return {
            name: self._add_noise(name, self._state[name], tag.compute_assay_std(self._state[name]))
            for name, tag in self.assays.items()
        }

    def reported(self) -> dict[float, ArraysByName]:
        """Return the scheduled lab results that are at least `LAB_DELAY_H` old, by sampling time."""
        return {
            sampled_h: results
            for sampled_h, results in self._lab_results_by_time.items()
            if sampled_h + LAB_DELAY_H <= self.time_h
        }

    def step(self, feed: ArrayLike | None = None) -> None:
        """Advance by `STEP_H` at the rate `feed` in L/h, a scalar or [batches], clipped to `feed_limits`.

        The default rate is `usual_feed()`.
        """
        if self.finished:
            raise ValueError(f"The simulated batch ended at {self.duration_h:g} h.")
        feed_rate = np.asarray(self.usual_feed() if feed is None else feed, dtype=float)
        feed_rate = np.broadcast_to(feed_rate, self.batch_count)
        if np.isnan(feed_rate).any():
            raise ValueError(f"feed must be a rate in L/h, got {feed!r}, which is not a number.")
        if self.lab_due:
            self._lab_results_by_time[self.time_h] = self.lab_results()
        self._feed_rate = np.clip(feed_rate, *self.feed_limits)
        for _ in range(SUBSTEP_COUNT):
            derivatives, _ = self._evaluate_balances()
            for name, derivative in derivatives.items():
                self._state[name] = np.maximum(self._state[name] + derivative * (STEP_H / SUBSTEP_COUNT), 0)
        self._step_index += 1

    @abstractmethod
    def start(self) -> Mapping[str, FloatArray | float]:
        """Return the state at inoculation."""

    @abstractmethod
    def usual_feed(self) -> FloatArray | float:
        """Return the default feed rate for the next step, in L/h."""

    @abstractmethod
    def balances(self, state: ArraysByName, feed: FloatArray, drift: ArraysByName) -> tuple[ArraysByName, ArraysByName]:
        """Return each state's derivative per hour, and the algebraic (quasi-steady) quantities.

        `feed` is in L/h. `drift` has the current value of each of `disturbances`, with unit variance.
        """

    def _evaluate_balances(self) -> tuple[ArraysByName, ArraysByName]:
        drift = {name: series[self._step_index] for name, series in self._drift.items()}
        return self.balances(self._state, self._feed_rate, drift)

    def _add_noise(self, name: str, true_value: FloatArray, noise_std: FloatArray | float) -> FloatArray:
        """Return the measurement of `true_value`, which is never negative and has three decimals."""
        measured: FloatArray = np.maximum(true_value + noise_std * self._noise[name][self._step_index], 0).round(3)
        return measured


def compute_monod_factor(concentration: FloatArray, half_saturation: FloatArray | float) -> FloatArray:
    """Return a reaction's rate as a fraction of its maximum, by Monod kinetics."""
    return concentration / (concentration + half_saturation)


def solve_dissolved_oxygen(saturation: FloatArray | float, demand: FloatArray, half_saturation: float) -> FloatArray:
    """Return the level C at which transfer equals uptake: `saturation` − C = `demand` · C / (C + `half_saturation`).

    All values are in % of air saturation.
    """
    surplus = saturation - demand - half_saturation
    dissolved_oxygen: FloatArray = (surplus + np.sqrt(surplus**2 + 4 * half_saturation * saturation)) / 2
    return dissolved_oxygen


def _filter_noise(noise: FloatArray) -> FloatArray:
    """Convert white `noise`, [steps, batches], in place to a first-order autoregressive drift of the same variance."""
    correlation = np.exp(-STEP_H / DRIFT_TIME_CONSTANT_H)
    for row in range(1, len(noise)):
        noise[row] = correlation * noise[row - 1] + np.sqrt(1 - correlation**2) * noise[row]
    return noise
