"""Ablations and training hyperparameters. The CLI imports this module at start-up, so it must not import torch."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import isfinite

from flickerlab.errors import UsageError

MISSING_MODEL_MESSAGE = (
    "`model=` is required: flickerlab includes no trained opinion model. Collect ratings with `flickerlab study`, "
    "then run `flickerlab mos train manifest.csv --model model.safetensors` and pass that file. "
    "`flickerlab measure --metrics inconsistency` requires no training."
)
ABLATIONS = (
    "spatial-guidance",
    "temporal-guidance",
    "coarse",
    "fine",
    "dw-sa",
    "segmentation",
    "adaptive-capacity",
    "gat",
    "gru",
    "top-k",
    "stage-1",
    "stage-2",
    "magnitudes",
)
_GUIDANCE = ("spatial-guidance", "temporal-guidance")


@dataclass(frozen=True)
class TrainingConfig:
    epochs: int = 100
    end_to_end: int = 0
    """Additional epochs that train the deformable-window blocks together with the head."""
    learning_rate: float = 1e-3
    batch: int = 16
    dropout: float = 0.3
    """Multiplier of the paper's dropout rates."""
    correlation: float = 0.0
    """Weight of the (1 - PLCC) term added to the L1 loss."""
    seed: int = 0

    def __post_init__(self) -> None:
        for name, minimum in (("epochs", 1), ("end_to_end", 0), ("batch", 1), ("seed", 0)):
            if type(value := getattr(self, name)) is not int or value < minimum:
                raise UsageError(f"`{name}=` must be an integer >= {minimum}, got {value!r}.")
        if not 0 < self.learning_rate <= 1:
            raise UsageError(f"`learning_rate=` must be in (0, 1], got {self.learning_rate!r}.")
        if not 0 <= self.dropout <= 1:
            raise UsageError(f"`dropout=` must be from 0 (none) to 1 (the paper's rates), got {self.dropout!r}.")
        if not (isfinite(self.correlation) and self.correlation >= 0):
            raise UsageError(f"`correlation=` must be finite and non-negative, got {self.correlation!r}.")


def resolve_ablations(names: Iterable[str], schedule: TrainingConfig) -> list[str]:
    """Validate `names`, and return the ablations in the order and spelling of `ABLATIONS`."""
    requested = {name.lower().replace("_", "-") for name in names}
    requested = requested - {"guidance"} | set(_GUIDANCE if "guidance" in requested else ())
    if unknown := sorted(requested - set(ABLATIONS)):
        raise UsageError(
            f"`without=` has unknown component {unknown[0]!r}. Choose from guidance, {', '.join(ABLATIONS)}."
        )
    if {"stage-1", "stage-2"} <= requested or {"coarse", "fine", "magnitudes"} <= requested:
        raise UsageError(
            "`without=` must retain at least one stage and one of coarse, fine and magnitudes, "
            f"got {sorted(requested)}."
        )
    if schedule.end_to_end and requested & {"coarse", "dw-sa"}:
        raise UsageError(
            "`end_to_end=` trains DW-SA in the coarse branch, so `without=` cannot include coarse or dw-sa."
        )
    return [name for name in ABLATIONS if name in requested or (name == "dw-sa" and not schedule.end_to_end)]
