"""VBench's temporal flickering score (Huang et al., 2024). It ignores motion, so a frozen clip is perfect."""

import cv2

from flickerlab.features.batch import FramePair
from flickerlab.features.extractor import SCALAR, FeatureExtractor, map_pairs
from flickerlab.metrics.base import Metric, make_mean_pool


def _compute_score(pair: FramePair) -> float:
    first, second = (frame.whole_output.get_rgb8() for frame in (pair.first, pair.second))
    return 1 - cv2.norm(first, second, cv2.NORM_L1) / first.size / 255


_EXTRACTOR = FeatureExtractor("vbench", map_pairs(_compute_score), SCALAR, runs_on_host=True, pairs="all")
FLICKER_VBENCH = Metric(
    name="flicker@vbench",
    summary="1 less the mean absolute difference of adjacent frames, as in VBench",
    higher_is_better=True,
    extractors=(_EXTRACTOR,),
    pool=make_mean_pool(_EXTRACTOR),
    per_shot=False,
)
