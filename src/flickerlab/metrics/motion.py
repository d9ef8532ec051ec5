"""Whether the output follows the anchor's motion: between the anchor's frames, and in interpolated frames.

`inbetween` separates a moved image (1) from a blend of its anchored neighbours (0); a duplicate and a cross-fade are
both blends. Over moving pixels, it is the new frame's distance from the nearest blend, over the same distance for a
frame warped part of the way along the source's flow. It abstains where the motion is so small that a blend is right.
"""

from torch import Tensor

from flickerlab.features.batch import FrameBatch, FramePair, PairBatch
from flickerlab.features.blank import is_any_blank
from flickerlab.features.extractor import SCALAR, FeatureExtractor, Features, mask_rows
from flickerlab.features.motion import FOLLOWED_MOTION, find_moving_pixels, load_band_pass, sum_planes
from flickerlab.metrics.base import Metric, make_mean_pool
from flickerlab.ops.primitives import make_constant
from flickerlab.ops.warp import warp_planes
from flickerlab.rules import ANCHOR_ROLES, GateRule, SanityCheck

_MIN_MOVING_FRACTION = 0.002
_MIN_VISIBLE_DISTANCE = 1 / 255
_WINDOW_PAIRS = 8


def _extract_inbetween(batch: PairBatch) -> Features:
    flows = batch.load_anchor_flow()

    def load_outputs(frames: FrameBatch) -> Tensor:
        return frames.stack_frames(lambda frame: load_band_pass(frame.output, flows.size))

    first, last, interpolated = map(load_outputs, (*batch.anchored, batch.seconds))
    phase = make_constant([pair.phase for pair in batch.pairs], batch.device).view(-1, 1, 1, 1)
    moving = (find_moving_pixels(first, last, warp_planes(last, flows.flow)) & flows.valid[:, None]).float()
    moved = warp_planes(first, -phase * flows.flow).lerp(warp_planes(last, (1 - phase) * flows.flow), phase)
    change, moving_count = (last - first) * moving, sum_planes(moving)

    def measure_blend_distance(planes: Tensor) -> Tensor:
        step = (planes - first) * moving
        weight = sum_planes(step * change) / sum_planes(change.square())
        return (sum_planes((step - weight.view(-1, 1, 1, 1) * change).square()) / moving_count).sqrt()

    expected = measure_blend_distance(moved)
    is_static = (moving_count < _MIN_MOVING_FRACTION * moving[0].numel()) | (expected <= _MIN_VISIBLE_DISTANCE)
    value = (measure_blend_distance(interpolated) / expected).clamp(max=1)
    return mask_rows({"value": value}, is_static | is_any_blank(*batch.anchored, batch.seconds))


MOTION = Metric(
    name="motion",
    summary="fraction of the anchor's motion that the output follows",
    higher_is_better=True,
    extractors=(FOLLOWED_MOTION,),
    pool=make_mean_pool(FOLLOWED_MOTION),
    needs="anchor",
    models=("flow",),
    is_charted=True,
    rule=GateRule(
        default_limits=dict.fromkeys(ANCHOR_ROLES, 0.6),
        sanity_check=SanityCheck(
            _WINDOW_PAIRS, "frozen", "it follows {value:.0%} of the {role}'s motion, under the limit of {limit:.0%}"
        ),
    ),
)
_INBETWEEN = FeatureExtractor(
    "inbetween", _extract_inbetween, SCALAR, requires=(FramePair.get_anchor_flow,), pairs="interpolated"
)
INBETWEEN = Metric(
    name="inbetween",
    summary="how far interpolated frames are real motion, not copies or blends",
    higher_is_better=True,
    extractors=(_INBETWEEN,),
    pool=make_mean_pool(_INBETWEEN),
    needs="source",
    models=("flow",),
    rule=GateRule(
        default_limits={"source": 0.5},
        requires_interpolation=True,
        sanity_check=SanityCheck(
            _WINDOW_PAIRS, "duplicated or blended", "its new frames score {value:.2f} as real motion, under {limit:g}"
        ),
    ),
)
