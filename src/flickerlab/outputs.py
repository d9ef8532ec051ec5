"""Validates output paths before processing starts: each must be writable and must not replace a user's file."""

import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from flickerlab.errors import UsageError
from flickerlab.storage import write_file

Recognizer = Callable[[Path], bool]
"""Returns whether an existing file is one that flickerlab wrote as this kind of output."""
_SIGNATURE_BYTES = 1 << 16


class OutputFile(NamedTuple):
    path: Path
    recognizer: Recognizer


def match_signature(pattern: bytes) -> Recognizer:
    """Return a recognizer for files whose first bytes match the regular expression `pattern`."""

    def has_signature(path: Path) -> bool:
        with path.open("rb") as file:
            return re.match(pattern, file.read(_SIGNATURE_BYTES), re.DOTALL) is not None

    return has_signature


def match_csv_header(*columns: str) -> Recognizer:
    """Return a recognizer for tables that start with these quoted columns."""
    return match_signature(re.escape(",".join(f'"{column}"' for column in columns).encode()))


def match_safetensors_key(key: str) -> Recognizer:
    """Return a recognizer for safetensors files whose metadata starts with `key`."""
    return match_signature(rb'.{8}\{"__metadata__":\{"' + re.escape(key.encode()) + b'":')


def validate_outputs(outputs: Iterable[OutputFile], inputs: Iterable[Path], *, overwrite: bool) -> None:
    """Raise `UsageError` unless each output is writable, distinct, not an input, and replaceable.

    `inputs` is iterated only if an output exists already. `overwrite` never allows replacing an input.
    """
    existing, real_paths = [], set()
    for output in outputs:
        if (real_path := os.path.realpath(output.path)) in real_paths:
            raise UsageError(f"Two outputs have the same path, {output.path}. Use a different path for each.")
        real_paths.add(real_path)
        _require_writable(output.path)
        existing += [output] * output.path.exists()
    for path in filter(os.path.exists, inputs if existing else ()):
        if any(output.path.samefile(path) for output in existing):
            raise UsageError(f"An output would write over the input {path}. Choose another output path.")
    for output in existing:
        if not (overwrite or is_replaceable(output)):
            raise UsageError(
                f"{output.path} exists, and is not an earlier output of this kind from flickerlab. "
                "Choose another path, or replace it with `overwrite=True`."
            )


def is_replaceable(output: OutputFile) -> bool:
    """Return whether the file is absent, empty (as `mktemp` leaves it) or written by flickerlab."""
    try:
        return not output.path.exists() or not output.path.stat().st_size or output.recognizer(output.path)
    except OSError:
        return False


def write_output(output: OutputFile, content: str | bytes, *, overwrite: bool) -> None:
    validate_outputs([output], [], overwrite=overwrite)
    write_file(output.path, content)


def add_json_output(outputs: list[OutputFile], json: str | None, report_json: OutputFile) -> list[OutputFile]:
    """Return a report's `outputs` plus the --json file, which may coincide with `report_json` but no other output."""
    if json is None or json == "-":
        return outputs
    target = Path(os.path.realpath(json))
    real_paths = {output: Path(os.path.realpath(output.path)) for output in outputs}
    other_outputs = [
        output for output in outputs if output.path.name != report_json.path.name or real_paths[output] != target
    ]
    if any(real_paths[output].is_relative_to(target) for output in other_outputs):
        raise UsageError(f"--json {json} conflicts with a path that --report writes. Choose another path for --json.")
    return [*other_outputs, OutputFile(Path(json), report_json.recognizer)]


def _require_writable(path: Path) -> None:
    try:
        directory = next(parent for parent in path.resolve().parents or [path] if parent.exists())
        with suppress(FileNotFoundError, NotADirectoryError):
            path.stat()  # Unlike `exists`, it raises for a name that is too long or a symlink loop.
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot write {path}: {error}. Choose another path.") from error
    if path.exists() and not path.is_file():
        raise UsageError(f"Cannot write {path}: it exists and is not a regular file. Choose another path.")
    if not (directory.is_dir() and os.access(directory, os.W_OK)):
        raise UsageError(f"Cannot write {path}: {directory} is not a writable directory.")
