"""The CUDA backbone: cuDNN's convolutions, then one Triton kernel for the distance and the pooling."""

import triton
import triton.language as tl
from torch import Tensor

from flickerlab.networks.vgg import NORM_EPSILON, TorchBackbone

_VALUES_PER_PROGRAM = 2048
"""The number of feature values per image that one Triton program holds at a time."""


class TritonBackbone(TorchBackbone):
    # With no float32 copy of the features, a 4K pair takes 14 tiles of at most 0.6 GB per layer.
    half_tile_sides = (1536, 1024, 768, 512, 512)

    def compute_distance_and_pool(self, features: Tensor, weights: Tensor, distance: Tensor, pooled: Tensor) -> None:
        _, channels, height, width = features.shape
        has_pooling, pool_windows = pooled.numel() > 0, _VALUES_PER_PROGRAM // channels
        pooled = pooled if has_pooling else features  # An empty tensor has no address.
        distance_and_pool_kernel[(triton.cdiv(width, 2 * pool_windows), triton.cdiv(height, 2))](
            *features.unbind(),
            weights,
            distance,
            *pooled.unbind(),
            _get_row_stride(features),
            distance.stride(0),
            _get_row_stride(pooled),
            height,
            width,
            CHANNELS=channels,
            POOL_WINDOWS=pool_windows,
            HAS_POOLING=has_pooling,
            EPSILON=NORM_EPSILON,
        )


def _get_row_stride(features: Tensor) -> int:
    if features.stride(1) != 1 or (features.shape[3] > 1 and features.stride(3) != features.shape[1]):
        raise RuntimeError(f"features must be channels-last, got strides {features.stride()}")
    return features.stride(2)


# Not specialised on sizes, so the binary that is validated on a small image also runs for every other size.
@triton.jit(do_not_specialize=["distance_stride", "height", "width"], do_not_specialize_on_alignment=["distance"])
def distance_and_pool_kernel(
    first: tl.tensor,
    second: tl.tensor,
    weights: tl.tensor,
    distance: tl.tensor,
    first_pooled: tl.tensor,
    second_pooled: tl.tensor,
    stride: tl.tensor,
    distance_stride: tl.tensor,
    pooled_stride: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    CHANNELS: tl.constexpr,
    POOL_WINDOWS: tl.constexpr,
    HAS_POOLING: tl.constexpr,
    EPSILON: tl.constexpr,
) -> None:
    """Each program handles `POOL_WINDOWS` adjacent 2x2 pooling windows, and loads each value once."""
    columns = tl.program_id(0) * POOL_WINDOWS + tl.arange(0, POOL_WINDOWS)
    row = tl.program_id(1).to(tl.int64) + tl.zeros(
        [POOL_WINDOWS], tl.int64
    )  # Triton's interpreter needs a vector mask.
    channels = tl.arange(0, CHANNELS)[None, :]
    weight = tl.load(weights + channels)
    max_a = tl.zeros([POOL_WINDOWS, CHANNELS], tl.float32)  # ReLU outputs are non-negative.
    max_b = tl.zeros([POOL_WINDOWS, CHANNELS], tl.float32)
    for corner in tl.static_range(4):
        x, y = 2 * columns + corner % 2, 2 * row + corner // 2
        inside = (x < width) & (y < height)
        offsets = (y * stride + x * CHANNELS)[:, None] + channels
        a = tl.load(first + offsets, inside[:, None], 0).to(tl.float32)
        b = tl.load(second + offsets, inside[:, None], 0).to(tl.float32)
        scale_a, scale_b = 1 / (tl.sqrt(tl.sum(a * a, 1)) + EPSILON), 1 / (tl.sqrt(tl.sum(b * b, 1)) + EPSILON)
        difference = a * scale_a[:, None] - b * scale_b[:, None]
        tl.store(distance + y * distance_stride + x, tl.sum(weight * difference * difference, 1), inside)
        max_a, max_b = tl.maximum(max_a, a), tl.maximum(max_b, b)
    if HAS_POOLING:
        is_complete = ((2 * columns + 1 < width) & (2 * row + 1 < height))[:, None]
        offsets = (row * pooled_stride + columns * CHANNELS)[:, None] + channels
        tl.store(first_pooled + offsets, max_a, is_complete)
        tl.store(second_pooled + offsets, max_b, is_complete)
