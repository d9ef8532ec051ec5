"""Frozen layers with a fused residual addition and activation, and prepacked weights.

On a CPU they call the oneDNN kernels that `torch.compile` would select, without compile time or a C++ compiler.
"""

import platform
from collections.abc import Callable
from functools import lru_cache
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_weights

from flickerlab.kernels.winograd import Winograd

_MAX_WINOGRAD_CHANNELS = 256


def has_onednn(device: torch.device) -> bool:
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    return device.type == "cpu" and is_x86 and bool(torch.backends.mkldnn.is_available())


def _cache_packed_weight(pack_weight: Callable[[torch.Size], Tensor]) -> Callable[[Tensor], Tensor]:
    """Cache `pack_weight(shape)` for the latest input shape and thread count.

    The optimal layout depends on both, and oneDNN slowly reorders a mismatched layout on every call.
    """
    pack_cached = lru_cache(maxsize=1)(lambda shape, threads: pack_weight(shape))
    return lambda x: pack_cached(x.shape, torch.get_num_threads())


class FusedConvBatchNorm:
    """Convolution with folded batch normalisation, for channels-last inputs."""

    def __init__(self, layer: nn.Conv2d, norm: nn.BatchNorm2d, relu: bool = True) -> None:
        assert norm.running_mean is not None
        assert norm.running_var is not None
        statistics = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        weight, self._bias = (tensor.detach() for tensor in fuse_conv_bn_weights(layer.weight, None, *statistics))
        self._weight = weight.contiguous(memory_format=torch.channels_last)
        self._relu, self._fused = relu, has_onednn(weight.device)
        self._stride, self._padding = layer.stride[0], layer.kernel_size[0] // 2
        # The last stage's feature maps are too small to amortise Winograd's larger weights.
        use_winograd = weight.is_cpu and self._stride == self._padding == 1 and len(weight) <= _MAX_WINOGRAD_CHANNELS
        self._winograd = Winograd(weight) if use_winograd else None
        self._geometry = [self._padding] * 2, [self._stride] * 2, [1, 1], 1
        self._get_packed_weight = _cache_packed_weight(
            lambda shape: torch.ops.mkldnn._reorder_convolution_weight(self._weight, *self._geometry, shape)
        )

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """`residual` is added before the ReLU, and may be overwritten."""
        if self._winograd and residual is None:
            return self._winograd((x,), self._bias[None, :, None, None], self._relu)
        if not self._fused:
            x = functional.conv2d(x, self._weight, self._bias, self._stride, self._padding)
            x = x if residual is None else x.add_(residual)
            return x.relu_() if self._relu else x
        layer, activation = (self._get_packed_weight(x), self._bias, *self._geometry), "relu" if self._relu else "none"
        if residual is None:
            return torch.ops.mkldnn._convolution_pointwise(x, *layer, activation, [], "")
        return torch.ops.mkldnn._convolution_pointwise_.binary(residual, x, *layer, "add", 1.0, activation, [], "")


class FusedLinear:
    def __init__(self, layer: nn.Linear, activation: Literal["none", "gelu"] = "none") -> None:
        self._layer, self._activation, self._fused = layer, activation, has_onednn(layer.weight.device)
        self._get_packed_weight = _cache_packed_weight(
            lambda shape: torch.ops.mkldnn._reorder_linear_weight(layer.weight, shape[0])
        )

    def __call__(self, x: Tensor) -> Tensor:
        if not self._fused:
            return functional.gelu(self._layer(x)) if self._activation == "gelu" else self._layer(x)
        weight = self._get_packed_weight(x)
        return torch.ops.mkldnn._linear_pointwise(x, weight, self._layer.bias, self._activation, [], "none")
