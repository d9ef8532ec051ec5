"""Stabilises global and local brightness and colour relative to a source clip.

The output may keep any fraction of the source's frame-to-frame change. Only the remainder, the excess change, is
flicker. Each frame is corrected towards the weighted mean of its neighbours along the flow, using only the excess
change. Fades are therefore preserved, flicker that the model removed is not reintroduced, and no image content is
copied between frames.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from flickerlab.detectors.base import compute_excess_change
from flickerlab.ops.image import Pixels, blur_gaussian
from flickerlab.restore.deflickering.correspondence import Correspondence, expand_level_step, sample_bicubic

RADIUS_FRAMES = 12
"""Radius of the temporal smoothing window."""
TEMPORAL_WEIGHTS = np.cos(np.arange(1, RADIUS_FRAMES + 1) * np.pi / (2 * RADIUS_FRAMES + 2)) ** 2
_SOURCE_CHANGE_TOLERANCE = 1.1
"""The output may change by this multiple of the source's change before the rest counts as excess."""
_MIN_LUMA = 0.03
_SMOOTHING_SIGMA_CELLS, _FILL_SIGMA_CELLS = 0.7, 4
"""Gaussian sigmas that smooth the valid cells and fill in the invalid ones."""
_FILL_WEIGHT = 0.1
_MAX_ILLUMINATION_RATIO = 2


@dataclass(frozen=True)
class CoarseStep:
    """The excess change between two consecutive frames, and the (h, w, 2) sample positions in each direction."""

    excess: Pixels
    """(h, w, 3) YCrCb change, on the later frame's cell grid."""
    to_earlier: Pixels
    to_later: Pixels

    @classmethod
    def from_correspondence(
        cls, correspondence: Correspondence, output: tuple[Pixels, Pixels], source: tuple[Pixels, Pixels]
    ) -> CoarseStep:
        """`output` and `source` are (earlier, later) cell images, with the earlier warped onto the later."""
        # The output's offset from its source, such as added contrast or colour, scales with the illumination.
        illumination_ratio = blur_gaussian(source[1][..., 0], 2) / np.maximum(
            blur_gaussian(source[0][..., 0], 2), _MIN_LUMA
        )
        expected = source[1] + (output[0] - source[0]) * illumination_ratio.clip(0, _MAX_ILLUMINATION_RATIO)[..., None]
        earlier_levels = correspondence.compute_levels(output[0])
        output_step, source_step = (
            correspondence.compute_levels(output[1]) - earlier_levels,
            correspondence.compute_levels(expected) - earlier_levels,
        )

        expand_step = partial(expand_level_step, levels=earlier_levels, cells=output[0])

        def smooth_valid_cells(change: Pixels) -> np.ndarray:
            masked_change, valid = change * correspondence.valid[..., None], correspondence.valid[..., None]
            smoothed, filled = (
                (blur_gaussian(masked_change, sigma), blur_gaussian(valid, sigma)[..., None])
                for sigma in (_SMOOTHING_SIGMA_CELLS, _FILL_SIGMA_CELLS)
            )
            return (smoothed[0] + _FILL_WEIGHT * filled[0]) / (smoothed[1] + _FILL_WEIGHT * filled[1] + 1e-3)

        # Global and local changes are evaluated separately. Otherwise a change in one would mask flicker in the other.
        output_residual = smooth_valid_cells(output[1] - output[0] - expand_step(output_step))
        source_residual = smooth_valid_cells(expected - output[0] - expand_step(source_step))
        excess = expand_step(
            compute_excess_change(output_step, _SOURCE_CHANGE_TOLERANCE * source_step)
        ) + compute_excess_change(output_residual, _SOURCE_CHANGE_TOLERANCE * source_residual)
        identity_grid = np.dstack(
            np.meshgrid(*(np.arange(side, dtype=np.float32) for side in correspondence.valid.shape[::-1]))
        )
        # A sufficient approximation of the inverse flow at cell resolution.
        flow = correspondence.to_earlier - identity_grid
        return cls(excess, correspondence.to_earlier, identity_grid - sample_bicubic(flow, identity_grid - flow))


def compute_coarse_correction(before: Sequence[CoarseStep], after: Sequence[CoarseStep]) -> Pixels:
    """Return the (h, w, 3) YCrCb correction of the frame between the steps `before` and `after`, on its cell grid.

    Both sequences are ordered by increasing distance from the frame, and at least one must be non-empty.
    """
    past = future = np.zeros_like((before or after)[0].excess)
    # A step's weight is the sum of the weights of all frames beyond it.
    for step, weight in zip(reversed(before), np.cumsum(TEMPORAL_WEIGHTS[: len(before)][::-1]).tolist(), strict=True):
        past = sample_bicubic(past, step.to_earlier) - weight * step.excess
    for step, weight in zip(reversed(after), np.cumsum(TEMPORAL_WEIGHTS[: len(after)][::-1]).tolist(), strict=True):
        future = sample_bicubic(future + weight * step.excess, step.to_later)
    return (past + future) / float(1 + TEMPORAL_WEIGHTS[: len(before)].sum() + TEMPORAL_WEIGHTS[: len(after)].sum())
