"""Deformable-window attention (DW-SA): learned window offsets, on tokens upsampled 2x by sub-pixel convolution."""

import torch
from torch import Tensor, nn
from torch.nn import functional

WINDOW_SIZE = 7
_CHANNELS, _HEAD_COUNT, _BLOCK_COUNT = 384, 12, 3


def to_windows(x: Tensor) -> Tensor:
    """(B, side, side, C) to (windows, 49, C)."""
    windows_per_side = x.shape[1] // WINDOW_SIZE
    return (
        x.reshape(len(x), windows_per_side, WINDOW_SIZE, windows_per_side, WINDOW_SIZE, -1)
        .transpose(2, 3)
        .reshape(-1, WINDOW_SIZE**2, x.shape[-1])
    )


def from_windows(x: Tensor, side: int) -> Tensor:
    windows_per_side = side // WINDOW_SIZE
    return (
        x.reshape(-1, windows_per_side, windows_per_side, WINDOW_SIZE, WINDOW_SIZE, x.shape[-1])
        .transpose(2, 3)
        .flatten(3, 4)
        .flatten(1, 2)
    )


def create_deformable_blocks() -> nn.ModuleList:
    """Return one `DeformableWindows` block for each pair of blocks in Swin-T's stage 3."""
    return nn.ModuleList(DeformableWindows() for _ in range(_BLOCK_COUNT))


class DeformableWindows(nn.Module):
    """Residual attention block, initialised to the identity."""

    def __init__(self) -> None:
        super().__init__()
        self.offset = nn.Linear(_CHANNELS, 2)
        self.expand = nn.Conv2d(_CHANNELS, 4 * _CHANNELS, 1)
        self.norm = nn.LayerNorm(_CHANNELS)
        self.qkv = nn.Linear(_CHANNELS, 3 * _CHANNELS)
        self.project = nn.Linear(_CHANNELS, _CHANNELS)
        for parameter in (*self.offset.parameters(), *self.project.parameters()):
            nn.init.zeros_(parameter)

    def forward(self, tokens: Tensor) -> Tensor:
        upsampled = functional.pixel_shuffle(self.expand(self.sample_windows(tokens)), 2)
        qkv = self.qkv(self.norm(upsampled.flatten(2).mT))
        query, key, value = qkv.unflatten(-1, (3, _HEAD_COUNT, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value).mT.reshape(upsampled.shape)
        return tokens + from_windows(self.project(functional.avg_pool2d(attended, 2).flatten(2).mT), tokens.shape[1])

    def sample_windows(self, tokens: Tensor) -> Tensor:
        """Return (windows, C, 7, 7) samples at learned offsets of at most `WINDOW_SIZE / 2`, with border padding."""
        side = tokens.shape[1]
        steps = torch.arange(side, device=tokens.device, dtype=tokens.dtype)
        coordinates = to_windows(torch.stack(torch.meshgrid(steps, steps, indexing="xy"), dim=-1)[None])
        offsets = WINDOW_SIZE / 2 * self.offset(to_windows(tokens).mean(dim=1)).tanh()
        grid = (coordinates + offsets.view(len(tokens), -1, 1, 2)) * (2 / (side - 1)) - 1
        sampled = functional.grid_sample(tokens.permute(0, 3, 1, 2), grid, padding_mode="border", align_corners=True)
        return sampled.transpose(1, 2).reshape(-1, _CHANNELS, WINDOW_SIZE, WINDOW_SIZE)
