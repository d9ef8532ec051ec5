"""One image of one clip, with the values that several extractors derive from it."""

from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from flickerlab.alignment import stabilization
from flickerlab.features.memo import Memo
from flickerlab.flow import dis
from flickerlab.flow.estimator import Estimator
from flickerlab.ops.box import Box
from flickerlab.ops.image import (
    CroppedImage,
    Image,
    Pixels,
    ResizedImage,
    Size,
    compute_halved_size,
    get_bounds,
    resize_image,
    to_uint8,
)
from flickerlab.ops.primitives import CPU, resize_planes, upload_array, uses_opencv
from flickerlab.video.frame import BAND_PIXELS


@runtime_checkable
class DeviceImage(Protocol):
    """An image that computes its own pixels on the device."""

    def load_rgb(self) -> Tensor: ...

    def load_luma(self) -> Tensor: ...


class FrameView:
    """`read_*` and `get_*` return host arrays. `load_*` return tensors on `device`, which on the CPU are views."""

    def __init__(self, image: Image, device: torch.device = CPU) -> None:
        self.image, self.device, self.width, self.height = image, device, image.width, image.height
        self.memoize = Memo()

    def read_rgb(self, box: Box | None = None) -> Pixels:
        return self.image.read_rgb(box)

    def read_luma(self) -> Pixels:
        return self.image.read_luma()

    def get_rgb8(self) -> NDArray[np.uint8]:
        bands = get_bounds(self).split_bands(BAND_PIXELS)
        return self.memoize("rgb8", lambda: np.concatenate([to_uint8(self.read_rgb(band)) for band in bands]))

    def get_resized_luma(self, size: Size) -> Pixels:
        def resize() -> Pixels:
            larger_size = self._select_intermediate_size(size)
            return resize_image(self.get_resized_luma(larger_size) if larger_size else self.read_luma(), size)

        return self.memoize(("host luma", size), resize)

    def prepare_flow_input(self, estimator: Estimator, size: Size | None = None) -> Any:
        """Always from the host's pixels, so that the default flow does not depend on the device."""
        size = size or compute_halved_size(get_bounds(self).size, estimator.max_pixels)
        return self.memoize((id(estimator), size), lambda: estimator.prepare_frame(self, size))

    def load_rgb(self, box: Box | None = None) -> Tensor:
        """Return (3, h, w) in 0..1."""
        if uses_opencv(self.device):
            return read_tensor(self, box)
        whole = self.memoize("rgb", lambda: _load_planes(self.image, self.device, is_luma=False))
        return whole[:, *(box or get_bounds(self)).slices]

    def load_luma(self) -> Tensor:
        """Return (H, W) in 0..1."""
        if uses_opencv(self.device):
            return torch.from_numpy(self.read_luma())
        return self.memoize("luma", lambda: _load_planes(self.image, self.device, is_luma=True))

    def load_resized_luma(self, size: Size) -> Tensor:
        def resize() -> Tensor:
            larger_size = self._select_intermediate_size(size)
            return resize_planes(self.load_resized_luma(larger_size) if larger_size else self.load_luma(), size)

        return self.memoize(("luma", size), resize)

    def _select_intermediate_size(self, size: Size) -> Size | None:
        """A size below the flow's is reduced from the flow's, which is memoised."""
        flow_size = compute_halved_size(get_bounds(self).size, dis.MAX_PIXELS)
        return flow_size if size != flow_size and size[0] <= flow_size[0] and size[1] <= flow_size[1] else None


class RegisteredImage:
    """An anchor frame that is registered to its stabilised output frame when it is first read."""

    def __init__(self, anchor: CroppedImage, output: Image) -> None:
        self.width, self.height = anchor.width, anchor.height
        memoize = Memo()
        self._register = lambda: memoize("registered", lambda: stabilization.refine_correction(output, anchor))

    def read_rgb(self, box: Box | None = None) -> Pixels:
        return self._register().read_rgb(box)

    def read_luma(self) -> Pixels:
        return self._register().read_luma()


def read_tensor(image: Image, box: Box | None = None) -> Tensor:
    """Return the host's RGB as a (3, h, w) view."""
    return torch.from_numpy(image.read_rgb(box)).permute(2, 0, 1)


def _load_planes(image: Image, device: torch.device, *, is_luma: bool) -> Tensor:
    match image:
        case DeviceImage():
            return image.load_luma() if is_luma else image.load_rgb()
        case CroppedImage(correction=None):
            return _load_planes(image.image, device, is_luma=is_luma)[..., *image.box.slices]
        case ResizedImage():
            planes = _load_planes(image.image, device, is_luma=is_luma)
            resized = resize_planes(planes, get_bounds(image).size)
            return resized if is_luma or resized is planes else resized.clamp(0, 1)
    # A registered frame is resampled on the host, where its transform is estimated.
    return upload_array(image.read_luma() if is_luma else image.read_rgb().transpose(2, 0, 1), device)
