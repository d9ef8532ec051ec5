"""Compare each published protocol with a direct implementation of its definition, on real frames."""

import hashlib
import json
from itertools import pairwise

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.ndimage import map_coordinates
from torch.nn import functional
from torchvision.models import optical_flow

import flickerlab
import footage
from benchmarks import baselines, stock
from flickerlab.networks import catalog
from flickerlab.networks.weights import LoadedWeights, Weights


def measure_values(output, reference, names, **options):
    return [
        measurement.value
        for measurement in flickerlab.measure(output, reference, metrics=names, **options).metrics.values()
    ]


@pytest.fixture(scope="module")
def walk_clips(data):
    """A published upscaler's output and its reference, at an odd frame size."""
    directories = (data / "restored/vid4_walk" / name for name in ("iseebetter_x4", "gt"))
    return [
        np.stack([cv2.imread(str(path))[160:291, 280:457, ::-1] for path in sorted(directory.iterdir())[:8]])
        for directory in directories
    ]


@pytest.fixture(scope="module")
def letterboxed_clips():
    """Output and reference with letterbox bars and a cut, which native metrics exclude and published ones include."""
    shots = np.concatenate([footage.make_scene(6, (128, 72), seed=seed) for seed in (1, 2)])
    reference = np.pad(shots, ((0, 0), (16, 16), (0, 0), (0, 0)))
    return np.pad(footage.add_noise(shots, 0.01), ((0, 0), (16, 16), (0, 0), (0, 0))), reference


@pytest.fixture(params=["walk_clips", "letterboxed_clips"])
def clips(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def substitute_weights(monkeypatch):
    """A function that substitutes a seeded `state_dict` for weights that the tests cannot download."""
    substitutes, load = {}, Weights.load

    def register_substitute(weights, state):
        tensors = {key: value.numpy() for key, value in state.items()}
        substitutes[weights.name] = LoadedWeights(tensors, hashlib.sha256(weights.name.encode()).hexdigest())

    monkeypatch.setattr(Weights, "load", lambda self: substitutes.get(self.name) or load(self))
    torch.manual_seed(0)
    return register_substitute


def compute_psnr_and_ssim(output, reference):
    return baselines.compute_psnr(output, reference), baselines.compute_ssim(output, reference)


def to_bt601_luma(clip):
    return 16 + clip @ np.array([[65.481], [128.553], [24.966]]) / 255


@pytest.mark.parametrize("border", [0, 4])
def test_psnr_and_ssim_equal_their_definitions(clips, border):
    cropped = [clip[:, border : -border or None, border : -border or None] for clip in clips]
    expected = [*compute_psnr_and_ssim(*cropped), *compute_psnr_and_ssim(*(to_bt601_luma(clip) for clip in cropped))]
    assert measure_values(*clips, "psnr,ssim,psnr@y,ssim@y", crop_border=border) == pytest.approx(expected, rel=1e-5)


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.integers(32, 400), st.integers(32, 400), st.floats(0.002, 0.05), st.floats(-0.45, 0.45))
def test_psnr_and_ssim_match_definitions_at_any_size_and_brightness(width, height, noise, level):
    reference = footage.quantize_to_uint8(footage.make_scene(1, (width, height)) / 255 + level)
    output = footage.add_noise(reference, noise)
    assert measure_values(output, reference, "psnr,ssim", cache=False) == pytest.approx(
        compute_psnr_and_ssim(output, reference), rel=2e-5
    )


def test_infinite_psnr_is_valid_json_and_can_be_gated(tmp_path, command):
    clip = footage.save_clip(tmp_path / "a.mkv", footage.make_scene(3))
    exit_code, stdout, _ = command(
        "check", clip, "--reference", clip, "--limit", "psnr=30", "--json", tmp_path / "r.json"
    )
    assert (exit_code, "inf" in stdout) == (0, True)
    result_json = json.loads((tmp_path / "r.json").read_text(), parse_constant=pytest.fail)
    assert result_json["metrics"]["psnr"]["value"] == "Infinity"
    assert flickerlab.Result.load(tmp_path / "r.json").metrics["psnr"].value == np.inf


