"""Integer rectangles and range partitioning."""

from itertools import pairwise
from math import ceil
from typing import NamedTuple


class Box(NamedTuple):
    """An axis-aligned rectangle in integer pixel coordinates. `right` and `bottom` are exclusive."""

    x: int
    y: int
    width: int
    height: int

    @classmethod
    def from_edges(cls, left: int, top: int, right: int, bottom: int) -> Box:
        return cls(left, top, max(0, right - left), max(0, bottom - top))

    @property
    def right(self) -> int:
        return self.x + self.width

    @property
    def bottom(self) -> int:
        return self.y + self.height

    @property
    def size(self) -> tuple[int, int]:
        """(width, height), in OpenCV's order."""
        return self.width, self.height

    @property
    def area(self) -> int:
        return self.width * self.height

    @property
    def slices(self) -> tuple[slice, slice]:
        """(row slice, column slice), for indexing an array."""
        return slice(self.y, self.bottom), slice(self.x, self.right)

    def split_bands(self, band_pixels: int) -> list[Box]:
        """Split into full-width horizontal bands of about `band_pixels` pixels each."""
        rows = split_evenly(self.y, self.bottom, ceil(self.area / band_pixels))
        return [Box.from_edges(self.x, top, self.right, bottom) for top, bottom in rows]

    def expand_by(self, margin: int) -> Box:
        return Box(self.x - margin, self.y - margin, self.width + 2 * margin, self.height + 2 * margin)

    def shift_by(self, x: int, y: int) -> Box:
        return Box(self.x + x, self.y + y, self.width, self.height)

    def to_local(self, outer: Box) -> Box:
        """Return this box relative to the top-left corner of `outer`."""
        return self.shift_by(-outer.x, -outer.y)

    def merge_with(self, other: Box) -> Box:
        return Box.from_edges(
            min(self.x, other.x), min(self.y, other.y), max(self.right, other.right), max(self.bottom, other.bottom)
        )

    def clip_to(self, other: Box) -> Box:
        return Box.from_edges(
            max(self.x, other.x), max(self.y, other.y), min(self.right, other.right), min(self.bottom, other.bottom)
        )


def split_evenly(start: int, stop: int, parts: int, multiple: int = 1) -> list[tuple[int, int]]:
    """Split [`start`, `stop`) into at most `parts` nearly equal ranges, at multiples of `multiple` from `start`."""
    steps = max(1, (stop - start) // multiple)
    parts = max(1, min(parts, steps))
    return list(pairwise([start + multiple * (steps * part // parts) for part in range(parts)] + [stop]))
