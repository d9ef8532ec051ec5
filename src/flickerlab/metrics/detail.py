"""The output's high-pass amplitude over the anchor's, excluding the anchor's noise.

Noise is the part of the high-pass energy E that does not persist along the flow, N = E (1 - correlation). Then
detail² = (E_output - min(N_output, N_anchor)) / (E_anchor - N_anchor), which is 1 for a copy and about 1 for a
perfectly denoised copy.
"""

from collections.abc import Iterator

import numpy as np
import torch

from flickerlab.features.batch import FramePair, PairBatch
from flickerlab.features.blank import THUMBNAIL_SIZE, is_any_blank
from flickerlab.features.extractor import FeatureExtractor, Features, mask_rows
from flickerlab.features.texture import compute_high_pass_energy, get_texture
from flickerlab.metrics.base import FeatureSource, Metric
from flickerlab.ops.primitives import compute_quantile
from flickerlab.results.result import Diagnosis, Measurement, Result
from flickerlab.rules import GateRule, SanityCheck

_MIN_ANCHOR_LEVELS = 0.25
_MIN_HIGHLIGHT_LUMA, _HIGHLIGHT_QUANTILE = 0.03, 0.99
_MIN_SIGNAL_FRACTION = 0.2
_MAX_BLURRED_DETAIL, _MAX_BLURRED_WLPIPS_ADDED = 0.5, -0.005


def _extract_detail(batch: PairBatch) -> Features:
    texture = get_texture(batch)
    anchor_noise = texture.estimate_noise(texture.anchor)
    signal = texture.anchor.energy - anchor_noise
    energy = (compute_high_pass_energy(batch.frames)[0] + compute_high_pass_energy(batch.seconds)[0]) / 2
    output_signal = (energy - torch.minimum(texture.estimate_noise(texture.output), anchor_noise)).clamp(min=0)
    thumbnails = batch.frames.stack_frames(lambda frame: frame.anchor.load_resized_luma(THUMBNAIL_SIZE))
    is_dark = compute_quantile(thumbnails, _HIGHLIGHT_QUANTILE) < _MIN_HIGHLIGHT_LUMA
    is_flat = signal < (_MIN_SIGNAL_FRACTION * texture.anchor.energy).clamp(min=_MIN_ANCHOR_LEVELS**2)
    abstains = is_any_blank(batch.frames, batch.seconds) | is_dark | is_flat
    return mask_rows({"output_signal": output_signal, "anchor_signal": signal}, abstains)


def _pool_detail(source: FeatureSource) -> Measurement:
    if not (table := source.get_table(_EXTRACTOR)):
        return Measurement(value=None)
    return Measurement(value=float(np.sqrt(table["output_signal"].sum() / table["anchor_signal"].sum())))


def _diagnose_blur(result: Result) -> Iterator[Diagnosis]:
    added, detail = result.metrics.get("wlpips_added"), result.metrics["detail"].value
    if added and (added.value or 0) < _MAX_BLURRED_WLPIPS_ADDED and detail is not None and detail < _MAX_BLURRED_DETAIL:
        yield Diagnosis(
            name="blurred",
            finding=f"The output is steadier than the {result.protocol['anchor']}, "
            f"but keeps only {detail:.2f} of its detail.",
            advice="Compare candidates at equal detail, since blur hides flicker.",
        )


_EXTRACTOR = FeatureExtractor(
    "detail", _extract_detail, {"output_signal": (), "anchor_signal": ()}, requires=(FramePair.get_anchor_flow,)
)
DETAIL = Metric(
    name="detail",
    summary="fine detail, where the anchor's is 1",
    higher_is_better=True,
    extractors=(_EXTRACTOR,),
    pool=_pool_detail,
    needs="anchor",
    models=("flow",),
    is_charted=True,
    rule=GateRule(
        default_limits={"reference": 0.2, "source": 0.6},
        sanity_check=SanityCheck(
            8, "blurred", "it keeps {value:.2f} of the {role}'s fine detail, under the limit of {limit:g}"
        ),
        diagnose=_diagnose_blur,
    ),
)
