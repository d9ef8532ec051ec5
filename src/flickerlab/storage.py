"""The cache directory, and atomic writes."""

import os
import re
import shutil
import stat
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock
import platformdirs

from flickerlab.errors import WriteError

_STAGING_PREFIX = ".flickerlab-partial-"
_STAGING_NAME = re.compile(re.escape(_STAGING_PREFIX) + "[0-9a-f]{32}")
_LOCK_NAME = ".lock"


def get_cache_directory() -> Path:
    """Return FLICKERLAB_CACHE, the user's cache directory or, if that is read-only, a private temporary one."""
    if configured := os.environ.get("FLICKERLAB_CACHE"):
        return Path(configured).expanduser()
    default = Path(platformdirs.user_cache_dir("flickerlab"))
    if default.is_absolute() and is_writable_directory(default):
        return default
    return _make_private_directory() or default


def is_writable_directory(path: Path) -> bool:
    """Return whether `path` is a writable directory, or could be created as one."""
    nearest = next((parent for parent in (path, *path.parents) if parent.exists()), path)
    return nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)


def _make_private_directory() -> Path | None:
    """Return a temporary directory that persists between runs, unless another user could write to it."""
    user_id = os.getuid() if hasattr(os, "getuid") else None  # Windows has a temporary directory for each user.
    try:
        path = Path(tempfile.gettempdir()) / f"flickerlab-cache-{user_id}"
        path.mkdir(0o700, exist_ok=True)
        status = path.lstat()
    except OSError:
        return None
    is_private = stat.S_ISDIR(status.st_mode) and status.st_uid == user_id and not status.st_mode & 0o022
    return path if is_private or user_id is None else None


@contextmanager
def open_staging_directory(parent: Path) -> Iterator[Path]:
    """Yield an empty hidden directory in `parent`, and remove it afterwards.

    It is locked while in use. Process exit releases the lock, so the next call removes a killed process's directory.
    """
    parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned_staging(parent)
    root = parent / f"{_STAGING_PREFIX}{uuid.uuid4().hex}"
    root.mkdir(0o700)
    try:
        with filelock.FileLock(root / _LOCK_NAME):
            (root / "files").mkdir()
            yield root / "files"
    finally:
        shutil.rmtree(root, ignore_errors=True)


def is_staging_directory(path: Path) -> bool:
    return bool(_STAGING_NAME.fullmatch(path.name))


def _remove_abandoned_staging(parent: Path) -> None:
    for root in filter(is_staging_directory, parent.glob(f"{_STAGING_PREFIX}*")):
        # "files" is created under the lock, so the owner of a directory without it may not hold the lock yet.
        if (root / "files").is_dir() and not root.is_symlink():
            with suppress(OSError):  # Includes filelock.Timeout, raised while the owner is running.
                with filelock.FileLock(root / _LOCK_NAME, blocking=False):
                    pass
                shutil.rmtree(root)


@contextmanager
def open_atomic_output(path: Path) -> Iterator[Path]:
    """Yield a temporary path that becomes `path` if the block ends normally, and is removed otherwise."""
    path = path.resolve()  # Replace a symlink's target, not the symlink.
    with translate_write_errors(path), open_staging_directory(path.parent) as directory:
        temporary_path = directory / f"output{path.suffix}"
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)


def write_file(path: Path, content: str | bytes) -> None:
    with open_atomic_output(path) as temporary_path:
        temporary_path.write_bytes(content.encode() if isinstance(content, str) else content)


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise WriteError(f"Cannot write {path}: {error.strerror or error}.") from error


@contextmanager
def translate_spool_errors(description: str) -> Iterator[None]:
    """Convert an `OSError` from a temporary file into a `WriteError` that names `description`, the file's content."""
    try:
        yield
    except OSError as error:
        raise WriteError(
            f"Cannot write {description} to a temporary file in {tempfile.gettempdir()}: {error.strerror or error}. "
            "Free disk space or set TMPDIR."
        ) from error
