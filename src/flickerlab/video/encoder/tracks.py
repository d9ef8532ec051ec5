"""Copies the non-video streams and metadata of a video file to a new file."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from math import inf
from pathlib import Path

import av
from av.container import InputContainer, OutputContainer
from av.stream import Discard, Stream

from flickerlab.video.demux import open_container

MUXERS = {".mkv": "matroska", ".webm": "webm", ".mp4": "mp4", ".m4v": "mp4", ".mov": "mov"}
_CONTAINER_SPECIFIC_KEYS = ("major_brand", "minor_version", "compatible_brands", "encoder", "encoding_tool")


@dataclass
class TimestampRepairer:
    """Replaces a missing or non-monotonic timestamp, which a muxer rejects, with the end of the previous packet.

    Such timestamps occur in concatenated recordings.
    """

    strict: bool = True
    """False allows equal timestamps, as subtitles may have."""
    _last: float = -inf
    _next: int = 0

    def repair_timestamp(self, input_timestamp: int | None, duration: int) -> int:
        timestamp = (
            self._next if input_timestamp is None or input_timestamp < self._last + self.strict else input_timestamp
        )
        self._last, self._next = timestamp, timestamp + duration
        return timestamp


class Tracks:
    """Audio, subtitles, attachments, chapters and titles. Packets are copied, never re-encoded."""

    def __init__(self, container: InputContainer, video: int, suffix: str) -> None:
        self._container, self._video = container, container.streams[video]
        self.time_base = Fraction(self._video.time_base.num, self._video.time_base.den)
        other_streams = [stream for stream in container.streams if stream.index != video]
        self._copied_streams = [
            stream for stream in other_streams if suffix in MUXERS and _can_mux(stream, MUXERS[suffix])
        ]
        self.dropped_streams = [
            _describe_stream(stream) for stream in other_streams if stream not in self._copied_streams
        ]
        self._output_streams: dict[int, Stream] = {}
        for stream in container.streams:
            if stream not in self._copied_streams:
                stream.discard = Discard.all
        self._packets = (
            packet for packet in (container.demux(*self._copied_streams) if self._copied_streams else ()) if packet.size
        )
        self._timestamp_repairers = {
            stream.index: TimestampRepairer(strict=stream.type == "audio") for stream in self._copied_streams
        }
        self._copied_seconds = -inf
        starts = (
            stream.start_time * stream.time_base
            for stream in (self._video, *self._copied_streams)
            if stream.start_time is not None
        )
        self.start_seconds = max(0.0, min(map(float, starts), default=0.0))
        """Subtracted from every timestamp, so that the new file starts at 0."""

    def add_to(self, output: OutputContainer, video: Stream) -> None:
        metadata = self._container.metadata
        output.metadata.update(
            {key: text for key, text in metadata.items() if key.lower() not in _CONTAINER_SPECIFIC_KEYS}
        )
        chapters = self._container.chapters()
        for chapter in chapters:
            offset = round(self.start_seconds / float(chapter["time_base"] or 1))
            chapter["start"], chapter["end"] = max(0, chapter["start"] - offset), max(0, chapter["end"] - offset)
        output.set_chapters(chapters)
        video.metadata.update({key: text for key, text in self._video.metadata.items() if key in ("title", "timecode")})
        for stream in self._copied_streams:
            copy = self._output_streams[stream.index] = output.add_stream_from_template(stream)
            copy.metadata.update(stream.metadata)
            copy.disposition = stream.disposition

    def copy_until(self, seconds: float, output: OutputContainer) -> None:
        """Mux packets up to `seconds`. Interleaving them with the video keeps the muxer's buffer small."""
        while self._copied_seconds <= seconds and (packet := next(self._packets, None)) is not None:
            index, timestamp = packet.stream_index, packet.dts if packet.pts is None else packet.pts
            if timestamp is not None:
                timestamp -= round(self.start_seconds / float(packet.time_base))
            packet.pts = packet.dts = timestamp = self._timestamp_repairers[index].repair_timestamp(
                timestamp, packet.duration or 1
            )
            self._copied_seconds = float(timestamp * packet.time_base)
            packet.stream = self._output_streams[index]
            output.mux(packet)


@contextmanager
def open_tracks(path: Path, video: int, suffix: str) -> Iterator[Tracks]:
    with open_container(path) as container:
        yield Tracks(container, video, suffix)


def _can_mux(stream: Stream, muxer: str) -> bool:
    """Return whether `muxer` accepts `stream`, by writing a test header: its codec list is unreliable."""
    if stream.type not in ("audio", "subtitle") and (stream.type, muxer) != ("attachment", "matroska"):
        return False
    try:
        with av.open(io.BytesIO(), "w", format=muxer) as test_output:
            test_output.add_stream("libvpx-vp9" if muxer == "webm" else "mpeg4", width=32, height=32)
            test_output.add_stream_from_template(stream).metadata.update(stream.metadata)
            test_output.start_encoding()
    except av.FFmpegError, ValueError:
        return False
    return True


def _describe_stream(stream: Stream) -> str:
    codec = f" ({stream.cctx.codec.canonical_name})" if stream.cctx else ""
    return f"{stream.type} stream {stream.index}{codec}"
