"""Respiration rates from the off-gas, by the inert-gas balance: nitrogen and argon leave at the rate they enter.

`o2` and `co2` are the off-gas fractions, and `o2_in` and `co2_in` the inlet's, in percent by volume of dry gas.
`air_flow` is the inlet flow in normal litres per minute, and `volume` is the broth's in litres.
"""

import numpy as np

from fermsense.core.arrays import FloatArray

AIR_O2_PERCENT, AIR_CO2_PERCENT = 20.95, 0.04
MOLAR_VOLUME_L = 22.414
"""Of an ideal gas at 0 °C and 101.325 kPa."""

type Operand = FloatArray | float


def compute_our(
    o2: Operand,
    co2: Operand,
    air_flow: Operand,
    volume: Operand,
    o2_in: Operand = AIR_O2_PERCENT,
    co2_in: Operand = AIR_CO2_PERCENT,
) -> Operand:
    """Return the oxygen uptake rate in mmol/L/h."""
    return _compute_inlet_rate(air_flow, volume) * (o2_in - o2 * _compute_flow_ratio(o2, co2, o2_in, co2_in)) / 100


def compute_cer(
    o2: Operand,
    co2: Operand,
    air_flow: Operand,
    volume: Operand,
    o2_in: Operand = AIR_O2_PERCENT,
    co2_in: Operand = AIR_CO2_PERCENT,
) -> Operand:
    """Return the carbon dioxide evolution rate in mmol/L/h."""
    return _compute_inlet_rate(air_flow, volume) * (co2 * _compute_flow_ratio(o2, co2, o2_in, co2_in) - co2_in) / 100


def compute_rq(
    o2: Operand, co2: Operand, o2_in: Operand = AIR_O2_PERCENT, co2_in: Operand = AIR_CO2_PERCENT
) -> Operand:
    """Return the respiratory quotient, CER / OUR, in which the air flow and the volume cancel."""
    flow_ratio = _compute_flow_ratio(o2, co2, o2_in, co2_in)
    return (co2 * flow_ratio - co2_in) / (o2_in - o2 * flow_ratio)


def _compute_inlet_rate(air_flow: Operand, volume: Operand) -> Operand:
    """Return the inlet gas flow in mmol per litre of broth and hour."""
    return air_flow * 60 * 1000 / MOLAR_VOLUME_L / volume


def _compute_flow_ratio(o2: Operand, co2: Operand, o2_in: Operand, co2_in: Operand) -> FloatArray:
    """Return the outlet flow divided by the inlet flow, or NaN unless both contain inert gas."""
    inert_in, inert_out = 100 - o2_in - co2_in, 100 - o2 - co2
    return np.where((inert_in > 0) & (inert_out > 0), np.divide(inert_in, inert_out), np.nan)
