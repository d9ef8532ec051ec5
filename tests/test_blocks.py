from itertools import product

import pytest
import torch

import footage
from benchmarks import blocks
from flickerlab import UsageError
from flickerlab.restore.flow import Flows
from flickerlab.restore.models.alignment import AttentionAlignment, DeformableAlignment, FlowAlignment
from flickerlab.restore.models.network import ALIGNMENTS, TemporalRestorer
from flickerlab.restore.models.restorer import get_reflected_indices

TEMPORAL_PROPAGATIONS = ("window", "recurrent", "bidirectional")
CLIP = footage.to_tensor(footage.make_scene(6, (40, 32)))[None, ..., :13, :18]


def build_model(propagation, alignment):
    torch.manual_seed(0)
    model = TemporalRestorer(scale=2, propagation=propagation, alignment=alignment, channels=4, blocks=0)
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return model


@pytest.mark.parametrize("name", ALIGNMENTS)
def test_alignment_recovers_known_shift(name):
    before, after = blocks.measure_shift_errors(name)
    assert after < 0.25 < before


def test_propagation_denoises_better_than_per_frame_model_of_equal_size():
    models = {name: blocks.make_denoiser(name) for name in TEMPORAL_PROPAGATIONS}
    per_frame = blocks.measure_denoising_psnr(
        blocks.make_per_frame_baseline(max(models.values(), key=blocks.count_parameters)), 150
    )
    gains = {name: blocks.measure_denoising_psnr(model, 60) - per_frame for name, model in models.items()}
    assert min(gains.values()) > 0.5, gains


def test_deformable_offsets_initialize_to_flow_and_are_bounded():
    torch.manual_seed(0)
    other, current, flow = torch.rand(1, 4, 12, 12), torch.rand(1, 4, 12, 12), torch.rand(1, 2, 12, 12) * 2
    align, inner = DeformableAlignment(4, reach=2), (..., slice(9), slice(9))
    torch.testing.assert_close(align(other, current, flow)[inner], FlowAlignment()(other, current, flow)[inner])
    torch.nn.init.normal_(align.predict[-1].weight, std=100)
    assert 1.9 < (align.predict_taps(other, current, flow)[0] - flow[:, None]).abs().max() <= 2 + 1e-6


def test_attention_recovers_spatially_varying_shift():
    torch.manual_seed(0)
    other = torch.randn(1, 4, 24, 16)
    current = torch.cat([other.roll(2, 3)[:, :, :12], other.roll(-3, 3)[:, :, 12:]], dim=2)
    rows = [*range(1, 11), *range(13, 23)]
    assert (AttentionAlignment(4)(other, current) - current)[..., rows, 4:-4].abs().mean() < 0.01


def test_reflection_padding_handles_short_clips():
    assert [get_reflected_indices(length, 2).tolist() for length in (4, 2, 1)] == [
        [2, 1, 0, 1, 2, 3, 2, 1],
        [0, 1] * 3,
        [0] * 5,
    ]


@pytest.mark.parametrize(("propagation", "alignment"), list(product(TEMPORAL_PROPAGATIONS, ALIGNMENTS)))
def test_gradients_reach_all_parameters_and_only_receptive_field_frames(propagation, alignment):
    model, clip = build_model(propagation, alignment), CLIP.clone().requires_grad_()
    with torch.autocast("cpu", torch.bfloat16, enabled=propagation == "recurrent"):
        output = model(clip)
    output[:, 1].square().sum().backward()
    assert output.shape == (1, 6, 3, 26, 36)
    assert all(parameter.grad.abs().sum() > 0 for parameter in model.parameters())
    dependency_count = {"window": 4, "recurrent": 2, "bidirectional": 6}[propagation]
    assert clip.grad[0].flatten(1).any(1).tolist() == [True] * dependency_count + [False] * (6 - dependency_count)
    assert model(CLIP[:, :1]).shape == (1, 1, 3, 26, 36)


@pytest.mark.parametrize("propagation", TEMPORAL_PROPAGATIONS)
def test_propagation_is_translation_equivariant_with_exact_flow(propagation):
    """For any weights, a translating clip with its exact flow must give the translated output of the static clip."""
    propagate, texture = build_model(propagation, "flow").propagate, torch.rand(1, 4, 8, 80)
    offsets = [0, 1, 3, 2]
    flow = torch.zeros(1, 3, 2, 8, 80)
    flow[0, :, 0] = torch.tensor(offsets).diff()[:, None, None]
    moving = propagate(torch.stack([texture.roll(x, 3) for x in offsets], dim=1), Flows(flow, -flow))
    static = propagate(torch.stack([texture] * 4, dim=1), Flows(0 * flow, 0 * flow))
    for time, x in enumerate(offsets):
        torch.testing.assert_close(
            moving[:, time, ..., 25:55], static[:, time].roll(x, 3)[..., 25:55], atol=1e-4, rtol=0
        )


@pytest.mark.parametrize("alignment", ["flow", "attention"])
def test_recurrent_streaming_matches_batch_inference(alignment):
    model, memory = build_model("recurrent", alignment).eval(), None
    for frame, expected in zip(CLIP.unbind(1), model(CLIP).unbind(1), strict=True):
        output, memory = model.stream(frame, memory)
        torch.testing.assert_close(output, expected)
    with pytest.raises(UsageError, match="requires propagation 'recurrent'"):
        build_model("window", alignment).stream(frame)
