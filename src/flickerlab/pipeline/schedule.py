"""Which frames and pairs are scored, and how they group into shots. A pair has its first frame's position."""

from bisect import bisect
from itertools import pairwise

import numpy as np

from flickerlab.alignment.record import Alignment
from flickerlab.results.result import FrameRange

MIN_SHOT_PAIRS = 8
"""In pairs. Shorter shots are pooled with their neighbours."""


class FrameSchedule:
    def __init__(self, alignment: Alignment) -> None:
        self.alignment = alignment
        self.length = len(alignment.frames)
        step, numbers = alignment.step, alignment.anchor_frames
        starts = np.arange(0, self.length - step, step)
        ends = starts + step
        joined = (numbers[starts] >= 0) & (numbers[ends] == numbers[starts] + 1)
        unbroken = joined & ~np.isin(ends, alignment.cuts) & ~alignment.flashes[ends]
        self.scored_pairs, self.matched_pairs = np.zeros((2, self.length), bool)
        self.scored_pairs[: len(starts) * step] = np.repeat(unbroken, step)
        self.matched_pairs[: len(starts) * step] = np.repeat(joined if step == 1 else unbroken, step)
        self.scored_frames = (numbers >= 0) | self.scored_pairs
        self.shots = [range(start, stop) for start, stop in pairwise([0, *alignment.cuts, self.length])]
        self.spans = self._pool_short_shots()

    def list_scored_pairs(self, span: range) -> np.ndarray:
        return span.start + np.flatnonzero(self.scored_pairs[span.start : span.stop])

    def list_runs(self, across_cuts: bool) -> list[range]:
        """Return the runs of scored frames that are consecutive in both clips."""
        frames = np.flatnonzero(self.scored_frames)
        links = (self.matched_pairs if across_cuts else self.scored_pairs)[frames[:-1]]
        return [
            range(int(run[0]), int(run[-1]) + 1) for run in np.split(frames, np.flatnonzero(~links) + 1) if run.size
        ]

    def get_source_context(self, position: int, radius: int = 0) -> range:
        """Return the anchor's frames on both sides of a pair, and up to `radius` more each way within its run."""
        step = self.alignment.step
        start_position = first = last = position // step * step
        while first > max(0, start_position - radius * step) and self.scored_pairs[first - step]:
            first -= step
        while last < start_position + radius * step and self.scored_pairs[last + step]:
            last += step
        return range(first, last + 2 * step, step)

    def map_shots_to_spans(self) -> list[int]:
        starts = [span.start for span in self.spans]
        return [bisect(starts, shot.start) - 1 for shot in self.shots]

    def to_frame_range(self, span: range) -> FrameRange:
        return FrameRange(first_frame=self.alignment.frames[span[0]], last_frame=self.alignment.frames[span[-1]])

    def _pool_short_shots(self) -> list[range]:
        spans: list[range] = []
        for shot in self.shots:
            if spans and len(self.list_scored_pairs(spans[-1])) < MIN_SHOT_PAIRS:
                shot = range(spans.pop().start, shot.stop)
            spans.append(shot)
        if len(spans) > 1 and len(self.list_scored_pairs(spans[-1])) < MIN_SHOT_PAIRS:
            spans[-2:] = [range(spans[-2].start, self.length)]
        return spans
