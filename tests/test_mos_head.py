"""The MOS model's trainable modules, against unbatched baseline implementations."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from flickerlab.opinion.tig.deformable import DeformableWindows
from flickerlab.opinion.tig.design import ABLATIONS, TrainingConfig, resolve_ablations
from flickerlab.opinion.tig.frames import FEATURE_WIDTHS
from flickerlab.opinion.tig.head import Head
from flickerlab.opinion.tig.model import Model, ModelCard
from flickerlab.opinion.tig.segments import ComplexityStatistics, segment_frames

COMPLEXITY_STATISTICS = ComplexityStatistics(median=1, lowest_level=1, highest_level=3)


@pytest.fixture(autouse=True)
def _torch_seed():
    torch.manual_seed(0)


def compute_baseline_score(head, frames, segment_indices):
    def run_stage(layers, nodes):
        z, (self_weights, neighbour_weights) = (
            nodes @ layers.graph.project.weight.T,
            layers.graph.attend.weight[0].chunk(2),
        )
        fused = []
        for i, node in enumerate(nodes):
            neighbours = sorted(range(len(nodes)), key=lambda j: (nodes[j] - node).norm())[:5]
            fused.append(
                functional.leaky_relu(z[i] @ self_weights + z[neighbours] @ neighbour_weights, 0.2).softmax(0)
                @ z[neighbours]
            )
        fused = functional.elu(torch.stack(fused))
        return fused, layers.regress(layers.gru(fused)[0]).mean()

    frames_by_segment = head.embed[0](frames).relu().split(segment_indices.bincount().tolist())
    nodes = torch.stack([torch.cat([x.mean(0), (x.var(0, correction=0) + 1e-6).sqrt()]) for x in frames_by_segment])
    fused, first = run_stage(head.first, nodes)
    attention_fraction = (head.select.query(fused) @ head.select.key(fused).T / 32**0.5).softmax(1).mean(0)
    selected = attention_fraction.topk(max(1, int(0.9 * len(fused)))).indices.sort().values
    return (first + run_stage(head.second, (fused * len(fused) * attention_fraction[:, None])[selected])[1]) / 2


@torch.no_grad()
def test_padded_batch_matches_per_clip_baseline():
    head, random = Head(20, ()).eval(), np.random.default_rng(0)
    frames = [torch.randn(count, 20) for count in (1, 40, 2, 9, 75)]
    segment_indices = [torch.from_numpy(segment_frames(random.exponential(size=len(tensor)), 2.5)) for tensor in frames]
    expected = torch.stack([compute_baseline_score(head, *clip) for clip in zip(frames, segment_indices, strict=True)])
    torch.testing.assert_close(head(frames, segment_indices), expected)


def test_head_parameter_count_matches_paper():
    assert sum(tensor.numel() for tensor in Head(5632, ()).parameters()) == pytest.approx(1.47e6, abs=5e3)


def test_segments_end_at_capacity_and_retain_partial_segment():
    assert segment_frames(np.array([1, 1, 0.5, 4, 0.5, 2, 0.1]), 2.5).tolist() == [0, 0, 0, 1, 2, 2, 3]
    assert [COMPLEXITY_STATISTICS.compute_capacity(np.full(3, level)) for level in (0, 1, 2, 3, 9)] == pytest.approx(
        [5, 5, 3, 1, 1], abs=1e-5
    )
    assert ComplexityStatistics.from_complexities(
        [np.array([2.0, 2]), np.array([2.0, 6, 1])]
    ).model_dump() == pytest.approx({"median": 2, "lowest_level": 1, "highest_level": 1.5 + np.std([1, 3, 0.5])})
    assert ComplexityStatistics.from_complexities([np.zeros(4)]).compute_capacity(np.zeros(4)) == 5


def build_ablated_model(*ablations):
    card_fields = {
        "memory": COMPLEXITY_STATISTICS,
        "mos_mean": 0,
        "mos_deviation": 1,
        "schedule": TrainingConfig(),
        "sources": {},
    }
    return Model(ModelCard(protocol={}, without=resolve_ablations(ablations, TrainingConfig()), **card_fields))


@pytest.mark.parametrize("ablation", [None, *(name for name in ABLATIONS if name not in ("spatial-guidance", "dw-sa"))])
def test_ablation_changes_score_and_all_parameters_receive_gradients(ablation):
    random = np.random.default_rng(0)
    features = {
        name: random.exponential(size=(30, width)).astype("f4")
        for name, width in FEATURE_WIDTHS.items()
        if name != "tokens"
    }
    features["complexity"] *= 1.5
    full_model, model = build_ablated_model(), build_ablated_model(*filter(None, [ablation]))
    ablated_state = model.state_dict()
    model.load_state_dict(
        {k: v for k, v in full_model.state_dict().items() if k in ablated_state and v.shape == ablated_state[k].shape},
        False,
    )
    assert (model.predict_score(features) == full_model.predict_score(features)) == (ablation is None)
    model.head([model.concatenate_features(features)], [model.assign_segments(features)]).backward()
    assert [name for name, tensor in model.named_parameters() if tensor.grad is None or not tensor.grad.any()] == []


@torch.no_grad()
def test_deformable_windows_initialize_to_identity_and_sample_at_offsets():
    block, tokens = DeformableWindows(), torch.randn(2, 14, 14, 384)
    assert torch.equal(block(tokens), tokens)
    block.offset.bias.copy_(torch.atanh(torch.tensor([1.5, -2]) / 3.5))
    # The second frame's bottom left window, 1.5 tokens right and 2 up.
    expected = (tokens[1, 5:12, 1:8] + tokens[1, 5:12, 2:9]) / 2
    torch.testing.assert_close(block.sample_windows(tokens)[6].permute(1, 2, 0), expected, atol=1e-4, rtol=0)


@torch.no_grad()
def test_deformable_window_matches_attention_on_upsampled_tokens():
    block, tokens = DeformableWindows(), torch.randn(1, 14, 14, 384)
    block.project.weight.copy_(torch.eye(384))
    attention = torch.nn.MultiheadAttention(384, 12)
    attention.in_proj_weight, attention.in_proj_bias, attention.out_proj = (
        block.qkv.weight,
        block.qkv.bias,
        block.project,
    )
    window = tokens[0, :7, 7:]
    upsampled = block.norm(functional.pixel_shuffle(block.expand(window.permute(2, 0, 1)), 2).flatten(1).T)
    expected = window + attention(upsampled, upsampled, upsampled)[0].view(7, 2, 7, 2, 384).mean(dim=(1, 3))
    torch.testing.assert_close(block(tokens)[0, :7, 7:], expected, atol=1e-4, rtol=0)
