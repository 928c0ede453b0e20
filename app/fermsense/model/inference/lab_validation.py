"""Checks each lab result against its target's bounds and the training batches' envelope near its age."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fermsense.core.arrays import BoolArray, FloatArray, IntArray
from fermsense.model.summary import ModelSummary, TrainingDiagnostics

SLIP_FACTOR = 5.0
"""Separates a real difference between campaigns (up to 3 times) from a shifted decimal point (10 times)."""
CAMPAIGN_FACTOR = 3.0
"""A result within this factor of the training batches at any nearby age is plausible."""
PEAK_MARGIN = 1.5
"""A target that was high at an earlier age, such as a substrate, may return to this multiple of its training peak."""
AGE_WINDOW = 0.1
"""How far a batch may lead or lag the training batches, as a fraction of their duration."""
NOISE_FRACTION, MIN_NOISE_FRACTION = 0.1, 0.005
"""The largest assay error, as a fraction of the target's peak: where the target is near a bound, and elsewhere."""
TYPICAL_NOISE_FRACTION = 0.02
MAX_AGE_FACTOR = 2.0
"""A sampling time is impossible beyond this multiple of both the last reading's age and the training duration."""
SENTINELS = (*(10.0**digits - step for digits in range(3, 10) for step in (1, 0.1, 0.01)), 32767, 32768, 65535)
MIN_OVERFLOW_SENTINEL = 1e20
MAX_MAGNITUDE = 1e100
"""Values are limited to this magnitude before arithmetic, so that their squares do not overflow."""


class LabIssue(IntEnum):
    """Why a lab result is invalid. Where several apply, the highest is reported."""

    NONE = 0
    TOO_SMALL = 1
    TOO_LARGE = 2
    OUT_OF_BOUNDS = 3
    SENTINEL = 4
    IMPOSSIBLE_TIME = 5


ISSUE_DESCRIPTIONS = {
    LabIssue.NONE: "is valid",
    LabIssue.TOO_SMALL: "is far below the training batches at that age: check its unit and decimal point",
    LabIssue.TOO_LARGE: "is far above the training batches at that age: check its unit and decimal point",
    LabIssue.OUT_OF_BOUNDS: "is outside the target's bounds by more than assay noise",
    LabIssue.SENTINEL: "is a sentinel value that stands for a missing result",
    LabIssue.IMPOSSIBLE_TIME: "has a sampling time far from the batch's readings",
}


