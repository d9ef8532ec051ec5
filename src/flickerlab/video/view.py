"""The transform from stored to displayed geometry: stretch to square pixels, then rotate or mirror."""

from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from flickerlab.ops.box import Box
from flickerlab.ops.image import resize_image

SQUARE_TOLERANCE = 0.01
CUBIC_RADIUS_PIXELS = 2

# Keyed by transposed, mirrored left to right, mirrored top to bottom.
ORIENTATION_NAMES = {
    (False, True, False): "mirrored left to right",
    (False, False, True): "mirrored top to bottom",
    (False, True, True): "rotated by 180 degrees",
    (True, True, False): "rotated by 90 degrees clockwise",
    (True, False, True): "rotated by 90 degrees anticlockwise",
    (True, False, False): "mirrored about the main diagonal",
    (True, True, True): "mirrored about the second diagonal",
}


@dataclass(frozen=True)
class View:
    stored: tuple[int, int]
    """Width and height of the decoded frame."""
    pixel_aspect: float = 1
    transposed: bool = False
    mirror_x: bool = False
    mirror_y: bool = False

    @property
    def stretched(self) -> tuple[int, int]:
        width, height = self.stored
        if abs(self.pixel_aspect - 1) <= SQUARE_TOLERANCE:
            return self.stored
        return max(width, round(width * self.pixel_aspect)), max(height, round(height / self.pixel_aspect))

    @property
    def size(self) -> tuple[int, int]:
        """Width and height as displayed."""
        return self.stretched[::-1] if self.transposed else self.stretched

    @property
    def notes(self) -> list[str]:
        notes = []
        if self.stretched != self.stored:
            notes.append("non-square pixels: stretched from {}x{} to {}x{}".format(*self.stored, *self.stretched))
        if orientation := ORIENTATION_NAMES.get((self.transposed, self.mirror_x, self.mirror_y)):
            notes.append(f"{orientation}, as tagged")
        return notes

    def read_displayed(self, box: Box, read: Callable[[Box], NDArray[np.float32]]) -> NDArray[np.float32]:
        """Return `box` of the displayed frame. `read` returns any box of the stored frame."""
        width, height = self.size
        x = width - box.right if self.mirror_x else box.x
        y = height - box.bottom if self.mirror_y else box.y
        box = Box(y, x, box.height, box.width) if self.transposed else Box(x, y, box.width, box.height)
        return self.apply_orientation(read(box) if self.stretched == self.stored else self._read_stretched(box, read))

    def apply_orientation(self, image: NDArray[np.float32]) -> NDArray[np.float32]:
        if self.transposed:
            image = np.asarray(cv2.transpose(image))
        if self.mirror_x or self.mirror_y:
            image = np.asarray(cv2.flip(image, -1 if self.mirror_x and self.mirror_y else int(self.mirror_x)))
        return image

    def to_stored(self, displayed: NDArray[np.float32]) -> NDArray[np.float32]:
        """Convert a displayed frame to the stored orientation and size."""
        mirrors = (self.mirror_y, self.mirror_x) if self.transposed else (self.mirror_x, self.mirror_y)
        return resize_image(View(self.stored, 1, self.transposed, *mirrors).apply_orientation(displayed), self.stored)

    def _read_stretched(self, box: Box, read: Callable[[Box], NDArray[np.float32]]) -> NDArray[np.float32]:
        # Use whole-frame coordinates, so that a box equals the same crop of the whole stretched frame.
        xs = ((np.arange(box.x, box.right) + 0.5) * self.stored[0] / self.stretched[0] - 0.5).astype(np.float32)
        ys = ((np.arange(box.y, box.bottom) + 0.5) * self.stored[1] / self.stretched[1] - 0.5).astype(np.float32)
        stored_box = Box.from_edges(int(xs[0]), int(ys[0]), int(xs[-1]) + 1, int(ys[-1]) + 1)
        stored_box = stored_box.expand_by(CUBIC_RADIUS_PIXELS).clip_to(Box(0, 0, *self.stored))
        map_x, map_y = np.meshgrid(xs - stored_box.x, ys - stored_box.y)
        return np.clip(
            cv2.remap(read(stored_box), map_x, map_y, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE), 0, 1
        )
