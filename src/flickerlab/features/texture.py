"""High-pass energy at full resolution between anchored frames, and how much of it persists along the flow.

The high-pass plane is luma less its Gaussian blur, in 8-bit levels.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from flickerlab.features.batch import FlowBatch, FrameBatch, PairBatch
from flickerlab.features.frame_view import FrameView
from flickerlab.kernels.moments import sum_warped_moments
from flickerlab.ops import warp
from flickerlab.ops.box import Box
from flickerlab.ops.image import Size
from flickerlab.ops.primitives import blur_gaussian, compute_mean_square, resize_planes, stack_tensors, uses_opencv

SIGMA_PIXELS = 1.5
GRID = 6
"""Regions along each side."""
_MIN_VALID_FRACTION = 0.01


@dataclass(frozen=True)
class HighPassMoments:
    energy: Tensor
    """(T,): the mean square over every pixel of both frames."""
    moments: Tensor
    """(T, 3, GRID, GRID): means over valid pixels of first², warp(second)² and their product."""


@dataclass(frozen=True)
class Texture:
    output: HighPassMoments
    anchor: HighPassMoments
    valid: Tensor
    """(T, GRID, GRID): each region's valid fraction."""
    residual_moments: Tensor
    """(T, 3): means over valid pixels of the output's residual², the anchor's residual², and their product."""

    def estimate_noise(self, clip: HighPassMoments) -> Tensor:
        """Return (T,): the part of `output`'s or `anchor`'s energy that does not persist."""
        incoherence = compute_incoherence((clip.moments * self.valid[:, None]).sum((2, 3)))
        return clip.energy * incoherence * (self.valid.mean((1, 2)) >= _MIN_VALID_FRACTION)


def compute_incoherence(moments: Tensor) -> Tensor:
    """Return 1 less the correlation along the flow, for (T, 3, ...) moments."""
    first, second, product = moments.unbind(1)
    return 1 - (product / (first * second + 1e-12).sqrt()).clamp(0, 1)


def get_texture(batch: PairBatch) -> Texture:
    return batch.memoize("texture", lambda: _compute_texture(batch))


def compute_high_pass_energy(frames: FrameBatch) -> tuple[Tensor, Tensor]:
    """Return (T,) for the output, and for the anchor at the output's size."""
    return frames.stack_views(lambda view: _load_high_pass(view, frames.frames[0].size)[1])


def _load_high_pass(view: FrameView, size: Size) -> tuple[Tensor, Tensor]:
    """Return the (H, W) plane and its mean square."""

    def filter_luma() -> tuple[Tensor, Tensor]:
        luma = resize_planes(view.load_luma(), size)
        high_pass = blur_gaussian(luma, SIGMA_PIXELS).sub_(luma).mul_(-255)
        return high_pass, compute_mean_square(high_pass)

    return view.memoize("high pass", filter_luma)


def _compute_texture(batch: PairBatch) -> Texture:
    first, second = (frames.stack_views(lambda view: _load_high_pass(view, batch.size)[0]) for frames in batch.anchored)
    sums = (_sum_with_kernel if uses_opencv(batch.device) else _sum_with_torch)(first, second, batch.load_anchor_flow())
    counts, products = sums[:, :1], sums[:, 1:]
    means = (products / counts.clamp(min=1)).float()
    first_energy, second_energy = map(compute_high_pass_energy, batch.anchored)
    output, anchor = (
        HighPassMoments((first_energy[index] + second_energy[index]) / 2, means[:, 3 * index : 3 * index + 3])
        for index in (0, 1)
    )
    aa, bb, ab, cc, dd, cd, cross = (products.sum((2, 3)) / counts.sum((2, 3)).clamp(min=1)).unbind(1)
    valid = (counts[:, 0] * GRID**2 / (batch.size[0] * batch.size[1])).float()
    return Texture(output, anchor, valid, torch.stack([aa + bb - 2 * ab, cc + dd - 2 * cd, cross], 1))


def _sum_with_kernel(first: tuple[Tensor, Tensor], second: tuple[Tensor, Tensor], flows: FlowBatch) -> Tensor:
    items = zip(*(tensor.numpy() for tensor in (*first, *second, *flows)), strict=True)
    sums = [sum_warped_moments((a, c), (b, d), flow, valid, GRID) for a, c, b, d, flow, valid in items]
    return stack_tensors([*map(torch.from_numpy, sums)])


def _sum_with_torch(first: tuple[Tensor, Tensor], second: tuple[Tensor, Tensor], flows: FlowBatch) -> Tensor:
    """Return (T, 8, GRID, GRID), as `sum_warped_moments` does for one pair."""
    (a, c), (height, width) = first, first[0].shape[1:]
    flow = warp.resize_flow(flows.flow, (width, height), Box(0, 0, width, height))
    b, d = warp.warp_planes(torch.stack(second, 1), flow).unbind(1)
    rows, columns, regions = (torch.arange(length, device=a.device) for length in (height, width, GRID))
    valid = flows.valid[:, rows * flows.size[1] // height][:, :, columns * flows.size[0] // width].float()
    row_regions = (rows * GRID // height == regions[:, None]).float()
    column_regions = (((columns[:, None] + 1) * GRID - 1) // width == regions).float()
    factors = (valid, valid), (a, a), (b, b), (a, b), (c, c), (d, d), (c, d), (b - a, d - c)
    return torch.stack([row_regions @ (left * right * valid) @ column_regions for left, right in factors], 1).double()
