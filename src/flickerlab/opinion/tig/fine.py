"""The fine branch: ResNet-50 at native resolution, because downscaling would remove synthesised detail."""

import torch
from torch import Tensor
from torch.nn import functional

from flickerlab.opinion.tig.backbones import INPUT_SIZE_PIXELS, load_resnet, normalize_image, pool_mean_std
from flickerlab.opinion.tig.fused import FusedConvBatchNorm
from flickerlab.ops.box import Box
from flickerlab.ops.image import Pixels

_CROP_CENTRES = ((0.5, 0.5), (0.25, 0.25), (0.75, 0.25), (0.25, 0.75), (0.75, 0.75))


def select_crops(frame: Box) -> list[Box]:
    """Return crops at the centre of `frame` and of each quadrant, or the whole frame if it has no more pixels."""
    if frame.area <= len(_CROP_CENTRES) * INPUT_SIZE_PIXELS**2:
        return [frame]
    width, height = min(INPUT_SIZE_PIXELS, frame.width), min(INPUT_SIZE_PIXELS, frame.height)

    def compute_origin(fraction: float, crop_length: int, frame_length: int) -> int:
        return min(max(int(fraction * frame_length) - crop_length // 2, 0), frame_length - crop_length)

    return [
        Box(compute_origin(x, width, frame.width), compute_origin(y, height, frame.height), width, height)
        for x, y in _CROP_CENTRES
    ]


class FineBranch:
    def __init__(self, device: torch.device) -> None:
        network, self._device = load_resnet().to(device), device
        self._stem = FusedConvBatchNorm(network.conv1, network.bn1)
        self._blocks = [
            (
                FusedConvBatchNorm(block.conv1, block.bn1),
                FusedConvBatchNorm(block.conv2, block.bn2),
                FusedConvBatchNorm(block.conv3, block.bn3),
                block.downsample and FusedConvBatchNorm(block.downsample[0], block.downsample[1], relu=False),
            )
            for block in (*network.layer1, *network.layer2, *network.layer3, *network.layer4)
        ]

    def __call__(self, images: list[Pixels]) -> Tensor:
        """Return (4096,) features, pooled over `images`, the (H, W, 3) crops of one frame."""
        x = torch.cat([normalize_image(image, self._device) for image in images])
        x = functional.max_pool2d(self._stem(x.contiguous(memory_format=torch.channels_last)), 3, 2, 1)
        for reduce_conv, spatial_conv, expand_conv, shortcut in self._blocks:
            x = expand_conv(spatial_conv(reduce_conv(x)), shortcut(x) if shortcut else x)
        return pool_mean_std(x.permute(0, 2, 3, 1).flatten(0, 2))
