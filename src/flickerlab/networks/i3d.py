"""The inflated Inception network of Carreira and Zisserman (2017), trained on Kinetics-400: FVD's features."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from flickerlab.networks import catalog
from flickerlab.networks.device import lock_device
from flickerlab.networks.i3d_layout import LOGITS_KEYS, PARAMETER_NAMES, STAGES, STEM, UNITS
from flickerlab.networks.weights import LoadedWeights
from flickerlab.ops.image import Pixels

I3D_FRAME_COUNT, I3D_SIDE_PIXELS, I3D_CLASS_COUNT = 16, 224, 400
"""The frame count and frame side of an FVD clip, and the number of logits."""

_BATCH_NORM_EPSILON = 1e-3
"""DeepMind's value. VideoGPT's port uses 1e-5."""
_STAGE_POOLS = (((1, 3, 3), (1, 2, 2)), ((3, 3, 3), (2, 2, 2)), ((2, 2, 2), (2, 2, 2)))


class I3d:
    def __init__(self, weights: LoadedWeights, device: torch.device) -> None:
        self.protocol = {"weights": weights.sha256}
        self._device = device
        tensors = {key: torch.tensor(tensor, device=device) for key, tensor in weights.tensors.items()}
        self._units = {unit: _fuse_batch_norm(tensors, unit) for unit in UNITS}
        self._classifier = tensors[LOGITS_KEYS[0]].flatten(1), tensors[LOGITS_KEYS[1]]

    @classmethod
    def load(cls, device: torch.device) -> I3d:
        return cls(catalog.I3D.load(), device)

    @torch.inference_mode()
    def compute_logits(self, frames: Sequence[Pixels]) -> NDArray[np.float32]:
        """Return the (400,) logits of nine or more (224, 224, 3) `frames` in [0, 1]."""
        clip = torch.from_numpy(np.stack(frames))
        with lock_device(self._device):
            x = (clip.to(self._device) * 2 - 1)[None].permute(0, 4, 1, 2, 3)
            x = self._apply_unit(
                STEM[0], functional.pad(x, _compute_same_padding(x, (7, 7, 7), (2, 2, 2))), stride=2, padding=0
            )
            x = self._apply_unit(STEM[2], self._apply_unit(STEM[1], _apply_max_pool(x, *_STAGE_POOLS[0])))
            for stage, pool in zip(STAGES, _STAGE_POOLS, strict=True):
                x = _apply_max_pool(x, *pool)
                for block in stage:
                    x = self._apply_inception_block(block, x)
            # The original first averages adjacent time steps, so the first and last have half weight.
            steps = x[0].mean((2, 3))
            features = (steps[:, 1:] + steps[:, :-1]).mean(1) / 2
            return functional.linear(features, *self._classifier).cpu().numpy()

    def _apply_unit(self, name: str, x: Tensor, stride: int = 1, padding: int | str = "same") -> Tensor:
        return functional.conv3d(x, *self._units[name], stride, padding).relu_()

    def _apply_inception_block(self, block: str, x: Tensor) -> Tensor:
        branches = [
            self._apply_unit(f"{block}.b0", x),
            self._apply_unit(f"{block}.b1b", self._apply_unit(f"{block}.b1a", x)),
            self._apply_unit(f"{block}.b2b", self._apply_unit(f"{block}.b2a", x)),
            self._apply_unit(f"{block}.b3b", _apply_max_pool(x, (3, 3, 3), (1, 1, 1))),
        ]
        return torch.cat(branches, dim=1)


def _fuse_batch_norm(tensors: Mapping[str, Tensor], unit: str) -> tuple[Tensor, Tensor]:
    weight, bias, mean, variance = (tensors[f"{unit}.{part}"] for part in PARAMETER_NAMES)
    scale = (variance + _BATCH_NORM_EPSILON).rsqrt()
    return (weight * scale.view(-1, 1, 1, 1, 1)).contiguous(memory_format=torch.channels_last_3d), bias - mean * scale


def _compute_same_padding(x: Tensor, kernel: Sequence[int], stride: Sequence[int]) -> list[int]:
    """Return TensorFlow's "SAME" padding (any odd element at the end), last axis first as `pad` expects."""
    padding: list[int] = []
    for size, extent, step in zip(x.shape[2:], kernel, stride, strict=True):
        total = max(extent - (size % step or step), 0)
        padding[:0] = total // 2, total - total // 2
    return padding


def _apply_max_pool(x: Tensor, kernel: Sequence[int], stride: Sequence[int]) -> Tensor:
    """Max-pool one axis at a time, which avoids `max_pool3d`'s index tensor. Zero padding is neutral after a ReLU."""
    x = functional.pad(x, _compute_same_padding(x, kernel, stride))
    for axis, extent, step in zip((2, 3, 4), kernel, stride, strict=True):
        x, *others = x.unfold(axis, extent, step).unbind(-1)
        for other in others:
            x = torch.maximum(x, other)
    return x
