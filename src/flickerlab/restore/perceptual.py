"""Differentiable LPIPS VGG16 features. The metrics use a separate tiled, inference-only implementation for speed."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from flickerlab.errors import UsageError
from flickerlab.networks import catalog
from flickerlab.networks.convolution import FrozenConvolution
from flickerlab.networks.lpips import load_weights, normalize_lpips_input
from flickerlab.networks.vgg import normalize_channels


class LpipsFeatures(nn.Module):
    """Maps (..., 3, H, W) images in 0..1 to a list of VGG16 feature maps, each half the size of the previous.

    The features are scaled so that LPIPS is their squared difference, summed over channels, averaged over pixels and
    summed over blocks. The weights are frozen and excluded from `state_dict`.

    Args:
        blocks: Number of VGG16 blocks, from 1 to 5. Images must be at least `2 ** (blocks - 1)` pixels per side.

    Raises:
        UsageError: `blocks` is out of range.
        WeightsError: The VGG16 weights are missing or fail their checksum.

    Example:
        >>> [tuple(features.shape) for features in LpipsFeatures(2)(torch.rand(1, 3, 16, 16))]
        [(1, 64, 16, 16), (1, 128, 8, 8)]
    """

    def __init__(self, blocks: int = 5) -> None:
        super().__init__()
        if not 1 <= blocks <= len(catalog.VGG16_CONVOLUTIONS):
            raise UsageError(f"blocks must be from 1 to {len(catalog.VGG16_CONVOLUTIONS)}, got {blocks}.")
        convolutions, channel_weights, _ = load_weights()
        self.blocks = nn.ModuleList()
        for block, layers in enumerate(convolutions[:blocks]):
            self.blocks.append(nn.Sequential(*(FrozenConvolution(*map(torch.tensor, layer)) for layer in layers)))
            scales = torch.tensor(channel_weights[block][:, None, None] ** 0.5)
            self.register_buffer(f"channels{block}", scales, persistent=False)

    def forward(self, images: Tensor) -> list[Tensor]:
        if min(images.shape[-2:]) < (min_side := 2 ** (len(self.blocks) - 1)):
            raise UsageError(f"images must be at least {min_side} px per side, got {tuple(images.shape[-2:])}.")
        features = normalize_lpips_input(images.reshape(-1, *images.shape[-3:]))
        features, block_features = features.contiguous(memory_format=torch.channels_last), []
        for block, layers in enumerate(self.blocks):
            features = layers(functional.max_pool2d(features, 2) if block else features)
            normalized = normalize_channels(ensure_float32_precision(features)) * self.get_buffer(f"channels{block}")
            block_features.append(normalized.reshape(*images.shape[:-3], *normalized.shape[1:]))
        return block_features

    def compute_distances(self, first: Tensor, second: Tensor) -> list[Tensor]:
        """Return the (..., 1, h, w) squared feature distance for each block."""
        return [(a - b).square().sum(-3, keepdim=True) for a, b in zip(self(first), self(second), strict=True)]


def ensure_float32_precision(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))
