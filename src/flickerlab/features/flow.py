"""The flow between two frames, its validity mask, and warping along it."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from flickerlab.features.frame_view import FrameView, read_tensor
from flickerlab.flow.estimator import Estimator
from flickerlab.ops import warp
from flickerlab.ops.box import Box
from flickerlab.ops.image import Image, Pixels, Size, compute_sampling_region, get_bounds
from flickerlab.ops.primitives import split_for_device, upload_array, uses_opencv

_FALLBACK_COVERAGE = 0.6
"""Below this valid fraction, the estimator's fallback is tried too."""


@dataclass(frozen=True)
class FlowField:
    """On the host, at the size at which it was solved."""

    flow: Tensor
    """(2, h, w), in pixels."""
    valid: NDArray[np.bool_]

    @classmethod
    def estimate_between(cls, first: FrameView, second: FrameView, estimator: Estimator) -> FlowField:
        inputs = first.prepare_flow_input(estimator), second.prepare_flow_input(estimator)

        def solve_both_ways(solver: Estimator) -> FlowField:
            forward, backward = solver.estimate_flow(*inputs), solver.estimate_flow(*inputs[::-1])
            return cls(forward.nan_to_num(0, 0, 0), warp.compute_valid_mask(forward, backward).numpy())

        field = solve_both_ways(estimator)
        if field.valid.mean() < _FALLBACK_COVERAGE and (fallback := estimator.get_fallback(field.size)):
            return max(field, solve_both_ways(fallback), key=lambda candidate: int(candidate.valid.sum()))
        return field

    @classmethod
    def from_bytes(cls, stored: bytes, size: Size) -> FlowField:
        width, height = size
        flow = np.frombuffer(stored, np.float32, 2 * width * height).reshape(2, height, width)
        valid = np.unpackbits(np.frombuffer(stored, np.uint8, offset=flow.nbytes), count=width * height)
        return cls(torch.tensor(flow), valid.reshape(height, width).astype(bool))

    @property
    def size(self) -> Size:
        return self.valid.shape[1], self.valid.shape[0]

    def to_bytes(self) -> bytes:
        return self.flow.numpy().tobytes() + np.packbits(self.valid).tobytes()

    def to_tensors(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Return the flow and the mask on `device`."""
        if device.type == "cpu":
            return self.flow, torch.from_numpy(self.valid)
        return upload_array(self.flow.numpy(), device), upload_array(self.valid, device)

    def warp_arrays(self, *second_planes: Pixels) -> list[Pixels]:
        """Warp planes of the second frame, at the flow's size, to the first frame."""
        return list(warp.warp_planes(torch.from_numpy(np.stack(second_planes)), self.flow).numpy())


def resize_mask(valid: Tensor, size: Size, box: Box) -> Tensor:
    """Return an (h, w) mask as (1, H, W) weights in 0..1, over `box` of a frame of `size`."""
    weights = valid[None].float()
    return torch.cat([warp.resize_field(weights, size, band) for band in split_for_device(box, valid.device)], dim=1)


def warp_region(second: Image, flow: Tensor, box: Box, mode: str = "bilinear") -> Tensor:
    """Return `box` of the second frame, at its own resolution, warped to the first by a flow of any size.

    The result is (3, h, w) on the flow's device. The CPU converts only the pixels that each band samples.
    """
    frame, warped = get_bounds(second), flow.new_empty(3, box.height, box.width)
    for band in split_for_device(box, flow.device):
        positions = warp.compute_targets(warp.resize_flow(flow, frame.size, band), band.x, band.y)
        if isinstance(second, FrameView) and second.device == flow.device and not uses_opencv(flow.device):
            pixels = second.load_rgb()
        else:
            (left, right), (top, bottom) = ([end.item() for end in axis.aminmax()] for axis in positions)
            region = compute_sampling_region(left, top, right, bottom, frame)
            positions -= positions.new_tensor([region.x, region.y])[:, None, None]
            pixels = read_tensor(second, region)
        warped[:, *band.to_local(box).slices] = warp.sample_planes(pixels, positions, mode)
    return warped
