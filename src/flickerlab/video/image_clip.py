"""Numbered image files as a clip."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Self

import cv2
import numpy as np

from flickerlab.errors import InputError
from flickerlab.video.clip import Clip, describe_clip, iter_indices_below
from flickerlab.video.color import HDR_TRANSFERS, PRIMARIES, Coding, Model, Tags
from flickerlab.video.frame import Frame
from flickerlab.video.hdr import resolve_primaries
from flickerlab.video.limits import validate_float_planes
from flickerlab.video.stills import Still, read_still

DECODER_THREAD_COUNT = min(8, cv2.getNumberOfCPUs())
_MAX_CACHE_BYTES = 300e6
"""The decoded frames of a clip up to this size are cached across passes."""
_JPEG_TAGS = Tags("bt601", "full")


class ImageClip(Clip):
    def __init__(self, paths: list[Path], name: str, override: Tags, notes: list[str]) -> None:
        self.paths = paths
        self._override = override
        still = read_still(paths[0])
        self._view, self.color_codes = still.view, still.color_codes
        first = self._to_frame(still, paths[0])
        sample_type = f"{'float' if first.coding.is_float else 'uint'}{still.bit_depth}"
        self.info = describe_clip(first, name, "images", f"{still.format} {first.coding.model} {sample_type}")
        if still.is_ycbcr:
            self.info.color.matrix = override.matrix or "bt601"
        is_cacheable = len(paths) * still.pixels.nbytes <= _MAX_CACHE_BYTES
        self._cache: dict[Path, Frame] | None = {paths[0]: first} if is_cacheable else None
        self.info.frames = self.expected_frames = len(paths)
        self.info.notes += still.notes + notes

    def iter_frames(self, indices: Iterable[int] | None = None) -> Iterator[Frame]:
        with ThreadPoolExecutor(DECODER_THREAD_COUNT) as pool:
            paths = (self.paths[index] for index in iter_indices_below(len(self.paths), indices))
            yield from pool.map(self._read_frame, paths, buffersize=DECODER_THREAD_COUNT)

    def to_picklable(self) -> Self:
        clone = super().to_picklable()
        clone._cache = None
        return clone

    def _read_frame(self, path: Path) -> Frame:
        cache = {} if self._cache is None else self._cache
        if path not in cache:
            cache[path] = self._to_frame(read_still(path), path)
        return cache[path]

    def _to_frame(self, still: Still, path: Path) -> Frame:
        if still.view.stored != self._view.stored:
            raise InputError(
                "The frame size changes: {} is {}x{}, but {} is {}x{}. All frames must have one size.".format(
                    path, *still.view.stored, self.paths[0].name, *self._view.stored
                )
            )
        pixels, override = still.pixels, self._override
        model: Model = "rgb" if pixels.shape[2] == 3 else "grey"
        planes, tags = (pixels if model == "rgb" else pixels[..., 0],), _get_tags(still, path)
        if still.is_ycbcr and Tags(override.matrix or "bt601", override.range or "full") != _JPEG_TAGS:
            # The override applies to the stored values, so the decoder's conversion is undone.
            luma, red, blue = map(np.asarray, cv2.split(cv2.cvtColor(pixels, cv2.COLOR_RGB2YCrCb)))
            model, planes, tags = "yuv", (luma, blue, red), replace(tags, matrix="bt601", range="full")  # type: ignore[assignment]
        coding = Coding.from_tags(model, still.bit_depth, pixels.dtype.kind == "f", len(pixels), tags, override)
        return Frame(validate_float_planes(planes, coding, str(path)), coding, self._view)


def _get_tags(still: Still, path: Path) -> Tags:
    if still.format == "exr":
        return Tags(transfer="linear", primaries=still.chromaticities and resolve_primaries(still.chromaticities, path))
    codes = still.color_codes
    return Tags(transfer=HDR_TRANSFERS.get(codes.transfer), primaries=PRIMARIES.get(codes.primaries))
