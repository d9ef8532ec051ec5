"""Stabilises fine detail by accumulating it along the source's flow, as in temporal anti-aliasing."""

from concurrent.futures import Executor
from dataclasses import dataclass

import cv2
import numpy as np
import torch
from torch import Tensor

from flickerlab.features.flow import FlowField
from flickerlab.features.frame_view import FrameView
from flickerlab.ops.box import Box
from flickerlab.ops.image import Pixels, blur_box, blur_gaussian
from flickerlab.ops.primitives import BAND_PIXELS
from flickerlab.restore.deflickering.correspondence import compute_sample_positions, sample_bicubic

_FULL_CONFIDENCE_RATIO, _ZERO_CONFIDENCE_RATIO = 1.5, 3.0
"""Ratios of the source's warp residual energy to its noise energy at which the confidence is 1 and 0."""
_ENERGY_EPSILON, _MIN_NOISE_ENERGY = (0.1 / 255) ** 2, (1 / 255) ** 2
_CLIPPING_MARGIN, _MAX_CLIPPING_FACTOR = 0.05, 2.5
"""Distance from black or white at which noise is clipped, and the maximum factor by which that lowers its energy."""
_MIN_FLOW_GAIN, _FULL_FLOW_GAIN = 1.1, 1.3
"""Factors by which the flow must reduce the source's residual energy to get weight above 0, and weight 1."""
_HALF_HISTORY_SPEED_PIXELS = 2.0
"""Per frame. Moving content is resampled at each step and degrades, so at this speed the history length is halved."""
_LOW_PASS_PIXELS = 33
"""Structures wider than this come from the current frame only, so that illumination changes never lag."""
_NEIGHBOURHOOD = np.ones((7, 7), np.uint8)


@dataclass(frozen=True)
class Reprojection:
    """The mapping to the previous frame, at the resolution at which the flow was estimated."""

    flow: Tensor
    to_earlier: Pixels
    confidence: Pixels
    """1 where the source changes only by its noise, and 0 where its content changes or is disoccluded."""

    @classmethod
    def from_flow(cls, motion: FlowField, earlier: FrameView, later: FrameView) -> Reprojection:
        before, after, bounds = (
            earlier.get_resized_luma(motion.size),
            later.get_resized_luma(motion.size),
            Box(0, 0, *motion.size),
        )
        # Flow that does not reduce the residual is fitted to noise, and would add jitter to static content.
        warped = sample_bicubic(before, compute_sample_positions(motion.flow, motion.size, bounds))
        static_energy, warped_energy = (
            _compute_residual_energy(blur_gaussian(after - previous, 0.8), 31) for previous in (before, warped)
        )
        flow_weight = (
            (static_energy / (warped_energy + _ENERGY_EPSILON) - _MIN_FLOW_GAIN) / (_FULL_FLOW_GAIN - _MIN_FLOW_GAIN)
        ).clip(0, 1)
        flow = motion.flow * torch.from_numpy(flow_weight)
        to_earlier = compute_sample_positions(flow, motion.size, bounds)
        energy = _compute_residual_energy(after - sample_bicubic(before, to_earlier), 3)
        noise = _estimate_noise_energy(energy, blur_box(after, 5))
        # Forward-backward consistency fails at occlusions but also in flat areas, so require a closer match there.
        energy[~motion.valid] *= 2
        return cls(
            flow,
            to_earlier,
            ((_ZERO_CONFIDENCE_RATIO - energy / noise) / (_ZERO_CONFIDENCE_RATIO - _FULL_CONFIDENCE_RATIO)).clip(0, 1),
        )


def _compute_residual_energy(change: Pixels, side: int) -> Pixels:
    """Return the mean square of the high-pass `change` in a `side` x `side` window, ignoring illumination changes."""
    return blur_box(np.square(change - blur_box(change, _LOW_PASS_PIXELS)), side)


def _estimate_noise_energy(energy: Pixels, luma: Pixels) -> float:
    """Return the median residual energy, ignoring noise-free pixels and limiting the bias from clipped ones."""
    noisy = energy > _ENERGY_EPSILON
    unclipped = noisy & (np.abs(luma - 0.5) < 0.5 - _CLIPPING_MARGIN)
    overall_median, unclipped_median = (
        float(np.median(energy[mask])) if mask.any() else 0 for mask in (noisy, unclipped)
    )
    return max(_MIN_NOISE_ENERGY, overall_median, min(unclipped_median, _MAX_CLIPPING_FACTOR * overall_median))


class DetailAccumulator:
    """A motion-compensated running mean of each pixel over at most `max_frames` previous frames."""

    def __init__(self, max_frames: float, pool: Executor) -> None:
        self._max_frames, self._pool = max_frames, pool
        self._image = np.zeros(0, np.float32)
        self._frame_counts: Pixels | None = None
        """Per-pixel number of accumulated frames, excluding the latest."""

    def add_frame(self, image: Pixels, reprojection: Reprojection | None) -> Pixels:
        """Return the stabilised `image`. If `reprojection` is None, as at a cut, the history is reset."""
        if reprojection is None:
            self._image, self._frame_counts = image, None
            return image
        previous_counts = (
            1 if self._frame_counts is None else 1 + sample_bicubic(self._frame_counts, reprojection.to_earlier).clip(0)
        )
        speed = blur_box(np.hypot(*reprojection.flow.numpy()), 9) * (image.shape[1] / reprojection.confidence.shape[1])
        max_counts = self._max_frames / (1 + (speed / _HALF_HISTORY_SPEED_PIXELS).clip(0, 1))
        self._frame_counts = frame_counts = reprojection.confidence * np.minimum(
            previous_counts, max_counts, dtype=np.float32
        )
        area = Box(0, 0, image.shape[1], image.shape[0])
        history_weights = np.asarray(
            cv2.resize(blur_gaussian(frame_counts / (frame_counts + 1), 0.7), area.size), np.float32
        )
        stabilized = np.empty_like(image)

        def blend_band(band: Box) -> None:
            box = band.expand_by(_LOW_PASS_PIXELS // 2).clip_to(area)
            history = sample_bicubic(self._image, compute_sample_positions(reprojection.flow, area.size, box))
            stabilized[band.slices] = _blend_history(image[box.slices], history, history_weights[box.slices])[
                band.to_local(box).slices
            ]

        list(self._pool.map(blend_band, area.split_bands(BAND_PIXELS)))
        self._image = stabilized
        return stabilized


def _blend_history(image: Pixels, history: Pixels, history_weight: Pixels) -> Pixels:
    def expand_channels(plane: Pixels) -> Pixels:
        return np.asarray(cv2.merge([plane] * 3), np.float32)  # NumPy is slow to broadcast over three channels.

    history_weights = expand_channels(history_weight)
    history -= blur_box(history_weights * (history - image), _LOW_PASS_PIXELS) / expand_channels(
        blur_box(history_weight, _LOW_PASS_PIXELS) + 0.01
    )
    # Clamp the history to the range of the current neighbourhood, to prevent ghosting.
    np.maximum(history, cv2.erode(image, _NEIGHBOURHOOD), out=history)
    np.minimum(history, cv2.dilate(image, _NEIGHBOURHOOD), out=history)
    return image + history_weights * (history - image)
