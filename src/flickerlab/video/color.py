"""Colour tags, user overrides, and the conversion from stored sample values to RGB."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from flickerlab.errors import UsageError
from flickerlab.results.result import Color
from flickerlab.video.hdr import TRANSFORM, Chromaticities, ToneMap

Model = Literal["yuv", "rgb", "grey"]
Range = Literal["limited", "full"]
Transfer = Literal["sdr", "pq", "hlg", "linear"]

COLOR_OPTIONS = "`output_color=`, `reference_color=` or `source_color=`"
MIN_HD_HEIGHT = 720

# Kr and Kb: the weights of red and blue in luma.
LUMA_COEFFICIENTS = {
    "bt601": (0.299, 0.114),
    "bt709": (0.2126, 0.0722),
    "bt2020": (0.2627, 0.0593),
    "fcc": (0.30, 0.11),
    "smpte240m": (0.212, 0.087),
}
MATRIX_KEYWORDS = {prefix + number: f"bt{number}" for number in ("601", "709", "2020") for prefix in ("bt", "")}
RANGE_KEYWORDS: dict[str, Range] = {"full": "full", "limited": "limited"}
TRANSFER_KEYWORDS: dict[str, Transfer] = {"sdr": "sdr", "pq": "pq", "hlg": "hlg"}

# Code points of ITU-T H.273.
UNSPECIFIED = 2
MATRICES = {1: "bt709", 4: "fcc", 5: "bt601", 6: "bt601", 7: "smpte240m", 9: "bt2020"}
UNSPECIFIED_MATRICES = (0, UNSPECIFIED, 3)
RANGES: dict[int, Range] = {1: "limited", 2: "full"}
HDR_TRANSFERS: dict[int, Transfer] = {16: "pq", 18: "hlg"}
LINEAR_TRANSFER = 8
PRIMARIES = {1: "bt709", 5: "bt470bg", 6: "smpte170m", 7: "smpte170m", 9: "bt2020", 11: "dci-p3", 12: "p3"}


class ColorCodes(NamedTuple):
    """A file's colour tags, as code points of ITU-T H.273."""

    matrix: int = UNSPECIFIED
    primaries: int = UNSPECIFIED
    transfer: int = UNSPECIFIED


@dataclass(frozen=True)
class Tags:
    """Colour properties from a file or a user override. None means unspecified."""

    matrix: str | None = None
    range: Range | None = None
    transfer: Transfer | None = None
    primaries: str | Chromaticities | None = None


def parse_override(text: str | None) -> Tags:
    keywords = {keyword.strip() for keyword in (text or "").lower().split(",")} - {""}
    matrices = {MATRIX_KEYWORDS[keyword] for keyword in keywords if keyword in MATRIX_KEYWORDS}
    ranges = {RANGE_KEYWORDS[keyword] for keyword in keywords if keyword in RANGE_KEYWORDS}
    transfers = {TRANSFER_KEYWORDS[keyword] for keyword in keywords if keyword in TRANSFER_KEYWORDS}
    unknown = keywords - {*MATRIX_KEYWORDS, *RANGE_KEYWORDS, *TRANSFER_KEYWORDS}
    if unknown or max(len(matrices), len(ranges), len(transfers)) > 1:
        raise UsageError(
            f"Invalid colour override {text!r}. Pass at most one each of bt601|bt709|bt2020, full|limited and "
            "sdr|pq|hlg, separated by commas, as in 'bt709,full'."
        )
    return Tags(next(iter(matrices), None), next(iter(ranges), None), next(iter(transfers), None))


def get_luma_weights(matrix: str) -> NDArray[np.float64]:
    red, blue = LUMA_COEFFICIENTS[matrix]
    return np.array([red, 1 - red - blue, blue])


@dataclass(frozen=True)
class Coding:
    """Parameters of the conversion from a frame's stored sample values to RGB."""

    model: Model
    bit_depth: int
    is_float: bool
    matrix: str
    range: Range
    tone_map: ToneMap | None = None
    guessed: tuple[str, ...] = ()

    @classmethod
    def from_tags(cls, model: Model, bit_depth: int, is_float: bool, height: int, tags: Tags, override: Tags) -> Coding:
        """Resolve each property from `override`, then `tags`, then a default. Defaults are listed in `guessed`."""
        transfer = override.transfer or tags.transfer or "sdr"
        is_hdr = transfer in ("pq", "hlg")
        matrix = (override.matrix or tags.matrix) if model == "yuv" else model
        sample_range = override.range or tags.range or (None if model == "yuv" else "full")
        guessed = []
        if matrix is None:
            matrix = "bt2020" if is_hdr else "bt709" if height >= MIN_HD_HEIGHT else "bt601"
            guessed.append(f"no colour matrix tag: assumed {matrix} for {transfer if is_hdr else f'{height} lines'}")
        if sample_range is None:
            sample_range = "limited"
            guessed.append("no range tag: assumed limited")
        primaries = tags.primaries or ("bt2020" if is_hdr else "bt709")
        tone_map = None if transfer == "sdr" else ToneMap(transfer, primaries)
        if tone_map and not tags.primaries:
            guessed.append(f"no known primaries tag: assumed {primaries}")
        return cls(model, bit_depth, is_float, matrix, sample_range, tone_map, tuple(guessed))

    @property
    def levels(self) -> tuple[float, float]:
        """The black level and the span from black to white, in stored sample units."""
        peak = 1 if self.is_float else 2**self.bit_depth - 1
        if self.range == "full":
            return 0, peak
        step = 1 / 255 if self.is_float else 2.0 ** (self.bit_depth - 8)
        return 16 * step, 219 * step

    @cached_property
    def yuv_to_rgb(self) -> NDArray[np.float64]:
        """The 3x4 affine matrix from Y, Cb and Cr sample values to RGB in 0..1."""
        red, green, blue = weights = get_luma_weights(self.matrix)
        to_yuv = np.array([weights, [-red, -green, 1 - blue], [1 - red, -green, -blue]])
        to_yuv /= [[1], [2 - 2 * blue], [2 - 2 * red]]
        black, span = self.levels
        chroma_span = span if self.range == "full" else span * 224 / 219
        neutral = 2 ** (self.bit_depth - 1)
        linear = np.linalg.inv(to_yuv) / [span, chroma_span, chroma_span]
        return np.column_stack([linear, -linear @ [black, neutral, neutral]])

    def to_color_info(self) -> Color:
        return Color(
            matrix=self.matrix,
            range=self.range,
            transfer=self.tone_map.transfer if self.tone_map else "sdr",
            transform=TRANSFORM if self.tone_map else None,
        )
