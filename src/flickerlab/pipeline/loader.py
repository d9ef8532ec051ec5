"""Decodes the frames that a list of tasks needs, each once and in order, and assembles their batches."""

from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch

from flickerlab.errors import InputError
from flickerlab.features.batch import AlignedFrame, FrameBatch, FramePair, Models, PairBatch
from flickerlab.features.color import DecodedImage
from flickerlab.features.frame_view import FrameView, RegisteredImage
from flickerlab.ops.box import Box
from flickerlab.ops.image import CroppedImage, Image, get_bounds
from flickerlab.pipeline.branch import Branch
from flickerlab.pipeline.request import Request
from flickerlab.video.clip import Clip

Task = list[Request]
"""The requests of a few adjacent positions, which one thread extracts."""


class Job(NamedTuple):
    """One call of one extractor."""

    requests: list[Request]
    batch: PairBatch


class LoadedTask(NamedTuple):
    jobs: list[Job]
    images: list[DecodedImage]
    """Those that its device extractors may read."""


class _ClipReader:
    """Decodes the frames of one clip that have a last use, and holds each until that task is loaded."""

    def __init__(self, clip: Clip, last_tasks: np.ndarray, device: torch.device) -> None:
        self._name, self._last_tasks, self._device = clip.info.name, last_tasks, device
        numbers = np.flatnonzero(last_tasks >= 0)
        self._frames = clip.iter_frames(map(int, numbers))
        self._numbers, self._images = iter(numbers), dict[int, DecodedImage]()

    def get_image(self, number: int) -> DecodedImage:
        while number not in self._images:
            next_number = int(next(self._numbers))
            if (frame := next(self._frames, None)) is None:
                raise InputError(
                    f"Cannot decode frame {next_number} of {self._name}: it is shorter than in the first pass. "
                    "The file changed during the run."
                )
            self._images[next_number] = DecodedImage(frame, self._device)
        return self._images[number]

    def release_images(self, task_index: int) -> None:
        self._images = {
            number: image for number, image in self._images.items() if self._last_tasks[number] > task_index
        }

    def close(self) -> None:
        getattr(self._frames, "close", lambda: None)()


