"""Losses on an output's temporal change along the flow of its ground truth or input.

Each is called as `loss(output, flow, mask)`, with (B, T, C, H, W) clips and the result of `flow_and_mask`. `flow` and
`mask` may have any resolution, such as the input's. `mask` may be any weights in 0..1, such as a network's prediction.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from flickerlab.errors import UsageError
from flickerlab.ops.warp import sum_masked_pyramid, warp_planes
from flickerlab.restore.flow import resize_fields, resize_flows
from flickerlab.restore.perceptual import LpipsFeatures, ensure_float32_precision


def charbonnier(difference: Tensor, knee: float = 1e-3) -> Tensor:
    """Compute the Charbonnier penalty.

    Args:
        difference: Residuals d, of any shape.
        knee: The magnitude at which the penalty changes from quadratic to linear.

    Returns:
        The elementwise sqrt(d² + knee²) - knee, which is 0 at d = 0.

    Example:
        >>> charbonnier(torch.tensor([0.0, 4.0]), knee=3)
        tensor([0., 2.])
    """
    return (difference.square() + knee**2).sqrt() - knee


def huber(difference: Tensor, knee: float = 1e-2) -> Tensor:
    """Compute the Huber penalty, scaled to slope 1.

    Args:
        difference: Residuals d, of any shape.
        knee: The magnitude at which the penalty changes from quadratic to linear.

    Returns:
        The elementwise d² / (2 knee) where |d| < knee, and |d| - knee / 2 elsewhere.

    Example:
        >>> huber(torch.tensor([1.0, 4.0]), knee=2)
        tensor([0.2500, 3.0000])
    """
    return functional.smooth_l1_loss(difference, torch.zeros_like(difference), reduction="none", beta=knee)


class TemporalLoss(nn.Module):
    """The mean of `penalty(frame[t] - warp(frame[t + 1]))` over valid pixels and pyramid levels.

    Args:
        penalty: An elementwise function of the residual, such as `charbonnier` or `huber`.
        scales: Number of pyramid levels, each half the size of the previous.
        features: Maps (N, C, H, W) frames to one or more feature maps, which are warped and compared instead of pixels.

    Raises:
        UsageError: `scales` is less than 1.

    Example:
        >>> static = torch.rand(1, 1, 3, 8, 8).expand(1, 2, 3, 8, 8)
        >>> TemporalLoss()(static, torch.zeros(1, 1, 2, 8, 8), torch.ones(1, 1, 1, 8, 8)).item() < 1e-6
        True
    """

    def __init__(
        self,
        penalty: Callable[[Tensor], Tensor] = charbonnier,
        scales: int = 3,
        features: Callable[[Tensor], Tensor | Sequence[Tensor]] | None = None,
    ) -> None:
        super().__init__()
        if scales < 1:
            raise UsageError(f"scales must be at least 1, got {scales}.")
        self.penalty, self.scales, self.features = penalty, scales, features

    def forward(self, output: Tensor, flow: Tensor, mask: Tensor, truth: Tensor | None = None) -> Tensor:
        """Compute the loss.

        Args:
            output: (B, T, C, H, W) clips, with T >= 2.
            flow: (B, T - 1, 2, h, w) forward flow of the ground truth or input, at any resolution.
            mask: (B, T - 1, 1, h, w) weights in 0..1, at any resolution.
            truth: Ground truth with the shape of `output`. Its residual is subtracted first, so that flow errors and
                illumination changes are not penalised.

        Returns:
            A scalar tensor.

        Raises:
            UsageError: The shapes do not match.
        """
        _validate_shapes(output, flow, mask)
        layers = self._extract_features(output)
        if truth is not None:
            if truth.shape != output.shape:
                raise UsageError(
                    f"truth must have the shape of output, {tuple(output.shape)}, got {tuple(truth.shape)}."
                )
            layers = [
                output_layer - truth_layer
                for output_layer, truth_layer in zip(layers, self._extract_features(truth.detach()), strict=True)
            ]
        terms = []
        for layer in layers:
            weights = _resize_mask(mask, layer)
            weighted = (layer[:, :-1] - _warp_next_frames(layer, flow)) * weights
            for scale in range(min(self.scales, min(layer.shape[-2:]).bit_length())):
                if scale:
                    weighted, weights = _downsample_by_two(weighted), _downsample_by_two(weights)
                terms.append(_compute_masked_mean(self.penalty(weighted / weights.clamp(min=1e-6)), weights))
        return torch.stack(terms).mean()

    def _extract_features(self, clips: Tensor) -> list[Tensor]:
        if self.features is None:
            return [ensure_float32_precision(clips)]
        maps = self.features(clips.flatten(0, 1))
        feature_maps = [maps] if isinstance(maps, Tensor) else maps
        return [ensure_float32_precision(feature_map).unflatten(0, clips.shape[:2]) for feature_map in feature_maps]


class WarpedLpipsLoss(nn.Module):
    """The differentiable `wlpips` metric.

    `loss(output, flow, mask)` takes the arguments of `TemporalLoss.forward`, with C = 3, and returns a scalar tensor.

    Args:
        features: The feature extractor. `LpipsFeatures(blocks)` computes only the first `blocks` terms, which is
            faster. The default is all five.

    Example:
        >>> loss = WarpedLpipsLoss(LpipsFeatures(1))
        >>> loss(torch.rand(1, 2, 3, 16, 16), torch.zeros(1, 1, 2, 16, 16), torch.ones(1, 1, 1, 16, 16)).item() > 0
        True
    """

    def __init__(self, features: LpipsFeatures | None = None) -> None:
        super().__init__()
        self.features = features or LpipsFeatures()

    def forward(self, output: Tensor, flow: Tensor, mask: Tensor) -> Tensor:
        _validate_shapes(output, flow, mask)
        output = ensure_float32_precision(output)
        distances = list(self.features.compute_distances(output[:, :-1], _warp_next_frames(output, flow)))
        distance_sums, valid_counts = sum_masked_pyramid(distances, _resize_mask(mask, output))
        return (distance_sums / valid_counts.clamp(min=1e-6)).sum()


def _validate_shapes(output: Tensor, flow: Tensor, mask: Tensor) -> None:
    if output.ndim != 5 or output.shape[1] < 2:
        raise UsageError(f"output must be (B, T, C, H, W) with at least 2 frames, got {tuple(output.shape)}.")
    for name, field, channels in (("flow", flow, 2), ("mask", mask, 1)):
        expected_shape = (len(output), output.shape[1] - 1, channels)
        if field.ndim != 5 or field.shape[:3] != expected_shape:
            raise UsageError(f"{name} must be 5D with leading dimensions {expected_shape}, got {tuple(field.shape)}.")


def _warp_next_frames(clips: Tensor, flow: Tensor) -> Tensor:
    return warp_planes(clips[:, 1:], resize_flows(flow.detach().to(clips), clips))


def _resize_mask(mask: Tensor, like: Tensor) -> Tensor:
    # Detached, because a predicted mask would otherwise learn to exclude flickering pixels.
    return resize_fields(mask.detach().to(like), like)


def _downsample_by_two(clips: Tensor) -> Tensor:
    return functional.avg_pool2d(clips.flatten(0, 1), 2).unflatten(0, clips.shape[:2])


def _compute_masked_mean(values: Tensor, weights: Tensor) -> Tensor:
    return (values.mean(2, keepdim=True) * weights).sum() / weights.sum().clamp(min=1e-6)
