"""Distinguishes interlaced frames from progressive frames that are only flagged as interlaced."""

import cv2
import numpy as np

from flickerlab.ops.image import Pixels
from flickerlab.video.frame import Frame

BLOCK_SIDE = 16
MIN_COMBED_FRACTION = 0.005
MIN_COMB_RATIO = 1.25
"""Minimum ratio of the difference between adjacent rows to that between rows two apart."""
MIN_LOCAL_COMB_LEVELS = 4
"""Minimum excess of the adjacent-row difference, in 8-bit levels, for one moving block to count as combed."""
MIN_SAME_FRAME_WEAVE_RATIO = 0.7


def is_combed(frame: Frame, previous: Frame | None = None) -> bool:
    """Return whether the two fields were captured at different times, judged over the frame or in one moving block."""
    rows = frame.planes[0].astype(np.float32)
    level = frame.coding.levels[1] / 255
    field_difference = _average_difference(rows[:-2], rows[1:-1])
    excess = field_difference - MIN_COMB_RATIO * _average_difference(rows[:-2], rows[2:])
    if np.mean(excess > level) > MIN_COMBED_FRACTION:
        return True
    is_striped = excess > MIN_LOCAL_COMB_LEVELS * level
    if previous is None or not is_striped.any():
        return False
    # Fine stripes are progressive if they are static, or if weaving in the previous frame's field increases combing.
    previous_rows = previous.planes[0].astype(np.float32)
    is_moving = _average_difference(rows[:-2], previous_rows[:-2]) > excess
    previous_weave = _average_difference(previous_rows[:-2], previous_rows[1:-1])
    mixed_weave = _average_difference(rows[:-2], previous_rows[1:-1])
    is_unmatched = np.maximum(field_difference, previous_weave) > MIN_SAME_FRAME_WEAVE_RATIO * mixed_weave
    return bool((is_striped & is_moving & is_unmatched).any())


def _average_difference(first: Pixels, second: Pixels) -> Pixels:
    block_counts = first.shape[1] // BLOCK_SIDE, (first.shape[0] + 2) // BLOCK_SIDE
    return np.asarray(cv2.resize(cv2.absdiff(first, second), block_counts, interpolation=cv2.INTER_AREA))
