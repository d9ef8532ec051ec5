"""Splits frames into overlapping tiles and shots into overlapping chunks, and sizes tiles to the available memory."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from math import ceil, isqrt
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from flickerlab.ops.box import Box, split_evenly
from flickerlab.ops.image import Image, Pixels, Size
from flickerlab.pipeline.memory import get_memory_limit
from flickerlab.restore.models.restorer import Restorer


@dataclass(frozen=True)
class Tiling:
    side: int
    """Tile side including the overlap, in input pixels."""
    overlap: int
    """Margin around a tile's core, in input pixels. The outer half is discarded and the inner half is blended."""
    scale: int
    multiple: int = 1

    def run(self, model: Callable[[Tensor, Box], Tensor], frames: Sequence[Image], output_slice: slice) -> list[Pixels]:
        """Return the (scale * H, scale * W, 3) outputs of `frames[output_slice]`. The other frames are context.

        `model(tiles, box)` maps (T, 3, h, w) to (T, 3, scale * h, scale * w).
        """
        width, height = frames[0].width, frames[0].height
        outputs = [torch.zeros(height * self.scale, width * self.scale, 3) for _ in frames[output_slice]]
        for (top, bottom, row_weights), (left, right, column_weights) in product(
            self._compute_spans(height), self._compute_spans(width)
        ):
            box = Box.from_edges(left, top, right, bottom)
            images = torch.from_numpy(np.stack([frame.read_rgb(box) for frame in frames]))
            tiles = model(images.permute(0, 3, 1, 2), box)[output_slice]
            weights, output_box = (
                torch.outer(row_weights, column_weights)[..., None],
                Box(*(self.scale * coordinate for coordinate in box)),
            )
            for output, tile in zip(outputs, tiles, strict=True):
                output[output_box.slices].addcmul_(tile.permute(1, 2, 0).cpu(), weights)
        return [output.numpy() for output in outputs]

    def _compute_spans(self, length: int) -> list[tuple[int, int, Tensor]]:
        """Return (start, stop, blend weight per output pixel) for each tile along an axis of `length` pixels."""
        margin = ceil(self.overlap / self.multiple) * self.multiple
        tile_count = 1 if length <= self.side else ceil(length / (self.side - 2 * self.overlap))
        cores = split_evenly(0, length, tile_count, self.multiple)
        centres = (torch.arange(length * self.scale) + 0.5) / self.scale
        ramps = [((centres - start) / max(self.overlap, 1e-3) + 0.5).clamp(0, 1) for start, _ in cores[1:]]
        weights_by_tile = -torch.stack([torch.ones_like(centres), *ramps, torch.zeros_like(centres)]).diff(dim=0)
        spans = [(max(0, start - margin), min(length, stop + margin)) for start, stop in cores]
        return [
            (a, b, blend[a * self.scale : b * self.scale]) for (a, b), blend in zip(spans, weights_by_tile, strict=True)
        ]


def iter_chunks(shots: Sequence[range], length: int, context: tuple[int, int]) -> Iterator[tuple[range, range]]:
    """Yield each chunk's (output range, input range). The input range adds `context` frames but never crosses a cut."""
    for shot in shots:
        for start, stop in split_evenly(shot.start, shot.stop, ceil(len(shot) / length)):
            yield range(start, stop), range(max(shot.start, start - context[0]), min(shot.stop, stop + context[1]))


_PROBE_SIDE_PIXELS = 128
_WORKSPACE_FACTOR = 2
"""Accounts for temporary buffers inside an operation, which are not measured."""
_MEMORY_FRACTION = 0.7


def find_largest_tile(model: Restorer, size: Size, frame_count: int, device: torch.device) -> int:
    """Return the longer side of `size` if whole frames fit in the device's total memory, or else a tile's side."""
    total_bytes = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else get_memory_limit()
    with torch.no_grad(), _PeakMemoryMode() as mode:
        model(torch.zeros(1, 1, 3, _PROBE_SIDE_PIXELS, _PROBE_SIDE_PIXELS, device=device))
    bytes_per_pixel = _WORKSPACE_FACTOR * frame_count * mode.peak_bytes / _PROBE_SIDE_PIXELS**2
    max_pixels = int(_MEMORY_FRACTION * total_bytes / bytes_per_pixel)
    return max(size) if size[0] * size[1] <= max_pixels else isqrt(max_pixels)


class _PeakMemoryMode(TorchFunctionMode):
    """Tracks the storages that torch functions return, for as long as they are alive."""

    def __init__(self) -> None:
        super().__init__()
        self.peak_bytes = 0
        self._storages = weakref.WeakValueDictionary[int, Any]()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor) and not any(isinstance(argument, torch.nn.Parameter) for argument in args[:1]):
            self._storages[id(result.untyped_storage())] = result.untyped_storage()
            self.peak_bytes = max(self.peak_bytes, sum(storage.nbytes() for storage in self._storages.values()))
        return result
