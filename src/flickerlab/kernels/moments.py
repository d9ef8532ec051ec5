"""Second moments of two planes along a flow, in one pass."""

import numba
import numpy as np

from flickerlab.kernels.jit import compile_kernel
from flickerlab.ops.image import Pixels


@compile_kernel(fastmath=True)
def sum_warped_moments(
    first: tuple[Pixels, Pixels], second: tuple[Pixels, Pixels], flow: Pixels, valid: np.ndarray, grid: int
) -> np.ndarray:
    """Return (8, grid, grid) sums over valid pixels: 1, aa, bb, ab, cc, dd, cd and (b - a)(d - c).

    `first` is (a, c), and `second`, warped by `flow`, is (b, d). Warping whole planes first takes over twice as long.
    """
    (height, width), (flow_height, flow_width) = first[0].shape, valid.shape
    x_scale, y_scale = np.float32(width / flow_width), np.float32(height / flow_height)
    flow_columns = ((np.arange(width) + 0.5) / x_scale - 0.5).astype(np.float32)
    valid_columns = np.arange(width) * flow_width // width
    sums, warped = np.zeros((8, grid, grid)), np.empty((3, width), np.float32)
    for y in range(height):
        above, fraction = _locate_sample(np.float32((y + 0.5) / y_scale - 0.5), flow_height)
        flow_x, flow_y = flow[:, above] + fraction * (flow[:, above + 1] - flow[:, above])
        valid_row = valid[y * flow_height // height]
        for x in range(width):
            index, fraction = _locate_sample(flow_columns[x], flow_width)
            left, right_fraction = _locate_sample(
                np.float32(x) + x_scale * _interpolate_line(flow_x, index, fraction), width
            )
            top, lower_fraction = _locate_sample(
                np.float32(y) + y_scale * _interpolate_line(flow_y, index, fraction), height
            )
            for clip in range(2):
                upper, lower = (
                    _interpolate_line(second[clip][top], left, right_fraction),
                    _interpolate_line(second[clip][top + 1], left, right_fraction),
                )
                warped[clip, x] = upper + lower_fraction * (lower - upper)
            warped[2, x] = valid_row[valid_columns[x]]
        for region in range(grid):
            count = aa = bb = ab = cc = dd = cd = residual_product = 0.0
            for x in range(region * width // grid, (region + 1) * width // grid):
                a, b, c, d, weight = first[0][y, x], warped[0, x], first[1][y, x], warped[1, x], warped[2, x]
                count += weight
                aa += weight * a * a
                bb += weight * b * b
                ab += weight * a * b
                cc += weight * c * c
                dd += weight * d * d
                cd += weight * c * d
                residual_product += weight * (b - a) * (d - c)
            for index, total in enumerate((count, aa, bb, ab, cc, dd, cd, residual_product)):
                sums[index, y * grid // height, region] += total
    return sums


@numba.njit(inline="always")
def _locate_sample(position: np.float32, length: int) -> tuple[int, np.float32]:
    """Return the index of the sample before `position`, and the next sample's weight. Edges are replicated."""
    inside = min(max(position, np.float32(0)), np.float32(length - 1))
    index = min(int(inside), length - 2)
    return index, inside - np.float32(index)


@numba.njit(inline="always")
def _interpolate_line(line: Pixels, index: int, fraction: np.float32) -> np.float32:
    return line[np.uintp(index)] + fraction * (line[np.uintp(index + 1)] - line[np.uintp(index)])
