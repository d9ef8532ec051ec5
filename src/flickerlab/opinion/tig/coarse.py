"""The coarse branch: Swin-T on the whole frame at 224x224, split at the first deformable block."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from flickerlab.opinion.tig.backbones import INPUT_SIZE_PIXELS, load_swin, normalize_image, pool_mean_std
from flickerlab.opinion.tig.deformable import WINDOW_SIZE, from_windows, to_windows
from flickerlab.opinion.tig.fused import FusedLinear
from flickerlab.ops.image import Pixels, resize_image

TOKEN_SHAPE = (14, 14, 384)
"""(H, W, C) of the tokens in stage 3."""
_MASK_PENALTY = 100.0


class CoarseBranch:
    def __init__(self, device: torch.device) -> None:
        self._network, self.device = load_swin().to(device), device
        embedding, stage1, downsample1, stage2, downsample2, stage3, downsample3, stage4 = self._network.features
        stages = [
            [_FusedSwinBlock(block, 56 >> i) for block in stage]
            for i, stage in enumerate((stage1, stage2, stage3, stage4))
        ]
        self._prefix_layers = [embedding, *stages[0], downsample1, *stages[1], downsample2, *stages[2][:2]]
        self._suffix_layers = [*stages[2][2:], downsample3, *stages[3], self._network.norm]

    def compute_tokens(self, image: Pixels) -> Tensor:
        """Return the (1, 14, 14, 384) tokens after the first two blocks of stage 3. These layers are always frozen."""
        x = normalize_image(resize_image(image, (INPUT_SIZE_PIXELS, INPUT_SIZE_PIXELS)), self.device)
        for layer in self._prefix_layers:
            x = layer(x)
        return x

    def compute_features(self, tokens: Tensor) -> Tensor:
        """Run the remaining Swin-T layers on `tokens`, and return (1, 1536) pooled features."""
        for layer in self._suffix_layers:
            tokens = layer(tokens)
        return pool_mean_std(tokens.flatten(1, 2))

    def compute_deformable_features(self, deformable: nn.ModuleList, tokens: Tensor) -> Tensor:
        """Return (B, 1536) pooled features, interleaving `deformable` with torchvision's differentiable blocks."""
        stage3, final_layers = self._network.features[5], self._network.features[6:]
        for pair, block in enumerate(deformable, 1):
            tokens = stage3[2 * pair : 2 * pair + 2](block(tokens))
        return pool_mean_std(self._network.norm(final_layers(tokens)).flatten(1, 2))


class _FusedSwinBlock:
    """torchvision's Swin block for a fixed `side`, with precomputed shift and window indices, mask and bias."""

    def __init__(self, block: Any, side: int) -> None:
        attention, token_count, device = block.attn, side * side, block.norm1.weight.device
        self._norms, self._head_count = (block.norm1, block.norm2), attention.num_heads
        self._qkv, self._project = FusedLinear(attention.qkv), FusedLinear(attention.proj)
        self._mlp_in, self._mlp_out = FusedLinear(block.mlp[0], "gelu"), FusedLinear(block.mlp[3])
        shift = attention.shift_size[0] if side > WINDOW_SIZE else 0
        indices = torch.arange(token_count, device=device).view(1, side, side, 1)
        windows = to_windows(indices.roll((-shift, -shift), (1, 2))).view(-1, WINDOW_SIZE**2)
        self._window_order = windows.flatten()
        self._inverse_order = (
            from_windows(indices.view(-1, WINDOW_SIZE**2, 1), side).roll((shift, shift), (1, 2)).flatten()
        )
        # Mask attention between tokens that are adjacent only because of the cyclic shift.
        wrapped = 2 * (windows // side < shift) + (windows % side < shift)
        cross_region_mask = wrapped[:, None, :, None] != wrapped[:, None, None, :]
        self._bias = attention.get_relative_position_bias() - (_MASK_PENALTY * cross_region_mask if shift else 0)

    def __call__(self, tokens: Tensor) -> Tensor:
        x = tokens.flatten(0, 2)
        qkv = self._qkv(self._norms[0](x).index_select(0, self._window_order))
        query, key, value = qkv.view(len(x) // WINDOW_SIZE**2, WINDOW_SIZE**2, 3, self._head_count, -1).permute(
            2, 0, 3, 1, 4
        )
        attended = (
            functional.scaled_dot_product_attention(query, key, value, self._bias).transpose(1, 2).reshape(x.shape)
        )
        x = self._project(attended.index_select(0, self._inverse_order)).add_(x)
        return self._mlp_out(self._mlp_in(self._norms[1](x))).add_(x).view(tokens.shape)
