"""Letterbox and pillarbox bars."""

import numpy as np

from flickerlab.ops.box import Box
from flickerlab.ops.image import Pixels
from flickerlab.video.limits import MIN_SIDE

_MAX_BLACK_LUMA = 0.05
_MIN_CONTENT_CONTRAST, _MIN_CONTENT_PIXELS = 5 / 255, 64
_MAX_BAR_FRACTION = 0.36
BAR_MARGIN_PIXELS = 16
"""Compression ringing extends this many pixels into a bar."""
_MAX_BAR_NONBLACK_FRACTION = 0.01
_MIN_EDGE_NONBLACK_FRACTION = 0.25
_MAX_BAR_ASYMMETRY = 0.2


def find_active_box(max_luma: Pixels) -> Box:
    """Return the frame without its bars. `max_luma` is the (H, W) maximum of each pixel over the clip."""
    is_nonblack = max_luma > _MAX_BLACK_LUMA
    top, bottom = _find_active_span(is_nonblack.mean(axis=1))
    left, right = _find_active_span(is_nonblack[top:bottom].mean(axis=0))
    return Box.from_edges(left, top, right, bottom)


def find_content_box(max_luma: Pixels, active_box: Box) -> Box:
    """Return `active_box`, or the whole frame if the bars ever contain content, even if dark or small."""
    frame = Box(0, 0, *max_luma.shape[::-1])
    in_bars = np.ones(max_luma.shape, bool)
    in_bars[active_box.expand_by(BAR_MARGIN_PIXELS).clip_to(frame).slices] = False
    bars = max_luma[in_bars]
    return (
        frame
        if bars.size and (bars > np.median(bars) + _MIN_CONTENT_CONTRAST).sum() >= _MIN_CONTENT_PIXELS
        else active_box
    )


def _find_active_span(nonblack_fractions: np.ndarray) -> tuple[int, int]:
    """Return (start, stop) between the bars on one axis, from each line's fraction of non-black pixels.

    Bars must have similar widths and straight edges, which excludes a dark sky or a half-black frame.
    """
    length, lines = len(nonblack_fractions), np.flatnonzero(nonblack_fractions > _MAX_BAR_NONBLACK_FRACTION)
    if lines.size:
        start, stop = int(lines[0]), int(lines[-1]) + 1
        narrow, wide = sorted((start, length - stop))
        has_straight_edges = (
            min(
                nonblack_fractions[start:][:BAR_MARGIN_PIXELS].max(),
                nonblack_fractions[:stop][-BAR_MARGIN_PIXELS:].max(),
            )
            > _MIN_EDGE_NONBLACK_FRACTION
        )
        is_symmetric = narrow > 0 and wide - narrow <= max(BAR_MARGIN_PIXELS, _MAX_BAR_ASYMMETRY * wide)
        if is_symmetric and has_straight_edges and wide <= _MAX_BAR_FRACTION * length and stop - start >= MIN_SIDE:
            return start, stop
    return 0, length
