"""Keeps a short clip's decoded frames, so that one run decodes it once."""

from collections.abc import Iterable, Iterator
from itertools import chain, count, tee
from typing import Self

from flickerlab.video.clip import Clip
from flickerlab.video.frame import Frame

MAX_RETAINED_BYTES = 32_000_000
"""For each clip: 50 frames of 480p, in 8-bit 4:2:0."""


class RetainedClip(Clip):
    def __init__(self, clip: Clip) -> None:
        self._clip, self._frames = clip, dict[int, Frame]()
        self.info, self.paths, self.expected_frames = clip.info, clip.paths, clip.expected_frames
        self.stream, self.color_codes, self.start_seconds = clip.stream, clip.color_codes, clip.start_seconds

    def iter_frames(self, indices: Iterable[int] | None = None) -> Iterator[Frame]:
        remaining = count() if indices is None else iter(indices)
        for index in remaining:
            if index not in self._frames:
                yield from self._decode_frames(chain([index], remaining))
                return
            yield self._frames[index]

    def to_picklable(self) -> Self:
        return type(self)(self._clip.to_picklable())

    def compute_fingerprint(self) -> str:
        return self._clip.compute_fingerprint()

    def _decode_frames(self, indices: Iterator[int]) -> Iterator[Frame]:
        requested, returned = tee(indices)
        for frame, index in zip(self._clip.iter_frames(requested), returned, strict=False):
            frame_count = max(self.expected_frames or 0, len(self._frames) + 1)
            if frame_count * sum(plane.nbytes for plane in frame.planes) <= MAX_RETAINED_BYTES:
                self._frames[index] = frame
            yield frame
