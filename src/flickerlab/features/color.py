"""Converts a decoded frame to RGB and luma once: with OpenCV on the host, and from raw planes on a device."""

import cv2
import numpy as np
import torch
from torch import Tensor

from flickerlab.features.memo import Memo
from flickerlab.ops import warp
from flickerlab.ops.box import Box
from flickerlab.ops.image import Pixels, get_bounds
from flickerlab.ops.primitives import make_constant, transform_color, upload_array
from flickerlab.video.color import get_luma_weights
from flickerlab.video.frame import Frame

MAX_RETAINED_PIXELS = 1_000_000
"""The host converts a larger frame band by band, as it is read: retained, a 4K frame would take 133 MB."""
_TO_LUMA = get_luma_weights("bt709")[None]


class DecodedImage:
    """A frame with its conversions. `read_*` return host arrays, and `load_*` return tensors on `device`."""

    def __init__(self, frame: Frame, device: torch.device) -> None:
        self.frame, self.device, self.width, self.height = frame, device, frame.width, frame.height
        self._is_retained = frame.width * frame.height <= MAX_RETAINED_PIXELS
        self._has_square_pixels = frame.view.stretched == frame.view.stored
        self._memoize = Memo()

    def read_rgb(self, box: Box | None = None) -> Pixels:
        if not self._is_retained:
            return self.frame.read_rgb(box)
        return self._memoize("host rgb", self.frame.read_rgb)[(box or get_bounds(self)).slices]

    def read_luma(self) -> Pixels:
        if not self._is_retained:
            return self.frame.read_luma()
        if self.frame.coding.model == "rgb" and self._has_square_pixels:
            return self._memoize("host luma", lambda: np.minimum(cv2.transform(self.read_rgb(), _TO_LUMA), 1))
        return self._memoize("host luma", self.frame.read_luma)

    def upload_planes(self) -> list[Tensor]:
        """Return the stored values as (h, w) planes. Non-square pixels are converted on the host, so have none."""

        def upload() -> list[Tensor]:
            if (tensor := self.frame.tensor) is not None and tensor.device.type == self.device.type:
                tensor = tensor.to(self.device)
                return list((tensor.float().clamp(0, 1) if tensor.is_floating_point() else tensor).unbind(2))
            planes = [upload_array(plane, self.device) for plane in self.frame.planes]
            return list(planes[0].unbind(2)) if planes[0].ndim == 3 else planes

        return self._memoize("planes", upload) if self._has_square_pixels else []

    def load_rgb(self) -> Tensor:
        """Return (3, H, W) in 0..1."""
        return self._memoize("rgb", self._convert_rgb)

    def load_luma(self) -> Tensor:
        """Return (H, W) in 0..1."""
        return self._memoize("luma", self._convert_luma)

    def _convert_rgb(self) -> Tensor:
        if not (planes := self.upload_planes()):
            return upload_array(self.read_rgb(), self.device).permute(2, 0, 1)
        coding = self.frame.coding
        samples = torch.stack([self._upsample_plane(plane) for plane in planes], dim=2).expand(-1, -1, 3)
        signal = (
            transform_color(samples, coding.yuv_to_rgb) if coding.model == "yuv" else self._normalize_range(samples)
        )
        return self._to_display(signal).permute(2, 0, 1)

    def _convert_luma(self) -> Tensor:
        if not (planes := self.upload_planes()):
            return upload_array(self.read_luma(), self.device)
        if self.frame.coding.model == "rgb":
            return transform_color(self.load_rgb().permute(1, 2, 0), _TO_LUMA)[..., 0].clamp(max=1)
        return self._to_display(self._normalize_range(planes[0].float()))

    def _upsample_plane(self, plane: Tensor) -> Tensor:
        """Return the plane at every luma position, bilinear from its chroma siting."""
        size, cosited = self.frame.view.stored, self.frame.cosited
        steps = [round(side / length) for side, length in zip(size, plane.shape[::-1], strict=True)]
        if steps == [1, 1]:
            return plane.float()
        offsets = [0 if is_cosited else 0.5 / step - 0.5 for step, is_cosited in zip(steps, cosited, strict=True)]
        step, offset = (make_constant(values, self.device)[:, None, None] for values in (steps, offsets))
        positions = warp.make_pixel_grid(Box(0, 0, *size), self.device) / step + offset
        return warp.sample_planes(plane.float()[None], positions)[0]

    def _normalize_range(self, samples: Tensor) -> Tensor:
        black, span = self.frame.coding.levels
        return (samples - black) / span

    def _to_display(self, signal: Tensor) -> Tensor:
        """Tone-map, clip and orient (H, W) or (H, W, 3) values."""
        tone_map, view = self.frame.coding.tone_map, self.frame.view
        display = (tone_map(signal, torch, transform_color) if tone_map else signal).clamp(0, 1)
        display = display.transpose(0, 1) if view.transposed else display
        mirrored = [dim for dim, is_mirrored in enumerate((view.mirror_y, view.mirror_x)) if is_mirrored]
        return display.flip(mirrored) if mirrored else display
