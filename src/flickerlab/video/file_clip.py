"""A video file as a clip."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from itertools import islice
from math import inf
from pathlib import Path

import av
from av import VideoFrame, VideoStream
from av.container import InputContainer

from flickerlab.errors import InputError
from flickerlab.video.clip import Clip, describe_clip, iter_indices_below, translate_read_errors
from flickerlab.video.color import ColorCodes, Tags
from flickerlab.video.decoded import get_alpha_notes, get_chroma_siting, read_view, to_frame
from flickerlab.video.decoding import FrameIndex, decode_stream
from flickerlab.video.demux import StreamHeader, open_container, select_stream
from flickerlab.video.frame import Frame
from flickerlab.video.integrity import check_length
from flickerlab.video.interlace import is_combed
from flickerlab.video.limits import check_size

DEFAULT_FRAME_RATE = 25
_MIN_SEEK_FRAMES = 16
"""Seek only if that skips more than this many frames."""


class VideoClip(Clip):
    def __init__(self, path: Path, override: Tags, stream: int | None) -> None:
        self.paths = [path]
        self._override, self._index = override, FrameIndex()
        with open_container(path, headers_only=True) as container:
            check_length(path, container)
            selected, notes = select_stream(container, path, stream)
            self.stream, self._header = selected.index, StreamHeader.read(selected)
            if selected.cctx.width:
                check_size(str(path), selected.cctx.width, selected.cctx.height)
        with open_container(path) as container:
            self._read_info(container)
        self.info.notes += notes

    @property
    def _path(self) -> Path:
        return self.paths[0]

    def iter_frames(self, indices: Iterable[int] | None = None) -> Iterator[Frame]:
        decoded, position = self._decode_from_start(), 0
        frame: Frame | None = None
        try:
            for index in iter_indices_below(inf, indices):
                if (key_index := self._index.find_key_frame(index)) > position + _MIN_SEEK_FRAMES:
                    decoded.close()
                    decoded, position, frame = self._decode_from_key_frame(key_index), key_index, None
                av_frame = next(islice(decoded, index - position, None), None)
                if av_frame is None:
                    return
                previous, position = frame if index == position else None, index + 1
                frame = self._to_frame(self._header.apply_to(av_frame, str(self._path)), index)
                self._reject_combing(av_frame, frame, previous, index)
                yield frame
        finally:
            decoded.close()

    def _iter_content(self) -> Iterator[bytes | memoryview]:
        yield str(self.stream).encode()
        yield from super()._iter_content()

    def _read_info(self, container: InputContainer) -> None:
        stream, _ = select_stream(container, self._path, self.stream)
        rate = stream.guessed_rate or stream.average_rate
        self._rate = float(rate or DEFAULT_FRAME_RATE)
        self.expected_frames = _estimate_frame_count(container, stream, self._rate)
        with closing(decode_stream(container, stream, self._path, threads=1)) as decoded:
            first = next(decoded)
        name = str(self._path)
        check_size(name, first.width, first.height)
        self._decoded_size = first.width, first.height
        self._header.apply_to(first, name)
        self._view = read_view(first, name, float(stream.sample_aspect_ratio or 1))
        self._cosited = get_chroma_siting(first)
        self.color_codes = ColorCodes(first.colorspace, first.color_primaries, first.color_trc)
        # AVI timestamps are in decode order, which differs from display order when there are B-frames.
        reordered_avi = container.format.name == "avi" and stream.cctx.has_b_frames
        self._has_timestamps = first.pts is not None and not reordered_avi
        format = f"{stream.cctx.codec.canonical_name} {first.format.name}"
        frame = self._to_frame(first, 0)
        self._reject_combing(first, frame, None, 0)
        self.info, self.start_seconds = describe_clip(frame, name, "video", format), frame.time_seconds or 0.0
        if self._view.stored != self._decoded_size:
            self.info.notes.append(
                "cropped from {}x{} to {}x{}, as tagged".format(*self._decoded_size, *self._view.stored)
            )
        self.info.frame_rate = self._rate
        self.info.notes += get_alpha_notes(first)
        if self.expected_frames and stream.frames > self.expected_frames:
            self.info.notes.append(f"an edit list shows {self.expected_frames} of its {stream.frames} frames")
        if self.expected_frames is None:
            self.info.guessed.append("no length in the header: assumed complete")
        if first.interlaced_frame or self._header.is_interlaced:
            self.info.notes.append("flagged as interlaced; read as progressive unless a frame shows combing")
        if not (self._has_timestamps and rate):
            self.info.guessed.append(f"no time stamps: assumed {self._rate:g} frames a second")

    def _decode_from_start(self) -> Generator[VideoFrame]:
        with translate_read_errors(self._path), open_container(self._path) as container:
            stream, _ = select_stream(container, self._path, self.stream)
            frame_count = 0
            for av_frame in decode_stream(container, stream, self._path, threads=0):
                if (av_frame.width, av_frame.height) != self._decoded_size:
                    width, height = self._decoded_size
                    raise InputError(
                        f"The frame size of {self._path} changes from {width}x{height} to "
                        f"{av_frame.width}x{av_frame.height} at frame {frame_count}. "
                        "Split it there, or scale it to one size."
                    )
                self._index.record_frame(frame_count, av_frame)
                yield av_frame
                frame_count += 1
            self.info.frames = frame_count

    def _decode_from_key_frame(self, key_index: int) -> Generator[VideoFrame]:
        position = key_index
        with translate_read_errors(self._path), open_container(self._path) as container:
            for av_frame in self._index.decode_from(
                key_index, container, select_stream(container, self._path, self.stream)[0]
            ):
                yield av_frame
                position += 1
        if position != self.info.frames:
            # The key frame was not a valid random access point: discard the index and decode from the start.
            self._index = FrameIndex()
            with closing(self._decode_from_start()) as decoded:
                yield from islice(decoded, position, None)

    def _to_frame(self, av_frame: VideoFrame, index: int) -> Frame:
        time = av_frame.time if self._has_timestamps and av_frame.pts is not None else index / self._rate
        return to_frame(av_frame, str(self._path), self._override, self._view, self._cosited, time)

    def _reject_combing(self, decoded: VideoFrame, frame: Frame, previous: Frame | None, index: int) -> None:
        if (decoded.interlaced_frame or self._header.is_interlaced) and is_combed(frame, previous):
            raise InputError(
                f"{self._path} is interlaced (frame {index} shows combing), which would be scored as flicker. "
                "Deinterlace every input the same way first, for example with ffmpeg's -vf bwdif, "
                "or -vf fieldmatch,decimate for telecined film."
            )


def _estimate_frame_count(container: InputContainer, stream: VideoStream, rate: float) -> int | None:
    if container.format.name.startswith("mov") and stream.frames:
        # The header's count includes frames that an edit list hides.
        return sum(not entry.is_discard for entry in stream.index_entries)
    if stream.frames or not container.duration:
        return stream.frames or None
    is_end_time = container.format.name.startswith(("matroska", "nut", "asf"))
    start = container.start_time or 0
    duration = container.duration - start if is_end_time and 0 < start < container.duration else container.duration
    return round(duration / av.time_base * rate)
