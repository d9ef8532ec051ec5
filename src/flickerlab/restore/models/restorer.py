"""The interface of all restoration models, and its adapter for single-image spandrel models."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from flickerlab.errors import UsageError, WeightsError


class Restorer(nn.Module):
    """Base class of models that map (B, T, 3, H, W) in 0..1 to (B, T, 3, scale * H, scale * W).

    A subclass sets `scale` and implements `restore`. The output is clamped to 0..1 except in training mode. A call
    raises `UsageError` if the input has another shape or is not floating point.

    Example:
        >>> class Identity(Restorer):
        ...     scale = 1
        ...
        ...     def restore(self, frames):
        ...         return frames
        >>> Identity()(torch.rand(1, 2, 3, 8, 8)).shape
        torch.Size([1, 2, 3, 8, 8])
    """

    scale: int
    context: tuple[int, int] = (0, 0)
    """Number of frames required (before, after) a chunk. For a recurrent model, the warm-up length."""
    multiple: int = 1
    """Tile origins should be multiples of this. Frames of any size are accepted."""
    supports_half: bool = True
    supports_tiling: bool = True
    """False if the output depends on the whole frame, so that tile seams would be visible."""
    needs_flow: bool = False
    """Whether `restore` uses optical flow. If so, it also accepts precomputed `Flows`."""
    architecture: dict[str, Any]
    """The metadata from which `load_model` rebuilds the model."""

    def forward(self, frames: Tensor, *flows: Any) -> Tensor:
        require_clips(frames)
        return self.clamp_output(self.restore(frames, *flows))

    def restore(self, frames: Tensor) -> Tensor:
        raise NotImplementedError

    def clamp_output(self, output: Tensor) -> Tensor:
        return output if self.training else output.clamp(0, 1)


def require_clips(frames: Tensor) -> None:
    if frames.ndim != 5 or frames.shape[2] != 3 or not frames.numel() or not frames.is_floating_point():
        raise UsageError(f"frames must be (B, T, 3, H, W) floats in 0..1, got {tuple(frames.shape)} {frames.dtype}.")


def get_reflected_indices(length: int, radius: int) -> Tensor:
    """Return the indices of `length` frames, reflection-padded by `radius` at each end, as in 2 1 [0 1 2 3] 2 1."""
    period = max(1, 2 * length - 2)
    phase = torch.arange(-radius, length + radius) % period
    return torch.minimum(phase, period - phase)


def init_to_zero[Layer: nn.Module](layer: Layer) -> Layer:
    """Zero the parameters of `layer`, so that a residual branch that ends in it initially contributes nothing."""
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


class PerFrame(Restorer):
    def __init__(self, state: dict[str, Any]) -> None:
        """`state` is an unmodified third-party checkpoint. spandrel detects the architecture from its tensors."""
        super().__init__()
        try:
            import spandrel
        except ImportError as error:
            raise UsageError("This model requires spandrel: install flickerlab with its [restore] extra.") from error
        try:
            descriptor = spandrel.ModelLoader().load_from_state_dict(state)
        except spandrel.UnsupportedModelError as error:
            raise WeightsError("spandrel does not support its architecture") from error
        if not isinstance(descriptor, spandrel.ImageModelDescriptor):
            raise WeightsError(f"{descriptor.architecture.name} is an inpainting model and requires a mask")
        if (channels := (descriptor.input_channels, descriptor.output_channels)) not in ((3, 3), (1, 1)):
            raise WeightsError(f"it maps {channels[0]} channels to {channels[1]}, not RGB to RGB or grey to grey")
        self.network = descriptor.model
        # The descriptor's __call__ runs in inference mode, which disables autograd.
        self._call, self._sizes, self._channels = descriptor._call_fn, descriptor.size_requirements, channels[0]
        self.scale, self.multiple, self.supports_half = (
            descriptor.scale,
            self._sizes.multiple_of,
            descriptor.supports_half,
        )
        self.supports_tiling = descriptor.tiling == spandrel.ModelTiling.SUPPORTED
        self.architecture = {"kind": "spandrel", "name": descriptor.architecture.id}

    def restore(self, frames: Tensor) -> Tensor:
        batch_size, frame_count, _, height, width = frames.shape
        right, bottom = self._sizes.get_padding(width, height)
        mode = "reflect" if right < width and bottom < height else "replicate"
        images = functional.pad(frames.flatten(0, 1), (0, right, 0, bottom), mode)
        # A greyscale model is applied to each channel separately.
        planes = images.split(self._channels, dim=1)
        output = torch.cat([self._call(self.network, plane) for plane in planes], dim=1)
        return output[..., : height * self.scale, : width * self.scale].unflatten(0, (batch_size, frame_count))
