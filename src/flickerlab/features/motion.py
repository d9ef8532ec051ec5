"""How much of the anchor's motion the output follows, from 0 (frozen) to 1.

Had the output O followed the anchor's flow, it would have changed by P = O[t+1] - warp(O[t+1]). Its actual change,
O[t+1] - O[t], is projected on P, and divided by the same ratio for the anchor. Gain, tint and blur cancel. A pixel
counts only where the flow explains most of a visible change in the anchor, so noise and flicker are not motion.
"""

import torch
from torch import Tensor

from flickerlab.features.batch import FramePair, PairBatch
from flickerlab.features.blank import is_any_blank
from flickerlab.features.extractor import SCALAR, FeatureExtractor, Features, mask_rows
from flickerlab.features.frame_view import FrameView
from flickerlab.ops.image import Size
from flickerlab.ops.primitives import blur_box, blur_gaussian, compute_std
from flickerlab.ops.warp import warp_planes

_MIN_VISIBLE_CHANGE = 1.5 / 255
_MIN_EXPLAINED_RATIO = 4
_MIN_MOVING_FRACTION = 0.001
_WINDOW_PIXELS = 7
_BAND_SIGMA_PIXELS, _BAND_WINDOW_PIXELS = 1, 15
_MIN_EXPECTED_FRACTION = 0.01


def load_band_pass(view: FrameView, size: Size) -> Tensor:
    """Return (1, h, w) luma without its noise or its local mean."""

    def filter_luma() -> Tensor:
        luma = view.load_resized_luma(size)[None]
        return blur_gaussian(luma, _BAND_SIGMA_PIXELS) - blur_box(luma, _BAND_WINDOW_PIXELS)

    return view.memoize(("band pass", size), filter_luma)


def find_moving_pixels(first: Tensor, second: Tensor, warped: Tensor) -> Tensor:
    """Return where warping the second frame removes most of a visible change."""
    before, after = (blur_box((planes - first).square_(), _WINDOW_PIXELS) for planes in (second, warped))
    return (before > _MIN_VISIBLE_CHANGE**2) & (before > _MIN_EXPLAINED_RATIO * after)


def sum_planes(planes: Tensor) -> Tensor:
    """Return (T,) sums of (T, C, h, w)."""
    return planes.sum((1, 2, 3))


def _extract_motion(batch: PairBatch) -> Features:
    flows = batch.load_anchor_flow()
    (output, anchor), (next_output, next_anchor) = (
        frames.stack_views(lambda view: load_band_pass(view, flows.size)) for frames in batch.anchored
    )
    warped_output, warped_anchor = warp_planes(torch.cat([next_output, next_anchor], 1), flows.flow).split(1, 1)
    moving = (find_moving_pixels(anchor, next_anchor, warped_anchor) & flows.valid[:, None]).float()

    def project_change(first: Tensor, second: Tensor, warped: Tensor) -> tuple[Tensor, Tensor]:
        expected = (second - warped).mul_(moving)
        return sum_planes((second - first).mul_(expected)).double(), sum_planes(expected.square_()).double()

    anchor_followed, anchor_expected = project_change(anchor, next_anchor, warped_anchor)
    followed, expected = project_change(output, next_output, warped_output)
    # Where the output is flat but the anchor moves, it has not followed, however blurred it is elsewhere.
    contrast_ratio = compute_std(output[:, 0]) / compute_std(anchor[:, 0])
    min_expected = _MIN_EXPECTED_FRACTION * anchor_expected * contrast_ratio**2 + 1e-12
    fraction = followed / torch.maximum(expected, min_expected) / (anchor_followed / anchor_expected)
    is_static = sum_planes(moving) < max(_MIN_MOVING_FRACTION * moving[0].numel(), _WINDOW_PIXELS**2)
    return mask_rows({"value": fraction.clamp(0, 1)}, is_static | is_any_blank(*batch.anchored))


FOLLOWED_MOTION = FeatureExtractor(
    "motion", _extract_motion, SCALAR, requires=(FramePair.get_anchor_flow,), pairs="anchored"
)
