"""Guidance from the inconsistency map: per-pixel gains, log magnitudes, and per-frame complexity."""

from math import ceil, log, pi, tau

import cv2
import numpy as np

from flickerlab.features.batch import FramePair
from flickerlab.ops.image import Pixels, blur_gaussian, get_bounds

CUTOFF_CYCLES_PER_PIXEL = 0.05
"""Cutoff frequency of the Gaussian low-pass filter."""
MIN_RANGE_PIXELS = 0.1
"""Lower bound of the min-max normalisation range, so that a negligible error is not scaled to full contrast."""
DIRECTION_BINS = 30
MIN_FLOW_PIXELS = 0.001
MIN_CHANGE_LEVELS = 0.1
"""Offset added before the logarithm, in 8-bit levels."""
_SIGMA_PIXELS = 1 / (2 * pi * CUTOFF_CYCLES_PER_PIXEL)
_KERNEL_RADIUS_PIXELS = ceil(4 * _SIGMA_PIXELS)
_STRIP_PIXELS = 1 << 18

Bands = tuple[Pixels, Pixels]


def split_frequency_bands(image: Pixels) -> Bands:
    """Return the (high-pass, low-pass) bands of `image`."""
    # A Gaussian frequency response equals a spatial Gaussian blur, which is cheaper than an FFT.
    coarse = blur_gaussian(image, _SIGMA_PIXELS)
    return image - coarse, coarse


def compute_gains(bands: Bands) -> tuple[Pixels, Pixels]:
    """Return the (fine, coarse) per-pixel gains in [1, 2] that multiply each branch's input frame."""
    fine, coarse = bands
    return _compute_gain(np.abs(fine)), _compute_gain(coarse)


def compute_log_magnitudes(bands: Bands, pair: FramePair) -> list[float]:
    """Return six log mean magnitudes: the fine and coarse bands of three signals.

    The signals are the inconsistency map; the output's frame difference minus the reference's, because optical flow is
    insensitive to brightness changes; and the reference's frame difference, which masks both. These features are not in
    the paper, where min-max normalisation discards the map's magnitude.
    """
    frame, changes = get_bounds(pair.first.compared[0]), np.zeros(4)
    # Process in strips, because whole float32 frames exceed the CPU cache.
    for strip in frame.split_bands(_STRIP_PIXELS):
        context = strip.expand_by(_KERNEL_RADIUS_PIXELS).clip_to(frame)
        output, reference = (
            np.subtract(later.get_rgb8()[context.slices], earlier.get_rgb8()[context.slices], dtype=np.float32)
            for earlier, later in zip(pair.first.compared, pair.second.compared, strict=True)
        )
        change_bands = (*split_frequency_bands(output - reference), *split_frequency_bands(reference))
        changes += [cv2.norm(band[strip.to_local(context).slices], cv2.NORM_L1) for band in change_bands]
    lengths = [log(cv2.norm(band, cv2.NORM_L1) / frame.area + MIN_FLOW_PIXELS) for band in bands]
    return [*lengths, *(log(total / (3 * frame.area) + MIN_CHANGE_LEVELS) for total in changes)]


def compute_complexity(difference: Pixels, inconsistency: Pixels) -> float:
    """Return `(std(flow difference lengths) + std(normalised histogram of its directions)) / 2`."""
    flow_x, flow_y = cv2.split(difference)
    direction_bins = np.arctan2(flow_y, flow_x)[inconsistency > MIN_FLOW_PIXELS] * np.float32(DIRECTION_BINS / tau)
    # arctan2 spans [-pi, pi], so offset the signed bins by one period, count two periods, and sum them.
    counts = np.bincount(
        np.floor(direction_bins, out=direction_bins).astype(np.int8) + DIRECTION_BINS, minlength=2 * DIRECTION_BINS
    )
    fractions = counts.reshape(2, DIRECTION_BINS).sum(axis=0) / max(1, direction_bins.size)
    return float(cv2.meanStdDev(inconsistency)[1].item() + fractions.std()) / 2


def _compute_gain(component: Pixels) -> Pixels:
    low, high = component.min(), component.max()
    return 1 + (component - low) / max(high - low, np.float32(MIN_RANGE_PIXELS))
