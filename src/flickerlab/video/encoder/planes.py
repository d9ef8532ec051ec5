"""Converts RGB frames to the stored planes of a pixel format: the inverse of `video.frame`."""

from dataclasses import dataclass, replace
from functools import lru_cache

import av
import cv2
import numpy as np

from flickerlab.errors import InputError
from flickerlab.ops.image import Pixels
from flickerlab.video.color import Coding, get_luma_weights
from flickerlab.video.decoded import get_planes
from flickerlab.video.frame import Frame
from flickerlab.video.view import View

Sampling = tuple[int, int]
"""Chroma subsampling factors in (x, y)."""
FULL_CHROMA: Sampling = (1, 1)
SAMPLINGS = {(1, 1): "444", (2, 1): "422", (2, 2): "420", (1, 2): "440", (4, 1): "411", (4, 4): "410"}


def get_sampling(frame: Frame) -> Sampling:
    (width, height), last = frame.view.stored, frame.planes[-1]
    return round(width / last.shape[1]), round(height / last.shape[0])


@dataclass(frozen=True)
class Layout:
    """The colour coding, geometry and chroma sampling of stored frames."""

    coding: Coding
    view: View
    sampling: Sampling = FULL_CHROMA
    cosited: tuple[bool, bool] = (True, False)

    @property
    def pixel_format(self) -> str:
        bits = self.coding.bit_depth
        if self.coding.model == "rgb" and bits == 8:
            return "rgb24"
        family = {"yuv": f"yuv{SAMPLINGS[self.sampling]}p", "rgb": "gbrp", "grey": "gray"}[self.coding.model]
        return family if bits == 8 else f"{family}{bits}le"

    def to_video_frame(self, rgb: Pixels, original: Frame | None = None, dither: bool = False) -> av.VideoFrame:
        """Convert (H, W, 3) float RGB to a frame in this layout.

        If `original` has the same layout, only the difference from it is converted and added to its planes. Unchanged
        pixels then keep their exact sample values, including chroma detail and out-of-range values.
        """
        if rgb.shape != (*self.view.size[::-1], 3):
            raise ValueError(f"expected an RGB frame of size {self.view.size}, got shape {rgb.shape}")
        if not cv2.checkRange(rgb)[0]:
            raise InputError("A frame to be written contains NaN or infinity. Fix the step that produced it.")
        rgb = rgb.clip(0, 1)
        if original and self._is_layout_of(original):
            differences = self._to_planes(rgb - original.to_signal().read_rgb(), self._rgb_to_samples[:, :3])
            if dither:
                differences = [plane + _make_dither_noise(plane.shape) for plane in differences]
            planes = [
                plane + original_plane
                for plane, original_plane in zip(differences, _unpack_planes(original.planes), strict=True)
            ]
        else:
            planes = self._to_planes(rgb, self._rgb_to_samples)
        stored = av.VideoFrame(*self.view.stored, self.pixel_format)
        for target, plane in zip(_unpack_planes(get_planes(stored)[1]), planes, strict=True):
            target[:] = np.rint(plane).clip(0, 2**self.coding.bit_depth - 1)
        return stored

    def _is_layout_of(self, frame: Frame) -> bool:
        coding = replace(frame.coding, tone_map=self.coding.tone_map, guessed=self.coding.guessed)
        return (coding, frame.view, get_sampling(frame)) == (self.coding, self.view, self.sampling)

    @property
    def _rgb_to_samples(self) -> np.ndarray:
        """The affine matrix from RGB to sample values, with one row per plane."""
        if self.coding.model == "yuv":
            return np.linalg.inv(np.vstack([self.coding.yuv_to_rgb, [0, 0, 0, 1]]))[:3]
        black, span = self.coding.levels
        mix = np.eye(3) if self.coding.model == "rgb" else get_luma_weights("bt709")[None]
        return np.column_stack([span * mix, np.full(len(mix), black)])

    def _to_planes(self, rgb: Pixels, matrix: np.ndarray) -> list[np.ndarray]:
        first_plane, *other_planes = map(np.asarray, cv2.split(cv2.transform(self.view.to_stored(rgb), matrix)))
        if self.sampling != FULL_CHROMA:
            (x_step, y_step), kernels = (
                self.sampling,
                list(map(_make_chroma_kernel, self.sampling, self.cosited, strict=False)),
            )
            other_planes = [
                np.asarray(cv2.sepFilter2D(plane, -1, kernels[0], kernels[1]))[::y_step, ::x_step]
                for plane in other_planes
            ]
        return [first_plane, *other_planes]


def _unpack_planes(planes: tuple[np.ndarray, ...]) -> list[np.ndarray]:
    return list(planes[0].transpose(2, 0, 1) if planes[0].ndim == 3 else planes)


def _make_chroma_kernel(step: int, cosited: bool) -> np.ndarray:
    """Return the 1-D chroma downsampling kernel: a triangle on the first pixel if `cosited`, else a box."""
    weights = np.r_[1:step, step:0:-1] if cosited else np.r_[np.zeros(step - 1), np.ones(step)]
    return weights / weights.sum()


@lru_cache(maxsize=2)
def _make_dither_noise(shape: tuple[int, int]) -> Pixels:
    """Return fixed noise of under half a level, so that a zero difference rounds to zero and nothing flickers."""
    return np.random.default_rng(0).uniform(-0.49, 0.49, shape).astype(np.float32)
