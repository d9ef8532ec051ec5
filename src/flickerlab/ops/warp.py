"""Sampling along optical flow, and the validity mask. Pure and differentiable, on any device.

Images are (..., C, H, W). A flow is (..., 2, H, W): x then y, in pixels, from a frame to the next.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from flickerlab.ops.box import Box


def make_pixel_grid(box: Box, device: torch.device) -> Tensor:
    """Return each pixel's (x, y), as (2, H, W)."""
    rows, columns = (torch.arange(span.start, span.stop, device=device, dtype=torch.float32) for span in box.slices)
    return torch.stack(torch.meshgrid(columns, rows, indexing="xy"))


def sample_planes(planes: Tensor, positions: Tensor, mode: str = "bilinear") -> Tensor:
    """Sample at (..., 2, h, w) pixel positions. Edges are replicated."""
    height, width = planes.shape[-2:]
    x, y = positions.unbind(-3)
    grid = torch.stack([x * (2 / max(width - 1, 1)) - 1, y * (2 / max(height - 1, 1)) - 1], dim=-1)
    sampled = functional.grid_sample(
        planes.reshape(-1, *planes.shape[-3:]),
        grid.reshape(-1, *grid.shape[-3:]),
        mode=mode,
        padding_mode="border",
        align_corners=True,
    )
    return sampled.reshape(*planes.shape[:-2], *positions.shape[-2:])


def compute_targets(flow: Tensor, x: int = 0, y: int = 0) -> Tensor:
    """Return x + f(x), for a flow whose first pixel is at (x, y)."""
    return make_pixel_grid(Box(x, y, flow.shape[-1], flow.shape[-2]), flow.device) + flow


def warp_planes(second: Tensor, flow: Tensor) -> Tensor:
    """Return the second frame sampled at x + f(x), which aligns it with the first."""
    return sample_planes(second, compute_targets(flow))


def compute_valid_mask(forward: Tensor, backward: Tensor) -> Tensor:
    """(..., H, W): true where a pixel stays in the frame and the two flows agree (Sundaram et al., 2010)."""
    height, width = forward.shape[-2:]
    positions = compute_targets(forward)
    x, y = positions.unbind(-3)
    inside = (x >= -0.5) & (x <= width - 0.5) & (y >= -0.5) & (y <= height - 0.5)
    back = sample_planes(backward, positions)
    mismatch = (forward + back).square().sum(-3)
    return inside & (mismatch < 0.01 * (forward.square() + back.square()).sum(-3) + 0.5)


def find_motion_boundaries(flow: Tensor) -> Tensor:
    """(..., H, W): true where the flow changes sharply towards the next pixel (Sundaram et al., 2010)."""
    across, down = functional.pad(flow.diff(dim=-1), (0, 1)), functional.pad(flow.diff(dim=-2), (0, 0, 0, 1))
    return (across.square() + down.square()).sum(-3) > 0.01 * flow.square().sum(-3) + 0.002


def resize_field(field: Tensor, size: tuple[int, int], box: Box) -> Tensor:
    """Return `box` of a (..., C, h, w) field resized bilinearly to `size` (width, height), computing nothing else."""
    if field.shape[-2:] == size[::-1]:
        return field[..., *box.slices]
    positions = (make_pixel_grid(box, field.device) + 0.5) / _make_scale(field, size) - 0.5
    return sample_planes(field, positions.expand(*field.shape[:-3], -1, -1, -1))


def resize_flow(flow: Tensor, size: tuple[int, int], box: Box) -> Tensor:
    """As `resize_field`, with the vectors scaled to the new pixels."""
    return resize_field(flow, size, box) * _make_scale(flow, size)


def sum_masked_pyramid(maps: Sequence[Tensor], mask: Tensor, dtype: torch.dtype | None = None) -> tuple[Tensor, Tensor]:
    """Return each map's sum weighted by `mask`, and the sum of its weights. wLPIPS is the sum of their ratios.

    `mask` is (..., H, W), with at least three dimensions. Map i has that shape with H and W halved i times.
    """
    weights = [mask.flatten(0, -3)]
    while len(weights) < len(maps):
        weights.append(functional.avg_pool2d(weights[-1], 2))
    sums = [(layer.reshape_as(weight) * weight).sum(dtype=dtype) for layer, weight in zip(maps, weights, strict=True)]
    return torch.stack(sums), torch.stack([weight.sum(dtype=dtype) for weight in weights])


def _make_scale(field: Tensor, size: tuple[int, int]) -> Tensor:
    # Filled in on the device: `new_tensor` would wait for all the work that is queued on a GPU.
    return torch.stack([field.new_full((1, 1), new / old) for new, old in zip(size, field.shape[::-1], strict=False)])