@dataclass(frozen=True)
class LabValidator:
    """Stateless: a result's issue depends on no other result. The limits are [ages, targets], in the targets' units."""

    targets: Sequence[str]
    ages_h: FloatArray
    lower_bound: FloatArray
    upper_bound: FloatArray
    """The bounds, widened by assay noise."""
    max_magnitude: FloatArray
    min_value: FloatArray
    """Zero where the target may have run out."""
    typical_range: FloatArray
    """[(min, max), ages, targets]: within `SLIP_FACTOR` or assay noise of the envelope at exactly that age."""
    training_range: FloatArray
    """[(min, max), targets]."""

    @classmethod
    def from_envelope(
        cls,
        targets: Sequence[str],
        ages_h: FloatArray,
        low: FloatArray,
        high: FloatArray,
        training_range: FloatArray,
        bounds: FloatArray,
    ) -> Self:
        """`low` and `high` are [ages, targets] at evenly spaced `ages_h`. The last two are [(min, max), targets]."""
        radius = round(AGE_WINDOW * len(ages_h))
        local_low, local_high = _slide_window(low, radius).min(axis=-1), _slide_window(high, radius).max(axis=-1)
        peak = abs(training_range).max(axis=0)
        noise = NOISE_FRACTION * peak

        # The largest valid magnitude is the most permissive of four limits.
        local_magnitude = np.maximum(abs(local_low), abs(local_high))
        slip_limit = SLIP_FACTOR * np.maximum(abs(low), abs(high))
        campaign_limit = CAMPAIGN_FACTOR * local_magnitude
        recovery_limit = np.minimum(np.maximum.accumulate(campaign_limit), PEAK_MARGIN * peak)
        max_magnitude = np.maximum(np.maximum(slip_limit, campaign_limit), np.maximum(recovery_limit, noise))

        # Only a target that accumulates, or one whose batch has just started, cannot have run out.
        is_accumulating = local_low > PEAK_MARGIN * high[0]
        is_early = (np.arange(len(ages_h)) <= radius // 2)[:, None]
        has_minimum = (is_accumulating | is_early) & (bounds[0] >= 0) & (low > TYPICAL_NOISE_FRACTION * peak)
        min_value = np.where(has_minimum, np.minimum(low / SLIP_FACTOR, local_low / CAMPAIGN_FACTOR), 0.0)

        # Assay noise carries a result past a bound only at the ages at which the target is near that bound.
        min_noise = MIN_NOISE_FRACTION * peak
        lower_bound = bounds[0] - np.clip(noise - 2 * (local_low - bounds[0]), min_noise, noise)
        upper_bound = bounds[1] + np.clip(noise - 2 * (bounds[1] - local_high), min_noise, noise)

        typical_noise = TYPICAL_NOISE_FRACTION * peak
        typical_low = np.minimum(low / SLIP_FACTOR, low - typical_noise)
        typical_high = np.maximum(high * SLIP_FACTOR, high + typical_noise)
        typical_range = np.array([typical_low, typical_high])
        return cls(targets, ages_h, lower_bound, upper_bound, max_magnitude, min_value, typical_range, training_range)

    @classmethod
    def from_training(cls, summary: ModelSummary, diagnostics: TrainingDiagnostics, bounds: FloatArray) -> Self:
        """Build a model's validator from the statistics that every artifact stores."""
        targets = [diagnostics.targets[name] for name in summary.targets]
        ages_h = np.array(targets[0].band_time_h)
        low = np.array([target.band.low for target in targets]).T
        high = np.array([target.band.high for target in targets]).T
        training_range = np.array([summary.ranges[name] for name in summary.targets]).T
        return cls.from_envelope(summary.targets, ages_h, low, high, training_range, bounds)

    @classmethod
    def without_limits(cls, target: str) -> Self:
        """Build a validator that accepts every value, for a quantity computed from results already validated."""
        limit = np.full((1, 1), np.inf)
        unlimited = np.array([-limit, limit])
        return cls([target], np.zeros(1), -limit, limit, limit, np.zeros((1, 1)), unlimited, unlimited[:, 0])

    @cached_property
    def _can_run_out(self) -> BoolArray:
        """[targets]: whether the training batches' lower envelope returns to zero after its peak."""
        low = self.typical_range[0]
        is_after_peak = np.arange(len(low))[:, None] >= low.argmax(axis=0)
        can_run_out: BoolArray = ((low <= 0) & is_after_peak).any(axis=0)
        return can_run_out

    def find_atypical(self, time_h: FloatArray, results: FloatArray) -> BoolArray:
        """Return which of `results` [rows, targets] may be unit slips, although a real batch could give them too."""
        low, high = self.typical_range[:, self._find_age_indices(time_h)]
        # No unit slip gives exactly zero, and a target that ran out in training can run out at another age.
        is_exhausted = (results == 0) & self._can_run_out
        is_atypical: BoolArray = ((results < low) & ~is_exhausted) | (results > high)
        return is_atypical

    def validate_results(self, time_h: FloatArray, results: FloatArray, last_reading_h: float = np.inf) -> IntArray:
        """Return the `LabIssue` of each of `results` [rows, targets], sampled at `time_h` [rows]. NaN has none.

        `last_reading_h` is the age at the batch's latest reading. By default no sampling time is too late.
        """
        issues = np.zeros(results.shape, np.intp)
        rows, columns = np.nonzero(~np.isnan(results))
        if not len(rows):
            return issues
        values, sampled_h = results[rows, columns], time_h[rows]
        cells = self._find_age_indices(sampled_h), columns
        magnitude, min_value = abs(values), self.min_value[cells]
        peak = abs(self.training_range).max(axis=0)[columns]

        # A value near zero may be a batch that does not produce, unless training never saw a value that low.
        is_near_zero = values < np.maximum(min_value / SLIP_FACTOR, MIN_NOISE_FRACTION * peak)
        is_near_zero &= values >= self.training_range[0, columns] / SLIP_FACTOR
        is_too_small = (values > 0) & (values < min_value) & ~is_near_zero
        is_out_of_bounds = (values < self.lower_bound[cells]) | (values > self.upper_bound[cells])
        is_too_large = magnitude > self.max_magnitude[cells]
        is_sentinel = (magnitude[:, None] == SENTINELS).any(axis=1) | (magnitude >= MIN_OVERFLOW_SENTINEL)
        is_sentinel &= magnitude > PEAK_MARGIN * peak
        max_time_h = MAX_AGE_FACTOR * max(last_reading_h, self.ages_h[-1])
        is_impossible_time = (sampled_h > max_time_h) | (sampled_h < -self.ages_h[-1])
        # In the order of `LabIssue`.
        issue_masks = np.array([is_too_small, is_too_large, is_out_of_bounds, is_sentinel, is_impossible_time])
        issues[rows, columns] = (issue_masks.T * np.arange(1, len(LabIssue))).max(axis=1)
        return issues

    def describe_issue(self, issue: int, target_name: str, time_h: float, value: float) -> str:
        """Return one sentence, without a full stop, that names the result, its issue and the training range."""
        low, high = self.training_range[:, self.targets.index(target_name)]
        description = ISSUE_DESCRIPTIONS[LabIssue(issue)]
        return f"{target_name} {value:g} at {time_h:g} h {description} (training range {low:.4g} to {high:.4g})"

    def _find_age_indices(self, time_h: FloatArray) -> IntArray:
        """Return the index of the first of `ages_h` at or after each time, or the last index."""
        indices: IntArray = np.minimum(np.searchsorted(self.ages_h, time_h), len(self.ages_h) - 1)
        return indices


def _slide_window(values: FloatArray, radius: int) -> FloatArray:
    """Return [ages, targets, 2 * radius + 1]: the values within `radius` steps of each age."""
    return sliding_window_view(np.pad(values, ((radius, radius), (0, 0)), "edge"), 2 * radius + 1, axis=0)
