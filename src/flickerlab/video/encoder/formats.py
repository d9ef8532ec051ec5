"""Selects the codec, layout and colour tags that best preserve an input, for each destination type."""

from dataclasses import dataclass, replace

import av

from flickerlab.ops.image import Size
from flickerlab.video.color import HDR_TRANSFERS, LINEAR_TRANSFER, MATRICES, PRIMARIES, UNSPECIFIED, Coding, ColorCodes
from flickerlab.video.encoder.planes import FULL_CHROMA, Layout, get_sampling
from flickerlab.video.frame import Frame
from flickerlab.video.view import View

DIRECTORY = ""
DEPTHS = {DIRECTORY: (8, 16), ".mkv": (8, 9, 10, 12, 14, 16), ".webm": (8,)}
DEPTHS |= dict.fromkeys((".mp4", ".m4v", ".mov"), (8, 10, 12))
"""The bit depths that can be written, by suffix."""

_WIDE_PRIMARIES = ("bt2020", "p3", "dci-p3")
_SITINGS = {(True, False): "left", (False, False): "center", (True, True): "topleft", (False, True): "top"}
_FFV1 = {"level": "3", "g": "1", "slicecrc": "1"}
_LOSSLESS_H264 = {"qp": "0", "preset": "ultrafast"}
_HIGH_QUALITY = {
    "libx264": {"crf": "12", "preset": "fast"},
    # With B-frames, x265 gives a clip of under three frames random decode timestamps.
    "libx265": {"crf": "12", "preset": "fast", "x265-params": "log-level=none:bframes=0"},
    "libvpx-vp9": {"crf": "12", "b": "0", "cpu-used": "4", "row-mt": "1"},
}


@dataclass(frozen=True)
class Format:
    codec: str
    options: dict[str, str]
    layout: Layout

    @property
    def pixel_format(self) -> str:
        """The encoder's input format, which differs from the layout's only in packing."""
        repacked = {("ffv1", "rgb24"): "bgr0", ("png", "gbrp16le"): "rgb48be", ("png", "gray16le"): "gray16be"}
        return repacked.get((self.codec, self.layout.pixel_format), self.layout.pixel_format)


def make_h264_format(size: Size, crf: int | None) -> Format:
    """Return an 8-bit H.264 format: lossless RGB, or BT.709 4:2:0 if `crf` is set."""
    if crf is None:
        return Format("libx264rgb", _LOSSLESS_H264, Layout(Coding("rgb", 8, False, "rgb", "full"), View(size)))
    layout = Layout(Coding("yuv", 8, False, "bt709", "limited"), View(size), (2, 2))
    return Format(
        "libx264", {"crf": str(crf), "preset": "veryfast", **_make_color_options(layout, ColorCodes(1, 1, 1))}, layout
    )


def select_bit_depth(suffix: str, coding: Coding) -> int:
    return next((depth for depth in DEPTHS[suffix] if depth >= coding.bit_depth), DEPTHS[suffix][-1])


def select_matching_format(suffix: str, frame: Frame, color_codes: ColorCodes, size: Size) -> Format:
    """Return the format for frames of `size` derived from `frame`, whose file has the tags `color_codes`."""
    coding = replace(frame.coding, bit_depth=select_bit_depth(suffix, frame.coding), is_float=False)
    if suffix == DIRECTORY:
        model = "grey" if coding.model == "grey" else "rgb"
        layout = Layout(replace(coding, model=model, matrix=model, range="full"), View(size))  # type: ignore[arg-type]
        # Omit SDR video tags: viewers would render the PNG in different tones from an untagged one.
        is_wide = coding.tone_map or PRIMARIES.get(color_codes.primaries) in _WIDE_PRIMARIES
        return Format(
            "png",
            {"compression_level": "1", "pred": "sub"} | (_make_color_options(layout, color_codes) if is_wide else {}),
            layout,
        )

    same_size = size == frame.view.size
    if coding.model == "rgb":
        coding = replace(coding, range="full")
    layout = Layout(coding, frame.view if same_size else View(size), get_sampling(frame), frame.cosited)
    if suffix == ".mkv":
        layout = layout if same_size and _can_encode("ffv1", layout) else replace(layout, sampling=FULL_CHROMA)
        return Format("ffv1", _FFV1 | _make_color_options(layout, color_codes), layout)
    codec, layout = _select_lossy_codec(suffix, layout)
    return Format(codec, _HIGH_QUALITY[codec] | _make_color_options(layout, color_codes), layout)


def _select_lossy_codec(suffix: str, layout: Layout) -> tuple[str, Layout]:
    coding = layout.coding
    codec = "libvpx-vp9" if suffix == ".webm" else "libx264" if coding.bit_depth == 8 else "libx265"
    if suffix == ".webm" and layout.view.notes:
        layout = replace(layout, view=View(layout.view.size))
    if coding.model != "yuv":  # Few players support lossy RGB or grey.
        coding = replace(coding, model="yuv", matrix="bt2020" if coding.tone_map else "bt709", range="limited")
        layout = Layout(coding, layout.view, (2, 2))
    return codec, layout if _can_encode(codec, layout) else replace(layout, sampling=FULL_CHROMA)


def _can_encode(codec: str, layout: Layout) -> bool:
    is_divisible = codec == "ffv1" or not any(
        side % step for side, step in zip(layout.view.stored, layout.sampling, strict=True)
    )
    return is_divisible and layout.pixel_format in {
        video_format.name for video_format in av.Codec(codec, "w").video_formats or ()
    }


def _make_color_options(layout: Layout, color_codes: ColorCodes) -> dict[str, str]:
    """Return the encoder's colour options. A guessed matrix is written too, since the guess depends on the size."""
    coding, (matrix, primaries, transfer) = layout.coding, color_codes
    if coding.model != "yuv":
        matrix = 0 if coding.model == "rgb" else UNSPECIFIED
    elif MATRICES.get(matrix) != coding.matrix:
        matrix = {name: code for code, name in MATRICES.items()}[coding.matrix]
    if coding.tone_map:
        if primaries in (0, UNSPECIFIED):
            primaries = next((code for code, name in PRIMARIES.items() if name == coding.tone_map.primaries), primaries)
        transfer = next(code for code, name in HDR_TRANSFERS.items() if name == coding.tone_map.transfer)
    elif transfer in (*HDR_TRANSFERS, LINEAR_TRANSFER):
        transfer = UNSPECIFIED
    return {
        "colorspace": str(matrix),
        "color_primaries": str(primaries or UNSPECIFIED),
        "color_trc": str(transfer or UNSPECIFIED),
        "color_range": "pc" if coding.range == "full" else "tv",
    } | ({} if layout.sampling == FULL_CHROMA else {"chroma_sample_location": _SITINGS[layout.cosited]})
