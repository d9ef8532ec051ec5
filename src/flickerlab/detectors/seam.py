"""Jumps at a fixed period, as at the boundaries of a model's batches or of a codec's GOPs."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from scipy.ndimage import median_filter

from flickerlab.detectors import levels
from flickerlab.detectors.base import (
    MIN_SEVERITY,
    Detection,
    Detector,
    DetectorInput,
    PairSequence,
    compute_excess_change,
    make_detector_extractor,
)
from flickerlab.features.batch import PairBatch
from flickerlab.features.extractor import Features, Rows
from flickerlab.features.residual import get_residuals
from flickerlab.features.texture import get_texture
from flickerlab.ops.primitives import make_constant

_PLANE_WEIGHTS = (1, 0.5, 0.5)
"""A step of chroma is less visible than one of luma."""
_THRESHOLD_LEVELS = np.array([0.7, 1.2, 2.0])
"""At each scale: the frame's mean, the cells, and the high-pass plane."""
_MEDIAN_PAIRS, _MIN_SEQUENCE_FRAMES = 7, 4
# The allowance for jumps in the anchor.
_ANCHOR_ENERGY_FRACTION, _ANCHOR_JUMP_FACTOR, _MIN_BASE_ENERGY, _MIN_OUTPUT_ENERGY_FRACTION = 0.1, 3, 0.5, 0.5
_INHERITED_THRESHOLD_FACTOR, _INHERITED_MASKING_FACTOR = 2, 2
# Steps of brightness.
_MAX_GAIN_FACTOR, _STANDARD_ERRORS = 1.3, 3
_MIN_GAIN_ERROR = 0.05
"""No gain predicts a step to within a smaller fraction of it."""
# The search for a period.
_MIN_PERIOD_FRAMES, _MAX_PEAK_COUNT, _MAX_PERIOD_COUNT, _MIN_PEAK_FRACTION = 4, 400, 8, 0.4
_MIN_HIT_COUNT, _MIN_HIT_FRACTION, _MIN_ADDED_FRACTION, _MAX_OFF_PERIOD_SEVERITY_RATIO = 3, 0.6, 0.3, 0.6


def _extract_energies(batch: PairBatch) -> Features:
    """Return (T, 3 scales, 3): the mean squares of the output's residual, the anchor's, and their difference."""
    residuals, plane_weights = get_residuals(batch), make_constant(_PLANE_WEIGHTS, batch.device)
    weights = residuals.valid / residuals.valid.sum((1, 2, 3), keepdim=True).clamp(min=1)
    output, anchor = residuals.output.residual, residuals.anchor.residual
    output_step, anchor_step = ((planes * weights).sum((2, 3)) for planes in (output, anchor))
    means = torch.stack([output_step, anchor_step, compute_excess_change(output_step, anchor_step)], 1).square()
    # Reducing the anchor's step of level is no fault, so it must not count in the cells either.
    difference = output - anchor - (output_step - anchor_step)[..., None, None]
    cells = torch.stack([(planes.square() * weights).sum((2, 3)) for planes in (output, anchor, difference)], 1)
    output_energy, anchor_energy, product = get_texture(batch).residual_moments.unbind(1)
    high_pass = torch.stack([output_energy, anchor_energy, output_energy + anchor_energy - 2 * product], 1)
    return {
        "energies": torch.stack([*((scale * plane_weights).sum(2).double() for scale in (means, cells)), high_pass], 1)
    }


def _score_jumps(sequence: PairSequence) -> tuple[Rows, Rows]:
    """Return how far each pair exceeds the median of its neighbours: in the output alone, and in both clips."""
    energies = np.nan_to_num(sequence.get_table(_EXTRACTOR)["energies"])
    baseline = median_filter(energies, _MEDIAN_PAIRS, axes=0, mode="mirror")
    output, anchor, difference = np.moveaxis(energies - baseline, 2, 0)
    output_base, anchor_base, difference_base = np.moveaxis(baseline, 2, 0)
    # Where the anchor jumps, the model's error jumps with it.
    anchor_jump = (anchor / (anchor_base + _MIN_BASE_ENERGY))[:, 1:].max(axis=1, keepdims=True).clip(0)
    added = difference - _ANCHOR_ENERGY_FRACTION * anchor.clip(0) - _ANCHOR_JUMP_FACTOR * anchor_jump * difference_base
    # A jump that the output smoothed over is no seam.
    added *= energies[..., 0] > np.minimum(energies[..., 1], _MIN_OUTPUT_ENERGY_FRACTION * energies[..., 2])
    added /= _THRESHOLD_LEVELS**2 + difference_base
    inherited_threshold = (
        _INHERITED_THRESHOLD_FACTOR * _THRESHOLD_LEVELS
    ) ** 2 + _INHERITED_MASKING_FACTOR * output_base
    inherited = np.minimum(output, anchor) / inherited_threshold
    return np.sqrt(added.clip(0).max(axis=1)), np.sqrt(inherited.clip(0).max(axis=1))


