"""Jackknife confidence intervals for grouped data, such as the clips of one source or the votes of one rater."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from flickerlab.ops.statistics import compute_jackknife_variance, compute_margin

Floats = NDArray[np.float64]
Integers = NDArray[np.intp]
Mask = NDArray[np.bool_]
TAIL_PROBABILITY = 0.025
"""Probability in each tail of a two-sided 95% interval."""
_MAX_FOLDS = 40


def compute_jackknife_margins(compute_statistics: Callable[[Mask], Floats], groups: Integers) -> Floats:
    """Return the half-width of each statistic's 95% leave-one-group-out interval, or NaN for a single group.

    `compute_statistics` receives a boolean mask of the rows to include, and `groups` holds each row's group. More than
    `_MAX_FOLDS` groups are randomly partitioned into that many folds, and one fold is omitted at a time.
    """
    unique_groups, group_indices = np.unique(groups, return_inverse=True)
    fold_count = min(len(unique_groups), _MAX_FOLDS)
    if fold_count < 2:
        return compute_statistics(np.ones(len(groups), bool)) * np.nan
    row_folds = np.random.default_rng(0).permutation(len(unique_groups))[group_indices] % fold_count
    replicates = np.array([compute_statistics(row_folds != fold) for fold in range(fold_count)])
    return np.sqrt(compute_jackknife_variance(replicates)) * compute_margin(1, fold_count - 1, TAIL_PROBABILITY)
