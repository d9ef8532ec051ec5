"""A detector's input and output, and the series operations that detectors share."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import uniform_filter1d

from flickerlab.features.batch import FramePair, PairBatch
from flickerlab.features.blank import is_any_blank
from flickerlab.features.extractor import FeatureExtractor, Features, FeatureTable, Rows, mask_rows
from flickerlab.ops.box import Box
from flickerlab.rules import Role

MIN_SEVERITY = 0.3
"""Weaker detections are dropped, even from the timeline. An event counts from severity 1."""


@dataclass(frozen=True)
class PairSequence:
    """Consecutive pairs within one shot."""

    frames: NDArray[np.int64]
    """Pair i runs from frames[i] to frames[i + 1]."""
    cut_bleed: NDArray[np.float32]
    """For each frame, the weight of the previous shot's last frame in the output."""
    read_table: Callable[[FeatureExtractor, NDArray[np.int64]], FeatureTable]
    """Returns the rows of the pairs that end on some frames."""

    def get_table(self, extractor: FeatureExtractor) -> FeatureTable:
        """Return one row for each pair, with NaN where the extractor abstained, or no rows if it always did."""
        return self.read_table(extractor, self.frames[1:])


@dataclass(frozen=True)
class DetectorInput:
    sequences: list[PairSequence]
    area: Box
    """The scored part of the output. Extractors count pixels from its corner."""
    role: Role

    def drop_pairs(self, last_frames: Sequence[int]) -> DetectorInput:
        """Return this input without the pairs that end on `last_frames`."""
        parts = [
            PairSequence(sequence.frames[start : stop + 1], sequence.cut_bleed[start : stop + 1], sequence.read_table)
            for sequence in self.sequences
            for start, stop in find_runs(~np.isin(sequence.frames[1:], last_frames))
        ]
        return replace(self, sequences=parts)


@dataclass(frozen=True)
class Detection:
    first_frame: int
    last_frame: int
    severity: float
    description: str
    box: Box | None = None
    """Within the scored area. None is all of it."""
    inherited: bool = False
    """The anchor has it too. With no anchor, the output is its own anchor, so every detection is inherited."""
    period: int | None = None
    explained_frames: Sequence[int] = ()
    """The pairs that end on these frames would trigger every later detector, and are withheld from them."""


@dataclass(frozen=True)
class Detector:
    kind: str
    summary: str
    extractors: tuple[FeatureExtractor, ...]
    detect: Callable[[DetectorInput], Iterable[Detection]]
    precedence: int
    """One fault triggers several detectors. The one with the lowest value runs first and names it."""
    finding: str
    advice: str
    """With `finding`, the diagnosis of a failure. Both are format strings with the field `period`."""
    version: int = 1


def make_detector_extractor(
    name: str, extract: Callable[[PairBatch], Features], columns: Mapping[str, tuple[int, ...]], **options: Any
) -> FeatureExtractor:
    """Return an extractor over anchored pairs, which abstains on blank frames: a sanity check reports those."""
    return FeatureExtractor(
        name,
        lambda batch: mask_rows(extract(batch), is_any_blank(*batch.anchored)),
        columns,
        requires=(FramePair.get_anchor_flow,),
        pairs="anchored",
        **options,
    )


def find_runs(flags: NDArray[np.bool_]) -> Iterator[tuple[int, int]]:
    """Yield the start and stop of each run of true values."""
    edges = np.flatnonzero(np.diff(np.r_[False, flags, False]))
    return zip(edges[::2].tolist(), edges[1::2].tolist(), strict=True)


def compute_running_mean(series: Rows, length: int) -> Rows:
    return uniform_filter1d(series, length, axis=0, mode="reflect")


def compute_reversal_score(scores: Rows, max_gap: int) -> Rows:
    """Return, for each i, the maximum of min(|scores[i]|, |scores[j]|) over opposite-sign j with |i - j| <= max_gap."""
    magnitudes, reversals = np.abs(scores), np.zeros_like(scores)
    for gap in range(1, max_gap + 1):
        matched = np.minimum(magnitudes[gap:], magnitudes[:-gap]) * (scores[gap:] * scores[:-gap] < 0)
        np.maximum(reversals[gap:], matched, out=reversals[gap:])
        np.maximum(reversals[:-gap], matched, out=reversals[:-gap])
    return reversals


def find_bursts(severities: Rows, max_gap: int) -> Iterator[slice]:
    """Yield runs of high severities with at most `max_gap` lower ones between: from 1, then from MIN_SEVERITY."""
    is_covered = np.zeros(len(severities), bool)
    for threshold in (1, MIN_SEVERITY):
        indices = np.flatnonzero(severities >= threshold)
        for run in np.split(indices, np.flatnonzero(np.diff(indices) > max_gap + 1) + 1) if indices.size else ():
            if not is_covered[span := slice(run[0], run[-1] + 1)].any():
                is_covered[span] = True
                yield span


def compute_regions_box(is_selected: NDArray[np.bool_], area: Box) -> Box:
    """Return the bounding box of the true regions of a grid that covers `area`."""
    (rows, columns), (row_count, column_count) = np.nonzero(is_selected), is_selected.shape
    return Box.from_edges(
        int(columns.min()) * area.width // column_count,
        int(rows.min()) * area.height // row_count,
        int(columns.max() + 1) * area.width // column_count,
        int(rows.max() + 1) * area.height // row_count,
    )


def compute_excess_change(change: Any, allowed: Any) -> Any:
    """Return the part of `change` outside the interval between 0 and `allowed`, for arrays or tensors.

    An output may keep the anchor's change, or remove any fraction of it. Only the excess was added.
    """
    return change - change.clip(allowed.clip(max=0), allowed.clip(min=0))
