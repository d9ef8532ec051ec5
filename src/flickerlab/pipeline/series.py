"""Condenses a run to a few hundred points for each charted metric."""

from collections.abc import Iterable
from math import ceil

import numpy as np

from flickerlab.metrics.base import Metric
from flickerlab.pipeline.feature_store import FeatureStore, FeatureView
from flickerlab.results.result import Event, Timeline

_MAX_POINTS = 400


def build_timeline(frames: range, store: FeatureStore, metrics: Iterable[Metric], events: list[Event]) -> Timeline:
    bin_frames = ceil(len(frames) / _MAX_POINTS)
    bins = [range(start, min(start + bin_frames, len(frames))) for start in range(0, len(frames), bin_frames)]
    series: dict[str, list[float | None]] = {}
    for metric in (metric for metric in metrics if metric.is_charted):
        if metric.rule.is_event:
            severities = np.zeros(len(bins))
            for event in (event for event in events if event.kind == metric.name and event.origin != "inherited"):
                first, last = ((frame - frames.start) // bin_frames for frame in (event.first_frame, event.last_frame))
                severities[first : last + 1] = severities[first : last + 1].clip(event.severity)
            series[metric.name] = [round(float(severity), 3) for severity in severities]
        else:
            values = (metric.pool(FeatureView(store, span)).value for span in bins)
            series[metric.name] = [None if value is None else round(value, 3) for value in values]
    return Timeline(first_frame=frames.start, frames_per_point=bin_frames, series=series)
