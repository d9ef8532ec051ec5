"""Checkpoints for resuming an interrupted training run."""

import time
from dataclasses import dataclass, field
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from flickerlab.errors import InputError
from flickerlab.opinion.tig.model import BestEpoch
from flickerlab.storage import write_file

SAVE_INTERVAL_SECONDS = 30.0


@dataclass
class Checkpoint:
    """Training state. The name of `path` includes a hash of the data, settings and code, so only that run loads it."""

    path: Path
    model: nn.Module
    optimiser: torch.optim.Optimizer
    steps: int = 0
    choice: BestEpoch | None = None
    best: dict[str, Tensor] = field(default_factory=dict)
    _last_save_time: float = field(default_factory=time.monotonic)

    def restore_state(self) -> None:
        if not self.path.exists():
            return
        try:
            groups: dict[str, dict[str, Tensor]] = {"best": {}}
            with safetensors.safe_open(self.path, "pt") as file:
                metadata = file.metadata()
                for key in file.keys():  # noqa: SIM118 (safe_open is not a dict)
                    group, name = key.split("/")
                    groups.setdefault(group, {})[name] = file.get_tensor(key).clone()
            self.model.load_state_dict(groups.pop("model"))
            self.steps, self.best = int(metadata["steps"]), groups.pop("best")
            self.choice = BestEpoch.model_validate_json(metadata["choice"]) if self.best else None
            moments = {int(index): group for index, group in groups.items()}
            self.optimiser.load_state_dict(self.optimiser.state_dict() | {"state": moments})
        except (OSError, LookupError, TypeError, ValueError, RuntimeError, safetensors.SafetensorError) as error:
            raise InputError(f"The checkpoint {self.path} is corrupt. Delete it to restart training.") from error

    def save_if_due(self) -> None:
        if time.monotonic() - self._last_save_time >= SAVE_INTERVAL_SECONDS:
            self.save()

    def save(self) -> None:
        groups = {"model": self.model.state_dict(), "best": self.best, **self.optimiser.state_dict()["state"]}
        tensors = {
            f"{group}/{name}": tensor
            for group, group_tensors in groups.items()
            for name, tensor in group_tensors.items()
        }
        metadata = {
            "format": "1",
            "steps": str(self.steps),
            "choice": self.choice.model_dump_json() if self.choice else "",
        }
        write_file(self.path, safetensors.torch.save(tensors, metadata))
        self._last_save_time = time.monotonic()
