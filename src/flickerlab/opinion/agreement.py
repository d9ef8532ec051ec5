"""Agreement statistics between scores and ratings, and the logistic mapping from scores to the rating scale."""

from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats
from scipy.optimize import least_squares
from scipy.special import expit

from flickerlab.errors import UsageError
from flickerlab.opinion.jackknife import Floats


class Agreement(NamedTuple):
    """Signed correlation coefficients (NaN if either input is constant) and the RMSE."""

    srcc: float
    """Spearman rank correlation; tied values get their mean rank."""
    krcc: float
    """Kendall's tau-b."""
    plcc: float
    """Pearson linear correlation."""
    rmse: float
    """RMSE of the unmapped scores; meaningful only if they are on the rating scale."""


def compute_agreement(ratings: ArrayLike, scores: ArrayLike) -> Agreement:
    rating_array, score_array = np.asarray(ratings, np.float64), np.asarray(scores, np.float64)
    if rating_array.ndim != 1 or rating_array.shape != score_array.shape or not rating_array.size:
        raise UsageError(
            "ratings and scores must be non-empty 1-D arrays of equal length, "
            f"got shapes {rating_array.shape} and {score_array.shape}."
        )
    if not (np.isfinite(rating_array).all() and np.isfinite(score_array).all()):
        raise UsageError("ratings and scores must be finite, got NaN or infinity.")
    rmse = float(np.sqrt(np.mean((rating_array - score_array) ** 2)))
    if not (np.ptp(rating_array) and np.ptp(score_array)):
        return Agreement(np.nan, np.nan, np.nan, rmse)
    estimators = stats.spearmanr, stats.kendalltau, stats.pearsonr
    srcc, krcc, plcc = (float(estimator(rating_array, score_array).statistic) for estimator in estimators)
    return Agreement(srcc, krcc, plcc, rmse)


# A sigmoid whose output range is below this is dominated by rounding error.
_MIN_SIGMOID_RANGE = 1e-9


@dataclass(frozen=True)
class LogisticCurve:
    """`offset + gain * expit((score - centre) / width)`, or `offset + gain * (score - centre)` if `width` is None."""

    centre: float
    width: float | None
    offset: float = 0
    gain: float = 1

    def __call__(self, scores: Floats) -> Floats:
        centred = scores - self.centre
        return self.offset + self.gain * (expit(centred / self.width) if self.width else centred)


def fit_logistic(ratings: Floats, scores: Floats, initial_curve: LogisticCurve | None = None) -> LogisticCurve:
    """Return the least-squares logistic curve, or its linear limit if that has a lower loss.

    `initial_curve` replaces the grid search for starting points.
    """
    median, score_range = float(np.median(scores)), float(np.ptp(scores))
    if not score_range:
        return LogisticCurve(median, None, float(ratings.mean()), 0)
    # The median absolute deviation is robust to outliers, unlike the standard deviation.
    median_deviation = float(np.median(np.abs(scores[scores != median] - median)))
    normalized_range = score_range / median_deviation
    lower_bounds, upper_bounds = (
        np.array([-20 * normalized_range, np.log(0.05)]),
        np.array([20 * normalized_range, np.log(10 * normalized_range)]),
    )

    # Offset and gain have a closed form, so only the normalised centre and log width are optimised. Both are invariant
    # to the scale and sign of the scores.
    def make_curve(parameters: Floats) -> LogisticCurve:
        return _fit_offset_and_gain(
            LogisticCurve(
                median + median_deviation * float(parameters[0]), median_deviation * float(np.exp(parameters[1]))
            ),
            ratings,
            scores,
        )

    def compute_residuals(fitted: LogisticCurve) -> Floats:
        return (fitted(scores) - ratings) / (ratings.std() or 1)

    def compute_loss(fitted: LogisticCurve) -> float:
        return float(np.square(compute_residuals(fitted)).sum())

    if initial_curve and initial_curve.width:
        starts = [
            np.array(
                [(initial_curve.centre - median) / median_deviation, np.log(initial_curve.width / median_deviation)]
            ).clip(lower_bounds, upper_bounds)
        ]
    else:
        centres = (np.quantile(scores, np.linspace(0, 1, 11)) - median) / median_deviation
        grid = map(np.array, product(centres, np.log([0.06, 0.2, 0.5, 1, 3, normalized_range])))
        starts = sorted(grid, key=lambda parameters: compute_loss(make_curve(parameters)))[:3]
    candidates = [
        make_curve(
            least_squares(
                lambda parameters: compute_residuals(make_curve(parameters)), start, bounds=(lower_bounds, upper_bounds)
            ).x
        )
        for start in starts
    ]
    return min([_fit_offset_and_gain(LogisticCurve(median, None), ratings, scores), *candidates], key=compute_loss)


def _fit_offset_and_gain(curve: LogisticCurve, ratings: Floats, scores: Floats) -> LogisticCurve:
    basis = curve(scores)
    centred = basis - basis.mean()
    is_flat = curve.width and np.ptp(basis) < _MIN_SIGMOID_RANGE
    gain = 0.0 if is_flat else float(centred @ (ratings - ratings.mean()) / (centred @ centred))
    return LogisticCurve(curve.centre, curve.width, float(ratings.mean() - gain * basis.mean()), gain)
