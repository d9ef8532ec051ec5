"""Maps each method and clip to its output, reference and source, from directories or from a manifest."""

import difflib
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from flickerlab.config import parse_metric_names
from flickerlab.errors import InputError, UsageError
from flickerlab.tables import normalize_name, read_table
from flickerlab.video.dataset import find_clips, get_base_name, get_clip_name
from flickerlab.video.read import ClipSource

Clips = dict[str, ClipSource]
Candidates = Mapping[str, ClipSource] | Sequence[str | os.PathLike[str]] | str | os.PathLike[str]
_ROLES = ("reference", "source")


@dataclass
class ComparisonDataset:
    outputs: dict[str, Clips]
    """Clips by method name."""
    anchors: dict[str, Clips]
    """Clips by role ("reference", "source"). The first role is the anchor."""
    files: list[str] = field(default_factory=list)
    clips: list[str] = field(default_factory=list)

    @property
    def role(self) -> str:
        return next(iter(self.anchors))

    def describe_missing_clips(self) -> list[str]:
        groups = {**self.outputs, **{f"the {role}": clips for role, clips in self.anchors.items()}}
        missing = {
            label: [clip for clip in self.clips if clip not in group_clips] for label, group_clips in groups.items()
        }
        return [f"{label} lacks {', '.join(clips)}" for label, clips in missing.items() if clips]


def resolve_dataset(
    candidates: Candidates,
    reference: ClipSource | None,
    source: ClipSource | None,
    manifest: str | os.PathLike[str] | None,
    clips: str | Iterable[str],
) -> ComparisonDataset:
    requested_clips = parse_metric_names(clips)
    anchors = {role: anchor for role, anchor in zip(_ROLES, (reference, source), strict=True) if anchor is not None}
    named_candidates = _normalize_candidates(candidates)
    if manifest is not None and (named_candidates or anchors):
        raise UsageError(
            "`manifest=` lists every clip, so it cannot be combined with candidates, `reference=` or `source=`."
        )
    if manifest is None and not (named_candidates and anchors):
        raise UsageError("Pass candidates with `reference=` or `source=`, or pass `manifest=`.")
    dataset = _scan_directories(named_candidates, anchors) if manifest is None else _read_manifest(Path(manifest))
    # Every clip of a candidate or of the anchor is required. A source that is not the anchor may have extra clips.
    available_clips = sorted(
        {clip for group_clips in (dataset.anchors[dataset.role], *dataset.outputs.values()) for clip in group_clips}
    )
    if unknown := [clip for clip in requested_clips if clip not in available_clips]:
        raise UsageError(f"`clips=`: no clip named {', '.join(unknown)}. Available: {', '.join(available_clips):.500}.")
    dataset.clips = [clip for clip in available_clips if not requested_clips or clip in requested_clips]
    return dataset


def map_names_to_paths(arguments: Iterable[tuple[str | None, str]]) -> dict[str, ClipSource]:
    """Map names to paths. A missing name defaults to the directory or file name, or the full path if ambiguous."""
    entries = list(arguments)
    short_names = [name or _derive_method_name(Path(path)) for name, path in entries]
    names = [
        name or (short if short_names.count(short) == 1 else path)
        for (name, path), short in zip(entries, short_names, strict=True)
    ]
    if duplicates := [name for name in names if names.count(name) > 1]:
        raise UsageError(f"Two candidates are named {duplicates[0]}. Assign unique names with NAME=PATH.")
    return {name: path for name, (_, path) in zip(names, entries, strict=True)}


def _derive_method_name(path: Path) -> str:
    """Return the last component of `path`, skipping a scale directory: `ours/X4` gives "ours"."""
    return get_clip_name(path) if re.fullmatch(r"(bi|bd)?x\d", get_base_name(path), re.I) else get_base_name(path)


def _normalize_candidates(candidates: Candidates) -> Mapping[str, ClipSource]:
    if isinstance(candidates, Mapping):
        if not all(isinstance(name, str) and name.strip() for name in candidates):
            raise UsageError(f"The keys of candidates must be non-blank strings, got {list(candidates)!r}.")
        return candidates
    paths = [candidates] if isinstance(candidates, str | os.PathLike) else list(candidates)
    if not all(isinstance(path, str | os.PathLike) for path in paths):
        raise UsageError('Array candidates require names. Pass candidates as a dict, such as {"ours": array}.')
    return map_names_to_paths((None, os.fspath(path)) for path in paths)


def _scan_directories(candidates: Mapping[str, ClipSource], anchors: Mapping[str, ClipSource]) -> ComparisonDataset:
    problems = []

    def discover_clips(source: ClipSource, role: str) -> Clips:
        if not isinstance(source, str | os.PathLike):
            return {"clip": source}
        try:
            if not os.fspath(source):
                raise InputError(f"The path of the {role} is empty.")
            return dict(find_clips(source, role))
        except InputError as error:
            problems.append(str(error))
            return {}

    dataset = ComparisonDataset(
        {name: discover_clips(source, "output") for name, source in candidates.items()},
        {role: discover_clips(source, role) for role, source in anchors.items()},
    )
    if problems:
        raise InputError("\n".join(problems))
    if len(anchor := dataset.anchors[dataset.role]) == 1:
        # Single clips need not share a name: pairing verifies that their frames correspond.
        for group in (dataset.outputs, dataset.anchors):
            for key, group_clips in group.items():
                group[key] = (
                    dict(zip(anchor, group_clips.values(), strict=True)) if len(group_clips) == 1 else group_clips
                )
    return dataset


def _read_manifest(path: Path) -> ComparisonDataset:
    table = read_table(path, ("method", "clip", "output"))
    for role in set(_ROLES) - set(table.columns):
        if close_matches := difflib.get_close_matches(role, table.columns, n=1, cutoff=0.8):
            raise InputError(f"{path} has a column named {close_matches[0]}. Did you mean {role}?")
    dataset = ComparisonDataset(
        {}, {role: {} for role in _ROLES if any(row.has_value(role) for row in table.rows)}, [str(path)]
    )
    if not dataset.anchors:
        raise InputError(f"{path} lists no reference and no source. Add a column named reference or source.")
    spellings: dict[tuple[str, str], str] = {}
    for row in table.rows:
        method, clip = (
            spellings.setdefault((column, normalize_name(row.get_text(column))), row.get_text(column))
            for column in ("method", "clip")
        )
        if clip in dataset.outputs.setdefault(method, {}):
            raise row.make_error(f"{method} is listed twice for the clip {clip}. Keep one row.")
        dataset.outputs[method][clip] = row.get_path("output")
        for role in filter(row.has_value, _ROLES):
            earlier = str(dataset.anchors[role].setdefault(clip, row.get_path(role)))
            if os.path.realpath(earlier) != os.path.realpath(row.get_path(role)):
                raise row.make_error(
                    f"the {role} of {clip} is {row.get_path(role)} here, but {earlier} above. Use one path."
                )
    return dataset
