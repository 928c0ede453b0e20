"""Computes the figures and chart data of the training report's section on one target."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from fermsense.model.model import Model
from fermsense.model.summary import ErrorMetrics, ExcludedLabResult, HeldOutBatch, TargetDiagnostics
from fermsense.training.dataset.lab_screening import group_excluded_results
from fermsense.web.residuals import OutlierBatch, Residuals, find_outlier_batches

type ChartData = dict[str, Any]
"""The argument of a figure builder in static/figures.js."""

X_AXIS_PADDING = 0.02
Y_AXIS_PADDING = 0.08
"""Both are fractions of the data's range."""


class OutlierResult(NamedTuple):
    """A lab result that training used, although it is far from its held-out estimate."""

    batch: str
    time_h: float
    lab: float
    estimate: float


class BatchFigure(NamedTuple):
    name: str
    errors: ErrorMetrics
    chart: ChartData


@dataclass(frozen=True)
class TargetSection:
    name: str
    unit: str
    method: str
    range_width: float
    """The difference between the largest and smallest lab results in training."""
    diagnostics: TargetDiagnostics
    scatter_chart: ChartData
    batches: list[BatchFigure]
    outlier_batches: dict[str, OutlierBatch]
    outlier_results: list[OutlierResult]
    excluded_groups: list[list[ExcludedLabResult]]
    """The lab results that training excluded, grouped by batch."""
    importance: dict[str, float]
    """By input, in descending order."""

    @property
    def warning_count(self) -> int:
        return len(self.outlier_batches) + len(self.outlier_results) + len(self.excluded_groups)


def build_target_section(model: Model, target: str) -> TargetSection:
    diagnostics = model.diagnostics.targets[target]
    unit = model.units.get(target, "")
    low, high = model.summary.ranges[target]
    batches = [Residuals.from_held_out(held_out) for held_out in diagnostics.held_out]
    excluded_results = [result for result in model.diagnostics.typos if result.target == target]

    # All batches share their axes, so that the charts are comparable.
    x_range = (0.0, (1 + X_AXIS_PADDING) * max(held_out.time_h[-1] for held_out in diagnostics.held_out))
    y_range = _compute_y_range(batches)
    batch_figures = [
        _build_batch_figure(held_out, residuals, x_range, y_range)
        for held_out, residuals in zip(diagnostics.held_out, batches, strict=True)
    ]
    return TargetSection(
        name=target,
        unit=unit,
        method=model.summary.method,
        range_width=high - low,
        diagnostics=diagnostics,
        scatter_chart=_build_scatter_chart(batches, unit),
        batches=batch_figures,
        outlier_batches={outlier.batch: outlier for outlier in find_outlier_batches(batches)},
        outlier_results=[result for residuals in batches for result in _list_outlier_results(residuals)],
        excluded_groups=group_excluded_results(excluded_results),
        importance=dict(sorted(diagnostics.importance.items(), key=itemgetter(1), reverse=True)),
    )


def _compute_y_range(batches: Sequence[Residuals]) -> tuple[float, float]:
    """Return a range that covers all estimates, the lab results except outliers, and 90% of the interval bounds."""
    bounds = np.concatenate([np.r_[batch.low, batch.high] for batch in batches])
    estimates = [batch.estimate for batch in batches]
    inliers = [batch.lab[~batch.detect_outliers()] for batch in batches]
    values = np.concatenate([np.quantile(bounds, [0.05, 0.95]), *estimates, *inliers])
    padding = Y_AXIS_PADDING * (np.ptp(values) or 1)
    return float(values.min() - padding), float(values.max() + padding)


def _build_batch_figure(
    held_out: HeldOutBatch, residuals: Residuals, x_range: tuple[float, float], y_range: tuple[float, float]
) -> BatchFigure:
    """Return one batch's errors and chart. The chart has a separate y range if a lab result is outside `y_range`."""
    time_h, lab = residuals.time_h, residuals.lab
    is_outlier = residuals.detect_outliers()
    is_in_range = (y_range[0] <= lab) & (lab <= y_range[1])
    chart = {
        "curve": {"time_h": held_out.time_h} | held_out.estimates["sensors"].model_dump(),
        "feedbackCurve": {"time_h": held_out.time_h, "value": held_out.estimates["labs"].value},
        "labResults": {"time_h": time_h.tolist(), "value": lab.tolist()},
        "outliers": {"time_h": time_h[is_outlier].tolist(), "value": lab[is_outlier].tolist()},
        "xRange": x_range,
        "yRange": y_range if is_in_range.all() else None,
    }
    errors = ErrorMetrics.from_predictions(lab, residuals.estimate, residuals.low, residuals.high)
    return BatchFigure(held_out.batch, errors, chart)


def _build_scatter_chart(batches: Sequence[Residuals], unit: str) -> ChartData:
    """Return the points of the parity and residual plots, one for each lab result."""
    return {
        "batch": [batch.batch for batch in batches for _ in batch.lab],
        "time_h": np.concatenate([batch.time_h for batch in batches]).tolist(),
        "lab": np.concatenate([batch.lab for batch in batches]).tolist(),
        "estimate": np.concatenate([batch.estimate for batch in batches]).tolist(),
        "isOutlier": np.concatenate([batch.detect_outliers() for batch in batches]).tolist(),
        "unitSuffix": f" ({unit})" if unit else "",
    }


def _list_outlier_results(residuals: Residuals) -> list[OutlierResult]:
    rows = np.column_stack([residuals.time_h, residuals.lab, residuals.estimate])
    return [OutlierResult(residuals.batch, *row) for row in rows[residuals.detect_outliers()].tolist()]
