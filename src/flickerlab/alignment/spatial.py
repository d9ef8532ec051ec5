"""Identifies scale, crop, padding and letterbox by testing each candidate placement on one frame."""

from collections.abc import Iterator, Sequence
from itertools import product
from math import ceil, floor
from typing import NamedTuple

import cv2
import numpy as np

from flickerlab.alignment.thumbnails import ThumbnailIndex, apply_band_pass, compute_pattern_distance
from flickerlab.ops.box import Box
from flickerlab.ops.image import Pixels, Size, get_bounds, resize_image
from flickerlab.video.limits import MIN_SIDE

_COARSE_SIDE, _FINE_SIDE = 128, 1280
_MAX_IMPROVED_RATIO = 0.8
_KEY_FRAME_SEARCH_FRAMES = 100
_COMMON_SCALES = (2, 3, 4)
_MIN_KEY_FRAME_CONTRAST_RATIO = 0.7
# A candidate is compared at fine resolution if its coarse distance is at most ratio * minimum + margin.
_MAX_COARSE_DISTANCE_RATIO, _COARSE_DISTANCE_MARGIN = 1.5, 0.02


class Placement(NamedTuple):
    """Boxes of the output and the anchor that show the same content. Only these regions are scored."""

    output: Box
    anchor: Box

    @property
    def scale(self) -> tuple[float, float]:
        return self.output.width / self.anchor.width, self.output.height / self.anchor.height

    def clip_to_boxes(self, output: Box, anchor: Box) -> Placement:
        """Return the part of this placement inside both `output` and `anchor`, rounded to whole anchor pixels."""
        edges = []
        for axis, scale in enumerate(self.scale):
            shift = self.output[axis] - self.anchor[axis] * scale
            start = max(anchor[axis], self.anchor[axis], ceil((output[axis] - shift) / scale - 1e-6))
            stop = min(
                anchor[axis] + anchor.size[axis],
                self.anchor[axis] + self.anchor.size[axis],
                floor((output[axis] + output.size[axis] - shift) / scale + 1e-6),
            )
            edges.append([(round(start * scale + shift), round(stop * scale + shift)), (start, stop)])
        return Placement(*(Box.from_edges(x[0], y[0], x[1], y[1]) for x, y in zip(*edges, strict=True)))

    def extend_to_boxes(self, output: Box, anchor: Box) -> Placement:
        """Return the same mapping, extended to the largest region inside both `output` and `anchor`."""
        x_factor, y_factor = self.scale
        x, y = (
            self.output.x + (anchor.x - self.anchor.x) * x_factor,
            self.output.y + (anchor.y - self.anchor.y) * y_factor,
        )
        mapped_box = Box(round(x), round(y), round(anchor.width * x_factor), round(anchor.height * y_factor))
        return Placement(mapped_box, anchor).clip_to_boxes(output, anchor)


def select_key_frame(output: ThumbnailIndex) -> int:
    """Return the index of the first early frame with high contrast."""
    indices = range(min(len(output.frames), _KEY_FRAME_SEARCH_FRAMES))
    contrast = np.array([apply_band_pass(output.read_thumbnail(index)).std() for index in indices])
    return int(np.argmax(contrast >= _MIN_KEY_FRAME_CONTRAST_RATIO * contrast.max()))


