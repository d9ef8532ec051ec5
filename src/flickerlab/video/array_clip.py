"""NumPy arrays and torch tensors as clips."""

from collections.abc import Iterable, Iterator
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from flickerlab.errors import InputError
from flickerlab.video.clip import Clip, describe_clip, iter_indices_below
from flickerlab.video.color import Coding, Model, Tags
from flickerlab.video.frame import Frame, Plane
from flickerlab.video.limits import check_size, clip_overshoot
from flickerlab.video.view import View


@runtime_checkable
class Tensor(Protocol):
    """Structural type of a torch tensor, which avoids importing torch."""

    @property
    def shape(self) -> Any: ...

    def detach(self) -> Any: ...

    def is_floating_point(self) -> bool: ...


class ArrayClip(Clip):
    def __init__(self, source: NDArray[Any] | Tensor, name: str, override: Tags) -> None:
        self._name = name
        self._is_tensor = isinstance(source, Tensor)
        self._values = self._to_channels_last(source)
        frame_count, height, width, channels = self._values.shape
        if frame_count == 0:
            raise InputError(f"{name} has no frames: its shape is {tuple(source.shape)}. The first axis must be time.")
        check_size(name, width, height)
        dtype = self.get_pixels(0).dtype
        if dtype.kind != "f" and dtype.name not in ("uint8", "uint16"):
            raise InputError(f"{name} has dtype {dtype.name}. Convert it to uint8, uint16, or float in 0..1.")
        model: Model = "rgb" if channels == 3 else "grey"
        self._coding = Coding.from_tags(model, 8 * dtype.itemsize, dtype.kind == "f", height, Tags(), override)
        self._view = View((width, height))
        self.paths = []
        self.info = describe_clip(self._make_frame(0), name, "array", str(self._values.dtype))
        self.info.frames = self.expected_frames = self.length = frame_count

    def iter_frames(self, indices: Iterable[int] | None = None) -> Iterator[Frame]:
        return map(self._make_frame, iter_indices_below(len(self._values), indices))

    def _iter_content(self) -> Iterator[bytes | memoryview]:
        yield self.info.format.encode()
        for index in range(len(self._values)):
            yield from (np.ascontiguousarray(plane).data for plane in _split_planes(self.get_pixels(index)))

    def _to_channels_last(self, source: Any) -> Any:
        shape = tuple(source.shape)
        if self._is_tensor:
            if len(shape) == 4 and shape[1] in (1, 3):
                return source.detach().permute(0, 2, 3, 1)
            layout, reorder = "a tensor must be (T, 3, H, W) or (T, 1, H, W)", "permute(0, 3, 1, 2)"
        else:
            if len(shape) == 4 and shape[3] in (1, 3):
                return np.asarray(source)
            if len(shape) == 3 and shape[2] > 4:
                return np.asarray(source)[..., None]
            layout, reorder = "an array must be (T, H, W, 3), (T, H, W, 1) or (T, H, W)", "transpose(0, 2, 3, 1)"
        raise InputError(
            f"{self._name} has shape {shape}, but {layout}. "
            f"Drop any batch axis or alpha channel, stack single frames, or move the channels with .{reorder}."
        )

    def get_pixels(self, index: int) -> Plane:
        """Return frame `index` as an (H, W, C) array, without scaling or range validation."""
        pixels = self._values[index]
        if self._is_tensor:
            # NumPy has no bfloat16.
            return (pixels.float() if pixels.is_floating_point() else pixels).numpy(force=True)
        return pixels

    def _make_frame(self, index: int) -> Frame:
        pixels = self.get_pixels(index)
        if self._coding.is_float:
            pixels = clip_overshoot(pixels, f"Frame {index} of {self._name}")
        tensor = self._values[index] if self._is_tensor else None
        return Frame(_split_planes(pixels), self._coding, self._view, tensor=tensor)


def _split_planes(pixels: Plane) -> tuple[Plane, ...]:
    """Return an (H, W, C) frame as one packed RGB plane if its channels are interleaved, else as C planes."""
    is_packed = pixels.shape[2] == 3 and pixels.strides[2] == pixels.itemsize
    return (pixels,) if is_packed else tuple(pixels.transpose(2, 0, 1))
