"""Degradation parameters. One seed determines one set of parameters for a whole clip."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from math import sqrt
from typing import NamedTuple

import numpy as np

from flickerlab.errors import UsageError

Range = tuple[float, float]
CODECS = ("h264", "h265", "av1")
RANGES: dict[str, Range] = {
    "blur": (0, 32),
    "noise": (0, 1),
    "jpeg": (1, 100),
    "motion_blur": (0, 1),
    "rolling_shutter": (0, 1),
    "crf": (1, 51),
    "bitrate": (1, 100_000),
    "gop": (1, 1000),
}
"""The (min, max) limits of each range-valued field."""
_SCALAR_LIMITS = {"scale": (1, 8), "drop": (0, 0.5), "repeat": (0, 0.5), "drift": (0, 0.2)}
_MOMENTUM = 0.9
_PARAMETER_STREAM, _ENCODING_STREAM, _TIMING_STREAM, _NOISE_STREAM = range(4)
"""Independent random streams, so that changing one kind of degradation does not affect the others."""


class FrameParameters(NamedTuple):
    """The degradation parameters of one frame. 0 disables a stage."""

    blur: float
    noise: float
    jpeg: float
    motion_blur: float
    rolling_shutter: float


class Encoding(NamedTuple):
    codec: str
    gop: int
    crf: int | None
    bitrate: int | None


@dataclass(frozen=True)
class Degradation:
    """Parameter ranges of a synthetic degradation. Each range is (min, max), and None disables that stage.

    Args:
        scale: Integer downscaling factor, from 1 to 8.
        blur: Gaussian sigma, in pixels before downscaling.
        noise: Gaussian noise sigma, where white is 1.
        jpeg: JPEG quality, from 1 to 100.
        motion_blur: Exposure time, as a fraction of the frame interval.
        rolling_shutter: Readout time from the top row to the bottom row, as a fraction of the frame interval.
        codecs: Codecs to sample from: "h264", "h265" and "av1". An empty tuple disables compression.
        crf: Constant rate factor on H.264's scale of 51, which is rescaled to 63 for AV1.
        bitrate: Bit rate in kbit/s. It overrides `crf`.
        gop: Key frame interval, in frames.
        drop: Probability that a frame is dropped.
        repeat: Probability that a frame is replaced by the previous frame.
        drift: Standard deviation of the per-frame change of `blur`, `noise`, `jpeg`, `motion_blur` and
            `rolling_shutter`, as a fraction of each range.

    Raises:
        UsageError: A value is out of range, or the codec settings are inconsistent.

    Example:
        >>> Degradation(scale=2, noise=(0.01, 0.02), codecs=()).noise
        (0.01, 0.02)
    """

    scale: int = 4
    blur: Range | None = (0.5, 3)
    noise: Range | None = (0.005, 0.05)
    jpeg: Range | None = (40, 95)
    motion_blur: Range | None = None
    rolling_shutter: Range | None = None
    codecs: tuple[str, ...] = ("h264",)
    crf: Range | None = (18, 32)
    bitrate: Range | None = None
    gop: Range | None = (8, 60)
    drop: float = 0
    repeat: float = 0
    drift: float = 0

    def __post_init__(self) -> None:
        for name, (minimum, maximum) in (RANGES | _SCALAR_LIMITS).items():
            if (value := getattr(self, name)) is None and name in RANGES:
                continue
            bounds = np.ravel(value)
            if len(bounds) != (2 if name in RANGES else 1) or not minimum <= bounds[0] <= bounds[-1] <= maximum:
                kind = "a range with min <= max within" if name in RANGES else "from"
                raise UsageError(f"`{name}=` must be {kind} {minimum} to {maximum}, got {value}.")
        if not isinstance(self.scale, int):
            raise UsageError(f"`scale=` must be an integer, got {self.scale!r}.")
        if not set(self.codecs) <= set(CODECS):
            raise UsageError(f"codecs must be a subset of {', '.join(CODECS)}, got {self.codecs!r}.")
        if self.codecs and not (self.gop and (self.crf or self.bitrate)):
            raise UsageError(
                f"A codec requires `gop=` and either `crf=` or `bitrate=`, got gop {self.gop}, crf {self.crf} and "
                f"bitrate {self.bitrate}. Set them, or disable the codec."
            )
        if "av1" in self.codecs and self.bitrate and self.gop and self.gop[0] < 2:
            raise UsageError(f"`gop=` must be at least 2 for AV1 with `bitrate=`, got {self.gop}. Use `crf=` instead.")

    def iter_frame_parameters(self, seed: int) -> Iterator[FrameParameters]:
        """Yield each frame's parameters. Drift is a random walk with momentum, reflected at the range limits."""
        rng = _create_rng(seed, _PARAMETER_STREAM)
        low, high = np.transpose([getattr(self, name) or (0, 0) for name in FrameParameters._fields])
        phase, velocity = rng.random(len(low)), rng.normal(size=len(low))
        while True:
            yield FrameParameters(*(low + (high - low) * (1 - abs(1 - phase % 2))).tolist())
            velocity = _MOMENTUM * velocity + sqrt(1 - _MOMENTUM**2) * rng.normal(size=len(low))
            phase = phase + self.drift * velocity

    def sample_encoding(self, seed: int) -> Encoding | None:
        if not self.codecs:
            return None
        rng = _create_rng(seed, _ENCODING_STREAM)
        gop, crf, bitrate = (round(rng.uniform(*(bounds or (0, 0)))) for bounds in (self.gop, self.crf, self.bitrate))
        return Encoding(str(rng.choice(self.codecs)), gop, None if bitrate else crf, bitrate or None)

    def iter_timing(self, seed: int) -> Iterator[tuple[int, int]]:
        """Yield (time_index, content_index) per output frame: the clean frames that give its timestamp and image."""
        rng, content_index = _create_rng(seed, _TIMING_STREAM), 0
        yield 0, 0
        for time_index in count(1):
            if (uniform_sample := rng.random()) >= self.drop:
                content_index = content_index if uniform_sample < self.drop + self.repeat else time_index
                yield time_index, content_index

    @staticmethod
    def create_noise_rng(seed: int, frame: int) -> np.random.Generator:
        return _create_rng(seed, _NOISE_STREAM, frame)


def _create_rng(seed: int, *stream_key: int) -> np.random.Generator:
    if seed < 0:
        raise UsageError(f"`seed=` must be a non-negative integer, got {seed}.")
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=stream_key))
