"""The fraction of pixels whose flow stays in the frame and agrees with the backward flow."""

from collections.abc import Iterator

from flickerlab.features.batch import FramePair, PairBatch
from flickerlab.features.extractor import SCALAR, FeatureExtractor, Features
from flickerlab.metrics.base import Metric, make_mean_pool
from flickerlab.results.result import Diagnosis, Result
from flickerlab.rules import ALL_ROLES, GateRule


def _extract_coverage(batch: PairBatch) -> Features:
    valid = batch.load_scoring_flow().valid
    return {"value": valid.sum((1, 2)).double() / valid[0].numel()}


def _diagnose_flow(result: Result) -> Iterator[Diagnosis]:
    if any((check.name, check.status) == ("coverage", "inconclusive") for check in result.checks or []):
        finding = "The flow lost the motion in some frames, so wLPIPS would score the warp."
        yield Diagnosis(name="flow_failure", finding=finding, advice="Try --flow raft.")


_EXTRACTOR = FeatureExtractor(
    "coverage", _extract_coverage, SCALAR, requires=(FramePair.get_scoring_flow,), is_anchor_only=True
)
COVERAGE = Metric(
    name="coverage",
    summary="fraction of the frame with valid flow",
    higher_is_better=True,
    extractors=(_EXTRACTOR,),
    pool=make_mean_pool(_EXTRACTOR),
    models=("flow",),
    is_charted=True,
    rule=GateRule(
        default_limits=dict.fromkeys(ALL_ROLES, 0.5),
        prerequisite_reason="the flow is valid in only {value:.1%} of the frame in {frames}; "
        "--flow raft follows larger motion, and fvd@patch needs no flow",
        diagnose=_diagnose_flow,
    ),
)
