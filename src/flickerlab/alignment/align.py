"""Aligns an output with its anchor (reference or source) and registers each shot, or raises PairingError."""

from collections.abc import Callable
from itertools import pairwise
from math import ceil

import numpy as np

from flickerlab.alignment import messages, stabilization
from flickerlab.alignment.candidate import (
    MAX_REGISTERED_DISTANCE,
    MIN_UNRELATED_DISTANCE,
    SEARCH_RADIUS_FRAMES,
    AlignmentCandidate,
    has_comparable_contrast,
    is_unrelated,
)
from flickerlab.alignment.letterbox import BAR_MARGIN_PIXELS
from flickerlab.alignment.record import Alignment
from flickerlab.alignment.scene_cuts import estimate_cut_bleed, find_transitions
from flickerlab.alignment.spatial import Placement, select_key_frame
from flickerlab.alignment.temporal import Indices, is_searchable, match_frames
from flickerlab.alignment.thumbnails import ThumbnailIndex, Thumbnails
from flickerlab.errors import PairingError
from flickerlab.ops.box import Box
from flickerlab.ops.image import Affine, get_bounds, get_corners
from flickerlab.video.limits import MIN_SIDE

_MAX_INTERPOLATION_STEP = 16
_STEP_ONE_PENALTY = 1.2
"""Factor on the distance of the candidate without interpolation, so that interpolation wins a near tie."""


def align_to_self(output: ThumbnailIndex) -> Alignment:
    """Return the alignment of an output that has no anchor, using the output as its own anchor."""
    frames, placement = output.frames, Placement(output.active_box, output.active_box)
    alignment = _build_alignment(output, placement, np.array(frames), Thumbnails(output, output.active_box), 1)
    alignment.cut_bleed = estimate_cut_bleed(
        Thumbnails(output, output.active_box), None, np.arange(len(frames)), alignment.cuts
    )
    alignment.notes = messages.describe_scored_region(output, output.active_box)
    return alignment


