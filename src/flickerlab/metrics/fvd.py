"""The Fréchet Video Distance (Unterthiner et al., 2018) on I3D's logits, and a form of it for one shot."""

from collections.abc import Callable, Sequence
from math import ceil

import numpy as np
import torch

from flickerlab.features.batch import AlignedFrame, PairBatch
from flickerlab.features.extractor import FeatureExtractor, Features, Rows
from flickerlab.features.frame_view import FrameView
from flickerlab.metrics.base import FeatureSource, Metric
from flickerlab.networks.i3d import I3D_CLASS_COUNT, I3D_FRAME_COUNT, I3D_SIDE_PIXELS
from flickerlab.ops.box import Box
from flickerlab.ops.frechet import compute_diagonal_distance, compute_frechet_distance, compute_split_distances
from flickerlab.ops.image import Size
from flickerlab.ops.statistics import compute_jackknife_variance, compute_margin
from flickerlab.results.result import Measurement
from flickerlab.rules import Advisory, FallbackRule, GateRule

MIN_WINDOWS = I3D_CLASS_COUNT + 1
MIN_TUBES, MAX_TUBES = 8, 24
MIN_SPLIT_DISTANCE = 150.0
"""About the least in real shots. Without it, any change to a plain sky would be a huge multiple of nothing."""
NEEDS_SETS_MESSAGE = (
    "fvd compares two sets of clips: run `flickerlab fvd OUTPUTS REFERENCES`. For one clip, ask for fvd@patch."
)
FVD_PASS_LIMIT, FVD_FAIL_LIMIT = 0.1, 5.0
"""In benchmarks/fvd.py, no bad output scores under the first and no good one over the second."""

_MAX_GROUPS = 32
_SPLIT_COUNT = 256
_STEP = np.array([0.7548776662466927, 0.5698402909980532])
"""Multiples of this, modulo 1, cover the unit square evenly however few are taken (Roberts's R2 sequence)."""


def compute_set_distance(outputs: Sequence[Rows], references: Sequence[Rows]) -> Measurement:
    """Return FVD from each clip's logits. A clip's windows are correlated, so the jackknife omits whole clips."""
    value = compute_frechet_distance(np.vstack(outputs), np.vstack(references))
    if (groups := min(len(outputs), len(references), _MAX_GROUPS)) < 2:
        return Measurement(value=value)

    def stack_without(group: int, clips: Sequence[Rows]) -> Rows:
        return np.vstack([rows for index, rows in enumerate(clips) if index % groups != group])

    # A clip and its reference go together, which also suits sets that have nothing to do with each other.
    others = [
        compute_frechet_distance(stack_without(group, outputs), stack_without(group, references))
        for group in range(groups)
    ]
    return _make_measurement(value, float(compute_jackknife_variance(others)), groups - 1)


def compute_tube_distance(output: Rows, anchor: Rows) -> tuple[float, float]:
    """Return one shot's `fvd@patch` and its variance, from the logits at the same positions in both clips."""
    count = len(anchor)
    splits = np.random.default_rng(0).permuted(np.tile(np.arange(count) % 2 == 0, (_SPLIT_COUNT, 1)), axis=1)

    def compute_ratio(is_included: np.ndarray) -> float:
        halves = splits[:, is_included]
        # Split-half distances go as 1/m + 1/n, so a small shot's is scaled to what the full budget would give.
        scale = 4 / MAX_TUBES / (1 / halves.sum(1) + 1 / (~halves).sum(1))
        split_distance = float(np.mean(scale * compute_split_distances(anchor[is_included], halves)))
        return compute_diagonal_distance(output[is_included], anchor[is_included]) / max(
            split_distance, MIN_SPLIT_DISTANCE
        )

    jackknife_ratios = [compute_ratio(is_included) for is_included in ~np.eye(count, dtype=bool)]
    return compute_ratio(np.ones(count, bool)), float(compute_jackknife_variance(jackknife_ratios))


def split_windows(length: int) -> list[range]:
    """They cover every frame, until the budget leaves gaps between them."""
    count = min(ceil(length / I3D_FRAME_COUNT), MAX_TUBES) if length >= I3D_FRAME_COUNT else 0
    return [
        range(start, start + I3D_FRAME_COUNT)
        for start in np.linspace(0, length - I3D_FRAME_COUNT, count).round().astype(int)
    ]


