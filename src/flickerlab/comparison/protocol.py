"""Detects scores that were computed under different protocols, and raises an error or adds a note."""

from collections.abc import Sequence
from typing import Any

from flickerlab.errors import InputError
from flickerlab.results.comparison import Method, Score

_PER_CLIP_KEYS = ("frames", "area", "anchor_area", "interpolation", "color")


def merge_protocols(methods: Sequence[Method]) -> tuple[dict[str, Any], list[str]]:
    """Return the protocol entries common to all scores, and a note per clip whose scored frames or area differ.

    Raises:
        InputError: The scores differ in another protocol entry, in scale or in frame rate.
    """
    shared: dict[str, Any] = {}
    for method in methods:
        for clip, score in method.clips.items():
            for key, value in score.protocol.items():
                if key not in _PER_CLIP_KEYS and shared.setdefault(key, value) != value:
                    raise InputError(
                        f"Comparison aborted: {key} is {value} for {method.name} on {clip}, expected {shared[key]}."
                    )
    notes = []
    for clip in methods[0].clips:
        for describe in (_describe_scale, _describe_region):
            groups: dict[str, list[str]] = {}
            for method in methods:
                groups.setdefault(describe(method.clips[clip]), []).append(method.name)
            summary = "; ".join(f"{', '.join(names)}: {description}" for description, names in groups.items())
            if len(groups) > 1 and describe is _describe_scale:
                raise InputError(f"Comparison aborted: outputs for {clip} differ in scale or rate ({summary}).")
            notes += [f"The methods were not scored alike on {clip} ({summary})."] if len(groups) > 1 else []
    return shared, notes


def _describe_scale(score: Score) -> str:
    protocol = score.protocol
    scale = protocol["area"][3] / protocol["anchor_area"][3]
    return f"{scale:.1f} times the {protocol['anchor']}'s size and {protocol['interpolation']} times its frames"


def _describe_region(score: Score) -> str:
    protocol = score.protocol
    (start, stop), (x, y, width, height) = protocol["frames"], protocol["anchor_area"]
    transfer = protocol["color"]["output"]["transfer"]
    alignment_notes = [note for note in score.notes if note.startswith("--align")]
    return ", ".join(
        [f"frames {start}-{stop - 1}, {width}x{height} at ({x}, {y}), {transfer.upper()}", *alignment_notes]
    )
