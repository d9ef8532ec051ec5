"""Registers an output whose camera shake was removed. An output that freezes or adds shake is not registered."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import cv2
import numpy as np
from numpy.typing import NDArray

from flickerlab.alignment.thumbnails import THUMBNAIL, Thumbnails, apply_band_pass, compute_pattern_distance
from flickerlab.ops.box import Box
from flickerlab.ops.image import (
    Affine,
    CroppedImage,
    Image,
    Pixels,
    blur_gaussian,
    compute_halved_size,
    get_corners,
    make_box_transform,
    make_translation,
    resize_image,
    warp_affine,
)

Framing = Literal["fixed", "stabilised", "unclear"]
"""fixed: a constant shift or zoom. stabilised: less shake than the anchor. unclear: other motion, with similar shake.
"""

_MAX_CORRECTION_FRACTION = 0.2
"""The maximum correction, as a fraction of the frame size."""
_FIT_NOISE_PIXELS = 0.03
"""The noise of a fit, in thumbnail pixels."""
_MAX_REDUCED_RATIO = 0.7
"""A distance or shake counts as reduced if it falls below this fraction of its original value."""
_MIN_PAN_STRAIGHTNESS = 0.75
_SAMPLE_PAIR_COUNT = 12
_GOOD_FIT_DISTANCE = 0.05
_MIN_DISTANCE_REDUCTION = 2e-4
_MAX_FROZEN_RATIO = 0.1
_MAX_REFINEMENT_PIXELS = 300_000
_CORNERS = get_corners(THUMBNAIL)
_INNER = THUMBNAIL.expand_by(-6).slices


@dataclass(frozen=True)
class AffineFit:
    correction: Affine
    """Maps a point of the output thumbnail to the matching point of the anchor thumbnail."""
    distance_before: float
    distance_after: float


def fit_affine(output: Pixels, anchor: Pixels, start: Affine | None = None) -> AffineFit:
    distance_before = compute_pattern_distance(output[_INNER], anchor[_INNER])
    best = AffineFit(np.eye(3), distance_before, distance_before)
    first, second = apply_band_pass(output), apply_band_pass(anchor)
    (x, y), _ = cv2.phaseCorrelate(first, second)
    for guess in (start, make_translation(x, y), np.eye(3)):
        correction = None if guess is None else _run_ecc(first, second, guess, margin=6)
        if (
            correction is None
            or np.abs(_compute_corner_shifts(correction) / np.array(THUMBNAIL.size)[:, None]).max()
            > _MAX_CORRECTION_FRACTION
        ):
            continue
        distance_after = compute_pattern_distance(
            output[_INNER], warp_affine(anchor, correction, THUMBNAIL.size)[_INNER]
        )
        if distance_after < best.distance_after:
            best = AffineFit(correction, distance_before, distance_after)
        if best.distance_after < _GOOD_FIT_DISTANCE:
            break
    return best


def sample_distances(output: Thumbnails, anchor: Thumbnails, pairs: Sequence[tuple[int, int]]) -> tuple[float, float]:
    """Return the mean pattern distance of a sample of (output, anchor) index `pairs`, before and after fitting."""
    fits = [fit_affine(output[i], anchor[j]) for i, j in pairs[:: max(1, len(pairs) // _SAMPLE_PAIR_COUNT)]]
    return float(np.mean([frame_fit.distance_before for frame_fit in fits])), float(
        np.mean([frame_fit.distance_after for frame_fit in fits])
    )


def is_displaced(distance_before: float, distance_after: float) -> bool:
    return distance_after < _MAX_REDUCED_RATIO * distance_before - _MIN_DISTANCE_REDUCTION


@dataclass(frozen=True)
class Registration:
    corrections: Affine
    """One affine transform per frame, in anchor pixels."""
    distances: NDArray[np.float64]
    framing: Framing


def register_shot(output: Thumbnails, anchor: Thumbnails, pairs: Sequence[tuple[int, int]]) -> Registration | None:
    """Return the registration of one shot, or None if the output should be scored without registration."""
    distance_before, distance_after = sample_distances(output, anchor, pairs)
    if not is_displaced(distance_before, distance_after):
        return None
    fits: list[AffineFit] = []
    for i, j in pairs:
        fits.append(fit_affine(output[i], anchor[j], fits[-1].correction if fits else None))
    corrections = np.stack([frame_fit.correction for frame_fit in fits])
    framing: Framing | None = "fixed"
    if _compute_corner_shifts(corrections).mean(axis=2).std(axis=0).max() > _FIT_NOISE_PIXELS:
        framing = _classify_framing(
            _estimate_camera_motion(output, [i for i, _ in pairs]),
            _estimate_camera_motion(anchor, [j for _, j in pairs]),
        )
    else:
        corrections[:] = np.median(corrections, axis=0)
    # If one affine transform leaves much of the distance, the cause is a local artefact, not a framing change.
    if framing == "unclear" and distance_after > _MAX_REDUCED_RATIO / 2 * distance_before:
        return None
    in_pixels = anchor.to_frame @ corrections @ np.linalg.inv(anchor.to_frame)
    return (
        Registration(in_pixels, np.array([frame_fit.distance_after for frame_fit in fits]), framing)
        if framing
        else None
    )


def refine_correction(output: Image, anchor: CroppedImage) -> CroppedImage:
    """Refine `anchor.correction` at a higher resolution.

    A thumbnail fit is accurate to half a pixel, and the residual would be scored as flicker.
    """
    assert anchor.correction is not None
    small = Box(0, 0, *compute_halved_size(anchor.box.size, _MAX_REFINEMENT_PIXELS))
    first, second = (resize_image(image.read_luma(), small.size) for image in (output, anchor))
    residual = _run_ecc(first - blur_gaussian(first, 4), second - blur_gaussian(second, 4), np.eye(3), margin=4)
    if residual is None:
        return anchor
    to_frame = make_box_transform(small, anchor.box)
    return CroppedImage(anchor.image, anchor.box, anchor.correction @ to_frame @ residual @ np.linalg.inv(to_frame))


def _run_ecc(first: Pixels, second: Pixels, guess: Affine, margin: int) -> Affine | None:
    """Run OpenCV's ECC alignment on `first` without its `margin`. Return None if it does not converge."""
    inset = make_translation(margin, margin)
    criteria = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 20, 1e-5)
    middle = np.ascontiguousarray(first[margin:-margin, margin:-margin])
    try:
        _, matrix = cv2.findTransformECC(  # type: ignore[call-overload]
            middle, second, (guess @ inset)[:2].astype(np.float32), cv2.MOTION_AFFINE, criteria, None, 3
        )
    except cv2.error:
        return None
    return np.vstack([matrix, [0, 0, 1]]) @ np.linalg.inv(inset) if np.isfinite(matrix).all() else None


