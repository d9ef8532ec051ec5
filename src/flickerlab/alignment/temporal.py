"""Matches output frames to anchor frames: the minimum-cost path through their pattern distances at every offset."""

from collections import deque
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from flickerlab.alignment.thumbnails import Thumbnails, compute_pattern
from flickerlab.ops.image import Pixels

Indices = NDArray[np.int64]

MAX_OFFSET_FRAMES = 48
"""Offsets are searched this many frames beyond the difference of the two lengths."""
MAX_FRAME_COUNT = 10**6

_BLOCK_FRAMES = 128
_ROUNDING_DISTANCE = 2e-5
"""The pattern distance that rounding alone can cause."""
_LOG_RATIO_TOLERANCE = 0.05
_MAX_MOTION_DISTANCE = 0.05
_LONG_GAP_FRAMES = 4
# Path costs, in units of the maximum distance cost of one frame.
_OFFSET_CHANGE_COST, _START_OFFSET_COST, _END_OFFSET_COST, _UNMATCHED_COST = 1.8, 1.5, 0.5, 0.5
_MAX_FROZEN_MOTION_RATIO = 0.1
_MAX_MATCH_DISTANCE_RATIO = 4


@dataclass(frozen=True)
class Timing:
    offsets: Indices
    """Output frame i matches anchor frame i + offsets[i], which may be outside the anchor."""
    distances: Pixels
    """The pattern distance at each offset, or infinity outside the anchor."""
    is_frozen: NDArray[np.bool_]
    """True where the output is static while the anchor moves."""


def _get_offset_range(output_length: int, anchor_length: int) -> range:
    length_difference = anchor_length - output_length
    return range(
        max(min(0, length_difference) - MAX_OFFSET_FRAMES, 1 - output_length),
        min(max(0, length_difference) + MAX_OFFSET_FRAMES, anchor_length - 1) + 1,
    )


def is_searchable(output_length: int, anchor_length: int) -> bool:
    return output_length * len(_get_offset_range(output_length, anchor_length)) <= MAX_FRAME_COUNT * (
        2 * MAX_OFFSET_FRAMES + 1
    )


def find_timing(output: Thumbnails, anchor: Thumbnails) -> Timing:
    offset_range = _get_offset_range(len(output), len(anchor))
    table = _compute_distance_table(output, anchor, offset_range)
    min_distances = table.min(axis=1)
    output_motion, anchor_motion = _compute_motion(output, 1), _compute_motion(anchor, 1)
    is_frozen = _detect_frozen_frames(output_motion, anchor_motion) | _detect_frozen_frames(
        _compute_motion(output, _LONG_GAP_FRAMES), _compute_motion(anchor, _LONG_GAP_FRAMES)
    )
    # A frame that matches no anchor frame may be placed outside the anchor at no cost.
    unmatched_costs = np.where(
        min_distances < _MAX_MATCH_DISTANCE_RATIO * np.median(min_distances[~is_frozen]) + _ROUNDING_DISTANCE,
        _UNMATCHED_COST,
        0,
    )

    offsets = np.array(offset_range)
    anchor_min_distances = np.full(len(anchor), 2, np.float32)
    for index, row in enumerate(table):
        np.minimum.at(anchor_min_distances, (index + offsets).clip(0, len(anchor) - 1), row)
    path_costs = np.where(offsets == 0, 0, _START_OFFSET_COST)
    jumped, origins = np.zeros(table.shape, bool), np.zeros(len(table), int)
    for index, row in enumerate(table):
        origins[index] = path_costs.argmin()
        jumped[index] = path_costs > path_costs.min() + _OFFSET_CHANGE_COST
        path_costs = np.minimum(path_costs, path_costs.min() + _OFFSET_CHANGE_COST)
        # A frozen frame carries no timing information. Neither does a static shot, where all offsets cost the same.
        if not is_frozen[index]:
            anchor_indices = (index + offsets).clip(0, len(anchor) - 1)
            # A corrupted anchor frame matches every frame poorly, so normalise by its own minimum distance.
            baseline = np.maximum(min_distances[index], anchor_min_distances[anchor_indices])
            costs = (np.log((row + _ROUNDING_DISTANCE) / (baseline + _ROUNDING_DISTANCE)) - _LOG_RATIO_TOLERANCE).clip(
                0, 1
            )
            if index:
                costs += _compute_motion_cost(
                    table[index - 1], row, output_motion[index], anchor_motion[anchor_indices]
                )
            path_costs += np.where(np.isinf(row), unmatched_costs[index], costs)
    path_costs += np.where(offsets == len(anchor) - len(output), 0, _END_OFFSET_COST)

    columns = np.empty(len(table), int)
    column = path_costs.argmin()
    for index in reversed(range(len(table))):
        columns[index] = column
        column = origins[index] if jumped[index, column] else column
    _refine_jumps(columns, table)
    return Timing(offsets[columns], table[np.arange(len(table)), columns], is_frozen)


