import json

import numpy as np
import pytest

import flickerlab
import footage

METRICS = "wlpips_added,psnr,tof@tecogan,vmaf,flicker_index"
TRUTH = np.concatenate([footage.make_scene(9, seed=seed) for seed in (1, 2)])
OUTPUT = footage.add_noise(TRUTH, 0.01)


def test_meter_matches_cli_for_any_chunking(command, tmp_path):
    files = (
        footage.save_clip(tmp_path / "out.mkv", OUTPUT),
        "--reference",
        footage.save_clip(tmp_path / "gt.mkv", TRUTH),
    )
    expected = json.loads(command("measure", *files, "--metrics", METRICS, "--json", "-")[1])
    meter = flickerlab.Meter(METRICS)
    for split_indices in (range(1, 18), [7, 8, 15]):
        meter.reset()
        for output, truth in zip(np.split(OUTPUT, split_indices), np.split(TRUTH, split_indices), strict=True):
            meter.update(output, truth)
        result = json.loads(meter.compute().to_json())
        assert (result["metrics"], result["shots"]) == (expected["metrics"], expected["shots"])


def test_meter_accepts_reused_tensors_and_returns_verdict():
    output, source = footage.to_tensor(OUTPUT[:4]), footage.to_tensor(footage.scale_clip(TRUTH[:4], 0.5))
    meter, buffer = flickerlab.Meter(), output[:2].clone()
    for start in (0, 2):
        meter.update(buffer.copy_(output[start : start + 2]).clone().requires_grad_(), source=source[start : start + 2])
    result, expected = meter.check(limits={"wlpips": 0}), flickerlab.check(output, source=source, limits={"wlpips": 0})
    assert (result.verdict, result.metrics) == ("fail", expected.metrics)


def test_rejected_chunk_leaves_state_unchanged():
    meter = flickerlab.Meter("psnr")
    with pytest.raises(flickerlab.UsageError, match="no frames"):
        meter.compute()
    meter.update(OUTPUT[:2], TRUTH[:2])
    with pytest.raises(flickerlab.InputError, match="reset between clips"):
        meter.update(OUTPUT[5:7], TRUTH[5:7, :48])
    with pytest.raises(flickerlab.UsageError, match="same clips"):
        meter.update(OUTPUT[2:4])
    meter.update(OUTPUT[2:3], TRUTH[2:3])
    assert meter.compute().metrics == flickerlab.measure(OUTPUT[:3], TRUTH[:3], metrics="psnr").metrics


def test_constructor_rejects_unknown_metric():
    with pytest.raises(flickerlab.UsageError, match="psnr"):
        flickerlab.Meter("psnrr")
