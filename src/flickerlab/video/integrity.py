"""Detects truncation by comparing a container's declared length with the file size.

FFmpeg treats most truncation as end of stream, and only logs corrupt Matroska elements. Byte counts are used wherever a
header has them. Durations are unreliable, because audio can be longer than video and frame rates vary.
"""

import os
import re
import struct
from contextlib import suppress
from math import inf
from pathlib import Path
from typing import BinaryIO

import av
from av.container import InputContainer

from flickerlab.errors import InputError

DURATION_TOLERANCE_SECONDS = 0.5
_SEARCH_BYTES = 4096
_NUT_INDEX_CODE = bytes.fromhex("4e58dd672f23e64e")
TRANSPORT_PACKET_BYTES = (188, 192, 204)
EBML_SEGMENT = 0x18538067
EBML_CLUSTER = 0x1F43B675
# IDs of the other elements allowed at the top level of a Matroska file, in a Segment or in a Cluster.
EBML_LEAVES = {
    *(0x1A45DFA3, 0xEC, 0xBF),
    *(0x114D9B74, 0x1549A966, 0x1654AE6B, 0x1C53BB6B, 0x1941A469, 0x1043A770, 0x1254C367),
    *(0xE7, 0x5854, 0xA7, 0xAB, 0xA3, 0xA0, 0xAF),
}


def make_truncation_error(path: Path, cause: str) -> InputError:
    return InputError(f"{path} is truncated or damaged: {cause}. Copy or encode it again.")


def check_length(path: Path, container: InputContainer) -> None:
    """Raise InputError if the file is shorter than it declares. This may consume `container`'s packets."""
    size = path.stat().st_size
    with path.open("rb") as file:
        match container.format.name.split(",")[0]:
            case "mov":
                fault = _find_mp4_corruption(file, size)
            case "avi" | "webp_anim":
                fault = _find_riff_corruption(file, size)
            case "asf":
                fault = _find_asf_corruption(file, size)
            case "flv":
                fault = _find_flv_corruption(file, size)
            case "ivf":
                fault = _find_ivf_corruption(file, size)
            case "ogg":
                fault = _find_ogg_corruption(file, size)
            case "nut":
                fault = _find_nut_corruption(file, size)
            case "apng":
                fault = None if b"IEND\xaeB`\x82" in _read_tail(file, size) else "its end marker is missing"
            case "gif":
                fault = _find_gif_corruption(file)
            case "matroska":
                fault = _find_matroska_corruption(file, size, container)
            case "mpegts" if all(size % packet for packet in TRANSPORT_PACKET_BYTES):
                fault = "it ends partway through a packet"
            case _:
                fault = None
    if fault:
        raise make_truncation_error(path, fault)


def _describe_overrun(end: int, size: int) -> str | None:
    return f"it has {size:,} bytes, and its headers declare at least {end:,}" if end > size else None


def _find_mp4_corruption(file: BinaryIO, size: int) -> str | None:
    position = 0
    while position + 8 <= size:
        file.seek(position)
        length, kind, long_length = struct.unpack(">I4sQ", file.read(16).ljust(16, b"\xff"))
        length = long_length if length == 1 else length
        if length < 8:
            break
        position += length
        # Phones append trailers that are not boxes, so only the boxes that contain video data are checked.
        if position > size and kind in (b"moov", b"moof", b"mdat"):
            return _describe_overrun(position, size)
    return None


def _find_riff_corruption(file: BinaryIO, size: int) -> str | None:
    position = 0
    while position + 8 <= size:
        file.seek(position)
        kind, length = struct.unpack("<4sI", file.read(8))
        if kind != b"RIFF" or length == 0xFFFFFFFF:  # The length is unknown if the file was written to a pipe.
            break
        position += 8 + length
    return _describe_overrun(position, size)


def _find_asf_corruption(file: BinaryIO, size: int) -> str | None:
    """The data object follows the header object. Its length is 50 or 0 in a live stream."""
    header_length = int.from_bytes(file.read(24)[16:], "little")
    if header_length + 24 > size:
        return _describe_overrun(header_length + 24, size)
    file.seek(header_length + 16)
    return _describe_overrun(header_length + int.from_bytes(file.read(8), "little"), size)


