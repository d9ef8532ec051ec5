"""The GPU's feature code, run without a GPU: on CPU tensors with torch forced, and on the meta device."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode

import flickerlab
import footage
from flickerlab.features.color import DecodedImage
from flickerlab.networks.lpips import Lpips, load_weights, normalize_lpips_input
from flickerlab.networks.vgg import TorchBackbone
from flickerlab.ops import primitives
from flickerlab.ops.primitives import CPU, force_torch
from flickerlab.pipeline import executor, run
from flickerlab.video.read import open_clip
from golden.cases import MODES, RUNS
from test_golden import assert_golden
from video.encoding import encode_video, to_yuv

META = torch.device("meta")
OPERATIONS = {
    "blur_box": lambda planes, size: primitives.blur_box(planes, 2 * (size[0] % 5) + 1),
    "blur_gaussian": lambda planes, size: primitives.blur_gaussian(planes, size[0] / 20),
    "dilate_planes": lambda planes, size: primitives.dilate_planes(planes, 2 * (size[0] % 4) + 1),
    "shrink": lambda planes, size: primitives.resize_planes(
        planes, tuple(np.minimum(size, planes.shape[:0:-1]).tolist())
    ),
    "enlarge": lambda planes, size: primitives.resize_planes(
        planes, tuple(np.maximum(size, planes.shape[:0:-1]).tolist())
    ),
    "compute_mean": lambda planes, size: primitives.compute_mean(planes),
    "compute_std": lambda planes, size: primitives.compute_std(planes),
    "compute_quantile": lambda planes, size: primitives.compute_quantile(planes, size[0] / 70),
}
SIZES = st.tuples(st.integers(8, 70), st.integers(8, 70))


@pytest.mark.parametrize("name", OPERATIONS)
@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(shape=SIZES, size=SIZES, is_channels_last=st.booleans())
def test_primitive_is_equal_in_opencv_and_torch(name, shape, size, is_channels_last):
    planes = torch.rand(*shape, 3, generator=torch.Generator().manual_seed(0)).permute(2, 0, 1)
    planes = planes if is_channels_last else planes.contiguous()
    expected = OPERATIONS[name](planes, size)
    with force_torch():
        torch.testing.assert_close(OPERATIONS[name](planes, size), expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("siting", ["left", "center", "topleft"])
@pytest.mark.parametrize("pixel_format", ["yuv420p", "yuv422p10le", "yuv444p"])
def test_color_from_raw_planes_equals_host_conversion(tmp_path, pixel_format, siting):
    frames = [to_yuv(frame / 255, pixel_format, "bt709") for frame in footage.make_scene(1, (66, 50))]
    path = encode_video(tmp_path / "clip.mkv", frames, "ffv1", pixel_format, options={"chroma_sample_location": siting})
    frame = next(open_clip(path).iter_frames())
    with force_torch():
        image = DecodedImage(frame, CPU)
        np.testing.assert_allclose(image.load_rgb().permute(1, 2, 0), frame.read_rgb(), atol=2e-6)
        np.testing.assert_allclose(image.load_luma(), frame.read_luma(), atol=2e-6)


@pytest.mark.parametrize(("case", "mode"), RUNS[:: len(MODES) + 1])
def test_torch_route_gives_golden_values(case, mode):
    with force_torch():
        assert_golden(case, mode)


@pytest.mark.parametrize("batch_size", [2, 5])
@pytest.mark.parametrize(("case", "mode"), [("steady", "both"), ("interpolation", "source")])
def test_golden_values_are_independent_of_batch_size(monkeypatch, case, mode, batch_size):
    monkeypatch.setattr(executor, "select_batch_size", lambda *_: batch_size)
    assert_golden(case, mode)


def test_golden_values_are_independent_of_worker_count():
    assert_golden("steady", "both", workers=2)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32, torch.bfloat16])
def test_tensor_on_the_device_is_not_uploaded(monkeypatch, dtype):
    levels = torch.from_numpy(footage.make_scene(1, (64, 48))).permute(0, 3, 1, 2)
    frame = next(open_clip(levels if dtype == torch.uint8 else (levels / 250).to(dtype)).iter_frames())
    monkeypatch.setattr("flickerlab.features.color.upload_array", pytest.fail)
    with force_torch():
        np.testing.assert_allclose(DecodedImage(frame, CPU).load_rgb().permute(1, 2, 0), frame.read_rgb(), atol=1e-6)


class ForbidHostCopies(TorchFunctionMode):
    """A blocking upload would wait for all queued work."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        assert function is not torch.Tensor.new_tensor
        assert not (function in (torch.tensor, torch.as_tensor) and (options or {}).get("device") == META)
        return function(*arguments, **options or {})


@pytest.mark.parametrize(("role", "step"), [("reference", 1), ("source", 1), ("source", 2)])
def test_device_extractors_read_nothing_back(monkeypatch, role, step):
    """A meta tensor has no values, so any read-back inside a batch raises."""
    blocks, channel_weights, hashes = load_weights()
    lpips, extracted_names = Lpips(TorchBackbone(blocks, channel_weights, META, torch.float16), hashes), set()
    normalize_lpips_input(torch.empty(3, 1, 1, device=META))  # Uploads its constants, once per process.

    class MetaRuntime(run.Runtime):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.feature_device, self.models = META, replace(self.models, lpips=lambda: lpips)

    def run_job(job, original=executor.run_job):
        extracted_names.add(job.requests[0].extractor.name)
        with ForbidHostCopies():
            return original(job)

    def download_ones(device, queue):
        results = queue()
        assert {result.device for result in results} == {META}
        return [torch.ones(result.shape, dtype=result.dtype) for result in results]

    monkeypatch.setattr(run, "Runtime", MetaRuntime)
    monkeypatch.setattr(executor, "run_job", run_job)
    monkeypatch.setattr(executor, "run_and_download_all", download_ones)
    truth = footage.make_scene(9, (96, 64))
    anchor = truth if role == "reference" else footage.scale_clip(truth, 0.5)[::step]
    result = flickerlab.check(footage.add_noise(truth), **{role: anchor}, cache=False)
    metrics = map(run.find_metric, result.metrics)
    assert extracted_names >= {extractor.name for metric in metrics for extractor in metric.extractors}
    assert {name for name in result.metrics if run.find_metric(name).extractors[0].runs_on_host} <= {"vmaf"}


def test_host_extractors_do_not_use_the_feature_device(monkeypatch):
    names = "psnr,ssim@y,lpips@vgg,tof,tof@tecogan,inconsistency,ewarp,ewarp@lai,flicker_index,flicker@vbench"
    truth = footage.make_scene(6, (96, 64))
    clips = footage.add_noise(truth), truth
    expected = flickerlab.measure(*clips, metrics=names, cache=False).metrics
    monkeypatch.setattr("flickerlab.pipeline.runtime.select_feature_device", lambda _: META)
    assert flickerlab.measure(*clips, metrics=names, cache=False).metrics == expected
