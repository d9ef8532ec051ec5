"""Measures an aligned clip: one pass over every pair, then larger samples where they are requested."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain

import numpy as np

from flickerlab.detectors.base import DetectorInput, PairSequence
from flickerlab.detectors.registry import detect_events
from flickerlab.features.extractor import FeatureExtractor, FeatureTable
from flickerlab.metrics.base import Metric
from flickerlab.ops.box import Box
from flickerlab.pipeline.executor import FeatureExecutor
from flickerlab.pipeline.feature_store import FeatureStore, FeatureView
from flickerlab.pipeline.request import Request, list_requests
from flickerlab.pipeline.sampling import SampledTile, sample_tiles
from flickerlab.results.result import Event, Measurement, ShotMeasurements, WorstRange

MAX_DOUBLINGS = 3
"""The first sample is doubled at most this often, to bring each interval within the larger of these half-widths:"""
MAX_HALF_WIDTH, MAX_RELATIVE_HALF_WIDTH = 0.01, 0.2
_WORST_RANGE_TOLERANCE = 0.1
_MIN_CUT_BLEED_WEIGHT = 0.5
"""An unrecognised frame with this much of the previous shot in it is still given to the detectors."""


class Evaluator:
    def __init__(
        self, executor: FeatureExecutor, metrics: Mapping[str, Metric], sizing_metrics: list[Metric], seed: int | None
    ) -> None:
        """Metrics come from the executor's first branch, and events from its last.

        `sizing_metrics` set the sample's size, so that a value does not depend on what else was requested. With no
        `seed`, every pixel is scored.
        """
        self._executor, self._metrics, self._seed = executor, metrics, seed
        self._schedule = executor.branches[0].schedule
        self.stores = [FeatureStore(branch.schedule.length) for branch in executor.branches]
        self.events: list[Event] = []
        """Set by `measure_clip`. It includes those under the threshold."""
        self._doublings = [0] * len(self._schedule.spans)
        self._pair_count = int(self._schedule.scored_pairs.sum())
        is_sampled = seed is not None and any(metric.is_sampled for metric in metrics.values())
        self._sizing_metrics = sizing_metrics if is_sampled else []

    def measure_clip(self) -> dict[str, Measurement]:
        """Return the metrics of the whole clip. They depend on no limit."""
        sampled = dict.fromkeys(range(len(self._doublings)), (*self._metrics.values(), *self._sizing_metrics))
        extractors: list[list[FeatureExtractor]] = [[] for _ in self.stores]
        for metric in self._metrics.values():
            extractors[-1 if metric.rule.is_event else 0] += metric.extractors
        requests = (
            list_requests(extractors[index], branch.schedule, index)
            for index, branch in enumerate(self._executor.branches)
        )
        self._extract_rows(chain(*requests, self._list_tile_requests(sampled)), "Measuring")
        if any(metric.rule.is_event for metric in self._metrics.values()):
            self.events = detect_events(self._make_detector_input())
        view = self._view_clip()
        for _ in range(MAX_DOUBLINGS):
            if not all(_is_precise(metric.pool(view)) for metric in self._sizing_metrics):
                self._doublings = [count + 1 for count in self._doublings]
                self._extract_rows(self._list_tile_requests(sampled), "Narrowing the intervals")
                view = self._view_clip()
        return {name: metric.pool(view) for name, metric in self._metrics.items()}

    def measure_shots(self) -> list[ShotMeasurements]:
        return [
            ShotMeasurements(
                **self._schedule.to_frame_range(span).model_dump(),
                metrics=self._pool_shot(shot, self._metrics),
                worst={
                    name: worst for name, metric in self._metrics.items() if (worst := self._find_worst(metric, span))
                },
                events=self._select_events(span),
                unrecognised_frames=int(self._schedule.alignment.unrecognised[span.start : span.stop].sum()),
            )
            for shot, span in enumerate(self._schedule.spans)
        ]

    def extend_sample(
        self, metrics_by_shot: Mapping[int, Mapping[str, Metric]], doubles_sample: bool
    ) -> dict[int, dict[str, Measurement]]:
        """Return sampled metrics of some shots, after doubling their samples if `doubles_sample`."""
        for shot in metrics_by_shot:
            self._doublings[shot] += doubles_sample
        requests = self._list_tile_requests({shot: [*metrics.values()] for shot, metrics in metrics_by_shot.items()})
        self._extract_rows(requests, "Extending the sample")
        return {shot: self._pool_shot(shot, metrics) for shot, metrics in metrics_by_shot.items()}

    def _extract_rows(self, requests: Iterable[Request], stage_name: str) -> None:
        for request, rows in self._executor.extract_rows(requests, stage_name):
            self.stores[request.branch].add_rows(request, rows)

    def _make_detector_input(self) -> DetectorInput:
        branch, store = self._executor.branches[-1], self.stores[-1]
        alignment = branch.schedule.alignment
        step, first_frame = alignment.step, alignment.frames.start
        is_unmatched = alignment.unrecognised & (alignment.cut_bleed < _MIN_CUT_BLEED_WEIGHT)
        starts = np.flatnonzero((branch.schedule.scored_pairs & ~is_unmatched)[::step]) * step

        def read_table(extractor: FeatureExtractor, last_frames: np.ndarray) -> FeatureTable:
            return store.read_table(extractor, last_frames - first_frame - 1)

        runs = np.split(starts, np.flatnonzero(np.diff(starts) > step) + 1) if starts.size else []
        positions = (np.r_[run, run[-1] + step] for run in runs)
        sequences = [PairSequence(run + first_frame, alignment.cut_bleed[run], read_table) for run in positions]
        return DetectorInput(sequences, alignment.placement.output, branch.inputs.role)

    def _view_clip(self) -> FeatureView:
        samples = [self._sample_shot(shot) for shot in range(len(self._doublings))]
        return FeatureView(self.stores[0], range(self._schedule.length), samples, self.events)

    def _pool_shot(self, shot: int, metrics: Mapping[str, Metric]) -> dict[str, Measurement]:
        span = self._schedule.spans[shot]
        view = FeatureView(self.stores[0], span, [self._sample_shot(shot)], self._select_events(span))
        return {name: metric.pool(view) for name, metric in metrics.items() if metric.per_shot}

    def _select_events(self, span: range) -> list[Event]:
        frames = self._schedule.alignment.frames[span.start : span.stop]
        return [event for event in self.events if event.first_frame <= frames[-1] and event.last_frame >= frames[0]]

    def _find_worst(self, metric: Metric, span: range) -> WorstRange | None:
        check, store, extractor = metric.rule.sanity_check, self.stores[0], metric.extractors[0]
        if check is None or not len(positions := store.list_positions(extractor, span)):
            return None
        length = min(check.window_length, len(positions))
        windows = [range(first, last + 1) for first, last in zip(positions, positions[length - 1 :], strict=False)]
        values = np.array([metric.pool(FeatureView(store, window)).value for window in windows], float)
        errors = -values if metric.higher_is_better else values
        first = last = worst = int(errors.argmax())
        # Report all of a fault that is longer than one window.
        is_similar = errors >= errors[worst] - _WORST_RANGE_TOLERANCE
        while first > 0 and is_similar[first - 1]:
            first -= 1
        while last + 1 < len(windows) and is_similar[last + 1]:
            last += 1
        frames = range(windows[first].start, windows[last].stop + (extractor.unit == "pair"))
        return WorstRange(**self._schedule.to_frame_range(frames).model_dump(), value=values[worst])

    def _sample_shot(self, shot: int) -> list[SampledTile]:
        pairs = self._schedule.list_scored_pairs(self._schedule.spans[shot])
        frame = Box(0, 0, *self._schedule.alignment.placement.output.size)
        doublings = None if self._seed is None else self._doublings[shot]
        return sample_tiles(pairs, self._pair_count, frame, doublings, (self._seed or 0, shot))

    def _list_tile_requests(self, metrics_by_shot: Mapping[int, Sequence[Metric]]) -> list[Request]:
        requests = dict.fromkeys(
            Request(tile.position, extractor, tile.box)
            for shot, metrics in metrics_by_shot.items()
            for tile in self._sample_shot(shot)
            for metric in metrics
            for extractor in metric.extractors
            if extractor.unit == "tile"
        )
        return [request for request in requests if request not in self.stores[0].tiles]


def _is_precise(measurement: Measurement) -> bool:
    if measurement.value is None or measurement.interval is None:
        return True
    half_width = measurement.interval[1] - measurement.value
    return half_width <= max(MAX_HALF_WIDTH, MAX_RELATIVE_HALF_WIDTH * abs(measurement.value))
