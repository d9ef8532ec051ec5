"""Decodes a stream with checks for corrupt or missing frames, and indexes it for verified seeking in later passes."""

import zlib
from array import array
from bisect import bisect
from collections.abc import Generator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import av
import numpy as np
from av import Packet, VideoFrame, VideoStream
from av.container import InputContainer

from flickerlab.video.integrity import make_truncation_error

# Frame threading can suppress decoder errors, so it is used only where the packet count reveals a lost frame.
ONE_FRAME_PER_PACKET = {"h264", "hevc", "av1", "vp9", "prores", "ffv1", "dnxhd", "huffyuv", "utvideo", "png"}
# A mid-stream size change up to this area is decoded and reported. Larger frames are rejected before allocation.
MAX_MIDSTREAM_PIXELS = 8192 * 4320
DECODER_PADDING_PIXELS = 128
REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
FFV1_CRC_SEEDS = (0xFFFFFFFF, 0xA1CEFD61)
"""The initial CRC values of level 3 (0) and level 4 (0x7A8C4079), bit-reversed and inverted for zlib."""


@dataclass
class PacketCounter:
    """Running counts of demuxed packets and decoded frames."""

    packet_count: int = 0
    end_byte: int = 0
    expected_frame_count: int = 0
    """The number of frames that the packets should decode to."""
    frame_count: int = 0
    first_pts: int | None = None
    leading_pts: list[int] = field(default_factory=list)
    """Timestamps of the non-key packets demuxed before the first frame was decoded."""

    def add_packet(self, packet: Packet[VideoStream]) -> None:
        self.packet_count += 1
        self.end_byte = (packet.pos or 0) + packet.size
        if packet.is_discard:
            return
        self.expected_frame_count += 1
        # A stream cut at an open GOP starts with frames whose references were removed. Players skip them.
        if packet.pts is not None and not packet.is_keyframe:
            if self.first_pts is None:
                self.leading_pts.append(packet.pts)
            elif packet.pts < self.first_pts:
                self.expected_frame_count -= 1

    def add_frame(self, frame: VideoFrame) -> None:
        if self.frame_count == 0:
            self.first_pts = frame.pts or 0
            self.expected_frame_count -= sum(pts < self.first_pts for pts in self.leading_pts)
        self.frame_count += 1


def decode_stream(container: InputContainer, stream: VideoStream, path: Path, *, threads: int) -> Generator[VideoFrame]:
    """Yield at least one frame, in display order, or raise InputError. `threads=0` lets FFmpeg choose the count."""
    decoder = stream.cctx
    codec = decoder.codec.canonical_name
    is_countable = codec in ONE_FRAME_PER_PACKET
    padded_area = (decoder.width + DECODER_PADDING_PIXELS) * (decoder.height + DECODER_PADDING_PIXELS)
    decoder.thread_count = threads
    decoder.thread_type = "AUTO" if is_countable else "SLICE"
    decoder.options = {
        # H.264 flags concealed frames itself, and with "explode" also rejects harmless bitstream deviations.
        "err_detect": "crccheck" if codec == "h264" else "crccheck+explode",
        "max_pixels": str(max(padded_area, MAX_MIDSTREAM_PIXELS)),
    }
    counter = PacketCounter()
    has_checksums = False
    try:
        for packet in container.demux(stream):
            if packet.is_corrupt:
                raise make_truncation_error(path, f"its data is incomplete after {counter.frame_count} frames")
            if packet.size:
                if codec == "ffv1":
                    is_intact = _verify_ffv1_checksums(bytes(packet))
                    if counter.packet_count and is_intact != has_checksums:
                        raise make_truncation_error(
                            path, f"frame {0 if is_intact else counter.packet_count} fails its checksum"
                        )
                    has_checksums = is_intact
                counter.add_packet(packet)
            elif packet.dts is not None:
                continue  # An empty packet repeats the previous frame, but the decoder would treat it as end of stream.
            for frame in packet.decode():
                if frame.is_corrupt:
                    raise make_truncation_error(path, f"frame {counter.frame_count} has decoding errors")
                counter.add_frame(frame)
                yield frame
    except av.FFmpegError as error:
        raise make_truncation_error(
            path, f"decoding fails after {counter.frame_count} frames ({error.strerror})"
        ) from error
    if not counter.frame_count:
        raise make_truncation_error(path, "it has no frame that can be decoded")
    indexed_count = (stream.duration or 0) if container.format.name == "mxf" else len(stream.index_entries)
    if counter.packet_count < indexed_count:
        raise make_truncation_error(path, f"it contains {counter.packet_count} of {indexed_count} indexed frames")
    if is_countable and counter.frame_count < counter.expected_frame_count:
        raise make_truncation_error(
            path, f"only {counter.frame_count} of its {counter.expected_frame_count} frames can be decoded"
        )
    if container.format.name == "yuv4mpegpipe" and counter.end_byte < path.stat().st_size:
        raise make_truncation_error(path, f"it ends partway through frame {counter.frame_count}")


def _verify_ffv1_checksums(packet: bytes) -> bool:
    """Return whether the packet has slice checksums and all match: its CRC-32 then equals the initial value.

    FFmpeg replaces a corrupt slice with the previous frame's and only logs the error.
    """
    bit_reversed = packet.translate(REVERSED_BITS)
    return any(packet) and any(zlib.crc32(bit_reversed, seed) == seed for seed in FFV1_CRC_SEEDS)


_CHECKSUM_ROW_STEP = 8
"""A frame decoded without its references differs in whole blocks, so a checksum of every 8th row suffices."""


class FrameIndex:
    def __init__(self) -> None:
        self._checksums = array("L")
        self._key_frames: list[int] = []
        self._key_timestamps: list[int] = []

    def record_frame(self, frame_index: int, frame: VideoFrame) -> None:
        if frame_index == len(self._checksums):
            self._checksums.append(_compute_checksum(frame))
            if frame.key_frame and frame.pts is not None:
                self._key_frames.append(frame_index)
                self._key_timestamps.append(frame.pts)

    def find_key_frame(self, frame_index: int) -> int:
        """Return the last key frame at or before `frame_index`, or 0 if that frame has not been recorded."""
        key_count = bisect(self._key_frames, frame_index) if frame_index < len(self._checksums) else 0
        return self._key_frames[key_count - 1] if key_count else 0

    def decode_from(self, key_index: int, container: InputContainer, stream: VideoStream) -> Generator[VideoFrame]:
        """Seek to `key_index` and yield frames while their checksums match those of the first pass."""
        position = bisect(self._key_frames, key_index) - 1
        stream.cctx.thread_type, frame_index = "AUTO", key_index
        with suppress(av.FFmpegError):
            container.seek(self._key_timestamps[position], stream=stream)
            for frame in container.decode(stream):
                if frame_index == key_index and frame.pts is not None and frame.pts < self._key_timestamps[position]:
                    continue
                if frame_index == len(self._checksums) or _compute_checksum(frame) != self._checksums[frame_index]:
                    return
                yield frame
                frame_index += 1


def _compute_checksum(frame: VideoFrame) -> int:
    checksum = (frame.pts or 0) % 2**32
    for plane in frame.planes[: 1 if frame.format.has_palette else None]:
        rows = np.frombuffer(plane, np.uint8).reshape(plane.height, -1)
        checksum = zlib.crc32(rows[::_CHECKSUM_ROW_STEP, : plane.width].copy(), checksum)
    return checksum
