"""The one type that turns frames into small rows of named features."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from flickerlab.features.batch import AlignedFrame, FramePair, PairBatch

Rows = NDArray[np.float64]
Features = Mapping[str, Tensor]
"""By column name, each (T, ...). A row that starts with NaN abstains."""
SCALAR: Mapping[str, tuple[int, ...]] = {"value": ()}


@dataclass(frozen=True, eq=False)
class FeatureExtractor:
    name: str
    extract: Callable[[PairBatch], Features]
    """Runs on the batch's device, and reads nothing back from it, unless `runs_on_host`."""
    columns: Mapping[str, tuple[int, ...]]
    """The shape of each feature in one row. One length of the last column may be -1."""
    unit: Literal["frame", "pair", "window", "tile"] = "pair"
    """What a row describes. Tiles are sampled, unless the run is exhaustive."""
    requires: tuple[Callable[[FramePair], object], ...] = ()
    """Host work for each pair, such as flow. It is done before the device is locked."""
    runs_on_host: bool = False
    finalize: Callable[[Mapping[str, Any]], Mapping[str, Any]] | None = None
    """Reduces one row's downloaded arrays to its columns, on the host."""
    pairs: Literal["scored", "anchored", "interpolated", "matched", "all"] = "scored"
    """Of the scored pairs: all, those that end on a frame of the anchor, or the others. "matched" adds the anchor's
    cuts and flashes, and "all" is every pair of the output."""
    skipped_end_frames: int = 0
    max_rows: int | None = None
    """Extract only this many, evenly spaced."""
    split_windows: Callable[[int], Iterable[range]] | None = None
    """The windows of a run of this many frames."""
    context_frames: int = 0
    """Frames added on each side of a window, where the run has them."""
    has_row_per_frame: bool = False
    """A window gives one row for each frame, and runs continue across cuts."""
    is_anchor_only: bool = False
    """Its rows are shared by every output of one anchor."""
    denoises_source: bool = False
    is_cached: bool = True

    def to_rows(self, features: Mapping[str, NDArray[Any]]) -> Rows:
        """Flatten downloaded features to (T, K)."""
        if self.finalize:
            items = [
                self.finalize(dict(zip(features, row, strict=True))) for row in zip(*features.values(), strict=True)
            ]
            features = {name: np.array([item[name] for item in items]) for name in self.columns}
        columns = [features[name].reshape(len(features[name]), prod(features[name].shape[1:])) for name in self.columns]
        return np.concatenate(columns, axis=1, dtype=np.float64)


@dataclass(frozen=True)
class FeatureTable:
    """Rows of one extractor. `table[name]` is that column, with shape (row_count, *its shape)."""

    extractor: FeatureExtractor
    rows: Rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, name: str) -> Rows:
        start = 0
        for column, shape in self.extractor.columns.items():
            if column == name:
                values = self.rows[:, start : None if -1 in shape else start + prod(shape)]
                return values.reshape(len(self), *shape)
            start += prod(shape)
        raise KeyError(name)


def mask_rows(features: Features, abstains: Tensor) -> Features:
    """Return `features` with NaN in the rows where the (T,) boolean `abstains` is true."""
    return {
        name: values.masked_fill(abstains.view(-1, *[1] * (values.ndim - 1)), torch.nan)
        for name, values in features.items()
    }


def map_frames(compute: Callable[[AlignedFrame], float | Sequence[float]]) -> Callable[[PairBatch], Features]:
    """Return a host `extract` for the column "value", from a function of one frame."""
    return lambda batch: {"value": torch.from_numpy(np.array([*map(compute, batch.frames.frames)], np.float64))}


def map_pairs(compute: Callable[[FramePair], Any]) -> Callable[[PairBatch], Features]:
    """Return a host `extract` for the column "value", from a function of one pair that returns NaN to abstain."""
    return lambda batch: {"value": torch.from_numpy(np.array([*map(compute, batch.pairs)], np.float64))}
