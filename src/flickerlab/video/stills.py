"""Decodes one image file to its stored values, with OpenImageIO."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import av
import lazy_loader
import numpy as np

from flickerlab.errors import InputError
from flickerlab.video.clip import translate_read_errors
from flickerlab.video.color import UNSPECIFIED, ColorCodes
from flickerlab.video.decoded import ZERO_COPY_FORMATS, get_planes
from flickerlab.video.frame import Plane
from flickerlab.video.hdr import Chromaticities
from flickerlab.video.limits import check_file, check_size
from flickerlab.video.view import View

OpenImageIO: Any = lazy_loader.load("OpenImageIO")  # A run on video files never needs it.
_FORMATS = ("png", "jpeg", "tiff", "dpx", "openexr", "bmp")
# By EXIF orientation: transposed, then mirrored in x, then mirrored in y.
_ORIENTATIONS = {
    2: (False, True, False),
    3: (False, True, True),
    4: (False, False, True),
    5: (True, False, False),
    6: (True, True, False),
    7: (True, True, True),
    8: (True, False, True),
}
_TIFF_WHITE_IS_ZERO, _TIFF_GREY, _TIFF_RGB, _TIFF_PALETTE, _TIFF_CMYK, _TIFF_YCBCR = 0, 1, 2, 3, 5, 6
_TIFF_EXTERNAL_COMPRESSIONS = (34887, 34925, 50000)
"""LERC, LZMA and Zstandard, which the libtiff in OpenImageIO's wheel is built without."""
_MAIN_EXR_LAYERS = ("combined", "composite", "beauty", "rgba")


@dataclass(frozen=True)
class Still:
    format: str
    pixels: Plane
    """(H, W, 3) RGB or (H, W, 1) grey: floats, or unsigned integers of `bit_depth` bits."""
    bit_depth: int
    view: View
    color_codes: ColorCodes
    chromaticities: Chromaticities | None
    is_ycbcr: bool
    """Whether the decoder converted it from full-range BT.601."""
    notes: list[str]


def detect_format(path: Path) -> str | None:
    """Return the image format detected from the content, since tools write JPEG data under any suffix."""
    with _open_utf8_alias(path) as alias:
        readers: Iterator[Any] = map(OpenImageIO.ImageInput.create, _FORMATS)
        return next((reader.format_name() for reader in readers if reader.valid_file(alias)), None)


def read_still(path: Path) -> Still:
    """Decode the first image in `path`. Its size is checked before its pixels are allocated."""
    with translate_read_errors(path):
        check_file(path)
        path.open("rb").close()  # OpenImageIO would report a permission error as an unknown format.
    if (format := detect_format(path)) is None:
        raise InputError(f"{path} is not an image of a supported type. Replace or remove it.")
    config = OpenImageIO.ImageSpec()
    config.attribute("oiio:UnassociatedAlpha", 1)  # Otherwise colour is multiplied by alpha.
    with _open_utf8_alias(path) as alias:
        if (reader := OpenImageIO.ImageInput.open(alias, config)) is None:
            raise _make_decode_error(path, _get_message(OpenImageIO))
        try:
            return _decode_still(path, format, reader)
        finally:
            reader.close()
            _get_message(reader)  # An unread error would be printed at exit.


