"""The image operations that feature extractors are written over, on (..., H, W) float32 tensors.

Only these dispatch. A CPU tensor without gradients goes to OpenCV as a zero-copy view, which is 18 to 150 times faster
than torch there. Any other tensor stays in torch, and nothing is read back from its device.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from flickerlab.ops import image
from flickerlab.ops.box import Box
from flickerlab.ops.image import Size

CPU = torch.device("cpu")
BAND_PIXELS = 1 << 18
"""The CPU processes frames in row bands of this size: a whole 4K frame's temporaries would take a gigabyte."""
_is_torch_forced = False


def uses_opencv(device: torch.device) -> bool:
    return device.type == "cpu" and not _is_torch_forced


@contextmanager
def force_torch() -> Iterator[None]:
    """Route CPU tensors through the torch implementations, in all threads. This runs the GPU's code without a GPU."""
    global _is_torch_forced
    previous, _is_torch_forced = _is_torch_forced, True
    try:
        yield
    finally:
        _is_torch_forced = previous


def split_for_device(box: Box, device: torch.device) -> list[Box]:
    return box.split_bands(BAND_PIXELS) if uses_opencv(device) else [box]


def upload_array(array: NDArray[Any], device: torch.device) -> Tensor:
    """Copy an array of any strides and byte order to `device`. For CUDA it is pinned, so the host does not wait."""
    dtype = torch.from_numpy(np.empty(0, array.dtype.newbyteorder("="))).dtype
    staging = torch.empty(array.shape, dtype=dtype, pin_memory=device.type == "cuda")
    staging.numpy()[...] = array
    return staging.to(device, non_blocking=True)


def make_constant(values: Sequence[float], device: torch.device) -> Tensor:
    """Return a short float32 vector, uploaded once."""
    return _upload_constant(tuple(values), device)


def stack_tensors(tensors: Sequence[Tensor]) -> Tensor:
    """As `torch.stack`, without a copy for one tensor."""
    return tensors[0][None] if len(tensors) == 1 else torch.stack(list(tensors))


def blur_box(planes: Tensor, side: int) -> Tensor:
    """Return the mean over `side` x `side` windows, with reflected borders."""
    if _is_opencv_input(planes):
        return _apply_opencv(planes, lambda array: image.blur_box(array, side))
    return filter_separable(planes, [1 / side] * side, [1 / side] * side)


def blur_gaussian(planes: Tensor, sigma: float) -> Tensor:
    if _is_opencv_input(planes):
        return _apply_opencv(planes, lambda array: image.blur_gaussian(array, sigma))
    kernel = cv2.getGaussianKernel(round(8 * sigma + 1) | 1, sigma).ravel().tolist()
    return filter_separable(planes, kernel, kernel)


def filter_separable(planes: Tensor, x_kernel: Sequence[float], y_kernel: Sequence[float]) -> Tensor:
    """Correlate with the outer product of two kernels. Borders reflect without repeating the edge pixel."""
    if _is_opencv_input(planes):
        return _apply_opencv(planes, lambda array: cv2.sepFilter2D(array, -1, np.array(x_kernel), np.array(y_kernel)))
    batch = planes.reshape(-1, 1, *planes.shape[-2:])
    for dim, kernel in ((3, x_kernel), (2, y_kernel)):
        padded = batch.index_select(dim, _make_reflected_indices(batch.shape[dim], len(kernel), planes.device))
        weights = make_constant(kernel, planes.device)
        batch = functional.conv2d(padded, weights.view(1, 1, 1, -1) if dim == 3 else weights.view(1, 1, -1, 1))
    return batch.reshape(planes.shape)


