import json
import urllib.request
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.linalg
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

import flickerlab
import footage
import i3d_weights
from flickerlab.metrics import fvd
from flickerlab.metrics.fvd import FVD_FAIL_LIMIT, FVD_PASS_LIMIT
from flickerlab.networks.i3d import I3d
from flickerlab.ops.frechet import compute_diagonal_distance, compute_frechet_distance, compute_split_distances
from flickerlab.video.read import open_clip


def compute_expected_distance(first, second, covariance=lambda rows: np.cov(rows.T)):
    """Compute the Fréchet distance from its definition, with a matrix square root."""
    first_covariance, second_covariance = covariance(first), covariance(second)
    covariance_term = np.trace(
        first_covariance + second_covariance - 2 * scipy.linalg.sqrtm(first_covariance @ second_covariance).real
    )
    return np.square(first.mean(0) - second.mean(0)).sum() + covariance_term


def compute_diagonal_covariance(rows):
    return np.diag(rows.var(0, ddof=1))


@pytest.fixture
def real_i3d(monkeypatch):
    monkeypatch.setenv("FLICKERLAB_WEIGHTS", str(i3d_weights.prepare_weights_directory()))
    return I3d.load(torch.device("cpu"))


@pytest.fixture
def stub_i3d(monkeypatch):
    """A fast I3D stub for tests with hundreds of forward passes: the features are 25 pixels of each frame."""

    def compute_logits(frames):
        network.calls += 1
        assert [frame.shape for frame in frames] == [(224, 224, 3)] * 16
        return np.ravel([frame[10::50, 10::50, 0] for frame in frames]) * 50

    network = SimpleNamespace(compute_logits=compute_logits, calls=0, protocol={"weights": "none"})
    monkeypatch.setattr(I3d, "load", lambda device: network)
    return network


def make_noise_clips(seed, clip_count, frame_count, max_level=256):
    return np.random.default_rng(seed).integers(max_level, size=(clip_count, frame_count, 32, 48, 3), dtype=np.uint8)


def compute_window_logits(network, clips, stride):
    resized = [functional.interpolate(footage.to_tensor(clip), (224, 224), mode="bilinear") for clip in clips]
    frames = [clip.permute(0, 2, 3, 1).numpy() for clip in resized]
    return np.array(
        [network.compute_logits(f[t : t + 16]) for f in frames for t in range(0, len(f) - 15, stride)], float
    )


def test_pretrained_i3d_reproduces_known_distance(real_i3d):
    black, white = (
        np.tile(real_i3d.compute_logits(np.full((30, 224, 224, 3), level, np.float32)), (8, 1)) for level in (0, 1)
    )
    value = compute_frechet_distance(black.astype(float), white.astype(float))
    assert value == pytest.approx(151.26, abs=0.5)
    assert value == pytest.approx(151.39244, abs=0.005)  # From the original TensorFlow implementation.


def test_i3d_logits_match_published_port(real_i3d, data):
    """The expected logits are from TATS's pytorch_i3d.py, with DeepMind's batch norm epsilon."""
    logits = real_i3d.compute_logits(footage.load_excerpt("dog", 0, 16, width=400, crop=(224, 224)) / np.float32(255))
    assert logits[[363, 378, 315]] == pytest.approx([17.151964, 16.719433, 14.281463], abs=0.01)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(0, 1000), st.integers(2, 12), st.integers(14, 40))
def test_distances_match_the_matrix_square_root(seed, column_count, row_count):
    rng = np.random.default_rng(seed)
    first, second = (
        rng.normal(1, 1, (n, column_count)) @ rng.normal(size=(column_count, column_count)) for n in (row_count, 20)
    )
    assert compute_frechet_distance(first, second) == pytest.approx(compute_expected_distance(first, second), rel=1e-4)
    assert compute_frechet_distance(first, first) == pytest.approx(0, abs=1e-9)
    assert compute_diagonal_distance(first, second) == pytest.approx(
        compute_expected_distance(first, second, compute_diagonal_covariance), rel=1e-4
    )
    split = np.arange(row_count + 20)[None] < row_count
    assert compute_split_distances(np.vstack([first, second]), split)[0] == pytest.approx(
        compute_diagonal_distance(first, second)
    )


