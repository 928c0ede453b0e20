"""A simulated 5,000 L glutamate fed-batch. Its textbook kinetics are scaled to the paper's time course."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from fermsense.core.arrays import FloatArray
from fermsense.simulators.fermenter import ArraysByName, Fermenter, Tag, compute_monod_factor, solve_dissolved_oxygen

SENSORS = {"do": Tag("%", 0, 100), "feed": Tag("L/h", 0, 80), "volume": Tag("L", 3000, 4000)}
ASSAYS = {"glutamate": Tag("g/L", 0, 75), "sugar": Tag("g/L", 0, 85), "biomass": Tag("g/L", 0, 18)}
INPUTS, TARGETS = list(SENSORS), list(ASSAYS)
UNITS = {name: tag.unit for name, tag in (SENSORS | ASSAYS).items()}

FEED_CONCENTRATION = 600.0  # g/L
FEED_LIMITS = (0.0, 80.0)  # L/h
SUGAR_SET_POINT = 20.0  # g/L
FEED_START_H = 9.5
CORRECTION_TIME_H = 4
KINETICS = {
    "inoculum": 1.0,  # g/L
    "adaptation": 1.5,  # 1/h: the rate at which the lag phase ends.
    "growth": 0.87,  # 1/h
    "sugar_half_saturation": 1.0,  # g/L
    "capacity": 15.0,  # g/L: the biomass that the medium's biotin allows, in the initial volume.
    "death": 0.004,  # 1/h
    "biomass_yield": 0.55,  # g/g
    "production": 0.6,  # g/g/h
    "glutamate_yield": 0.65,  # g/g
    "maintenance": 0.05,  # g/g/h
    "oxygen_transfer": 550.0,  # kLa in 1/h
}
MAX_GLUTAMATE = 75.0  # g/L: production stops here. It is fixed, because the paper's batches all reach one plateau.
INITIAL_VOLUME = 3000.0  # L
OXYGEN_HALF_SATURATION = 3.0  # %
OXYGEN_SOLUBILITY = 0.25  # mmol/L at 100%


def scheduled_feed(time_h: float) -> float:
    """Return the feed rate in L/h that holds the nominal batch's sugar near its set point."""
    return float(np.interp(time_h, [FEED_START_H, 14, 22, 30, 38], [45, 39, 20, 10, 6], left=0))


def compute_corrected_feed(time_h: float, lab_sugar: ArrayLike) -> FloatArray:
    """Return the operator's feed rate in L/h: the schedule, corrected in proportion to the error of `lab_sugar`."""
    sugar_error = SUGAR_SET_POINT - np.asarray(lab_sugar, dtype=float)
    correction = sugar_error * INITIAL_VOLUME / FEED_CONCENTRATION / CORRECTION_TIME_H
    feed_rate: FloatArray = np.clip(scheduled_feed(time_h) + correction, *FEED_LIMITS)
    return feed_rate * (time_h >= FEED_START_H)


class Plant(Fermenter):
    sensors, assays, kinetics = SENSORS, ASSAYS, KINETICS
    disturbances = ("aeration",)
    duration_h = 38
    lab_times_h = range(0, 39, 2)
    feed_limits = FEED_LIMITS

    def start(self) -> Mapping[str, FloatArray | float]:
        inoculum = self.parameters["inoculum"]
        return {
            "glutamate": 0,
            "sugar": 85,
            "biomass": inoculum,
            "cumulative_biomass": inoculum,
            "volume": INITIAL_VOLUME,
            "age": 0,
        }

    def usual_feed(self) -> FloatArray:
        results_by_time = self.reported()
        last_sugar = results_by_time[max(results_by_time)]["sugar"] if results_by_time else SUGAR_SET_POINT
        return compute_corrected_feed(self.time_h, last_sugar)

    def balances(self, state: ArraysByName, feed: FloatArray, drift: ArraysByName) -> tuple[ArraysByName, ArraysByName]:
        parameters = self.parameters
        glutamate, sugar, biomass, volume = state["glutamate"], state["sugar"], state["biomass"], state["volume"]

        # Rates without oxygen limitation, in g/L/h. As biotin is depleted, growth stops and excretion starts.
        active_biomass = compute_monod_factor(sugar, parameters["sugar_half_saturation"]) * biomass
        biotin_depletion = state["cumulative_biomass"] / parameters["capacity"]
        lag_factor = 1 - np.exp(-parameters["adaptation"] * state["age"])
        inhibition_factor = np.maximum(1 - (glutamate / MAX_GLUTAMATE) ** 2, 0)
        growth = parameters["growth"] * lag_factor * (1 - biotin_depletion) * active_biomass
        production = parameters["production"] * biotin_depletion**2 * inhibition_factor * active_biomass
        maintenance = parameters["maintenance"] * active_biomass
        uptake = growth / parameters["biomass_yield"] + production / parameters["glutamate_yield"] + maintenance
        # Oxidising 1 g of sugar takes 33 mmol of oxygen, less the oxygen demand of the biomass and glutamate formed.
        respiration = np.maximum(33.3 * uptake - 42 * growth - 30.6 * production, 0)

        oxygen_transfer = parameters["oxygen_transfer"] * (1 + 0.03 * drift["aeration"])
        oxygen_demand = 100 * respiration / (oxygen_transfer * OXYGEN_SOLUBILITY)
        dissolved_oxygen = solve_dissolved_oxygen(100, oxygen_demand, OXYGEN_HALF_SATURATION)
        oxygen_factor = compute_monod_factor(dissolved_oxygen, OXYGEN_HALF_SATURATION)

        dilution_rate = feed / volume
        derivatives = {
            "glutamate": oxygen_factor * production - dilution_rate * glutamate,
            "sugar": dilution_rate * (FEED_CONCENTRATION - sugar) - oxygen_factor * uptake,
            "biomass": oxygen_factor * growth - (parameters["death"] + dilution_rate) * biomass,
            "cumulative_biomass": oxygen_factor * growth * volume / INITIAL_VOLUME,
            "volume": feed,
            "age": np.ones_like(volume),
        }
        return derivatives, {"do": dissolved_oxygen}