def list_tubes(size: Size, length: int, seed: int = 0) -> list[tuple[range, Box]]:
    """Return where to sample a shot: as many tubes as would fill it, within the budget, or none if that is too few."""
    count = min(size[0] * size[1] * length // (I3D_SIDE_PIXELS * I3D_SIDE_PIXELS * I3D_FRAME_COUNT), MAX_TUBES)
    if min(size) < I3D_SIDE_PIXELS or length < I3D_FRAME_COUNT or count < MIN_TUBES:
        return []
    times = split_windows(length)
    positions = (np.random.default_rng([seed, length]).random(2) + np.arange(count)[:, None] * _STEP) % 1
    corners = (positions * (np.array(size) - I3D_SIDE_PIXELS + 1)).astype(int).tolist()
    return [
        (times[i * len(times) // count], Box(x, y, I3D_SIDE_PIXELS, I3D_SIDE_PIXELS))
        for i, (x, y) in enumerate(corners)
    ]


def _make_extractor(name: str, get_view: Callable[[AlignedFrame], FrameView], is_anchor_only: bool) -> FeatureExtractor:
    def extract_logits(batch: PairBatch) -> Features:
        frames, is_interpolated = batch.frames.frames, any(pair.is_interpolated for pair in batch.pairs)
        tubes = [] if is_interpolated else list_tubes(batch.size, batch.run_length)
        boxes = {index: box for index, (window, box) in enumerate(tubes) if window == batch.window}
        logits = [
            frames[0].models.i3d().compute_logits([get_view(frame).read_rgb(box) for frame in frames])
            for box in boxes.values()
        ]
        return {
            "tube_index": torch.tensor(list(boxes)),
            "shot_length": torch.full((len(boxes),), batch.run_length),
            "logits": torch.from_numpy(np.reshape(logits, (len(boxes), I3D_CLASS_COUNT))),
        }

    columns = {"tube_index": (), "shot_length": (), "logits": (I3D_CLASS_COUNT,)}
    return FeatureExtractor(
        name,
        extract_logits,
        columns,
        "window",
        runs_on_host=True,
        split_windows=split_windows,
        is_anchor_only=is_anchor_only,
    )


OUTPUT = _make_extractor("tubes", lambda frame: frame.output, is_anchor_only=False)
ANCHOR = _make_extractor("anchor tubes", AlignedFrame.get_resized_anchor, is_anchor_only=True)


def _pool_shots(source: FeatureSource) -> Measurement:
    """Return the mean over shots, weighted by length. Mixed together, their variety would hide any difference."""
    output, anchor = source.get_table(OUTPUT), source.get_table(ANCHOR)
    if not len(anchor):
        return Measurement(
            value=None,
            reason=f"too few samples: a shot must be large and long enough to hold {MIN_TUBES} tubes of "
            f"{I3D_SIDE_PIXELS}x{I3D_SIDE_PIXELS} pixels by {I3D_FRAME_COUNT} frames, "
            "with every frame in the anchor too",
        )
    shots = np.split(np.arange(len(anchor)), np.flatnonzero(anchor["tube_index"] == 0)[1:])
    values, variances = np.array(
        [compute_tube_distance(output["logits"][shot], anchor["logits"][shot]) for shot in shots]
    ).T
    lengths, counts = np.array([(anchor["shot_length"][shot[0]], len(shot)) for shot in shots]).T
    variances *= np.square(lengths / lengths.sum())
    variance = float(variances.sum())
    freedom = variance**2 / float(np.sum(np.square(variances) / (counts - 1))) if variance > 1e-24 else None
    measurement = _make_measurement(float(np.average(values, weights=lengths)), variance, freedom)
    measurement.statistics = {"tubes": float(counts.sum()), "frames": float(lengths.sum())}
    return measurement


def _make_measurement(value: float, variance: float, freedom: float | None) -> Measurement:
    half_width = compute_margin(variance**0.5, freedom, 0.025)
    return Measurement(
        value=value,
        interval=(max(0.0, value - half_width), value + half_width),
        standard_error=variance**0.5,
        degrees_of_freedom=freedom,
    )


FVD_PATCH = Metric(
    name="fvd@patch",
    summary="I3D distance from the anchor, in the anchor's split-half distances",
    higher_is_better=False,
    extractors=(OUTPUT, ANCHOR),
    pool=_pool_shots,
    needs="anchor",
    models=("i3d",),
    rule=GateRule(
        fallback=FallbackRule(FVD_PASS_LIMIT, FVD_FAIL_LIMIT),
        advisory=Advisory(FVD_FAIL_LIMIT, "distribution_drift", "its appearance or motion differs from the anchor's"),
    ),
)