def dilate_planes(planes: Tensor, side: int) -> Tensor:
    """Return the maximum over `side` x `side` windows, for odd `side`."""
    if _is_opencv_input(planes):
        return _apply_opencv(planes, lambda array: cv2.dilate(array, np.ones((side, side))))
    return functional.max_pool2d(planes.reshape(-1, 1, *planes.shape[-2:]), side, 1, side // 2).reshape(planes.shape)


def resize_planes(planes: Tensor, size: Size) -> Tensor:
    """Resize to `size` (width, height): exact area averages when shrinking, bicubic when enlarging."""
    height, width = planes.shape[-2:]
    if (width, height) == size:
        return planes
    if _is_opencv_input(planes):
        return _apply_opencv(planes, lambda array: image.resize_image(array, size))
    batch = planes.reshape(-1, 1, height, width)
    if size[0] * size[1] >= width * height:
        batch = functional.interpolate(batch, size[::-1], mode="bicubic")
    elif height % size[1] == width % size[0] == 0:
        batch = functional.avg_pool2d(batch, (height // size[1], width // size[0]))
    else:  # torch's "area" mode does not weight partly covered pixels.
        batch = _make_area_weights(height, size[1], planes.device) @ batch
        batch = batch @ _make_area_weights(width, size[0], planes.device).T
    return batch.reshape(*planes.shape[:-2], *size[::-1])


def transform_color(pixels: Tensor, matrix: NDArray[np.float64]) -> Tensor:
    """Apply a (K, 3) matrix, or a (K, 4) affine map, to (H, W, 3) pixels."""
    if _is_opencv_input(pixels):
        return torch.from_numpy(cv2.transform(pixels.numpy(), matrix)).reshape(*pixels.shape[:2], len(matrix))
    weights = make_constant(matrix.ravel().tolist(), pixels.device).view(matrix.shape)
    return functional.linear(pixels, weights[:, :3], weights[:, 3] if matrix.shape[1] == 4 else None)


def compute_mean(planes: Tensor) -> Tensor:
    """Return each plane's mean as float64, with shape (...)."""
    if _is_opencv_input(planes) and _is_channels_last(planes):
        return torch.tensor(cv2.mean(planes.permute(1, 2, 0).numpy())[: len(planes)], dtype=torch.float64)
    return planes.mean((-2, -1)).double()


def compute_mean_square(planes: Tensor) -> Tensor:
    """Return each plane's mean square as float64, with shape (...)."""
    if _is_opencv_input(planes):
        sums = [cv2.norm(plane, cv2.NORM_L2SQR) for plane in planes.reshape(-1, *planes.shape[-2:]).numpy()]
        return torch.tensor(sums, dtype=torch.float64).view(planes.shape[:-2]) / planes.shape[-2:].numel()
    return compute_mean(planes.square())


def compute_std(planes: Tensor) -> Tensor:
    """Return each plane's population standard deviation as float32, with shape (...)."""
    return compute_mean_square(planes - planes.mean((-2, -1), keepdim=True)).sqrt().float()


def compute_quantile(planes: Tensor, quantile: float) -> Tensor:
    """Return each plane's quantile, interpolated as in NumPy, with shape (...)."""
    values = planes.flatten(-2)
    if _is_opencv_input(planes):
        return torch.as_tensor(np.quantile(values.numpy(), quantile, axis=-1), dtype=torch.float32)
    index, fraction = divmod(quantile * (values.shape[-1] - 1), 1)
    ordered = values.sort().values[..., int(index) : int(index) + 2]
    return torch.lerp(ordered[..., 0], ordered[..., -1], fraction)


def _is_opencv_input(planes: Tensor) -> bool:
    return uses_opencv(planes.device) and not planes.requires_grad


def _is_channels_last(planes: Tensor) -> bool:
    return planes.ndim == 3 and len(planes) == 3 and planes.stride(0) == 1


def _apply_opencv(planes: Tensor, operation: Callable[[Any], Any]) -> Tensor:
    if _is_channels_last(planes):
        return torch.from_numpy(operation(planes.permute(1, 2, 0).numpy())).permute(2, 0, 1)
    results = [torch.from_numpy(operation(plane)) for plane in planes.reshape(-1, *planes.shape[-2:]).numpy()]
    return stack_tensors(results).view(*planes.shape[:-2], *results[0].shape)


@lru_cache(maxsize=256)
def _upload_constant(values: tuple[float, ...], device: torch.device) -> Tensor:
    return upload_array(np.array(values, np.float32), device)


@lru_cache(maxsize=256)
def _make_reflected_indices(length: int, kernel_length: int, device: torch.device) -> Tensor:
    """Unlike torch's reflection padding, this allows a kernel longer than the plane."""
    padding = kernel_length // 2, (kernel_length - 1) // 2
    return upload_array(np.pad(np.arange(length), padding, "reflect"), device)


@lru_cache(maxsize=32)
def _make_area_weights(length: int, new_length: int, device: torch.device) -> Tensor:
    """Return (new_length, length): the fraction of each output pixel that each input pixel covers."""
    edges = np.linspace(0, length, new_length + 1)[:, None]
    covered = np.diff(np.arange(length + 1).clip(edges[:-1], edges[1:]), axis=1)
    return upload_array((covered * new_length / length).astype(np.float32), device)
