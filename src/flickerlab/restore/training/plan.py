"""The settings that determine the result of a training run."""

import os
from dataclasses import dataclass, field

from flickerlab.errors import UsageError
from flickerlab.restore.degradation.parameters import Degradation

TEMPORAL_LOSSES = ("pixels", "features", "wlpips")
PRECISIONS = ("float32", "bfloat16")
ARCHITECTURE_FIELDS = ("alignment", "propagation", "channels", "blocks", "window")
_LIMITS = {
    "retrofit": (0, 16),
    "steps": (1, 10**9),
    "batch": (1, 4096),
    "frames": (2, 64),
    "crop": (32, 2048),
    "learning_rate": (1e-9, 1),
    "temporal_weight": (0, 1000),
    "perceptual_weight": (0, 1000),
    "vgg_blocks": (1, 5),
    "seed": (0, 2**32 - 1),
}


@dataclass(frozen=True)
class Plan:
    """The settings that determine the result of `train`.

    Args:
        model: A model file to fine-tune. If None, a new `TemporalRestorer` is trained.
        alignment: Passed to the new `TemporalRestorer`, like `propagation`, `channels`, `blocks` and `window`.
            None selects its default. All five must be None if `model` is set.
        retrofit: Number of temporal blocks to insert into a per-frame model.
        degradation: The synthetic degradation of the training clips.
        steps: Total number of optimiser steps.
        batch: Samples per step in each process.
        frames: Frames per sample.
        crop: Side of the ground truth crop, in pixels.
        learning_rate: Peak learning rate of AdamW.
        temporal_loss: "pixels", "features" or "wlpips".
        temporal_weight: Weight of the temporal loss. 0 disables it.
        perceptual_weight: Weight of the LPIPS distance to the ground truth.
        vgg_blocks: Number of VGG16 blocks that the losses use, from 1 to 5.
        precision: "float32" or "bfloat16".
        seed: Seed of the initial weights and the samples.

    Raises:
        UsageError: A value is out of range, or an architecture option is combined with `model`.

    Example:
        >>> Plan(propagation="recurrent", steps=2000).temporal_loss
        'wlpips'
    """

    model: str | os.PathLike[str] | None = None
    alignment: str | None = None
    propagation: str | None = None
    channels: int | None = None
    blocks: int | None = None
    window: int | None = None
    retrofit: int = 0
    degradation: Degradation = field(default_factory=Degradation)
    steps: int = 10_000
    batch: int = 4
    frames: int = 7
    crop: int = 256
    learning_rate: float = 1e-4
    temporal_loss: str = "wlpips"
    temporal_weight: float = 0.12
    perceptual_weight: float = 0
    vgg_blocks: int = 2
    precision: str = "float32"
    seed: int = 0

    def __post_init__(self) -> None:
        for name, (minimum, maximum) in _LIMITS.items():
            if not minimum <= getattr(self, name) <= maximum:
                raise UsageError(f"`{name}=` must be from {minimum} to {maximum}, got {getattr(self, name)}.")
        for name, choices in (("temporal_loss", TEMPORAL_LOSSES), ("precision", PRECISIONS)):
            if getattr(self, name) not in choices:
                raise UsageError(f"`{name}=` must be one of {', '.join(choices)}, got {getattr(self, name)!r}.")
        architecture_options = [f"`{name}=`" for name in ARCHITECTURE_FIELDS if getattr(self, name) is not None]
        if self.model is not None and architecture_options:
            raise UsageError(f"`model=` determines the architecture. Omit {', '.join(architecture_options)}.")
