"""Detects scene cuts and flashes, and estimates bleed across cuts.

Fades, dissolves, fast motion and repeated frames are neither cuts nor flashes.
"""

from dataclasses import dataclass
from itertools import pairwise

import cv2
import numpy as np
from numpy.typing import NDArray

from flickerlab.alignment.temporal import Indices
from flickerlab.alignment.thumbnails import THUMBNAIL, Thumbnails, apply_band_pass, compute_pattern_distance
from flickerlab.ops.image import Pixels, to_uint8

_MIN_CUT_DISTANCE = 0.4
# Ratios of a pair's distance to the median of its neighbours: for any cut, and for one below _MIN_CUT_DISTANCE.
_MIN_CUT_RATIO, _MIN_WEAK_CUT_RATIO = 2, 10
_NEIGHBOR_RADIUS_FRAMES = 4
_MAX_FLASH_FRAMES = 3
_GRID = np.dstack(np.meshgrid(np.arange(THUMBNAIL.width), np.arange(THUMBNAIL.height))).astype(np.float32)


@dataclass(frozen=True)
class Transitions:
    cuts: list[int]
    """The first frame of each shot after the first."""
    flashes: list[int]
    """The second frame of each pair that enters, continues or leaves a flash."""


def find_transitions(thumbnails: Thumbnails) -> Transitions:
    """Find changes that remain after motion compensation. One is a flash if the content returns soon, else a cut."""
    distances = np.array(
        [_compute_compensated_distance(thumbnails[i], thumbnails[i + 1]) for i in range(len(thumbnails) - 1)]
    )
    transitions = Transitions([], [])
    resume_index = 0
    for index in map(int, np.flatnonzero(distances > _MIN_CUT_DISTANCE / 2)):
        if index < resume_index:
            continue
        lookahead = range(index + 2, min(index + 2 + _MAX_FLASH_FRAMES, len(thumbnails)))
        max_return_distance = min(_MIN_CUT_DISTANCE, distances[index]) / 2
        return_index = next(
            (
                i
                for i in lookahead
                if _compute_compensated_distance(thumbnails[index], thumbnails[i]) < max_return_distance
            ),
            None,
        )
        neighbors = np.r_[
            distances[max(0, index - _NEIGHBOR_RADIUS_FRAMES) : index],
            distances[index + 1 : index + 1 + _NEIGHBOR_RADIUS_FRAMES],
        ]
        baseline = float(np.median(neighbors)) if neighbors.size else 0.0
        # A cut between two similar, nearly static shots may be below _MIN_CUT_DISTANCE.
        if distances[index] <= _MIN_CUT_DISTANCE and (
            distances[index] < _MIN_WEAK_CUT_RATIO * baseline or not neighbors.size
        ):
            continue
        if return_index is not None:
            transitions.flashes.extend(range(index + 1, return_index + 1))
            resume_index = return_index
        elif distances[index] > _MIN_CUT_RATIO * baseline:
            transitions.cuts.append(index + 1)
    return transitions


def _compute_compensated_distance(first: Pixels, second: Pixels) -> float:
    distance = compute_pattern_distance(first, second)
    if distance < _MIN_CUT_DISTANCE / 4:
        return distance
    solver = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
    solver.setFinestScale(0)
    first_bytes, second_bytes = (
        to_uint8(((image - image.mean()) / (5 * image.std() + 0.02) + 0.5).clip(0, 1)) for image in (first, second)
    )
    positions = _GRID + solver.calc(first_bytes, second_bytes, None)  # type: ignore[call-overload]
    warped = cv2.remap(second, positions[..., 0], positions[..., 1], cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    return min(distance, compute_pattern_distance(first, np.asarray(warped)))


_MAX_BLEED_FRAMES = 24
_RIDGE_PENALTY = 1e-3


def estimate_cut_bleed(
    output: Thumbnails, anchor: Thumbnails | None, anchor_indices: Indices, cuts: list[int]
) -> NDArray[np.float32]:
    """Return the cut bleed of each output frame.

    Each frame is fitted by least squares as a blend of its anchor frame and the anchor's last frame before the cut. If
    `anchor` is None, a later output frame of the same shot replaces the anchor frame.
    """
    bleed = np.zeros(len(output), np.float32)
    for cut, end in pairwise([*cuts, len(output)]):
        previous = output[cut - 1] if anchor is None else anchor[anchor_indices[:cut].max()]
        for index in range(cut, min(end, cut + _MAX_BLEED_FRAMES)):
            if anchor_indices[index] < 0:
                continue
            current = (
                output[min(cut + _MAX_BLEED_FRAMES // 3, end - 1)] if anchor is None else anchor[anchor_indices[index]]
            )
            basis = np.stack([apply_band_pass(thumbnail).ravel() for thumbnail in (current, previous)], axis=1).astype(
                float
            )
            # The ridge penalty gives zero weight to a black or flat frame, which would otherwise fit at any weight.
            gram = basis.T @ basis + _RIDGE_PENALTY * np.eye(2)
            weights = np.linalg.solve(gram, basis.T @ apply_band_pass(output[index]).ravel()).clip(0)
            # Attenuate the estimate if the previous frame has low contrast: it is then indistinguishable from the
            # model's error on the current frame.
            bleed[index] = weights[1] / max(weights.sum(), 0.5) * min(1, 2 * np.sqrt(gram[1, 1] / gram[0, 0]))
    return bleed
