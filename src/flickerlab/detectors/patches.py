"""Scores every 12x12 pixel window of a pair as a possible flickering patch, and keeps the strongest peaks.

A score is a change in 8-bit levels over a threshold. Thresholds rise with whatever changes a correct model's error:
contrast, change in the surrounding ring, variation inside the window, and the pair's median change. There are three
score maps: at a fixed position, along the flow, and for what the output inherited.
"""

from collections.abc import Mapping
from math import sqrt
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from flickerlab.detectors.base import MIN_SEVERITY, compute_excess_change, make_detector_extractor
from flickerlab.features.batch import AlignedFrame, PairBatch
from flickerlab.features.extractor import Features, Rows
from flickerlab.features.residual import WarpResiduals, get_residuals, load_cells
from flickerlab.ops.box import Box
from flickerlab.ops.image import Pixels
from flickerlab.ops.primitives import blur_box, blur_gaussian, compute_quantile, dilate_planes, make_constant
from flickerlab.ops.warp import warp_planes

PEAK_FIELDS = ("score", "levels", "plane", "x", "y", "width", "height")
"""The box is in cells."""

_WINDOW_CELLS, _CONTEXT_CELLS = 3, 5
_BORDER_THRESHOLD_FACTOR = 1.6
"""Models and resamplers must guess what lies past the frame's edge."""
# The threshold at a fixed position: a base in levels, and the weights of its terms.
_FIXED_BASE, _FIXED_CONTRAST, _FIXED_MEDIAN, _FIXED_RING, _FIXED_VARIATION = 3.5, 0.02, 1.2, 0.36, 0.42
_FIXED_RING_CELLS = 5
_MAX_REMOVED_OUTPUT_FRACTION, _MIN_REMOVED_ANCHOR_FRACTION = 0.35, 0.65
_MIN_DIRT_LEVELS, _DIRT_FRACTION = 20, 0.4
_MOVED_ERROR_WEIGHT, _FULL_CONFIRMATION_FRACTION = 0.4, 0.8
# The threshold along the flow. Chroma needs more, since the flow is blind to its edges.
_FLOW_BASE, _FLOW_ANCHOR_CHANGE, _FLOW_RING, _FLOW_VARIATION = 2.5, 0.1, 0.7, 0.5
_FLOW_RING_CELLS, _FLOW_PLANE_FACTORS, _ANCHOR_GAIN_MARGIN = 7, (1.3, 2.6, 2.6), 1.1
# The threshold for inherited patches.
_INHERITED_BASE, _INHERITED_CONTRAST, _INHERITED_MEDIAN, _MAX_INHERITED_INVALID_FRACTION = 8, 0.6, 6, 0.01
# The model of a steady error.
_FINE_SIGMA_CELLS, _COARSE_SIGMA_CELLS, _EDGE_SOFTNESS_LEVELS, _SHARPENING_WINDOW_CELLS = 1, 2.5, 2, 11
# Peaks.
_FLOW_PEAK_COUNT, _INHERITED_PEAK_COUNT, _MIN_FIXED_PEAK_COUNT = 6, 3, 12
_CELLS_PER_FIXED_PEAK = 15
"""Along the side of a square with the frame's area, which gives 48 peaks at 4K."""
_MAX_PATCH_RADIUS_CELLS, _MIN_MEMBER_SCORE_FRACTION, _MIN_MEMBER_LEVEL_FRACTION = 32, 0.25, 0.5


