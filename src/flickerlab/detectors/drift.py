"""Changes too slow to see in one pair: a wave of level, accumulating model error, or texture that slides."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from scipy.ndimage import median_filter
from torch import Tensor

from flickerlab.detectors import levels
from flickerlab.detectors.base import (
    MIN_SEVERITY,
    Detection,
    Detector,
    DetectorInput,
    PairSequence,
    compute_excess_change,
    compute_regions_box,
    compute_running_mean,
    find_bursts,
    make_detector_extractor,
)
from flickerlab.features.batch import PairBatch
from flickerlab.features.extractor import Features, FeatureTable, Rows
from flickerlab.features.residual import CELL_PIXELS, ClipResiduals, get_residuals
from flickerlab.features.texture import get_texture
from flickerlab.ops.box import Box
from flickerlab.ops.primitives import blur_box, blur_gaussian, compute_std, filter_separable

GAP_PAIRS = (8, 12, 20, 32, 64)
_MEDIAN_PAIRS = 5
# A wave of level.
_LUMA_WEBER_FRACTION, _MIN_LUMA_LEVELS, _MIN_CHROMA_LEVELS = 0.025, 0.5, 4.0
_ANCHOR_GAIN_MARGIN, _ANCHOR_RANGE_FRACTION, _REMOVED_FLICKER_SIGMAS = 1.1, 0.07, 2
_LEVEL_MEAN_PAIRS, _TREND_PAIRS, _DEVIATION_PAIRS = 3, 13, 25
# Accumulating error.
_ERROR_WINDOW_CELLS, _ERROR_MEAN_PAIRS, _MIN_GROWTH_GAP_PAIRS = 7, 5, 20
_THRESHOLD_GROWTH_RATIO, _THRESHOLD_GROWTH_LEVELS, _MIN_MONOTONIC_FRACTION = 2.5, 3.0, 0.9
_EPSILON_LEVELS = 0.1
# Sliding texture.
_BAND_SIGMA_CELLS, _BAND_WINDOW_CELLS = 1, 9
_THRESHOLD_SLIDE_PIXELS, _MIN_STRAIGHTNESS, _ANCHOR_SLIP_ALLOWANCE, _MIN_RESIDUAL_RATIO = 3.0, 0.7, 2, 2
_SOBEL = (-0.5, 0, 0.5), (0.25, 0.5, 0.25)


def _estimate_slip(clip: ClipResiduals, valid: Tensor) -> tuple[Tensor, Tensor]:
    """Return each region's (x, y) displacement beyond the flow in pixels, as in Lucas-Kanade, and residual energy."""
    luma, residual = (
        blur_gaussian(planes[:, :1], _BAND_SIGMA_CELLS) - blur_box(planes[:, :1], _BAND_WINDOW_CELLS)
        for planes in (clip.first, clip.residual)
    )
    gradients = torch.cat([filter_separable(luma, *_SOBEL), filter_separable(luma, *_SOBEL[::-1])], 1)
    slip = levels.average_regions(gradients * residual, valid) / (levels.average_regions(gradients.square(), valid) + 1)
    return CELL_PIXELS * slip, levels.average_regions(residual.square(), valid)


def _extract_drift(batch: PairBatch) -> Features:
    residuals, texture = get_residuals(batch), get_texture(batch)
    output, anchor = residuals.output.first[:, 0], residuals.anchor.first[:, 0]
    gain = (compute_std(output) + 1) / (compute_std(anchor) + 1)
    error = output / gain[:, None, None] - anchor
    coarse_error = compute_std(error - blur_box(error, _ERROR_WINDOW_CELLS))
    fine_energy = (texture.output.energy / gain**2 - texture.anchor.energy).clamp(min=0)
    (output_slip, output_energy), (anchor_slip, anchor_energy) = (
        _estimate_slip(clip, residuals.valid) for clip in (residuals.output, residuals.anchor)
    )
    # Flow errors are common to both clips. The flow is trusted only where it fits the anchor far better.
    is_trusted = _MIN_RESIDUAL_RATIO * anchor_energy < output_energy
    return {
        "error": (coarse_error**2 + fine_energy).sqrt(),
        "anchor_detail": texture.anchor.energy.sqrt(),
        "output_slip": output_slip * is_trusted,
        "anchor_slip": anchor_slip * is_trusted,
    }


def _merge_gaps(sequence: PairSequence, scores: dict[int, Rows], description: str) -> Iterator[Detection]:
    """`scores[gap][i]` is the severity from pair i to pair i + gap. Each pair takes the worst that spans it."""
    worst = np.zeros(len(sequence.frames) - 1)
    for gap, severities in scores.items():
        for start in np.flatnonzero(severities >= MIN_SEVERITY):
            np.maximum(span := worst[start : start + gap], severities[start], out=span)
    for burst in find_bursts(worst, GAP_PAIRS[0]):
        first, last = int(sequence.frames[burst.start]), int(sequence.frames[burst.stop])
        yield Detection(first, last, float(worst[burst].max()), description)


