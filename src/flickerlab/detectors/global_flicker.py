"""Brightness or colour that jumps over the whole frame, or over a large region.

The output's mean steps are regressed on the anchor's: the fit is inherited, and the remainder was added. A step counts
in full when a nearby one reverses it, and at a discount when it persists.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from flickerlab.detectors import levels
from flickerlab.detectors.base import (
    Detection,
    Detector,
    DetectorInput,
    compute_regions_box,
    compute_reversal_score,
    compute_running_mean,
    find_bursts,
)
from flickerlab.features.extractor import Rows

_WINDOW_PAIRS, _MAX_GAP_PAIRS = 7, 3
_UNREVERSED_STEP_WEIGHT = 0.4
_LUMA_WEBER_FRACTION, _MIN_LUMA_LEVELS, _MIN_CHROMA_LEVELS = 0.007, 0.25, 1.0
_CHROMA_PER_LUMA_STEP = 0.25
_REGIONAL_THRESHOLD_FACTOR, _INHERITED_THRESHOLD_FACTOR = 3.0, 1.5
_STANDARD_ERRORS = 3
_MAX_INHERITED_GAIN_FACTOR = 1.3
_MIN_ADDED_ENERGY_RATIO = 0.7
"""Below this fraction of the anchor's step energy, the output was deflickered and may keep small steps of its own."""
_LUMA, _CHROMA = slice(0, 1), slice(1, 3)


def _split_steps(series: levels.Levels) -> tuple[Rows, Rows]:
    """Return the added and the inherited steps, detrended."""
    smooth = partial(compute_running_mean, length=_WINDOW_PAIRS)
    output, anchor = (steps - smooth(steps) for steps in (series.output_steps, series.anchor_steps))
    output_energy, anchor_energy, product = smooth(output * output), smooth(anchor * anchor), smooth(output * anchor)
    inherited = (product / (anchor_energy + 1e-9)).clip(0, _MAX_INHERITED_GAIN_FACTOR * series.gain) * anchor
    remainder = output - inherited
    added = np.sign(remainder) * np.minimum(np.abs(remainder), np.abs(output))
    return added * (output_energy > _MIN_ADDED_ENERGY_RATIO * anchor_energy), inherited


def _compute_thresholds(series: levels.Levels, planes: slice) -> Rows:
    if planes == _LUMA:
        visible = _MIN_LUMA_LEVELS + _LUMA_WEBER_FRACTION * series.brightness
    else:  # A change of light in a grey anchor would have changed its colour too.
        luma_steps = np.abs(series.anchor_steps[..., _LUMA])
        visible = _MIN_CHROMA_LEVELS + _CHROMA_PER_LUMA_STEP * (series.gain[..., planes] - 1) * luma_steps
    factors = np.array([1, *[_REGIONAL_THRESHOLD_FACTOR] * levels.GRID**2])[:, None]
    return visible * factors + _STANDARD_ERRORS * series.error[..., planes]


def _detect_flicker(planes: slice, clip: DetectorInput) -> Iterator[Detection]:
    for sequence in clip.sequences:
        if (series := levels.Levels.from_sequence(sequence)) is None:
            continue
        thresholds = _compute_thresholds(series, planes)
        for inherited, all_steps in zip((False, True), _split_steps(series), strict=True):
            steps = all_steps[..., planes]
            scores = steps / thresholds / (_INHERITED_THRESHOLD_FACTOR if inherited else 1)
            reversals = compute_reversal_score(scores, _MAX_GAP_PAIRS)
            severities = np.maximum(_UNREVERSED_STEP_WEIGHT * np.abs(scores), reversals).max(axis=2)
            severities[:, 1:] *= not inherited  # Objects in the scene change a region's mean all the time.
            for burst in find_bursts(severities.max(axis=1), _MAX_GAP_PAIRS):
                worst = severities[burst].max(axis=0)
                is_affected = worst >= min(1, worst.max())
                box = (
                    None if is_affected[0] else compute_regions_box(is_affected[1:].reshape(levels.GRID, -1), clip.area)
                )
                step_levels = np.abs(steps[burst, 0 if is_affected[0] else worst.argmax()]).max()
                quantity = "brightness" if planes == _LUMA else "colour"
                description = f"{quantity} jumps by up to {step_levels:.1f} levels between frames"
                first, last = int(sequence.frames[burst.start]), int(sequence.frames[burst.stop])
                yield Detection(first, last, float(worst.max()), description, box, inherited)


LUMINANCE_FLICKER = Detector(
    kind="luminance_flicker",
    summary="brightness that jumps",
    extractors=(levels.EXTRACTOR,),
    detect=partial(_detect_flicker, _LUMA),
    precedence=40,
    finding="Brightness changes from frame to frame.",
    advice="Look for normalisation, tone mapping or auto-levels computed per frame, and compute them per shot.",
)
COLOR_FLICKER = Detector(
    kind="color_flicker",
    summary="colour that jumps",
    extractors=(levels.EXTRACTOR,),
    detect=partial(_detect_flicker, _CHROMA),
    precedence=50,
    finding="Colours change from frame to frame.",
    advice="Fix the seed, and condition each frame on the one before or on a key frame.",
)
