import cv2
import numpy as np
import pytest
import torch
from torch.nn import functional
from torchvision.models import optical_flow

import flickerlab
import footage
from flickerlab.features.extractor import FeatureTable
from flickerlab.metrics import classic, wlpips
from flickerlab.metrics.base import TileSample
from flickerlab.networks import catalog
from flickerlab.ops.box import Box
from flickerlab.pipeline import sampling

WLPIPS_METRICS = ["wlpips", "wlpips_floor", "wlpips_added", "coverage"]


def warp_image(image, flow):
    rows, columns = np.mgrid[: flow.shape[0], : flow.shape[1]].astype(np.float32)
    return cv2.remap(image, columns + flow[..., 0], rows + flow[..., 1], cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE)


def as_batch(image):
    return torch.tensor(image).permute(2, 0, 1)[None]


def test_wlpips_matches_direct_implementation_on_real_frames(data, lpips_package):
    """The oracle combines OpenCV's flow and warp with the `lpips` package's distance maps, as documented."""
    reference = footage.load_excerpt("dog", 40, 3, crop=(177, 131))
    output = footage.add_noise(reference, 0.01)
    solver = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    solver.setFinestScale(0)
    grey = np.rint(reference @ [0.2126, 0.7152, 0.0722]).astype(np.uint8)
    maps, sums, coverage = [], np.zeros((2, 2, 5)), []
    hooks = [
        layer.register_forward_hook(lambda *hook_arguments: maps.append(hook_arguments[2]))
        for layer in lpips_package.layers
    ]
    for time in range(2):
        forward, backward = solver.calc(grey[time], grey[time + 1], None), solver.calc(grey[time + 1], grey[time], None)
        warped_backward = warp_image(backward, forward)
        target = forward + np.dstack(np.meshgrid(np.arange(177), np.arange(131)))
        valid = (
            np.square(forward + warped_backward).sum(2)
            < 0.01 * (np.square(forward) + np.square(warped_backward)).sum(2) + 0.5
        )
        valid &= ((target >= -0.5) & (target <= [176.5, 130.5])).all(axis=2)
        coverage.append(valid.mean())
        for clip_index, clip in enumerate(np.float32([output, reference]) / 255):
            lpips_package(as_batch(clip[time]), as_batch(warp_image(clip[time + 1], forward)))
            for layer, distance in enumerate(maps[-5:]):
                weight = functional.avg_pool2d(torch.tensor(valid)[None].float(), 2**layer)
                sums[clip_index, :, layer] += (distance * weight).sum().item(), weight.sum().item()
    for hook in hooks:
        hook.remove()
    output_score, reference_score = (sums[:, 0] / sums[:, 1]).sum(axis=1)

    metrics = flickerlab.measure(output, reference, metrics=WLPIPS_METRICS, exhaustive=True).metrics
    assert [metrics[name].value for name in WLPIPS_METRICS] == pytest.approx(
        [output_score, reference_score, output_score - reference_score, np.mean(coverage)], abs=5e-4
    )
    assert sum(metrics["wlpips"].layers.values()) == pytest.approx(metrics["wlpips"].value)


@pytest.mark.parametrize("role", ["reference", "source"])
def test_tiled_scores_equal_full_frame_scores(monkeypatch, role):
    truth = footage.make_scene(3, (260, 68))
    anchor = {role: truth if role == "reference" else footage.add_noise(footage.scale_clip(truth, 0.5))}
    full_frame = flickerlab.measure(footage.add_noise(truth), **anchor, metrics=WLPIPS_METRICS, exhaustive=True).metrics
    monkeypatch.setattr(sampling, "TILE_SIDE", 40)

    def select_all_tiles(pairs, clip_pairs, frame, level, seed):
        return [sampling.SampledTile(int(pair), tile, 1) for pair in pairs for tile in sampling.list_tiles(frame)]

    monkeypatch.setattr(sampling, "sample_tiles", select_all_tiles)
    tiled = flickerlab.measure(footage.add_noise(truth), **anchor, metrics=WLPIPS_METRICS).metrics
    assert [tiled[name].value for name in WLPIPS_METRICS] == pytest.approx(
        [full_frame[name].value for name in WLPIPS_METRICS], abs=1e-5
    )


