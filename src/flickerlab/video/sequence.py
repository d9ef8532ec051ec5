"""Finds the image files of a directory or a pattern, in numeric order."""

import re
from collections import defaultdict
from fnmatch import translate
from itertools import pairwise
from pathlib import Path

from flickerlab.errors import InputError

IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".tif", ".tiff", ".dpx", ".exr", ".bmp"}
NUMBER = re.compile(r"[0-9]+")
PRINTF_NUMBER = re.compile(r"%([0-9]{0,2})d")


def is_pattern(path: Path) -> bool:
    return bool(PRINTF_NUMBER.search(path.name) or re.search(r"[*?[]", path.name))


def find_frames(source: Path) -> tuple[list[Path], list[str]]:
    """Return the frame paths in order, and a note if any images are not part of the sequence."""
    directory, name_regex = (source, ".*") if source.is_dir() else (source.parent, _translate_pattern(source.name))
    sequences = defaultdict(list)
    for path in sorted(directory.iterdir()):
        is_visible_image = path.suffix.lower() in IMAGE_SUFFIXES and not path.name.startswith(".")
        if is_visible_image and re.fullmatch(name_regex, path.name) and not path.is_dir():
            sequences[tuple(NUMBER.split(path.stem))].append(path)
    if not sequences:
        raise InputError(
            f"{source} has no PNG, JPEG, TIFF, DPX, EXR or BMP frames. "
            "Pass the directory that directly contains the frames, or a video file."
        )
    frames, *others = sorted(sequences.values(), key=len, reverse=True)
    if others and (len(others[0]) > 1 or len(frames) == 1):
        raise InputError(
            f"{source} does not contain one numbered sequence: {frames[0].name} and {others[0][0].name} are named "
            f"differently. Choose one with a pattern, such as '{directory / NUMBER.sub('*', frames[0].name)}'."
        )
    notes = [f"ignored {len(others)} image(s) outside the sequence, such as {others[0][0].name}"] if others else []
    return _sort_frames(source, frames) if len(frames) > 1 else frames, notes


def _translate_pattern(pattern: str) -> str:
    if not (number := PRINTF_NUMBER.search(pattern)):
        return translate(pattern)
    before, after = (
        re.escape(part.replace("%%", "%")) for part in (pattern[: number.start()], pattern[number.end() :])
    )
    return f"{before}[0-9]{{{int(number[1] or 1)},}}{after}"


def _sort_frames(source: Path, frames: list[Path]) -> list[Path]:
    # In "0001_x4.png" the frame number is the one that varies, not the last one.
    fields = zip(*([int(number) for number in NUMBER.findall(path.stem)] for path in frames), strict=True)
    varying = [field for field in fields if len(set(field)) > 1]
    if len(varying) > 1:
        raise InputError(
            f"More than one number varies in the names in {source}, from {frames[0].name} to {frames[-1].name}. "
            "Choose one sequence with a pattern that has %d for the frame number."
        )
    numbered = sorted(zip(varying[0] if varying else [0] * len(frames), frames, strict=True))
    for (number, path), (next_number, next_path) in pairwise(numbered):
        if next_number == number:
            raise InputError(
                f"{source} repeats a frame number: {path.name} and {next_path.name}. "
                "Remove one, or choose the frames with a pattern."
            )
        if next_number > number + 1:
            missing = (
                f"frame {number + 1}" if next_number == number + 2 else f"frames {number + 1} to {next_number - 1}"
            )
            raise InputError(
                f"{source} is missing {missing}, between {path.name} and {next_path.name}. "
                "Restore the missing files, or renumber the frames if the gap is intentional."
            )
    return [path for _, path in numbered]