@pytest.mark.parametrize("paired", [False, True])
def test_interval_coverage_with_correlated_windows(paired):
    rng = np.random.default_rng(0)

    def sample_clip_features():
        return rng.normal(size=(12, 1, 3)) + rng.normal(0, 0.3, (12, 10, 3))

    def sample_distance():
        references = sample_clip_features()
        return fvd.compute_set_distance(
            list(1.5 + (references + 0.3 * sample_clip_features() if paired else sample_clip_features())),
            list(references),
        )

    estimates = [sample_distance() for _ in range(150)]
    mean = np.mean([estimate.value for estimate in estimates])
    assert 0.88 <= np.mean([estimate.interval[0] <= mean <= estimate.interval[1] for estimate in estimates]) < 1


def test_sets_match_the_oracle_and_are_cached_by_content(stub_i3d, command, tmp_path):
    outputs, references = make_noise_clips(0, 2, 220), make_noise_clips(1, 2, 221, max_level=200)
    for side, clips in (("outputs", outputs), ("references", references)):
        (tmp_path / side).mkdir()
        for index, clip in enumerate(clips):
            footage.save_clip(tmp_path / side / f"{index}.mkv", clip)
    arguments = "fvd", tmp_path / "outputs", tmp_path / "references", "--stride", 1, "--json"
    exit_code, text, stderr = command(*arguments, "-")
    result = json.loads(text)
    assert (exit_code, stub_i3d.calls, result["schema"]) == (0, 822, 1)
    assert "outputs: 410 windows from 2 clips" in stderr

    (tmp_path / "outputs" / "0.mkv").rename(tmp_path / "outputs" / "0 renamed.mkv")
    assert command(*arguments, tmp_path / "fvd.json")[0] == 0
    assert json.loads((tmp_path / "fvd.json").read_text())["metrics"] == result["metrics"]
    assert "write over the input" in command(*arguments, tmp_path / "references" / "1.mkv")[2]
    assert stub_i3d.calls == 822
    expected = compute_expected_distance(
        compute_window_logits(stub_i3d, outputs, 1), compute_window_logits(stub_i3d, references, 1)
    )
    assert result["metrics"]["fvd"]["value"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("stride", [5, 16, 20])
def test_set_accepts_arrays_tensors_and_clips(stub_i3d, monkeypatch, stride):
    monkeypatch.setattr("flickerlab.api.fvd.MIN_WINDOWS", 2)
    outputs, reference = make_noise_clips(0, 3, 37), make_noise_clips(1, 1, 52)
    measured = flickerlab.fvd(
        [outputs[0], footage.to_tensor(outputs[1]), open_clip(outputs[2])], reference, stride=stride
    )
    expected = compute_frechet_distance(
        compute_window_logits(stub_i3d, outputs, stride), compute_window_logits(stub_i3d, reference, stride)
    )
    assert measured.value == pytest.approx(expected, rel=1e-4)
    assert measured.interval is None  # The between-clip variance is undefined for one reference clip.


def test_invalid_sets_are_rejected_before_inference(stub_i3d, command, tmp_path):
    sufficient_clips = [np.zeros((401 * 16, 32, 32, 1), np.uint8)]
    with pytest.raises(flickerlab.InputError, match=r"references hold 400\..*fvd@patch"):
        flickerlab.fvd(sufficient_clips, [sufficient_clips[0][1:]])
    with pytest.raises(flickerlab.InputError, match="output 1 has under 16 frames"):
        flickerlab.fvd([*sufficient_clips, sufficient_clips[0][:15]], sufficient_clips)
    for outputs, stride in ((sufficient_clips, 0), (None, 16), ("", 16)):
        with pytest.raises(flickerlab.UsageError):
            flickerlab.fvd(outputs, sufficient_clips, stride=stride)
    clip = footage.save_clip(tmp_path / "a.mkv", footage.make_scene(16))
    for arguments in (("fvd", clip, clip), ("measure", clip, "--reference", clip, "--metrics", "FVD")):
        exit_code, output, stderr = command(*arguments)
        assert (exit_code, output, stub_i3d.calls) == (2, "", 0)
        assert "fvd@patch" in stderr


def test_only_the_pinned_weights_load(real_i3d, command, monkeypatch, tmp_path):
    def raise_connection_error(*_, **__):
        raise ConnectionError("no network")

    monkeypatch.setattr(urllib.request, "urlopen", raise_connection_error)
    monkeypatch.setenv("FLICKERLAB_WEIGHTS", str(tmp_path))
    exit_code, _, stderr = command("weights", "fetch", "i3d")
    assert exit_code == 2
    assert all(
        substring in stderr for substring in ("i3d_pretrained_400.pt", "FLICKERLAB_WEIGHTS", "i3d_torchscript.pt")
    )

    path = tmp_path / "i3d_pretrained_400.pt"
    state = dict(reversed(torch.load(i3d_weights.prepare_weights_directory() / path.name).items()))
    torch.save(state, path, _use_new_zipfile_serialization=False)
    assert command("weights", "verify", "i3d")[0] == 0
    state["logits.conv3d.bias"][0] += 1e-3
    torch.save(state, path)
    assert "does not match the pinned hash" in command("weights", "verify", "i3d")[2]
    footage.write_torchscript_archive(path)
    assert "TorchScript carries code" in command("weights", "verify", "i3d")[2]


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.integers(200, 4000), st.integers(200, 2200), st.integers(1, 600))
def test_tubes_respect_shot_bounds_and_count_limits(width, height, length):
    tubes = fvd.list_tubes((width, height), length)
    assert not tubes or fvd.MIN_TUBES <= len(tubes) <= fvd.MAX_TUBES
    assert len(tubes) * 224 * 224 * 16 <= width * height * length
    for frames, box in tubes:
        assert frames in fvd.split_windows(length)
        assert 0 <= frames.start == frames.stop - 16 <= length - 16
        assert 0 <= box.x == box.right - 224 <= width - 224
        assert 0 <= box.y == box.bottom - 224 <= height - 224


