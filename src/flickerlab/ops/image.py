"""Host images that are converted lazily, and crops and resamplings of them."""

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil, floor, gcd
from typing import Protocol

import cv2
import numpy as np
from numpy.typing import NDArray

from flickerlab.ops.box import Box

Pixels = NDArray[np.float32]
Size = tuple[int, int]
Affine = NDArray[np.float64]
"""3x3, acting on (x, y, 1), where a pixel's centre has whole coordinates."""


class Sized(Protocol):
    @property
    def width(self) -> int: ...

    @property
    def height(self) -> int: ...


class Image(Sized, Protocol):
    def read_rgb(self, box: Box | None = None) -> Pixels:
        """(h, w, 3) in 0..1."""

    def read_luma(self) -> Pixels:
        """(H, W) in 0..1."""


def get_bounds(image: Sized) -> Box:
    return Box(0, 0, image.width, image.height)


def resize_image(pixels: Pixels, size: Size) -> Pixels:
    """Use area averages when shrinking, bicubic when enlarging."""
    height, width = pixels.shape[:2]
    if (width, height) == size:
        return pixels
    shrinking = size[0] * size[1] < width * height
    return np.asarray(cv2.resize(pixels, size, interpolation=cv2.INTER_AREA if shrinking else cv2.INTER_CUBIC))


def blur_gaussian(pixels: Pixels, sigma: float) -> Pixels:
    return np.asarray(cv2.GaussianBlur(pixels, (0, 0), sigma))


def blur_box(pixels: Pixels, side: int) -> Pixels:
    return np.asarray(cv2.blur(pixels, (side, side)))


def to_uint8(pixels: Pixels) -> NDArray[np.uint8]:
    return np.asarray(cv2.convertScaleAbs(pixels, alpha=255))


def compute_halved_size(size: Size, max_pixels: float) -> Size:
    """Halve a size until it has at most this many pixels, or until a side would fall under 32."""
    width, height = size
    while width * height > max_pixels and min(width, height) >= 64:
        width, height = ceil(width / 2), ceil(height / 2)
    return width, height


def compute_sampling_region(left: float, top: float, right: float, bottom: float, frame: Box) -> Box:
    """Return the pixels of `frame` that bicubic samples within these bounds read. It is never empty."""
    x, y = min(max(floor(left) - 2, 0), frame.width - 2), min(max(floor(top) - 2, 0), frame.height - 2)
    return Box.from_edges(x, y, max(ceil(right) + 3, 2), max(ceil(bottom) + 3, 2)).clip_to(frame)


def get_corners(box: Box) -> NDArray[np.float64]:
    """Return columns (x, y, 1): top left, bottom left, top right, bottom right."""
    return np.array([[x, y, 1] for x in (box.x, box.right - 1) for y in (box.y, box.bottom - 1)], float).T


def make_translation(x: float, y: float) -> Affine:
    return np.array([[1, 0, x], [0, 1, y], [0, 0, 1]], float)


def make_box_transform(inner: Box, outer: Box) -> Affine:
    """Return the transform from the pixels of `inner` to those of `outer`, edge to edge."""
    across, down = outer.width / inner.width, outer.height / inner.height
    x, y = outer.x - 0.5 - (inner.x - 0.5) * across, outer.y - 0.5 - (inner.y - 0.5) * down
    return np.array([[across, 0, x], [0, down, y], [0, 0, 1]])


def warp_affine(pixels: Pixels, to_pixels: Affine, size: Size) -> Pixels:
    """Return an image of `size` whose point p is `pixels` at `to_pixels` @ p."""
    flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
    return np.asarray(cv2.warpAffine(pixels, to_pixels[:2], size, flags=flags, borderMode=cv2.BORDER_REPLICATE))


class ArrayImage:
    """RGB pixels as an image."""

    def __init__(self, pixels: Pixels) -> None:
        self._pixels, (self.height, self.width) = pixels, pixels.shape[:2]

    def read_rgb(self, box: Box | None = None) -> Pixels:
        return self._pixels[(box or get_bounds(self)).slices]

    def read_luma(self) -> Pixels:
        return np.asarray(cv2.cvtColor(self._pixels, cv2.COLOR_RGB2GRAY))


@dataclass(frozen=True)
class CroppedImage:
    """A box of an image. With a `correction`, each point p of the box shows the image at `correction` @ p."""

    image: Image
    box: Box
    correction: Affine | None = None

    @property
    def width(self) -> int:
        return self.box.width

    @property
    def height(self) -> int:
        return self.box.height

    def read_rgb(self, box: Box | None = None) -> Pixels:
        return self._read_region(self.image.read_rgb, box or get_bounds(self))

    def read_luma(self) -> Pixels:
        return self._read_region(lambda box: self.image.read_luma()[box.slices], get_bounds(self))

    def _read_region(self, read: Callable[[Box], Pixels], box: Box) -> Pixels:
        nominal = box.shift_by(self.box.x, self.box.y)
        if self.correction is None:
            return read(nominal)
        x, y, _ = self.correction @ get_corners(nominal)
        region = compute_sampling_region(x.min(), y.min(), x.max(), y.max(), get_bounds(self.image))
        to_region = make_translation(-region.x, -region.y) @ self.correction @ make_translation(nominal.x, nominal.y)
        return warp_affine(read(region), to_region, box.size).clip(0, 1)


@dataclass(frozen=True)
class ResizedImage:
    """An image at another size. A box of it reads little more of the image than it covers."""

    image: Image
    width: int
    height: int

    def read_rgb(self, box: Box | None = None) -> Pixels:
        box = box or get_bounds(self)
        if get_bounds(self.image) == get_bounds(self):
            return self.image.read_rgb(box)
        # Cropping where the two pixel grids coincide gives the same values as resizing the whole image.
        spans = []
        for axis, (old, new) in enumerate(zip(get_bounds(self.image).size, get_bounds(self).size, strict=True)):
            periods = gcd(old, new)
            margin = ceil(2 * periods / old)
            first = max(0, box[axis] * periods // new - margin)
            last = min(periods, ceil((box[axis] + box.size[axis]) * periods / new) + margin)
            spans.append([(first * side // periods, last * side // periods) for side in (old, new)])
        source, target = (Box.from_edges(x[0], y[0], x[1], y[1]) for x, y in zip(*spans, strict=True))
        return resize_image(self.image.read_rgb(source), target.size)[box.to_local(target).slices].clip(0, 1)

    def read_luma(self) -> Pixels:
        return resize_image(self.image.read_luma(), (self.width, self.height))
