"""A candidate alignment of two clips (frame step, placement and timing), and its pattern distance."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from flickerlab.alignment import stabilization
from flickerlab.alignment.spatial import Placement, find_placement
from flickerlab.alignment.temporal import Indices, Timing, find_timing
from flickerlab.alignment.thumbnails import ThumbnailIndex, Thumbnails, apply_band_pass, compute_pattern_distance
from flickerlab.ops.box import Box

MIN_UNRELATED_DISTANCE = 0.55
"""Pattern distance above which two frames show different content."""
MAX_REGISTERED_DISTANCE = 0.15
"""Pattern distance above which registration has failed."""
SEARCH_RADIUS_FRAMES = 2
"""The placement search tries this many anchor frames on each side of the expected one."""
_MIN_CROP_AREA_FRACTION = 0.4
_MIN_RELATIVE_CONTRAST = 0.3
_MIN_ANCHOR_CONTRAST = 0.001


@dataclass(frozen=True)
class AlignmentCandidate:
    step: int
    placement: Placement
    output: Thumbnails
    anchor: Thumbnails
    timing: Timing

    @classmethod
    def from_indexes(
        cls,
        output: ThumbnailIndex,
        anchor: ThumbnailIndex,
        step: int,
        key_index: int,
        offset: int,
        on_frame: Callable[[], None],
    ) -> AlignmentCandidate:
        anchor_index = key_index // step + offset
        placement = find_placement(
            output,
            anchor,
            key_index // step * step,
            range(anchor_index - SEARCH_RADIUS_FRAMES, anchor_index + SEARCH_RADIUS_FRAMES + 1),
        )
        output_thumbnails = Thumbnails(
            _ensure_crop_resolution(output, placement.output, on_frame), placement.output, step
        )
        anchor_thumbnails = Thumbnails(_ensure_crop_resolution(anchor, placement.anchor, on_frame), placement.anchor)
        return cls(
            step,
            placement,
            output_thumbnails,
            anchor_thumbnails,
            _find_registered_timing(output_thumbnails, anchor_thumbnails),
        )

    @property
    def mean_distance(self) -> float:
        matched = self.timing.distances[np.isfinite(self.timing.distances)]
        return float(matched.clip(1e-4, 1).mean()) if matched.size else 1.0


def _ensure_crop_resolution(thumbnail_index: ThumbnailIndex, box: Box, on_frame: Callable[[], None]) -> ThumbnailIndex:
    """Rebuild the thumbnails from `box` if it covers too few of their pixels to align on."""
    if box.area >= _MIN_CROP_AREA_FRACTION * thumbnail_index.source_box.area:
        return thumbnail_index
    return ThumbnailIndex.from_clip(thumbnail_index.clip, thumbnail_index.frames, on_frame, box)


def _find_registered_timing(output: Thumbnails, anchor: Thumbnails) -> Timing:
    """Find the timing, comparing registered frames if the output is displaced.

    Without registration, a shifted or stabilised frame can match the anchor at the wrong time.
    """
    timing = find_timing(output, anchor)
    indices = np.arange(len(output))

    def list_pairs(offsets: Indices) -> list[tuple[int, int]]:
        usable = ~timing.is_frozen & (indices + offsets >= 0) & (indices + offsets < len(anchor))
        return [(int(i), int(i + offsets[i])) for i in indices[usable]]

    if not list_pairs(timing.offsets):
        return timing
    before, after = stabilization.sample_distances(output, anchor, list_pairs(timing.offsets))
    if not stabilization.is_displaced(before, after) and before < MIN_UNRELATED_DISTANCE:
        return timing
    paths = [np.full(len(output), offset) for offset in (0, -1, 1)] + [timing.offsets]
    registered_distances = np.array(
        [
            stabilization.sample_distances(output, anchor, list_pairs(path))[1] if list_pairs(path) else np.inf
            for path in paths
        ]
    )
    offsets = paths[int(np.argmax(registered_distances <= 1.25 * registered_distances.min() + 1e-3))]
    path_distances = [
        compute_pattern_distance(output[i], anchor[i + offset]) if 0 <= i + offset < len(anchor) else np.inf
        for i, offset in enumerate(offsets)
    ]
    return Timing(offsets, np.array(path_distances, np.float32), timing.is_frozen)


def has_comparable_contrast(candidate: AlignmentCandidate, index: int, anchor_index: int) -> bool:
    """Return whether both frames have enough contrast for a high distance to mean different content.

    A blank or heavily blurred frame also differs from its anchor frame, but the sanity checks report that.
    """
    output_contrast, anchor_contrast = (
        apply_band_pass(thumbnail).std() for thumbnail in (candidate.output[index], candidate.anchor[anchor_index])
    )
    return bool(output_contrast > _MIN_RELATIVE_CONTRAST * anchor_contrast > _MIN_ANCHOR_CONTRAST)


def is_unrelated(candidate: AlignmentCandidate, anchor_indices: Indices) -> bool:
    matched = np.flatnonzero(anchor_indices >= 0)
    if not matched.size:
        return True
    closest = int(matched[candidate.timing.distances[matched].argmin()])
    return (
        candidate.timing.distances[closest] > MIN_UNRELATED_DISTANCE
        and not candidate.timing.is_frozen[1:].all()
        and has_comparable_contrast(candidate, closest, anchor_indices[closest])
        and stabilization.fit_affine(
            candidate.output[closest], candidate.anchor[anchor_indices[closest]]
        ).distance_after
        > MAX_REGISTERED_DISTANCE
    )
