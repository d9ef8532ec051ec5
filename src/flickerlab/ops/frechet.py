"""Fréchet distances between Gaussians fitted to (sample_count, feature_count) arrays."""

import numpy as np
from numpy.typing import NDArray

Samples = NDArray[np.float64]


def compute_frechet_distance(first: Samples, second: Samples) -> float:
    """Return |m1 - m2|² + tr(C1 + C2 - 2 (C1 C2)^½) for the sample means m and covariances C.

    With C = R'R, tr((C1 C2)^½) is the sum of the singular values of R1 R2', which is also accurate for singular C.
    """
    first_factor, second_factor = (
        np.linalg.qr(rows - rows.mean(0), mode="r") / np.sqrt(len(rows) - 1) for rows in (first, second)
    )
    trace_term = (
        np.square(first_factor).sum()
        + np.square(second_factor).sum()
        - 2 * np.linalg.norm(first_factor @ second_factor.T, "nuc")
    )
    return float(np.square(first.mean(0) - second.mean(0)).sum() + max(trace_term, 0))


def compute_diagonal_distance(first: Samples, second: Samples) -> float:
    """Return the Fréchet distance with diagonal covariances, which few samples suffice to estimate."""
    return float(_compute_diagonal_distances(first, np.ones((1, len(first))), second, np.ones((1, len(second))))[0])


def compute_split_distances(samples: Samples, splits: NDArray[np.bool_]) -> Samples:
    """Return, for each mask in the (K, N) `splits`, the diagonal distance of `samples[mask]` from `samples[~mask]`."""
    return _compute_diagonal_distances(samples, splits.astype(float), samples, (~splits).astype(float))


def _compute_diagonal_distances(
    first: Samples, first_masks: Samples, second: Samples, second_masks: Samples
) -> Samples:
    return np.square(_compute_moments(first, first_masks) - _compute_moments(second, second_masks)).sum((0, 2))


def _compute_moments(samples: Samples, masks: Samples) -> Samples:
    """Return the (2, K, D) means and standard deviations of the (N, D) `samples` under the (K, N) 0/1 `masks`."""
    counts = masks.sum(1, keepdims=True)
    means = masks @ samples / counts
    variances = (masks @ np.square(samples) - counts * np.square(means)) / (counts - 1)
    return np.stack([means, np.sqrt(variances.clip(0))])
