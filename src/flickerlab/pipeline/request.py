"""A request for one extractor's features at one position, and the requests that cover a clip."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from flickerlab.features.extractor import FeatureExtractor
from flickerlab.ops.box import Box
from flickerlab.pipeline.schedule import FrameSchedule


class Request(NamedTuple):
    position: int
    """Of the first frame that it needs."""
    extractor: FeatureExtractor
    tile: Box | None = None
    window: range = range(0)
    """Without its context."""
    run: range = range(0)
    """The frames that the window was split from."""
    branch: int = 0

    @property
    def frame_count(self) -> int:
        if self.extractor.unit == "window":
            return min(self.window.stop + self.extractor.context_frames, self.run.stop) - self.position
        return 1 if self.extractor.unit == "frame" else 2

    @property
    def local_window(self) -> range:
        return range(self.window.start - self.run.start, self.window.stop - self.run.start)


def list_requests(extractors: Iterable[FeatureExtractor], schedule: FrameSchedule, branch: int) -> Iterator[Request]:
    """Yield every request of those extractors that are not sampled."""
    for extractor in dict.fromkeys(extractors):
        if extractor.unit in ("frame", "pair"):
            positions = _select_positions(extractor, schedule)
            if extractor.max_rows is not None and len(positions) > extractor.max_rows:
                positions = positions[np.linspace(0, len(positions) - 1, extractor.max_rows).round().astype(int)]
            yield from (Request(position, extractor, branch=branch) for position in positions.tolist())
        elif extractor.split_windows:
            for run in schedule.list_runs(across_cuts=extractor.has_row_per_frame):
                for window in (run[local.start : local.stop] for local in extractor.split_windows(len(run))):
                    position = max(run.start, window.start - extractor.context_frames)
                    yield Request(position, extractor, None, window, run, branch)


def _select_positions(extractor: FeatureExtractor, schedule: FrameSchedule) -> np.ndarray:
    if extractor.unit == "frame":
        return np.flatnonzero(schedule.scored_frames)
    positions = np.arange(extractor.skipped_end_frames, schedule.length - 1 - extractor.skipped_end_frames)
    is_scored, ends_on_anchor = schedule.scored_pairs[positions], (positions + 1) % schedule.alignment.step == 0
    masks = {
        "scored": is_scored,
        "anchored": is_scored & ends_on_anchor,
        "interpolated": is_scored & ~ends_on_anchor,
        "matched": schedule.matched_pairs[positions],
        "all": np.ones_like(is_scored),
    }
    return positions[masks[extractor.pairs]]
