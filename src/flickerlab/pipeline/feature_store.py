"""Holds one branch's feature rows, and gives a metric those of a range of frames."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod

import numpy as np

from flickerlab.features.extractor import FeatureExtractor, FeatureTable, Rows
from flickerlab.metrics.base import TileSample
from flickerlab.pipeline.request import Request
from flickerlab.pipeline.sampling import SampledTile
from flickerlab.results.result import Event


class FeatureStore:
    def __init__(self, length: int) -> None:
        self._length = length
        self.tiles: dict[Request, Rows] = {}
        self.tables: dict[FeatureExtractor, np.ndarray] = {}
        """(length, K) float32, with NaN where the extractor abstained or was not run. Absent if it always abstained."""
        self._windows: dict[FeatureExtractor, dict[int, Rows]] = {}

    def add_rows(self, request: Request, values: Rows) -> None:
        extractor = request.extractor
        if extractor.unit == "tile":
            self.tiles[request] = values
        elif _has_window_rows(extractor):
            self._windows.setdefault(extractor, {})[request.window.start] = values
        elif values.size and not np.isnan(values[0]):
            positions = list(request.window) or [request.position]
            if extractor not in self.tables:
                self.tables[extractor] = np.full((self._length, values.size // len(positions)), np.nan, np.float32)
            self.tables[extractor][positions] = values.reshape(len(positions), -1)

    def get_table(self, extractor: FeatureExtractor, span: range) -> FeatureTable:
        """Return the rows in `span` that did not abstain."""
        if not _has_window_rows(extractor):
            return self.read_table(extractor, self.list_positions(extractor, span))
        windows, width = self._windows.get(extractor, {}), sum(map(prod, extractor.columns.values()))
        values = np.concatenate([np.zeros(0), *(windows[start] for start in span if start in windows)])
        return FeatureTable(extractor, values.reshape(-1, width))

    def list_positions(self, extractor: FeatureExtractor, span: range) -> np.ndarray:
        """Return the positions in `span` that have a row."""
        if extractor not in self.tables:
            return np.zeros(0, int)
        return span.start + np.flatnonzero(~np.isnan(self.tables[extractor][span.start : span.stop, 0]))

    def read_table(self, extractor: FeatureExtractor, positions: np.ndarray) -> FeatureTable:
        """Return a row for each position, or no rows if the extractor always abstained."""
        rows = self.tables[extractor][positions].astype(float) if extractor in self.tables else np.zeros((0, 0))
        return FeatureTable(extractor, rows)


@dataclass(frozen=True)
class FeatureView:
    """The `FeatureSource` of a range of positions."""

    store: FeatureStore
    span: range
    samples: Sequence[Sequence[SampledTile]] = ()
    """One for each shot in `span`."""
    events: list[Event] = field(default_factory=list)

    def get_table(self, extractor: FeatureExtractor) -> FeatureTable:
        return self.store.get_table(extractor, self.span)

    def get_events(self) -> list[Event]:
        return self.events

    def get_samples(self, extractors: Sequence[FeatureExtractor]) -> list[TileSample]:
        def collect_rows(extractor: FeatureExtractor, sample: Sequence[SampledTile]) -> FeatureTable:
            requests = (Request(tile.position, extractor, tile.box) for tile in sample)
            return FeatureTable(extractor, np.array([self.store.tiles[request] for request in requests]))

        return [
            TileSample(
                {extractor: collect_rows(extractor, sample) for extractor in extractors},
                np.array([tile.weight for tile in sample], float),
            )
            for sample in self.samples
            if sample
        ]


def _has_window_rows(extractor: FeatureExtractor) -> bool:
    return extractor.unit == "window" and not extractor.has_row_per_frame