def test_shot_distance_is_normalized_by_split_half_distance():
    rng = np.random.default_rng(0)
    anchor = rng.normal(0, 3, (24, 400))
    split_distance = np.mean([compute_diagonal_distance(*np.split(rng.permutation(anchor), 2)) for _ in range(50)])
    assert fvd.compute_tube_distance(anchor + 2, anchor)[0] == pytest.approx(400 * 2**2 / split_distance, rel=0.02)
    assert fvd.compute_tube_distance(anchor[:8] + 2, anchor[:8])[0] == pytest.approx(
        400 * 2**2 / split_distance, rel=0.1
    )
    assert fvd.compute_tube_distance(anchor, anchor) == (0, 0)
    constant_features = np.zeros((8, 400))
    assert fvd.compute_tube_distance(constant_features + 0.1, constant_features)[0] == pytest.approx(
        4 / fvd.MIN_SPLIT_DISTANCE
    )


def test_shots_are_scored_separately_and_short_shots_are_skipped(stub_i3d):
    lengths = (32, 12, 40)
    truth = np.concatenate([footage.make_scene(n, (448, 448), seed=seed, speed=0.3) for seed, n in enumerate(lengths)])
    output = np.concatenate([truth[:44], truth[44:] // 10 * 9])
    result = flickerlab.measure(output, truth, metrics="fvd@patch")
    same, short, changed = (shot.metrics["fvd@patch"] for shot in result.shots)
    assert (same.value, short.value) == (0, None)
    assert "too few samples" in short.reason

    def compute_tube_logits(clip):
        tube_frames = [
            clip[44:][frames.start : frames.stop, *box.slices] for frames, box in fvd.list_tubes((448, 448), 40)
        ]
        return np.array([stub_i3d.compute_logits(tube / 255) for tube in tube_frames])

    value, variance = fvd.compute_tube_distance(compute_tube_logits(output), compute_tube_logits(truth))
    assert (changed.value, changed.standard_error**2) == pytest.approx((value, variance), rel=1e-4)
    assert changed.degrees_of_freedom == pytest.approx(9)
    assert changed.interval[0] < value < changed.interval[1]
    assert result.metrics["fvd@patch"].value == pytest.approx(value * 40 / 72, rel=1e-4)


def test_real_footage_is_within_the_limit_of_its_source(real_i3d, data):
    truth = footage.load_excerpt("blackswan", 0, 18, crop=(800, 448))
    result = flickerlab.measure(truth, source=footage.scale_clip(truth, 0.25), metrics="fvd@patch")
    assert FVD_PASS_LIMIT < result.metrics["fvd@patch"].value < FVD_FAIL_LIMIT
    assert result.protocol["i3d"] == real_i3d.protocol
