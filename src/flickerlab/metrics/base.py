"""What a metric is: feature extractors, a function that pools their rows, and a gate rule."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from flickerlab.features.extractor import FeatureExtractor, FeatureTable, Rows
from flickerlab.results.result import Event, Measurement
from flickerlab.rules import GateRule


@dataclass(frozen=True)
class TileSample:
    """One shot's tiles, in the order of their strata."""

    tables: dict[FeatureExtractor, FeatureTable]
    weights: Rows
    """The number of tiles that each one represents."""


class FeatureSource(Protocol):
    """The features of a range of frames."""

    def get_table(self, extractor: FeatureExtractor) -> FeatureTable:
        """Return the rows that did not abstain."""

    def get_samples(self, extractors: Sequence[FeatureExtractor]) -> list[TileSample]: ...

    def get_events(self) -> list[Event]:
        """Return the events, including those under the threshold."""


Pool = Callable[[FeatureSource], Measurement]


@dataclass(frozen=True)
class Metric:
    name: str
    summary: str
    higher_is_better: bool
    extractors: tuple[FeatureExtractor, ...]
    pool: Pool
    needs: Literal["nothing", "anchor", "reference", "source"] = "nothing"
    models: tuple[str, ...] = ()
    """The fields of `Models` that its extractors use."""
    per_shot: bool = True
    crops_border: bool = False
    is_charted: bool = False
    """Its series is stored in the result's timeline."""
    rule: GateRule = field(default_factory=GateRule)
    version: int = 1
    """Incremented whenever the definition changes."""

    @property
    def accepts_single_frame(self) -> bool:
        return all(extractor.unit == "frame" or extractor.has_row_per_frame for extractor in self.extractors)

    @property
    def is_sampled(self) -> bool:
        return any(extractor.unit == "tile" for extractor in self.extractors)


def make_mean_pool(extractor: FeatureExtractor, abstain_reason: str | None = None) -> Pool:
    """Return a pool that averages the column "value"."""

    def pool_mean(source: FeatureSource) -> Measurement:
        if not (table := source.get_table(extractor)):
            return Measurement(value=None, reason=abstain_reason)
        return Measurement(value=float(table["value"].mean()))

    return pool_mean
