"""The MOS model and its safetensors file, whose model card records every setting that affects a score."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import safetensors
import safetensors.torch
import torch
from pydantic import Field, FiniteFloat
from torch import Tensor, nn

from flickerlab.errors import InputError
from flickerlab.networks.catalog import RESNET50, SWIN_T
from flickerlab.opinion.tig.deformable import create_deformable_blocks
from flickerlab.opinion.tig.design import TrainingConfig
from flickerlab.opinion.tig.features import Features
from flickerlab.opinion.tig.frames import FEATURE_WIDTHS, FeatureGroup
from flickerlab.opinion.tig.head import Head
from flickerlab.opinion.tig.manifest import Split
from flickerlab.opinion.tig.segments import FIXED_CAPACITY, ComplexityStatistics, segment_frames
from flickerlab.outputs import OutputFile, match_safetensors_key, write_output
from flickerlab.results.result import Record, StoredRecord

PROTOCOL = {"model": "tig-svqa", "version": 1, "resnet50": RESNET50.tensors_sha256, "swin-t": SWIN_T.tensors_sha256}
"""Increment the version whenever the definition of the features or the head changes."""
_CARD_METADATA_KEY = "flickerlab.mos"


class SourceRecord(Record):
    split: Split
    references: list[str]
    """Content hashes of the source's reference clips."""


class BestEpoch(Record):
    """The epoch with the best validation result."""

    epoch: int
    srcc: float | None
    rmse: float


class ModelCard(StoredRecord):
    format: Literal[1] = 1
    protocol: dict[str, Any]
    without: list[str]
    memory: ComplexityStatistics
    mos_mean: FiniteFloat
    mos_deviation: FiniteFloat = Field(gt=0)
    schedule: TrainingConfig
    sources: dict[str, SourceRecord]
    choices: list[BestEpoch] = Field(default_factory=list)
    """Best epoch of head training, then of end-to-end training if it ran."""
    provenance: dict[str, str] = Field(default_factory=dict)


def get_input_groups(without: Collection[str]) -> list[FeatureGroup]:
    """Return the feature groups that are input to the head, in concatenation order."""
    groups: list[FeatureGroup] = ["fine", "coarse", "magnitudes"]
    return [group for group in groups if group not in without]


class Model(nn.Module):
    """A TIG-SVQA model. Obtain one from `train` or `Model.load`.

    Args:
        card: The model card: ablations, training configuration, training set statistics and source splits.

    Example::

        model = mos.Model.load("model.safetensors")
        score = mos.predict("restored.mp4", "truth.mp4", model)
    """

    def __init__(self, card: ModelCard) -> None:
        super().__init__()
        self.card, self.inputs = card, get_input_groups(card.without)
        self.head = Head(sum(FEATURE_WIDTHS[group] for group in self.inputs), card.without, card.schedule.dropout)
        self.deformable = None if "dw-sa" in card.without else create_deformable_blocks()

    def assign_segments(self, features: Features) -> Tensor:
        """Return the (T,) segment index of each feature row."""
        without, memory = self.card.without, self.card.memory
        costs = features["complexity"][:, 0] / memory.median
        if "segmentation" in without:
            return torch.arange(len(costs))
        if "temporal-guidance" in without:
            return torch.from_numpy(segment_frames(np.ones_like(costs), FIXED_CAPACITY))
        capacity = FIXED_CAPACITY if "adaptive-capacity" in without else memory.compute_capacity(costs)
        return torch.from_numpy(segment_frames(costs, capacity))

    def concatenate_features(self, features: Features, coarse: Tensor | None = None) -> Tensor:
        """Return the (T, features) input of the head. `coarse`, if not None, replaces `features["coarse"]`."""
        overrides = {} if coarse is None else {"coarse": coarse}
        return torch.cat(
            [overrides[group] if group in overrides else torch.tensor(features[group]) for group in self.inputs], dim=1
        )

    @torch.no_grad()
    def predict_score(self, features: Features) -> float:
        """Return one clip's MOS on the scale of the training ratings, not clamped to their range."""
        standardized_score = self.eval().head([self.concatenate_features(features)], [self.assign_segments(features)])
        return self.card.mos_mean + self.card.mos_deviation * float(standardized_score)

    @staticmethod
    def make_output(path: str | os.PathLike[str]) -> OutputFile:
        return OutputFile(Path(path), match_safetensors_key(_CARD_METADATA_KEY))

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the weights and the model card as safetensors.

        Args:
            path: Output file.
            overwrite: Replace an existing file that is not a flickerlab model.

        Raises:
            UsageError: `path` holds another file and `overwrite` is false.
            WriteError: The file cannot be written.
        """
        content = safetensors.torch.save(self.state_dict(), {_CARD_METADATA_KEY: self.card.to_json()})
        write_output(self.make_output(path), content, overwrite=overwrite)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Load a model.

        Args:
            path: A safetensors file written by `train` or `save`.

        Returns:
            The model, in evaluation mode.

        Raises:
            InputError: The file is missing or corrupt, or has a different format or feature protocol.
        """
        if not Path(path).is_file():
            raise InputError(f"The model file {path} does not exist. Create one with `flickerlab mos train`.")
        try:
            with safetensors.safe_open(path, "pt") as file:
                card = ModelCard.model_validate_json((file.metadata() or {})[_CARD_METADATA_KEY])
                state = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (safe_open is not a dict)
            with torch.random.fork_rng(devices=[]):
                model = cls(card)
            model.load_state_dict(state)
        except KeyError:
            raise InputError(
                f"{path} has no {_CARD_METADATA_KEY} metadata, so `flickerlab mos train` did not write it."
            ) from None
        except (OSError, ValueError, RuntimeError, safetensors.SafetensorError) as error:
            raise InputError(f"{path} is corrupt, or is not an opinion model of format 1: {error!s:.300}") from error
        if card.protocol != PROTOCOL:
            raise InputError(f"{path} was trained with a different feature protocol. Retrain it with this version.")
        if not all(tensor.isfinite().all() for tensor in state.values()):
            raise InputError(f"{path} is corrupt: its tensors contain NaN or infinity.")
        return model.eval()