def _detect_level_drift(sequence: PairSequence, gaps: list[int]) -> Iterator[Detection]:
    """The output must drift both along the flow and in its plain mean. A fixed tone curve moves only the second."""
    if (series := levels.Levels.from_sequence(sequence)) is None:
        return
    integrals = (np.cumsum(steps[:, 0], axis=0) - steps[:, 0] for steps in (series.output_steps, series.anchor_steps))
    curves = [
        compute_running_mean(median_filter(np.nan_to_num(curve), _MEDIAN_PAIRS, axes=0), _LEVEL_MEAN_PAIRS)
        for curve in (*integrals, series.output_means, series.anchor_means)
    ]
    tracked, anchor_tracked, means, _ = curves
    visible = np.c_[_MIN_LUMA_LEVELS + _LUMA_WEBER_FRACTION * means[:, 0], np.full((len(means), 2), _MIN_CHROMA_LEVELS)]
    gain = np.median(series.gain[:, 0], axis=0)
    # Where the output removed the anchor's flicker, the anchor's level in any one frame is uncertain.
    removed_flicker = (_compute_detrended_std(anchor_tracked) - _compute_detrended_std(tracked)).clip(0)
    scores = {}
    for gap in gaps:
        change, anchor_change, mean_change, anchor_mean_change = (curve[gap:] - curve[:-gap] for curve in curves)
        tracked_excess = compute_excess_change(change, _ANCHOR_GAIN_MARGIN * gain * anchor_change)
        mean_excess = mean_change - gain * anchor_mean_change
        # Colour that the anchor lacks changes with whatever comes into view.
        allowance = np.c_[np.zeros(len(change)), np.abs(anchor_mean_change[:, [0, 0]])]
        # Where the anchor itself varies, the scene's true trend is less certain.
        allowance += _ANCHOR_RANGE_FRACTION * np.ptp(sliding_window_view(anchor_tracked, gap + 1, axis=0), axis=2)
        allowance += _REMOVED_FLICKER_SIGMAS * (removed_flicker[gap:] + removed_flicker[:-gap])
        excess = np.minimum(np.abs(tracked_excess), np.abs(mean_excess)) * (tracked_excess * mean_excess > 0)
        scores[gap] = excess / (visible[gap:] + allowance)
    yield from _merge_gaps(sequence, {gap: planes[:, 0] for gap, planes in scores.items()}, "brightness drifts")
    yield from _merge_gaps(
        sequence, {gap: planes[:, 1:].max(axis=1) for gap, planes in scores.items()}, "colour drifts"
    )


def _compute_detrended_std(series: Rows) -> Rows:
    deviation = series - compute_running_mean(series, _TREND_PAIRS)
    return np.sqrt(compute_running_mean(np.square(deviation), _DEVIATION_PAIRS).clip(0))


def _detect_error_growth(sequence: PairSequence, table: FeatureTable, gaps: list[int]) -> Iterator[Detection]:
    error, detail = (
        compute_running_mean(median_filter(table[column][:, None], _MEDIAN_PAIRS, axes=0), _ERROR_MEAN_PAIRS)[:, 0]
        for column in ("error", "anchor_detail")
    )
    scores = {}
    for gap in (gap for gap in gaps if gap >= _MIN_GROWTH_GAP_PAIRS):
        expected = error[:-gap] * np.maximum(1, detail[gap:] / (detail[:-gap] + _EPSILON_LEVELS)) ** 2
        total_variation = np.convolve(np.abs(np.diff(error)), np.ones(gap), "valid")
        is_monotonic = error[gap:] - error[:-gap] > _MIN_MONOTONIC_FRACTION * total_variation
        ratio, difference = error[gap:] / (expected + _EPSILON_LEVELS), error[gap:] - expected
        scores[gap] = is_monotonic * np.minimum(ratio / _THRESHOLD_GROWTH_RATIO, difference / _THRESHOLD_GROWTH_LEVELS)
    yield from _merge_gaps(sequence, scores, "the output's error grows from frame to frame")


def _detect_sliding(sequence: PairSequence, table: FeatureTable, gaps: list[int], area: Box) -> Iterator[Detection]:
    slips = compute_excess_change(table["output_slip"], _ANCHOR_SLIP_ALLOWANCE * table["anchor_slip"])
    positions, path_lengths = np.cumsum(slips, axis=0), np.cumsum(np.linalg.norm(table["output_slip"], axis=1), axis=0)
    scores = {}
    for gap in gaps:
        distance = np.linalg.norm(positions[gap:] - positions[:-gap], axis=1)
        is_straight = distance > _MIN_STRAIGHTNESS * (path_lengths[gap:] - path_lengths[:-gap])
        scores[gap] = distance / _THRESHOLD_SLIDE_PIXELS * is_straight
    worst_by_pair = {gap: regions.max(axis=(1, 2)) for gap, regions in scores.items()}
    for detection in _merge_gaps(sequence, worst_by_pair, "texture slides over the scene"):
        worst_by_region = np.max([regions.max(axis=0) for regions in scores.values()], axis=0)
        yield replace(detection, box=compute_regions_box(worst_by_region >= min(1, detection.severity), area))


def _detect_drift(clip: DetectorInput) -> Iterator[Detection]:
    for sequence in clip.sequences:
        table = sequence.get_table(_EXTRACTOR)
        if gaps := [gap for gap in GAP_PAIRS if gap < len(table)]:
            yield from _detect_level_drift(sequence, gaps) if clip.role else ()
            yield from _detect_error_growth(sequence, table, gaps)
            yield from _detect_sliding(sequence, table, gaps, clip.area)


_EXTRACTOR = make_detector_extractor(
    "drift",
    _extract_drift,
    {"error": (), "anchor_detail": (), **dict.fromkeys(("output_slip", "anchor_slip"), (2, levels.GRID, levels.GRID))},
)
DRIFT = Detector(
    kind="drift",
    summary="a slow wave, growing error or sliding texture",
    extractors=(levels.EXTRACTOR, _EXTRACTOR),
    detect=_detect_drift,
    precedence=80,
    finding="The output drifts over many frames.",
    advice="Reset a recurrent model more often, or train on longer clips.",
    version=2,
)
