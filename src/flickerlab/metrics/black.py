"""The fraction of a frame that is black where the anchor is lit, or 1 where only the output is blank."""

from flickerlab.features.blank import compute_blank_fraction
from flickerlab.features.extractor import SCALAR, FeatureExtractor
from flickerlab.metrics.base import Metric, make_mean_pool
from flickerlab.rules import ANCHOR_ROLES, GateRule, SanityCheck

_EXTRACTOR = FeatureExtractor("black", lambda batch: {"value": compute_blank_fraction(batch.frames)}, SCALAR, "frame")
BLACK = Metric(
    name="black",
    summary="fraction of the frame that went black or blank",
    higher_is_better=False,
    extractors=(_EXTRACTOR,),
    pool=make_mean_pool(_EXTRACTOR),
    needs="anchor",
    rule=GateRule(
        default_limits=dict.fromkeys(ANCHOR_ROLES, 0.1),
        sanity_check=SanityCheck(1, "black or blank", "{value:.0%} of the frame is black where the {role} is not"),
    ),
)
