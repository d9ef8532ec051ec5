"""Synthetic defects and demo clips. The injection functions take and return (T, H, W, 3) uint8 frames."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from flickerlab.ops.box import Box
from flickerlab.ops.image import Pixels, blur_gaussian, make_translation, resize_image, warp_affine
from flickerlab.results.result import Event, EventKind
from flickerlab.video.encoder.write import write_video

Frames = NDArray[np.uint8]
SEAM_PERIOD = 17
_PATCH_PIXELS, _PATCH_FRAMES, _BURST_FRAMES, _DRIFT_PERIOD_FRAMES, _BLEED_FRAMES = 16, 4, 8, 40, 3


@dataclass(frozen=True)
class InjectedDefect:
    kind: EventKind
    clip: Frames
    frames: range
    box: Box | None = None

    def is_found_by(self, event: Event) -> bool:
        """Return whether `event` has this kind, has origin "added", and overlaps the defect in space and time."""
        return (
            (event.kind, event.origin) == (self.kind, "added")
            and event.first_frame < self.frames.stop
            and event.last_frame >= self.frames.start
            and (self.box is None or self.box.clip_to(Box(*event.box)).area > 0)
            and event.period in (None, SEAM_PERIOD)
        )


def inject_local_flicker(clip: Frames, levels: float, random: np.random.Generator) -> InjectedDefect:
    """Add alternately +`levels` and -`levels` to a 16x16 patch for 4 frames."""
    x, y = (int(random.integers(side - _PATCH_PIXELS + 1)) for side in (clip.shape[2], clip.shape[1]))
    box, frames = Box(x, y, _PATCH_PIXELS, _PATCH_PIXELS), _sample_frame_range(clip, _PATCH_FRAMES, random)
    return _apply_defect("local_flicker", clip, frames, lambda frame, index: frame + levels * (-1) ** index, box)


def inject_luminance_flicker(clip: Frames, percent: float, random: np.random.Generator) -> InjectedDefect:
    """Brighten alternate frames by `percent`, over 8 frames."""
    frames = _sample_frame_range(clip, _BURST_FRAMES, random)
    return _apply_defect(
        "luminance_flicker", clip, frames, lambda frame, index: frame * (1 + percent / 100 * (index % 2))
    )


def inject_color_flicker(clip: Frames, levels: float, random: np.random.Generator) -> InjectedDefect:
    """Shift alternate frames towards red by `levels` at constant brightness, over 8 frames."""
    tint, frames = levels * np.array([1, -0.2, -1], np.float32), _sample_frame_range(clip, _BURST_FRAMES, random)
    return _apply_defect("color_flicker", clip, frames, lambda frame, index: frame + tint * (index % 2))


def inject_shimmer(clip: Frames, levels: float, random: np.random.Generator) -> InjectedDefect:
    """Add independent Gaussian noise of standard deviation `levels` to the central quarter of 8 frames."""
    box = Box(clip.shape[2] // 4, clip.shape[1] // 4, clip.shape[2] // 2, clip.shape[1] // 2)
    frames = _sample_frame_range(clip, _BURST_FRAMES, random)
    return _apply_defect(
        "shimmer", clip, frames, lambda frame, _: frame + random.normal(0, levels, (*frame.shape[:2], 1)), box
    )


def inject_drift(clip: Frames, percent: float, random: np.random.Generator) -> InjectedDefect:
    """Modulate brightness by a sinusoid with amplitude `percent` and a period of 40 frames."""
    wave = 1 + percent / 100 * np.sin(2 * np.pi * (np.arange(len(clip)) / _DRIFT_PERIOD_FRAMES + random.random()))
    return _apply_defect("drift", clip, range(len(clip)), lambda frame, index: frame * np.float32(wave[index]))


def inject_seam(clip: Frames, levels: float, random: np.random.Generator) -> InjectedDefect:
    """Alternate the offset (step `levels`) and the fixed noise (standard deviation `levels`) every 17 frames."""
    textures = random.normal(0, levels, (2, *clip.shape[1:3], 1)).astype(np.float32)
    batches = textures + np.array([-levels / 2, levels / 2], np.float32)[:, None, None, None]
    return _apply_defect("seam", clip, range(len(clip)), lambda frame, index: frame + batches[index // SEAM_PERIOD % 2])


def inject_freeze(clip: Frames, length: float, random: np.random.Generator) -> InjectedDefect:
    """Repeat one frame for `length` frames."""
    frames = _sample_frame_range(clip, int(length), random)
    return _apply_defect("freeze", clip, frames, lambda *_: clip[frames.start])


def insert_cut(clip: Frames) -> Frames:
    """Rotate the second half of the clip by 180 degrees, which creates a cut."""
    return np.concatenate([clip[: len(clip) // 2], clip[len(clip) // 2 :, ::-1, ::-1]])


def inject_cut_bleed(clip: Frames, percent: float, random: np.random.Generator) -> InjectedDefect:
    """Blend `percent` of the last frame before the cut of `insert_cut` into the next shot, fading over 3 frames."""
    cut = len(clip) // 2

    def blend_frame(frame: np.ndarray, index: int) -> np.ndarray:
        return frame + percent / 100 * (1 - (index - cut) / _BLEED_FRAMES) * (clip[cut - 1] - frame)

    return _apply_defect("cut_bleed", clip, range(cut, cut + _BLEED_FRAMES), blend_frame)


def _sample_frame_range(clip: Frames, length: int, random: np.random.Generator) -> range:
    start = int(random.integers(1, len(clip) - length))
    return range(start, start + length)


def _apply_defect(
    kind: EventKind,
    clip: Frames,
    frames: range,
    transform: Callable[[np.ndarray, int], np.ndarray],
    box: Box | None = None,
) -> InjectedDefect:
    output, region = clip.copy(), box.slices if box else ()
    for index in frames:
        output[index, *region] = np.rint(transform(clip[index, *region].astype(np.float32), index)).clip(0, 255)
    return InjectedDefect(kind, output, frames, box)


_WIDTH, _HEIGHT, _FRAME_COUNT = 256, 160, 12


def render_clips(directory: Path) -> dict[str, Path]:
    """Write a synthetic scene and two restorations, and return the paths of `truth`, `steady` and `flickering`."""
    random = np.random.default_rng(0)

    def generate_texture(width: int, height: int, cell_sizes: tuple[int, ...]) -> Pixels:
        layers = [
            resize_image(
                random.normal(size=(height // cell_size, width // cell_size, 3)).astype(np.float32), (width, height)
            )
            for cell_size in cell_sizes
        ]
        return 0.7 * np.sum(layers, axis=0).mean(axis=2, keepdims=True) + 0.4 * layers[0]

    background = 0.45 + 0.12 * generate_texture(2 * _WIDTH, 2 * _HEIGHT, (64, 16, 8, 3))
    foreground = np.array([0.85, 0.45, 0.2], np.float32) + 0.08 * generate_texture(2 * _WIDTH, 2 * _HEIGHT, (8, 4))
    rows, columns = np.mgrid[:_HEIGHT, :_WIDTH]
    truth = []
    for index in range(_FRAME_COUNT):
        background_frame = warp_affine(background, make_translation(1.5 * index, 0.5 * index), (_WIDTH, _HEIGHT))
        foreground_frame = warp_affine(foreground, make_translation(100 - 3 * index, 0), (_WIDTH, _HEIGHT))
        alpha = (32 - np.hypot(columns - 90 - 3 * index, rows - 80)).clip(0, 1)[..., None]
        truth.append((background_frame + alpha * (foreground_frame - background_frame)).astype(np.float32))
    steady = [blur_gaussian(frame, 0.6) for frame in truth]
    # Simulate a per-frame model, which synthesizes different texture on every frame.
    flickering = [frame + 0.04 * generate_texture(_WIDTH, _HEIGHT, (4, 2)) for frame in steady]
    # Add local flicker of ±30 8-bit levels to one patch for four frames.
    for index in range(4, 8):
        flickering[index][28:52, 184:208] += (-1) ** index * 30 / 255
    clips = {"truth": truth, "steady": steady, "flickering": flickering}
    for name, frames in clips.items():
        write_video(directory / f"{name}.mp4", frames, crf=10)
    return {name: directory / f"{name}.mp4" for name in clips}
