"""The distance of the output's optical flow from the anchor's, in pixels.

tOF is from Chu et al., 2020. `inconsistency` is the mean of TIG-SVQA's map (Li et al., arXiv 2412.18933).
"""

from math import nan

import numpy as np
import torch

from flickerlab.features.batch import FramePair
from flickerlab.features.extractor import SCALAR, FeatureExtractor, map_pairs
from flickerlab.features.farneback import get_inconsistency_map
from flickerlab.metrics.base import Metric, make_mean_pool
from flickerlab.metrics.tecogan import SKIPPED_END_FRAMES, TOO_SMALL_REASON, compute_central_box
from flickerlab.ops.image import Pixels, get_bounds
from flickerlab.rules import GateRule


def _compute_tof(pair: FramePair) -> float:
    anchor, estimator = pair.get_anchor_flow(), pair.models.flow()
    if not anchor.valid.any():
        return nan
    flow = estimator.estimate_flow(
        *(frame.output.prepare_flow_input(estimator, anchor.size) for frame in pair.anchored)
    )
    scale = torch.tensor(pair.size) / torch.tensor(anchor.size)
    error = (flow.nan_to_num(0, 0, 0) - anchor.flow) * scale[:, None, None]
    return float(torch.hypot(*error).numpy()[anchor.valid].mean())


def _compute_tecogan(pair: FramePair) -> float:
    area = compute_central_box(get_bounds(pair.first.compared[0]))
    return float(get_inconsistency_map(pair)[area.slices].mean(dtype=float)) if area.area else nan


def _compute_stablevsr(pair: FramePair) -> float:
    raft = pair.models.stablevsr_flow()

    def estimate_backward(clip_index: int) -> Pixels:
        views = (frame.compared[clip_index] for frame in (pair.second, pair.first))
        return raft.estimate_flow(*(view.prepare_flow_input(raft) for view in views)).numpy()

    reference = np.frombuffer(pair.load_shared("stablevsr", lambda: estimate_backward(1).tobytes()), np.float32)
    return 10 * float(np.abs(estimate_backward(0).ravel() - reference).mean(dtype=float))


_TOF = FeatureExtractor("tof", map_pairs(_compute_tof), SCALAR, runs_on_host=True, pairs="anchored")
_TECOGAN = FeatureExtractor(
    "tof@tecogan",
    map_pairs(_compute_tecogan),
    SCALAR,
    runs_on_host=True,
    pairs="matched",
    skipped_end_frames=SKIPPED_END_FRAMES,
)
_STABLEVSR = FeatureExtractor(
    "tof@stablevsr", map_pairs(_compute_stablevsr), SCALAR, runs_on_host=True, pairs="matched"
)
_INCONSISTENCY = FeatureExtractor(
    "inconsistency", map_pairs(lambda pair: get_inconsistency_map(pair).mean(dtype=float)), SCALAR, runs_on_host=True
)

TOF = Metric(
    name="tof",
    summary="distance of the output's flow from the anchor's, in pixels",
    higher_is_better=False,
    extractors=(_TOF,),
    pool=make_mean_pool(_TOF),
    needs="anchor",
    models=("flow",),
    rule=GateRule(uses_flow=True),
)
TOF_TECOGAN = Metric(
    name="tof@tecogan",
    summary="Farneback flow error in pixels, as in TecoGAN",
    higher_is_better=False,
    extractors=(_TECOGAN,),
    pool=make_mean_pool(_TECOGAN, TOO_SMALL_REASON),
    needs="reference",
    per_shot=False,
)
TOF_STABLEVSR = Metric(
    name="tof@stablevsr",
    summary="RAFT flow error x10, as in StableVSR",
    higher_is_better=False,
    extractors=(_STABLEVSR,),
    pool=make_mean_pool(_STABLEVSR),
    needs="reference",
    models=("stablevsr_flow",),
    per_shot=False,
)
INCONSISTENCY = Metric(
    name="inconsistency",
    summary="mean of TIG-SVQA's flow-difference map, in pixels",
    higher_is_better=False,
    extractors=(_INCONSISTENCY,),
    pool=make_mean_pool(_INCONSISTENCY),
    needs="reference",
)
