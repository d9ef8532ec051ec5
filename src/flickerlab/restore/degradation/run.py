"""`degrade`: writes a degraded copy of a clip and a record of the sampled parameters."""

import os
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import cv2
from pydantic import Field

from flickerlab.errors import UsageError
from flickerlab.ops.image import Pixels
from flickerlab.outputs import validate_outputs
from flickerlab.progress import ProgressCallback, StageProgress
from flickerlab.restore.degradation.operators import apply_degradation, apply_timing, compute_divisible_bounds
from flickerlab.restore.degradation.parameters import Degradation
from flickerlab.results.result import StoredRecord
from flickerlab.video.encoder.destination import validate_destination
from flickerlab.video.encoder.formats import DIRECTORY
from flickerlab.video.encoder.write import write_derived_clip
from flickerlab.video.file_clip import DEFAULT_FRAME_RATE
from flickerlab.video.frame import Frame
from flickerlab.video.limits import check_size
from flickerlab.video.read import ClipSource, open_clip

Destination = str | os.PathLike[str]
_THREAD_COUNT = min(8, cv2.getNumberOfCPUs())
_LOSSLESS_KINDS = (".mkv", DIRECTORY)


class DegradationRecord(StoredRecord):
    schema_version: Literal[1] = Field(default=1, alias="schema")
    seed: int
    degradation: dict[str, Any]
    first_look: dict[str, float]
    """The parameters of the first frame, and of every frame if `drift` is 0."""
    encoding: dict[str, Any] | None
    source_frames: list[int]
    """For each degraded frame, the index of the clean frame that it was derived from."""


def degrade(
    source: ClipSource,
    destination: Destination,
    degradation: Degradation | None = None,
    *,
    seed: int = 0,
    truth: Destination | None = None,
    record: Destination | None = None,
    frame_rate: float | None = None,
    overwrite: bool = False,
    progress: ProgressCallback | None = None,
    warn: Callable[[str], None] = warnings.warn,
) -> DegradationRecord:
    """Write a degraded copy of the clip `source` to `destination`.

    Args:
        source: The clean clip: a path, an open clip or a (T, H, W, 3) array.
        destination: The video file or frame directory to write. A .mkv file or a directory is lossless.
        degradation: The parameter ranges. The default is `Degradation()`.
        seed: Non-negative seed of the parameters and the noise.
        truth: A .mkv file or directory for the clean frames that correspond one-to-one to the degraded frames.
        record: A JSON file for the returned record.
        frame_rate: Frames per second, if `source` has no timestamps.
        overwrite: Replace existing files that flickerlab did not write.
        progress: Called as `progress(stage, done, total)`.
        warn: Called with each warning message.

    Returns:
        The sampled parameters, and in `source_frames` the index of the clean frame for each degraded frame.

    Raises:
        UsageError: Output paths coincide, `truth` is a lossy format, or frames are dropped or repeated without
            `truth` or `record`.
        InputError: `source` cannot be decoded, or is too small after downscaling.
        WriteError: An output cannot be written.

    Example:
        >>> degrade(clip, "degraded.mkv", Degradation(scale=2), seed=1, frame_rate=25).source_frames
        [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
    """
    clip, settings = open_clip(source), degradation or Degradation()
    check_size(
        f"After downscaling, {clip.info.name}", clip.info.width // settings.scale, clip.info.height // settings.scale
    )
    if (settings.drop or settings.repeat) and truth is None and record is None:
        raise UsageError("Dropped and repeated frames must be recorded. Pass `truth=` or `record=`.")
    _validate_output_paths([path for path in (destination, truth) if path is not None], record, clip.paths, overwrite)
    if truth is not None and validate_destination(truth, [], overwrite=overwrite) not in _LOSSLESS_KINDS:
        raise UsageError(f"`truth=` must be lossless, got {truth}. Use a .mkv file or a directory.")
    if validate_destination(destination, [], overwrite=overwrite) not in _LOSSLESS_KINDS:
        warn(f"{destination} adds a second lossy encoding; a .mkv file or a directory is lossless")
    encoding, first_look = settings.sample_encoding(seed), next(settings.iter_frame_parameters(seed))

    def iter_retimed_frames(frames: Iterator[Frame], stage_name: str) -> Iterator[Frame]:
        stage = StageProgress(progress, stage_name, clip.expected_frames)
        for time_frame, content in apply_timing(frames, settings.iter_timing(seed)):
            yield replace(content, time_seconds=time_frame.time_seconds)
            stage.advance()

    def iter_degraded_frames() -> Iterator[tuple[Frame, Pixels]]:
        pending: deque[Frame] = deque()  # Frames in flight. `itertools.tee` would retain dozens more.

        def iter_signals() -> Iterator[Frame]:
            for frame in clip.iter_frames():
                pending.append(frame)
                yield frame.to_signal()

        pending_frames = iter(lambda: pending.popleft() if pending else None, None)
        rate = clip.info.frame_rate or frame_rate or DEFAULT_FRAME_RATE
        images = apply_degradation(iter_signals(), settings, seed, rate, partial(pool.map, buffersize=_THREAD_COUNT))
        for image, frame in zip(images, iter_retimed_frames(pending_frames, "Degrading"), strict=True):
            yield frame, image

    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        frame_count = write_derived_clip(
            destination, clip, iter_degraded_frames(), frame_rate=frame_rate, overwrite=overwrite, warn=warn
        )
    result = DegradationRecord(
        seed=seed,
        degradation=asdict(settings),
        first_look=first_look._asdict(),
        encoding=encoding._asdict() if encoding else None,
        source_frames=[content for _, content in islice(settings.iter_timing(seed), frame_count)],
    )
    if record is not None:
        result.save(record, overwrite=overwrite)
    if truth is not None:
        clean = iter_retimed_frames(clip.iter_frames(), "Writing the ground truth")
        pairs = (
            (frame, frame.to_signal().read_rgb(compute_divisible_bounds(frame, settings.scale))) for frame in clean
        )
        write_derived_clip(
            truth,
            clip,
            pairs,
            frame_rate=frame_rate,
            overwrite=overwrite,
            warn=lambda note: warn(f"for the ground truth, {note}"),
        )
    return result


def _validate_output_paths(
    clips: list[Destination], record: Destination | None, inputs: list[Path], overwrite: bool
) -> None:
    for clip_path in clips:
        validate_destination(clip_path, inputs, overwrite=overwrite)
    records = [] if record is None else [Path(record)]
    validate_outputs(map(DegradationRecord.make_output, records), inputs, overwrite=overwrite)
    if len({os.path.realpath(path) for path in (*clips, *records)}) < len(clips) + len(records):
        paths = ", ".join(map(str, (*clips, *records)))
        raise UsageError(f"The destination, `truth=` and `record=` must be distinct paths, got {paths}.")