def _decode_still(path: Path, format: str, reader: Any) -> Still:
    spec, is_exr = reader.spec(), format == "openexr"
    size = (spec.full_width, spec.full_height) if is_exr else (spec.width, spec.height)
    check_size(str(path), *size)
    check_size(str(path), max(spec.width, size[0]), max(spec.height, size[1]))
    if spec.deep or spec.depth > 1:
        raise _make_decode_error(path, "it contains deep or volume data")
    channels = _select_exr_channels(path, spec.channelnames) if is_exr else [0, 1, 2][: 3 if spec.nchannels > 2 else 1]
    pixels = {"tiff": _read_tiff, "dpx": _read_dpx}.get(format, _read_channels)(path, reader, channels)
    if pixels.dtype.kind not in "uf":
        raise _make_decode_error(path, f"its samples are {pixels.dtype}, not unsigned integers or floats")
    bit_depth, stored_bits = 8 * pixels.itemsize, spec.get_int_attribute("oiio:BitsPerSample")
    if pixels.dtype == np.uint16 and 8 < stored_bits < bit_depth:
        pixels, bit_depth = pixels >> (bit_depth - stored_bits), stored_bits
    notes = ["alpha channel ignored"] * (spec.alpha_channel >= 0)
    if spec.nchannels > len(channels) + len(notes) and is_exr:
        notes.append(f"read channels {', '.join(spec.channelnames[index] for index in channels)}")
    primaries, transfer, *_ = spec.getattribute("CICP") or (UNSPECIFIED, UNSPECIFIED)
    is_ycbcr_jpeg = format == "jpeg" and len(channels) == 3 and "jpeg:ColorSpace" not in spec
    return Still(
        format="exr" if is_exr else format,
        pixels=_fit_display_window(pixels, spec) if is_exr else pixels,
        bit_depth=bit_depth,
        view=View(size, 1, *_ORIENTATIONS.get(spec.get_int_attribute("Orientation"), ())),
        color_codes=ColorCodes(primaries=primaries, transfer=transfer),
        chromaticities=spec.getattribute("chromaticities") if is_exr else None,
        is_ycbcr=is_ycbcr_jpeg or spec.get_string_attribute("tiff:ColorSpace") == "YCbCr",
        notes=notes + ["only the first of its pages or parts is read"] * reader.seek_subimage(1, 0),
    )


def _read_channels(path: Path, reader: Any, channels: list[int]) -> Plane:
    first, stop = min(channels), max(channels) + 1
    pixels = reader.read_image(0, 0, first, stop, reader.spec().channelformat(first))
    # A reader can conceal damage and still return pixels.
    if (message := _get_message(reader)) or pixels is None:
        raise _make_decode_error(path, message)
    return pixels if channels == list(range(first, stop)) else pixels[..., np.subtract(channels, first)]


def _read_dpx(path: Path, reader: Any, channels: list[int]) -> Plane:
    spec = reader.spec()
    bits = spec.get_int_attribute("oiio:BitsPerSample")
    if bits == 10 or spec.width * spec.pixel_bytes(True) % 4 == 0:
        return _read_channels(path, reader, channels)
    # OpenImageIO ignores the padding of each row to 32 bits, and shears the image. FFmpeg detects it.
    try:
        with translate_read_errors(path):
            (decoded,) = av.CodecContext.create("dpx", "r").decode(av.Packet(path.read_bytes()))
    except (av.FFmpegError, ValueError) as error:
        raise _make_decode_error(path, str(error)) from error
    if not ZERO_COPY_FORMATS.fullmatch(decoded.format.name) or decoded.format.name.startswith("yuv"):
        raise _make_decode_error(path, f"it contains {decoded.format.name} in padded rows")
    pixels = np.dstack(get_planes(decoded)[1])
    return pixels.astype(pixels.dtype.newbyteorder("=")) << (8 * pixels.itemsize - bits)


def _read_tiff(path: Path, reader: Any, channels: list[int]) -> Plane:
    spec = reader.spec()
    photometric = spec.get_int_attribute("tiff:PhotometricInterpretation", _TIFF_GREY)
    if photometric not in (_TIFF_WHITE_IS_ZERO, _TIFF_GREY, _TIFF_RGB, _TIFF_PALETTE, _TIFF_CMYK, _TIFF_YCBCR):
        raise _make_decode_error(path, f"its photometric interpretation, {photometric}, is not RGB, YCbCr or grey")
    # OpenImageIO also corrupts tiles of 64-bit floats.
    if spec.get_int_attribute("tiff:Compression") in _TIFF_EXTERNAL_COMPRESSIONS or spec.format == OpenImageIO.DOUBLE:
        return _read_tiff_with_imagecodecs(path, spec, photometric)[..., : len(channels)]
    if photometric == _TIFF_WHITE_IS_ZERO and spec.format != OpenImageIO.UINT8:  # OpenImageIO inverts only 8 bits.
        raise _make_decode_error(path, "it stores white as zero in more than 8 bits")
    pixels = _read_channels(path, reader, channels)
    if photometric == _TIFF_YCBCR:  # libtiff's conversion applies part of the orientation, which `View` applies too.
        orientation = spec.get_int_attribute("Orientation")
        pixels = pixels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]
    return pixels


