"""The training loss and the batches that it is computed on."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from flickerlab.restore.degradation.samples import TrainingSample
from flickerlab.restore.flow import flow_and_mask
from flickerlab.restore.losses import TemporalLoss, WarpedLpipsLoss, charbonnier
from flickerlab.restore.perceptual import LpipsFeatures
from flickerlab.restore.training.plan import Plan


class Batch(NamedTuple):
    degraded: Tensor
    truth: Tensor
    motion: tuple[Tensor, ...]
    """The ground truth's (flow, mask), or () if there is no temporal loss."""


def create_batch(samples: list[TrainingSample], with_motion: bool) -> Batch:
    """Stack `samples` and estimate their flow, so that flow estimation runs in the data loader's workers."""
    degraded, truth, _ = map(torch.stack, zip(*samples, strict=True))
    return Batch(degraded, truth, flow_and_mask(truth) if with_motion else ())


class Objective(nn.Module):
    """Computes the weighted loss terms, keyed by name."""

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self._plan = plan
        uses_vgg = plan.perceptual_weight or (plan.temporal_weight and plan.temporal_loss != "pixels")
        self.vgg = LpipsFeatures(plan.vgg_blocks) if uses_vgg else None

    def forward(self, output: Tensor, truth: Tensor, *motion: Tensor) -> dict[str, Tensor]:
        plan, output = self._plan, output.float()
        terms = {"spatial": charbonnier(output - truth).mean()}
        if self.vgg and plan.perceptual_weight:
            means = torch.stack([distance.mean() for distance in self.vgg.compute_distances(output, truth)])
            terms["perceptual"] = plan.perceptual_weight * means.sum()
        if plan.temporal_weight:
            terms["temporal"] = plan.temporal_weight * self._compute_temporal_loss(output, truth, *motion)
        return terms

    def _compute_temporal_loss(self, output: Tensor, truth: Tensor, flow: Tensor, mask: Tensor) -> Tensor:
        if self._plan.temporal_loss == "wlpips":
            return WarpedLpipsLoss(self.vgg)(output, flow, mask)
        if self._plan.temporal_loss == "features":
            return TemporalLoss(scales=1, features=self.vgg)(output, flow, mask, truth)
        return TemporalLoss()(output, flow, mask, truth)
