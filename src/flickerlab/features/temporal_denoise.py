"""Motion-compensated denoising of a source frame.

A noisy source changes so much between frames that, as the floor, it would excuse any amount of shimmer.
"""

from collections.abc import Sequence

import cv2
import numpy as np
import torch
from torch import Tensor

from flickerlab.features.flow import warp_region
from flickerlab.features.frame_view import FrameView, read_tensor
from flickerlab.flow.dis import Dis
from flickerlab.ops.box import Box, split_evenly
from flickerlab.ops.image import Image, Pixels, get_bounds
from flickerlab.ops.primitives import blur_box, upload_array

RADIUS_FRAMES = 4
_ESTIMATOR = Dis(max_pixels=150_000)
_NOISE_PATCH_PIXELS, _NOISE_WINDOW_PIXELS, _NOISE_GRID = 96, 8, 3
_MIN_NOISE_CELL_PIXELS = 32
_NOISE_QUANTILE = 0.35
_MIN_NOISE_VARIANCE = (0.1 / 255) ** 2
_MAX_RESIDUAL_RATIO = 3
"""A neighbour's weight falls from 1 to 0 as its residual energy goes from this less 1 to this, in noise variances."""


class DenoisedImage:
    """`frames[index]`, averaged along the flow with up to RADIUS_FRAMES neighbours on each side."""

    def __init__(self, frames: Sequence[FrameView], index: int) -> None:
        centre, device = frames[index], frames[index].device
        self.width, self.height = centre.width, centre.height
        flows = {
            other: _ESTIMATOR.estimate_flow(*(view.prepare_flow_input(_ESTIMATOR) for view in (centre, frames[other])))
            for other in range(len(frames))
            if 0 < abs(other - index) <= RADIUS_FRAMES
        }
        # The larger of the two, since a held frame equals one of its neighbours.
        adjacent = [other for other in (index - 1, index + 1) if other in flows]
        self._noise_variance = max(_estimate_noise(centre, frames[other], flows[other]) for other in adjacent)
        # New views: those in `frames` memoise their own denoised images, and would keep the whole shot alive.
        self._centre = FrameView(centre.image, device)
        self._neighbours = [
            (
                FrameView(frames[other].image, device),
                flow if device.type == "cpu" else upload_array(flow.numpy(), device),
            )
            for other, flow in flows.items()
        ]

    def load_rgb(self, box: Box | None = None) -> Tensor:
        box = box or get_bounds(self)
        region = box.expand_by(1).clip_to(get_bounds(self))
        centre = self._centre.load_rgb(region).contiguous()
        correction, total_weight = torch.zeros_like(centre), torch.ones_like(centre[0])
        for neighbour, flow in self._neighbours:
            residual = warp_region(neighbour, flow, region, "bicubic").sub_(centre)
            energy = blur_box(residual.square().mean(0), 3)
            weight = (_MAX_RESIDUAL_RATIO - energy / self._noise_variance).clamp_(0, 1)
            correction.addcmul_(residual, weight)
            total_weight += weight
        return (centre + correction / total_weight)[:, *box.to_local(region).slices].clamp(0, 1)

    def load_luma(self) -> Tensor:
        return upload_array(self.read_luma(), self._centre.device)

    def read_rgb(self, box: Box | None = None) -> Pixels:
        return self.load_rgb(box).permute(1, 2, 0).contiguous().numpy(force=True)

    def read_luma(self) -> Pixels:
        return np.asarray(cv2.cvtColor(self.read_rgb(), cv2.COLOR_RGB2GRAY))


def _estimate_noise(centre: Image, neighbour: Image, flow: Tensor) -> float:
    """Return the residual's variance where the flow fits, on the host. Clipped and static areas are skipped."""
    rows, columns = (
        split_evenly(0, side, min(_NOISE_GRID, side // _MIN_NOISE_CELL_PIXELS))
        for side in (centre.height, centre.width)
    )
    variances = []
    for top, bottom in rows:
        for left, right in columns:
            patch = Box((left + right) // 2, (top + bottom) // 2, 0, 0).expand_by(_NOISE_PATCH_PIXELS // 2)
            patch = patch.clip_to(Box.from_edges(left, top, right, bottom))
            residual = warp_region(neighbour, flow, patch, "bicubic") - read_tensor(centre, patch)
            mean_square, mean = (blur_box(values, _NOISE_WINDOW_PIXELS) for values in (residual.square(), residual))
            variance = (mean_square - mean.square()).mean(0).numpy()
            variances.append(variance[variance > _MIN_NOISE_VARIANCE])
    pooled = np.concatenate(variances)
    return float(np.quantile(pooled, _NOISE_QUANTILE)) if pooled.size else _MIN_NOISE_VARIANCE
