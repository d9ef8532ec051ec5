"""Spatially uneven flicker, as on old film, modelled as a smooth gain field on a coarse grid of nodes."""

from dataclasses import replace
from functools import lru_cache

import cv2
import numpy as np

from flickerlab.ops.image import Pixels
from flickerlab.restore.deflickering.correspondence import Correspondence, convert_delta_to_rgb, expand_level_step

_NODES_PER_SIDE = 4
NODE_COUNT = _NODES_PER_SIDE**2
"""The node grid spans the frame from edge to edge."""

_LUMA_OFFSET = 0.05
_RIDGE_WEIGHT = 0.02
_OUTLIER_SCALE, _MIN_RESIDUAL_SCALE = 8, 1 / 255


def reject_outliers(correspondence: Correspondence, earlier: Pixels, later: Pixels) -> Correspondence:
    """Down-weight cells that deviate from the global change, so that a blinking light affects no other region."""
    valid_mask, reweighted = correspondence.valid > 0.5, correspondence
    for _ in range(2 * bool(valid_mask.any())):
        residual = np.abs(_subtract_global_change(reweighted, earlier, later)[..., 0])
        scale = _OUTLIER_SCALE * (float(np.median(residual[valid_mask])) + _MIN_RESIDUAL_SCALE)
        reweighted = replace(
            correspondence, valid=correspondence.valid * np.square((1 - np.square(residual / scale)).clip(0))
        )
    return reweighted


def fit_regional_steps(correspondence: Correspondence, earlier: Pixels, later: Pixels) -> Pixels:
    """Return the (NODE_COUNT, 3) YCrCb change per unit of luma that the global change does not explain."""
    row_weights, column_weights = map(_compute_node_weights, correspondence.valid.shape)
    luma = (earlier[..., 0] + later[..., 0]) / 2 + _LUMA_OFFSET
    design = np.einsum("yi,xj,yx->yxij", row_weights, column_weights, luma).reshape(-1, NODE_COUNT)
    weighted = design.T * correspondence.valid.ravel()
    # Ridge regularisation: a node with few valid cells follows the global change.
    ridge = _RIDGE_WEIGHT * np.square(design).sum() / NODE_COUNT * np.eye(NODE_COUNT, dtype=np.float32)
    residuals = _subtract_global_change(correspondence, earlier, later).reshape(-1, 3)
    return np.linalg.solve(weighted @ design + ridge, weighted @ residuals)


def apply_gain_field(change: Pixels, image: Pixels) -> None:
    """Add `change`, in the layout of `fit_regional_steps`, to the RGB `image` in place."""
    row_weights, column_weights = map(_compute_node_weights, image.shape[:2])
    rows = column_weights @ convert_delta_to_rgb(change.reshape(_NODES_PER_SIDE, _NODES_PER_SIDE, 3))
    field = (row_weights @ rows.reshape(_NODES_PER_SIDE, -1)).reshape(image.shape)
    image += field * cv2.cvtColor(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) + _LUMA_OFFSET, cv2.COLOR_GRAY2RGB)


def _subtract_global_change(correspondence: Correspondence, earlier: Pixels, later: Pixels) -> Pixels:
    before = correspondence.compute_levels(earlier)
    return later - earlier - expand_level_step(correspondence.compute_levels(later) - before, before, earlier)


@lru_cache(maxsize=4)
def _compute_node_weights(length: int) -> Pixels:
    """Return the (length, _NODES_PER_SIDE) linear interpolation weights along one axis."""
    coordinates = (np.arange(length) + 0.5) / length * (_NODES_PER_SIDE - 1)
    return (1 - np.abs(coordinates[:, None] - np.arange(_NODES_PER_SIDE))).clip(0).astype(np.float32)
