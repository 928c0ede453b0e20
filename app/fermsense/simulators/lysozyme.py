"""A simulated 500 L fed-batch of marine lysozyme, with textbook kinetics. None of the constants is measured."""

from collections.abc import Mapping

import numpy as np

from fermsense.core.arrays import FloatArray
from fermsense.simulators.fermenter import ArraysByName, Fermenter, Tag, compute_monod_factor, solve_dissolved_oxygen

SENSORS = {
    "temperature": Tag("°C", 25, 30),
    "ph": Tag("pH", 6, 8),
    "do": Tag("%", 0, 100),
    "stirring": Tag("rpm", 200, 600),
    "air": Tag("L/min", 150, 400),
    "pressure": Tag("kPa", 20, 60),
    "feed": Tag("L/h", 0, 1.5),
    "co2": Tag("%", 0, 2),
}
ASSAYS = {"biomass": Tag("g/L", 0, 25), "substrate": Tag("g/L", 0, 35), "activity": Tag("%", 0, 100)}
INPUTS, TARGETS = list(SENSORS), list(ASSAYS)
UNITS = {name: tag.unit for name, tag in (SENSORS | ASSAYS).items()}

FEED_CONCENTRATION = 500.0  # g/L
FEED_LIMITS = (0.0, 1.5)  # L/h
KINETICS = {
    "inoculum": 0.5,  # g/L
    "adaptation": 0.35,  # 1/h: the rate at which the lag phase ends.
    "growth": 0.28,  # 1/h
    "substrate_half_saturation": 1.5,  # g/L
    "capacity": 26.0,  # g/L
    "death": 0.012,  # 1/h, at 40 h of age.
    "biomass_yield": 0.45,  # g/g
    "maintenance": 0.025,  # g/g/h
    "growth_associated_synthesis": 1.1,  # % per g/L grown
    "non_growth_synthesis": 0.3,  # % per g/L per h
    "repression": 12.0,  # g/L: the substrate that halves enzyme synthesis.
    "enzyme_decay": 0.018,  # 1/h, at 40 h of age.
    "oxygen_transfer": 150.0,  # kLa in 1/h, at 400 rpm and 300 L/min.
}
OXYGEN_HALF_SATURATION = 3.0  # %
OXYGEN_SOLUBILITY = 0.22  # mmol/L at 100%
DO_SET_POINT = 35.0  # %
STARVATION_HALF_SATURATION = 0.3  # g/L of substrate, for maintenance and enzyme synthesis.


def scheduled_feed(time_h: float) -> float:
    """Return the feed rate in L/h. It starts as the initial substrate is depleted, and decreases towards harvest."""
    return float(np.interp(time_h, [16, 20, 32, 50, 60], [0, 0.75, 0.75, 0.45, 0.3]))


class Plant(Fermenter):
    sensors, assays, kinetics = SENSORS, ASSAYS, KINETICS
    disturbances = ("cooling", "ph", "air", "pressure")
    duration_h = 60
    lab_times_h = range(1, 61)
    feed_limits = FEED_LIMITS

    def start(self) -> Mapping[str, FloatArray | float]:
        return {
            "biomass": self.parameters["inoculum"],
            "substrate": 32,
            "activity": 0,
            "volume": 300,
            "age": 0,
            "temperature": 27,
            "ph": 7.1,
            "stirring": 200,
        }

    def usual_feed(self) -> float:
        return scheduled_feed(self.time_h)

    def balances(self, state: ArraysByName, feed: FloatArray, drift: ArraysByName) -> tuple[ArraysByName, ArraysByName]:
        parameters = self.parameters
        biomass, substrate, activity = state["biomass"], state["substrate"], state["activity"]
        temperature, ph, stirring, age = state["temperature"], state["ph"], state["stirring"], state["age"]

        # Rates without oxygen limitation, in g/L/h.
        lag_factor = 1 - np.exp(-parameters["adaptation"] * age)
        environment_factor = np.exp(-(((temperature - 28) / 6) ** 2) - ((ph - 7) / 1.5) ** 2)
        substrate_factor = compute_monod_factor(substrate, parameters["substrate_half_saturation"])
        logistic_factor = np.maximum(1 - biomass / parameters["capacity"], 0)
        starvation_factor = compute_monod_factor(substrate, STARVATION_HALF_SATURATION)
        growth = parameters["growth"] * lag_factor * environment_factor * substrate_factor * logistic_factor * biomass
        uptake = growth / parameters["biomass_yield"] + parameters["maintenance"] * starvation_factor * biomass
        # Substrate has 33 mmol of carbon per gram and biomass 40. The rest leaves as CO2, using equimolar oxygen.
        respiration = 33.3 * uptake - 40 * growth

        air_flow = (150 + 0.6 * (stirring - 200)) * (1 + 0.02 * drift["air"])
        pressure = 30 + 15 * (air_flow / 300) ** 2 + 1.5 * drift["pressure"]
        oxygen_transfer = parameters["oxygen_transfer"] * (stirring / 400) ** 2 * np.sqrt(air_flow / 300)
        oxygen_demand = 100 * respiration / (oxygen_transfer * OXYGEN_SOLUBILITY)
        oxygen_saturation = 100 * (101.3 + pressure) / 135
        dissolved_oxygen = solve_dissolved_oxygen(oxygen_saturation, oxygen_demand, OXYGEN_HALF_SATURATION)
        oxygen_factor = compute_monod_factor(dissolved_oxygen, OXYGEN_HALF_SATURATION)
        growth, uptake, respiration = oxygen_factor * growth, oxygen_factor * uptake, oxygen_factor * respiration

        # Luedeking-Piret synthesis, repressed by substrate. Lysis and enzyme decay both accelerate with age.
        repression_factor = 1 - compute_monod_factor(substrate, parameters["repression"])
        non_growth_synthesis = parameters["non_growth_synthesis"] * oxygen_factor * biomass * repression_factor
        synthesis = parameters["growth_associated_synthesis"] * growth + non_growth_synthesis
        age_factor = (age / 40) ** 2
        lysis = parameters["death"] * age_factor * biomass
        decay_rate = parameters["enzyme_decay"] * age_factor

        dilution_rate = feed / state["volume"]
        stirring_set_point = np.clip(stirring + 3 * (DO_SET_POINT - dissolved_oxygen), 200, 600)
        derivatives = {
            "biomass": growth - lysis - dilution_rate * biomass,
            "substrate": dilution_rate * (FEED_CONCENTRATION - substrate) - uptake,
            "activity": synthesis * starvation_factor - (decay_rate + dilution_rate) * activity,
            "volume": feed,
            "age": np.ones_like(age),
            # Proportional control leaves an offset: heat raises the temperature, acids lower the pH, lysis raises it.
            "temperature": 2 * (27 + 0.2 * drift["cooling"] - temperature) + 0.06 * respiration,
            "ph": 0.4 * (7.1 + 0.05 * drift["ph"] - ph) - 0.08 * uptake + 0.4 * lysis,
            "stirring": 2 * (stirring_set_point - stirring),
        }
        co2 = 0.04 + 100 * 0.0245 * respiration * state["volume"] / (60 * air_flow)  # 1 mmol of gas is 0.0245 L.
        return derivatives, {"do": dissolved_oxygen, "air": air_flow, "pressure": pressure, "co2": co2}