def _read_tiff_with_imagecodecs(path: Path, spec: Any, photometric: int) -> Plane:
    import imagecodecs

    if photometric not in (_TIFF_GREY, _TIFF_RGB) or spec.get_int_attribute("oiio:BitsPerSample") % 8:
        raise _make_decode_error(path, "its compression or sample type is read only for grey or RGB in whole bytes")
    try:
        with translate_read_errors(path):
            pixels = imagecodecs.tiff_decode(path.read_bytes(), index=0)
        if spec.get_string_attribute("planarconfig") == "separate" and spec.nchannels > 1:
            pixels = np.moveaxis(pixels, 0, -1)
        return pixels.reshape(spec.height, spec.width, spec.nchannels)
    except (imagecodecs.TiffError, ValueError, IndexError) as error:
        raise _make_decode_error(path, str(error)) from error


def _select_exr_channels(path: Path, names: list[str]) -> list[int]:
    """Return the indices of R, G and B, or of Y: in the unnamed layer, the main layer or the only colour layer."""
    layers: dict[str, dict[str, int]] = {}
    for index, name in enumerate(names):
        layer, _, channel = name.rpartition(".")
        layers.setdefault(layer, {})[{"RED": "R", "GREEN": "G", "BLUE": "B"}.get(channel.upper(), channel.upper())] = (
            index
        )
    color_layers = {
        layer: [channels[name] for name in "RGB"] for layer, channels in layers.items() if channels.keys() >= set("RGB")
    }
    if layers.get("", {}).keys() - {"A"} == {"Y"}:
        color_layers[""] = [layers[""]["Y"]]
    main_layers = [layer for layer in color_layers if layer.rpartition(".")[2].lower() in _MAIN_EXR_LAYERS]
    candidates = [""] if "" in color_layers else main_layers or list(color_layers)
    if len(candidates) != 1:
        raise InputError(
            f"{path} has no single R, G, B or Y layer among its channels {', '.join(names):.200}. "
            "Export the layer to check as RGB."
        )
    return color_layers[candidates[0]]


def _fit_display_window(pixels: Plane, spec: Any) -> Plane:
    """Crop an EXR's data window to its display window, or pad it with black."""
    if spec.roi == spec.roi_full:
        return pixels
    frame = np.zeros((spec.full_height, spec.full_width, pixels.shape[2]), pixels.dtype)
    x, y = spec.x - spec.full_x, spec.y - spec.full_y
    source = pixels[max(-y, 0) : max(spec.full_height - y, 0), max(-x, 0) : max(spec.full_width - x, 0)]
    frame[max(y, 0) :, max(x, 0) :][: source.shape[0], : source.shape[1]] = source
    return frame


@contextmanager
def _open_utf8_alias(path: Path) -> Iterator[str]:
    """Yield the path or, since OpenImageIO takes only names that are valid UTF-8, a temporary link to it."""
    path = path.absolute()
    if not re.search("[\ud800-\udfff]", str(path)):
        yield str(path)
        return
    with tempfile.TemporaryDirectory(prefix="flickerlab-") as directory:
        (link := Path(directory) / "image").symlink_to(path)
        yield str(link)


def _get_message(source: Any) -> str:
    try:
        return source.geterror().strip().partition("\n")[0]
    except UnicodeDecodeError:  # It can quote bytes of a damaged file.
        return "the header is invalid"


def _make_decode_error(path: Path, cause: str) -> InputError:
    return InputError(
        f"{path} is truncated, damaged or an unsupported variant of its format: {cause:.200}. Export it again."
    )
