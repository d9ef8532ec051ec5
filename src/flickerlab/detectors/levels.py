"""Mean Y, Cb and Cr, and their steps along the flow, for the whole frame and for each region of a 3x3 grid."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from flickerlab.detectors.base import PairSequence, make_detector_extractor
from flickerlab.features.batch import PairBatch
from flickerlab.features.extractor import Features, Rows
from flickerlab.features.residual import get_residuals
from flickerlab.ops.primitives import compute_mean, resize_planes

GRID = 3
_REGION_COUNT = GRID**2
_MIN_VALID_FRACTION = 0.2
_CELLS_PER_INDEPENDENT_SAMPLE = 4


def average_regions(planes: Tensor, valid: Tensor) -> Tensor:
    """Return (T, C, GRID, GRID): each region's mean of `planes` x `valid`."""
    return resize_planes(planes * valid, (GRID, GRID))


def _extract_levels(batch: PairBatch) -> Features:
    residuals = get_residuals(batch)
    output, anchor, valid = residuals.output, residuals.anchor, residuals.valid
    squared_error = (output.residual - anchor.residual).square_()
    return {
        "cell_count": valid.new_full((len(valid),), valid[0].numel()),
        "gain": residuals.gain,
        "output_means": compute_mean(output.first),
        "anchor_means": compute_mean(anchor.first),
        "valid": resize_planes(valid, (GRID, GRID)),
        "brightness": average_regions(output.first[:, :1], valid),
        "output_steps": average_regions(output.residual, valid),
        "anchor_steps": average_regions(anchor.residual, valid),
        "squared_error": average_regions(torch.stack([squared_error[:, 0], squared_error[:, 1:].sum(1)], 1), valid),
    }


EXTRACTOR = make_detector_extractor(
    "levels",
    _extract_levels,
    {
        "cell_count": (),
        **dict.fromkeys(("gain", "output_means", "anchor_means"), (3,)),
        **dict.fromkeys(("valid", "brightness"), (1, _REGION_COUNT)),
        **dict.fromkeys(("output_steps", "anchor_steps"), (3, _REGION_COUNT)),
        "squared_error": (2, _REGION_COUNT),
    },
)


@dataclass(frozen=True)
class Levels:
    """Arrays are (pairs, 1 + regions, planes) in 8-bit levels. Region 0 is the whole frame."""

    brightness: Rows
    output_steps: Rows
    anchor_steps: Rows
    """Both are 0 where too little flow is valid."""
    error: Rows
    """The standard error of the difference between the two steps."""
    gain: Rows
    output_means: Rows
    anchor_means: Rows
    """(pairs, planes), of each pair's whole first frame."""

    @classmethod
    def from_sequence(cls, sequence: PairSequence) -> Levels | None:
        if not (table := sequence.get_table(EXTRACTOR)):
            return None

        def get_regions(column: str) -> Rows:
            regions = np.nan_to_num(table[column]).swapaxes(1, 2)
            return np.concatenate([regions.mean(axis=1, keepdims=True), regions], axis=1)

        valid = get_regions("valid")
        brightness, output_steps, anchor_steps, squared_error = (
            np.where(valid > _MIN_VALID_FRACTION, get_regions(column) / np.maximum(valid, _MIN_VALID_FRACTION), 0)
            for column in ("brightness", "output_steps", "anchor_steps", "squared_error")
        )
        area_fractions = 1 / np.array([1, *[_REGION_COUNT] * _REGION_COUNT])[:, None]
        valid_cells = np.nan_to_num(table["cell_count"])[:, None, None] * area_fractions * valid
        error = np.sqrt(squared_error[..., [0, 1, 1]].clip(0) / (valid_cells / _CELLS_PER_INDEPENDENT_SAMPLE + 1))
        gain = np.nan_to_num(table["gain"], nan=1)[:, None]
        return cls(brightness, output_steps, anchor_steps, error, gain, table["output_means"], table["anchor_means"])
