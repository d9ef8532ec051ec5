"""Warped LPIPS: the LPIPS-VGG distance between a frame and the next one sampled at x + f(x).

Each of the five terms is the mean of one layer's distance map over the valid cells of all pairs.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from flickerlab.features.batch import FramePair, PairBatch
from flickerlab.features.extractor import FeatureExtractor, Features
from flickerlab.features.flow import FlowField
from flickerlab.features.frame_view import FrameView
from flickerlab.features.lpips import sum_warped_distances
from flickerlab.metrics.base import FeatureSource, Metric
from flickerlab.networks.vgg import LAYER_NAMES
from flickerlab.ops.box import Box
from flickerlab.ops.statistics import compute_margin
from flickerlab.results.result import Diagnosis, Measurement, Result
from flickerlab.rules import ALL_ROLES, ANCHOR_ROLES, GateRule, SourceNoiseRule

ADDED_METRIC_NAME = "wlpips_added"
DEFAULT_ADDED_LIMIT = 0.05
_REENCODING_ALLOWANCE = 0.02
"""Encoding a noisy source again adds about this much to its wLPIPS."""
_INVENTED_THRESHOLD = 0.66
"""The value of `invented` that separates a per-frame upscaler on noise from denoisers and codecs on it."""
_FINE_LAYERS, _DEEP_LAYERS = ("conv1_2", "conv2_2"), ("conv4_3", "conv5_3")
_MIN_DOMINANCE_RATIO = 1.5
_LAYER_COUNT = len(LAYER_NAMES)


def _make_extractor(
    name: str,
    get_views: Callable[[FramePair], Sequence[FrameView]],
    get_flow: Callable[[FramePair], FlowField],
    **options: bool,
) -> FeatureExtractor:
    def extract_sums(batch: PairBatch) -> Features:
        (pair,), tile = batch.pairs, batch.tile or Box(0, 0, *batch.size)
        first, second = get_views(pair)
        sums, counts = sum_warped_distances(pair.models.lpips(), first, second, *pair.load_flow(get_flow(pair)), tile)
        return {"distance_sums": sums[None], "valid_counts": counts[None]}

    columns = dict.fromkeys(("distance_sums", "valid_counts"), (_LAYER_COUNT,))
    return FeatureExtractor(name, extract_sums, columns, "tile", (get_flow, get_views), **options)  # type: ignore[arg-type]


OUTPUT = _make_extractor("wlpips", lambda pair: (pair.first.output, pair.second.output), FramePair.get_scoring_flow)
FLOOR = _make_extractor(
    "floor", FramePair.get_floor_views, FramePair.get_anchor_flow, is_anchor_only=True, denoises_source=True
)
RAW_FLOOR = _make_extractor(
    "raw floor",
    lambda pair: [frame.get_resized_anchor() for frame in pair.anchored],
    FramePair.get_anchor_flow,
    is_anchor_only=True,
)


def estimate_wlpips(source: FeatureSource, signs: dict[FeatureExtractor, int]) -> Measurement:
    """Return a signed sum of ratio estimates. Its variance comes from the differences between adjacent strata."""
    samples = source.get_samples(list(signs))
    layers = np.zeros(_LAYER_COUNT)
    influences = [np.zeros(len(sample.weights)) for sample in samples]
    for extractor, sign in signs.items():
        sums, counts = (
            sum((sample.weights @ sample.tables[extractor][column] for sample in samples), np.zeros(_LAYER_COUNT))
            for column in extractor.columns
        )
        if not (np.isfinite(sums).all() and counts.min() > 0):
            return Measurement(value=None)
        layers += sign * sums / counts
        for influence, sample in zip(influences, samples, strict=True):
            tiles = sample.tables[extractor]
            influence += sign * ((tiles["distance_sums"] - sums / counts * tiles["valid_counts"]) / counts).sum(axis=1)

    variances, freedoms = [], []
    for influence, sample in zip(influences, samples, strict=True):
        if (count := len(influence)) > 1:
            unsampled_fraction = 1 - count / sample.weights.sum()
            variances.append(unsampled_fraction * count * np.square(np.diff(sample.weights * influence)).mean() / 2)
            freedoms.append(2 * (count - 1) / 3)  # Adjacent differences share a term.
    variance = float(np.sum(variances))
    freedom = variance**2 / float(np.sum(np.square(variances) / freedoms)) if variance > 1e-24 else None
    value, error = float(layers.sum()), variance**0.5 if freedom else 0.0
    half_width = compute_margin(error, freedom, 0.025)
    lower_bound = 0.0 if min(signs.values()) > 0 else -np.inf
    return Measurement(
        value=value,
        interval=(max(lower_bound, value - half_width), value + half_width),
        standard_error=error,
        degrees_of_freedom=freedom,
        layers=dict(zip(LAYER_NAMES, layers.tolist(), strict=True)),
    )


def _diagnose_layers(result: Result) -> Iterator[Diagnosis]:
    failed = {check.name for check in result.checks or [] if check.status == "fail"}
    if "wlpips_added" not in failed or failed & {"motion", "black"}:
        return
    shots = (shot.metrics["wlpips_added"] for shot in result.shots if shot.status == "fail")
    layers = max(shots, key=lambda measurement: measurement.value or 0).layers or {}
    fine, deep = (sum(layers.get(name, 0) for name in names) for names in (_FINE_LAYERS, _DEEP_LAYERS))
    if fine > _MIN_DOMINANCE_RATIO * deep:
        yield Diagnosis(
            name="ringing",
            finding="The added change is mostly in the finest layers: edges ring, or jitter by a pixel or two.",
            advice="Sharpen less, and check that frames and tiles are positioned consistently.",
        )
    elif deep > _MIN_DOMINANCE_RATIO * fine:
        yield Diagnosis(
            name="displacement",
            finding="The added change is mostly in the deepest layers: content is redrawn or displaced.",
            advice="Lower the model's generative strength, or check its alignment.",
        )


def _make_metric(name: str, summary: str, signs: dict[FeatureExtractor, int], rule: GateRule) -> Metric:
    return Metric(
        name=name,
        summary=summary,
        higher_is_better=False,
        extractors=tuple(signs),
        pool=partial(estimate_wlpips, signs=signs),
        needs="nothing" if set(signs) == {OUTPUT} else "anchor",
        models=("flow", "lpips"),
        rule=rule,
    )


WLPIPS = _make_metric(
    "wlpips",
    "change from frame to frame that motion does not explain",
    {OUTPUT: 1},
    GateRule(reported_with=ALL_ROLES, uses_flow=True, passes_without_anchor=True),
)
WLPIPS_FLOOR = _make_metric(
    "wlpips_floor",
    "the same on the anchor: the footage's own change",
    {FLOOR: 1},
    GateRule(reported_with=ANCHOR_ROLES, uses_flow=True),
)
WLPIPS_ADDED_RAW = _make_metric(
    "wlpips_added@raw",
    "the same, over a source that keeps its noise",
    {OUTPUT: 1, RAW_FLOOR: -1},
    GateRule(uses_flow=True),
)
WLPIPS_ADDED = _make_metric(
    ADDED_METRIC_NAME,
    "flicker that the output added to the footage",
    {OUTPUT: 1, FLOOR: -1},
    GateRule(
        default_limits=dict.fromkeys(ANCHOR_ROLES, DEFAULT_ADDED_LIMIT),
        uses_flow=True,
        failure_prefix="the output flickers more than the {role}: ",
        source_noise=SourceNoiseRule(
            raw_metric=WLPIPS_ADDED_RAW.name,
            raw_limit=_REENCODING_ALLOWANCE,
            synthesis_metric="invented",
            synthesis_threshold=_INVENTED_THRESHOLD,
            event_kind="shimmer",
            event_unit=DEFAULT_ADDED_LIMIT,
            compatible_events=("local_flicker",),
        ),
        diagnose=_diagnose_layers,
    ),
)
