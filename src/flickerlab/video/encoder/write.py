"""Writes frames to a video file or a directory, in a fixed format or in the format of their input clip."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from fractions import Fraction
from itertools import chain
from math import inf
from pathlib import Path
from typing import Any, cast

import av
import numpy as np
from av.container import OutputContainer
from numpy.typing import NDArray

from flickerlab.errors import InputError, UsageError, WriteError
from flickerlab.ops.image import Pixels
from flickerlab.storage import open_atomic_output
from flickerlab.video.clip import Clip
from flickerlab.video.encoder.destination import (
    MATROSKA_METADATA,
    append_mp4_signature,
    open_atomic_directory,
    validate_destination,
)
from flickerlab.video.encoder.formats import (
    DIRECTORY,
    Format,
    make_h264_format,
    select_bit_depth,
    select_matching_format,
)
from flickerlab.video.encoder.tracks import MUXERS, TimestampRepairer, Tracks, open_tracks
from flickerlab.video.file_clip import DEFAULT_FRAME_RATE
from flickerlab.video.frame import Frame
from flickerlab.video.view import View

TimedFrame = tuple[av.VideoFrame, float | None]
_MIN_FRAME_RATE, _MAX_FRAME_RATE = 0.01, 1000


def write_video(
    path: Path, frames: Iterable[NDArray[Any]], *, frame_rate: float = 25, crf: int | None = None, x264: str = ""
) -> None:
    """Write (H, W, 3) RGB, uint8 or float in 0..1, as lossless 8-bit RGB or, given `crf`, as BT.709 4:2:0 H.264."""
    first, frames = _peek_first(frames, path)
    height, width = first.shape[:2]
    if crf is not None and (width % 2 or height % 2):
        raise UsageError(
            f"Cannot write {path}: 4:2:0 requires an even width and height, got {width}x{height}. Crop it by a pixel."
        )
    format = make_h264_format((width, height), crf)
    format = replace(format, options=format.options | ({"x264-params": x264} if x264 else {}))
    floats = (np.divide(pixels, 255 if pixels.dtype == np.uint8 else 1, dtype=np.float32) for pixels in frames)
    _write_file(path, format, ((format.layout.to_video_frame(rgb), None) for rgb in floats), frame_rate)


def write_derived_clip(
    destination: str | os.PathLike[str],
    clip: Clip,
    frames: Iterable[tuple[Frame, Pixels]],
    *,
    inputs: Iterable[Path] = (),
    frame_rate: float | None = None,
    dither: bool = False,
    overwrite: bool = False,
    warn: Callable[[str], None] = warnings.warn,
) -> int:
    """Write new frames with `clip`'s bit depth, colour tags, timestamps and audio, and return the frame count.

    Each item of `frames` is a frame of `clip` and its replacement: float (H, W, 3) RGB of any constant size, derived
    from `frame.to_signal().read_rgb()`. Before the first item is requested, `destination` is validated against `clip`
    and `inputs`, and `warn` is called for everything that cannot be preserved. Pass a generator so that expensive work
    starts after these checks.

    `frame_rate` applies if `clip` has none. `dither` preserves the mean of a smooth change of less than one level.
    `overwrite` replaces a file that flickerlab did not write.
    """
    path, kind = Path(destination), validate_destination(destination, [*clip.paths, *inputs], overwrite=overwrite)
    if frame_rate is not None and not _MIN_FRAME_RATE <= frame_rate <= _MAX_FRAME_RATE:
        raise UsageError(
            f"Invalid `frame_rate=`: the frame rate must be from {_MIN_FRAME_RATE} to {_MAX_FRAME_RATE}, "
            f"got {frame_rate}."
        )
    with ExitStack() as stack:
        tracks = None if clip.stream is None else stack.enter_context(open_tracks(clip.paths[0], clip.stream, kind))
        for note in _describe_losses(clip, kind, tracks, frame_rate):
            warn(note)
        (first_original, first), frames = _peek_first(frames, path)
        format = select_matching_format(kind, first_original, clip.color_codes, (first.shape[1], first.shape[0]))
        stored = (
            (format.layout.to_video_frame(np.ascontiguousarray(rgb, np.float32), frame, dither), frame.time_seconds)
            for frame, rgb in frames
        )
        if kind == DIRECTORY:
            return _write_directory(path, format, stored, clip.paths if clip.info.kind == "images" else [])
        return _write_file(path, format, stored, clip.info.frame_rate or frame_rate or DEFAULT_FRAME_RATE, tracks)


def _peek_first[Item](items: Iterable[Item], path: Path) -> tuple[Item, Iterator[Item]]:
    remaining = iter(items)
    if (first := next(remaining, None)) is None:
        raise UsageError(f"There are no frames to write to {path}.")
    return first, chain([first], remaining)


def _describe_losses(clip: Clip, kind: str, tracks: Tracks | None, frame_rate: float | None) -> Iterator[str]:
    (coding,), name = [frame.coding for frame in clip.iter_frames([0])], kind or "a directory"
    if coding.tone_map and coding.tone_map.transfer == "linear":
        raise InputError(
            f"{clip.info.name} contains linear light, which cannot be written without clipping its highlights. "
            "Convert it to 16-bit PQ or SDR first."
        )
    if (depth := select_bit_depth(kind, coding)) < coding.bit_depth:
        if depth == 8:
            raise UsageError(f"{name} is written at 8 bits, and {clip.info.name} has {coding.bit_depth}. Choose .mkv.")
        yield f"{coding.bit_depth}-bit values are rounded to {depth} bits"
    elif coding.is_float:
        yield f"float values are rounded to {depth} bits"
    if coding.tone_map:
        yield "the HDR signal and its tags are kept, but not mastering-display, light-level or dynamic metadata"
    if "alpha channel ignored" in clip.info.notes:
        yield "the alpha channel is dropped"
    if tracks and tracks.dropped_streams:
        yield f"left out of {name}: {', '.join(tracks.dropped_streams)}"
    if kind == DIRECTORY and clip.info.frame_rate:
        yield f"a directory stores no timestamps; the input has {clip.info.frame_rate:.5g} frames a second"
    if kind != DIRECTORY and not (clip.info.frame_rate or frame_rate):
        yield f"the input has no frame rate: writing {DEFAULT_FRAME_RATE} frames a second, unless `frame_rate=` is set"


def _write_file(
    path: Path, format: Format, frames: Iterable[TimedFrame], frame_rate: float, tracks: Tracks | None = None
) -> int:
    rate = Fraction(frame_rate).limit_denominator(1001)
    time_base = (tracks and tracks.time_base) or 1 / rate
    # Otherwise the muxer delays every video frame by the audio encoder's priming samples.
    muxer_options = {"avoid_negative_ts": "disabled"} if tracks else {}
    frame_count, timestamps = 0, TimestampRepairer()
    start_seconds = tracks.start_seconds if tracks else 0
    try:
        with _open_signed_output(path, muxer_options) as output:
            stream = cast(av.VideoStream, output.add_stream(format.codec, rate, time_base=time_base))
            _configure_encoder(stream.cctx, format)
            _write_view_tags(stream, format.layout.view)
            if tracks:
                tracks.add_to(output, stream)
            for frame_count, (frame, seconds) in enumerate(frames, 1):
                seconds = float((frame_count - 1) / rate) if seconds is None else seconds - start_seconds
                frame.time_base, frame.duration = time_base, max(1, round(1 / rate / time_base))
                frame.pts = timestamps.repair_timestamp(round(seconds / time_base), frame.duration)
                output.mux(stream.encode(frame))
                if tracks:
                    tracks.copy_until(float(frame.pts * time_base), output)
            output.mux(stream.encode())
            if tracks:
                tracks.copy_until(inf, output)
    except av.FFmpegError as error:
        raise WriteError(
            f"Cannot write {path} as {format.codec}: {error.strerror}. Try .mkv or a directory."
        ) from error
    return frame_count


@contextmanager
def _open_signed_output(path: Path, options: dict[str, str]) -> Iterator[OutputContainer]:
    muxer = MUXERS.get(path.suffix.lower())
    with open_atomic_output(path) as temporary_path:
        with av.open(f"file:{temporary_path}", "w", muxer, container_options=options) as output:
            output.metadata.update(MATROSKA_METADATA if muxer in ("matroska", "webm") else {})
            yield output
        if muxer in ("mp4", "mov"):
            append_mp4_signature(temporary_path)


def _write_directory(directory: Path, format: Format, frames: Iterable[TimedFrame], input_paths: list[Path]) -> int:
    encoder = cast(av.VideoCodecContext, av.CodecContext.create(format.codec, "w"))
    _configure_encoder(encoder, format)
    encoder.time_base, encoder.thread_count, frame_count = Fraction(1), 1, 0
    encoder.open()
    with open_atomic_directory(directory) as staging:
        for frame_count, (frame, _) in enumerate(frames, 1):
            for tag in ("colorspace", "color_range", "color_primaries", "color_trc"):
                setattr(frame, tag, getattr(encoder, tag))  # This encoder reads them from the frame.
            (packet,) = encoder.encode(frame)
            stem = input_paths[frame_count - 1].stem if input_paths else f"{frame_count - 1:06}"
            (staging / f"{stem}.png").write_bytes(packet)
    return frame_count


def _configure_encoder(encoder: av.VideoCodecContext, format: Format) -> None:
    encoder.width, encoder.height = format.layout.view.stored
    encoder.pix_fmt, encoder.options = format.pixel_format, dict(format.options)
    if format.codec == "libx265":
        encoder.codec_tag = "hvc1"  # Apple's players require this tag.


def _write_view_tags(stream: av.VideoStream, view: View) -> None:
    if view.pixel_aspect != 1:
        stream.cctx.sample_aspect_ratio = Fraction(view.pixel_aspect).limit_denominator(10_000)
    if view.transposed or view.mirror_x or view.mirror_y:
        x, y = (-(1 << 16) if mirrored else 1 << 16 for mirrored in (view.mirror_x, view.mirror_y))
        a, b, c, d = (0, y, x, 0) if view.transposed else (x, 0, 0, y)
        stream.set_display_matrix([a, b, 0, c, d, 0, 0, 0, 1 << 30])
