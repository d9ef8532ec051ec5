"""Geometry of the timeline chart. Coordinates are percentages, so that a lane scales to any width."""

from dataclasses import dataclass
from itertools import groupby
from math import ceil, isfinite

from flickerlab.results.result import Event, FrameRange, Result, Timeline

_MAX_POINTS = 600
_MAX_EVENTS_PER_LANE = 200
_Y_AXIS_SCALE = 1.15
_MIN_SPAN_PERCENT = 0.3


@dataclass(frozen=True)
class Lane:
    name: str
    worst: float | None
    line: str
    area: str
    limit: float | None
    """The y coordinate of the threshold line, from the top."""
    events: list[Event]


class Chart:
    def __init__(self, result: Result) -> None:
        self._result = result
        self._first_frame = result.shots[0].first_frame
        self._frame_count = result.shots[-1].last_frame + 1 - self._first_frame

    def compute_span(self, frame_range: FrameRange) -> tuple[str, str]:
        """Return the left edge and width of `frame_range`. A minimum width keeps one frame of a long clip visible."""
        left = self._to_x_percent(frame_range.first_frame)
        width = max(_MIN_SPAN_PERCENT, self._to_x_percent(frame_range.last_frame + 1) - left)
        return f"{min(left, 100 - width):.2f}%", f"{width:.2f}%"

    def compute_ticks(self) -> list[tuple[int, str]]:
        """Return `(frame_index, x)` for up to 5 round indices, where `x` is the centre of the frame."""
        step = next(s for power in range(19) for s in (10**power * k for k in (1, 2, 5)) if 5 * s >= self._frame_count)
        frames = range(ceil(self._first_frame / step) * step, self._first_frame + self._frame_count, step)
        return [(frame, f"{self._to_x_percent(frame + 0.5):.2f}%") for frame in frames]

    def build_lanes(self) -> list[Lane]:
        timeline = self._result.timeline or Timeline(first_frame=0, frames_per_point=1, series={})
        names = dict.fromkeys([*timeline.series, *(event.kind for event in self._result.events)])
        events_first = sorted(names, key=lambda name: name not in self._result.event_kinds)
        return [self._build_lane(name, timeline) for name in events_first]

    def _to_x_percent(self, frame: float) -> float:
        return min(100, 100 * (frame - self._first_frame) / self._frame_count)

    def _build_lane(self, name: str, timeline: Timeline) -> Lane:
        is_severity = name in self._result.event_kinds
        select_worst = max if is_severity else min
        series = timeline.series.get(name, [])
        bin_size = max(1, ceil(len(series) / _MAX_POINTS))
        points = [
            select_worst((v for v in series[start : start + bin_size] if v is not None and isfinite(v)), default=None)
            for start in range(0, len(series), bin_size)
        ]
        values = [point for point in points if point is not None]
        limits = {check.name: check.limit for check in self._result.checks or []}
        limit = limits.get(name, 1 if is_severity else None)
        y_max = _Y_AXIS_SCALE * max(1, limit or 0, *values)

        def to_y_percent(value: float) -> float:
            return round(100 * (1 - max(0, value) / y_max), 1)

        def format_x(index: int) -> str:
            return f"{self._to_x_percent(timeline.first_frame + index * bin_size * timeline.frames_per_point):.2f}"

        line = area = ""
        for is_measured, run in groupby(range(len(points)), key=lambda index: points[index] is not None):
            if is_measured:
                indices = list(run)
                steps = "".join(f"V{to_y_percent(points[index] or 0)}H{format_x(index + 1)}" for index in indices)
                line += f"M{format_x(indices[0])} {to_y_percent(points[indices[0]] or 0)}{steps}"
                area += f"M{format_x(indices[0])} 100{steps}V100Z"
        events = [event for event in self._result.events if event.kind == name][:_MAX_EVENTS_PER_LANE]
        worst = select_worst(values, default=None)
        return Lane(name, worst, line, area, None if limit is None else to_y_percent(limit), events)