class FrameLoader:
    def __init__(
        self,
        branches: Sequence[Branch],
        models: Models,
        device: torch.device,
        load_shared: Callable[[Branch, int, str, Callable[[], bytes]], bytes],
    ) -> None:
        """`load_shared` is `FramePair.load_shared`, given the branch and the position of the anchored pair."""
        self._branches, self._models, self._device, self._load_shared = branches, models, device, load_shared
        self._readers: dict[Clip, _ClipReader] = {}
        self._views: dict[int, dict[Hashable, Any]] = {}
        """By position. Adjacent tasks share views, and with them everything that is derived from a frame."""

    def iter_tasks(self, tasks: Sequence[Task]) -> Generator[LoadedTask]:
        """`tasks` must be in ascending order of position."""
        with ExitStack() as stack:
            for clip, last_tasks in self._find_last_uses(tasks).items():
                self._readers[clip] = stack.enter_context(closing(_ClipReader(clip, last_tasks, self._device)))
            for index, task in enumerate(tasks):
                self._release_views(task[0].position)
                on_device = [request for request in task if not request.extractor.runs_on_host]
                images = [self._readers[clip].get_image(number) for clip, number in self._list_frames(on_device)]
                loaded = LoadedTask(list(self._make_jobs(task)), images)
                for reader in self._readers.values():
                    reader.release_images(index)
                yield loaded

    def _find_last_uses(self, tasks: Sequence[Task]) -> dict[Clip, np.ndarray]:
        """Return, by clip and frame number, the index of the last task that needs the frame, or -1."""
        alignments = [branch.schedule.alignment for branch in self._branches]
        length = max(max(alignment.frames.stop, alignment.anchor_frames.max() + 1) for alignment in alignments)
        last_tasks = {
            clip: np.full(length, -1, np.int32) for branch in self._branches for clip in branch.inputs.clips.values()
        }
        for index, task in enumerate(tasks):
            for clip, number in self._list_frames(task):
                last_tasks[clip][number] = index
        return last_tasks

    def _list_frames(self, requests: Sequence[Request]) -> set[tuple[Clip, int]]:
        frames = set()
        for index, position, count, denoises in {
            (request.branch, request.position, request.frame_count, request.extractor.denoises_source)
            for request in requests
        }:
            branch = self._branches[index]
            alignment, positions = branch.schedule.alignment, range(position, position + count)
            anchored = (other for first in positions[:-1] for other in branch.list_anchored_positions(first, denoises))
            for needed in {*positions, *(other // alignment.step * alignment.step for other in positions), *anchored}:
                frames.add((branch.inputs.output, alignment.frames[needed]))
                if branch.inputs.anchor and alignment.anchor_frames[needed] >= 0:
                    frames.add((branch.inputs.anchor, int(alignment.anchor_frames[needed])))
        return frames

    def _release_views(self, position: int) -> None:
        """Keep what pairs from `position` on can reach: whole views back to the anchored frame, and source context."""
        starts = [
            position // branch.schedule.alignment.step * branch.schedule.alignment.step for branch in self._branches
        ]
        contexts = [
            branch.list_anchored_positions(position, denoises=True) or range(start, start)
            for branch, start in zip(self._branches, starts, strict=True)
        ]
        for old in [old for old in self._views if old < min(starts)]:
            views = self._views.pop(old)
            if old >= min(context.start for context in contexts):
                self._views[old] = {key: view for key, view in views.items() if key[0] == "context"}  # type: ignore[index]

    def _make_jobs(self, task: Task) -> Iterator[Job]:
        denoised = {(request.branch, request.position) for request in task if request.extractor.denoises_source}
        pairs: dict[tuple[int, int], FramePair] = {}
        batches: dict[Hashable, PairBatch] = {}

        def make_batch(
            index: int, frame_positions: Sequence[int], pair_positions: Sequence[int], **fields: Any
        ) -> PairBatch:
            for key in ((index, position) for position in pair_positions):
                pairs[key] = pairs.get(key) or self._make_pair(*key, denoises=key in denoised)
            frames = FrameBatch([self._get_frame(index, position) for position in frame_positions])
            return PairBatch(frames, [pairs[index, position] for position in pair_positions], **fields)

        def get_group(request: Request) -> tuple[int, str]:
            return request.branch, request.extractor.name

        for (index, _), group in groupby(sorted(task, key=get_group), get_group):
            requests = list(group)
            unit, positions = requests[0].extractor.unit, tuple(request.position for request in requests)
            if unit in ("frame", "pair"):
                # Extractors at the same positions share a batch, and so its residuals and texture.
                key = index, unit, positions
                batches[key] = batches.get(key) or make_batch(index, positions, positions if unit == "pair" else ())
                yield Job(requests, batches[key])
                continue
            for request in requests:
                span = range(request.position, request.position + request.frame_count)
                fields = {"tile": request.tile, "window": request.local_window, "run_length": len(request.run)}
                yield Job([request], make_batch(index, span, span[:-1], **fields))

    def _memoize_view[T](self, position: int, key: tuple[Hashable, ...], make: Callable[[], T]) -> T:
        views = self._views.setdefault(position, {})
        if key not in views:
            views[key] = make()
        return views[key]

    def _get_images(self, index: int, position: int) -> tuple[DecodedImage, DecodedImage | None]:
        inputs, alignment = self._branches[index].inputs, self._branches[index].schedule.alignment
        output, number = (
            self._readers[inputs.output].get_image(alignment.frames[position]),
            int(alignment.anchor_frames[position]),
        )
        return output, self._readers[inputs.anchor].get_image(number) if inputs.anchor and number >= 0 else None

    def _make_anchor_view(self, index: int, position: int) -> FrameView:
        alignment, (output, anchor) = self._branches[index].schedule.alignment, self._get_images(index, position)
        assert anchor
        cropped = CroppedImage(anchor, alignment.placement.anchor, alignment.corrections.get(position))
        image: Image = cropped
        if position in alignment.stabilised:
            image = RegisteredImage(cropped, CroppedImage(output, alignment.placement.output))
        return FrameView(image, self._device)

    def _get_frame(self, index: int, position: int) -> AlignedFrame:
        return self._memoize_view(position, ("frame", index), partial(self._make_frame, index, position))

    def _make_frame(self, index: int, position: int) -> AlignedFrame:
        branch, (output_image, anchor_image) = self._branches[index], self._get_images(index, position)
        alignment = branch.schedule.alignment

        def get_output_view(box: Box) -> FrameView:
            return self._memoize_view(
                position, ("output", box), lambda: FrameView(CroppedImage(output_image, box), self._device)
            )

        output = anchor = get_output_view(alignment.placement.output)
        if anchor_image:
            anchor = self._make_anchor_view(index, position)
        elif offset := position % alignment.step:
            anchor = self._get_frame(index, position - offset).anchor
        whole_output, compared, decoded = get_output_view(get_bounds(output_image)), (output, anchor), None
        if anchor_image and branch.inputs.is_pixel_aligned(alignment.placement):
            decoded = output_image.frame, anchor_image.frame
            if whole_output is not output or position in alignment.corrections or position in alignment.stabilised:
                compared = whole_output, FrameView(anchor_image, self._device)
        return AlignedFrame(output, anchor, whole_output, compared, decoded, self._models)

    def _make_pair(self, index: int, position: int, denoises: bool) -> FramePair:
        branch = self._branches[index]
        step = branch.schedule.alignment.step
        first, second = self._get_frame(index, position), self._get_frame(index, position + 1)
        context, start = branch.list_anchored_positions(position, denoises), position // step * step
        return FramePair(
            first,
            second,
            anchored=(self._get_frame(index, start), self._get_frame(index, start + step))
            if context
            else (first, second),
            load_shared=partial(self._load_shared, branch, start),
            phase=(position + 1 - start) / step,
            # Views of their own, so that the context does not keep the full-size planes of old frames alive.
            source_context=[
                self._memoize_view(other, ("context", index), partial(self._make_anchor_view, index, other))
                for other in (context if denoises and branch.inputs.role == "source" else ())
            ],
            source_index=(start - context.start) // step,
        )
