"""Warping error (Lai et al., 2018): the difference that remains in a pair after warping along the flow."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import nan

import torch
from torch import Tensor

from flickerlab.features.batch import FramePair
from flickerlab.features.extractor import SCALAR, FeatureExtractor, map_pairs
from flickerlab.features.flow import FlowField, resize_mask, warp_region
from flickerlab.features.frame_view import FrameView, read_tensor
from flickerlab.metrics.base import Metric, make_mean_pool
from flickerlab.ops import warp
from flickerlab.ops.box import Box
from flickerlab.ops.image import Image, Pixels, get_bounds, resize_image
from flickerlab.ops.primitives import BAND_PIXELS
from flickerlab.rules import GateRule


def _compute_error(first: Image, second: Image, field: FlowField, penalty: Callable[[Tensor], Tensor]) -> float:
    """Return the mean over valid pixels and channels, or NaN if none is valid."""
    frame, error, valid_count = get_bounds(first), 0.0, 0.0
    for band in frame.split_bands(BAND_PIXELS):
        weights = resize_mask(torch.from_numpy(field.valid), frame.size, band)
        residual = warp_region(second, field.flow, band).sub_(read_tensor(first, band))
        error += penalty(residual).mul_(weights).sum().item()
        valid_count += weights.sum().item()
    return error / (3 * valid_count) if valid_count else nan


def _compute_lai_error(first: Image, second: Image, field: FlowField) -> float:
    smooth = replace(field, valid=field.valid & ~warp.find_motion_boundaries(field.flow).numpy())
    return _compute_error(first, second, smooth, torch.square)


def _compute_ewarp(pair: FramePair) -> float:
    return _compute_error(pair.first.output, pair.second.output, pair.get_scoring_flow(), torch.abs)


def _compute_lai(pair: FramePair) -> float:
    outputs, anchors = zip(pair.first.compared, pair.second.compared, strict=True)
    is_scored_area = anchors == (pair.first.anchor, pair.second.anchor)
    field = pair.get_scoring_flow() if is_scored_area else pair.get_shared_flow("whole flow", anchors[0], anchors[1])
    return _compute_lai_error(outputs[0], outputs[1], field)


@dataclass(frozen=True)
class _HalvedImage:
    """Bilinear halving, which is the mean of each 2x2 block."""

    image: Image
    width: int
    height: int

    def read_rgb(self, box: Box | None = None) -> Pixels:
        box = box or get_bounds(self)
        return resize_image(self.image.read_rgb(Box(*(2 * side for side in box))), box.size)

    def read_luma(self) -> Pixels:
        return resize_image(self.image.read_luma()[: 2 * self.height, : 2 * self.width], get_bounds(self).size)


def _compute_evalcrafter(pair: FramePair) -> float:
    def get_halved(view: FrameView) -> FrameView:
        return view.memoize("halved", lambda: FrameView(_HalvedImage(view.image, view.width // 2, view.height // 2)))

    first, second = get_halved(pair.first.whole_output), get_halved(pair.second.whole_output)
    field = FlowField.estimate_between(first, second, pair.models.evalcrafter_flow())
    return 3 * 1000 * _compute_lai_error(first, second, field)


_EWARP = FeatureExtractor("ewarp", map_pairs(_compute_ewarp), SCALAR, runs_on_host=True)
_LAI = FeatureExtractor("ewarp@lai", map_pairs(_compute_lai), SCALAR, runs_on_host=True, pairs="matched")
_EVALCRAFTER = FeatureExtractor(
    "ewarp@evalcrafter", map_pairs(_compute_evalcrafter), SCALAR, runs_on_host=True, pairs="all"
)
_NO_FLOW_REASON = "no pixel has valid flow"

EWARP = Metric(
    name="ewarp",
    summary="absolute warping error along the anchor's flow, on a scale of 0 to 1",
    higher_is_better=False,
    extractors=(_EWARP,),
    pool=make_mean_pool(_EWARP, _NO_FLOW_REASON),
    models=("flow",),
    rule=GateRule(uses_flow=True),
)
EWARP_LAI = Metric(
    name="ewarp@lai",
    summary="squared warping error along the anchor's flow, with the mask of Lai et al.",
    higher_is_better=False,
    extractors=(_LAI,),
    pool=make_mean_pool(_LAI, _NO_FLOW_REASON),
    needs="anchor",
    models=("flow",),
    per_shot=False,
)
EWARP_EVALCRAFTER = Metric(
    name="ewarp@evalcrafter",
    summary="squared warping error x1000 along the output's own flow at half size, after EvalCrafter",
    higher_is_better=False,
    extractors=(_EVALCRAFTER,),
    pool=make_mean_pool(_EVALCRAFTER, _NO_FLOW_REASON),
    models=("evalcrafter_flow",),
    per_shot=False,
)
