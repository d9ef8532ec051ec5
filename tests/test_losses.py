import pytest
import torch
from torch.autograd import gradcheck
from torch.nn import functional

import flickerlab
import footage
from flickerlab import UsageError
from flickerlab.restore.flow import Flows, flow_and_mask, flows_of
from flickerlab.restore.losses import TemporalLoss, WarpedLpipsLoss, charbonnier, huber
from flickerlab.restore.perceptual import LpipsFeatures

TEXTURE = footage.to_tensor(footage.make_scene(1, (96, 64)))[0]


def make_panning_clip(x=2, y=1, count=3, side=40):
    """Return a (1, count, 3, side, side) clip whose flow is (-x, -y)."""
    return torch.stack([TEXTURE[:, y * t : y * t + side, x * t : x * t + side] for t in range(count)])[None]


def make_constant_flow(x, y, pairs=2, side=40):
    return torch.tensor([x, y]).float()[:, None, None].expand(1, pairs, 2, side, side)


def make_random_inputs(side):
    generator = torch.Generator().manual_seed(0)
    shapes = (2, 3, 3, side, side), (2, 2, 2, side, side), (2, 2, 1, side, side)
    return [torch.rand(shape, generator=generator, dtype=torch.float64) for shape in shapes]


@pytest.fixture(scope="module")
def vgg():
    return LpipsFeatures()


@pytest.mark.parametrize(
    ("penalty", "expected"), [(charbonnier, (0.01 + 1e-6) ** 0.5 - 1e-3), (huber, 0.1 - 0.005), (torch.square, 0.01)]
)
def test_temporal_loss_penalizes_only_masked_warp_residual(penalty, expected):
    clip, flow, mask = make_panning_clip(), make_constant_flow(-2, -1), torch.zeros(1, 2, 1, 40, 40)
    mask[..., 1:, 2:21] = 1
    loss = TemporalLoss(penalty)
    assert loss(clip, flow, mask) < 1e-6
    flickering = clip + torch.tensor([0, 0.1, 0])[:, None, None, None]
    flickering[:, 1, ..., 22:] = 1
    assert loss(flickering, flow, mask).item() == pytest.approx(expected, rel=1e-4)
    assert loss(flickering, flow, 0.3 * mask).item() == pytest.approx(expected, rel=1e-4)
    assert loss(flickering, make_constant_flow(-1, -0.5, side=20), mask.bool()).item() == pytest.approx(
        expected, rel=1e-4
    )


def test_coarse_scales_average_residual_before_penalty():
    clip = torch.zeros(1, 2, 3, 8, 8)
    clip[:, 1, :, ::2], clip[:, 1, :, 1::2] = 0.3, -0.1
    loss = TemporalLoss(torch.abs, scales=2)(clip, make_constant_flow(0, 0, 1, 8), torch.ones(1, 1, 1, 8, 8))
    assert loss.item() == pytest.approx((0.2 + 0.1) / 2, rel=1e-4)


def test_flow_is_rescaled_to_feature_resolution():
    loss = TemporalLoss(features=lambda frames: [functional.avg_pool2d(frames, 2)])
    clip, mask = make_panning_clip(4, 2), functional.pad(torch.ones(1, 2, 1, 36, 36), (4, 0, 4, 0))
    assert loss(clip, make_constant_flow(-4, -2), mask) < 1e-6
    assert loss(clip, make_constant_flow(-2, -1), mask) > 1e-2


def test_ground_truth_residual_is_subtracted_and_freezing_is_penalized():
    truth, zero_flow, mask = make_panning_clip(), make_constant_flow(0, 0), torch.ones(1, 2, 1, 40, 40)
    assert TemporalLoss()(truth + 0.1, zero_flow, mask, truth) < 1e-6
    assert TemporalLoss()(truth[:, [0, 0, 0]], zero_flow, mask, truth) > 1e-2


def test_zero_mask_gives_zero_loss_and_flow_and_mask_are_detached(vgg):
    output, flow, mask = (tensor.float().requires_grad_() for tensor in make_random_inputs(16))
    for loss in (TemporalLoss(), WarpedLpipsLoss(vgg)):
        (value := loss(output, flow, 0 * mask)).backward()
        assert (value, output.grad.abs().sum(), flow.grad, mask.grad) == (0, 0, None, None)


@pytest.mark.parametrize(
    "build",
    [
        lambda: TemporalLoss(charbonnier),
        lambda: TemporalLoss(huber),
        lambda: TemporalLoss(scales=1, features=LpipsFeatures(2)),
        WarpedLpipsLoss,
    ],
)
def test_gradients_match_finite_differences(build):
    loss, (output, flow, mask) = build().double(), make_random_inputs(16)
    output.requires_grad_()
    # The loss is scaled so that an incorrect gradient exceeds gradcheck's absolute tolerance.
    assert gradcheck(lambda tensor: 1000 * loss(tensor, flow, mask), output, eps=1e-7, atol=1e-7, fast_mode=True)


