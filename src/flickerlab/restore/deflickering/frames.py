"""The frame loops of `deflicker`. They buffer a bounded number of frames and process them in a thread pool."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice, pairwise, takewhile
from typing import cast

import numpy as np

from flickerlab.alignment.scan import Inputs
from flickerlab.errors import InputError
from flickerlab.features.frame_view import FrameView
from flickerlab.flow.dis import Dis
from flickerlab.ops.image import CroppedImage, Pixels, resize_image
from flickerlab.pipeline.schedule import FrameSchedule
from flickerlab.pipeline.threads import ThreadBudget
from flickerlab.restore.deflickering import levels
from flickerlab.restore.deflickering.coarse import RADIUS_FRAMES, CoarseStep, compute_coarse_correction
from flickerlab.restore.deflickering.correspondence import Correspondence, compute_grid_size, convert_delta_to_rgb
from flickerlab.restore.deflickering.fine import DetailAccumulator, Reprojection
from flickerlab.video.frame import Frame

_LEVELS_FLOW = Dis(max_pixels=40_000)


@dataclass(frozen=True)
class _AlignedFrame:
    frame: Frame
    output: FrameView
    guide: FrameView
    """The source frame, or the output frame if there is no matching source frame."""
    continues_shot: bool
    """Whether the frame is in the same shot as the previous frame."""


_LinkedFrame = tuple[Frame, CoarseStep | None, Reprojection | None]
_FrameWindow = tuple[_LinkedFrame, list[CoarseStep], list[CoarseStep]]


@dataclass(frozen=True)
class DeflickerPipeline:
    inputs: Inputs
    schedule: FrameSchedule
    threads: ThreadBudget

    def deflicker_with_source(self, history_frames: float) -> Iterator[tuple[Frame, Pixels]]:
        area, estimator = self.schedule.alignment.placement.output, Dis()

        def link_frames(pair: tuple[_AlignedFrame, _AlignedFrame]) -> _LinkedFrame:
            earlier, later = pair
            if not later.continues_shot:
                return later.frame, None, None
            guides = earlier.guide, later.guide
            correspondence = Correspondence.estimate_between(*guides, estimator, compute_grid_size(area))
            step = CoarseStep.from_correspondence(
                correspondence,
                correspondence.align_cells(earlier.output, later.output),
                correspondence.align_cells(*guides),
            )
            return later.frame, step, Reprojection.from_flow(correspondence.motion, *guides)

        def correct_frame(window: _FrameWindow) -> tuple[Frame, Pixels, Reprojection | None]:
            (frame, _, reprojection), before, after = window
            image = frame.to_signal().read_rgb()
            if before or after:
                image[area.slices] += resize_image(
                    convert_delta_to_rgb(compute_coarse_correction(before, after)), area.size
                )
            return frame, image, reprojection

        history = DetailAccumulator(history_frames, self.threads.pool)
        for frame, image, reprojection in self.threads.map_items(
            correct_frame, _iter_windows(self.threads.map_items(link_frames, self._iter_pairs()))
        ):
            image[area.slices] = history.add_frame(image[area.slices], reprojection)
            yield frame, image

    def deflicker_without_source(self, tick: Callable[[], None]) -> Iterator[tuple[Frame, Pixels]]:
        """Measure the whole clip in a first pass, calling `tick` per frame, then return the corrected frames."""
        area = self.schedule.alignment.placement.output

        def measure_pair(pair: tuple[_AlignedFrame, _AlignedFrame]) -> Pixels | float:
            if not pair[1].continues_shot:
                return np.nan
            earlier, later = (aligned.output for aligned in pair)
            correspondence = Correspondence.estimate_between(earlier, later, _LEVELS_FLOW, compute_grid_size(area))
            return levels.measure_levels(correspondence, *correspondence.align_cells(earlier, later))

        def correct_frame(item: tuple[_AlignedFrame, levels.LevelCorrection]) -> tuple[Frame, Pixels]:
            image = item[0].frame.to_signal().read_rgb()
            image[area.slices] = item[1].apply_to(image[area.slices])
            return item[0].frame, image

        rows = np.empty((self.schedule.length, levels.COLUMN_COUNT), np.float32)
        for index, row in enumerate(self.threads.map_items(measure_pair, self._iter_pairs())):
            rows[index] = row
            tick()
        return self.threads.map_items(
            correct_frame, zip(self._iter_aligned_frames(), levels.compute_corrections(rows), strict=True)
        )

    def _iter_aligned_frames(self) -> Iterator[_AlignedFrame]:
        alignment, source = self.schedule.alignment, self.inputs.anchor
        source_indices, (output_box, source_box) = alignment.anchor_frames, alignment.placement
        outputs = self.inputs.output.iter_frames()
        sources = source.iter_frames(map(int, source_indices[source_indices >= 0])) if source else None
        linked = self.schedule.scored_pairs & ~alignment.unrecognised & ~np.roll(alignment.unrecognised, -1)
        for index, source_index in enumerate(source_indices):
            frame = _read_next_frame(outputs)
            guide = output = FrameView(CroppedImage(frame.to_signal(), output_box))
            if sources and source_index >= 0:
                guide = FrameView(
                    CroppedImage(_read_next_frame(sources).to_signal(), source_box, alignment.corrections.get(index))
                )
            yield _AlignedFrame(frame, output, guide, bool(index and linked[index - 1]))

    def _iter_pairs(self) -> Iterator[tuple[_AlignedFrame, _AlignedFrame]]:
        """Return (previous, current) for each frame. For the first frame, previous is None."""
        return pairwise(chain([cast(_AlignedFrame, None)], self._iter_aligned_frames()))


def _read_next_frame(frames: Iterator[Frame]) -> Frame:
    if (frame := next(frames, None)) is None:
        raise InputError(
            "A clip has fewer frames than in the first pass, so the file changed during the run. "
            "Wait until it is completely written."
        )
    return frame


def _iter_windows(linked_frames: Iterator[_LinkedFrame]) -> Iterator[_FrameWindow]:
    """Yield each frame with its preceding and following steps, nearest first, up to a shot boundary."""
    before: deque[CoarseStep | None] = deque(maxlen=RADIUS_FRAMES)
    lookahead = deque(islice(linked_frames, RADIUS_FRAMES))
    while lookahead:
        lookahead.extend(islice(linked_frames, 1))
        linked_frame = lookahead.popleft()
        before.appendleft(linked_frame[1])
        yield linked_frame, _truncate_at_cut(before), _truncate_at_cut(step for _, step, _ in lookahead)


def _truncate_at_cut(steps: Iterable[CoarseStep | None]) -> list[CoarseStep]:
    return cast(list[CoarseStep], list(takewhile(bool, steps)))
