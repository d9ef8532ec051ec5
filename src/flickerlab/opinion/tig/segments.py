"""Temporal segmentation by visual memory capacity: a segment ends when its summed complexity reaches the capacity."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, FiniteFloat

from flickerlab.ops.image import Pixels
from flickerlab.results.result import Record

MIN_CAPACITY, MAX_CAPACITY = 1.0, 5.0
FIXED_CAPACITY = 3.0
"""Capacity under the temporal-guidance and adaptive-capacity ablations."""


class ComplexityStatistics(Record):
    """Complexity statistics of the training set, stored with the weights so that clips are scored independently."""

    median: FiniteFloat = Field(gt=0)
    lowest_level: FiniteFloat
    highest_level: FiniteFloat

    @classmethod
    def from_complexities(cls, complexities: Sequence[Pixels]) -> ComplexityStatistics:
        # The median is 0 if most outputs equal their references.
        median = max(float(np.median(np.concatenate(complexities))), 1e-6)
        levels = [_compute_level(clip_complexity / median) for clip_complexity in complexities]
        return cls(median=median, lowest_level=min(levels), highest_level=max(levels))

    def compute_capacity(self, costs: Pixels) -> float:
        """Return the segment capacity, which decreases linearly as `mean(costs) + std(costs)` increases."""
        fraction = (_compute_level(costs) - self.lowest_level) / (self.highest_level - self.lowest_level + 1e-6)
        return MAX_CAPACITY - (MAX_CAPACITY - MIN_CAPACITY) * min(max(fraction, 0), 1)


def segment_frames(costs: Pixels, capacity: float) -> NDArray[np.int64]:
    """Return each frame's segment index. The total cost of the last segment may be below `capacity`."""
    segment_indices, segment_index, total_cost = np.empty(len(costs), np.int64), 0, 0.0
    for frame, cost in enumerate(costs.tolist()):
        segment_indices[frame] = segment_index
        if (total_cost := total_cost + cost) >= capacity:
            segment_index, total_cost = segment_index + 1, 0.0
    return segment_indices


def _compute_level(costs: Pixels) -> float:
    return float(costs.mean() + costs.std())
