"""Finds the clips of a data set, in the layouts of REDS, Vid4 and UDM10."""

import os
import re
from pathlib import Path

from flickerlab.errors import InputError
from flickerlab.video.clip import translate_read_errors
from flickerlab.video.sequence import IMAGE_SUFFIXES, NUMBER, is_pattern

_VIDEO_SUFFIX = re.compile(
    r"\.(mp4|m4v|mov|mkv|webm|avi|mxf|y4m|m?2?ts|mpe?g|wmv|flv|ogv|ivf|nut|gif|webp|apng|asf|h?26[45]|hevc)", re.I
)
_SPLIT = "((train|val|test)_)?"
_ROLE_NAMES = {
    "reference": re.compile(rf"gt|hr|hq|reference|(ground[_ -]?)?truth|{_SPLIT}sharp", re.I),
    "source": re.compile(
        rf"{_SPLIT}((sharp|blur)_bicubic|blur(_comp)?)|(bi|bd|lr|lq|blur|input|source)([_-]?x?\d)?|x\d", re.I
    ),
}
_MAX_SEARCH_DEPTH = 5


def find_clips(path: str | os.PathLike[str], role: str) -> dict[str, Path]:
    """Return clip paths by name, for one clip or a directory of clips.

    `role` is "output", "reference" or "source". It selects among directories such as `GT` and `BIx4`, or `truth` and
    `blur4`, whether they contain the clips or are inside each clip's directory. If the selection is ambiguous,
    InputError lists the candidates.
    """
    path = Path(path)
    with translate_read_errors(path):
        if not (path.exists() or is_pattern(path)):
            raise InputError(
                f"{path} does not exist. Pass a video file, a directory of frames, or a directory of clips."
            )
        if not (clips := _search_clips(path, role, _MAX_SEARCH_DEPTH)):
            raise InputError(f"{path} contains no videos and no directories of frames.")
    return {get_clip_name(path): path} if list(clips.values()) == [path] else clips


def get_base_name(path: Path) -> str:
    """Return a directory's name, a file's stem, or the name of a pattern's parent directory."""
    path = Path(os.path.abspath(path))  # noqa: PTH100 (symlinks must not be resolved)
    return path.name if path.is_dir() else path.stem if path.exists() else path.parent.name


def get_clip_name(path: Path) -> str:
    """Like `get_base_name`, but skip a role name: `walk/gt` gives "walk"."""
    name = get_base_name(path)
    if _infer_role(name) == "output":
        return name
    return get_base_name(path.absolute().parent if path.exists() else path.absolute().parent.parent) or name


def _infer_role(name: str) -> str:
    return next((role for role, names in _ROLE_NAMES.items() if names.fullmatch(name)), "output")


def _search_clips(path: Path, role: str, depth: int) -> dict[str, Path]:
    if not path.is_dir():
        return {get_base_name(path): path}
    images, entries = _list_entries(path, depth)
    # A single image next to clips is a preview, not a clip.
    if len(images) > 1 and entries:
        raise InputError(
            f"{path} contains both frames and clips, such as {images[0].name} and {entries[0].name}. Move one "
            f"kind out, or select the frames with a pattern, such as '{path / NUMBER.sub('*', images[0].name)}'."
        )
    if not entries:
        return {get_base_name(path): path} if images else {}
    if role_entry := _select_role_entry(path, entries, role):
        nested_clips = _search_clips(role_entry, role, depth - 1)
        is_one_clip = list(nested_clips) == [get_base_name(role_entry)]
        return {get_base_name(path): nested_clips[get_base_name(role_entry)]} if is_one_clip else nested_clips

    clips: dict[str, Path] = {}
    for entry in entries:
        name, nested_clips = get_base_name(entry), _search_clips(entry, role, depth - 1)
        if len(entries) == 1 and (
            len(nested_clips) > 1 or all(entry in clip.parent.parents for clip in nested_clips.values())
        ):
            return nested_clips
        if len(nested_clips) > 1:
            raise InputError(
                f"Cannot tell which clips in {path} are the {role}: {entry.name} contains several "
                f"({_format_names(list(nested_clips))}). Pass the directory that directly contains the clips, "
                "or list them in a manifest."
            )
        if name in clips:
            raise InputError(f"{path} contains the clip {name} twice, as {clips[name]} and {entry}. Move one out.")
        (clips[name],) = nested_clips.values()
    return clips


def _list_entries(directory: Path, depth: int) -> tuple[list[Path], list[Path]]:
    """Return (image files, clip entries). Clip entries are videos and subdirectories with images or videos."""
    images, entries = [], []
    for entry in sorted(directory.iterdir()):
        if entry.name.startswith((".", "__MACOSX")):
            continue
        if entry.is_dir():
            entries += [entry] if depth and any(_list_entries(entry, depth - 1)) else []
        elif entry.suffix.lower() in IMAGE_SUFFIXES:
            images.append(entry)
        elif _VIDEO_SUFFIX.fullmatch(entry.suffix):
            entries.append(entry)
    return images, entries


def _select_role_entry(directory: Path, entries: list[Path], role: str) -> Path | None:
    """Return the entry named for `role`, or None if the entries are named for clips rather than roles."""
    roles = [_infer_role(get_base_name(entry)) for entry in entries]
    if set(roles) == {"output"}:
        return None
    if role == "output" and roles == ["source"] and re.search(r"x\d$", entries[0].name, re.I):
        return entries[0]  # Outputs are often stored under the name of the degradation, such as BIx4.
    matches = [entry for entry, entry_role in zip(entries, roles, strict=True) if entry_role == role]
    if len(matches) != 1:
        names = _format_names([entry.name for entry in matches or entries])
        raise InputError(
            f"Cannot tell which of {names} in {directory} is the {role}. "
            "Pass its path, or list the clips in a manifest."
        )
    return matches[0]


def _format_names(names: list[str]) -> str:
    return ", ".join(names[:6]) + (", ..." if len(names) > 6 else "")
