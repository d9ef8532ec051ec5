"""The baseline wLPIPS: torchvision's RAFT-large, `grid_sample` and the `lpips` package, on untiled frames."""

import warnings

import lpips
import torch
from torch.nn import functional
from torchvision.models.optical_flow import raft_large

from flickerlab.networks import catalog


def build_lpips(net):
    """Build the package's model with a random backbone and its linear weights, which `torch.load` no longer reads."""
    with warnings.catch_warnings(action="ignore"):
        model = lpips.LPIPS(net=net, pretrained=False, pnet_rand=True, verbose=False).requires_grad_(False)
    for name, values in catalog.CATALOG[f"lpips-{net}"].load().tensors.items():
        model.get_parameter(name).copy_(torch.tensor(values))
    return model


def load_lpips_vgg():
    """Build the package's model with flickerlab's VGG16 weights, to avoid a second download."""
    model = build_lpips("vgg")
    vgg_tensors = catalog.VGG16.load().tensors
    for name, parameter in model.net.named_parameters():
        parameter.copy_(torch.tensor(vgg_tensors[f"features.{name.partition('.')[2]}"]))
    return model


class BaselineWarpedLpips:
    """wLPIPS of one frame pair. RAFT's weights are random, which does not affect its run time."""

    def __init__(self):
        self.raft, self.lpips = raft_large().eval(), load_lpips_vgg()

    @torch.no_grad()
    def __call__(self, first, second):
        flow = self.raft(first * 2 - 1, second * 2 - 1, num_flow_updates=24)[-1]
        height, width = flow.shape[2:]
        grid = torch.stack(torch.meshgrid(torch.arange(width), torch.arange(height), indexing="xy")) + flow
        grid = grid.permute(0, 2, 3, 1) * 2 / torch.tensor([width - 1, height - 1]) - 1
        warped = functional.grid_sample(second, grid, padding_mode="border", align_corners=True)
        return self.lpips(first, warped, normalize=True).item()
