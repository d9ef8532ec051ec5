"""LPIPS v0.1 on VGG16 (Zhang et al., 2018), as five distance maps, for any window of an image of any size.

Rows are streamed through the blocks in bands, and each band is split into tiles with a halo of two or three cells.
Memory therefore depends only on the width, and a window's maps equal the same region of the whole image's maps.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from math import ceil
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from flickerlab.networks import catalog
from flickerlab.networks.device import has_triton, select_validated_backend, upload_tensor
from flickerlab.networks.vgg import Backbone, TorchBackbone
from flickerlab.ops.box import Box, split_evenly

_HALO_CELLS = tuple(len(block) for block in catalog.VGG16_CONVOLUTIONS)
CELL_PIXELS = 16
"""The stride of the last block, in pixels. Window origins are multiples of it."""
_FUSED_TOLERANCE = 1e-5
HALF_TOLERANCE = 1e-3
"""The maximum absolute error that half precision may cause in the score of a natural image."""

_POOLED_CHANNELS = (64, 128, 256, 512, 0)
_SHIFT = (-0.030, -0.088, -0.188)
_SCALE = (0.458, 0.448, 0.450)


class Lpips:
    def __init__(self, backbone: Backbone, weights_sha256: dict[str, str]) -> None:
        self.backbone = backbone
        self.protocol: dict[str, Any] = {"version": "0.1", "weights": weights_sha256}
        self.half: Lpips | None = None
        """On CUDA, a half-precision instance. Warped LPIPS uses it; the published metrics do not."""

    @classmethod
    def load(cls, device: torch.device, *, winograd: bool = True) -> Lpips:
        blocks, channel_weights, hashes = load_weights()
        if winograd and device.type == "cpu":
            from flickerlab.networks.vgg_cpu import WinogradBackbone  # Deferred, since it imports Numba.

            return cls(WinogradBackbone(blocks, channel_weights), hashes)

        def build_lpips(backbone_type: type[TorchBackbone], dtype: torch.dtype) -> Lpips:
            return cls(backbone_type(blocks, channel_weights, device, dtype), hashes)

        return (
            select_fastest_backend(build_lpips, device)
            if device.type == "cuda"
            else build_lpips(TorchBackbone, torch.float32)
        )

    @torch.inference_mode()
    def compute_maps(self, first: Tensor, second: Tensor, window: Box | None = None) -> list[Tensor]:
        """Return the five distance maps of two (3, H, W) images in [0, 1]. LPIPS is the sum of their means."""
        frame = Box(0, 0, first.shape[2], first.shape[1])
        window = window or frame
        regions, device = _compute_block_regions(window, frame), self.backbone.device
        maps = [torch.empty(output_box.size[::-1], dtype=torch.float32, device=device) for _, output_box in regions]
        bands = self._iter_input_bands(first[:, *regions[0][0].slices], second[:, *regions[0][0].slices])
        for block, (input_box, output_box) in enumerate(regions):
            bands = self._iter_block_bands(block, bands, input_box, output_box, maps[block])
        for _ in bands:
            pass
        return [
            maps[block][_to_block_cells(window, block).to_local(output_box).slices]
            for block, (_, output_box) in enumerate(regions)
        ]

    def _iter_input_bands(self, first: Tensor, second: Tensor) -> Iterator[Tensor]:
        device, rows = self.backbone.device, self.backbone.tile_sides[0]
        for band in zip(first.split(rows, dim=1), second.split(rows, dim=1), strict=True):
            yield normalize_lpips_input(torch.stack([upload_tensor(image, device) for image in band]))

    def _iter_block_bands(
        self, block: int, bands: Iterator[Tensor], input_box: Box, output_box: Box, distance: Tensor
    ) -> Iterator[Tensor]:
        """Consume the row `bands` of `input_box`, fill `distance` over `output_box`, and yield the pooled bands."""
        side, halo = self.backbone.tile_sides[block], _HALO_CELLS[block]
        columns = split_evenly(output_box.x, output_box.right, ceil(output_box.width / side), multiple=2)
        buffer, buffer_top = next(bands), input_box.y
        for top, bottom in split_evenly(output_box.y, output_box.bottom, ceil(output_box.height / side), multiple=2):
            band_box = Box.from_edges(output_box.x, top, output_box.right, bottom).expand_by(halo).clip_to(input_box)
            parts = [buffer[:, :, band_box.y - buffer_top :]]
            while sum(part.shape[2] for part in parts) < band_box.height:
                parts.append(next(bands))
            buffer, buffer_top = (torch.cat(parts, dim=2) if len(parts) > 1 else parts[0]), band_box.y
            pooled = self._allocate_features(2, _POOLED_CHANNELS[block], (bottom - top) // 2, output_box.width // 2)
            for left, right in columns:
                tile = Box.from_edges(left, top, right, bottom)
                with_halo = tile.expand_by(halo).clip_to(input_box)
                self.backbone.run_block(
                    block,
                    buffer[:, :, *with_halo.to_local(band_box).slices],
                    tile.to_local(with_halo).slices,
                    distance[tile.to_local(output_box).slices],
                    pooled[..., (left - output_box.x) // 2 : (right - output_box.x) // 2],
                )
            yield pooled
        # Exhaust the upstream generator: an odd last row can be a separate band whose distances are still needed.
        for _ in bands:
            pass

    def _allocate_features(self, *shape: int) -> Tensor:
        backbone = self.backbone
        return torch.empty(shape, dtype=backbone.dtype, device=backbone.device, memory_format=torch.channels_last)


def load_weights() -> tuple[Any, Any, dict[str, str]]:
    """Return VGG16's (weight, bias) pairs per block, the LPIPS channel weights, and the SHA-256 hashes by name."""
    vgg, linear = catalog.VGG16.load(), catalog.LPIPS_VGG.load()
    blocks: Any = [
        [(vgg.tensors[f"features.{i}.weight"], vgg.tensors[f"features.{i}.bias"]) for i in block]
        for block in catalog.VGG16_CONVOLUTIONS
    ]
    channel_weights: Any = [tensor.ravel() for tensor in linear.tensors.values()]
    hashes = {catalog.VGG16.name: vgg.sha256, catalog.LPIPS_VGG.name: linear.sha256}
    return blocks, channel_weights, hashes


