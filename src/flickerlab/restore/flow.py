"""Optical flow and validity masks for batches of clips, from the metrics' estimators. Not differentiable."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from math import ceil
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from flickerlab.errors import UsageError
from flickerlab.features.flow import FlowField
from flickerlab.features.frame_view import FrameView
from flickerlab.flow.dis import Dis
from flickerlab.flow.estimator import Estimator
from flickerlab.ops import warp
from flickerlab.ops.box import Box
from flickerlab.ops.image import Image, get_bounds
from flickerlab.restore.models.restorer import require_clips
from flickerlab.video.limits import MIN_SIDE
from flickerlab.video.read import open_clip


class Flows(NamedTuple):
    """Forward and backward flow, each (B, T - 1, 2, H, W), in pixels."""

    forward: Tensor
    """From frame t to frame t + 1."""
    backward: Tensor
    """From frame t + 1 to frame t."""

    def compose_between(self, start: int, end: int) -> Tensor:
        """Return the (B, 2, H, W) flow from frame `start` to frame `end`, by composing the per-frame flows."""
        steps = self.forward[:, start:end] if start < end else self.backward[:, end:start].flip(1)
        total = steps.new_zeros(len(steps), *steps.shape[2:])
        for step in steps.unbind(1):
            total = total + warp.warp_planes(step, total)
        return total


def flows_of(frames: Tensor, estimator: Estimator | None = None) -> Flows:
    """Estimate the flow in both directions between consecutive frames.

    Args:
        frames: (B, T, 3, H, W) clips in 0..1.
        estimator: The flow estimator. The default is DIS.

    Returns:
        `forward` (frame t to t + 1) and `backward` (frame t + 1 to t), each (B, T - 1, 2, H, W), in pixels.

    Raises:
        InputError: `frames` has values outside 0..1.

    Example:
        >>> frames = torch.from_numpy(clip[:3]).permute(0, 3, 1, 2)[None] / 255
        >>> flows_of(frames).forward.shape
        torch.Size([1, 2, 2, 64, 96])
    """
    if frames.shape[1] < 2:
        return Flows(*torch.zeros(2, len(frames), 0, 2, *frames.shape[3:], device=frames.device))
    flows_by_direction = _estimate_both_directions(_iter_frame_pairs(frames), estimator or Dis())
    return Flows(*(resize_flows(_stack_fields(flows, frames), frames) for flows in flows_by_direction))


class FullFrameFlows:
    """The full-frame flow of `flows_of`, for frames that are too large for one tensor and are processed in tiles."""

    def __init__(self, frames: Sequence[Image]) -> None:
        self._size = get_bounds(frames[0]).size
        # Estimate from RGB, as in training, rather than from the video's luma plane.
        views = (FrameView(next(open_clip(frame.read_rgb()[None]).iter_frames())) for frame in frames)
        self._flows_by_direction = _estimate_both_directions(pairwise(views), Dis())

    def crop_to(self, box: Box, device: torch.device) -> Flows:
        parts = (
            torch.stack([warp.resize_flow(flow, self._size, box) for flow in flows])
            for flows in self._flows_by_direction
        )
        return Flows(*(part[None].to(device) for part in parts))


def flow_and_mask(
    frames: Tensor,
    *,
    consistency: bool | float = True,
    photometric: float | None = None,
    estimator: Estimator | None = None,
) -> tuple[Tensor, Tensor]:
    """Estimate the forward flow and its validity mask, for the temporal losses.

    Pixels whose flow leaves the frame are always masked.

    Args:
        frames: (B, T, 3, H, W) ground truth or input clips in 0..1, with T >= 2.
        consistency: Maximum forward-backward flow error, in pixels. True selects the metrics' threshold, which grows
            with the motion, and False disables the test.
        photometric: Maximum mean absolute RGB difference after warping, in 0..1. None disables the test.
        estimator: The flow estimator. The default is DIS.

    Returns:
        The (B, T - 1, 2, H, W) flow in pixels, and the (B, T - 1, 1, H, W) mask in 0..1.

    Raises:
        UsageError: `frames` has the wrong shape, or has a `grad_fn`, as a model's output does.
        InputError: `frames` has values outside 0..1.

    Example:
        >>> flow, mask = flow_and_mask(torch.from_numpy(clip[:3]).permute(0, 3, 1, 2)[None] / 255)
        >>> flow.shape, mask.shape
        (torch.Size([1, 2, 2, 64, 96]), torch.Size([1, 2, 1, 64, 96]))
    """
    require_clips(frames)
    if frames.shape[1] < 2:
        raise UsageError(f"frames must have at least 2 frames per clip, got shape {tuple(frames.shape)}.")
    if frames.grad_fn is not None:
        raise UsageError(
            "frames has a grad_fn, as a model's output does. Flow estimated from the output would mask its flicker: "
            "pass the ground truth or the input. If frames is the input, detach it."
        )
    frames = frames.detach().float()
    if consistency is True:
        flow_estimator = estimator or Dis()
        motions = [FlowField.estimate_between(*pair, flow_estimator) for pair in _iter_frame_pairs(frames)]
        flow = resize_flows(_stack_fields([motion.flow for motion in motions], frames), frames)
        mask = resize_fields(
            _stack_fields([torch.from_numpy(motion.valid)[None].float() for motion in motions], frames), frames
        )
    else:
        flow, backward = flows_of(frames, estimator)
        half = flow.new_tensor(frames.shape[:2:-1])[:, None, None] / 2
        mask = ((warp.compute_targets(flow) + 0.5 - half).abs() <= half).all(2, keepdim=True).float()
        if consistency is not False:
            mask *= (flow + warp.warp_planes(backward, flow)).norm(dim=2, keepdim=True) <= consistency
    if photometric is not None:
        mask *= (frames[:, :-1] - warp.warp_planes(frames[:, 1:], flow)).abs().mean(2, keepdim=True) <= photometric
    return flow, mask


def resize_fields(fields: Tensor, like: Tensor) -> Tensor:
    """Resize (B, T, C, h, w) `fields` to the height and width of `like`."""
    if fields.shape[-2:] == like.shape[-2:]:
        return fields
    is_downscaling = fields.shape[-1] > like.shape[-1]
    flat = functional.interpolate(fields.flatten(0, 1), like.shape[-2:], mode="area" if is_downscaling else "bilinear")
    return flat.unflatten(0, fields.shape[:2])


def resize_flows(flows: Tensor, like: Tensor) -> Tensor:
    """Resize `flows` like `resize_fields`, and rescale the vectors to the new resolution."""
    ratios = [like.shape[axis] / flows.shape[axis] for axis in (-1, -2)]
    return resize_fields(flows, like) * flows.new_tensor(ratios)[:, None, None]


def _estimate_both_directions(
    pairs: Iterable[tuple[FrameView, FrameView]], flow_estimator: Estimator
) -> list[list[Tensor]]:
    prepared = [[view.prepare_flow_input(flow_estimator) for view in pair] for pair in pairs]
    return [
        [flow_estimator.estimate_flow(*pair[::direction]).nan_to_num(0, 0, 0) for pair in prepared]
        for direction in (1, -1)
    ]


def _iter_frame_pairs(frames: Tensor) -> Iterator[tuple[FrameView, FrameView]]:
    factor = ceil(MIN_SIDE / min(frames.shape[-2:]))
    for clip in frames.detach().float().cpu():
        upscaled = functional.interpolate(clip, scale_factor=factor, mode="bilinear") if factor > 1 else clip
        yield from pairwise(map(FrameView, open_clip(upscaled, name="the batch").iter_frames()))


def _stack_fields(fields: list[Tensor], frames: Tensor) -> Tensor:
    return torch.stack(fields).unflatten(0, (len(frames), -1)).to(frames.device)
