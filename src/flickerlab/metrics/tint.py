"""The output's mean RGB less the anchor's, in 8-bit levels. A constant shift is reported here, and is not flicker."""

import numpy as np
import torch
from torch import Tensor

from flickerlab.features.batch import PairBatch
from flickerlab.features.extractor import FeatureExtractor, Features
from flickerlab.features.frame_view import FrameView
from flickerlab.metrics.base import FeatureSource, Metric
from flickerlab.ops.image import get_bounds
from flickerlab.ops.primitives import compute_mean, split_for_device
from flickerlab.results.result import Measurement
from flickerlab.rules import ANCHOR_ROLES, GateRule


def _compute_mean_color(view: FrameView) -> Tensor:
    frame = get_bounds(view)
    sums = [compute_mean(view.load_rgb(band)) * band.area for band in split_for_device(frame, view.device)]
    return torch.stack(sums).sum(0) / frame.area


def _extract_shift(batch: PairBatch) -> Features:
    output, anchor = batch.frames.stack_views(_compute_mean_color)
    return {"shift": 255 * (output - anchor)}


def _pool_tint(source: FeatureSource) -> Measurement:
    if not (table := source.get_table(_EXTRACTOR)):
        return Measurement(value=None)
    shift = table["shift"].mean(axis=0)
    channels = dict(zip(("red", "green", "blue"), shift.tolist(), strict=True))
    return Measurement(value=float(np.abs(shift).max()), channels=channels)


_EXTRACTOR = FeatureExtractor("tint", _extract_shift, {"shift": (3,)}, "frame", max_rows=8)
TINT = Metric(
    name="tint",
    summary="constant shift of colour or brightness, in 8-bit levels",
    higher_is_better=False,
    extractors=(_EXTRACTOR,),
    pool=_pool_tint,
    needs="anchor",
    per_shot=False,
    rule=GateRule(reported_with=ANCHOR_ROLES),
)
