"""The temporal head. Clips in a batch are padded to the same segment count; `valid_mask` is False for padding."""

from collections.abc import Collection, Sequence
from math import inf, sqrt

import torch
from torch import Tensor, nn
from torch.nn import functional

NEIGHBOUR_COUNT = 5
_EMBEDDING_WIDTH, _FIRST_WIDTH, _SECOND_WIDTH = 256, 32, 16


class GraphAttention(nn.Module):
    """Graph attention over each segment's `NEIGHBOUR_COUNT` nearest neighbours, including itself."""

    def __init__(self, input_width: int, output_width: int, dropout: float) -> None:
        super().__init__()
        self.project, self.attend = (
            nn.Linear(input_width, output_width, bias=False),
            nn.Linear(2 * output_width, 1, bias=False),
        )
        self.dropout = nn.Dropout(dropout)
        for layer in (self.project, self.attend):
            nn.init.xavier_uniform_(layer.weight, gain=1.414)

    def forward(self, nodes: Tensor, valid_mask: Tensor) -> Tensor:
        with torch.no_grad():
            distances = torch.cdist(nodes.double(), nodes.double()).masked_fill(~valid_mask[:, None], inf)
            distances.diagonal(dim1=1, dim2=2).fill_(-1)
            nearest, neighbours = distances.topk(min(NEIGHBOUR_COUNT, nodes.shape[1]), largest=False)
        projected = self.project(nodes)
        neighbour_features = projected[torch.arange(len(nodes))[:, None, None], neighbours]
        logits = self.attend(
            torch.cat([projected[:, :, None].expand_as(neighbour_features), neighbour_features], dim=-1)
        )
        weights = functional.leaky_relu(logits, 0.2).masked_fill(nearest[..., None] == inf, -inf).softmax(dim=2)
        return (self.dropout(weights) * neighbour_features).sum(dim=2)


class GraphStage(nn.Module):
    """Graph attention followed by a GRU that scores each segment."""

    def __init__(
        self, input_width: int, width: int, without: Collection[str], dropout: float, has_regressor: bool = True
    ) -> None:
        super().__init__()
        self.graph = None if "gat" in without else GraphAttention(input_width, width, 0.6 * dropout)
        self.linear = nn.Linear(input_width, width, bias=False) if self.graph is None else None
        self.dropout = nn.Dropout(0.3 * dropout)
        self.gru = nn.GRU(width, width, batch_first=True) if has_regressor and "gru" not in without else None
        self.regress = nn.Linear(width, 1) if has_regressor else None

    def forward(self, nodes: Tensor, valid_mask: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the (B, N, width) fused nodes, and a list of the (B,) clip scores, empty if the stage has none."""
        fused = self.linear(nodes) if self.linear else self.graph(nodes, valid_mask)  # type: ignore[misc]
        fused = self.dropout(functional.elu(fused))
        if self.regress is None:
            return fused, []
        scores = self.regress(self.gru(fused)[0] if self.gru else fused)[..., 0]
        return fused, [(scores * valid_mask).sum(dim=1) / valid_mask.sum(dim=1)]


class TopK(nn.Module):
    """Select the 90% of segments that receive the most attention, preserving temporal order."""

    def __init__(self, width: int) -> None:
        super().__init__()
        # The key has no bias, because softmax is invariant to it.
        self.query, self.key = nn.Linear(width, width), nn.Linear(width, width, bias=False)

    def forward(self, nodes: Tensor, valid_mask: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.query(nodes) @ self.key(nodes).mT / sqrt(nodes.shape[-1])
        # The sum of column j over the N valid rows is N times the fraction of attention that segment j receives.
        received_attention = (
            logits.masked_fill(~valid_mask[:, None], -inf).softmax(dim=2) * valid_mask[..., None]
        ).sum(dim=1)
        selected_counts = (9 * valid_mask.sum(dim=1, keepdim=True) // 10).clamp(min=1)
        ranks = received_attention.argsort(dim=1, descending=True, stable=True).argsort(dim=1)
        order = (ranks >= selected_counts).byte().argsort(dim=1, stable=True)[:, : int(selected_counts.max())]
        return (nodes * received_attention[..., None]).take_along_dim(order[..., None], dim=1), torch.arange(
            order.shape[1]
        ) < selected_counts


class Head(nn.Module):
    centre: Tensor
    spread: Tensor

    def __init__(self, features: int, without: Collection[str], dropout: float = 1.0) -> None:
        """`dropout` multiplies the paper's dropout rates."""
        super().__init__()
        self.register_buffer("centre", torch.zeros(features))
        self.register_buffer("spread", torch.ones(features))
        self.embed = nn.Sequential(nn.Linear(features, _EMBEDDING_WIDTH), nn.ReLU(), nn.Dropout(0.5 * dropout))
        self.first = GraphStage(
            2 * _EMBEDDING_WIDTH, _FIRST_WIDTH, without, dropout, has_regressor="stage-1" not in without
        )
        self.select = None if {"top-k", "stage-2"} & set(without) else TopK(_FIRST_WIDTH)
        self.second = None if "stage-2" in without else GraphStage(_FIRST_WIDTH, _SECOND_WIDTH, without, dropout)

    def forward(self, frames: Sequence[Tensor], segments: Sequence[Tensor]) -> Tensor:
        """Return (B,) scores from each clip's (T, features) `frames` and (T,) segment indices `segments`."""
        embedded = self.embed(torch.cat(list(frames)).sub_(self.centre).div_(self.spread))
        nodes, valid_mask = pool_segments(embedded, segments)
        nodes, scores = self.first(nodes, valid_mask)
        if self.select:
            nodes, valid_mask = self.select(nodes, valid_mask)
        if self.second:
            scores += self.second(nodes, valid_mask)[1]
        return torch.stack(scores).mean(dim=0)


def pool_segments(frames: Tensor, segments: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Return each segment's mean and standard deviation as (clips, N, 2C), and the (clips, N) validity mask.

    `frames` is (total frames, C), all clips concatenated. `segments` holds each clip's per-frame segment indices.
    """
    max_segments = max(int(clip_segments[-1]) for clip_segments in segments) + 1
    segment_indices = torch.cat([clip_segments + clip * max_segments for clip, clip_segments in enumerate(segments)])
    counts = torch.bincount(segment_indices, minlength=len(segments) * max_segments)

    def average_by_segment(values: Tensor) -> Tensor:
        return (
            values.new_zeros(len(counts), values.shape[1]).index_add(0, segment_indices, values)
            / counts.clamp(min=1)[:, None]
        )

    mean = average_by_segment(frames)
    deviation = (average_by_segment((frames - mean.index_select(0, segment_indices)).square()) + 1e-6).sqrt()
    return torch.cat([mean, deviation], dim=1).unflatten(0, (-1, max_segments)), counts.view(-1, max_segments) > 0
