"""Selects the events, frame ranges and crops that a report visualizes."""

from dataclasses import dataclass
from math import ceil

import numpy as np

from flickerlab.ops.box import Box
from flickerlab.ops.image import Image, Pixels, blur_box, blur_gaussian, compute_halved_size, resize_image
from flickerlab.results.result import Event, Result, Shot

# These bound the page size and memory use, independently of the clip's resolution and length.
_MAX_VISUALIZATIONS = 4
_MAX_FRAMES = 16
MAX_CROP_SIZE = (256, 160)
_MIN_CROP_WIDTH = 96
_CONTEXT_FRAMES = 2
_SEARCH_PIXELS = 1 << 16
# High-frequency defects, which downscaling would remove.
_HIGH_FREQUENCY_KINDS = ("shimmer", "seam")


@dataclass(frozen=True)
class VisualizationPlan:
    subject: Event | Shot
    frames: range
    anchor_frames: list[int]
    """The reference or source index for each of `frames`. Empty if there is no such clip, or no recorded offset."""


def plan_visualizations(result: Result) -> list[VisualizationPlan]:
    subjects: list[Event | Shot] = [*_select_worst_events(result.events)] or [max(result.shots, key=_get_shot_sort_key)]
    plans = []
    for subject in subjects:
        frames = _select_frames(subject, result.shots)
        plans.append(VisualizationPlan(subject, frames, _map_anchor_frames(subject, frames, result)))
    return plans


def _select_worst_events(ranked: list[Event]) -> list[Event]:
    """Select from `ranked` in rank order, preferring the first event of each (kind, origin) to any second one."""
    kinds = [(event.kind, event.origin) for event in ranked]
    selected = sorted(range(len(ranked)), key=lambda index: kinds.index(kinds[index]) != index)[:_MAX_VISUALIZATIONS]
    return [ranked[index] for index in sorted(selected)]


def _get_shot_sort_key(shot: Shot) -> tuple[bool, bool, float, int]:
    score = shot.metrics.get("wlpips_added") or shot.metrics.get("wlpips")
    return shot.status == "fail", shot.status == "inconclusive", (score and score.value) or 0, shot.length


def _select_frames(subject: Event | Shot, shots: list[Shot]) -> range:
    if isinstance(subject, Shot):
        first = subject.first_frame + max(0, subject.length - _MAX_FRAMES) // 2
        return range(first, subject.last_frame + 1)[:_MAX_FRAMES]
    # Stay within the event's shots. Only cut_bleed includes the shot before the cut.
    cut_margin = int(subject.kind == "cut_bleed")
    overlapping = [
        s for s in shots if s.last_frame + cut_margin >= subject.first_frame and s.first_frame <= subject.last_frame
    ]
    first = max(subject.first_frame - _CONTEXT_FRAMES, overlapping[0].first_frame)
    stop = min(subject.last_frame + _CONTEXT_FRAMES, overlapping[-1].last_frame) + 1
    step = ceil((stop - first) / _MAX_FRAMES) if subject.kind == "drift" else 1
    return range(first, stop, step)[:_MAX_FRAMES]


def _map_anchor_frames(subject: Event | Shot, frames: range, result: Result) -> list[int]:
    anchor_frame = subject.anchor_frame if isinstance(subject, Event) else None
    if result.protocol["anchor"] is None or (anchor_frame is None and result.protocol["align"]):
        return []
    step = result.protocol["interpolation"]
    offset = 0 if anchor_frame is None else anchor_frame - subject.first_frame // step
    last = (result.inputs[result.protocol["anchor"]].frames or 1 << 62) - 1
    return [min(max(frame // step + offset, 0), last) for frame in frames]


def select_crop(subject: Event | Shot, area: Box, image: Image) -> Box:
    """Return the crop in the coordinates of `image`, which is the `area` of an output frame."""
    bounds = area.to_local(area)
    box = Box(*subject.box).to_local(area).clip_to(bounds) if isinstance(subject, Event) else bounds
    box = box if box.area else bounds
    max_width, max_height = MAX_CROP_SIZE
    x, y = box.x + box.width // 2, box.y + box.height // 2
    if box.width <= max_width and box.height <= max_height:
        width = min(max_width, max(_MIN_CROP_WIDTH, 2 * box.width, 2 * box.height * max_width // max_height))
        return _make_centered_box(x, y, width, width * max_height // max_width, bounds)
    if isinstance(subject, Shot) or subject.kind in _HIGH_FREQUENCY_KINDS:
        x, y = _find_max_detail(image.read_luma()[box.slices])
        return _make_centered_box(box.x + x, box.y + y, max_width, max_height, bounds)
    return _make_centered_box(
        x, y, max(box.width, box.height * max_width // max_height), max(box.height, box.width // 2), bounds
    )


def _make_centered_box(x: int, y: int, width: int, height: int, bounds: Box) -> Box:
    width, height = min(width, bounds.width), min(height, bounds.height)
    left, top = min(max(x - width // 2, 0), bounds.width - width), min(max(y - height // 2, 0), bounds.height - height)
    return Box(left, top, width, height)


def _find_max_detail(luma: Pixels) -> tuple[int, int]:
    height, width = luma.shape
    search_size = compute_halved_size((width, height), _SEARCH_PIXELS)
    scale = width / search_size[0]
    detail = blur_box(
        resize_image(np.abs(luma - blur_gaussian(luma, 1.5)), search_size), ceil(MAX_CROP_SIZE[1] / scale)
    )
    row, column = divmod(int(detail.argmax()), search_size[0])
    return round(column * scale), round(row * scale)
