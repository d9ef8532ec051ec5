"""`deflicker`: training-free flicker removal for restored video."""

import os
import warnings
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, field

from flickerlab.alignment.scan import Inputs, align_inputs
from flickerlab.errors import PairingError, UsageError
from flickerlab.ops.image import Pixels
from flickerlab.pipeline.schedule import FrameSchedule
from flickerlab.pipeline.threads import ThreadBudget
from flickerlab.progress import ProgressCallback, StageProgress
from flickerlab.restore.deflickering.frames import DeflickerPipeline
from flickerlab.video.encoder.write import write_derived_clip
from flickerlab.video.frame import Frame
from flickerlab.video.read import ClipSource, open_clip

_DEFAULT_HISTORY_FRAMES, _MAX_HISTORY_FRAMES = 6, 16


@dataclass
class DeflickerResult:
    frames: int = 0
    shots: int = 0
    notes: list[str] = field(default_factory=list)
    """Notes on the alignment of the output with the source."""


def deflicker(
    output: ClipSource,
    fixed: str | os.PathLike[str],
    *,
    source: ClipSource | None = None,
    history: float | None = None,
    align: bool = False,
    frame_rate: float | None = None,
    output_color: str | None = None,
    source_color: str | None = None,
    output_stream: int | None = None,
    source_stream: int | None = None,
    overwrite: bool = False,
    progress: ProgressCallback | None = None,
    warn: Callable[[str], None] = warnings.warn,
) -> DeflickerResult:
    """Remove flicker from the clip `output` and write the result to `fixed`.

    With `source`, this removes the flicker that the model added. Without it, this removes global and large-scale
    regional flicker.

    Args:
        output: The flickering clip: a path, an open clip or a (T, H, W, 3) array.
        fixed: The video file or frame directory to write.
        source: The model's input, at any scale.
        history: Maximum number of previous frames whose fine detail is blended into each frame, from 0 to 16.
            The default is 6. Requires `source`.
        align: If the clips are misaligned, stabilise the matching frames and copy the others. Requires `source`.
        frame_rate: Frames per second, if `output` has no timestamps. The default is the source's rate, or 25.
        output_color: Override of the colour tags of `output`.
        source_color: Override of the colour tags of `source`.
        output_stream: Index of the video stream in `output`.
        source_stream: Index of the video stream in `source`.
        overwrite: Replace an existing file that flickerlab did not write.
        progress: Called as `progress(stage, done, total)`.
        warn: Called with each warning message.

    Returns:
        The number of `frames` written, the number of `shots`, and alignment `notes`.

    Raises:
        UsageError: An argument is out of range or requires `source`.
        InputError: A clip cannot be decoded.
        PairingError: The clips are misaligned, or `output` is frame-interpolated.
        WriteError: `fixed` cannot be written.

    Example:
        >>> flickering = clip.copy()
        >>> flickering[4] = 0.9 * clip[4]
        >>> deflicker(flickering, "fixed.mkv", frame_rate=25).frames
        10
    """
    if source is None and (history, align, source_color, source_stream) != (None, False, None, None):
        raise UsageError("`history=`, `align=True`, `source_color=` and `source_stream=` require `source=`.")
    if history is not None and not 0 <= history <= _MAX_HISTORY_FRAMES:
        raise UsageError(f"`history=` must be from 0 to {_MAX_HISTORY_FRAMES} frames, got {history}.")
    clip = open_clip(output, name="output", color=output_color, stream=output_stream)
    source_clip = None if source is None else open_clip(source, name="source", color=source_color, stream=source_stream)
    inputs, result = Inputs(clip, {"source": source_clip} if source_clip else {}), DeflickerResult()
    threads = ThreadBudget(clip.info, clip.expected_frames)

    def iter_stabilized_frames() -> Generator[tuple[Frame, Pixels]]:
        (alignment,) = align_inputs(inputs, None, align, progress).values()
        if alignment.step > 1:
            raise PairingError(
                f"{clip.info.name} has {alignment.step} frames per source frame, so its interpolated frames have no "
                "source frame. Deflicker before interpolating, or omit `source=`."
            )
        schedule = FrameSchedule(alignment)
        result.shots, result.notes = len(schedule.shots), alignment.notes
        pipeline = DeflickerPipeline(inputs, schedule, threads)
        if source_clip:
            stabilized_frames = pipeline.deflicker_with_source(_DEFAULT_HISTORY_FRAMES if history is None else history)
        else:
            stabilized_frames = pipeline.deflicker_without_source(
                StageProgress(progress, "Measuring", schedule.length).advance
            )
        stage = StageProgress(progress, "Deflickering", schedule.length)
        for frame_and_image in stabilized_frames:
            yield frame_and_image
            stage.advance()

    with threads.limit_library_threads(), threads.pool, closing(iter_stabilized_frames()) as stabilized_frames:
        result.frames = write_derived_clip(
            fixed,
            clip,
            stabilized_frames,
            inputs=source_clip.paths if source_clip else (),
            frame_rate=source_clip.info.frame_rate if source_clip and frame_rate is None else frame_rate,
            dither=not source_clip,
            overwrite=overwrite,
            warn=warn,
        )
    return result
