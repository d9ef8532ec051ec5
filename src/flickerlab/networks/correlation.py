"""RAFT's correlation pyramid, computed on demand so that memory is linear in the pixel count."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor
from torch.nn import functional

_CHUNK_QUERY_COUNT = 4096
"""The number of queries whose windows are gathered in one operation."""


class CorrelationPyramid(ABC):
    """Equal to torchvision's `CorrBlock` for one pair of (1, C, h, w) feature maps.

    Pooling the all-pairs volume is the same as correlating with pooled features, so the volume is never built.
    """

    def __init__(self, first: Tensor, second: Tensor, *, levels: int, radius: int) -> None:
        self.radius = radius
        self.queries = first[0].flatten(1).T.contiguous() / first.shape[1] ** 0.5
        pooled = (functional.avg_pool2d(second, 2**level) if level else second for level in range(levels))
        self.levels = [features[0].permute(1, 2, 0).contiguous() for features in pooled]

    def sample_windows(self, positions: Tensor) -> Tensor:
        """Return (1, levels * (2 * radius + 1)², h, w) correlations around (1, 2, h, w) `positions` in `second`."""
        correlations = self.lookup_points(positions[0].flatten(1).T.contiguous())
        return correlations.view(1, *positions.shape[2:], -1).permute(0, 3, 1, 2)

    @abstractmethod
    def lookup_points(self, points: Tensor) -> Tensor:
        """Map the (query_count, 2) `points`, as (x, y), to (query_count, levels, (2 * radius + 1)²) correlations."""


class TorchCorrelation(CorrelationPyramid):
    """The fallback for devices without a fused kernel, and the reference for validating those kernels."""

    def __init__(self, first: Tensor, second: Tensor, *, levels: int, radius: int) -> None:
        super().__init__(first, second, levels=levels, radius=radius)
        self._cached_levels = [_CachedLevel(self.queries, cells, radius) for cells in self.levels]

    def lookup_points(self, points: Tensor) -> Tensor:
        return torch.stack(
            [level.sample_points(points / 2**index) for index, level in enumerate(self._cached_levels)], dim=1
        )


class _CachedLevel:
    """One pyramid level. Caches each query's dot products until it moves to another cell, rare in later updates."""

    def __init__(self, queries: Tensor, cells: Tensor, radius: int) -> None:
        self._queries, self._radius = queries, radius
        side = self._side = 2 * radius + 2
        # Zero padding of one window width represents all positions outside the frame.
        padded = functional.pad(cells, (0, 0, side, side, side, side))
        self._row_length = padded.shape[1]
        self._last_corner = queries.new_tensor([padded.shape[1] - side, padded.shape[0] - side])
        self._cells = padded.flatten(0, 1)
        steps = torch.arange(side, device=queries.device)
        self._window_offsets = (steps[:, None] + steps * self._row_length).flatten()  # x-major, as in RAFT
        self._corners = torch.full((len(queries),), -1, device=queries.device)
        self._windows = queries.new_empty(len(queries), side, side)

    def sample_points(self, points: Tensor) -> Tensor:
        floored = points.floor()
        x, y = (floored - self._radius + self._side).clamp_min(0).minimum(self._last_corner).long().unbind(1)
        corners = y * self._row_length + x
        for moved in (corners != self._corners).nonzero()[:, 0].split(_CHUNK_QUERY_COUNT):
            cells = self._cells.index_select(0, (corners[moved, None] + self._window_offsets).flatten())
            cells = cells.view(len(moved), self._side, self._side, self._cells.shape[1])
            self._windows[moved] = cells.mul_(self._queries[moved, None, None]).sum(3)
        self._corners = corners
        fraction_x, fraction_y = (points - floored)[:, :, None, None].unbind(1)
        columns = torch.lerp(self._windows[:, :-1], self._windows[:, 1:], fraction_x)
        return torch.lerp(columns[:, :, :-1], columns[:, :, 1:], fraction_y).flatten(1)