def align_to_anchor(
    output: ThumbnailIndex, anchor: ThumbnailIndex, role: str, align: bool, on_frame: Callable[[], None]
) -> Alignment:
    steps = [
        step
        for step in _list_candidate_steps(output, anchor)
        if is_searchable(len(output.frames[::step]), len(anchor.frames))
    ]
    if not steps:
        raise PairingError(messages.format_length_error(output, anchor, role))
    key_index = select_key_frame(output)
    candidates = [AlignmentCandidate.from_indexes(output, anchor, step, key_index, 0, on_frame) for step in steps]
    best = min(
        candidates, key=lambda candidate: candidate.mean_distance * (1 if candidate.step > 1 else _STEP_ONE_PENALTY)
    )
    if abs(offset := int(best.timing.offsets[key_index // best.step])) > SEARCH_RADIUS_FRAMES:
        best = AlignmentCandidate.from_indexes(output, anchor, best.step, key_index, offset, on_frame)

    anchor_indices = match_frames(best.timing)
    if is_unrelated(best, anchor_indices):
        raise PairingError(messages.format_unrelated_error(output, anchor, role))
    if role == "reference":
        messages.require_same_scale_and_rate(output, anchor, best.placement, best.step)
    differences = messages.describe_differences(anchor_indices, output.frames[:: best.step], anchor.frames, role)
    if differences and not align:
        raise PairingError(messages.format_misaligned_error(output, anchor, role, differences))

    anchor_frames = np.full(len(output.frames), -1)
    anchor_frames[:: best.step] = np.where(anchor_indices < 0, -1, anchor_indices + anchor.frames.start)
    alignment = _build_alignment(output, best.placement, anchor_frames, best.anchor, best.step)
    alignment.notes = [
        *messages.describe_placement(output, anchor, best.placement, role),
        *([messages.describe_interpolation(best.step)] if best.step > 1 else []),
        *(f"--align: {difference}" for difference in differences),
    ]
    cuts = [cut // best.step for cut in alignment.cuts]
    alignment.cut_bleed[:: best.step] = estimate_cut_bleed(best.output, best.anchor, anchor_indices, cuts)
    register_shots(alignment, best, anchor_indices)
    extended = best.placement.extend_to_boxes(output.content_box, get_bounds(anchor.clip.info))
    if (
        not alignment.corrections
        and extended.output.clip_to(best.placement.output.expand_by(BAR_MARGIN_PIXELS)) != extended.output
    ):
        alignment.with_bars = extended
    return alignment


def _list_candidate_steps(output: ThumbnailIndex, anchor: ThumbnailIndex) -> list[int]:
    step = round((len(output.frames) - 1) / max(1, len(anchor.frames) - 0.6))
    aligned_count = ceil(len(output.frames) / max(step, 1))
    return (
        [step, 1]
        if 1 < step <= _MAX_INTERPOLATION_STEP and abs(aligned_count - len(anchor.frames)) <= max(2, aligned_count / 10)
        else [1]
    )


def _build_alignment(
    output: ThumbnailIndex, placement: Placement, anchor_frames: Indices, anchor: Thumbnails, step: int
) -> Alignment:
    breaks = find_transitions(anchor)
    matched = np.flatnonzero(anchor_frames >= 0)
    anchor_indices = anchor_frames[matched] - anchor.thumbnail_index.frames.start
    shot_indices = np.searchsorted(breaks.cuts, anchor_indices, side="right")
    flashes = np.zeros(len(anchor_frames), bool)
    flashes[matched] = np.isin(anchor_indices, breaks.flashes)
    cuts = matched[1:][np.diff(shot_indices) > 0].tolist()
    return Alignment(
        output.frames,
        placement,
        anchor_frames,
        cuts,
        flashes,
        np.zeros(len(anchor_frames), bool),
        np.zeros(len(anchor_frames), np.float32),
        output.times_seconds,
        step,
    )


def register_shots(alignment: Alignment, candidate: AlignmentCandidate, anchor_indices: Indices) -> None:
    """Update `alignment` with each shot's corrections, and mark the frames that do not match after registration."""
    step, timing = candidate.step, candidate.timing
    for start, stop in pairwise([0, *(cut // step for cut in alignment.cuts), len(anchor_indices)]):
        indices = start + np.flatnonzero(anchor_indices[start:stop] >= 0)
        pairs = [(int(index), int(anchor_indices[index])) for index in indices]
        registration = stabilization.register_shot(candidate.output, candidate.anchor, pairs)
        if registration is None:
            is_mismatched = (timing.distances[indices] > MIN_UNRELATED_DISTANCE) & ~timing.is_frozen[indices]
        elif registration.framing == "unclear":
            is_mismatched = np.ones(len(indices), bool)
        else:
            is_stabilised = registration.framing == "stabilised"
            is_mismatched = registration.distances > (
                MAX_REGISTERED_DISTANCE if is_stabilised else MIN_UNRELATED_DISTANCE
            )
            alignment.corrections.update(zip((indices * step).tolist(), registration.corrections, strict=True))
            alignment.stabilised.update((indices * step).tolist() if is_stabilised else ())
            first, last = (alignment.frames[index * step] for index in indices[[0, -1]])
            alignment.notes.append(messages.describe_registration(first, last, is_stabilised))
        for index in indices[is_mismatched]:
            alignment.unrecognised[index * step : (index + 1) * step] = has_comparable_contrast(
                candidate, index, anchor_indices[index]
            )
    if alignment.corrections:
        alignment.placement = _crop_to_common_region(
            alignment.placement, np.stack(list(alignment.corrections.values()))
        )


def _crop_to_common_region(placement: Placement, corrections: Affine) -> Placement:
    """Crop `placement` to the region that the anchor covers under every correction."""
    x, y = (np.linalg.inv(corrections) @ get_corners(placement.anchor))[:, :2].transpose(1, 0, 2)
    covered = Box.from_edges(
        ceil(x[:, :2].max()), ceil(y[:, ::2].max()), int(x[:, 2:].min()) + 1, int(y[:, 1::2].min()) + 1
    ).expand_by(-1)
    inner = placement.clip_to_boxes(placement.output, covered)
    return inner if min(*inner.anchor.size, *inner.output.size) >= MIN_SIDE else placement