def _compute_corner_shifts(corrections: Affine) -> NDArray[np.float64]:
    """Return the displacement of each thumbnail corner, with shape (..., 2, 4)."""
    return (corrections @ _CORNERS - _CORNERS)[..., :2, :]


def _estimate_camera_motion(thumbnails: Thumbnails, indices: Sequence[int]) -> list[AffineFit]:
    return [fit_affine(thumbnails[first], thumbnails[second], np.eye(3)) for first, second in pairwise(indices)]


def _classify_framing(output: list[AffineFit], anchor: list[AffineFit]) -> Framing | None:
    """Classify the output's camera motion. Return None if it adds shake or freezes, since both must be scored."""
    if len(anchor) < 3:
        return None
    output_motion, anchor_motion = (
        np.array([_compute_corner_shifts(step.correction).ravel() for step in steps]) for steps in (output, anchor)
    )
    # Shake oscillates. Motion in a constant direction is part of the shot, so removing it is a freeze.
    is_frozen = np.array(
        [
            output_fit.distance_before < _MAX_FROZEN_RATIO * anchor_fit.distance_after
            for output_fit, anchor_fit in zip(output, anchor, strict=True)
        ]
    )
    if is_frozen.sum() >= 3 and _compute_straightness(anchor_motion[is_frozen], 2) > _MIN_PAN_STRAIGHTNESS:
        return None
    if (
        np.abs(output_motion).mean() < _MAX_FROZEN_RATIO * np.abs(anchor_motion).mean()
        and _compute_straightness(anchor_motion, len(anchor_motion)) > _MIN_PAN_STRAIGHTNESS
    ):
        return None
    output_shake, anchor_shake = (
        np.sqrt(np.square(np.diff(motion, axis=0)).mean()) for motion in (output_motion, anchor_motion)
    )
    if anchor_shake > _FIT_NOISE_PIXELS and output_shake < _MAX_REDUCED_RATIO * anchor_shake:
        return "stabilised"
    return None if _MAX_REDUCED_RATIO * output_shake > anchor_shake else "unclear"


def _compute_straightness(motion: NDArray[np.float64], window_length: int) -> float:
    """Return net displacement / path length over windows of `window_length` steps: 1 for a straight line."""
    windows = np.lib.stride_tricks.sliding_window_view(motion, window_length, axis=0)
    return float(np.linalg.norm(windows.sum(axis=2), axis=1).sum() / (np.linalg.norm(windows, axis=1).sum() + 1e-9))
