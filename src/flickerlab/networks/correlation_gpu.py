"""RAFT's correlation lookup as one Triton kernel, which gathers, multiplies and interpolates in registers."""

import triton
import triton.language as tl
from torch import Tensor

from flickerlab.networks.correlation import CorrelationPyramid


class TritonCorrelation(CorrelationPyramid):
    def lookup_points(self, points: Tensor) -> Tensor:
        output = points.new_empty(len(points), len(self.levels), (2 * self.radius + 1) ** 2)
        for level, cells in enumerate(self.levels):
            height, width, channels = cells.shape
            lookup_level_kernel[(len(points),)](
                self.queries,
                cells,
                points,
                output[:, level],
                output.stride(0),
                0.5**level,
                height,
                width,
                CHANNELS=channels,
                RADIUS=self.radius,
                ROWS=triton.next_power_of_2(2 * self.radius + 2),
            )
        return output


# Not specialised on sizes, so the binary that is validated on a small image also runs for every other size.
@triton.jit(do_not_specialize=["output_stride", "height", "width"], do_not_specialize_on_alignment=["output"])
def lookup_level_kernel(
    queries: tl.tensor,
    cells: tl.tensor,
    points: tl.tensor,
    output: tl.tensor,
    output_stride: tl.tensor,
    scale: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    CHANNELS: tl.constexpr,
    RADIUS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Each program handles one query, and iterates over the columns of its window."""
    index = tl.program_id(0).to(tl.int64)
    channels, steps = tl.arange(0, CHANNELS), tl.arange(0, ROWS)
    query = tl.load(queries + index * CHANNELS + channels)
    x, y = tl.load(points + 2 * index) * scale, tl.load(points + 2 * index + 1) * scale
    fraction_x, fraction_y = x - tl.floor(x), y - tl.floor(y)
    rows = tl.floor(y) + (steps - RADIUS)
    # Registers cannot be shifted by a row, so a small matrix interpolates between adjacent rows.
    row_offsets = steps[None, :] - steps[:, None]
    row_weights = tl.where(row_offsets == 0, 1 - fraction_y, 0) + tl.where(row_offsets == 1, fraction_y, 0)
    previous = tl.zeros([ROWS], tl.float32)
    for step in range(2 * RADIUS + 2):
        columns = tl.floor(x) + tl.zeros([ROWS], tl.float32) + (step - RADIUS)
        # Compare as floats, so that an out-of-range or NaN position never becomes an index.
        inside = (steps < 2 * RADIUS + 2) & (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
        starts = (tl.where(inside, rows, 0).to(tl.int64) * width + tl.where(inside, columns, 0).to(tl.int64)) * CHANNELS
        gathered = tl.load(cells + starts[:, None] + channels[None, :], inside[:, None], 0)
        current = tl.sum(row_weights * tl.sum(gathered * query[None, :], 1)[None, :], 1)
        offsets = index * output_stride + (step - 1) * (2 * RADIUS + 1) + steps
        tl.store(output + offsets, previous + fraction_x * (current - previous), (steps <= 2 * RADIUS) & (step > 0))
        previous = current
