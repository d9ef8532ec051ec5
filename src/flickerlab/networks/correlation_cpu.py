"""RAFT's correlation lookup as one Numba kernel."""

from functools import partial

import numba
import numpy as np
import torch
from torch import Tensor

from flickerlab.kernels.jit import compile_kernel
from flickerlab.kernels.simd import run_in_parallel
from flickerlab.networks.correlation import CorrelationPyramid
from flickerlab.ops.image import Pixels


class NumbaCorrelation(CorrelationPyramid):
    """Like `TorchCorrelation`, caches each query's window of dot products until the query moves to another cell."""

    def __init__(self, first: Tensor, second: Tensor, *, levels: int, radius: int) -> None:
        super().__init__(first, second, levels=levels, radius=radius)
        side = 2 * radius + 2
        self._corners = np.full((levels, len(self.queries), 2), np.nan, np.float32)
        self._windows = np.empty((levels, len(self.queries), side, side), np.float32)

    def lookup_points(self, points: Tensor) -> Tensor:
        output = torch.empty(len(points), len(self.levels), (2 * self.radius + 1) ** 2, dtype=torch.float32)
        for level, cells in enumerate(self.levels):
            inputs = self.queries.numpy(), cells.numpy(), (points / 2**level).numpy()
            cache_arrays = self._corners[level], self._windows[level]
            run_in_parallel(partial(_lookup_level, *inputs, *cache_arrays, output.numpy(), level), len(points))
        return output


@numba.njit(nogil=True, fastmath={"contract", "reassoc"}, forceinline=True)
def _compute_dot_product(first: Pixels, second: Pixels) -> np.float32:
    total = np.float32(0)
    for index in range(len(first)):
        total += first[index] * second[index]
    return total


@compile_kernel(error_model="numpy")
def _lookup_level(
    queries: Pixels,
    cells: Pixels,
    points: Pixels,
    corners: Pixels,
    windows: Pixels,
    output: Pixels,
    level: int,
    start: int,
    stop: int,
) -> None:
    height, width, _ = cells.shape
    side = windows.shape[1]
    radius = side // 2 - 1
    for query in range(start, stop):
        x, y, window = np.floor(points[query, 0]), np.floor(points[query, 1]), windows[query]
        if x != corners[query, 0] or y != corners[query, 1]:
            corners[query, 0], corners[query, 1] = x, y
            for j in range(side):
                for i in range(side):  # x-major, as in RAFT
                    # Compare as floats, so that an out-of-range or NaN position never becomes an index.
                    column, row = x + (i - radius), y + (j - radius)
                    inside = 0 <= column < width and 0 <= row < height
                    window[i, j] = _compute_dot_product(queries[query], cells[int(row), int(column)]) if inside else 0
        fraction_x, fraction_y = points[query, 0] - x, points[query, 1] - y
        for i in range(side - 1):
            above = window[i, 0] + fraction_x * (window[i + 1, 0] - window[i, 0])
            for j in range(side - 1):
                below = window[i, j + 1] + fraction_x * (window[i + 1, j + 1] - window[i, j + 1])
                output[query, level, np.uintp(i * (side - 1) + j)] = above + fraction_y * (below - above)
                above = below
