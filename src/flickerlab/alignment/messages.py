"""Notes on how two clips were aligned, and error messages for clips that cannot be."""

import numpy as np

from flickerlab.alignment.spatial import Placement
from flickerlab.alignment.temporal import MAX_OFFSET_FRAMES, Indices
from flickerlab.alignment.thumbnails import ThumbnailIndex
from flickerlab.errors import PairingError
from flickerlab.ops.box import Box
from flickerlab.ops.image import get_bounds
from flickerlab.results.result import format_frame_range

_MAX_LISTED_DIFFERENCES = 8
_MAX_SCALE_ERROR = 0.03


def describe_differences(anchor_indices: Indices, output: range, anchor: range, role: str) -> list[str]:
    """Describe each offset, inserted frame and missing frame. `anchor_indices` is -1 at unmatched output frames."""
    descriptions = []
    matched = np.flatnonzero(anchor_indices >= 0)
    previous_index, previous_anchor_index = -1, -1
    for index, anchor_index in [
        *zip(matched.tolist(), anchor_indices[matched].tolist(), strict=True),
        (len(output), len(anchor)),
    ]:
        extra, missing = output[previous_index + 1 : index], anchor[previous_anchor_index + 1 : anchor_index]
        if previous_index < 0 and index != anchor_index:
            count = abs(index - anchor_index)
            descriptions.append(
                f"the output is {count} frame{'s' * int(count > 1)} {'late' if index > anchor_index else 'early'}: "
                f"its frame {output[index]} shows {role} frame {anchor[anchor_index]}"
            )
        elif extra and index < len(output):
            late = f", and is then late by {index - anchor_index}" if index > anchor_index else ""
            descriptions.append(f"the output repeats or inserts {format_frame_range(extra[0], extra[-1])}{late}")
        elif extra:
            descriptions.append(f"the {role} ends before output {format_frame_range(extra[0], extra[-1])}")
        if missing and previous_index >= 0:
            location = "at its end" if index == len(output) else f"before its frame {output[index]}"
            descriptions.append(
                f"the output is missing {role} {format_frame_range(missing[0], missing[-1])} {location}"
            )
        previous_index, previous_anchor_index = index, anchor_index
    return (
        descriptions
        if len(descriptions) <= _MAX_LISTED_DIFFERENCES
        else [*descriptions[:_MAX_LISTED_DIFFERENCES], f"and {len(descriptions) - _MAX_LISTED_DIFFERENCES} more"]
    )


def _describe_clips(output: ThumbnailIndex, anchor: ThumbnailIndex, role: str) -> str:
    return (
        f"The output {output.clip.info.name} ({len(output.frames)} frames) "
        f"and the {role} {anchor.clip.info.name} ({len(anchor.frames)} frames)"
    )


def format_misaligned_error(output: ThumbnailIndex, anchor: ThumbnailIndex, role: str, descriptions: list[str]) -> str:
    listed = "".join(f"\n  - {difference}" for difference in descriptions)
    return (
        f"{_describe_clips(output, anchor, role)} are not aligned:{listed}\n"
        "Fix the output, or pass `align=True` to score the frames that match."
    )


def format_unrelated_error(output: ThumbnailIndex, anchor: ThumbnailIndex, role: str) -> str:
    return (
        f"{_describe_clips(output, anchor, role)} do not show the same content, at any common scale or crop, or within "
        f"{MAX_OFFSET_FRAMES} frames. Check that these are the right files, and that neither is rotated or mirrored."
    )


def format_length_error(output: ThumbnailIndex, anchor: ThumbnailIndex, role: str) -> str:
    return f"{_describe_clips(output, anchor, role)} differ too much in length to search. Trim them, or pass `frames=`."


def require_same_scale_and_rate(output: ThumbnailIndex, anchor: ThumbnailIndex, box_pair: Placement, step: int) -> None:
    # One axis may differ, since a file can lose its tag for non-square pixels.
    if all(abs(scale - 1) > _MAX_SCALE_ERROR for scale in box_pair.scale):
        output_size, anchor_size = (_format_size(get_bounds(index.clip.info)) for index in (output, anchor))
        problem = f"are {output_size} and {anchor_size}, at different scales"
    elif step > 1:
        problem = f"differ in frame rate by a factor of {step}"
    else:
        return
    raise PairingError(
        f"{_describe_clips(output, anchor, 'reference')} {problem}. A reference is the ground truth, "
        "at the output's scale and rate. If this is the model's input, pass it as `source=`."
    )


def describe_scored_region(thumbnail_index: ThumbnailIndex, scored_box: Box, role: str = "output") -> list[str]:
    frame = get_bounds(thumbnail_index.clip.info)
    if scored_box == frame:
        return []
    cause = (
        "black bars"
        if thumbnail_index.active_box != frame
        else "padding"
        if role == "output"
        else "what the output crops"
    )
    return [
        f"{_format_size(scored_box)} at ({scored_box.x}, {scored_box.y}) "
        f"of the {_format_size(frame)} {role} is scored, leaving out {cause}"
    ]


def describe_placement(output: ThumbnailIndex, anchor: ThumbnailIndex, box_pair: Placement, role: str) -> list[str]:
    notes = [*describe_scored_region(output, box_pair.output), *describe_scored_region(anchor, box_pair.anchor, role)]
    x_scale, y_scale = box_pair.scale
    if f"{x_scale:.3g}" != f"{y_scale:.3g}" or (x_scale == 1) != (y_scale == 1):
        notes.append(f"the {role} is stretched by {x_scale:.4g} in x and {y_scale:.4g} in y to fit the output")
    elif x_scale != 1:
        notes.append(f"the {role} is scaled by {x_scale:.4g} to fit the output")
    return notes


def describe_interpolation(step: int) -> str:
    return (
        f"the output has {step} frames per source frame, so it is treated as frame interpolation: flow is "
        "estimated on the output, and interpolated frames are compared with the source-aligned ones"
    )


def describe_registration(first: int, previous_index: int, is_stabilised: bool) -> str:
    cause = "removes camera shake" if is_stabilised else "is shifted or zoomed"
    frames = format_frame_range(first, previous_index)
    return f"in {frames} the output {cause}, so the anchor is registered to it and the border is excluded"


def _format_size(box: Box) -> str:
    return f"{box.width}x{box.height}"
