"""RAFT (Teed and Deng, 2020), with torchvision's blocks restructured for inference.

Each frame is encoded once and the flow is upsampled once. The results equal torchvision's up to rounding.
"""

from copy import deepcopy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import fuse_conv_bn_eval
from torchvision.models import optical_flow
from torchvision.ops import Conv2dNormActivation

from flickerlab.networks import catalog
from flickerlab.networks.convolution import Convolution
from flickerlab.networks.correlation import CorrelationPyramid, TorchCorrelation
from flickerlab.networks.device import has_triton, select_validated_backend, upload_tensor
from flickerlab.networks.weights import LoadedWeights
from flickerlab.ops.warp import compute_targets

DEFAULT_UPDATE_COUNT = 24
_STRIDE_PIXELS = 8
_MIN_SIDE_PIXELS = 128
_FUSED_LOOKUP_TOLERANCE = 1e-4

MODELS = {
    "raft": (optical_flow.raft_large, catalog.RAFT_LARGE),
    "raft-things": (optical_flow.raft_large, catalog.RAFT_THINGS),
    "raft-small": (optical_flow.raft_small, catalog.RAFT_SMALL),
}


class RaftEncoding(NamedTuple):
    features: Tensor
    context: Tensor
    height: int
    width: int


class Raft:
    def __init__(self, model: optical_flow.RAFT, device: torch.device) -> None:
        model = deepcopy(model).eval().requires_grad_(False).to(device)
        self._device = device
        self._hidden_channels = model.update_block.hidden_state_size
        self._pyramid_options = {"levels": model.corr_block.num_levels, "radius": model.corr_block.radius}
        self._update = UpdateBlock(model.update_block, model.context_encoder.output_dim - self._hidden_channels)
        self._encoders = fuse_for_inference(model.feature_encoder), fuse_for_inference(model.context_encoder)
        self._mask_predictor = model.mask_predictor and fuse_for_inference(model.mask_predictor)
        self._correlation = _select_correlation(device, model.feature_encoder.output_dim, self._pyramid_options)

    @classmethod
    def from_weights(cls, name: str, weights: LoadedWeights, device: torch.device) -> Raft:
        model = MODELS[name][0]()
        # The authors' checkpoint uses different keys, in the same order as torchvision's.
        names = model.state_dict().keys()
        stored = weights.tensors
        state = stored if stored.keys() == names else dict(zip(names, stored.values(), strict=True))
        model.load_state_dict({key: torch.from_numpy(tensor) for key, tensor in state.items()})
        return cls(model, device)

    @torch.inference_mode()
    def encode_frame(self, frame: Tensor) -> RaftEncoding:
        """Return the feature and context maps of a (3, H, W) `frame` in [0, 1], of any size."""
        height, width = frame.shape[1:]
        pad_bottom, pad_right = (max(_MIN_SIDE_PIXELS - side, -side % _STRIDE_PIXELS) for side in (height, width))
        padded = functional.pad(
            upload_tensor(frame, self._device)[None] * 2 - 1, (0, pad_right, 0, pad_bottom), mode="replicate"
        )
        padded = padded.contiguous(memory_format=torch.channels_last)
        features, context = (encoder(padded) for encoder in self._encoders)
        return RaftEncoding(features, context, height, width)

    @torch.inference_mode()
    def estimate_flow(self, first: RaftEncoding, second: RaftEncoding, updates: int = DEFAULT_UPDATE_COUNT) -> Tensor:
        """Return the (2, H, W) flow from `first` to `second`, in pixels, after `updates` iterations."""
        correlation, size = (
            self._correlation(first.features, second.features, **self._pyramid_options),
            self._hidden_channels,
        )
        hidden, biases = (
            first.context[:, :size].tanh(),
            self._update.compute_context_biases(first.context[:, size:].relu()),
        )
        flow = hidden.new_zeros(1, *hidden.shape[2:], 2).permute(0, 3, 1, 2)
        for _ in range(updates):
            self._update(hidden, biases, correlation.sample_windows(compute_targets(flow)), flow)
        del correlation, biases
        return _upsample_flow(flow, hidden, self._mask_predictor)[0, :, : first.height, : first.width]


def _select_correlation(
    device: torch.device, channels: int, pyramid_options: dict[str, int]
) -> type[CorrelationPyramid]:
    if device.type == "cpu":
        from flickerlab.networks.correlation_cpu import NumbaCorrelation

        return NumbaCorrelation
    fallback: type[CorrelationPyramid] = TorchCorrelation
    if not has_triton(device):
        return fallback
    generator = torch.Generator().manual_seed(0)
    first, second = torch.randn(2, 1, channels, 17, 21, generator=generator).to(device)
    positions = (torch.rand(1, 2, 17, 21, generator=generator) * 40 - 10).to(device)

    def import_fused() -> type[CorrelationPyramid]:
        from flickerlab.networks.correlation_gpu import TritonCorrelation

        return TritonCorrelation

    def run_trial(backend: type[CorrelationPyramid]) -> list[Tensor]:
        return [backend(first, second, **pyramid_options).sample_windows(positions)]

    return select_validated_backend(
        "RAFT's fused lookup", import_fused, fallback, run_trial, device, tolerance=_FUSED_LOOKUP_TOLERANCE
    )