def _find_flv_corruption(file: BinaryIO, size: int) -> str | None:
    """Check the `filesize` metadata, if any, and the length of the last tag, which is in the last four bytes."""
    size_match = re.search(rb"\x00\x08filesize\x00(.{8})", file.read(_SEARCH_BYTES), re.DOTALL)
    if size_match and size < (declared_size := struct.unpack(">d", size_match[1])[0]) < inf:
        return _describe_overrun(round(declared_size), size)
    tag_length = int.from_bytes(_read_tail(file, size)[-4:])
    file.seek(max(0, size - 4 - tag_length))
    return None if int.from_bytes(file.read(4)[1:]) + 11 == tag_length else "it ends partway through a tag"


def _find_ivf_corruption(file: BinaryIO, size: int) -> str | None:
    position = int.from_bytes(file.read(8)[6:], "little")
    while position < size:
        file.seek(position)
        position += 12 + int.from_bytes(file.read(4), "little")
    return _describe_overrun(position, size)


def _find_ogg_corruption(file: BinaryIO, size: int) -> str | None:
    position, is_last_page = 0, False
    while position < size:
        file.seek(position)
        header = file.read(27)
        if len(header) < 27 or not header.startswith(b"OggS"):
            return f"its structure is invalid at byte {position:,}"
        position, is_last_page = position + 27 + header[26] + sum(file.read(header[26])), bool(header[5] & 4)
    return _describe_overrun(position, size) or (None if is_last_page else "its end-of-stream page is missing")


def _find_nut_corruption(file: BinaryIO, size: int) -> str | None:
    """A finished file ends with its index, whose last 12 bytes give its length and checksum."""
    file.seek(max(0, size - int.from_bytes(_read_tail(file, size)[-12:-4])))
    return None if file.read(len(_NUT_INDEX_CODE)) == _NUT_INDEX_CODE else "its closing index is missing"


def _read_tail(file: BinaryIO, size: int) -> bytes:
    file.seek(max(0, size - _SEARCH_BYTES))
    return file.read()


def _find_gif_corruption(file: BinaryIO) -> str | None:
    def skip_header_and_palette(header_length: int, flags_offset: int) -> None:
        flags = int.from_bytes(file.read(header_length)[flags_offset : flags_offset + 1])
        file.seek(6 << (flags & 7) if flags & 0x80 else 0, os.SEEK_CUR)

    skip_header_and_palette(13, 10)
    while (kind := file.read(1)) in (b"!", b","):
        if kind == b",":
            skip_header_and_palette(9, 8)
        file.read(1)
        while length := int.from_bytes(file.read(1)):
            file.seek(length, os.SEEK_CUR)
    return None if kind == b";" else "its blocks end before the trailer"


def _find_matroska_corruption(file: BinaryIO, size: int, container: InputContainer) -> str | None:
    position, segment_end = 0, None
    while position < (segment_end or size):
        file.seek(position)
        kind, _ = _read_ebml_integer(file)
        marked_length, marker = _read_ebml_integer(file)
        if not marker or not (kind in EBML_LEAVES or kind in (EBML_SEGMENT, EBML_CLUSTER)):
            return f"its structure is invalid at byte {position:,}"
        length = marked_length - marker
        is_known = length != marker - 1
        end = file.tell() + length
        if is_known and end > size:
            return _describe_overrun(end, size)
        if is_known and kind == EBML_SEGMENT:
            segment_end = end
        position = end if kind in EBML_LEAVES else file.tell()
    return None if segment_end else _find_duration_corruption(container)


def _find_duration_corruption(container: InputContainer) -> str | None:
    """Compare the last packet's end time with the declared duration, for a file that declares no segment size."""
    if not container.duration:
        return None
    declared_seconds, end_seconds = container.duration / av.time_base, 0.0
    with suppress(av.FFmpegError):
        for packet in container.demux():
            if packet.pts is not None and packet.time_base:
                end_seconds = max(end_seconds, float((packet.pts + (packet.duration or 0)) * packet.time_base))
    return (
        f"it ends at {end_seconds:.2f} s of {declared_seconds:.2f} s"
        if end_seconds < declared_seconds - DURATION_TOLERANCE_SECONDS
        else None
    )


def _read_ebml_integer(file: BinaryIO) -> tuple[int, int]:
    """Read an EBML variable-length integer. Return (value including the marker bit, marker bit), or (0, 0)."""
    first = file.read(1)
    width = 9 - int.from_bytes(first).bit_length()
    digits = first + file.read(width - 1)
    return (int.from_bytes(digits), 1 << 7 * width) if len(digits) == width <= 8 else (0, 0)
