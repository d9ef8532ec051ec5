"""Opens a local video file without following external references, selects a stream and reads its header."""

import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import av
from av import VideoFrame, VideoStream
from av.container import InputContainer
from av.stream import Disposition

from flickerlab.errors import InputError, UsageError
from flickerlab.video.color import MATRICES, UNSPECIFIED
from flickerlab.video.limits import check_size

# None of these demuxers opens another file. Playlists, concat scripts and text demuxers are excluded.
DEMUXERS = "mov,matroska,avi,yuv4mpegpipe,gif,h264,hevc,mpegts,mpeg,mxf,asf,flv,ogg,ivf,nut,webp_anim,apng"
STREAM_OPTIONS = "`output_stream=`, `reference_stream=` or `source_stream=`"
STILL_IMAGE_DISPOSITIONS = Disposition.attached_pic | Disposition.timed_thumbnails


@contextmanager
def open_container(path: Path, *, headers_only: bool = False) -> Iterator[InputContainer]:
    options = {"format_whitelist": DEMUXERS, "protocol_whitelist": "file"}
    if headers_only:
        # Otherwise, stream probing decodes a frame before its size is validated.
        options["codec_whitelist"] = "none"
    try:
        container = av.open(f"file:{path.absolute()}", container_options=options)
    except av.FFmpegError as error:
        _check_y4m_size(path)
        raise InputError(
            f"{path} is not a video of a supported type, or its header is damaged or was never written. "
            "Pass a complete MP4, MOV, MKV, WebM, AVI, Y4M, GIF, TS, MPG, MXF, WMV, FLV, OGV, IVF, NUT, animated "
            "WebP or PNG, raw H.264 or raw HEVC file."
        ) from error
    with container:
        yield container


def is_container(path: Path) -> bool:
    with suppress(InputError), open_container(path, headers_only=True):
        return True
    return False


def _check_y4m_size(path: Path) -> None:
    """FFmpeg rejects an oversized Y4M as invalid data, without reporting its size."""
    with suppress(OSError), path.open("rb") as file:
        if size := re.match(rb"YUV4MPEG2(?=.* W(\d+))(?=.* H(\d+))", file.readline(256)):
            check_size(str(path), int(size[1]), int(size[2]))


def select_stream(container: InputContainer, path: Path, index: int | None) -> tuple[VideoStream, list[str]]:
    """Return stream `index` (default: the largest default stream), and a note if there are several video streams."""
    video_streams = [stream for stream in container.streams.video if not stream.disposition & STILL_IMAGE_DISPOSITIONS]
    if not video_streams:
        raise InputError(f"{path} has no video stream, only audio, cover art or data. Pass a video file.")
    streams = {stream.index: stream for stream in video_streams if stream.cctx is not None}
    if not streams:
        raise InputError(f"{path} uses a video codec that cannot be decoded. Re-encode it, for example as FFV1.")
    listing = ", ".join(f"{number} ({video.cctx.width}x{video.cctx.height})" for number, video in streams.items())
    if index is None:
        index = max(streams.values(), key=_rank_stream).index
    if index not in streams:
        raise UsageError(f"{path} has no video stream {index}. With {STREAM_OPTIONS}, choose from {listing}.")
    return streams[index], [f"read stream {index} of video streams {listing}"] if len(streams) > 1 else []


def _rank_stream(stream: VideoStream) -> tuple[bool, int]:
    return Disposition.default in stream.disposition, stream.cctx.width * stream.cctx.height


_FULL_RANGE = 2
_PROGRESSIVE_FIELD_ORDERS = (0, 1)
_UNSPECIFIED_CODES = (0, UNSPECIFIED)


@dataclass(frozen=True)
class StreamHeader:
    codec: str
    matrix: int
    primaries: int
    transfer: int
    range: int
    is_interlaced: bool
    crop: tuple[int, int, int, int]
    """Top, bottom, left and right, from MOV's `clap` or Matroska's PixelCrop."""

    @classmethod
    def read(cls, stream: VideoStream) -> StreamHeader:
        """`stream` must not have been decoded or probed: a decoder overwrites these fields with the bitstream's."""
        context = stream.cctx
        return cls(
            context.codec.canonical_name,
            context.colorspace,
            context.color_primaries,
            context.color_trc,
            context.color_range,
            context.field_order not in _PROGRESSIVE_FIELD_ORDERS,
            struct.unpack("<4I", context.coded_side_data.get("frame_cropping", bytes(16))[:16]),
        )

    def apply_to(self, frame: VideoFrame, name: str) -> VideoFrame:
        """Fill the frame's unspecified colour tags and crop it, in place."""
        # H.264 and HEVC report limited range when the range is unspecified, and DNxHR reports BT.709.
        is_untagged = frame.colorspace == frame.color_primaries == frame.color_trc == UNSPECIFIED
        if self.range and (not frame.color_range or (is_untagged and self.range == _FULL_RANGE)):
            frame.color_range = self.range
        if self.matrix not in _UNSPECIFIED_CODES and (
            frame.colorspace in _UNSPECIFIED_CODES
            or (self.codec == "dnxhd" and MATRICES.get(frame.colorspace) == "bt709")
        ):
            frame.colorspace = self.matrix
        if frame.color_primaries in _UNSPECIFIED_CODES:
            frame.color_primaries = self.primaries
        if frame.color_trc in _UNSPECIFIED_CODES:
            frame.color_trc = self.transfer
        if any(self.crop):
            self._crop_frame(frame, name)
        return frame

    def _crop_frame(self, frame: VideoFrame, name: str) -> None:
        """As in FFmpeg, the origin and size are rounded down to whole chroma samples."""
        top, bottom, left, right = self.crop
        x_step, y_step = 4 // frame.format.chroma_width(4), 4 // frame.format.chroma_height(4)
        width, height = (
            (frame.width - left - right) // x_step * x_step,
            (frame.height - top - bottom) // y_step * y_step,
        )
        if min(width, height) <= 0:
            raise InputError(f"{name} is tagged with a crop of {self.crop}, which leaves no pixels. Remux it.")
        frame.crop_left, frame.crop_top = left // x_step * x_step, top // y_step * y_step
        frame.crop_right, frame.crop_bottom = (
            frame.width - width - frame.crop_left,
            frame.height - height - frame.crop_top,
        )
        frame.apply_cropping(unaligned=True)