def match_frames(timing: Timing) -> Indices:
    """Return each output frame's anchor index, or -1. The matched indices are strictly increasing."""
    anchor_indices = np.where(np.isinf(timing.distances), -1, np.arange(len(timing.offsets)) + timing.offsets)
    last = -1
    for index in np.flatnonzero(anchor_indices >= 0).tolist():
        if last < 0 or anchor_indices[index] > anchor_indices[last]:
            last = index
        elif anchor_indices[index] == anchor_indices[last] and timing.distances[index] < timing.distances[last] / 2:
            anchor_indices[last], last = -1, index
        else:
            anchor_indices[index] = -1
    return anchor_indices


def _stack_patterns(thumbnails: Thumbnails, indices: range) -> NDArray[np.float64]:
    return np.stack([compute_pattern(thumbnails[index]) for index in indices]).astype(np.float64)


def _refine_jumps(columns: Indices, table: Pixels) -> None:
    """Move each offset change in `columns`, in place, by up to two frames to minimise the summed distance."""
    jumps = [0, *(np.flatnonzero(np.diff(columns)) + 1).tolist(), len(columns)]
    for previous, jump, following in zip(jumps, jumps[1:], jumps[2:], strict=False):
        start, stop = max(jump - 2, (previous + jump + 1) // 2), min(jump + 2, (jump + following) // 2)
        before, after = columns[jump - 1], columns[jump]
        distances_before, distances_after = table[start:stop, [before, after]].clip(0, 1).T
        split_index = start + int(np.cumsum(np.r_[0, distances_before - distances_after]).argmin())
        columns[start:split_index], columns[split_index:stop] = before, after


def _compute_motion(thumbnails: Thumbnails, gap: int) -> Pixels:
    """Return the pattern distance from each frame `i` to frame `max(i - gap, 0)`."""
    distances = np.zeros(len(thumbnails), np.float32)
    recent: deque[Pixels] = deque(maxlen=gap + 1)
    for index in range(len(thumbnails)):
        recent.append(compute_pattern(thumbnails[index]))
        distances[index] = np.square(recent[-1] - recent[0]).sum() / 2
    return distances


def _detect_frozen_frames(output_motion: Pixels, anchor_motion: Pixels) -> NDArray[np.bool_]:
    # The anchor may repeat frames too, so use its motion within 2 frames. Clipping stops a cut from dominating.
    nearby = anchor_motion[(np.arange(len(output_motion))[:, None] + np.arange(-2, 3)).clip(0, len(anchor_motion) - 1)]
    is_frozen = output_motion < _MAX_FROZEN_MOTION_RATIO * np.maximum(
        nearby[:, 2], np.sort(nearby, axis=1)[:, -2]
    ).clip(0, _MAX_MOTION_DISTANCE)
    is_frozen[0] = False
    return is_frozen


def _compute_motion_cost(previous: Pixels, row: Pixels, output_motion: float, anchor_motion: Pixels) -> Pixels:
    """Return a cost per offset from the cosine between the output's and the anchor's frame differences.

    A model's constant error can exceed slow motion, but cancels in the differences.
    """
    with np.errstate(invalid="ignore"):
        product = np.r_[previous[1:], np.inf] + np.r_[np.inf, row[:-1]] - row - previous
    is_finite = np.isfinite(product)
    cosine = np.where(is_finite, product, 0) / (2 * np.sqrt(output_motion * anchor_motion) + _ROUNDING_DISTANCE / 10)
    dissimilarity = 1.1 - cosine.clip(0, 1)
    return np.where(is_finite, np.log(dissimilarity / dissimilarity.min()) - 3 * _LOG_RATIO_TOLERANCE, 0).clip(0, 0.5)


def _compute_distance_table(output: Thumbnails, anchor: Thumbnails, offset_range: range) -> Pixels:
    table = np.full((len(output), len(offset_range)), np.inf, np.float32)
    for top in range(0, len(output), _BLOCK_FRAMES):
        rows = range(top, min(top + _BLOCK_FRAMES, len(output)))
        output_patterns = _stack_patterns(output, rows)
        stop = min(len(anchor), rows[-1] + offset_range.stop)
        for left in range(max(0, top + offset_range.start), stop, _BLOCK_FRAMES):
            columns = range(left, min(left + _BLOCK_FRAMES, stop))
            anchor_patterns = _stack_patterns(anchor, columns)
            block = (
                np.square(output_patterns).sum(1)[:, None] + np.square(anchor_patterns).sum(1)
            ) / 2 - output_patterns @ anchor_patterns.T
            row, column = np.meshgrid(rows, columns, indexing="ij")
            offset_index = column - row - offset_range.start
            inside = (offset_index >= 0) & (offset_index < len(offset_range))
            table[row[inside], offset_index[inside]] = block[inside].clip(0)
    return table
