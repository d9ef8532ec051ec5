"""The CPU backbone: Winograd convolutions on both images at once, then one pass for the distance and the pooling."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from flickerlab.kernels.jit import compile_kernel
from flickerlab.kernels.winograd import Winograd
from flickerlab.networks.vgg import NORM_EPSILON, ConvolutionWeights
from flickerlab.ops.box import Box
from flickerlab.ops.image import Pixels


class WinogradBackbone:
    device, dtype = torch.device("cpu"), torch.float32
    tile_sides: Sequence[int] = (64, 128, 128, 64, 64)

    def __init__(self, blocks: Sequence[Sequence[ConvolutionWeights]], channel_weights: Sequence[Pixels]) -> None:
        # The first layer has three input channels, too few for Winograd to be faster.
        (weight, bias), *other_layers = blocks[0]
        self._first_layer = torch.tensor(weight).contiguous(memory_format=torch.channels_last), torch.tensor(bias)
        self._blocks = [
            [(Winograd(torch.tensor(weight)), torch.tensor(bias)[None, :, None, None]) for weight, bias in block]
            for block in (other_layers, *blocks[1:])
        ]
        self._channel_weights = channel_weights

    def run_block(self, block: int, pair: Tensor, crop: tuple[slice, slice], distance: Tensor, pooled: Tensor) -> None:
        features = pair.contiguous(memory_format=torch.channels_last)
        if block == 0:
            features = functional.conv2d(features, *self._first_layer, padding=1).relu_()
        input_box, layers = Box(0, 0, pair.shape[3], pair.shape[2]), self._blocks[block]
        crop_box = Box.from_edges(crop[1].start, crop[0].start, crop[1].stop, crop[0].stop)
        for layer_number, (layer, bias) in enumerate(layers, 1):
            # Each 3x3 layer consumes one cell of the halo.
            output_box = crop_box.expand_by(len(layers) - layer_number).clip_to(input_box)
            features, input_box = layer((features,), bias, relu=True, window=output_box.to_local(input_box)), output_box
        cells, pooled_cells = (tensor.permute(0, 2, 3, 1).numpy() for tensor in (features, pooled))
        _compute_distance_and_pool(cells, self._channel_weights[block], distance.numpy(), pooled_cells)


@compile_kernel(fastmath={"reassoc"}, error_model="numpy")
def _compute_distance_and_pool(cells: Pixels, weights: Pixels, distance: Pixels, pooled: Pixels) -> None:
    (height, width), channels = distance.shape, len(weights)
    maxima = np.empty(pooled.shape[3], np.float32)
    for y in range(height):
        for x in range(width):
            squares_a = squares_b = total = np.float32(0)
            for c in range(channels):
                squares_a += cells[0, y, x, c] * cells[0, y, x, c]
                squares_b += cells[1, y, x, c] * cells[1, y, x, c]
            scale_a = np.float32(1 / (np.sqrt(squares_a) + NORM_EPSILON))
            scale_b = np.float32(1 / (np.sqrt(squares_b) + NORM_EPSILON))
            for c in range(channels):
                difference = cells[0, y, x, c] * scale_a - cells[1, y, x, c] * scale_b
                total += weights[c] * difference * difference
            distance[y, x] = total
            for image in range(2 * (y & x & 1)):
                for c in range(len(maxima)):
                    above = max(cells[image, y - 1, x - 1, c], cells[image, y - 1, x, c])
                    maxima[c] = max(above, cells[image, y, x - 1, c], cells[image, y, x, c])
                for c in range(len(maxima)):
                    pooled[image, y // 2, x // 2, c] = maxima[c]
