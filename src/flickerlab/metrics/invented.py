"""The high-pass residual that the output synthesised, as a multiple of the anchor's residual.

With o and a the two residuals along the flow, it is sqrt((E[o²] - E[oa]² / E[a²]) / E[a²]). The part of the anchor's
that the output passes on is excluded, so kept or reduced grain scores low, and texture made out of noise scores high.
"""

import numpy as np

from flickerlab.features.batch import FramePair
from flickerlab.features.extractor import FeatureExtractor
from flickerlab.features.texture import get_texture
from flickerlab.metrics.base import FeatureSource, Metric
from flickerlab.results.result import Measurement
from flickerlab.rules import ANCHOR_ROLES, GateRule

_QUANTIZATION_VARIANCE = 0.01


def _pool_invented(source: FeatureSource) -> Measurement:
    if not (table := source.get_table(_EXTRACTOR)):
        return Measurement(value=None)
    output, anchor, product = table["residual_moments"].mean(axis=0)
    anchor += _QUANTIZATION_VARIANCE
    return Measurement(value=float(np.sqrt(max(0, output - product**2 / anchor) / anchor)))


_EXTRACTOR = FeatureExtractor(
    "invented",
    lambda batch: {"residual_moments": get_texture(batch).residual_moments},
    {"residual_moments": (3,)},
    requires=(FramePair.get_anchor_flow,),
)
INVENTED = Metric(
    name="invented",
    summary="unstable detail that the output synthesised, where the anchor's is 1",
    higher_is_better=False,
    extractors=(_EXTRACTOR,),
    pool=_pool_invented,
    needs="anchor",
    models=("flow",),
    rule=GateRule(reported_with=ANCHOR_ROLES),
)
