"""Motion blur and rolling shutter, simulated along the clip's optical flow."""

from collections.abc import Iterable, Iterator
from itertools import chain, pairwise
from math import ceil

import torch
from torch import Tensor

from flickerlab.ops import warp
from flickerlab.ops.image import Pixels
from flickerlab.restore.degradation.parameters import FrameParameters
from flickerlab.restore.flow import flow_and_mask

_MIN_FLOW_COVERAGE = 0.5
"""Below this fraction of valid flow, a frame pair is treated as a cut."""
_MAX_TAP_COUNT = 32


def apply_shutter(images: Iterator[Pixels], frame_parameters: Iterable[FrameParameters]) -> Iterator[Pixels]:
    return (
        _integrate_exposure(*image_and_flow, parameters)
        for image_and_flow, parameters in zip(_iter_with_flow(images), frame_parameters, strict=False)
    )


def _iter_with_flow(images: Iterator[Pixels]) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each frame with its flow to the next frame or, at the end of a shot, its negated flow to the previous."""
    earlier = None
    for current, later in pairwise(chain((torch.from_numpy(image).permute(2, 0, 1) for image in images), [None])):
        assert current is not None
        motion = torch.zeros_like(current[:2])
        for other, sign in ((later, 1), (earlier, -1)):
            if other is not None:
                flow, mask = flow_and_mask(torch.stack([current, other])[None])
                if mask.mean() >= _MIN_FLOW_COVERAGE:
                    motion = sign * flow[0, 0]
                    break
        yield current, motion
        earlier = current


def _integrate_exposure(image: Tensor, flow: Tensor, parameters: FrameParameters) -> Pixels:
    """Return the mean of `image` warped along `flow` over each row's exposure interval."""
    delay = parameters.rolling_shutter * torch.linspace(-0.5, 0.5, image.shape[1])[:, None]
    tap_count = min(_MAX_TAP_COUNT, 1 + ceil(2 * parameters.motion_blur * flow.abs().max().item()))
    times = (delay + parameters.motion_blur * ((tap + 0.5) / tap_count - 0.5) for tap in range(tap_count))
    total = sum(
        (warp.sample_planes(image, warp.compute_targets(-time * flow), "bicubic") for time in times), torch.zeros(())
    )
    return (total / tap_count).permute(1, 2, 0).contiguous().numpy()