def _extract_score_maps(batch: PairBatch) -> Features:
    """Return (T, planes, h, w) scores, and the changes in levels that they stand for."""
    residuals = get_residuals(batch)
    output, anchor = (blur_box(clip.residual, _WINDOW_CELLS) for clip in (residuals.output, residuals.anchor))
    added = compute_excess_change(output, _ANCHOR_GAIN_MARGIN * residuals.gain[..., None, None] * anchor)
    contrast = _compute_local_std(residuals.anchor.first[:, :1], _CONTEXT_CELLS)
    invalid = dilate_planes(1 - residuals.valid, _CONTEXT_CELLS)
    border = functional.pad(torch.ones_like(invalid[..., 1:-1, 1:-1]), (1, 1, 1, 1), value=_BORDER_THRESHOLD_FACTOR)

    # At a fixed position, a patch shows whole however wrong the flow is.
    first_error, second_error = (frames.stack_frames(_load_model_error) for frames in batch.anchored)
    jump = blur_box(step := second_error - first_error, _WINDOW_CELLS)
    threshold = _FIXED_BASE + _FIXED_CONTRAST * contrast + _FIXED_MEDIAN * _compute_median_magnitude(jump)
    threshold += _FIXED_RING * _compute_ring_rms(step, _FIXED_RING_CELLS)
    threshold += _FIXED_VARIATION * _compute_local_std(step, _WINDOW_CELLS)
    magnitude, anchor_magnitude = jump.abs(), anchor[:, :1].abs()
    is_removed = output[:, :1].abs() < _MAX_REMOVED_OUTPUT_FRACTION * magnitude
    is_removed &= anchor_magnitude > _MIN_REMOVED_ANCHOR_FRACTION * magnitude
    weight = _mask_removed_dirt(residuals, jump, anchor[:, :1]) / border
    fixed = jump / threshold * weight * ~is_removed * _weight_by_flow(jump, first_error, second_error, residuals.flow)

    # Along the flow, a patch may move with an object.
    step = residuals.output.residual - residuals.anchor.residual
    uncertainty = invalid + _FLOW_ANCHOR_CHANGE * (anchor_magnitude + added[:, 1:].abs().sum(1, keepdim=True))
    threshold = _FLOW_RING * _compute_ring_rms(step, _FLOW_RING_CELLS) + (_FLOW_BASE + uncertainty)
    threshold += _FLOW_VARIATION * _compute_local_std(step, _WINDOW_CELLS)
    threshold *= make_constant(_FLOW_PLANE_FACTORS, batch.device)[:, None, None]

    inherited = output[:, :1] - added[:, :1]
    inherited_threshold = _INHERITED_BASE + _INHERITED_CONTRAST * contrast
    inherited_threshold += _INHERITED_MEDIAN * _compute_median_magnitude(inherited)
    return {
        "flow_scores": weight * added / threshold,
        "flow_levels": added,
        "inherited_scores": inherited * (invalid < _MAX_INHERITED_INVALID_FRACTION) / inherited_threshold,
        "inherited_levels": inherited,
        "fixed_scores": fixed,
        "fixed_levels": jump,
    }


def _mask_removed_dirt(residuals: WarpResiduals, jump: Tensor, anchor_change: Tensor) -> Tensor:
    """Return 0 near dirt that the output removed. It misleads the flow: the anchor jumps, and no motion explains it."""
    magnitude, output = jump.abs(), residuals.output
    is_static = blur_box(output.second[:, :1] - output.first[:, :1], _WINDOW_CELLS).abs() < _DIRT_FRACTION * magnitude
    is_dirt = (magnitude > _MIN_DIRT_LEVELS) & is_static & (-anchor_change * jump.sign() > _DIRT_FRACTION * magnitude)
    return 1 - dilate_planes(is_dirt.float(), _CONTEXT_CELLS)


def _weight_by_flow(jump: Tensor, first_error: Tensor, second_error: Tensor, flow: Tensor) -> Tensor:
    """Return a weight that is low where a steady error has only moved, as it does at every moving edge.

    A real patch changes along the flow too: in the content that leaves it, and in the content that enters it.
    """
    leaving = blur_box(warp_planes(second_error, flow) - first_error, _WINDOW_CELLS)
    confirmed = (leaving + warp_planes(leaving, -flow)) * jump / (_FULL_CONFIRMATION_FRACTION * jump * jump + 1e-6)
    return _MOVED_ERROR_WEIGHT + (1 - _MOVED_ERROR_WEIGHT) * confirmed.clamp(0, 1)


