"""LPIPS between two frames, plain or warped along a flow."""

import torch
from torch import Tensor

from flickerlab.features.flow import resize_mask, warp_region
from flickerlab.features.frame_view import FrameView, read_tensor
from flickerlab.networks.alexnet import AlexLpips
from flickerlab.networks.device import lock_device, run_and_download, select_feature_device, upload_tensor
from flickerlab.networks.lpips import Lpips, compute_context_box
from flickerlab.ops.box import Box
from flickerlab.ops.image import get_bounds
from flickerlab.ops.warp import sum_masked_pyramid


def compute_lpips_terms(lpips: Lpips, first: Tensor, second: Tensor) -> list[float]:
    """Return the five layer terms for two (3, H, W) host tensors in 0..1."""
    device = select_feature_device(lpips.backbone.device)
    first, second = upload_tensor(first, device), upload_tensor(second, device)

    def compute_means() -> Tensor:
        return torch.stack([layer.to(device).mean(dtype=torch.float64) for layer in lpips.compute_maps(first, second)])

    return run_and_download(lpips.backbone.device, compute_means).tolist()


def compute_alex_distance(alex: AlexLpips, first: FrameView, second: FrameView, area: Box) -> float:
    def get_features(view: FrameView) -> list[Tensor]:
        return view.memoize(("alex", area), lambda: alex.extract_features(read_tensor(view, area)))

    return alex.compute_distance(get_features(first), get_features(second))


def sum_warped_distances(
    lpips: Lpips, first: FrameView, second: FrameView, flow: Tensor, valid: Tensor, tile: Box
) -> tuple[Tensor, Tensor]:
    """Return two (5,) tensors over `tile`: each layer's distance summed over valid cells, and their count."""
    frame = get_bounds(first)
    context = compute_context_box(tile, frame)
    pixels = first.load_rgb(context), warp_region(second, flow, context)
    with lock_device(lpips.backbone.device):
        maps = [layer.to(flow.device) for layer in (lpips.half or lpips).compute_maps(*pixels, tile.to_local(context))]
    return sum_masked_pyramid(maps, resize_mask(valid, frame.size, tile), torch.float64)
