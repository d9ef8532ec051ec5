"""Adds zero-initialised temporal convolutions to a pretrained per-frame model."""

from collections import Counter
from collections.abc import Sequence
from contextvars import ContextVar
from copy import deepcopy

import torch
from torch import Tensor, nn

from flickerlab.errors import UsageError
from flickerlab.restore.models.restorer import Restorer, get_reflected_indices, init_to_zero

_CLIP_LENGTH: ContextVar[int] = ContextVar("length")
"""Frames per clip. The base model flattens (B, T) into one batch axis, which the temporal blocks must unflatten."""
_MIN_CHANNELS = 8
_TRACE_SIDE_PIXELS = 32


class TemporalConvolution(nn.Module):
    """A zero-initialised residual 3x3x3 convolution of (B, T, C, H, W) features, with reflection padding in time.

    Args:
        channels: Number of feature channels, C.

    Example:
        >>> features = torch.rand(1, 3, 4, 8, 8)
        >>> TemporalConvolution(4)(features).equal(features)
        True
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.convolution = init_to_zero(nn.Conv3d(channels, channels, 3, padding=(0, 1, 1), bias=False))

    def forward(self, features: Tensor) -> Tensor:
        extended = features[:, get_reflected_indices(features.shape[1], 1)]
        return features + self.convolution(extended.transpose(1, 2)).transpose(1, 2)

    def run_forward_hook(self, layer: nn.Module, inputs: object, output: Tensor) -> Tensor:
        return self(output.unflatten(0, (-1, _CLIP_LENGTH.get()))).flatten(0, 1)


class Retrofit(Restorer):
    """Inserts a `TemporalConvolution` after selected 2D convolutions of a per-frame restorer.

    The output is unchanged until the model is trained. Each block extends `context` by one frame in each direction.

    Args:
        base: The per-frame model, which is modified in place.
        layers: The names of the convolutions, or the number of evenly spaced convolutions to select.

    Raises:
        UsageError: `base` is already temporal, or does not have the requested `layers`.

    Example:
        >>> base = flickerlab.restore.TemporalRestorer(propagation="none", channels=8, blocks=1)
        >>> Retrofit(base, 2).context
        (2, 2)
    """

    def __init__(self, base: Restorer, layers: int | Sequence[str] = 2) -> None:
        super().__init__()
        if base.context != (0, 0):
            raise UsageError(f"Only a per-frame model can be retrofitted, got a model with context {base.context}.")
        names = _select_layers(base, layers) if isinstance(layers, int) else list(layers)
        self.base, self.blocks = base, nn.ModuleList()
        convolutions = _find_convolutions(base)
        for name in names:
            if name not in convolutions:
                raise UsageError(f"layers must name 2D convolutions of the model, got {name!r}.")
            block = TemporalConvolution(convolutions[name].out_channels).to(convolutions[name].weight)
            convolutions[name].register_forward_hook(block.run_forward_hook)
            self.blocks.append(block)
        self.scale, self.multiple, self.supports_half = base.scale, base.multiple, base.supports_half
        self.supports_tiling = base.supports_tiling
        self.context = (len(names), len(names))
        self.architecture = {"kind": "retrofit", "layers": names, "base": base.architecture}
        self.train(base.training)

    def restore(self, frames: Tensor) -> Tensor:
        token = _CLIP_LENGTH.set(frames.shape[1])
        try:
            return self.base.restore(frames)
        finally:
            _CLIP_LENGTH.reset(token)


def _find_convolutions(model: nn.Module) -> dict[str, nn.Conv2d]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Conv2d)}


def _select_layers(base: Restorer, count: int) -> list[str]:
    """Return `count` evenly spaced convolutions that run exactly once on whole frames in both train and eval mode."""
    traced_model, frame_count = deepcopy(base), 2
    call_counts: Counter[str] = Counter()
    for name, layer in _find_convolutions(traced_model).items():

        def count_call(layer: nn.Module, inputs: object, output: Tensor, name: str = name) -> None:
            is_eligible = len(output) == frame_count and output.shape[1] >= _MIN_CHANNELS and output.shape[2] > 1
            call_counts[name] += 1 if is_eligible else 2

        layer.register_forward_hook(count_call)
    trace_input = next(base.parameters()).new_zeros(1, frame_count, 3, _TRACE_SIDE_PIXELS, _TRACE_SIDE_PIXELS)
    usable = list(_find_convolutions(traced_model))
    for training in (True, False):
        call_counts.clear()
        with torch.no_grad():
            traced_model.train(training)(trace_input)
        usable = [name for name, call_count in call_counts.items() if name in usable and call_count == 1]
    if not 1 <= count <= len(usable):
        raise UsageError(f"The temporal block count must be from 1 to {len(usable)} for this model, got {count}.")
    return [usable[(2 * index + 1) * len(usable) // (2 * count)] for index in range(count)]
