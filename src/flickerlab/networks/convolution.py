"""Convolutions with fixed weights, using the fastest implementation for their device and shape."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional

if TYPE_CHECKING:
    from flickerlab.kernels.winograd import Winograd

_MIN_WINOGRAD_CHANNELS = 32
"""With fewer input channels, the Winograd transforms cost more than they save."""


class Convolution(nn.Module):
    """An inference-only convolution, zero-padded by `kernel_size // 2`. Two inputs are treated as concatenated."""

    def __init__(self, weight: Tensor, bias: Tensor, stride: int = 1, *, relu: bool = False) -> None:
        super().__init__()
        self._weight, self._bias = weight.detach().contiguous(memory_format=torch.channels_last), bias.detach()
        self._stride, self._relu = stride, relu
        use_winograd = weight.is_cpu and stride == 1 and weight.shape[1] >= _MIN_WINOGRAD_CHANNELS
        self._winograd = _make_winograd(self._weight) if use_winograd else None

    def forward(self, *inputs: Tensor, bias: Tensor | None = None) -> Tensor:
        """Convolve the (N, C, H, W) `inputs`. A (1, O, H, W) `bias` replaces the layer's bias."""
        if self._winograd:
            return self._winograd(inputs, self._bias[None, :, None, None] if bias is None else bias, self._relu)
        concatenated = inputs[0] if len(inputs) == 1 else torch.cat(inputs, dim=1)
        padding = [side // 2 for side in self._weight.shape[2:]]
        out = functional.conv2d(concatenated, self._weight, self._bias if bias is None else None, self._stride, padding)
        out = out if bias is None else out.add_(bias)
        return out.relu_() if self._relu else out


class FrozenConvolution(nn.Module):
    """A 3x3 convolution and ReLU that is differentiable only in its input, and excluded from the state dict."""

    weight: Tensor
    bias: Tensor

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.register_buffer("weight", weight, persistent=False)
        self.register_buffer("bias", bias, persistent=False)
        self._kernels: list[Winograd] = []

    def forward(self, features: Tensor) -> Tensor:
        is_cpu_float32 = features.is_cpu and features.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        if not is_cpu_float32 or features.shape[1] < _MIN_WINOGRAD_CHANNELS:
            return functional.conv2d(features, self.weight, self.bias, padding=1).relu()
        if not self._kernels:
            self._kernels = [_make_winograd(weight) for weight in (self.weight, self.weight.flip(2, 3).transpose(0, 1))]
        return _WinogradFunction.apply(features, self.bias, *self._kernels).relu_()


class _WinogradFunction(torch.autograd.Function):
    """A Winograd convolution whose gradient is the convolution with the flipped, transposed kernel."""

    @staticmethod
    def forward(context: Any, features: Tensor, bias: Tensor, kernel: Winograd, transposed: Winograd) -> Tensor:
        context.reverse = features.new_zeros(features.shape[1]), transposed, kernel
        return kernel((features.detach(),), bias[None, :, None, None], relu=False).detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _WinogradFunction.apply(gradient, *context.reverse), None, None, None


def _make_winograd(weight: Tensor) -> Winograd:
    from flickerlab.kernels.winograd import Winograd  # Deferred, so that GPU runs do not import Numba.

    return Winograd(weight)
