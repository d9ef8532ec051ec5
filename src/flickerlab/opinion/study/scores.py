"""Study statistics: mean opinion scores, Bradley-Terry scores, their confidence intervals, and rater screening."""

import numpy as np
from scipy.sparse.csgraph import connected_components
from scipy.special import expit, ndtri

from flickerlab.opinion.jackknife import TAIL_PROBABILITY, Floats, Integers, Mask, compute_jackknife_margins

_MAX_NEWTON_ITERATIONS = 500
_NEWTON_TOLERANCE = 1e-9


def compute_mean_opinion(values: Floats, clips: Integers, raters: Integers) -> tuple[float, float]:
    """Return the unweighted mean of the per-clip means, and its 95% half-width over raters (NaN if undefined).

    The arguments have one entry per vote. If every rater rated every clip, the interval equals the t interval of the
    per-rater means.
    """
    unique_clips, clips = np.unique(clips, return_inverse=True)

    def compute_mean(vote_mask: Mask) -> Floats:
        totals, counts = (np.bincount(clips, weights, len(unique_clips)) for weights in (values * vote_mask, vote_mask))
        return np.mean(totals / counts, keepdims=True) if counts.all() else np.array([np.nan])

    return float(compute_mean(np.ones(len(values), bool))[0]), float(compute_jackknife_margins(compute_mean, raters)[0])


def find_connected_methods(pairs: Integers, method_count: int) -> list[list[int]]:
    """Return the connected components of the comparison graph. Scores are defined only for a single component."""
    count, labels = connected_components(_count_wins(pairs, method_count), directed=False)
    return [np.flatnonzero(labels == label).tolist() for label in range(count)]


def fit_bradley_terry(pairs: Integers, raters: Integers, method_count: int) -> tuple[Floats, Floats]:
    """Return zero-mean log-odds scores and their 95% half-widths, both of shape (method_count,).

    `pairs` is (votes, 2) with rows of (winner, loser), and must form a connected graph. The half-width is the larger of
    two estimates: the model's, which wrongly assumes that one rater's votes are independent, and the jackknife over
    `raters`, which is zero if all raters agree.
    """
    wins = _count_wins(pairs, method_count)
    # The prior keeps an undefeated method's score finite. For equal methods in a balanced design it equals Firth's
    # correction.
    prior = (wins + wins.T > 0) / method_count
    scores, covariance = _fit_log_odds(wins + prior)
    jackknife_half_widths = compute_jackknife_margins(
        lambda vote_mask: _fit_log_odds(_count_wins(pairs[vote_mask], method_count) + prior)[0], raters
    )
    return scores, np.fmax(jackknife_half_widths, ndtri(1 - TAIL_PROBABILITY) * np.sqrt(covariance.diagonal()))


def _count_wins(pairs: Integers, method_count: int) -> Floats:
    return (
        np.bincount(pairs[:, 0] * method_count + pairs[:, 1], minlength=method_count**2)
        .reshape(method_count, -1)
        .astype(float)
    )


def _fit_log_odds(wins: Floats) -> tuple[Floats, Floats]:
    """Return the maximum-likelihood scores and their covariance, where `wins[i, j]` counts the wins of i over j.

    Uses Newton's method, with steps damped to a range of 1 to avoid overshooting on unbalanced counts.
    """
    comparison_counts, scores, null_space_term = wins + wins.T, np.zeros(len(wins)), 1 / len(wins)
    for _ in range(_MAX_NEWTON_ITERATIONS):
        win_probabilities = expit(scores[:, None] - scores)
        weights = comparison_counts * win_probabilities * win_probabilities.T
        # The likelihood is shift-invariant, so the Hessian is singular. Adding and then subtracting 1 / method_count
        # yields its pseudo-inverse.
        covariance = np.linalg.inv(np.diag(weights.sum(axis=1)) - weights + null_space_term) - null_space_term
        step = covariance @ (wins - comparison_counts * win_probabilities).sum(axis=1)
        scores += step / max(1, np.ptp(step))
        if np.ptp(step) < _NEWTON_TOLERANCE:
            break
    return scores, covariance


MIN_SCREENING_RATERS, MIN_SCREENING_VOTES = 4, 8
# 0.75 is the conventional ACR threshold. Binary choices carry less information, so they correlate less.
_MIN_CORRELATION = {"acr": 0.75, "pairs": 0.3}
_OUTLIER_STANDARD_ERRORS = 2.5


def screen_raters(votes: Floats, mode: str) -> tuple[Floats, Mask]:
    """Return each rater's leave-one-out correlation (NaN if undefined), and the mask of included raters.

    `votes` is (raters, videos), with NaN for a missing vote and -1 or 1 for a pairwise choice. Each rater is correlated
    with the mean of the other included raters. Each iteration excludes the outlier with the lowest correlation. An
    outlier must also be significantly below the median, because a fixed threshold alone would exclude every rater when
    the methods are nearly indistinguishable.
    """
    voted, values = ~np.isnan(votes), np.nan_to_num(votes)
    included_mask = np.ones(len(votes), bool)
    while True:
        totals, counts = values[included_mask].sum(axis=0), voted[included_mask].sum(axis=0)
        other_counts = counts - voted * included_mask[:, None]
        shared = voted & (other_counts > 0)
        means = (totals - values * included_mask[:, None]) / np.maximum(other_counts, 1)
        correlations = np.array(
            [
                _compute_correlation(rater_votes[mask], other_means[mask], mode)
                for rater_votes, other_means, mask in zip(values, means, shared, strict=True)
            ]
        )
        eligible_mask = included_mask & ~np.isnan(correlations)
        if eligible_mask.sum() < MIN_SCREENING_RATERS or 2 * (included_mask.sum() - 1) <= len(included_mask):
            return correlations, included_mask
        fisher_z = np.arctanh(correlations.clip(-0.99, 0.99))
        z_scores = (np.median(fisher_z[eligible_mask]) - fisher_z) * np.sqrt(np.maximum(shared.sum(axis=1) - 3, 0))
        outlier_mask = eligible_mask & (correlations < _MIN_CORRELATION[mode]) & (z_scores > _OUTLIER_STANDARD_ERRORS)
        if not outlier_mask.any():
            return correlations, included_mask
        included_mask[np.where(outlier_mask, correlations, np.inf).argmin()] = False


def _compute_correlation(rater_votes: Floats, other_means: Floats, mode: str) -> float:
    if len(rater_votes) < MIN_SCREENING_VOTES:
        return np.nan
    # The sign of a pairwise choice is arbitrary, so only ACR votes are centred.
    if mode == "acr":
        rater_votes, other_means = rater_votes - rater_votes.mean(), other_means - other_means.mean()
    if np.allclose(other_means, 0):
        return np.nan
    return (
        float(rater_votes @ other_means / np.sqrt((rater_votes @ rater_votes) * (other_means @ other_means)))
        if rater_votes.any()
        else 0.0
    )
