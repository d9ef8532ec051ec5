"""A small restorer composed of one alignment module and one propagation module."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from flickerlab.errors import UsageError
from flickerlab.restore.flow import Flows, flows_of
from flickerlab.restore.models.alignment import AttentionAlignment, DeformableAlignment, FlowAlignment
from flickerlab.restore.models.propagation import Bidirectional, Propagation, Recurrent, Residual, SlidingWindow
from flickerlab.restore.models.restorer import Restorer, init_to_zero, require_clips

ALIGNMENTS = {"flow": FlowAlignment, "deformable": DeformableAlignment, "attention": AttentionAlignment}
PROPAGATIONS = ("window", "recurrent", "bidirectional", "none")
_RANGES = {"scale": (1, 8), "channels": (1, 256), "blocks": (0, 64), "window": (3, 15)}


class StreamState(NamedTuple):
    """The state that `TemporalRestorer.stream` carries from one frame to the next."""

    frame: Tensor
    state: Tensor


class TemporalRestorer(Restorer):
    """Encodes each frame, propagates the features over time, and decodes a residual to the bicubic upscale.

    It maps (B, T, 3, H, W) in 0..1 to (B, T, 3, scale * H, scale * W).

    Args:
        scale: Upscaling factor, from 1 to 8.
        alignment: "flow", "deformable" or "attention".
        propagation: "window", "recurrent", "bidirectional", or "none" for a per-frame model.
        channels: Number of feature channels, from 1 to 256.
        blocks: Number of residual blocks before and after the propagation, from 0 to 64.
        window: Odd number of frames in the sliding window, from 3 to 15.

    Raises:
        UsageError: An argument is out of range.

    Example:
        >>> TemporalRestorer(scale=2, channels=4, blocks=1)(torch.rand(1, 3, 3, 32, 32)).shape
        torch.Size([1, 3, 3, 64, 64])
    """

    def __init__(
        self,
        *,
        scale: int = 4,
        alignment: str = "flow",
        propagation: str = "bidirectional",
        channels: int = 32,
        blocks: int = 3,
        window: int = 5,
    ) -> None:
        super().__init__()
        names = {"alignment": alignment, "propagation": propagation}
        for (name, choice), choices in zip(names.items(), (ALIGNMENTS, PROPAGATIONS), strict=True):
            if choice not in choices:
                raise UsageError(f"`{name}=` must be one of {', '.join(choices)}, got {choice!r}.")
        sizes = {"scale": scale, "channels": channels, "blocks": blocks, "window": window}
        for name, (minimum, maximum) in _RANGES.items():
            if not minimum <= sizes[name] <= maximum:
                raise UsageError(f"`{name}=` must be from {minimum} to {maximum}, got {sizes[name]}.")
        self.scale, self.architecture = scale, {"kind": "temporal", **names, **sizes}

        first = nn.Conv2d(3, channels, 3, padding=1)
        nn.init.dirac_(first.weight[:3])  # Identity initialisation of three channels speeds up convergence.
        self.encode = nn.Sequential(first, *(Residual(channels) for _ in range(blocks)))
        last = init_to_zero(nn.Conv2d(channels, 3 * scale**2, 3, padding=1))
        self.decode = nn.Sequential(*(Residual(channels) for _ in range(blocks)), last, nn.PixelShuffle(scale))
        align = ALIGNMENTS[alignment](channels)
        self.propagate: Propagation | None = None
        if propagation == "window":
            self.propagate = SlidingWindow(channels, align, window)
        elif propagation != "none":
            self.propagate = (Recurrent if propagation == "recurrent" else Bidirectional)(channels, align)
        self.join = nn.Conv2d(2 * channels, channels, 1) if self.propagate else None
        self.needs_flow = self.propagate is not None and align.needs_flow
        self.context = self.propagate.context if self.propagate else (0, 0)

    def restore(self, frames: Tensor, flows: Flows | None = None) -> Tensor:
        images = frames.flatten(0, 1)
        encoded = features = self.encode(2 * images - 1)
        if self.propagate:
            flows = flows or (flows_of(frames) if self.needs_flow else None)
            features = self.propagate(encoded.unflatten(0, frames.shape[:2]), flows).flatten(0, 1)
        return self._decode_features(images, encoded, features).unflatten(0, frames.shape[:2])

    def stream(self, frame: Tensor, memory: StreamState | None = None) -> tuple[Tensor, StreamState]:
        """Restore the next (B, 3, H, W) `frame`, and return the (B, 3, scale * H, scale * W) output and new memory.

        `memory` is the value returned by the previous call, or None at the start of a shot. Raises `UsageError` unless
        the propagation is "recurrent".
        """
        if not isinstance(self.propagate, Recurrent):
            raise UsageError(f"stream requires propagation 'recurrent', got {self.architecture['propagation']!r}.")
        require_clips(frame[:, None])
        encoded, flow = self.encode(2 * frame - 1), None
        if memory and self.needs_flow:
            flow = flows_of(torch.stack([memory.frame, frame], dim=1)).backward[:, 0]
        state = self.propagate.update_state(encoded, memory.state if memory else None, flow)
        return self.clamp_output(self._decode_features(frame, encoded, state)), StreamState(frame.clone(), state)

    def _decode_features(self, images: Tensor, encoded: Tensor, features: Tensor) -> Tensor:
        # The difference between propagated and per-frame features separates noise from detail.
        correction = self.decode(self.join(torch.cat([encoded, features - encoded], dim=1)) if self.join else encoded)
        return functional.interpolate(images, scale_factor=self.scale, mode="bicubic") + correction
