"""Stabilises global and regional brightness, contrast and colour without a source clip.

Levels are measured along the flow, so content that enters the frame does not change them. A monotonic level, as in a
fade or a lighting step, is left unchanged. Spatially uneven flicker, as on old film, is modelled as a smooth gain
field on a coarse grid of nodes.
"""

from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np
from scipy.ndimage import correlate1d, grey_closing, grey_opening, maximum_filter1d, uniform_filter1d

from flickerlab.detectors.base import find_runs
from flickerlab.ops.image import Pixels
from flickerlab.restore.deflickering.coarse import RADIUS_FRAMES, TEMPORAL_WEIGHTS
from flickerlab.restore.deflickering.correspondence import Correspondence, convert_delta_to_rgb
from flickerlab.restore.deflickering.regions import NODE_COUNT, apply_gain_field, fit_regional_steps, reject_outliers

COLUMN_COUNT = 8 + 3 * NODE_COUNT
"""Length of a row returned by `measure_levels`."""

_MAX_PULSE_FRAMES = 4
_MIN_PULSE_AMPLITUDE = 0.2 / 255
_MAX_BRIGHTNESS_RATIO = 1.5
"""A larger frame-to-frame brightness ratio is a flash or the last step of a fade to black."""
_MAX_GAIN = 1.5
_MIN_GLOBAL_FLICKER, _MAX_REGIONAL_FACTOR = 1 / 255, 10
"""abs(regional correction) <= _MAX_REGIONAL_FACTOR * (mean abs(global correction) - _MIN_GLOBAL_FLICKER)."""
_MARGIN_FACTOR = 6
"""A level may be moved outside its envelope by this multiple of the local mean pulse amplitude."""


class LevelCorrection(NamedTuple):
    global_transform: Pixels
    """(3, 4) affine map from RGB to stabilised RGB."""
    regional_gains: Pixels

    def apply_to(self, image: Pixels) -> Pixels:
        stabilized = np.asarray(cv2.transform(image, self.global_transform), np.float32)
        if self.regional_gains.any():
            apply_gain_field(self.regional_gains, stabilized)
        return stabilized


def measure_levels(correspondence: Correspondence, earlier: Pixels, later: Pixels) -> Pixels:
    """Return a row of both frames' global levels and the regional steps, given their aligned cell images."""
    correspondence = reject_outliers(correspondence, earlier, later)
    return np.r_[
        correspondence.compute_levels(earlier),
        correspondence.compute_levels(later),
        fit_regional_steps(correspondence, earlier, later).ravel(),
    ]


def compute_corrections(rows: Pixels) -> Iterator[LevelCorrection]:
    """Return one correction per frame. `rows[t]` is `measure_levels` of frames t - 1 and t, or NaN across a cut."""
    earlier, later, regional = np.split(rows, [4, 8], axis=1)
    min_luma, max_luma = np.sort([earlier[:, 0], later[:, 0]], axis=0)
    transforms, regional_gains = np.tile(np.eye(3, 4, dtype=np.float32), (len(rows), 1, 1)), np.zeros_like(regional)
    for start, stop in find_runs(max_luma < _MAX_BRIGHTNESS_RATIO * min_luma):
        frame_levels = np.r_[earlier[start : start + 1], later[start:stop]]
        change = _compute_level_offsets(later[start:stop] - earlier[start:stop])
        gain = (1 + change[:, 3] / (frame_levels[:, 3] + 1e-3)).clip(1 / _MAX_GAIN, _MAX_GAIN)[:, None]
        mean = convert_delta_to_rgb(frame_levels[None, :, :3] - np.array([0, 0.5, 0.5], np.float32))[0]
        transforms[start - 1 : stop] *= gain[..., None]
        transforms[start - 1 : stop, :, 3] = convert_delta_to_rgb(change[None, :, :3])[0] + (1 - gain) * mean
        # Without global flicker, a regional change is scene content.
        flicker = uniform_filter1d(np.abs(change[:, :3]).max(axis=1, keepdims=True), 2 * RADIUS_FRAMES + 1, 0)
        max_gain = _MAX_REGIONAL_FACTOR * (flicker - _MIN_GLOBAL_FLICKER).clip(0)
        regional_gains[start - 1 : stop] = _compute_level_offsets(regional[start:stop]).clip(-max_gain, max_gain)
    return map(LevelCorrection, transforms, regional_gains, strict=False)


def _compute_level_offsets(level_steps: Pixels) -> Pixels:
    """Return the (T, N) offsets that stabilise each frame's levels, given the (T - 1, N) `level_steps`."""
    levels = np.r_[np.zeros((1, level_steps.shape[1])), np.cumsum(level_steps, 0, float)]
    return (_smooth_levels(levels) - levels).astype(np.float32)


def _smooth_levels(levels: np.ndarray) -> np.ndarray:
    """Move (T, N) `levels` towards their trend, limited by the amplitude of short pulses near each frame."""
    padded = np.pad(levels, ((_MAX_PULSE_FRAMES,) * 2, (0, 0)), "edge")
    lower_envelope, upper_envelope = (
        envelope(padded, (_MAX_PULSE_FRAMES + 1, 1))[_MAX_PULSE_FRAMES:-_MAX_PULSE_FRAMES]
        for envelope in (grey_opening, grey_closing)
    )
    mean_amplitude, max_amplitude = (
        window_filter(upper_envelope - lower_envelope, 2 * RADIUS_FRAMES + 1, 0)
        for window_filter in (uniform_filter1d, maximum_filter1d)
    )
    margin = np.minimum(_MARGIN_FACTOR * (mean_amplitude - _MIN_PULSE_AMPLITUDE).clip(0), max_amplitude)
    # The first pass removes the pulses, which would otherwise bias the trend around them.
    return _fit_trend(_fit_trend(levels).clip(lower_envelope, upper_envelope)).clip(
        lower_envelope - margin, upper_envelope + margin
    )


def _fit_trend(levels: np.ndarray) -> np.ndarray:
    """Return a weighted local linear fit. Unlike a moving average, it is unbiased for a fade at the ends of a shot."""
    weights, offsets = np.r_[TEMPORAL_WEIGHTS[::-1], 1, TEMPORAL_WEIGHTS], np.arange(-RADIUS_FRAMES, RADIUS_FRAMES + 1)

    def compute_moment(values: np.ndarray, order: int) -> np.ndarray:
        return correlate1d(values, weights * offsets**order, axis=0, mode="constant")

    count, first, second = (compute_moment(np.ones((len(levels), 1)), order) for order in range(3))
    return (second * compute_moment(levels, 0) - first * compute_moment(levels, 1)) / (count * second - first**2)