def _upsample_flow(flow: Tensor, hidden: Tensor, mask_predictor: nn.Module | None) -> Tensor:
    height, width = flow.shape[2:]
    if mask_predictor is None:
        return functional.interpolate(
            flow * _STRIDE_PIXELS, scale_factor=_STRIDE_PIXELS, mode="bilinear", align_corners=True
        )
    # Each fine pixel is a convex combination of the nine coarse cells around it.
    weights = mask_predictor(hidden).reshape(9, _STRIDE_PIXELS**2, height, width).softmax(0)
    neighbours = functional.unfold(flow * _STRIDE_PIXELS, 3, padding=1).view(2, 9, height, width)
    # Avoids a matrix product, which the caller's torch settings could round to TF32.
    fine = torch.stack([(weights * axis[:, None]).sum(0) for axis in neighbours])
    return functional.pixel_shuffle(fine.reshape(1, -1, height, width), _STRIDE_PIXELS)


def fuse_for_inference(module: Any) -> Any:
    """Replace the convolutions in `module` by `Convolution`, in place, fusing batch normalisation and ReLU."""
    if isinstance(module, nn.Conv2d | Conv2dNormActivation):
        remaining: list[Any] = [module] if isinstance(module, nn.Conv2d) else list(module)
        layer = remaining.pop(0)
        if remaining and isinstance(remaining[0], nn.BatchNorm2d):
            layer = fuse_conv_bn_eval(layer, remaining.pop(0))
        relu = bool(remaining) and isinstance(remaining[0], nn.ReLU)
        remaining = [
            _InstanceNorm(item.eps) if isinstance(item, nn.InstanceNorm2d) else item for item in remaining[relu:]
        ]
        convolution = Convolution(layer.weight, layer.bias, layer.stride[0], relu=relu)
        return nn.Sequential(convolution, *remaining) if remaining else convolution
    for name, child in module.named_children():
        setattr(module, name, fuse_for_inference(child))
    return module


class _InstanceNorm(nn.Module):
    """In-place instance normalisation. torch's implementation copies channels-last input to the default layout."""

    def __init__(self, epsilon: float) -> None:
        super().__init__()
        self._epsilon = epsilon

    def forward(self, features: Tensor) -> Tensor:
        features -= features.mean((2, 3), keepdim=True)
        squares = torch.stack([band.square().sum((2, 3), keepdim=True) for band in features.chunk(16, dim=2)]).sum(0)
        return features.mul_((squares / features[0, 0].numel() + self._epsilon).rsqrt())


class UpdateBlock:
    """One iteration of RAFT's recurrent flow refinement."""

    def __init__(self, block: Any, context_channels: int) -> None:
        motion, recurrent = block.motion_encoder, block.recurrent_block
        self._correlation = fuse_for_inference(nn.Sequential(motion.convcorr1, motion.convcorr2))
        self._flow = fuse_for_inference(nn.Sequential(motion.convflow1, motion.convflow2))
        # Two zero output channels reserve space for the flow, which torchvision concatenates.
        last = motion.conv[0]
        weight, bias = (torch.cat([tensor, torch.zeros_like(tensor[:2])]) for tensor in (last.weight, last.bias))
        self._motion = Convolution(weight, bias, relu=True)
        self._units = [_Gru(unit, recurrent.hidden_size, context_channels) for unit in recurrent.children()]
        head = block.flow_head
        self._head = fuse_for_inference(
            nn.Sequential(Convolution(head.conv1.weight, head.conv1.bias, relu=True), head.conv2)
        )

    def compute_context_biases(self, context: Tensor) -> list[list[Tensor]]:
        """Return the contribution of `context` to each GRU gate, which is constant across iterations."""
        return [[part(context) for part in unit.context_layers] for unit in self._units]

    def __call__(self, hidden: Tensor, biases: list[list[Tensor]], correlations: Tensor, flow: Tensor) -> None:
        """Update `hidden` and `flow` in place."""
        motion = self._motion(self._correlation(correlations), self._flow(flow))
        motion[:, -2:] = flow
        for unit, bias in zip(self._units, biases, strict=True):
            unit(hidden, motion, *bias)
        flow += self._head(hidden)


class _Gru:
    def __init__(self, unit: Any, hidden_channels: int, context_channels: int) -> None:
        gates = torch.cat([unit.convz.weight, unit.convr.weight]), torch.cat([unit.convz.bias, unit.convr.bias])
        # tanh(x) = 2 sigmoid(2x) - 1, and torch's sigmoid is several times faster on a CPU.
        candidate = 2 * unit.convq.weight, 2 * unit.convq.bias
        self.context_layers, self._recurrent_layers = [], []
        for weight, bias in (gates, candidate):
            hidden, context, motion = weight.tensor_split([hidden_channels, hidden_channels + context_channels], dim=1)
            self.context_layers.append(Convolution(context, bias))
            self._recurrent_layers.append(Convolution(torch.cat([hidden, motion], dim=1), bias))

    def __call__(self, hidden: Tensor, motion: Tensor, gate_bias: Tensor, candidate_bias: Tensor) -> None:
        gates, candidate = self._recurrent_layers
        update, reset = gates(hidden, motion, bias=gate_bias).sigmoid_().chunk(2, dim=1)
        hidden.lerp_(candidate(reset * hidden, motion, bias=candidate_bias).sigmoid_().mul_(2).sub_(1), update)