def _load_model_error(frame: AlignedFrame) -> Tensor:
    """Return (1, h, w): output less anchor luma, less a ridge fit of level, contrast, sharpness and colour."""

    def fit_error() -> Tensor:
        output, anchor = load_cells(frame.output, frame.size), load_cells(frame.anchor, frame.size)[0]
        smooth = blur_gaussian(anchor, _FINE_SIGMA_CELLS)
        fine, band = anchor - smooth, smooth - blur_gaussian(anchor, _COARSE_SIGMA_CELLS)
        # Upscalers turn a soft edge into a step, by pushing each side towards its local extreme.
        steepening = (
            (dilate_planes(anchor, 3) + dilate_planes(-anchor, 3)) * fine / (fine.abs() + _EDGE_SOFTNESS_LEVELS)
        )
        terms = torch.stack([output[0] - anchor, anchor, fine, band, steepening, *output[1:]])
        windows = blur_box(terms, _WINDOW_CELLS)[:, ::2, ::2].flatten(1)
        means = windows.mean(1, keepdim=True)
        centred = (windows - means).double()
        gram = centred @ centred.T
        ridge = torch.eye(len(terms) - 1, dtype=gram.dtype, device=gram.device)
        coefficients = torch.linalg.solve_ex(gram[1:, 1:] + ridge, gram[1:, 0]).result.float()
        weights = functional.pad(-coefficients, (1, 0), value=1)
        error = (weights @ terms.flatten(1) - weights @ means).view_as(anchor)
        # They also sharpen some edges far more than others.
        local_error, local_fine = blur_box(error, _WINDOW_CELLS), blur_box(fine, _WINDOW_CELLS)
        covariance, variance = (
            blur_box(values * local_fine, _SHARPENING_WINDOW_CELLS) for values in (local_error, local_fine)
        )
        return (error - covariance / (variance + 1) * fine)[None]

    return frame.memoize("model error", fit_error)


def _compute_local_std(planes: Tensor, side: int) -> Tensor:
    return blur_box(planes.square(), side).sub_(blur_box(planes, side).square_()).clamp_(min=0).sqrt_()


def _compute_ring_rms(planes: Tensor, inner_side: int) -> Tensor:
    """Return the root mean square over a ring two cells thick, which lies clear of a small patch."""
    squares, outer_side = planes.square(), inner_side + 4
    ring = blur_box(squares, outer_side).mul_(outer_side**2).sub_(blur_box(squares, inner_side).mul_(inner_side**2))
    return ring.clamp_(min=0).div_(outer_side**2 - inner_side**2).sqrt_()


def _compute_median_magnitude(planes: Tensor) -> Tensor:
    return compute_quantile(planes[..., ::_WINDOW_CELLS, ::_WINDOW_CELLS].abs(), 0.5)[..., None, None]


def _find_all_peaks(maps: Mapping[str, Any]) -> dict[str, Rows]:
    fixed_count = max(_MIN_FIXED_PEAK_COUNT, round(sqrt(maps["fixed_scores"].size) / _CELLS_PER_FIXED_PEAK))
    counts = {"flow": _FLOW_PEAK_COUNT, "inherited": _INHERITED_PEAK_COUNT, "fixed": fixed_count}
    return {name: _find_peaks(maps[f"{name}_scores"], maps[f"{name}_levels"], count) for name, count in counts.items()}


def _find_peaks(scores: Pixels, changes: Pixels, count: int) -> Rows:
    """Return (count, PEAK_FIELDS): the strongest separate patches, padded with zeros. NaN scores give NaN."""
    magnitudes = np.abs(scores).max(axis=0)
    frame, peaks = Box(0, 0, *magnitudes.shape[::-1]), np.zeros((count, len(PEAK_FIELDS)))
    if np.isnan(magnitudes[0, 0]):
        return peaks + np.nan
    for peak in peaks:
        _, magnitude, _, (x, y) = cv2.minMaxLoc(magnitudes)
        if magnitude < MIN_SEVERITY:
            break
        plane = int(np.abs(scores[:, y, x]).argmax())
        area = Box(x, y, 1, 1).expand_by(_MAX_PATCH_RADIUS_CELLS).clip_to(frame)
        # Windows on the patch's edge vary inside, and so score low.
        is_member = (
            cv2.dilate(magnitudes[area.slices], np.ones((_WINDOW_CELLS,) * 2)) > _MIN_MEMBER_SCORE_FRACTION * magnitude
        )
        is_member &= changes[plane][area.slices] / changes[plane, y, x] > _MIN_MEMBER_LEVEL_FRACTION
        box = Box(*cv2.floodFill(is_member.astype(np.uint8), None, (x - area.x, y - area.y), (2,))[3]).shift_by(
            area.x, area.y
        )
        peak[:] = scores[plane, y, x], changes[plane, y, x], plane, *box
        magnitudes[box.expand_by(1).clip_to(frame).slices] = 0
    return peaks


EXTRACTOR = make_detector_extractor(
    "patches",
    _extract_score_maps,
    {
        name: (count, len(PEAK_FIELDS))
        for name, count in (("flow", _FLOW_PEAK_COUNT), ("inherited", _INHERITED_PEAK_COUNT), ("fixed", -1))
    },
    finalize=_find_all_peaks,
)
