"""Correspondence between consecutive frames: the guide clip's flow, and low-resolution cell images aligned by it."""

from dataclasses import dataclass

import cv2
import numpy as np
import torch

from flickerlab.features.flow import FlowField
from flickerlab.features.frame_view import FrameView
from flickerlab.flow.dis import Dis
from flickerlab.ops import warp
from flickerlab.ops.box import Box
from flickerlab.ops.image import Pixels, Size, compute_halved_size, resize_image

_CELL_PIXELS = 8
_LUMA_STD_EPSILON = 0.003
_MAX_CELL_COUNT = 40_000
_MIN_CELLS_PER_SIDE = 32


def compute_grid_size(area: Box) -> Size:
    size = max(_MIN_CELLS_PER_SIDE, area.width // _CELL_PIXELS), max(_MIN_CELLS_PER_SIDE, area.height // _CELL_PIXELS)
    return compute_halved_size(size, _MAX_CELL_COUNT)


def get_cells(frame: FrameView, grid: Size) -> Pixels:
    """Return the (h, w, 3) YCrCb image of `frame` at size `grid`. Cr and Cb are centred on 0.5."""
    return frame.memoize(
        ("coarse", grid),
        lambda: np.asarray(cv2.cvtColor(resize_image(frame.read_rgb(), grid), cv2.COLOR_RGB2YCrCb), np.float32),
    )


def convert_delta_to_rgb(change: Pixels) -> Pixels:
    """Convert a YCrCb difference to an RGB difference."""
    return np.asarray(cv2.cvtColor(change + np.array([0, 0.5, 0.5], np.float32), cv2.COLOR_YCrCb2RGB))


def expand_level_step(step: Pixels, levels: Pixels, cells: Pixels) -> Pixels:
    """Return the change of each of `cells` that is caused by adding `step` to the global `levels`.

    `step` and `levels` have the layout of `Correspondence.compute_levels`.
    """
    change = np.broadcast_to(step[:3], cells.shape).copy()
    change[..., 0] += step[3] / (levels[3] + _LUMA_STD_EPSILON) * (cells[..., 0] - levels[0])
    return change


def compute_sample_positions(flow: torch.Tensor, size: Size, box: Box) -> Pixels:
    """Return the (h, w, 2) flow targets of the pixels in `box`, in a frame of `size`."""
    return warp.compute_targets(warp.resize_flow(flow, size, box), box.x, box.y).permute(1, 2, 0).contiguous().numpy()


def sample_bicubic(pixels: Pixels, sample_positions: Pixels) -> Pixels:
    """Sample bicubically, because repeated bilinear warping would blur. OpenCV has the fastest implementation."""
    return np.asarray(cv2.remap(pixels, sample_positions, None, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE))


@dataclass(frozen=True)
class Correspondence:
    motion: FlowField
    """From the later frame to the earlier."""
    to_earlier: Pixels
    valid: Pixels
    """`to_earlier` (h, w, 2) and `valid` (h, w) are on the cell grid."""

    @classmethod
    def estimate_between(cls, earlier: FrameView, later: FrameView, estimator: Dis, grid: Size) -> Correspondence:
        motion = FlowField.estimate_between(later, earlier, estimator)
        valid = resize_image(motion.valid.astype(np.float32), grid).clip(0, 1)
        return cls(motion, compute_sample_positions(motion.flow, grid, Box(0, 0, *grid)), valid)

    def align_cells(self, earlier: FrameView, later: FrameView) -> tuple[Pixels, Pixels]:
        """Return the cell images of both frames, with `earlier` warped onto `later`."""
        grid = self.valid.shape[1], self.valid.shape[0]
        return sample_bicubic(get_cells(earlier, grid), self.to_earlier), get_cells(later, grid)

    def compute_levels(self, cells: Pixels) -> Pixels:
        """Return [mean Y, mean Cr, mean Cb, std Y] over the cells that are visible in both frames."""
        weights = self.valid + 1e-6
        mean = np.average(cells, (0, 1), weights)
        return np.r_[mean, np.sqrt(np.average(np.square(cells[..., 0] - mean[0]), weights=weights))].astype(np.float32)
