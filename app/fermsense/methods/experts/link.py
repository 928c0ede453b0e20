"""The link function: the transformation of the target that a Gaussian process models."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fermsense.core.arrays import BoolArray, FloatArray

SQRT_OFFSET = 0.05
"""Keeps the slope of the square root finite at the lower bound. In standard deviations of the target."""
MAX_ORIGIN_DISTANCE = 3.0
"""Replaces a lower bound that is more standard deviations than this below the smallest training value."""
MIN_SCALE = 0.05


@dataclass(frozen=True)
class LinkFunction:
    """The identity, or z = (√(y − origin) − centre) / scale where `is_sqrt`. Each field is [processes].

    With the square root, errors grow with the level of the target, and a depleted substrate stays near zero.
    """

    is_sqrt: BoolArray
    origin: FloatArray
    centre: FloatArray
    scale: FloatArray

    @classmethod
    def fit_sqrt(cls, y: FloatArray, lower_bound: float) -> Self:
        """Return the square-root link that standardises `y` [rows]."""
        origin = max(lower_bound, y.min() - MAX_ORIGIN_DISTANCE) - SQRT_OFFSET
        roots = np.sqrt(np.maximum(y - origin, SQRT_OFFSET))
        scale = max(roots.std(), MIN_SCALE)
        return cls(np.ones(1, bool), np.array([origin]), np.array([roots.mean()]), np.array([scale]))

    @classmethod
    def concatenate(cls, links: list[Self]) -> Self:
        """Stack `links` along the process axis."""
        return cls(**{name: np.concatenate([getattr(link, name) for link in links]) for name in vars(links[0])})

    def transform(self, y: FloatArray) -> FloatArray:
        """Return `y` [..., processes] on the link scale."""
        roots = np.sqrt(np.maximum(y - self.origin, SQRT_OFFSET))
        return np.where(self.is_sqrt, (roots - self.centre) / self.scale, y)

    def inverse_transform(self, mean: FloatArray, variance: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the median and variance of the target, from the normal `mean` and `variance` on the link scale."""
        # The square of a N(μ, σ²) variable has the variance 4μ²σ² + 2σ⁴ and, for μ ≫ σ, the median μ².
        squared_mean = np.square(np.maximum(mean * self.scale + self.centre, SQRT_OFFSET**0.5))
        root_variance = variance * self.scale**2
        square_variance = (4 * squared_mean + 2 * root_variance) * root_variance
        median = np.where(self.is_sqrt, squared_mean + self.origin, mean)
        return median, np.where(self.is_sqrt, square_variance, variance)


IDENTITY_LINK = LinkFunction(np.zeros(1, bool), np.zeros(1), np.zeros(1), np.ones(1))