def select_fastest_backend(
    build_lpips: Callable[[type[TorchBackbone], torch.dtype], Lpips], device: torch.device
) -> Lpips:
    """Select the fused kernel and half precision, each only if it matches the float32 torch backend on `device`."""
    generator = torch.Generator().manual_seed(0)
    first = functional.interpolate(torch.rand(1, 3, 9, 11, generator=generator), (51, 71), mode="bilinear")[0]
    second = (first + 0.1 * torch.randn(first.shape, generator=generator)).clamp(0, 1)

    def compute_test_maps(lpips: Lpips) -> list[Tensor]:
        return lpips.compute_maps(first, second)

    def compute_test_score(lpips: Lpips) -> list[Tensor]:
        return [torch.stack([layer.mean() for layer in compute_test_maps(lpips)]).sum()]

    def build_fused(dtype: torch.dtype) -> Lpips:
        from flickerlab.networks.vgg_gpu import TritonBackbone

        return build_lpips(TritonBackbone, dtype)

    fallback = full = build_lpips(TorchBackbone, torch.float32)
    if has_triton(device):
        full = select_validated_backend(
            "LPIPS's fused kernel",
            partial(build_fused, torch.float32),
            fallback,
            compute_test_maps,
            device,
            _FUSED_TOLERANCE,
        )
    build_half = partial(build_lpips, TorchBackbone) if full is fallback else build_fused
    half = select_validated_backend(
        "Half precision", partial(build_half, torch.float16), fallback, compute_test_score, device, HALF_TOLERANCE
    )
    if half is not fallback:
        full.half = half
        full.protocol["warped_precision"] = "float16"
    return full


def normalize_lpips_input(images: Tensor) -> Tensor:
    """Convert (..., 3, H, W) `images` in [0, 1] to the input normalisation of the LPIPS networks."""
    shift, scale = _get_shift_and_scale(images.device)
    return (images * 2 - 1 - shift) / scale


@cache
@torch.inference_mode(False)
def _get_shift_and_scale(device: torch.device) -> Tensor:
    """Cached per `device`, since an upload to a GPU blocks until all queued work completes."""
    return torch.tensor([_SHIFT, _SCALE], dtype=torch.float32, device=device)[..., None, None]


def compute_context_box(window: Box, frame: Box) -> Box:
    """Return the receptive field of `window` within `frame`, with its origin aligned to `CELL_PIXELS`.

    Cropping both images to it and passing `window.to_local(context)` gives the same maps.
    """
    input_box = _compute_block_regions(window, frame)[0][0]
    return Box.from_edges(
        input_box.x // CELL_PIXELS * CELL_PIXELS,
        input_box.y // CELL_PIXELS * CELL_PIXELS,
        input_box.right,
        input_box.bottom,
    )


def _to_block_cells(box: Box, block: int) -> Box:
    return Box.from_edges(box.x >> block, box.y >> block, box.right >> block, box.bottom >> block)


def _compute_block_regions(window: Box, frame: Box) -> Sequence[tuple[Box, Box]]:
    """Return, for each block, the input and output boxes that `window` requires, in that block's cells."""
    regions: list[tuple[Box, Box]] = []
    for block in reversed(range(len(_HALO_CELLS))):
        output_box = _to_block_cells(window, block)
        if regions:
            next_input = regions[0][0]
            output_box = Box.from_edges(
                2 * next_input.x,
                2 * next_input.y,
                max(2 * next_input.right, output_box.right),
                max(2 * next_input.bottom, output_box.bottom),
            )
        regions.insert(0, (output_box.expand_by(_HALO_CELLS[block]).clip_to(_to_block_cells(frame, block)), output_box))
    return regions
