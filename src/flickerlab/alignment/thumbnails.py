"""Stores a luma thumbnail of every frame in one pass. Alignment and cut detection use these thumbnails."""

import os
import tempfile
from array import array
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, SupportsInt

import numpy as np
from numpy.typing import NDArray

from flickerlab.alignment.letterbox import find_active_box, find_content_box
from flickerlab.ops.box import Box
from flickerlab.ops.image import Affine, Pixels, blur_gaussian, make_box_transform, resize_image, warp_affine
from flickerlab.storage import translate_spool_errors
from flickerlab.video.clip import Clip

THUMBNAIL = Box(0, 0, 96, 64)
_STORED_BYTES = THUMBNAIL.area * 2
# Regulariser that keeps the pattern of a flat frame near zero: a contrast of about 0.1 8-bit levels.
_FLAT_NORM = 0.04


@dataclass
class ThumbnailIndex:
    clip: Clip
    frames: range
    """The indexed frame numbers. Thumbnail indices are relative to `frames.start`."""
    source_box: Box
    """The region of the frame that the thumbnails cover."""
    active_box: Box
    """The frame without its letterbox or pillarbox bars."""
    content_box: Box
    """`active_box`, or the whole frame if the bars contain content."""
    times_seconds: NDArray[np.float64] | None
    """Each frame's start time and the last frame's end time, relative to frame 0. None for images and arrays."""
    _file: IO[bytes]

    @classmethod
    def from_clip(
        cls, clip: Clip, frame_range: range, on_frame: Callable[[], None], source_box: Box | None = None
    ) -> ThumbnailIndex:
        """Index `frame_range` of `clip`. Thumbnails go to an anonymous temporary file, so memory use is constant."""
        source_box = source_box or Box(0, 0, clip.info.width, clip.info.height)
        max_luma = np.zeros((clip.info.height, clip.info.width), np.float32)
        timestamps = array("d")
        with translate_spool_errors("thumbnails"):
            file = tempfile.TemporaryFile()  # noqa: SIM115
            for frame in clip.iter_frames(frame_range):
                luma = frame.read_luma()
                np.maximum(max_luma, luma, out=max_luma)
                file.write(np.rint(_make_thumbnail(luma[source_box.slices]).clip(0, 1) * 65535).astype("u2").data)
                timestamps.append(frame.time_seconds or 0)
                on_frame()
            file.flush()
        active_box = find_active_box(max_luma)
        return cls(
            clip,
            frame_range[: len(timestamps)],
            source_box,
            active_box,
            find_content_box(max_luma, active_box),
            _to_playback_times(clip, timestamps),
            file,
        )

    def __del__(self) -> None:
        self._file.close()

    def read_thumbnail(self, index: int) -> Pixels:
        self._file.seek(index * _STORED_BYTES, os.SEEK_SET)
        stored = np.frombuffer(self._file.read(_STORED_BYTES), "u2")
        return stored.reshape(THUMBNAIL.height, THUMBNAIL.width).astype(np.float32) / np.float32(65535)


@dataclass(frozen=True)
class Thumbnails:
    """Thumbnails of one box of every `step`-th frame."""

    thumbnail_index: ThumbnailIndex
    box: Box
    step: int = 1

    def __len__(self) -> int:
        return len(self.thumbnail_index.frames[:: self.step])

    def __getitem__(self, index: SupportsInt) -> Pixels:
        thumbnail = self.thumbnail_index.read_thumbnail(int(index) * self.step)
        if self.box == self.thumbnail_index.source_box:
            return thumbnail
        return warp_affine(
            thumbnail, make_box_transform(self.thumbnail_index.source_box, THUMBNAIL) @ self.to_frame, THUMBNAIL.size
        )

    @property
    def to_frame(self) -> Affine:
        return make_box_transform(THUMBNAIL, self.box)


def _to_playback_times(clip: Clip, timestamps: array[float]) -> NDArray[np.float64] | None:
    """Return monotonic times. A timestamp that does not increase (concatenated recordings) advances by one frame."""
    if not (timestamps and clip.info.frame_rate):
        return None
    steps = np.diff(timestamps, append=timestamps[-1])
    steps[steps <= 0] = 1 / clip.info.frame_rate
    return np.cumsum([max(0, timestamps[0] - clip.start_seconds), *steps])


def _make_thumbnail(luma: Pixels) -> Pixels:
    # OpenCV's area resize is several times faster at a ratio of exactly 2.
    while not any(side % 2 or side < 8 * THUMBNAIL.width for side in luma.shape):
        luma = resize_image(luma, (luma.shape[1] // 2, luma.shape[0] // 2))
    return resize_image(luma, THUMBNAIL.size)


def apply_band_pass(image: Pixels) -> Pixels:
    """Return a difference of Gaussians (sigma 1 and 6), which removes brightness, shading and noise."""
    return blur_gaussian(image, 1) - blur_gaussian(image, 6)


def compute_pattern(image: Pixels) -> Pixels:
    """Return the band-passed image as a unit vector, invariant to gain and tint. It is near zero if flat."""
    vector = apply_band_pass(image).ravel()
    return vector / np.float32(np.hypot(np.linalg.norm(vector), _FLAT_NORM))


def compute_pattern_distance(first: Pixels, second: Pixels) -> float:
    """Return 0 for equal images, about 1 for unrelated ones, and 0.5 between a flat image and any other."""
    return float(np.square(compute_pattern(first) - compute_pattern(second)).sum()) / 2
