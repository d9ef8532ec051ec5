"""Pretrained ResNet-50 and Swin-T as torchvision modules, with their shared input normalisation and pooling."""

import re
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flickerlab.networks.catalog import RESNET50, SWIN_T
from flickerlab.ops.image import Pixels

INPUT_SIZE_PIXELS = 224
_IMAGENET_MEAN, _IMAGENET_STD = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)
_SWIN_KEY_PATTERNS = (
    (r"^patch_embed\.proj", "features.0.0"),
    (r"^patch_embed\.norm", "features.0.2"),
    *((rf"^layers\.{stage}\.downsample", f"features.{2 * stage}") for stage in range(4)),
    *((rf"^layers\.{stage}\.blocks", f"features.{2 * stage + 1}") for stage in range(4)),
    (r"mlp\.fc1", "mlp.0"),
    (r"mlp\.fc2", "mlp.3"),
    (r"^head\.fc", "head"),
)
"""(timm key pattern, torchvision replacement) pairs."""


def load_resnet() -> Any:
    return _build_frozen_network(
        "resnet50", {name: torch.from_numpy(array) for name, array in RESNET50.load().tensors.items()}
    )


def load_swin() -> Any:
    state = {}
    for name, array in SWIN_T.load().tensors.items():
        for pattern, replacement in _SWIN_KEY_PATTERNS:
            name = re.sub(pattern, replacement, name)
        if not name.endswith("attn_mask"):
            state[name] = torch.from_numpy(array.ravel() if name.endswith("position_index") else array)
    return _build_frozen_network("swin_t", state)


def normalize_image(image: Pixels, device: torch.device) -> Tensor:
    """Convert an (H, W, 3) image in 0..1 to an ImageNet-normalised, channels-last (1, 3, H, W) tensor."""
    rows = image.reshape(len(image), -1)  # Broadcasting over a last axis of length 3 is slow in NumPy.
    rows = (rows - np.tile(_IMAGENET_MEAN, image.shape[1])) / np.tile(_IMAGENET_STD, image.shape[1])
    return torch.from_numpy(rows.reshape(1, *image.shape)).to(device).permute(0, 3, 1, 2)


def pool_mean_std(positions: Tensor) -> Tensor:
    """Pool (..., positions, C) to (..., 2C): the channel means, then the standard deviations."""
    variance, mean = torch.var_mean(positions, dim=-2, correction=0)
    # The epsilon keeps the gradient of sqrt finite at zero variance.
    return torch.cat([mean, (variance + 1e-12).sqrt()], dim=-1)


def _build_frozen_network(architecture: str, state: dict[str, Tensor]) -> Any:
    from torchvision.models import get_model  # Deferred: takes over 1 s, and cached features do not need it.

    with torch.device("meta"):
        network = get_model(architecture)
    network.load_state_dict(state, assign=True)
    return network.eval().requires_grad_(False)
