"""Three interchangeable modules that propagate features over time. Each accepts any alignment module."""

from copy import deepcopy

import torch
from torch import Tensor, nn

from flickerlab.errors import UsageError
from flickerlab.restore.flow import Flows
from flickerlab.restore.models.alignment import Alignment
from flickerlab.restore.models.restorer import get_reflected_indices, init_to_zero

WARM_UP_FRAMES = 8
_MAX_STATE_MAGNITUDE = 64
"""Inference clips are much longer than training clips, so a slowly growing hidden state could overflow."""


class Propagation(nn.Module):
    """Called as `propagate(features, flows)`, and maps (B, T, C, H, W) to the same shape.

    `flows` may be None if the alignment does not use flow.
    """

    context: tuple[int, int]


class SlidingWindow(Propagation):
    """Fuses each frame's features with those of its neighbours, with reflection padding at the ends of the clip.

    `propagate(features, flows)` maps (B, T, C, H, W) to the same shape. `flows` comes from `flows_of`, and may be None
    if the alignment does not use flow.

    Args:
        channels: Number of feature channels, C.
        alignment: The module that aligns a neighbour's features.
        window: Number of frames in the window.

    Raises:
        UsageError: `window` is even or less than 3.

    Example:
        >>> SlidingWindow(4, flickerlab.restore.AttentionAlignment(4))(torch.rand(1, 3, 4, 8, 8)).shape
        torch.Size([1, 3, 4, 8, 8])
    """

    def __init__(self, channels: int, alignment: Alignment, window: int = 5) -> None:
        super().__init__()
        if window < 3 or window % 2 == 0:
            raise UsageError(f"`window=` must be an odd number of at least 3, got {window}.")
        self.align, self.context = alignment, (window // 2, window // 2)
        self.blend, self.fuse = _GatedBlend(channels), init_to_zero(nn.Conv2d(window * channels, channels, 1))

    def forward(self, features: Tensor, flows: Flows | None = None) -> Tensor:
        frames, radius = features.unbind(1), self.context[0]
        padded_indices, fused = get_reflected_indices(len(frames), radius).tolist(), []
        for index, current in enumerate(frames):
            window = padded_indices[index : index + 2 * radius + 1]
            aligned_features = {index: current}
            for neighbor_index in sorted(set(window) - {index}):
                aligned_features[neighbor_index] = self.blend(
                    current,
                    self.align(frames[neighbor_index], current, flows and flows.compose_between(index, neighbor_index)),
                )
            stacked = torch.stack([aligned_features[neighbor_index] for neighbor_index in window], dim=1)
            fused.append(stacked.mean(1) + self.fuse(stacked.flatten(1, 2)))
        return torch.stack(fused, dim=1)


class Recurrent(Propagation):
    """Propagates a hidden state forwards. It is causal, so it supports streaming. It is called like `SlidingWindow`.

    Args:
        channels: Number of feature channels, C.
        alignment: The module that aligns the previous hidden state.

    Example:
        >>> Recurrent(4, flickerlab.restore.AttentionAlignment(4))(torch.rand(1, 3, 4, 8, 8)).shape
        torch.Size([1, 3, 4, 8, 8])
    """

    context = (WARM_UP_FRAMES, 0)

    def __init__(self, channels: int, alignment: Alignment) -> None:
        super().__init__()
        self.align, self.blend, self.refine = alignment, _GatedBlend(channels), Residual(channels)

    def update_state(self, current: Tensor, state: Tensor | None, flow: Tensor | None) -> Tensor:
        """Return the next (B, C, H, W) state, given the `current` features and their `flow` to the previous frame."""
        blended = current if state is None else self.blend(current, self.align(state, current, flow))
        return self.refine(blended).clamp(-_MAX_STATE_MAGNITUDE, _MAX_STATE_MAGNITUDE)

    def forward(self, features: Tensor, flows: Flows | None = None) -> Tensor:
        first, *later = features.unbind(1)
        states = [self.update_state(first, None, None)]
        for pair_index, current in enumerate(later):
            states.append(self.update_state(current, states[-1], flows and flows.backward[:, pair_index]))
        return torch.stack(states, dim=1)


class Bidirectional(Propagation):
    """Fuses a forward and a backward recurrence, as in BasicVSR (Chan et al., 2021). Called like `SlidingWindow`.

    Args:
        channels: Number of feature channels, C.
        alignment: The module that aligns the hidden state. The backward recurrence uses a copy.

    Example:
        >>> Bidirectional(4, flickerlab.restore.AttentionAlignment(4))(torch.rand(1, 3, 4, 8, 8)).shape
        torch.Size([1, 3, 4, 8, 8])
    """

    context = (WARM_UP_FRAMES, WARM_UP_FRAMES)

    def __init__(self, channels: int, alignment: Alignment) -> None:
        super().__init__()
        self.onwards, self.backwards = Recurrent(channels, alignment), Recurrent(channels, deepcopy(alignment))
        self.fuse = init_to_zero(nn.Conv2d(2 * channels, channels, 1))

    def forward(self, features: Tensor, flows: Flows | None = None) -> Tensor:
        past = self.onwards(features, flows)
        future = self.backwards(features.flip(1), flows and Flows(flows.backward.flip(1), flows.forward.flip(1))).flip(
            1
        )
        return (past + future) / 2 + self.fuse(torch.cat([past, future], dim=2).flatten(0, 1)).reshape(past.shape)


class Residual(nn.Sequential):
    def __init__(self, channels: int) -> None:
        first, second = (nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))
        super().__init__(first, nn.LeakyReLU(0.1), init_to_zero(second))

    def forward(self, input: Tensor) -> Tensor:
        return input + super().forward(input)


class _GatedBlend(nn.Module):
    """Blends in aligned features with a learned per-pixel gate, which can be 0 at an occlusion or a cut."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.trust = nn.Conv2d(2 * channels, 1, 3, padding=1)

    def forward(self, current: Tensor, aligned: Tensor) -> Tensor:
        change = aligned - current
        return current + self.trust(torch.cat([current, change.abs()], dim=1)).sigmoid() * change
