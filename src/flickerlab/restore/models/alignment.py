"""Three interchangeable modules that align another frame's features with the current frame's."""

from itertools import product

import torch
from torch import Tensor, nn
from torch.nn import functional

from flickerlab.ops.warp import warp_planes
from flickerlab.restore.models.restorer import init_to_zero


class Alignment(nn.Module):
    """Called as `align(other, current, flow)`, and returns `other` aligned with `current`.

    The features are (N, C, H, W). `flow` is (N, 2, H, W), from `current` to `other`, and may be None if `needs_flow`
    is false.
    """

    needs_flow = True


class FlowAlignment(Alignment):
    """Aligns features by warping them along the flow. It has no parameters.

    `align(other, current, flow)` takes two (N, C, H, W) feature maps and the (N, 2, H, W) flow from `current` to
    `other`, and returns `other` aligned with `current`.

    Args:
        channels: Unused. It makes the constructor interchangeable with those of the other alignments.

    Example:
        >>> features = torch.rand(1, 4, 8, 8)
        >>> FlowAlignment()(features, features, torch.zeros(1, 2, 8, 8)).allclose(features, atol=1e-5)
        True
    """

    def __init__(self, channels: int = 0) -> None:
        super().__init__()

    def forward(self, other: Tensor, current: Tensor, flow: Tensor) -> Tensor:
        return _warp_features(other, flow)


class DeformableAlignment(Alignment):
    """Aligns features with a flow-guided modulated deformable convolution, as in BasicVSR++ (Chan et al., 2022).

    It is initialised to plain flow warping and learns residual offsets. It is called like `FlowAlignment`.

    Args:
        channels: Number of feature channels, C.
        reach: Maximum residual offset of a tap from the flow, in pixels.

    Example:
        >>> features = torch.rand(1, 4, 8, 8)
        >>> DeformableAlignment(4)(features, features, torch.zeros(1, 2, 8, 8)).shape
        torch.Size([1, 4, 8, 8])
    """

    def __init__(self, channels: int, reach: float = 4) -> None:
        super().__init__()
        self.reach = reach
        last = init_to_zero(nn.Conv2d(channels, 3 * 9, 3, padding=1))
        self.predict = nn.Sequential(nn.Conv2d(2 * channels, channels, 3, padding=1), nn.LeakyReLU(0.1), last)
        self.weight = nn.Parameter(nn.init.dirac_(torch.empty(channels, channels, 3, 3)))

    def predict_taps(self, other: Tensor, current: Tensor, flow: Tensor) -> tuple[Tensor, Tensor]:
        """Return the taps' (N, 9, 2, H, W) displacements, in (x, y) order, and their (N, 9, H, W) modulation."""
        residual_offsets, modulation = (
            self.predict(torch.cat([_warp_features(other, flow), current], dim=1)).float().split([18, 9], dim=1)
        )
        return flow[:, None] + self.reach * residual_offsets.unflatten(1, (9, 2)).tanh(), 2 * modulation.sigmoid()

    def forward(self, other: Tensor, current: Tensor, flow: Tensor) -> Tensor:
        from torchvision.ops import deform_conv2d  # torchvision takes over a second to import.

        displacements, modulation = self.predict_taps(other, current, flow)
        offsets = displacements.flip(2).flatten(1, 2)  # torchvision expects (y, x) order.
        return deform_conv2d(other.float(), offsets, self.weight.float(), padding=1, mask=modulation).to(other.dtype)


class AttentionAlignment(Alignment):
    """Aligns features by local attention to the other frame. It is called like `FlowAlignment`, but ignores `flow`.

    Args:
        channels: Number of feature channels, C.
        reach: Radius of the attention window, in pixels.
        key_channels: Number of channels of the queries and keys.

    Example:
        >>> features = torch.rand(1, 4, 8, 8)
        >>> AttentionAlignment(4)(features, features).shape
        torch.Size([1, 4, 8, 8])
    """

    needs_flow = False

    def __init__(self, channels: int, reach: int = 3, key_channels: int = 8) -> None:
        super().__init__()
        self.reach = reach
        # Queries and keys share a projection and are compared by distance, so similar features match before training.
        self.describe = nn.Conv2d(channels, key_channels, 3, padding=1, padding_mode="replicate", bias=False)
        self.log_sharpness = nn.Parameter(torch.tensor(3.0))
        self.position_bias = nn.Parameter(torch.zeros((2 * reach + 1) ** 2, 1, 1))

    def forward(self, other: Tensor, current: Tensor, flow: Tensor | None = None) -> Tensor:
        query = self.describe(current)
        distances = torch.stack(
            [(query - key).square().sum(1) for key in self._get_shifted_views(self.describe(other))], dim=1
        )
        weights = (self.position_bias - self.log_sharpness.exp() * distances).softmax(1).to(other.dtype)
        aligned = torch.zeros_like(other)
        for weight, value in zip(weights.split(1, dim=1), self._get_shifted_views(other), strict=True):
            aligned = aligned.addcmul(weight, value)
        return aligned

    def _get_shifted_views(self, features: Tensor) -> list[Tensor]:
        """Return one view of `features` per window offset. `unfold` would make one copy per offset."""
        height, width = features.shape[-2:]
        padded = functional.pad(features, [self.reach] * 4, "replicate")
        return [padded[..., y : y + height, x : x + width] for y, x in product(range(2 * self.reach + 1), repeat=2)]


def _warp_features(features: Tensor, flow: Tensor) -> Tensor:
    # Half precision cannot represent adjacent pixel coordinates in a large frame.
    return warp_planes(features.float(), flow.float()).to(features.dtype)
