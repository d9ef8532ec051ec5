import cv2
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional
from torchvision.models import optical_flow

import footage
from flickerlab.features.flow import FlowField, warp_region
from flickerlab.features.frame_view import FrameView, read_tensor
from flickerlab.flow.dis import Dis
from flickerlab.flow.raft import RaftFlow
from flickerlab.networks import catalog
from flickerlab.networks.convolution import Convolution
from flickerlab.networks.correlation import TorchCorrelation
from flickerlab.networks.correlation_cpu import NumbaCorrelation
from flickerlab.networks.raft import Raft
from flickerlab.ops import warp
from flickerlab.ops.box import Box
from flickerlab.ops.image import ResizedImage, get_bounds
from flickerlab.video.read import open_clip

CPU = torch.device("cpu")


def test_flow_direction_matches_known_translation():
    first = footage.make_scene(1, (160, 128))[0]
    moved_right_and_up = np.roll(first, (-2, 5), axis=(0, 1))
    earlier, later = (FrameView(frame) for frame in open_clip(np.stack([first, moved_right_and_up])).iter_frames())
    motion = FlowField.estimate_between(earlier, later, Dis())
    assert motion.flow.flatten(1).median(dim=1).values.tolist() == pytest.approx([5, -2], abs=0.05)
    inner = get_bounds(earlier).expand_by(-16)
    assert (warp_region(later, motion.flow, inner) - read_tensor(earlier, inner)).abs().mean() < 1e-3
    assert motion.valid[inner.slices].all()
    assert not motion.valid[40:80, -3:].any()


def test_valid_mask_matches_consistency_formula():
    forward = torch.zeros(2, 8, 40)
    forward[0] = 10
    for error, valid in ((1.5, True), (1.8, False)):  # 0.01 (10² + (10 + e)²) + 0.5 = e² near e = 1.69
        assert warp.compute_valid_mask(forward, -forward * (1 + error / 10))[4, 5].item() is valid
    assert warp.compute_valid_mask(forward, -forward)[0].tolist() == [True] * 30 + [False] * 10


def test_warp_has_gradients():
    generator = torch.Generator().manual_seed(0)
    image, flow = (torch.rand(1, 2, 5, 6, dtype=torch.float64, generator=generator).requires_grad_() for _ in range(2))
    assert torch.autograd.gradcheck(warp.warp_planes, (image, flow))


@pytest.mark.parametrize("size", [(384, 256), (250, 171), (48, 32)])
def test_resized_region_equals_crop_of_resized_frame(size):
    frame = next(open_clip(footage.make_scene(1)).iter_frames())
    mode = cv2.INTER_CUBIC if size[0] > 96 else cv2.INTER_AREA
    resized_frame, box = cv2.resize(frame.read_rgb(), size, interpolation=mode).clip(0, 1), Box(17, 9, 21, 14)
    np.testing.assert_allclose(ResizedImage(frame, *size).read_rgb(box), resized_frame[box.slices], atol=1e-5)


@pytest.mark.parametrize("name", ["raft-small", "raft"])
def test_raft_equals_torchvision(data, name):
    torch.manual_seed(0)
    model = (optical_flow.raft_large if name == "raft" else optical_flow.raft_small)().eval()
    if name == "raft-small":
        checkpoint_tensors = footage.load_trusted_checkpoint(catalog.RAFT_SMALL.find_local_copy()).values()
        model.load_state_dict(dict(zip(model.state_dict(), checkpoint_tensors, strict=True)))
    first, second = footage.to_tensor(footage.load_excerpt("blackswan", frame_count=2, crop=(200, 136)))
    with torch.no_grad():
        expected = model(first[None] * 2 - 1, second[None] * 2 - 1, num_flow_updates=24)[-1][0]
    raft = Raft(model, CPU)
    assert expected.norm(dim=0).mean() > 0.5
    assert (raft.estimate_flow(raft.encode_frame(first), raft.encode_frame(second)) - expected).norm(
        dim=0
    ).mean() < 0.002