def test_oversized_crop_border_is_rejected():
    with pytest.raises(flickerlab.UsageError, match="too little of a 96x64 frame"):
        measure_values(footage.make_scene(2), footage.make_scene(2), "ssim", crop_border=30)


def test_tof_tecogan_and_vbench_match_definitions(clips):
    vbench = baselines.compute_vbench_flicker(*clips)
    assert measure_values(*clips, "tof@tecogan,flicker@vbench") == pytest.approx(
        [baselines.compute_tof_tecogan(*clips), vbench], rel=1e-5
    )


def test_tecogan_reports_reason_for_short_clip():
    measured = flickerlab.measure(footage.make_scene(5), footage.make_scene(5), metrics="tof@tecogan").metrics[
        "tof@tecogan"
    ]
    assert (measured.value, "6 frames" in measured.reason) == (None, True)


def test_ewarp_lai_matches_definition(clips):
    assert measure_values(*clips, "ewarp@lai") == pytest.approx(
        [baselines.compute_ewarp_lai(*clips, baselines.estimate_bidirectional_dis)], rel=1e-4
    )


def test_native_tof_ewarp_and_flicker_index_match_definitions(walk_clips):
    reference_flows, output_flows = (
        [baselines.estimate_bidirectional_dis(*pair) for pair in pairwise(clip)] for clip in walk_clips[::-1]
    )
    masks = [baselines.compute_consistency_mask(*flow_pair) for flow_pair in reference_flows]
    tof = [
        np.linalg.norm(a[0] - b[0], axis=2)[mask].mean()
        for a, b, mask in zip(output_flows, reference_flows, masks, strict=True)
    ]
    pairs = zip(pairwise(walk_clips[0] / 255), reference_flows, masks, strict=True)
    ewarp = [np.abs(baselines.warp_image(b, flow_pair[0]) - a)[mask].mean() for (a, b), flow_pair, mask in pairs]

    def sample_planes(planes, position, order=1):
        return np.array([map_coordinates(plane, position, order=order, mode="nearest") for plane in planes])

    positions, is_tracked = [np.indices(masks[0].shape, float)], True
    for (forward, _), mask in zip(reference_flows, masks, strict=True):
        is_tracked &= sample_planes([mask], positions[-1], 0)[0]
        positions.append(positions[-1] + sample_planes([forward[..., 1], forward[..., 0]], positions[-1]))
    high_frequency_fractions = []
    for clip in walk_clips:
        signal = np.array(
            [
                sample_planes(np.moveaxis(p / 255, 2, 0), position[:, is_tracked])
                for p, position in zip(clip, positions, strict=True)
            ]
        )
        cosines = np.cos(np.pi * np.outer(np.arange(8), np.arange(8) + 0.5) / 8) * np.c_[[0.5**0.5, *[1] * 7]]
        amplitudes = np.abs(np.tensordot(cosines, signal, 1))
        high_frequency_fractions.append(amplitudes[4:].sum() / amplitudes.sum())
    measured = measure_values(*walk_clips, "tof,ewarp,flicker_index")
    assert measured[:2] == pytest.approx([np.mean(tof), np.mean(ewarp)], rel=1e-4)
    assert measured[2] == pytest.approx(
        high_frequency_fractions[0] - high_frequency_fractions[1], abs=1e-4 * high_frequency_fractions[1]
    )


def test_flicker_index_separates_high_and_low_frequencies():
    clip = footage.make_scene(16)
    fast, slow = (
        measure_values(
            footage.quantize_to_uint8(clip / 255 * (1 + 0.03 * wave[:, None, None, None])), clip, "flicker_index"
        )[0]
        for wave in (np.cos(np.arange(16) * np.pi), np.cos(np.arange(16) * np.pi / 8))
    )
    assert fast > 0.02 > 0.003 > abs(slow)


