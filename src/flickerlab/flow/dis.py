"""Dense inverse search (Kroeger et al., 2016), from OpenCV. It needs no weights, and is quick on a CPU."""

from typing import Any

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from flickerlab.flow.estimator import Estimator
from flickerlab.ops.image import Image, Size, resize_image, to_uint8

MAX_PIXELS = 600_000
_PATCH_PIXELS = 8
_MIN_PATCH_COUNT = 4
"""Along a side. OpenCV crashes on smaller frames."""


class Dis:
    def __init__(self, max_pixels: float = MAX_PIXELS, patch: int = _PATCH_PIXELS) -> None:
        self.max_pixels, self._patch = max_pixels, patch
        self.protocol: dict[str, Any] = {"name": "dis", "patches": [patch, 2 * patch], "most_pixels": max_pixels}

    def get_fallback(self, size: Size) -> Estimator | None:
        """Larger patches lose fine motion, but are robust to smoke, flashes and motion blur."""
        patch = 2 * self._patch
        return Dis(self.max_pixels, patch) if min(size) >= _MIN_PATCH_COUNT * patch else None

    def prepare_frame(self, image: Image, size: Size) -> NDArray[np.uint8]:
        return to_uint8(resize_image(image.read_luma(), size).clip(0, 1))

    def estimate_flow(self, first: NDArray[np.uint8], second: NDArray[np.uint8]) -> Tensor:
        # A solver keeps state from the last frame size, and cannot be shared between threads.
        solver = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
        solver.setFinestScale(0)
        solver.setPatchSize(self._patch)
        solver.setPatchStride(self._patch * 3 // 8)
        flow = solver.calc(first, second, None)  # type: ignore[call-overload]
        return torch.from_numpy(flow).permute(2, 0, 1).contiguous()
