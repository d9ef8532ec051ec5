"""The output stands still for a few frames while the scene moves."""

from collections.abc import Iterator

import numpy as np

from flickerlab.detectors.base import (
    Detection,
    Detector,
    DetectorInput,
    PairSequence,
    find_runs,
    make_detector_extractor,
)
from flickerlab.features.batch import PairBatch
from flickerlab.features.extractor import Features
from flickerlab.features.motion import FOLLOWED_MOTION
from flickerlab.features.residual import get_residuals
from flickerlab.ops.primitives import compute_mean_square

_MAX_FOLLOWED_FRACTION, _MAX_MSE_RATIO = 0.15, 0.1
_THRESHOLD_PAIRS, _INHERITED_THRESHOLD_PAIRS = 2, 4
"""Telecine and animation hold frames for fewer pairs than the second."""
_MIN_MOTION_MSE, _MAX_STATIC_MSE = 4.0, 0.2
"""Of the luma cells between two frames, in squared 8-bit levels."""
_MIN_MOTION_TO_STATIC_RATIO = 50


def _extract_mse(batch: PairBatch) -> Features:
    residuals = get_residuals(batch)
    clips = {"output_mse": residuals.output, "anchor_mse": residuals.anchor}
    return {name: compute_mean_square(clip.second[:, 0] - clip.first[:, 0]) for name, clip in clips.items()}


def _make_detection(sequence: PairSequence, start: int, stop: int, severity: float, inherited: bool) -> Detection:
    first, last = int(sequence.frames[start]), int(sequence.frames[stop])
    description = f"one image is held for {last - first + 1} frames"
    explained_frames = sequence.frames[start + 1 : stop + 2].tolist()
    return Detection(first, last, severity, description, inherited=inherited, explained_frames=explained_frames)


def _detect_freeze(clip: DetectorInput) -> Iterator[Detection]:
    for sequence in clip.sequences:
        if not (table := sequence.get_table(_EXTRACTOR)):
            continue
        output_mse, anchor_mse = table["output_mse"], table["anchor_mse"]
        if clip.role and (followed := sequence.get_table(FOLLOWED_MOTION)):
            is_frozen = (followed["value"] < _MAX_FOLLOWED_FRACTION) & (output_mse < _MAX_MSE_RATIO * anchor_mse)
            # A pair in which the anchor is static too neither starts a freeze nor ends one.
            for start, stop in find_runs(is_frozen | np.isnan(followed["value"])):
                if (pairs := start + np.flatnonzero(is_frozen[start:stop])).size:
                    yield _make_detection(sequence, pairs[0], pairs[-1] + 1, len(pairs) / _THRESHOLD_PAIRS, False)
        for start, stop in find_runs(np.maximum(output_mse, anchor_mse) < _MAX_STATIC_MSE):
            motion_mse = max(_MIN_MOTION_MSE, _MIN_MOTION_TO_STATIC_RATIO * output_mse[start:stop].mean())
            if start > 0 and stop < len(table) and min(output_mse[start - 1], output_mse[stop]) > motion_mse:
                yield _make_detection(sequence, start, stop, (stop - start) / _INHERITED_THRESHOLD_PAIRS, True)


_EXTRACTOR = make_detector_extractor("freeze", _extract_mse, {"output_mse": (), "anchor_mse": ()})
FREEZE = Detector(
    kind="freeze",
    summary="a frame held while the scene moves",
    extractors=(_EXTRACTOR, FOLLOWED_MOTION),
    detect=_detect_freeze,
    precedence=20,
    finding="Frames are repeated while the scene moves.",
    advice="Look for failed frames or a frame-rate conversion.",
)
