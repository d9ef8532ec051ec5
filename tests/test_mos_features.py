"""The inconsistency map and the MOS features, against a baseline implementation with pretrained weights."""

import tracemalloc

import numpy as np
import pytest
import torch

import flickerlab
import footage
from benchmarks import mos_baseline
from flickerlab.opinion.tig import features, fused
from flickerlab.opinion.tig.backbones import load_resnet, load_swin, normalize_image
from flickerlab.opinion.tig.coarse import CoarseBranch
from flickerlab.opinion.tig.features import ClipFeatureExtractor
from flickerlab.opinion.tig.fine import FineBranch, select_crops
from flickerlab.opinion.tig.frames import get_coarse_branch, get_fine_branch
from flickerlab.opinion.tig.manifest import open_item
from flickerlab.ops.box import Box

FEATURE_GROUPS = ["complexity", "fine", "coarse", "magnitudes"]
CPU = torch.device("cpu")


def extract_features(output, reference, groups=FEATURE_GROUPS, **options):
    (actual,) = ClipFeatureExtractor(groups, device="cpu", **options).extract([open_item(output, reference)])
    return actual


@pytest.mark.parametrize(
    ("count", "crop", "highlight"), [(3, (104, 72), True), (2, (600, 456), True), (2, (96, 96), False)]
)
def test_features_match_baseline_implementation(data, count, crop, highlight):
    reference = footage.load_excerpt("blackswan", 0, count, crop=crop)
    output = footage.add_noise(reference)
    actual, expected = (
        extract_features(output, reference, highlight=highlight),
        mos_baseline.extract_features(output, reference, highlight),
    )
    assert [actual[group].shape for group in FEATURE_GROUPS] == [(count - 1, width) for width in (1, 4096, 1536, 6)]
    for group in FEATURE_GROUPS:
        np.testing.assert_allclose(actual[group], expected[group], atol=2e-3, rtol=1e-3, err_msg=group)


def test_backbones_classify_black_swan(data):
    """Check weight loading, which the baseline implementation shares. ImageNet class 100 is the black swan."""
    image = footage.load_excerpt("blackswan", 0, 1, crop=(224, 224), width=420)[0] / np.float32(255)
    for network in (load_resnet(), load_swin()):
        assert network(normalize_image(image, CPU)).softmax(dim=1)[0, 100] > 0.7


def test_fallback_layers_match_onednn_layers(monkeypatch):
    image = footage.make_scene(1)[0] / np.float32(255)
    fine, coarse = get_fine_branch(CPU), get_coarse_branch(CPU)
    monkeypatch.setattr(fused, "has_onednn", lambda device: False)
    torch.testing.assert_close(FineBranch(CPU)([image]), fine([image]), atol=1e-3, rtol=1e-3)
    unfused = CoarseBranch(CPU)
    torch.testing.assert_close(
        unfused.compute_features(unfused.compute_tokens(image)),
        coarse.compute_features(coarse.compute_tokens(image)),
        atol=1e-3,
        rtol=0,
    )


@pytest.mark.parametrize("size", [(3840, 2160), (2000, 130), (300, 900)])
def test_crops_have_equal_size_and_are_within_frame(size):
    frame = Box(0, 0, *size)
    assert [box.clip_to(frame).size for box in select_crops(frame)] == [(min(224, size[0]), min(224, size[1]))] * 5


def test_inconsistency_metric_is_map_mean_excluding_cuts():
    reference = np.concatenate([footage.make_scene(5), footage.make_scene(5, seed=1)])
    output = footage.add_noise(reference)
    maps = [
        (mos_baseline.estimate_flow(*output[t : t + 2]) - mos_baseline.estimate_flow(*reference[t : t + 2])).norm(
            dim=-1
        )
        for t in range(9)
    ]
    values = [
        flickerlab.measure(clip, reference, metrics="inconsistency").metrics["inconsistency"].value
        for clip in (output, reference)
    ]
    assert values == pytest.approx([float(torch.stack(maps[:4] + maps[5:]).mean()), 0])
    assert len(extract_features(output, reference, ["complexity"])["complexity"]) == 8


def test_features_are_cached_by_content_and_protocol(tmp_path, monkeypatch):
    reference = footage.make_scene(2)
    output, other = (footage.save_clip(tmp_path / f"{n}.mkv", footage.add_noise(reference, seed=n)) for n in (0, 1))
    first = extract_features(output, reference, ["fine"])["fine"]
    assert not np.allclose(extract_features(output, reference, ["fine"], highlight=False)["fine"], first)
    renamed = output.rename(tmp_path / "renamed.mkv")
    assert not np.allclose(extract_features(other.rename(output), reference, ["fine"])["fine"], first)
    monkeypatch.setattr(features, "align_inputs", None)
    assert np.array_equal(extract_features(renamed, reference, ["fine"])["fine"], first)


def test_memory_does_not_grow_with_length(tmp_path):
    def reset_peak_after_alignment(stage, done, total):
        if not done:  # Exclude alignment, whose thumbnail window is about as long as this clip.
            tracemalloc.reset_peak()

    reference, peaks = footage.make_scene(60, (192, 128)), []
    for count in (12, 60):
        files = [
            footage.save_clip(tmp_path / f"{n}.mkv", clip)
            for n, clip in enumerate((footage.add_noise(reference[:count]), reference[:count]))
        ]
        tracemalloc.start()
        extract_features(*files, ["complexity", "magnitudes"], cache=False, progress=reset_peak_after_alignment)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    # Retaining one more 8-bit clip would add 3.5 MB.
    assert peaks[1] < peaks[0] + 2.5e6


def test_frame_count_outside_limits_is_rejected(monkeypatch):
    clip = footage.make_scene(5)
    with pytest.raises(flickerlab.InputError, match="at least two"):
        extract_features(clip[:1], clip[:1])
    monkeypatch.setattr(features, "MAX_FRAMES", 4)
    with pytest.raises(flickerlab.InputError, match="over 4 frames"):
        extract_features(clip, clip)