def _score_level_steps(sequence: PairSequence) -> Rows:
    """Return how far each step of brightness departs from the output's usual fraction of the anchor's step.

    This finds a small step on top of a large one. It is negative where the output only reduced the anchor's step.
    """
    if (series := levels.Levels.from_sequence(sequence)) is None:
        return np.zeros(len(sequence.frames) - 1)
    output, anchor, error = (values[:, 0, 0] for values in (series.output_steps, series.anchor_steps, series.error))
    magnitudes = np.abs(anchor) + 1e-6
    ratios = output * np.sign(anchor) / magnitudes
    gain = np.clip(_compute_weighted_median(ratios, magnitudes), 0, _MAX_GAIN_FACTOR * series.gain[:, 0, 0])
    gain_error = _MIN_GAIN_ERROR + _STANDARD_ERRORS * _compute_weighted_median(
        np.abs(ratios - gain).clip(0, 1), magnitudes
    )
    energy = np.square(output - gain * anchor)
    baseline = median_filter(energy, _MEDIAN_PAIRS, mode="mirror")
    threshold = _THRESHOLD_LEVELS[0] ** 2 + baseline + (gain_error * anchor) ** 2 + (_STANDARD_ERRORS * error) ** 2
    severity = np.sqrt((energy - baseline).clip(0) / threshold)
    is_reduced = np.abs(output) < np.maximum(gain, 1) * magnitudes
    return np.where(is_reduced, -severity * (ratios > gain / 2), severity)


def _compute_weighted_median(values: Rows, weights: Rows) -> float:
    order = np.argsort(values)
    return float(values[order][np.searchsorted(np.cumsum(weights[order]), weights.sum() / 2)])


def _find_period(frames: np.ndarray, signed_scores: Rows, first_frame: int) -> Detection | None:
    """`frames` holds each pair's second frame. Two jumps make a seam only if their period counts from `first_frame`.

    A seam's steps may oppose the anchor's by chance, and then score below zero. If nearly all do, it is a repair.
    """
    scores = np.abs(signed_scores)
    strongest = np.sort(np.argsort(-scores, kind="stable")[:_MAX_PEAK_COUNT])
    peaks = strongest[scores[strongest] >= max(MIN_SEVERITY, min(1, _MIN_PEAK_FRACTION * scores.max()))]
    gaps = Counter(np.diff(frames[peaks]).tolist() + (frames[peaks[2:]] - frames[peaks[:-2]]).tolist())
    best = None
    for period in sorted(gap for gap, _ in gaps.most_common(_MAX_PERIOD_COUNT) if gap >= _MIN_PERIOD_FRAMES):
        phase = Counter((frames[peaks] % period).tolist()).most_common(1)[0][0]
        is_in_phase = frames % period == phase
        hits = frames[is_hit := is_in_phase & (scores >= scores[peaks].min())]
        is_expected = is_in_phase & (frames >= hits[0]) & (frames <= hits[-1])
        is_short_clip = len(hits) == 2 == is_in_phase.sum() and (phase - first_frame) % period == 0
        is_periodic = (len(hits) >= _MIN_HIT_COUNT or is_short_clip) and len(
            hits
        ) >= _MIN_HIT_FRACTION * is_expected.sum()
        if not is_periodic or np.mean(signed_scores[is_hit] > 0) < _MIN_ADDED_FRACTION:
            continue
        severity = float(np.median(scores[is_expected]))
        # Between seams the clip must be stable, or this is periodic flicker.
        off_period_count = (scores[~is_in_phase] >= _MAX_OFF_PERIOD_SEVERITY_RATIO * severity).sum()
        if off_period_count <= len(hits) / 2 and (best is None or len(hits) > len(best.explained_frames)):
            description = f"the image jumps every {period} frames, {len(hits)} times"
            best = Detection(
                int(hits[0]) - 1, int(hits[-1]), severity, description, period=period, explained_frames=hits.tolist()
            )
    return best


def _detect_seams(clip: DetectorInput) -> Iterator[Detection]:
    long_enough = (sequence for sequence in clip.sequences if len(sequence.frames) >= _MIN_SEQUENCE_FRAMES)
    if sequences := [sequence for sequence in long_enough if sequence.get_table(_EXTRACTOR)]:
        frames = np.concatenate([sequence.frames[1:] for sequence in sequences])
        added, inherited = np.concatenate([*map(_score_jumps, sequences)], axis=1)
        steps = np.concatenate([*map(_score_level_steps, sequences)])
        added = np.where(added >= np.minimum(np.abs(steps), 1), added, steps)
        for is_inherited, scores in ((False, added), (True, inherited)):
            if detection := _find_period(frames, scores, int(clip.sequences[0].frames[0])):
                yield replace(detection, inherited=is_inherited)


_EXTRACTOR = make_detector_extractor("seam", _extract_energies, {"energies": (3, 3)})
SEAM = Detector(
    kind="seam",
    summary="a jump at a fixed period",
    extractors=(_EXTRACTOR, levels.EXTRACTOR),
    detect=_detect_seams,
    precedence=30,
    finding="The image jumps every {period} frames, which points to the model's batches or the encoder's keyframes.",
    advice=(
        "Overlap and blend the batches, or carry state between them; if {period} is the GOP length, raise the bitrate."
    ),
    version=2,
)
