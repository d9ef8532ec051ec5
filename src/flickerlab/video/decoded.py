"""Converts a decoded FFmpeg frame to a Frame: planes, colour tags and orientation."""

import re
from functools import lru_cache
from typing import cast

import numpy as np
from av import FFmpegError, VideoFormat, VideoFrame
from av.sidedata.sidedata import Type
from av.video.reformatter import ChromaLocation

from flickerlab.errors import InputError
from flickerlab.video.color import (
    COLOR_OPTIONS,
    HDR_TRANSFERS,
    LINEAR_TRANSFER,
    MATRICES,
    PRIMARIES,
    RANGES,
    UNSPECIFIED_MATRICES,
    Coding,
    Model,
    Tags,
)
from flickerlab.video.frame import Frame, Plane
from flickerlab.video.limits import validate_float_planes
from flickerlab.video.view import View

# Pixel formats that NumPy can view without a copy.
ZERO_COPY_FORMATS = re.compile(r"((yuv[aj]?4\d\dp|gbra?p|gray|ya)f?\d*|rgb24|rgb48|rgba64|rgba?f\d+)(le|be)?")

LEFT_COSITED = ChromaLocation.LEFT, ChromaLocation.TOPLEFT, ChromaLocation.BOTTOMLEFT
TOP_COSITED = ChromaLocation.TOP, ChromaLocation.TOPLEFT

_resolve_coding = lru_cache(maxsize=64)(Coding.from_tags)
_MAX_SLANT_RATIO = 0.02
"""Maximum tangent of the angle between a tagged rotation and the nearest multiple of 90 degrees."""


def to_frame(
    decoded: VideoFrame,
    name: str,
    override: Tags,
    view: View,
    cosited: tuple[bool, bool],
    time_seconds: float | None = None,
) -> Frame:
    repacked = decoded
    if not ZERO_COPY_FORMATS.fullmatch(decoded.format.name):
        repacked = _repack_frame(decoded, _select_zero_copy_format(decoded.format), name)
    model, planes = get_planes(repacked)
    is_float = planes[0].dtype.kind == "f"
    tags = _read_tags(decoded, model, is_float)
    if model == "yuv" and not (tags.matrix or override.matrix or decoded.colorspace in UNSPECIFIED_MATRICES):
        raise InputError(
            f"{name} uses a colour matrix that is not supported (H.273 code {decoded.colorspace}). "
            f"Convert it to BT.709 or BT.2020, or correct a wrong tag with {COLOR_OPTIONS}."
        )
    coding = _resolve_coding(model, repacked.format.components[0].bits, is_float, decoded.height, tags, override)
    return Frame(validate_float_planes(planes, coding, name), coding, view, time_seconds, cosited)


def read_view(decoded: VideoFrame, name: str, pixel_aspect: float = 1) -> View:
    # `decoded.rotation` does not distinguish a reflection from a rotation, so read the display matrix.
    matrix = decoded.side_data.get(Type.DISPLAYMATRIX)
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist() if matrix else (1, 0, 0, 0, 1)
    if min(abs(a), abs(b)) > _MAX_SLANT_RATIO * max(abs(a), abs(b)):
        raise InputError(
            f"{name} is tagged with a rotation of {decoded.rotation} degrees; only multiples of 90 are supported. "
            "Re-encode it with the rotation applied."
        )
    size = decoded.width, decoded.height
    return (
        View(size, pixel_aspect, True, c < 0, b < 0)
        if abs(b) > abs(a)
        else View(size, pixel_aspect, False, a < 0, d < 0)
    )


def get_chroma_siting(decoded: VideoFrame) -> tuple[bool, bool]:
    """Return whether chroma is co-sited with luma in (x, y). Untagged chroma is centred, as in swscale."""
    return decoded.chroma_location in LEFT_COSITED, decoded.chroma_location in TOP_COSITED


def get_alpha_notes(decoded: VideoFrame) -> list[str]:
    has_alpha = any(component.is_alpha for component in decoded.format.components) and not decoded.format.has_palette
    return ["alpha channel ignored"] if has_alpha else []


def _read_tags(decoded: VideoFrame, model: Model, is_float: bool) -> Tags:
    # Writers often mistag integer DPX as linear and RGB as limited range, so both tags are ignored.
    is_linear = is_float and decoded.color_trc == LINEAR_TRANSFER
    return Tags(
        matrix=MATRICES.get(decoded.colorspace),
        range=None if model == "rgb" else RANGES.get(decoded.color_range),
        transfer="linear" if is_linear else HDR_TRANSFERS.get(decoded.color_trc),
        primaries=PRIMARIES.get(decoded.color_primaries),
    )


def _repack_frame(decoded: VideoFrame, pixel_format: str, name: str) -> VideoFrame:
    try:
        # Equal source and destination matrices preserve values, and stop swscale from rejecting an unsupported one.
        return decoded.reformat(format=pixel_format, src_colorspace="itu709", dst_colorspace="itu709", threads=1)
    except FFmpegError as error:
        raise InputError(f"{name} has the unsupported pixel format {decoded.format.name}. Re-encode it.") from error


def _select_zero_copy_format(video_format: VideoFormat) -> str:
    """Return a zero-copy pixel format with the same sample values, so that swscale only repacks them."""
    bits = max(component.bits for component in video_format.components)
    if video_format.is_rgb or video_format.has_palette or video_format.name.startswith("xyz"):
        return "rgb24" if bits <= 8 else "rgb48le"
    if len(video_format.components) < 3:
        return "gray"
    sampling = "444" if video_format.chroma_width(4) == 4 else "422" if video_format.chroma_height(4) == 4 else "420"
    return f"yuv{sampling}p" if bits <= 8 else f"yuv{sampling}p{bits}le"


def get_planes(decoded: VideoFrame) -> tuple[Model, tuple[Plane, ...]]:
    """Return the colour model and the planes, as views of `decoded`'s buffers."""
    video_format = decoded.format
    kind = "f" if re.search(r"f(16|32)", video_format.name) else "u"
    dtype = np.dtype(f"{'>' if video_format.is_big_endian else '<'}{kind}{(video_format.components[0].bits + 7) // 8}")
    channels = 1 if video_format.is_planar else len(video_format.components)
    planes = []
    for plane in decoded.planes[:3]:
        strides = abs(plane.line_size), channels * dtype.itemsize, dtype.itemsize
        values = np.ndarray((plane.height, plane.width, channels), dtype, cast(memoryview, plane), strides=strides)
        values = values[::-1] if plane.line_size < 0 else values
        planes += [values] if channels == 3 else [values[..., channel] for channel in range(channels)]
    if video_format.name.startswith("gbr"):
        return "rgb", (planes[2], planes[0], planes[1])
    if len(video_format.components) < 3:
        return "grey", (planes[0],)
    return "rgb" if video_format.is_rgb else "yuv", tuple(planes[:3])
