"""Clips derived from another clip by per-frame filters: the bicubic baseline and a Gaussian blur."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
from PIL import Image

from flickerlab.ops.image import Pixels, Size, blur_gaussian, to_uint8
from flickerlab.video.clip import Clip, describe_clip
from flickerlab.video.color import Coding
from flickerlab.video.frame import Frame
from flickerlab.video.view import View

_RGB24 = Coding("rgb", 8, is_float=False, matrix="rgb", range="full")


@dataclass(frozen=True)
class Bicubic:
    """Keys' kernel with a = -0.5, antialiased when downscaling. Equals MATLAB's `imresize` except at the border."""

    size: Size

    def __call__(self, rgb: Pixels) -> Pixels:
        channels = (Image.fromarray(np.ascontiguousarray(rgb[..., channel])) for channel in range(3))
        return np.dstack([np.asarray(channel.resize(self.size, Image.Resampling.BICUBIC)) for channel in channels])


@dataclass(frozen=True)
class Blur:
    sigma: float

    def __call__(self, rgb: Pixels) -> Pixels:
        return blur_gaussian(rgb, self.sigma)


Filter = Bicubic | Blur


class FilteredClip(Clip):
    """Applies `steps` to each frame and quantises to 8 bits after each step, as if the frames had been saved."""

    def __init__(self, clip: Clip, steps: tuple[Filter, ...]) -> None:
        self._clip, self._steps = clip, steps
        self.paths, self.expected_frames = clip.paths, clip.expected_frames
        (first,) = map(self._apply_filters, clip.iter_frames([0]))
        self.info = describe_clip(first, clip.info.name, "array", ", ".join(map(repr, steps)))
        self.info.frames, self.info.frame_rate = clip.info.frames, clip.info.frame_rate

    def iter_frames(self, indices: Iterable[int] | None = None) -> Iterator[Frame]:
        yield from map(self._apply_filters, self._clip.iter_frames(indices))
        self.info.frames = self._clip.info.frames

    def to_picklable(self) -> Self:
        clone = super().to_picklable()
        clone._clip = self._clip.to_picklable()
        return clone

    def _iter_content(self) -> Iterator[bytes | memoryview]:
        yield f"{self._clip.compute_fingerprint()} {self._steps}".encode()

    def _apply_filters(self, frame: Frame) -> Frame:
        for step in self._steps:
            pixels = to_uint8(step(frame.read_rgb()).clip(0, 1))
            frame = Frame((pixels,), _RGB24, View((pixels.shape[1], pixels.shape[0])), frame.time_seconds)
        return frame