def find_placement(
    output: ThumbnailIndex, anchor: ThumbnailIndex, output_index: int, anchor_indices: Sequence[int]
) -> Placement:
    """Return the placement that best fits output frame `output_index`, which should match one of `anchor_indices`."""
    output_frame, anchor_frame = get_bounds(output.clip.info), get_bounds(anchor.clip.info)
    full_frame = Placement(output_frame, anchor_frame).clip_to_boxes(output.active_box, anchor.active_box)
    if output_frame == anchor_frame and output.active_box == anchor.active_box:
        return full_frame
    (output_luma,) = _read_lumas(output, [output_index])
    anchor_lumas = _read_lumas(anchor, sorted({min(max(index, 0), len(anchor.frames) - 1) for index in anchor_indices}))
    placements = [
        Placement(output_frame, anchor_frame),
        *_iter_layouts(output_frame, anchor_frame),
        Placement(output.active_box, anchor.active_box),
        *_iter_layouts(output.active_box, anchor.active_box),
        *_find_crop(output_luma, anchor_lumas),
    ]
    candidates = [
        candidate
        for candidate in dict.fromkeys(
            placement.clip_to_boxes(output.active_box, anchor.active_box) for placement in placements
        )
        if min(*candidate.anchor.size, *candidate.output.size) >= MIN_SIDE
        and candidate.output.area >= output.active_box.area / 2
    ] or [Placement(output_frame, anchor_frame)]

    coarse = np.array(
        [
            [_compute_placement_distance(placement, output_luma, luma, _COARSE_SIDE) for luma in anchor_lumas]
            for placement in candidates
        ]
    )
    near_best = coarse.min(axis=1) <= _MAX_COARSE_DISTANCE_RATIO * coarse.min() + _COARSE_DISTANCE_MARGIN
    shortlist = [
        (placement, anchor_lumas[row.argmin()])
        for placement, row, is_near_best in zip(candidates, coarse, near_best, strict=True)
        if is_near_best
    ]
    if len(shortlist) == 1:
        return shortlist[0][0]
    fine = (
        np.array(
            [_compute_placement_distance(placement, output_luma, luma, _FINE_SIDE) for placement, luma in shortlist]
        )
        + 1e-5
    )
    # Candidates are ordered simplest first. Take the first whose distance is close to the minimum.
    return shortlist[int(np.argmax(fine * _MAX_IMPROVED_RATIO <= fine.min()))][0]


def _read_lumas(thumbnail_index: ThumbnailIndex, indices: Sequence[int]) -> list[Pixels]:
    return [
        frame.read_luma()
        for frame in thumbnail_index.clip.iter_frames(thumbnail_index.frames[index] for index in indices)
    ]


def _list_scales(output: Box, anchor: Box) -> list[float]:
    axis_scales = [output.width / anchor.width, output.height / anchor.height]
    return list(dict.fromkeys([*(max(1, round(scale)) for scale in axis_scales), *axis_scales, 1]))


def _iter_layouts(output: Box, anchor: Box) -> Iterator[Placement]:
    """Yield placements of the uniformly scaled anchor at the output's centre, edges and corners."""
    for scale in _list_scales(output, anchor):
        width, height = round(anchor.width * scale), round(anchor.height * scale)
        for x_factor, y_factor in product((0.5, 0, 1), repeat=2):
            x, y = (
                output.x + int((output.width - width) * x_factor),
                output.y + int((output.height - height) * y_factor),
            )
            yield Placement(Box(x, y, width, height), anchor)


def _find_crop(output_luma: Pixels, anchor_lumas: list[Pixels]) -> list[Placement]:
    """Locate the output as an arbitrary crop of the anchor by template matching. Return at most one placement."""
    frame, anchor = (Box(0, 0, *image.shape[::-1]) for image in (output_luma, anchor_lumas[0]))

    def match_template(luma: Pixels, size: Size) -> tuple[float, Box]:
        _, score, _, (x, y) = cv2.minMaxLoc(
            cv2.matchTemplate(luma, resize_image(output_luma, size), cv2.TM_CCOEFF_NORMED)
        )
        return score, Box(x, y, *size)

    sizes = {(round(frame.width / s), round(frame.height / s)) for s in (*_list_scales(frame, anchor), *_COMMON_SCALES)}
    sizes = {size for size in sizes - {anchor.size} if Box(0, 0, *size).clip_to(anchor).size == size and min(size)}
    if not sizes:
        return []
    size = max(sorted(sizes), key=lambda size: match_template(anchor_lumas[len(anchor_lumas) // 2], size)[0])
    return [Placement(frame, max(match_template(luma, size) for luma in anchor_lumas)[1])]


def _compute_placement_distance(placement: Placement, output_luma: Pixels, anchor: Pixels, max_side: int) -> float:
    width, height = min(placement, key=lambda box: box.area).size
    downscale = max(1, max(width, height) / max_side)
    size = ceil(width / downscale), ceil(height / downscale)
    # Subsample before resizing, so that dozens of candidates on a large frame stay cheap.
    first, second = (
        resize_image(image[box.slices][::stride, ::stride], size)
        for image, box in zip((output_luma, anchor), placement, strict=True)
        for stride in [max(1, box.width // size[0] // 4)]
    )
    return compute_pattern_distance(first, second)
