"""Measures detector sensitivity by injecting synthetic defects into a user's clip."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from flickerlab.alignment.scan import Inputs, align_inputs
from flickerlab.api import synthetic
from flickerlab.api.measure import measure
from flickerlab.api.synthetic import Frames, InjectedDefect
from flickerlab.errors import InputError
from flickerlab.ops.box import Box
from flickerlab.ops.image import to_uint8
from flickerlab.pipeline.schedule import FrameSchedule
from flickerlab.progress import ProgressCallback, StageProgress
from flickerlab.results.result import EVENT_KINDS, EventKind, FrameRange
from flickerlab.video.read import ClipSource, open_clip

_MAX_CROP_SIZE = 480, 272
_LONG_FRAME_COUNT, _SHORT_FRAME_COUNT, _MIN_SHOT_FRAMES, _SEARCH_FRAMES = 44, 14, 6, 240

# (injection function, strength format, strengths, frame count)
_INJECTIONS: tuple[
    tuple[Callable[[Frames, float, np.random.Generator], InjectedDefect], str, tuple[float, ...], int], ...
] = (
    (synthetic.inject_local_flicker, "±{:g} levels", (2, 4, 8, 16), _SHORT_FRAME_COUNT),
    (synthetic.inject_luminance_flicker, "{:g}%", (0.5, 1, 2, 4), _SHORT_FRAME_COUNT),
    (synthetic.inject_color_flicker, "{:g} levels", (0.5, 2, 4, 8), _SHORT_FRAME_COUNT),
    (synthetic.inject_shimmer, "{:g} levels", (2, 4, 8, 16), _SHORT_FRAME_COUNT),
    (synthetic.inject_drift, "±{:g}%", (1, 2, 5, 10), _LONG_FRAME_COUNT),
    (synthetic.inject_seam, "{:g} levels", (0.5, 1.5, 3, 6), _LONG_FRAME_COUNT),
    (synthetic.inject_freeze, "{:g} frames", (2, 3, 5, 8), _SHORT_FRAME_COUNT),
    (synthetic.inject_cut_bleed, "{:g}%", (5, 10, 30, 60), _SHORT_FRAME_COUNT),
)


@dataclass(frozen=True)
class DetectionTrial:
    kind: EventKind
    strength: str
    severity: float
    is_detected: bool


@dataclass(frozen=True)
class SelfTestResult:
    frames: FrameRange
    box: Box
    trials: list[DetectionTrial]


def run_selftest(
    clip: ClipSource, *, start: int = 0, seed: int = 0, progress: ProgressCallback | None = None
) -> SelfTestResult:
    """Inject each defect at graded strengths into a centre crop of the longest shot near `start`, and run detection."""
    excerpt, frames, box = _extract_excerpt(clip, start)
    stage = StageProgress(
        progress, "Injecting and detecting", sum(len(strengths) * length for *_, strengths, length in _INJECTIONS)
    )
    trials = []
    for injection, strength_format, strengths, length in _INJECTIONS:
        clean = synthetic.insert_cut(excerpt[:length]) if injection is synthetic.inject_cut_bleed else excerpt[:length]
        for strength in strengths:
            injected = injection(clean, strength, np.random.default_rng(seed))
            result = measure(injected.clip, clean, metrics=EVENT_KINDS, align=True)
            severity, is_detected = (
                result.metrics[injected.kind].value or 0.0,
                any(map(injected.is_found_by, result.events)),
            )
            trials.append(DetectionTrial(injected.kind, strength_format.format(strength), severity, is_detected))
            stage.advance(length)
    return SelfTestResult(frames, box, trials)


def _extract_excerpt(source: ClipSource, start: int) -> tuple[Frames, FrameRange, Box]:
    """Return (_LONG_FRAME_COUNT, H, W, 3) uint8 frames, their range and their crop. A short shot is reflect-padded."""
    clip = open_clip(source)
    schedule = FrameSchedule(
        align_inputs(Inputs(clip, {}), slice(start, start + _SEARCH_FRAMES), False, None)["output"]
    )
    shot = max(schedule.shots, key=lambda shot: len(shot[:_LONG_FRAME_COUNT]))[:_LONG_FRAME_COUNT]
    if len(shot) < _MIN_SHOT_FRAMES:
        raise InputError(
            f"{clip.info.name} has no shot of at least {_MIN_SHOT_FRAMES} frames from frame {start}. "
            "Change `start=`, or use another clip."
        )
    area = schedule.alignment.placement.output
    width, height = min(area.width, _MAX_CROP_SIZE[0]), min(area.height, _MAX_CROP_SIZE[1])
    box = Box(area.x + (area.width - width) // 2, area.y + (area.height - height) // 2, width, height)
    crops = [
        to_uint8(frame.read_rgb(box)) for frame in clip.iter_frames(schedule.alignment.frames[shot.start : shot.stop])
    ]
    order = np.pad(np.arange(len(crops)), (0, _LONG_FRAME_COUNT - len(crops)), mode="reflect")
    return np.stack(crops)[order], schedule.to_frame_range(shot), box
