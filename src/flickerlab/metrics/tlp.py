"""tLP (Chu et al., 2020): the error in LPIPS between adjacent frames. The published forms use AlexNet and no warp."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import nan

import numpy as np

from flickerlab.features.batch import FramePair
from flickerlab.features.extractor import SCALAR, FeatureExtractor, map_pairs
from flickerlab.features.lpips import compute_alex_distance
from flickerlab.metrics.base import FeatureSource, Metric
from flickerlab.metrics.tecogan import SKIPPED_END_FRAMES, TOO_SMALL_REASON, compute_central_box
from flickerlab.metrics.wlpips import WLPIPS
from flickerlab.ops.box import Box
from flickerlab.ops.image import get_bounds
from flickerlab.results.result import Measurement
from flickerlab.rules import GateRule


def _make_metric(name: str, summary: str, scale: float, crop: Callable[[Box], Box], skipped_end_frames: int) -> Metric:
    def compute_distance(clip_index: int, pair: FramePair) -> float:
        first, second = pair.first.compared[clip_index], pair.second.compared[clip_index]
        area = crop(get_bounds(first))
        return compute_alex_distance(pair.models.alex(), first, second, area) if area.area else nan

    extractors = tuple(
        FeatureExtractor(
            f"{name} {clip_index}",
            map_pairs(partial(compute_distance, clip_index)),
            SCALAR,
            runs_on_host=True,
            pairs="matched",
            skipped_end_frames=skipped_end_frames,
            is_anchor_only=bool(clip_index),
        )
        for clip_index in (0, 1)
    )

    def pool_error(source: FeatureSource) -> Measurement:
        output, reference = map(source.get_table, extractors)
        if not output:
            return Measurement(value=None, reason=TOO_SMALL_REASON if skipped_end_frames else None)
        return Measurement(value=scale * float(np.abs(output["value"] - reference["value"]).mean()))

    return Metric(name, summary, False, extractors, pool_error, needs="reference", models=("alex",), per_shot=False)


TLP = replace(
    WLPIPS,
    name="tlp",
    summary="LPIPS between adjacent frames after warping: the same as wlpips",
    rule=GateRule(uses_flow=True),
)
TLP_TECOGAN = _make_metric(
    "tlp@tecogan", "error in frame-to-frame LPIPS x100, as in TecoGAN", 100, compute_central_box, SKIPPED_END_FRAMES
)
TLP_STABLEVSR = _make_metric(
    "tlp@stablevsr", "error in frame-to-frame LPIPS x1000, as in StableVSR", 1000, lambda frame: frame, 0
)
