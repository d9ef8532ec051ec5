"""Temporal texture instability: high-pass energy that is present in every frame, but incoherent along the flow.

The anchor's own incoherent energy (grain, water, flow error) is allowed for, scaled by the output's sharpening.
"""

from collections.abc import Iterator

import numpy as np
from scipy.ndimage import median_filter

from flickerlab.detectors.base import (
    Detection,
    Detector,
    DetectorInput,
    compute_regions_box,
    find_bursts,
    make_detector_extractor,
)
from flickerlab.features.batch import PairBatch
from flickerlab.features.extractor import Features, FeatureTable, Rows
from flickerlab.features.texture import GRID, compute_incoherence, get_texture
from flickerlab.rules import Role

_THRESHOLD_LEVELS, _MASKING_FRACTION = 2.0, 0.15
"""The threshold amplitude rises by that fraction of the coherent amplitude."""
_MIN_VALID_FRACTION = 0.5
_FULL_WEIGHT_REGION_PIXELS = 64
"""In a region with a smaller side, one occluding edge can look like shimmer."""
_MIN_REGION_COUNT = 3
_MEDIAN_PAIRS, _MIN_SEQUENCE_PAIRS = 5, 3
"""The median removes a single jump, which is a seam or a pop."""
_ANCHOR_ALLOWANCE = {"reference": 2.0, "source": 9.0}
"""A source cannot show how incoherent the detail that it lacks should be."""
_BASE_INCOHERENCE = 0.1
"""What interpolation and small flow errors cause in any texture."""
_BASE_INCOHERENCE_WITHOUT_ANCHOR, _ENERGY_WEIGHT_WITHOUT_ANCHOR = 0.6, 0.25
_MIN_COHERENT_ENERGY = 0.05
_COLUMNS = dict.fromkeys(("energy", "incoherence", "anchor_energy", "anchor_incoherence"), (GRID, GRID))


def _extract_incoherence(batch: PairBatch) -> Features:
    texture = get_texture(batch)
    clips = texture.output.moments, texture.anchor.moments
    maps = [values for moments in clips for values in (moments[:, 0], compute_incoherence(moments))]
    return {name: values * (texture.valid > _MIN_VALID_FRACTION) for name, values in zip(_COLUMNS, maps, strict=True)}


def _split_energy(table: FeatureTable, role: Role) -> tuple[Rows, Rows]:
    """Return the output's excess incoherent energy, and its coherent energy."""
    energy, incoherence, anchor_energy, anchor_incoherence = (np.nan_to_num(table[name]) for name in _COLUMNS)
    coherent = energy * (1 - incoherence)
    if role is None:
        return energy * (incoherence - _BASE_INCOHERENCE_WITHOUT_ANCHOR) * _ENERGY_WEIGHT_WITHOUT_ANCHOR, coherent
    sharpening = np.maximum(1, coherent / (anchor_energy * (1 - anchor_incoherence) + _MIN_COHERENT_ENERGY))
    allowed = _ANCHOR_ALLOWANCE[role] * sharpening * anchor_energy * anchor_incoherence
    return energy * (incoherence - _BASE_INCOHERENCE) - allowed, coherent


def _detect_shimmer(clip: DetectorInput) -> Iterator[Detection]:
    size_weight = min(1, clip.area.area**0.5 / GRID / _FULL_WEIGHT_REGION_PIXELS)
    for sequence in clip.sequences:
        if len(table := sequence.get_table(_EXTRACTOR)) < _MIN_SEQUENCE_PAIRS:
            continue
        excess, coherent = _split_energy(table, clip.role)
        amplitudes = median_filter(np.sqrt(excess.clip(0)), _MEDIAN_PAIRS, axes=0, mode="constant")
        severities = amplitudes / (_THRESHOLD_LEVELS + _MASKING_FRACTION * np.sqrt(coherent)) * size_weight
        if clip.role != "reference":
            # A source's flow is too coarse to follow fine detail at every edge, so one region is no evidence.
            agreed = np.sort(severities.reshape(len(table), -1), axis=1)[:, -_MIN_REGION_COUNT]
            severities = np.minimum(severities, agreed[:, None, None])
        for burst in find_bursts(severities.max(axis=(1, 2)), _MEDIAN_PAIRS):
            worst = severities[burst].max(axis=0)
            yield Detection(
                int(sequence.frames[burst.start]),
                int(sequence.frames[burst.stop]),
                float(worst.max()),
                f"fine texture changes by {amplitudes[burst].max():.1f} levels between frames",
                compute_regions_box(worst >= min(1, worst.max()), clip.area),
                inherited=clip.role is None,
            )


_EXTRACTOR = make_detector_extractor("shimmer", _extract_incoherence, _COLUMNS)
SHIMMER = Detector(
    kind="shimmer",
    summary="fine texture that changes from frame to frame",
    extractors=(_EXTRACTOR,),
    detect=_detect_shimmer,
    precedence=60,
    finding="The model invents different fine texture on each frame.",
    advice="Denoise the source first, or use a multi-frame model or a temporal loss.",
)
