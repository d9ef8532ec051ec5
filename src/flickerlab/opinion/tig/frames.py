"""Feature extraction for one frame, from the frame pair that ends at it."""

import os
from collections.abc import Callable, Collection
from functools import lru_cache
from math import prod
from typing import Any, Literal

import numpy as np
import torch
from torch import nn

from flickerlab.features.batch import FramePair
from flickerlab.features.farneback import get_flow_difference, get_inconsistency_map
from flickerlab.networks.device import lock_device
from flickerlab.networks.weights import WEIGHTS_DIRECTORY_VARIABLE
from flickerlab.opinion.tig.coarse import TOKEN_SHAPE, CoarseBranch
from flickerlab.opinion.tig.fine import FineBranch, select_crops
from flickerlab.opinion.tig.guidance import (
    compute_complexity,
    compute_gains,
    compute_log_magnitudes,
    split_frequency_bands,
)
from flickerlab.ops.image import Pixels, get_bounds

FeatureGroup = Literal["complexity", "magnitudes", "fine", "coarse", "tokens"]
FEATURE_WIDTHS: dict[FeatureGroup, int] = {
    "complexity": 1,
    "magnitudes": 6,
    "fine": 4096,
    "coarse": 1536,
    "tokens": prod(TOKEN_SHAPE),
}


class FrameFeatureExtractor:
    def __init__(
        self, groups: Collection[FeatureGroup], highlight: bool, device: torch.device, deformable: nn.ModuleList | None
    ) -> None:
        """Load the backbones that `groups` require, so that missing weights raise before extraction starts."""
        self._highlight, self._device, self._deformable = highlight, device, deformable
        self._fine = get_fine_branch(device) if "fine" in groups else None
        self._coarse = get_coarse_branch(device) if {"coarse", "tokens"} & set(groups) else None

    @torch.no_grad()
    def read(self, groups: list[FeatureGroup], pair: FramePair) -> Pixels:
        """Return the features of `groups` for `pair`, concatenated into one row."""
        inconsistency, frame = get_inconsistency_map(pair), pair.second.compared[0]
        bands = split_frequency_bands(inconsistency)
        features = {"complexity": torch.tensor([compute_complexity(get_flow_difference(pair), inconsistency)])}
        if "magnitudes" in groups:
            features["magnitudes"] = torch.tensor(compute_log_magnitudes(bands, pair))
        fine_gain, coarse_gain = compute_gains(bands) if self._highlight else (np.ones_like(inconsistency),) * 2
        rgb = frame.read_rgb()
        if self._fine and "fine" in groups:
            images = [rgb[box.slices] * fine_gain[*box.slices, None] for box in select_crops(get_bounds(frame))]
            with lock_device(self._device):
                features["fine"] = self._fine(images).cpu()
        if self._coarse and {"coarse", "tokens"} & set(groups):
            image = rgb * coarse_gain[..., None]
            with lock_device(self._device):
                features["tokens"] = (tokens := self._coarse.compute_tokens(image)).cpu()
                if "coarse" in groups and self._deformable:
                    features["coarse"] = self._coarse.compute_deformable_features(self._deformable, tokens).cpu()
                elif "coarse" in groups:
                    features["coarse"] = self._coarse.compute_features(tokens).cpu()
        return torch.cat([features[group].flatten() for group in groups]).numpy()


def get_fine_branch(device: torch.device) -> FineBranch:
    return _load_branch(FineBranch, device, os.environ.get(WEIGHTS_DIRECTORY_VARIABLE))


def get_coarse_branch(device: torch.device) -> CoarseBranch:
    return _load_branch(CoarseBranch, device, os.environ.get(WEIGHTS_DIRECTORY_VARIABLE))


@lru_cache(maxsize=2)
def _load_branch(
    branch_class: Callable[[torch.device], Any], device: torch.device, weights_directory: str | None
) -> Any:
    """Cache each branch across calls, for programs that score many clips. `weights_directory` is only a cache key."""
    return branch_class(device)
