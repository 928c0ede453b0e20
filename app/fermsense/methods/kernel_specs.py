"""The kernel structure of each `grey-gp` expert. docs/methods.md explains the choices."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from fermsense.methods.experts.likelihood import FixedMaternTerm, KernelTerm, LinearTerm, MaternTerm
from fermsense.methods.feature_layout import INTERCEPT_COLUMN, SQRT_TIME_COLUMN, TIME_COLUMN, FeatureLayout

AVERAGE_BATCH_TERMS: list[KernelTerm] = [
    LinearTerm(np.c_[INTERCEPT_COLUMN, SQRT_TIME_COLUMN], variance=2.0),
    FixedMaternTerm(SQRT_TIME_COLUMN.item(), length_scale=2.0, variance=0.5),
    FixedMaternTerm(SQRT_TIME_COLUMN.item(), length_scale=0.6, variance=0.05),
]
"""The mean trajectory, which every expert includes: a linear trend, a slow term and a fast term in √age."""


@dataclass(frozen=True)
class KernelSpec:
    name: str
    build_terms: Callable[[FeatureLayout], list[KernelTerm]]
    """Returns the terms in addition to `AVERAGE_BATCH_TERMS`."""
    needs_history: bool = False
    uses_sqrt_link: bool = False
    has_smooth_drift: bool = False
    """The drift has a smooth term, which extrapolates a trend in the batch's lab results."""
    scales_drift_by_age: bool = False
    """The drift is largest at the ages where the training batches differed most."""


def _build_reading_terms(layout: FeatureLayout) -> list[KernelTerm]:
    return [MaternTerm(np.r_[TIME_COLUMN, layout.reading_columns])]


def _build_history_terms(layout: FeatureLayout) -> list[KernelTerm]:
    columns = np.r_[SQRT_TIME_COLUMN, layout.reading_columns, layout.integral_columns, layout.moving_average_columns]
    return [MaternTerm(columns)]


def _build_mass_balance_terms(layout: FeatureLayout) -> list[KernelTerm]:
    return [
        LinearTerm(layout.rate_columns, variance=0.1),
        LinearTerm(layout.moving_average_columns[None], variance=0.05),
    ]


def _build_changing_balance_terms(layout: FeatureLayout) -> list[KernelTerm]:
    return [
        LinearTerm(np.c_[layout.rate_columns, layout.trend_columns], variance=0.1),
        LinearTerm(layout.moving_average_columns[None], variance=0.05),
    ]


WHOLE_PROCESS_SPEC = KernelSpec("whole process", _build_reading_terms)
PHASE_SPEC = replace(WHOLE_PROCESS_SPEC, uses_sqrt_link=True, scales_drift_by_age=True)
KERNEL_SPECS = (
    WHOLE_PROCESS_SPEC,
    KernelSpec("average batch", lambda _: [], has_smooth_drift=True, scales_drift_by_age=True),
    KernelSpec("batch history", _build_history_terms, needs_history=True, uses_sqrt_link=True, has_smooth_drift=True),
    KernelSpec("mass balance", _build_mass_balance_terms, needs_history=True),
    KernelSpec("changing balance", _build_changing_balance_terms, needs_history=True, has_smooth_drift=True),
)
