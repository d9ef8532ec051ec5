"""LPIPS v0.1 on AlexNet (Zhang et al., 2018). Features are extracted once per image and reused across comparisons."""

import torch
from torch import Tensor
from torch.nn import functional

from flickerlab.networks import catalog
from flickerlab.networks.convolution import Convolution
from flickerlab.networks.device import lock_device
from flickerlab.networks.lpips import normalize_lpips_input
from flickerlab.networks.vgg import normalize_channels

_POOLED_BEFORE = (True, True, False, False)
"""Whether max-pooling precedes each convolution after the first."""


class AlexLpips:
    def __init__(self, device: torch.device) -> None:
        alexnet, linear = catalog.ALEXNET.load(), catalog.LPIPS_ALEX.load()
        tensors = [torch.tensor(tensor, device=device) for tensor in alexnet.tensors.values()]
        self._first_layer = tensors[0].contiguous(memory_format=torch.channels_last), tensors[1]
        self._layers = [Convolution(*layer, relu=True) for layer in zip(tensors[2::2], tensors[3::2], strict=True)]
        self._channel_weights = [torch.tensor(tensor, device=device).ravel() for tensor in linear.tensors.values()]
        self._device = device
        hashes = {catalog.ALEXNET.name: alexnet.sha256, catalog.LPIPS_ALEX.name: linear.sha256}
        self.protocol = {"version": "0.1", "weights": hashes}

    @torch.inference_mode()
    def extract_features(self, image: Tensor) -> list[Tensor]:
        """Return the five channel-normalised (1, C, h, w) feature maps of a (3, H, W) `image` in [0, 1]."""
        with lock_device(self._device):
            batch = normalize_lpips_input(image.to(self._device))[None]
            features = functional.conv2d(batch, *self._first_layer, stride=4, padding=2).relu_()
            feature_maps = [normalize_channels(features)]
            for is_pooled, layer in zip(_POOLED_BEFORE, self._layers, strict=True):
                features = layer(functional.max_pool2d(features, 3, 2) if is_pooled else features)
                feature_maps.append(normalize_channels(features))
        return feature_maps

    @torch.inference_mode()
    def compute_distance(self, first: list[Tensor], second: list[Tensor]) -> float:
        layers = zip(first, second, self._channel_weights, strict=True)
        return sum(((a - b).square_()[0].permute(1, 2, 0) @ weights).mean().item() for a, b, weights in layers)
