"""Convolution on the CPU by Winograd's minimal filtering (Lavin and Gray, 2016), channels-last, in float32.

It needs 0.25 of the multiplications of direct convolution for 3x3 kernels, and 0.4 for 1x5 and 5x1.
"""

import threading
from math import ceil, prod

import numba
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from flickerlab.kernels.jit import compile_kernel
from flickerlab.kernels.simd import PANEL_WIDTH, multiply_matrices, run_in_parallel
from flickerlab.ops.box import Box
from flickerlab.ops.image import Pixels

_INTERPOLATION_POINTS = {1: (), 3: (0, 0.625, -0.625, 1.5, -1.5), 5: (0, 1, -1, 0.5, -0.5, 2, -2)}
"""The finite interpolation points for each kernel size, selected for low rounding error. Infinity is implicit."""
_MIN_BATCH_TILES, _MAX_BATCH_TILES, _CHANNELS_PER_TILE = 12, 96, 4
"""Set the tile batch size: large enough to amortise streaming the weights, small enough to fit in the CPU cache."""

_thread_state = threading.local()


class Winograd:
    """A convolution with an (O, C, kH, kW) `weight`, stride 1 and "same" zero padding."""

    def __init__(self, weight: Tensor) -> None:
        self._output_channels, input_channels, height, width = weight.shape
        (self._input_y, kernel_y, self._output_y), (self._input_x, kernel_x, self._output_x) = map(
            _build_transform_matrices, (height, width)
        )
        padded = functional.pad(
            weight, (0, 0, 0, 0, 0, -input_channels % PANEL_WIDTH, 0, -self._output_channels % PANEL_WIDTH)
        )
        taps = padded.unflatten(0, (-1, PANEL_WIDTH)).permute(3, 4, 0, 2, 1).flatten(0, 1).contiguous()
        # NumPy requests huge pages, which avoids most page faults on a large new array.
        self._panels = np.empty((len(kernel_y) * len(kernel_x), *taps.shape[1:]), np.float32)
        torch.mm(torch.kron(kernel_y, kernel_x).float(), taps.flatten(1), out=torch.from_numpy(self._panels).flatten(1))

    def __call__(
        self,
        inputs: tuple[Tensor, ...],
        bias: Tensor,
        relu: bool,
        window: Box | None = None,
        slopes: Pixels | None = None,
    ) -> Tensor:
        """Convolve one or two (N, C, H, W) `inputs`, treated as concatenated along the channels.

        Args:
            inputs: The feature maps.
            bias: (1, O, 1, 1), or (1, O, h, w) with the output's size.
            relu: Apply a ReLU.
            window: The output region to compute. By default, the whole map.
            slopes: (O,) negative slopes of a leaky ReLU, which replaces `relu`.
        """
        first, second = (_to_nhwc_array(features) for features in (*inputs, inputs[0][:, :0])[:2])
        x, y, width, height = window or (0, 0, first.shape[2], first.shape[1])
        out, addend = np.empty((len(first), height, width, self._output_channels), np.float32), _to_nhwc_array(bias)[0]
        negative_slopes = np.full(self._output_channels, not relu, np.float32) if slopes is None else slopes

        def convolve_range(start: int, stop: int) -> None:
            transforms = self._input_y, self._input_x, self._output_y, self._output_x
            scratch = _get_scratch_buffers(*self._panels.shape[:3])
            _convolve_tiles(
                first, second, (y, x), self._panels, transforms, addend, negative_slopes, out, scratch, start, stop
            )

        run_in_parallel(
            convolve_range, len(first) * ceil(height / len(self._output_y)) * ceil(width / len(self._output_x))
        )
        return torch.from_numpy(out).permute(0, 3, 1, 2)


def _to_nhwc_array(features: Tensor) -> Pixels:
    return features.permute(0, 2, 3, 1).contiguous().numpy()


