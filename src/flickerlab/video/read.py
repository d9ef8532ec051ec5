"""Opens a path, standard input, an array or a tensor as a Clip."""

import atexit
import os
import shutil
import sys
import tempfile
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flickerlab.errors import InputError, UsageError
from flickerlab.storage import open_staging_directory, translate_spool_errors
from flickerlab.video.array_clip import ArrayClip, Tensor
from flickerlab.video.clip import Clip, translate_read_errors
from flickerlab.video.color import Tags, parse_override
from flickerlab.video.demux import STREAM_OPTIONS, is_container
from flickerlab.video.file_clip import VideoClip
from flickerlab.video.image_clip import ImageClip
from flickerlab.video.limits import check_file
from flickerlab.video.sequence import find_frames, is_pattern
from flickerlab.video.stills import detect_format

ClipSource = str | os.PathLike[str] | NDArray[Any] | Tensor | Clip


def open_clip(source: ClipSource, *, name: str = "array", color: str | None = None, stream: int | None = None) -> Clip:
    """Open a video, a directory or pattern of images, one image, a (T, H, W, 3) array or a (T, 3, H, W) tensor.

    "-" is standard input. `name` labels an array in messages, `color` overrides the colour tags (as in "bt709,full"),
    and `stream` is the index of a video file's stream.
    """
    if isinstance(source, Clip):
        return source
    override = parse_override(color)
    clip: Clip
    if isinstance(source, np.ndarray | Tensor):
        clip = ArrayClip(source, name, override)
    elif isinstance(source, str) and source == STANDARD_INPUT:
        clip = _open_path(spool_standard_input(), override, stream)
        clip.info.name = STANDARD_INPUT
    elif isinstance(source, str | os.PathLike) and os.fspath(source):
        with translate_read_errors(Path(source)):
            clip = _open_path(Path(source), override, stream)
    else:
        raise UsageError(f"Expected a path, a NumPy array or a torch tensor for {name}, but got {source!r:.60}.")
    if stream is not None and clip.info.kind != "video":
        raise UsageError(f"{clip.info.name} is not a video file, so it has no streams. Omit {STREAM_OPTIONS}.")
    if override.matrix and clip.info.color.matrix != override.matrix:
        clip.info.notes.append(f"the override {override.matrix} has no effect on {clip.info.color.matrix} frames")
    return clip


def _open_path(path: Path, override: Tags, stream: int | None) -> Clip:
    if path.is_dir() or (is_pattern(path) and not path.exists()):
        frames, notes = find_frames(path)
        return ImageClip(frames, str(path), override, notes)
    if not path.exists():
        raise InputError(f"{path} does not exist. Pass a local video file, or a directory or pattern of frames.")
    check_file(path)
    path.open("rb").close()  # Raise a permission error here, or it would be reported as an unknown format.
    is_image = not is_container(path) and detect_format(path) is not None  # An animated PNG is a container.
    return ImageClip([path], str(path), override, []) if is_image else VideoClip(path, override, stream)


STANDARD_INPUT = "-"


@cache
def spool_standard_input() -> Path:
    """Copy standard input to a temporary file that lasts until the process exits, and return its path."""
    if sys.stdin is None or sys.stdin.isatty():
        raise InputError("'-' reads a video from standard input, but nothing is piped to it.")
    stack = ExitStack()
    atexit.register(stack.close)
    with translate_spool_errors("standard input"):
        path = stack.enter_context(open_staging_directory(Path(tempfile.gettempdir()))) / "standard-input"
        with path.open("wb") as file:
            shutil.copyfileobj(sys.stdin.buffer, file)
    return path
