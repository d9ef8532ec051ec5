"""A decoded frame, converted to RGB or luma lazily and only for the requested region."""

from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise
from math import ceil
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from flickerlab.ops.box import Box
from flickerlab.ops.image import Pixels
from flickerlab.video.color import Coding, get_luma_weights
from flickerlab.video.view import View

Plane = NDArray[Any]

# A band of this area stays in the CPU cache through every step of the conversion.
BAND_PIXELS = 1 << 16


@dataclass(frozen=True, eq=False)
class Frame:
    planes: tuple[Plane, ...]
    """Y, Cb and Cr; or R, G and B; or one grey plane; or one (H, W, 3) array of RGB."""
    coding: Coding
    view: View
    time_seconds: float | None = None
    cosited: tuple[bool, bool] = (False, False)
    """For (x, y): True if a chroma sample is co-sited with the first luma sample it covers, False if centred."""
    tensor: Any = None
    """The caller's (H, W, C) tensor that `planes` were read from, which need not be uploaded again."""

    @property
    def width(self) -> int:
        return self.view.size[0]

    @property
    def height(self) -> int:
        return self.view.size[1]

    def to_signal(self) -> Frame:
        """Return the frame without tone mapping, so that its RGB is the PQ or HLG signal. SDR is returned as is."""
        return replace(self, coding=replace(self.coding, tone_map=None)) if self.coding.tone_map else self

    def read_rgb(self, box: Box | None = None) -> Pixels:
        """Return the (h, w, 3) display RGB in 0..1 of `box`, or of the whole frame."""
        bounds = Box(0, 0, *self.view.size)
        if box is not None and (box.clip_to(bounds) != box or not box.area):
            raise ValueError(f"{box} is empty or not inside a {self.width}x{self.height} frame")
        return self.view.read_displayed(box or bounds, self._read_stored_rgb)

    def read_luma(self) -> Pixels:
        """Return the (H, W) luma in 0..1: the Y plane if there is one, otherwise RGB with BT.709 weights."""
        return self.view.read_displayed(Box(0, 0, *self.view.size), self._read_stored_luma)

    def read_luma_samples(self) -> Pixels:
        """Return the (H, W) Y plane of a YUV frame in stored sample units, including out-of-range values."""
        return self.view.read_displayed(Box(0, 0, *self.view.size), lambda box: self._sample_plane(self.planes[0], box))

    def read_downscaled(self, width: int, height: int) -> Pixels:
        """Return a downscaled (height, width, 3) RGB image, from area averages of the stored values."""
        size = (height, width) if self.view.transposed else (width, height)
        return self.view.apply_orientation(self._to_rgb([_resize_area(plane, *size) for plane in self.planes]))

    def _read_stored_rgb(self, box: Box) -> Pixels:
        image = np.empty((box.height, box.width, 3), np.float32)
        for band in box.split_bands(BAND_PIXELS):
            self._to_rgb([self._sample_plane(plane, band) for plane in self.planes], image[band.to_local(box).slices])
        return image

    def _read_stored_luma(self, box: Box) -> Pixels:
        image = np.empty((box.height, box.width), np.float32)
        weights = get_luma_weights("bt709")[None]
        for band in box.split_bands(BAND_PIXELS):
            rows = image[band.to_local(box).slices]
            if self.coding.model == "rgb":
                np.minimum(cv2.transform(self._read_stored_rgb(band), weights), 1, out=rows)
            else:
                self._to_display(self._normalize_samples(self._sample_plane(self.planes[0], band)), rows)
        return image

    def _sample_plane(self, plane: Plane, box: Box) -> Pixels:
        """Return a float32 copy of `plane` at each pixel of `box`, interpolated bilinearly if it is subsampled."""
        x_step, y_step = round(self.view.stored[0] / plane.shape[1]), round(self.view.stored[1] / plane.shape[0])
        if x_step == y_step == 1:
            return plane[box.slices].astype(np.float32, order="C")
        x = box.x / x_step if self.cosited[0] else (box.x + 0.5) / x_step - 0.5
        y = box.y / y_step if self.cosited[1] else (box.y + 0.5) / y_step - 0.5
        left, top = int(x), int(y)
        region = plane[top : box.bottom // y_step + 2, left : box.right // x_step + 2].astype(np.float32)
        to_plane = np.array([[1 / x_step, 0, x - left], [0, 1 / y_step, y - top]])
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        return np.asarray(cv2.warpAffine(region, to_plane, box.size, flags=flags, borderMode=cv2.BORDER_REPLICATE))

    def _to_rgb(self, planes: list[Pixels], out: Pixels | None = None) -> Pixels:
        if self.coding.model == "grey":
            planes = planes * 3
        samples = planes[0] if len(planes) == 1 else np.asarray(cv2.merge(planes), np.float32)
        if self.coding.model == "yuv":
            return self._to_display(np.asarray(cv2.transform(samples, self.coding.yuv_to_rgb)), out)
        return self._to_display(self._normalize_samples(samples), out)

    def _normalize_samples(self, samples: Pixels) -> Pixels:
        black, span = self.coding.levels
        if black:
            samples -= black
        samples /= span
        return samples

    def _to_display(self, signal: Pixels, out: Pixels | None) -> Pixels:
        return np.clip(self.coding.tone_map(signal) if self.coding.tone_map else signal, 0, 1, out=out)


def _resize_area(plane: Plane, width: int, height: int) -> Pixels:
    # cv2.resize rounds integer planes, so rows are averaged here in float32 and cv2 resizes only the columns.
    rows = np.empty((height, plane[0].size), np.float32)
    for row, (covered, weights) in zip(rows, _compute_row_weights(len(plane), height), strict=True):
        np.dot(weights, plane[covered].astype(np.float32, copy=False).reshape(len(weights), -1), out=row)
    return np.asarray(cv2.resize(rows.reshape(height, *plane.shape[1:]), (width, height), interpolation=cv2.INTER_AREA))


@lru_cache(maxsize=16)
def _compute_row_weights(input_height: int, output_height: int) -> list[tuple[slice, Pixels]]:
    """Return, for each output row, the slice of input rows that it covers and their area weights."""
    row_weights = []
    for top, bottom in pairwise(np.linspace(0, input_height, output_height + 1)):
        edges = np.arange(int(top), ceil(bottom) + 1).clip(top, bottom)
        row_weights.append((slice(int(top), ceil(bottom)), (np.diff(edges) / (bottom - top)).astype(np.float32)))
    return row_weights
