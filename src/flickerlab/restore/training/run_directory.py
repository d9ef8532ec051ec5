"""The run directory: the model, the log and the checkpoint for resumption."""

import pickle
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import Field

from flickerlab.errors import InputError, UsageError
from flickerlab.outputs import OutputFile, is_replaceable, validate_outputs
from flickerlab.restore.models.files import is_flickerlab_model, save_model
from flickerlab.restore.models.restorer import Restorer
from flickerlab.results.result import Record, StoredRecord
from flickerlab.storage import open_atomic_output

FORMAT_VERSION = 1
Checkpoint = dict[str, Any]


class LogEntry(Record):
    step: int
    losses: dict[str, float] = Field(default_factory=dict)
    """The mean of each weighted loss term since the previous entry, over all processes."""
    metrics: dict[str, float | None] = Field(default_factory=dict)
    """Means over the validation samples that could be measured."""


class TrainingLog(StoredRecord):
    schema_version: Literal[1] = Field(default=1, alias="schema")
    settings: dict[str, Any]
    entries: list[LogEntry] = Field(default_factory=list)


class RunDirectory:
    def __init__(self, directory: Path, inputs: Iterable[Path]) -> None:
        self.directory = directory
        self.checkpoint, self.model, self.log = (
            directory / n for n in ("checkpoint.pt", "model.safetensors", "log.json")
        )
        outputs = [OutputFile(self.model, is_flickerlab_model), TrainingLog.make_output(self.log)]
        # `read_checkpoint` rejects a foreign checkpoint, and `train` has no overwrite option.
        validate_outputs([OutputFile(self.checkpoint, lambda _: False), *outputs], inputs, overwrite=True)
        if not self.checkpoint.exists() and (existing := [path for path in (self.model, self.log) if path.exists()]):
            raise UsageError(f"{existing[0]} exists, with no checkpoint to resume from. Choose another directory.")
        if foreign := [output.path for output in outputs if not is_replaceable(output)]:
            raise UsageError(f"{foreign[0]} was not written by `flickerlab train`. Move it, or use another directory.")

    def read_checkpoint(self, settings: dict[str, Any]) -> Checkpoint | None:
        if not self.checkpoint.exists():
            return None
        try:
            checkpoint = torch.load(self.checkpoint, map_location="cpu", weights_only=True)
            if checkpoint["format"] != FORMAT_VERSION:
                raise InputError(
                    f"{self.checkpoint} has format {checkpoint['format']}, and this release reads {FORMAT_VERSION}."
                )
            log = TrainingLog.model_validate_json(checkpoint["log"])
        except (OSError, EOFError, LookupError, RuntimeError, TypeError, ValueError, pickle.UnpicklingError) as error:
            raise InputError(f"{self.checkpoint} is corrupt or not a checkpoint. Choose another directory.") from error
        if not any(entry.step for entry in log.entries):
            return None  # No step was completed, possibly because of a setting that has since changed.
        if changes := describe_differences(log.settings, settings):
            raise UsageError(
                f"The run in {self.directory} was started with different settings: {changes}. "
                "Pass the same settings to resume it, or choose another directory."
            )
        return checkpoint

    def save(self, model: Restorer, optimizer: torch.optim.Optimizer, log: TrainingLog) -> None:
        """Write the checkpoint first: the model file and the log can be regenerated from it."""
        states = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        with open_atomic_output(self.checkpoint) as temporary_path, temporary_path.open("wb") as file:
            torch.save({"format": FORMAT_VERSION, "log": log.to_json(), **states}, file)
        save_model(model, self.model)
        log.save(self.log)


def describe_differences(previous: dict[str, Any], current: dict[str, Any]) -> str:
    names = [name for name in previous | current if previous.get(name) != current.get(name)]
    return "; ".join(f"{name} was {previous.get(name)}, got {current.get(name)}" for name in names)
