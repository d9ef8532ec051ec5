"""VGG16's five blocks and the LPIPS distance on their outputs, in torch, for any device."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

LAYER_NAMES = ("conv1_2", "conv2_2", "conv3_3", "conv4_3", "conv5_3")
NORM_EPSILON = 1e-10
_DEFAULT_TILE_SIDES = (1024, 512, 256, 256, 256)

ConvolutionWeights = tuple[NDArray[np.float32], NDArray[np.float32]]
"""The (O, C, 3, 3) weight and the (O,) bias."""


class Backbone(Protocol):
    """Runs one VGG block on one tile of an image pair."""

    device: torch.device
    dtype: torch.dtype
    tile_sides: Sequence[int]
    """For each block, the fastest tile side on this hardware, in that block's cells."""

    def run_block(self, block: int, pair: Tensor, crop: tuple[slice, slice], distance: Tensor, pooled: Tensor) -> None:
        """Run the (2, C, H, W) `pair` through `block`, and write the results for the (rows, columns) in `crop`.

        `distance` (h, w) receives the weighted squared difference of the two channel-normalised outputs.
        `pooled` (2, C', h // 2, w // 2) receives the max-pooled outputs.
        """


def normalize_channels(features: Tensor) -> Tensor:
    return features * (torch.linalg.vector_norm(features, dim=1, keepdim=True) + NORM_EPSILON).reciprocal()


class TorchBackbone:
    """Convolutions in `dtype`, channels-last. The distance is always computed in float32."""

    tile_sides: Sequence[int] = _DEFAULT_TILE_SIDES
    half_tile_sides: Sequence[int] = _DEFAULT_TILE_SIDES

    def __init__(
        self,
        blocks: Sequence[Sequence[ConvolutionWeights]],
        channel_weights: Sequence[NDArray[np.float32]],
        device: torch.device,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self.device, self.dtype = device, dtype
        if dtype == torch.float16:
            self.tile_sides = self.half_tile_sides

        def to_tensor(values: NDArray[np.float32]) -> Tensor:
            return torch.tensor(values, device=device, dtype=dtype)

        self._blocks = [
            [
                (to_tensor(weight).contiguous(memory_format=torch.channels_last), to_tensor(bias))
                for weight, bias in block
            ]
            for block in blocks
        ]
        self._channel_weights = [torch.tensor(weights, device=device) for weights in channel_weights]

    def run_block(self, block: int, pair: Tensor, crop: tuple[slice, slice], distance: Tensor, pooled: Tensor) -> None:
        features = pair.to(self.dtype).contiguous(memory_format=torch.channels_last)
        for weight, bias in self._blocks[block]:
            features = functional.conv2d(features, weight, bias, padding=1).relu_()
        features = features.contiguous(memory_format=torch.channels_last)
        self.compute_distance_and_pool(features[:, :, *crop], self._channel_weights[block], distance, pooled)

    def compute_distance_and_pool(self, features: Tensor, weights: Tensor, distance: Tensor, pooled: Tensor) -> None:
        """Write `distance` and `pooled` from a block's (2, C, h, w) output `features`."""
        normalized = normalize_channels(features.float())
        distance.copy_((normalized[0] - normalized[1]).square_().mul_(weights[:, None, None]).sum(0))
        if pooled.numel():
            pooled.copy_(functional.max_pool2d(features, 2))