def test_wlpips_loss_matches_metric(data, vgg):
    truth = footage.load_excerpt("blackswan", frame_count=3, crop=(88, 72))
    output = footage.add_noise(truth)
    measured = flickerlab.measure(output, truth, metrics="wlpips", exhaustive=True).metrics["wlpips"]
    motion, clip = flow_and_mask(footage.to_tensor(truth)[None]), footage.to_tensor(output)[None]
    assert WarpedLpipsLoss(vgg)(clip, *motion).item() == pytest.approx(measured.value, rel=1e-4)
    assert WarpedLpipsLoss(LpipsFeatures(1))(clip, *motion).item() == pytest.approx(
        measured.layers["conv1_2"], rel=1e-4
    )


@pytest.mark.parametrize("consistency", [True, 1.0, False])
def test_flow_recovers_pan_and_masks_out_of_frame_pixels(consistency):
    flow, mask = flow_and_mask(torch.cat([make_panning_clip(2, 1), make_panning_clip(0, 3)]), consistency=consistency)
    errors = (flow - torch.cat([make_constant_flow(-2, -1), make_constant_flow(0, -3)])).norm(dim=2, keepdim=True)
    assert (errors * mask).sum() / mask.sum() < 0.1
    assert mask[0, ..., 1:, 2:].mean() > 0.95
    assert mask[0, ..., :2].sum() == mask[1, :, :, :3].sum() == 0


def test_photometric_and_consistency_thresholds_reduce_coverage():
    brightened, cut = make_panning_clip(0, 0, 2), make_panning_clip(0, 0, 2)
    brightened[:, 1] += 0.1
    cut[:, 1] = TEXTURE[:, -40:, -40:]

    def compute_coverage(clip, **masks):
        return flow_and_mask(clip, **masks)[1].mean()

    assert compute_coverage(brightened) > 0.8
    assert compute_coverage(brightened, photometric=0.05) < 0.05 < 0.8 < compute_coverage(brightened, photometric=0.2)
    assert (
        compute_coverage(cut, consistency=1)
        < compute_coverage(cut, consistency=3)
        < compute_coverage(cut, consistency=False)
    )


def test_flows_of_small_frames_compose_in_both_directions():
    flows = flows_of(make_panning_clip(1, 1, side=24))
    for start, end in ((0, 2), (2, 0), (1, 1)):
        assert flows.compose_between(start, end).median().item() == pytest.approx(start - end, abs=0.1)
    # After a first step of 3 px, the second flow is sampled at x + 3, where it is 0.1 * (x + 3).
    steps = make_constant_flow(3, 0, side=8).clone()
    steps[:, 1, 0] = 0.1 * torch.arange(8)
    assert Flows(steps, steps).compose_between(0, 2)[0, 0, 0, 2].item() == pytest.approx(3.5)


def test_invalid_arguments_raise_descriptive_errors():
    clip, mask = make_panning_clip(), torch.ones(1, 2, 1, 40, 40)
    for call, expected_message in [
        (lambda: flow_and_mask(clip * torch.ones(1, requires_grad=True)), "mask its flicker"),
        (lambda: flow_and_mask(clip[0]), "B, T, 3, H, W"),
        (lambda: flow_and_mask(clip[:, :1]), "at least 2 frames"),
        (lambda: flow_and_mask(clip * 255), "0..1"),
        (lambda: flow_and_mask(clip * 2 - 1), "0..1"),
        (lambda: TemporalLoss()(clip, make_constant_flow(0, 0, pairs=1), mask), "flow must be"),
        (lambda: TemporalLoss()(clip, make_constant_flow(0, 0), mask[:, :, 0]), "mask must be"),
    ]:
        with pytest.raises(
            flickerlab.FlickerlabError if expected_message == "0..1" else UsageError, match=expected_message
        ):
            call()


def test_float32_convolution_gradients_match_float64():
    clip, features = footage.to_tensor(footage.make_scene(2, (45, 35))), LpipsFeatures(3)

    def compute_gradients(dtype):
        first = clip[:1].to(dtype).requires_grad_()
        distance = sum(tensor.mean() for tensor in features.to(dtype).compute_distances(first, clip[1:].to(dtype)))
        (gradient,) = torch.autograd.grad(distance, first, create_graph=True)
        return gradient, *torch.autograd.grad(gradient.square().sum(), first)

    for single_precision, double_precision in zip(
        compute_gradients(torch.float32), compute_gradients(torch.float64), strict=True
    ):
        assert (single_precision - double_precision).norm() < 1e-2 * double_precision.norm()