def test_classic_matches_torchvision_raft_and_lpips_package(data, lpips_package, monkeypatch):
    monkeypatch.setattr(classic, "TILE_PIXELS", 128)
    clip = footage.load_excerpt("blackswan", frame_count=2, crop=(208, 128))
    raft = optical_flow.raft_small().eval().requires_grad_(False)
    checkpoint_tensors = footage.load_trusted_checkpoint(catalog.RAFT_SMALL.find_local_copy()).values()
    raft.load_state_dict(dict(zip(raft.state_dict(), checkpoint_tensors, strict=True)))
    first, second = footage.to_tensor(clip).split(1)
    flow = raft(first * 2 - 1, second * 2 - 1, num_flow_updates=24)[-1][0].permute(1, 2, 0).numpy()
    warped = as_batch(warp_image(np.float32(clip[1]) / 255, flow))
    expected = np.mean([lpips_package(first[..., x : x + 128], warped[..., x : x + 128]).item() for x in (0, 80)])
    result = flickerlab.measure(clip, metrics="wlpips@classic", flow="raft-small")
    assert result.metrics["wlpips@classic"].value == pytest.approx(expected, abs=1e-4)
    assert result.protocol["classic_flow"]["name"] == "raft-small"


def test_sampling_levels_are_nested_and_weights_sum_to_tile_count():
    frame, pairs = Box(0, 0, 1920, 1080), np.arange(5, 54)
    levels = [sampling.sample_tiles(pairs, 49, frame, level, (3, 0)) for level in range(4)]
    sampled_tiles = [{(unit.position, unit.box) for unit in units} for units in levels]
    assert sampled_tiles[0] < sampled_tiles[1] < sampled_tiles[2] < sampled_tiles[3]
    assert {sum(unit.weight for unit in units) for units in levels} == {49 * len(sampling.list_tiles(frame))}
    assert sum(tile.area for tile in sampling.list_tiles(frame)) == frame.area
    assert np.histogram([unit.position for unit in levels[0]], 4, (5, 54))[0].min() >= len(levels[0]) / 8


def test_the_interval_covers_a_skewed_population():
    frame, pairs = Box(0, 0, 1280, 720), np.arange(49)
    tiles, rng = sampling.list_tiles(frame), np.random.default_rng(0)
    valid = rng.uniform(0.5, 1, (49, len(tiles)))
    score = rng.lognormal(-4, 0.5, len(tiles)) * rng.lognormal(0, 0.3, valid.shape)
    truth, covered_count = 5 * (score * valid).sum() / valid.sum(), 0

    class StubFeatureView:
        def get_samples(self, extractors):
            indices = [unit.position for unit in units], [tiles.index(unit.box) for unit in units]
            rows = np.repeat(np.c_[(score * valid)[indices], valid[indices]], 5, axis=1)
            return [
                TileSample(
                    {wlpips.OUTPUT: FeatureTable(wlpips.OUTPUT, rows)}, np.array([unit.weight for unit in units], float)
                )
            ]

    for seed in range(300):
        units = sampling.sample_tiles(pairs, 49, frame, 0, (seed, 0))
        low, high = wlpips.WLPIPS.pool(StubFeatureView()).interval
        covered_count += low <= truth <= high
    assert covered_count >= 0.93 * 300


def test_sample_is_independent_of_worker_count_limits_and_other_metrics(monkeypatch):
    for name, value in (("TILE_SIDE", 32), ("CLIP_TILES", 8)):
        monkeypatch.setattr(sampling, name, value)
    truth = footage.make_scene(10)
    output = footage.add_noise(truth, 0.01)
    check_metrics = flickerlab.check(output, truth, cache=False).metrics
    added = check_metrics["wlpips_added"]
    assert added.interval[0] < added.value < added.interval[1]
    assert added.value == pytest.approx(check_metrics["wlpips"].value - check_metrics["wlpips_floor"].value)
    assert flickerlab.measure(output, truth, metrics="wlpips_added", seed=1).metrics["wlpips_added"] != added
    monkeypatch.setattr(cv2, "getNumberOfCPUs", lambda: 1)
    assert flickerlab.check(output, truth, limits={"wlpips_added": added.value}, cache=False).metrics == check_metrics
    assert flickerlab.measure(output, truth, metrics="wlpips", cache=False).metrics["wlpips"] == check_metrics["wlpips"]
