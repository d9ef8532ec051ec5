"""The warp residuals of output and anchor between anchored frames, in cells of 4x4 pixels.

Planes are Y, Cb and Cr in 8-bit levels. Every pixel counts towards one cell.
"""

from dataclasses import dataclass
from math import ceil

import numpy as np
import torch
from torch import Tensor

from flickerlab.features.batch import PairBatch
from flickerlab.features.frame_view import FrameView
from flickerlab.ops import warp
from flickerlab.ops.box import Box, split_evenly
from flickerlab.ops.image import Size, get_bounds
from flickerlab.ops.primitives import compute_std, resize_planes, split_for_device, transform_color
from flickerlab.video.color import Coding

CELL_PIXELS = 4
_TO_YCBCR = np.linalg.inv(Coding("yuv", 8, False, "bt709", "full").yuv_to_rgb[:, :3])
_MAX_GAIN = 3


@dataclass(frozen=True)
class ClipResiduals:
    """One clip's (T, 3, h, w) planes."""

    first: Tensor
    second: Tensor
    residual: Tensor
    """warp(second) - first."""


@dataclass(frozen=True)
class WarpResiduals:
    output: ClipResiduals
    anchor: ClipResiduals
    flow: Tensor
    """(T, 2, h, w), in cells."""
    valid: Tensor
    """(T, 1, h, w): each cell's valid fraction."""
    gain: Tensor
    """(T, 3): the output's contrast over the anchor's, from 1 to _MAX_GAIN."""


def get_residuals(batch: PairBatch) -> WarpResiduals:
    return batch.memoize("residuals", lambda: _compute_residuals(batch))


def load_cells(view: FrameView, output_size: Size) -> Tensor:
    """Return (3, h, w) YCbCr on the cell grid of an output of `output_size`."""

    def convert_cells() -> Tensor:
        rgb = _resize_rgb(view, (round(output_size[0] / CELL_PIXELS), round(output_size[1] / CELL_PIXELS)))
        return transform_color(rgb.permute(1, 2, 0).contiguous(), _TO_YCBCR).permute(2, 0, 1).contiguous()

    return view.memoize("cells", convert_cells)


def _compute_residuals(batch: PairBatch) -> WarpResiduals:
    flows = batch.load_anchor_flow()
    firsts, seconds = (frames.stack_views(lambda view: load_cells(view, batch.size)) for frames in batch.anchored)
    size = firsts[0].shape[3], firsts[0].shape[2]
    flow = warp.resize_flow(flows.flow, size, Box(0, 0, *size))
    output, anchor = (
        ClipResiduals(first, second, warp.warp_planes(second, flow) - first)
        for first, second in zip(firsts, seconds, strict=True)
    )
    gain = ((compute_std(output.first) + 1) / (compute_std(anchor.first) + 1)).clamp(1, _MAX_GAIN)
    return WarpResiduals(output, anchor, flow, resize_planes(flows.valid[:, None].float(), size).clamp(0, 1), gain)


def _resize_rgb(view: FrameView, size: Size) -> Tensor:
    """On the CPU it goes band by band, since a whole 4K frame takes 100 MB as floats."""
    if view.width < size[0] or view.height < size[1]:
        return resize_planes(view.load_rgb(), size)
    # Where cells do not hold whole rows, a band is reduced only in width.
    cell_rows = 1 if view.height % size[1] else view.height // size[1]
    spans = split_evenly(0, view.height, len(split_for_device(get_bounds(view), view.device)), cell_rows)
    bands = (Box.from_edges(0, top, view.width, bottom) for top, bottom in spans)
    reduced = [resize_planes(view.load_rgb(band), (size[0], ceil(band.height / cell_rows))) for band in bands]
    return resize_planes(torch.cat(reduced, dim=1), size)
