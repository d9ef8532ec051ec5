"""Validation of input files, frame sizes and float ranges."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flickerlab.errors import InputError
from flickerlab.video.color import Coding

MIN_SIDE = 32
MAX_SIDE = 16_384
# Unclamped network output overshoots 0..1 at a few edges. A wrong scale overshoots by more, or at many pixels.
MAX_OVERSHOOT = 0.5
MAX_MEAN_OVERSHOOT = 0.02


def check_size(name: str, width: int, height: int) -> None:
    if max(width, height) > MAX_SIDE:
        raise InputError(f"{name} is {width}x{height}, and a side may be at most {MAX_SIDE:,} px. Crop or scale it.")
    if min(width, height) < MIN_SIDE:
        raise InputError(f"{name} is {width}x{height}, and a side must be at least {MIN_SIDE} px. Use a larger clip.")


def check_file(path: Path) -> None:
    # Opening a pipe blocks until it has a writer, and a clip is read more than once.
    if not path.is_file():
        raise InputError(f"{path} is a pipe, a device or a broken link, not a file. Save the clip to a file first.")
    if path.stat().st_size == 0:
        raise InputError(f"{path} is empty. Check that the program that wrote it finished.")


def validate_float_planes(planes: tuple[NDArray[Any], ...], coding: Coding, name: str) -> tuple[NDArray[Any], ...]:
    """Return the planes, with float display values clipped to 0..1. Linear light may have any magnitude."""
    if coding.is_float and not coding.tone_map:
        return tuple(clip_overshoot(plane, name) for plane in planes)
    if coding.is_float and any(np.isnan(plane).any() for plane in planes):
        raise InputError(f"{name} contains NaN values. Fix the step that produced it.")
    return planes


def clip_overshoot(values: NDArray[Any], name: str) -> NDArray[Any]:
    """Return `values` clipped to 0..1. Raise InputError if they are not finite or exceed the overshoot limits."""
    low, high = values.min(), values.max()
    if not (np.isfinite(low) and np.isfinite(high)):
        raise InputError(f"{name} contains NaN or infinity. Fix the step that produced it.")
    if low >= 0 and high <= 1:
        return values
    clipped = values.clip(0, 1)
    if max(-low, high - 1) <= MAX_OVERSHOOT and np.abs(values - clipped).mean() <= MAX_MEAN_OVERSHOOT:
        return clipped
    remedy = "If it is in 0..255, divide it by 255" if high > 2 else "If it is in [-1, 1], use (x + 1) / 2"
    raise InputError(
        f"{name} spans {low:.3g} to {high:.3g}, but floats must be in 0..1. {remedy}; if it only overshoots, clamp it."
    )