def _get_scratch_buffers(point_count: int, panel_count: int, channels: int) -> tuple[Pixels, ...]:
    """Return the (spectra, products, patches, results) buffers, as views of reused thread-local memory."""
    tile_count = min(max(channels // _CHANNELS_PER_TILE // 6 * 6, _MIN_BATCH_TILES), _MAX_BATCH_TILES)
    # One padding point per tile prevents the tiles from mapping to the same cache sets.
    shapes = [
        (*rows, depth)
        for rows in ((tile_count, point_count + 1), (2, point_count))
        for depth in (channels, panel_count * PANEL_WIDTH)
    ]
    ends = np.cumsum([prod(shape) for shape in shapes])
    if len(getattr(_thread_state, "memory", ())) < ends[-1]:
        _thread_state.memory = torch.empty(ends[-1], dtype=torch.float32).numpy()  # Aligned, unlike NumPy's.
    spectra, products, patches, results = map(np.reshape, np.split(_thread_state.memory, ends), shapes, strict=False)
    patches[:] = 0  # The padding channels are never written.
    return spectra, products, patches, results


def _build_transform_matrices(kernel_size: int) -> tuple[Pixels, Tensor, Pixels]:
    """Return the Toom-Cook input, kernel and output transforms for a 1-D kernel of `kernel_size` taps."""
    points = np.array(_INTERPOLATION_POINTS[kernel_size], float)
    size = len(points) + 1

    def build_vandermonde(terms: int) -> np.ndarray:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    input_matrix, output_matrix = np.linalg.inv(build_vandermonde(size)).T, build_vandermonde(size - kernel_size + 1).T
    return (
        input_matrix.astype(np.float32, order="C"),
        torch.tensor(build_vandermonde(kernel_size)),
        output_matrix.astype(np.float32, order="C"),
    )


@numba.njit(nogil=True, forceinline=True)
def _transform_patch(y_matrix: Pixels, x_matrix: Pixels, source: Pixels, intermediate: Pixels, target: Pixels) -> None:
    """Write `y_matrix @ source @ x_matrix.T` per channel to `target`. Patches are (rows * columns, channels)."""
    (rows, old_rows), (columns, old_columns) = y_matrix.shape, x_matrix.shape
    length = old_columns * source.shape[1]
    if old_rows == 1:
        multiply_matrices(x_matrix, source, target[:columns])
    elif old_columns == 1:
        multiply_matrices(y_matrix, source, target[:rows])
    else:
        multiply_matrices(y_matrix, source.reshape(old_rows, length), intermediate.reshape(old_rows, length)[:rows])
        for row in range(rows):
            multiply_matrices(x_matrix, intermediate[row * old_columns :], target[row * columns : (row + 1) * columns])


@compile_kernel(error_model="numpy")
def _convolve_tiles(
    first: Pixels,
    second: Pixels,
    origin: tuple[int, int],
    panels: Pixels,
    transforms: tuple[Pixels, Pixels, Pixels, Pixels],
    bias: Pixels,
    negative_slopes: Pixels,
    out: Pixels,
    scratch: tuple[Pixels, ...],
    start: int,
    stop: int,
) -> None:
    input_y, input_x, output_y, output_x = transforms
    spectra, products, patches, results = scratch
    (tile_height, patch_height), (tile_width, patch_width) = output_y.shape, output_x.shape
    offset_y, offset_x = (patch_height - tile_height) // 2 - origin[0], (patch_width - tile_width) // 2 - origin[1]
    _, height, width, output_channels = out.shape
    tiles_per_row, second_offset = (width + tile_width - 1) // tile_width, np.uintp(first.shape[3])
    tiles_per_image = tiles_per_row * ((height + tile_height - 1) // tile_height)
    batch_count = (stop - start + len(spectra) - 1) // len(spectra)
    batch_size = ((stop - start + batch_count - 1) // batch_count + 5) // 6 * 6
    for batch_start in range(start, stop, batch_size):
        tile_count = min(batch_size, stop - batch_start)
        for tile in range(tile_count):
            image, tile_index = divmod(batch_start + tile, tiles_per_image)
            top, left = (
                tile_index // tiles_per_row * tile_height - offset_y,
                tile_index % tiles_per_row * tile_width - offset_x,
            )
            for row in range(patch_height):
                for column in range(patch_width):
                    cell, y, x = row * patch_width + column, top + row, left + column
                    if 0 <= y < first.shape[1] and 0 <= x < first.shape[2]:
                        for channel in range(first.shape[3]):
                            patches[0, cell, channel] = first[image, y, x, channel]
                        for channel in range(second.shape[3]):
                            patches[0, cell, second_offset + np.uintp(channel)] = second[image, y, x, channel]
                    else:
                        patches[0, cell] = 0
            _transform_patch(input_y, input_x, patches[0], patches[1], spectra[tile])
        for point in range(len(panels)):
            for panel in range(panels.shape[1]):
                columns = products[:tile_count, point, panel * PANEL_WIDTH : (panel + 1) * PANEL_WIDTH]
                multiply_matrices(spectra[:tile_count, point], panels[point, panel], columns)
        for tile in range(tile_count):
            image, tile_index = divmod(batch_start + tile, tiles_per_image)
            top, left = tile_index // tiles_per_row * tile_height, tile_index % tiles_per_row * tile_width
            _transform_patch(output_y, output_x, products[tile, : len(panels)], results[1], results[0])
            for y in range(top, min(top + tile_height, height)):
                for x in range(left, min(left + tile_width, width)):
                    cell = (y - top) * tile_width + x - left
                    addend = bias[min(y, len(bias) - 1), min(x, bias.shape[1] - 1)]
                    for channel in range(output_channels):
                        value = results[0, cell, channel] + addend[channel]
                        out[image, y, x, channel] = value * negative_slopes[channel] if value < 0 else value