def test_the_alexnet_metrics_equal_the_lpips_package(clips, substitute_weights):
    package = stock.build_lpips("alex")
    substitute_weights(catalog.ALEXNET, package.net.state_dict())
    output, reference = (footage.to_tensor(clip) * 2 - 1 for clip in clips)

    def compute_tlp(*tensors):
        return (package(tensors[0][:-1], tensors[0][1:]) - package(tensors[1][:-1], tensors[1][1:])).abs().mean().item()

    rows, columns = baselines.get_tecogan_crop(*output.shape[2:])
    expected = [
        package(output, reference).mean().item(),
        100 * compute_tlp(*(clip[2:-2, :, rows, columns] for clip in (output, reference))),
        1000 * compute_tlp(output, reference),
    ]
    assert measure_values(*clips, "lpips@alex,tlp@tecogan,tlp@stablevsr") == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("flow", ["dis", "raft-small"])
def test_the_raft_metrics_equal_torchvision(data, substitute_weights, flow):
    if flow == "dis":
        raft = optical_flow.raft_large().eval().requires_grad_(False)
        raft.update_block.flow_head.conv2.weight *= 0.05  # Keeps some pixels forward-backward consistent.
        raft.update_block.flow_head.conv2.bias *= 0.05
        for weights in (catalog.RAFT_LARGE, catalog.RAFT_THINGS):
            substitute_weights(weights, raft.state_dict())
    else:
        raft = optical_flow.raft_small().eval().requires_grad_(False)
        checkpoint_tensors = footage.load_trusted_checkpoint(catalog.RAFT_SMALL.find_local_copy()).values()
        raft.load_state_dict(dict(zip(raft.state_dict(), checkpoint_tensors, strict=True)))

    def estimate_flow(first, second, update_count):
        return raft(first[None] * 2 - 1, second[None] * 2 - 1, update_count)[-1][0].permute(1, 2, 0).numpy()

    large = footage.load_excerpt("blackswan", frame_count=2, crop=(256, 256))
    halved = functional.interpolate(footage.to_tensor(large), scale_factor=0.5, mode="bilinear")
    flow_pair = estimate_flow(*halved, 20), estimate_flow(*halved.flip(0), 20)
    ewarp = 3000 * baselines.compute_ewarp_lai(*[halved.permute(0, 2, 3, 1).numpy() * 255] * 2, lambda *_: flow_pair)
    assert measure_values(large, None, "ewarp@evalcrafter", flow=flow) == pytest.approx([ewarp], rel=1e-4)

    clips = footage.add_noise(large[:, :128, :128]), large[:, :128, :128]
    output_flow, reference_flow = (estimate_flow(*footage.to_tensor(clip).flip(0), 12) for clip in clips)
    assert measure_values(*clips, "tof@stablevsr", flow=flow) == pytest.approx(
        [10 * np.abs(output_flow - reference_flow).mean()], rel=1e-4
    )


def test_tlp_is_alias_of_wlpips():
    tlp, wlpips = measure_values(footage.make_scene(3), None, "tlp,wlpips")
    assert tlp == wlpips > 0


def test_second_candidate_reuses_cached_reference_flow(letterboxed_clips, monkeypatch):
    output, reference = letterboxed_clips
    names, second_output = "tof@tecogan,ewarp@lai", footage.blur_clip(output, 0.5)
    expected = measure_values(second_output, reference, names, cache=False)
    measure_values(output, reference, names)
    calls, farneback = [], cv2.calcOpticalFlowFarneback
    monkeypatch.setattr(cv2, "calcOpticalFlowFarneback", lambda *a, **k: calls.append(1) or farneback(*a, **k))
    monkeypatch.setattr("flickerlab.flow.dis.Dis.estimate_flow", pytest.fail)
    assert measure_values(second_output, reference, names) == expected
    assert len(calls) == len(second_output) - 5