@pytest.mark.parametrize(
    ("name", "sequence", "expected_error"),
    [
        ("dis", "rubberwhale", 0.12),
        ("dis", "sintel_market_5", 22.4),
        ("raft-small", "rubberwhale", 0.30),
        ("raft-small", "sintel_market_5", 4.0),
    ],
)
def test_end_point_error_against_true_flow(data, name, sequence, expected_error):
    estimator = Dis() if name == "dis" else RaftFlow(name, CPU)
    frames = [next(open_clip(path).iter_frames()) for path in sorted((data / "flow" / sequence).glob("frame*.png"))]
    flow = estimator.estimate_flow(*(estimator.prepare_frame(frame, get_bounds(frame).size) for frame in frames))
    truth = cv2.readOpticalFlow(str(next((data / "flow" / sequence).glob("*.flo"))))
    has_ground_truth = np.abs(truth).max(axis=2) < 1e9
    measured = np.linalg.norm(flow.permute(1, 2, 0).numpy()[has_ground_truth] - truth[has_ground_truth], axis=1).mean()
    print(measured)
    assert measured == pytest.approx(expected_error, rel=0.1)


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    kernel=st.sampled_from([(3, 3), (1, 5), (5, 1), (1, 1)]),
    size=st.tuples(st.integers(1, 40), st.integers(1, 40)),
    channels=st.tuples(st.integers(32, 70), st.integers(0, 40), st.integers(1, 70)),
    relu=st.booleans(),
    bias_map=st.booleans(),
)
def test_winograd_equals_a_direct_convolution(kernel, size, channels, relu, bias_map):
    torch.manual_seed(0)
    *depths, outputs = channels
    inputs = [torch.randn(1, depth, *size) for depth in depths if depth]
    weight, bias = torch.randn(outputs, sum(depths), *kernel) / 20, torch.randn(outputs)
    added = torch.randn(1, outputs, *size) if bias_map else bias[:, None, None]
    expected = functional.conv2d(torch.cat(inputs, 1).double(), weight.double(), padding="same") + added
    actual = Convolution(weight, bias, relu=relu)(*inputs, bias=added if bias_map else None)
    np.testing.assert_allclose(actual, expected.relu() if relu else expected, atol=5e-5)


@pytest.mark.parametrize("correlation_class", [NumbaCorrelation, TorchCorrelation])
def test_correlation_lookup_matches_full_volume_in_and_out_of_bounds(correlation_class):
    torch.manual_seed(0)
    first, second = torch.randn(2, 1, 32, 17, 19)
    volume, correlation = (
        optical_flow.raft.CorrBlock(num_levels=4, radius=3),
        correlation_class(first, second, levels=4, radius=3),
    )
    volume.build_pyramid(first, second)
    positions = warp.compute_targets(torch.zeros(1, 2, 17, 19))
    for step in (0, 0.2, 0.2, 5, 50, 1e12):
        positions = positions + step * torch.randn(positions.shape)
        np.testing.assert_allclose(correlation.sample_windows(positions), volume.index_pyramid(positions), atol=1e-4)


def test_raft_fuses_batch_norm_and_is_independent_of_thread_count(monkeypatch):
    torch.manual_seed(0)
    model = optical_flow.raft_large().eval()
    for name, values in model.state_dict().items():
        if values.ndim == 1:  # At initialisation, batch norm is the identity and encoder biases are 0.
            values.uniform_(*((-0.1, 0.1) if name.endswith(("bias", "mean")) else (0.5, 1.5)))
    first, second = footage.to_tensor(footage.make_scene(2, (136, 128)))
    raft, flows = Raft(model, CPU), []
    for threads in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        flows.append(raft.estimate_flow(raft.encode_frame(first), raft.encode_frame(second), 4))
    with torch.no_grad():
        expected = model(first[None] * 2 - 1, second[None] * 2 - 1, num_flow_updates=4)[-1][0]
    assert torch.equal(*flows)
    assert (flows[0] - expected).abs().max() < 1e-3 < expected.abs().mean()
