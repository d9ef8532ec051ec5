"""A fixed tone map from PQ, HLG or linear light to SDR display RGB.

It ignores frame statistics and dynamic metadata, since an adaptive curve would add or hide flicker.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

import cv2
import numpy as np
from numpy.typing import NDArray

from flickerlab.errors import InputError

TRANSFORM = "soft-knee-203"
REFERENCE_WHITE_NITS = 203  # ITU-R BT.2408
KNEE = 0.5
MAX_HALF_FLOAT = 65504

ColorTransform = Callable[[Any, Any], Any]
Chromaticities = tuple[float, ...]
"""The x and y of red, green, blue and white."""
_D65 = (0.3127, 0.3290)
CHROMATICITIES: dict[str, Chromaticities] = {
    "bt709": (0.64, 0.33, 0.30, 0.60, 0.15, 0.06, *_D65),
    "bt470bg": (0.64, 0.33, 0.29, 0.60, 0.15, 0.06, *_D65),
    "smpte170m": (0.630, 0.340, 0.310, 0.595, 0.155, 0.070, *_D65),
    "bt2020": (0.708, 0.292, 0.170, 0.797, 0.131, 0.046, *_D65),
    "p3": (0.680, 0.320, 0.265, 0.690, 0.150, 0.060, *_D65),
    "dci-p3": (0.680, 0.320, 0.265, 0.690, 0.150, 0.060, 0.314, 0.351),
}
_BRADFORD = np.array([[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]])


@dataclass(frozen=True)
class ToneMap:
    transfer: Literal["pq", "hlg", "linear"]
    primaries: str | Chromaticities

    def __call__(self, signal: Any, xp: ModuleType = np, transform_color: ColorTransform = cv2.transform) -> Any:
        """Map (h, w, 3) RGB or (h, w) grey to sRGB in 0..1. For tensors, pass torch and its `transform_color`."""
        light = self._to_light(signal, xp, transform_color)
        if light.ndim == 3:
            to_bt709 = np.linalg.solve(_to_xyz("bt709"), _to_xyz(self.primaries))
            light = transform_color(light, to_bt709)
        excess = (light - KNEE).clip(0)
        light = light.clip(0, KNEE) + excess / (1 + excess / (1 - KNEE))
        return xp.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)

    def _to_light(self, signal: Any, xp: ModuleType, transform_color: ColorTransform) -> Any:
        """Return display light with reference white at 1, by the formulas of ITU-R BT.2100."""
        if self.transfer == "linear":
            return signal.clip(0, MAX_HALF_FLOAT)
        signal = signal.clip(0, 1)
        if self.transfer == "pq":
            root = signal ** (32 / 2523)
            ratio = (root - 107 / 128).clip(0) / (2413 / 128 - 2392 / 128 * root)
            return ratio ** (8192 / 1305) * (10_000 / REFERENCE_WHITE_NITS)
        scene = xp.where(signal <= 0.5, signal**2 / 3, (xp.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
        luminance = scene if scene.ndim == 2 else transform_color(scene, _to_xyz(self.primaries)[[1, 1, 1]])
        return scene * luminance**0.2 * (1000 / REFERENCE_WHITE_NITS)


def resolve_primaries(chromaticities: Chromaticities, path: Path) -> str | Chromaticities:
    """Validate `chromaticities`, and return the name of the matching standard primaries or else the values."""
    try:
        with np.errstate(all="ignore"):
            is_valid = bool(np.isfinite(_to_xyz(chromaticities)).all())
    except ValueError:
        is_valid = False
    if not is_valid:
        raise InputError(f"{path} has degenerate chromaticities {chromaticities}. Export it with valid primaries.")
    names = (name for name, values in CHROMATICITIES.items() if np.allclose(values, chromaticities, atol=1e-4))
    return next(names, chromaticities)


@cache
def _to_xyz(primaries: str | Chromaticities) -> NDArray[np.float64]:
    """Return the matrix from linear RGB to XYZ, with its white adapted to D65 by the Bradford transform."""
    x, y = np.reshape([*(CHROMATICITIES[primaries] if isinstance(primaries, str) else primaries), *_D65], (5, 2)).T
    columns = np.array([x, y, 1 - x - y])
    white, d65 = (columns[:, 3:] / y[3:]).T
    adaptation = np.linalg.solve(_BRADFORD, (_BRADFORD @ d65 / (_BRADFORD @ white))[:, None] * _BRADFORD)
    return adaptation @ (columns[:, :3] * np.linalg.solve(columns[:, :3], white))
