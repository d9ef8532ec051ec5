"""A sequence of frames that can be read any number of times."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from functools import cached_property
from itertools import count, takewhile
from pathlib import Path
from typing import Literal, Self

from flickerlab.errors import InputError
from flickerlab.results.result import InputInfo
from flickerlab.video.color import ColorCodes
from flickerlab.video.frame import Frame
from flickerlab.video.limits import check_size


class Clip(ABC):
    info: InputInfo
    """Format and colour metadata. For a video file, `frames` is None until a pass has reached the end."""
    expected_frames: int | None
    """Frame count estimated from the header. It may be inexact."""
    paths: list[Path]
    stream: int | None = None
    """The index of a video file's stream."""
    color_codes = ColorCodes()
    start_seconds = 0.0
    """Timestamp of frame 0."""

    @abstractmethod
    def iter_frames(self, indices: Iterable[int] | None = None) -> Iterator[Frame]:
        """Yield every frame, or the frames at strictly ascending `indices`, until `indices` or the clip ends."""

    def to_picklable(self) -> Self:
        """Return a picklable copy with absolute paths and no cached hash, for a worker process to read and verify."""
        clone = copy(self)
        clone.paths = [path.absolute() for path in self.paths]
        vars(clone).pop("content_hash", None)
        return clone

    def compute_fingerprint(self) -> str:
        """Return a SHA-256 of the content, size, bit depth and colour interpretation. The name is excluded."""
        interpretation = self.info.model_dump_json(include={"width", "height", "bit_depth", "color"})
        return hashlib.sha256((interpretation + self.content_hash).encode()).hexdigest()

    @cached_property
    def content_hash(self) -> str:
        """SHA-256 of the content. Stored reviews identify their clip by it, so its definition must never change."""
        digest = hashlib.sha256()
        for chunk in self._iter_content():
            digest.update(chunk)
        return digest.hexdigest()

    def _iter_content(self) -> Iterator[bytes | memoryview]:
        for path in self.paths:
            with translate_read_errors(path), path.open("rb") as file:
                yield hashlib.file_digest(file, "sha256").digest()


def describe_clip(first_frame: Frame, name: str, kind: Literal["video", "images", "array"], format: str) -> InputInfo:
    check_size(name, first_frame.width, first_frame.height)
    return InputInfo(
        name=name,
        kind=kind,
        format=format,
        width=first_frame.width,
        height=first_frame.height,
        bit_depth=first_frame.coding.bit_depth,
        color=first_frame.coding.to_color_info(),
        notes=first_frame.view.notes,
        guessed=list(first_frame.coding.guessed),
    )


def iter_indices_below(length: float, indices: Iterable[int] | None) -> Iterator[int]:
    previous = -1
    for index in takewhile(lambda index: index < length, count() if indices is None else indices):
        if index <= previous:
            raise ValueError(f"frame indices must ascend from 0, but {index} follows {previous}")
        yield (previous := index)


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {error.strerror or error}. Check the path and its permissions."
        ) from error
