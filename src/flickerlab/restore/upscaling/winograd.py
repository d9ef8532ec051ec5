"""Replaces a model's 3x3 convolutions on the CPU with the Winograd kernel, fused with the following activations.

A traced forward pass finds the activation after each convolution. The patched model is validated against its output.
"""

from contextlib import ExitStack, suppress
from functools import partial
from math import prod

import numpy as np
import torch
from torch import Tensor, nn

from flickerlab.kernels.simd import PANEL_WIDTH
from flickerlab.kernels.winograd import Winograd
from flickerlab.ops.box import Box
from flickerlab.restore.models.restorer import Restorer

_ACTIVATIONS = (nn.ReLU, nn.LeakyReLU, nn.PReLU)
_MAX_ABSOLUTE_ERROR = 0.05 / 255
_MAX_PADDING_FACTOR = 1.4
"""The kernel pads channels to whole panels. If that multiplies the work by more than this, torch is as fast."""
_ACTIVATED_ATTRIBUTE = "flickerlab_activated"

ActivationMap = dict[nn.Conv2d, nn.Module | None]


@torch.no_grad()
def patch_winograd_convolutions(model: Restorer) -> bool:
    """Patch `model` in place for inference, and return whether it was patched.

    The patch is reverted if the model then raises or its output differs by more than `_MAX_ABSOLUTE_ERROR`.
    """
    if not any(map(_is_eligible_convolution, model.modules())):
        return False
    generator = torch.Generator().manual_seed(0)
    frame_count = 2 if any(model.context) else 1  # Some upscalers support only batch size 1.
    smooth = nn.functional.interpolate(torch.rand(frame_count, 3, 8, 8, generator=generator), (48, 64), mode="bicubic")
    trace_input = (0.2 + 0.6 * smooth + 0.03 * torch.randn(smooth.shape, generator=generator)).clamp(0, 1)[None]
    expected, activations = _trace_activations(model, trace_input)
    for candidate in (activations, dict.fromkeys(activations)):
        with ExitStack() as undo:
            for convolution, activation in candidate.items():
                _patch_forward(convolution, _WinogradForward(convolution, activation), undo)
            for activation in set(filter(None, candidate.values())):
                _patch_forward(activation, partial(_apply_unfused_activation, activation), undo)
            with suppress(RuntimeError):  # For example, Tensor.view on a channels-last output.
                if (model(trace_input) - expected).abs().max() <= _MAX_ABSOLUTE_ERROR:
                    undo.pop_all()
                    return True
    return False


def _trace_activations(model: Restorer, trace_input: Tensor) -> tuple[Tensor, ActivationMap]:
    """Return the model's output, and for each eligible convolution the activation that always follows it, or None."""
    calls: list[tuple[nn.Module, nn.Module | None]] = []
    latest: list[tuple[Tensor, int]] = []

    def record_convolution(layer: nn.Module, _: object, output: Tensor) -> None:
        calls.append((layer, None))
        latest[:] = [(output, output._version)]

    def record_activation(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if any(inputs[0] is output and output._version == version for output, version in latest):
            calls[-1] = calls[-1][0], layer

    with ExitStack() as hooks:
        for layer in model.modules():
            if _is_eligible_convolution(layer):
                hooks.enter_context(layer.register_forward_hook(record_convolution, prepend=True))
            elif type(layer) in _ACTIVATIONS:
                hooks.enter_context(layer.register_forward_pre_hook(record_activation))
        output = model(trace_input)
    activations: ActivationMap = {}
    for layer, next_activation in calls:
        assert isinstance(layer, nn.Conv2d)
        activations[layer] = next_activation if activations.get(layer, next_activation) is next_activation else None
    return output, activations


def _is_eligible_convolution(layer: nn.Module) -> bool:
    return (
        type(layer) is nn.Conv2d
        and (layer.kernel_size, layer.stride, layer.dilation, layer.groups) == ((3, 3), (1, 1), (1, 1), 1)
        and (layer.padding, layer.padding_mode) in (((1, 1), "zeros"), ((0, 0), "zeros"))
        and prod(1 + -count % PANEL_WIDTH / count for count in (layer.in_channels, layer.out_channels))
        <= _MAX_PADDING_FACTOR
    )


def _patch_forward(layer: nn.Module, forward: object, undo: ExitStack) -> None:
    """Override `forward` on the instance, which preserves the layer's attributes and hooks."""
    vars(layer)["forward"] = forward
    undo.callback(vars(layer).pop, "forward")


class _WinogradForward:
    def __init__(self, layer: nn.Conv2d, activation: nn.Module | None) -> None:
        self._winograd, self._is_padded = Winograd(layer.weight.detach()), layer.padding == (1, 1)
        bias = torch.zeros(layer.out_channels) if layer.bias is None else layer.bias.detach()
        self._bias = bias[None, :, None, None]
        # Each supported activation is fully described by its slope for negative inputs.
        self._slopes = np.ravel(-activation(-torch.ones_like(self._bias))) if activation else None

    def __call__(self, features: Tensor) -> Tensor:
        window = None if self._is_padded else Box(0, 0, features.shape[3], features.shape[2]).expand_by(-1)
        output = self._winograd((features,), self._bias, False, window, self._slopes)
        setattr(output, _ACTIVATED_ATTRIBUTE, self._slopes is not None)
        return output


def _apply_unfused_activation(activation: nn.Module, features: Tensor) -> Tensor:
    return (
        features if vars(features).pop(_ACTIVATED_ATTRIBUTE, False) else type(activation).forward(activation, features)
    )
