"""Confidence bounds."""

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import stdtrit


def compute_margin(standard_error: float | None, degrees_of_freedom: float | None, risk: float) -> float:
    """Return the one-sided Student's t margin that is exceeded with probability `risk`, or 0 for an exact value."""
    if not standard_error or not degrees_of_freedom:
        return 0.0
    return standard_error * float(stdtrit(degrees_of_freedom, 1 - risk))


def compute_jackknife_variance(estimates: ArrayLike) -> NDArray[np.float64]:
    """Return the jackknife variance of each statistic from its leave-one-group-out estimates along axis 0."""
    values = np.asarray(estimates, float)
    return (len(values) - 1) * values.var(axis=0)
