"""Validates destinations, signs video files, and writes frame directories atomically."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from flickerlab.errors import UsageError
from flickerlab.outputs import OutputFile, match_signature, validate_outputs
from flickerlab.storage import open_staging_directory, translate_write_errors
from flickerlab.video.encoder.formats import DEPTHS, DIRECTORY
from flickerlab.video.sequence import IMAGE_SUFFIXES


def validate_destination(destination: str | os.PathLike[str], inputs: Iterable[Path], *, overwrite: bool) -> str:
    """Return the container suffix, or DIRECTORY, after checking that `destination` is writable and safe to write."""
    path = Path(destination)
    with translate_write_errors(path):
        with suppress(FileNotFoundError, NotADirectoryError):
            path.stat()  # Unlike `exists`, it raises for a name that is too long or a symlink loop.
        kind = DIRECTORY if path.is_dir() or os.fspath(destination).endswith(("/", os.sep)) else path.suffix.lower()
        if path.exists() and any(path.samefile(input_path) for input_path in inputs):
            raise UsageError(f"That would write over the input {path}. Choose another name.")
        if kind not in DEPTHS or os.fspath(destination) in ("", "-"):
            raise UsageError(
                f"Cannot write {os.fspath(destination)!r}. Pass a {', '.join(filter(None, DEPTHS))} file, or a "
                "directory for PNG frames (no suffix, or ending in /)."
            )
        if path.exists() and not (path.is_dir() if kind == DIRECTORY else path.is_file()):
            raise UsageError(f"Cannot write {path}: it exists with a different file type. Choose another name.")
        if path.is_dir():
            _require_no_frames(path)
        elif path.exists():
            validate_outputs([OutputFile(path, has_video_signature)], [], overwrite=overwrite)
        real_path = Path(os.path.realpath(path))
        existing_directory = (
            real_path if real_path.is_dir() else next(parent for parent in real_path.parents if parent.exists())
        )
        tempfile.TemporaryFile(dir=existing_directory).close()
    return kind


@contextmanager
def open_atomic_directory(directory: Path) -> Iterator[Path]:
    """Yield a staging directory. Its files are moved to `directory` on success, and deleted on error."""
    directory = directory.resolve()
    # An existing directory may be a mount point or contain other files, so it is not replaced.
    with (
        translate_write_errors(directory),
        open_staging_directory(directory if directory.is_dir() else directory.parent) as staging,
    ):
        yield staging
        if directory.is_dir():
            _move_files(staging, directory)
        else:
            staging.rename(directory)


def _move_files(staging: Path, directory: Path) -> None:
    _require_no_frames(directory)
    names = [path.name for path in staging.iterdir()]
    try:
        for name in names:
            (staging / name).rename(directory / name)
    except BaseException:
        for name in names:
            (directory / name).unlink(missing_ok=True)
        raise


def _require_no_frames(directory: Path) -> None:
    for path in directory.iterdir():
        if path.suffix.lower() in IMAGE_SUFFIXES and not path.name.startswith("."):
            raise UsageError(
                f"{directory} already contains images, such as {path.name}, which new frames would replace or mix "
                "with. Choose another directory, or empty this one."
            )


MATROSKA_METADATA = {"encoding_tool": "flickerlab"}
"""FFmpeg's muxer writes this key as the WritingApp element."""
# Unlike a metadata tag, neither signature is copied by remuxing or transcoding.
_has_writing_app = match_signature(rb"\x1a\x45\xdf\xa3.{0,1024}?\x57\x41\x8aflickerlab")
_MP4_FREE_BOX = b"\0\0\0\x12freeflickerlab"


def append_mp4_signature(path: Path) -> None:
    with path.open("ab") as file:
        file.write(_MP4_FREE_BOX)


def has_video_signature(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - len(_MP4_FREE_BOX)))
        return file.read() == _MP4_FREE_BOX or _has_writing_app(path)
