"""Builds each clip's thumbnail index and aligns the clips, before any expensive computation."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from math import ceil

from flickerlab.alignment.align import align_to_anchor, align_to_self
from flickerlab.alignment.record import Alignment
from flickerlab.alignment.spatial import Placement
from flickerlab.alignment.temporal import MAX_FRAME_COUNT
from flickerlab.alignment.thumbnails import ThumbnailIndex
from flickerlab.errors import InputError, UsageError
from flickerlab.ops.image import get_bounds
from flickerlab.progress import ProgressCallback, StageProgress
from flickerlab.video.clip import Clip
from flickerlab.video.read import STANDARD_INPUT


@dataclass(frozen=True)
class Inputs:
    output: Clip
    anchors: dict[str, Clip]
    """By role. The first is the anchor."""

    def __post_init__(self) -> None:
        if [clip.info.name for clip in self.clips.values()].count(STANDARD_INPUT) > 1:
            raise UsageError("Only one clip can be read from standard input ('-'). Pass the others as paths.")

    @property
    def role(self) -> str | None:
        return next(iter(self.anchors), None)

    @property
    def anchor(self) -> Clip | None:
        return next(iter(self.anchors.values()), None)

    @property
    def clips(self) -> dict[str, Clip]:
        return {"output": self.output, **self.anchors}

    def is_pixel_aligned(self, placement: Placement) -> bool:
        """Return whether output and anchor match pixel for pixel, including any bars."""
        sizes = self.anchor and (get_bounds(self.anchor.info), placement.anchor)
        return sizes == (get_bounds(self.output.info), placement.output)


def align_inputs(
    inputs: Inputs, frames: slice | None, align: bool, progress: ProgressCallback | None
) -> dict[str, Alignment]:
    """Return the output's alignment with each anchor by role, or with itself under "output" if there is none."""
    frame_ranges = {role: _resolve_frame_range(clip, inputs.output, frames) for role, clip in inputs.clips.items()}
    frame_counts = [min(clip.expected_frames or 0, len(frame_ranges[role])) for role, clip in inputs.clips.items()]
    if (max_frame_count := max(frame_counts)) > MAX_FRAME_COUNT:
        raise InputError(
            f"A run takes at most {MAX_FRAME_COUNT:,} frames, got {max_frame_count:,}. Select a range with `frames=`."
        )
    stage = StageProgress(progress, "Reading", sum(frame_counts) if all(frame_counts) else None)
    indexes = _build_indexes(inputs.clips, frame_ranges, stage)
    output = indexes.pop("output")
    alignments = {
        role: align_to_anchor(output, thumbnail_index, role, align, stage.advance)
        for role, thumbnail_index in indexes.items()
    }
    return alignments or {"output": align_to_self(output)}


_PROGRESS_INTERVAL_SECONDS = 0.2
_ALL_FRAMES = range(1 << 62)
# An output is treated as interpolated if its frame count and frame rate exceed the source's by these factors.
_MIN_FRAME_COUNT_RATIO = 1.6
_MIN_FRAME_RATE_RATIO = 1.5


def _build_indexes(
    clips: dict[str, Clip], frame_ranges: dict[str, range], stage: StageProgress
) -> dict[str, ThumbnailIndex]:
    """Index the clips in parallel. This thread reports progress; an error or Ctrl-C stops all at their next frame."""
    frame_counts, stopped = dict.fromkeys(clips, 0), threading.Event()

    def count_frame(role: str) -> None:
        if stopped.is_set():
            raise InterruptedError
        frame_counts[role] += 1

    # A Clip object that has two roles must not be read by two threads.
    with ThreadPoolExecutor(len(clips) if len(set(clips.values())) == len(clips) else 1) as pool:
        futures = {
            role: pool.submit(_build_index, clip, frame_ranges[role], partial(count_frame, role))
            for role, clip in clips.items()
        }
        try:
            for future in futures.values():
                while wait([future], _PROGRESS_INTERVAL_SECONDS).not_done:
                    stage.advance(sum(frame_counts.values()) - stage.done)
                future.result()
        finally:
            stopped.set()
    stage.advance(sum(frame_counts.values()) - stage.done)
    return {role: future.result() for role, future in futures.items()}


def _build_index(clip: Clip, frame_range: range, on_frame: Callable[[], None]) -> ThumbnailIndex:
    thumbnail_index = ThumbnailIndex.from_clip(clip, frame_range, on_frame)
    if not thumbnail_index.frames:
        raise (InputError if frame_range == _ALL_FRAMES else UsageError)(
            f"{clip.info.name} has no frames in the requested range."
        )
    return thumbnail_index


def _resolve_frame_range(clip: Clip, output: Clip, frames: slice | None) -> range:
    """Convert `frames`, in output frame numbers, to the range of `clip` that covers the same time."""
    if frames is None:
        return _ALL_FRAMES
    start, stop = frames.start or 0, _ALL_FRAMES.stop if frames.stop is None else frames.stop
    if min(start, stop) < 0:
        start, stop, _ = frames.indices(output.info.frames or sum(1 for _ in output.iter_frames()))
    ratio = (output.expected_frames or 0) / (clip.expected_frames or 1)
    step = (
        round(ratio)
        if clip.expected_frames and ratio > _MIN_FRAME_COUNT_RATIO and _has_higher_rate(output, clip)
        else 1
    )
    if start % step:
        raise UsageError(
            f"The output has {step} frames per source frame, so `frames=` must start at a multiple of {step}, got "
            f"{start}."
        )
    return range(start // step, ceil(stop / step))


def _has_higher_rate(output: Clip, clip: Clip) -> bool:
    output_rate, clip_rate = output.info.frame_rate, clip.info.frame_rate
    return output_rate is None or clip_rate is None or output_rate > _MIN_FRAME_RATE_RATIO * clip_rate
