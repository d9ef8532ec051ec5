"""The GPU path. All but the last test run without a GPU."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn import functional

from flickerlab.features.lpips import compute_lpips_terms
from flickerlab.networks.device import select_validated_backend
from flickerlab.networks.lpips import Lpips, load_weights, normalize_lpips_input, select_fastest_backend
from flickerlab.networks.vgg import TorchBackbone

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def weights():
    return load_weights()


@pytest.fixture(scope="module")
def build_lpips(weights):
    blocks, channel_weights, hashes = weights
    return lambda backend, dtype, device=CPU: Lpips(backend(blocks, channel_weights, device, dtype), hashes)


def run_benchmark(*arguments):
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "benchmarks.gpu", *arguments]
    process = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1])
    assert process.returncode == 0, process.stdout + process.stderr
    return [line for line in process.stdout.splitlines() if line.startswith("ok")]


def test_benchmark_passes_with_interpreted_kernels_and_half_precision(weights):
    passed = run_benchmark("--device", "cpu", "--width", "64", "--frames", "3")
    counts = {"fused distance": 2, "fused lookup": 2, "in half precision": 3, "torchvision": 1, "two frames": 3}
    assert {check: sum(check in line for line in passed) for check in counts} == counts


@pytest.mark.parametrize("architecture", [80, 90])
def test_kernels_compile_for_cuda(architecture, monkeypatch, tmp_path):
    triton = pytest.importorskip("triton")
    from flickerlab.networks import correlation_gpu, vgg_gpu

    target, compiled = triton.backends.compiler.GPUTarget("cuda", architecture, 32), []
    driver = SimpleNamespace(
        get_current_device=lambda: -architecture, get_current_stream=lambda _: 0, get_current_target=lambda: target
    )
    run = triton.JITFunction.run
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(triton.JITFunction, "run", lambda *a, **k: compiled.append(run(*a, **k | {"warmup": True})))
    features = torch.empty(2, 18, 22, 256).permute(0, 3, 1, 2)
    pooled = functional.max_pool2d(features, 2).half()
    vgg_gpu.TritonBackbone([], [], CPU).compute_distance_and_pool(
        features.half(), torch.empty(256), torch.empty(18, 22), pooled
    )
    correlation_gpu.TritonCorrelation(features[:1], features[1:], levels=4, radius=4).sample_windows(features[:1, :2])
    assert len(set(compiled)) == 2
    assert all(kernel.asm["cubin"] and f"sm_{architecture}" in kernel.asm["ptx"] for kernel in compiled)


def test_extreme_images_do_not_overflow_float16(weights):
    rows, columns = np.mgrid[:32, :32]
    patterns = [
        rows * 0,
        rows * 0 + 1,
        (rows + columns) % 2,
        rows // 2 % 2,
        columns // 4 % 2,
        (rows // 8 + columns // 8) % 2,
    ]
    extremes = [np.stack(planes) for p in patterns for planes in ((p, p, p), (p, 1 - p, p))]
    features, max_activation = normalize_lpips_input(torch.tensor(np.array(extremes)).float()), 0
    for block in weights[0]:
        for weight, bias in block:
            features = functional.conv2d(features, torch.tensor(weight), torch.tensor(bias), padding=1)
            features, max_activation = features.relu(), max(max_activation, features.abs().max())
        features = functional.max_pool2d(features, 2)
    assert 100 < max_activation < torch.finfo(torch.float16).max / 20


def test_half_precision_error_on_flat_colors(build_lpips, monkeypatch):
    def convolve_without_border(features, weight, bias, padding):
        """No border, so that every cell has the same error. The bias is rounded on its own, as on CUDA."""
        return torch.conv2d(functional.pad(features, (1,) * 4, mode="replicate"), weight) + bias[:, None, None]

    monkeypatch.setattr(functional, "conv2d", convolve_without_border)
    networks = [build_lpips(TorchBackbone, dtype) for dtype in (torch.float32, torch.float16)]
    torch.manual_seed(0)
    for index, step in enumerate([0.004, 0.004, 0.05, 0.05, 0.5] * 8):
        first = torch.rand(3 if index % 2 else 1, 1, 1).expand(3, 16, 16)
        second = (first + step * torch.randn(3, 1, 1)).clamp(0, 1)
        full, half = (sum(compute_lpips_terms(network, first, second)) for network in networks)
        assert half == pytest.approx(full, abs=0.002)


def test_half_precision_is_used_only_if_validated(build_lpips):
    lpips = select_fastest_backend(build_lpips, CPU)
    assert (lpips.backbone.dtype, lpips.half.backbone.dtype) == (torch.float32, torch.float16)
    assert lpips.protocol["warped_precision"] == "float16"

    class Overflowing(TorchBackbone):
        def run_block(self, block, pair, keep, distance, pooled):
            distance.fill_(np.nan if self.dtype == torch.float16 else 0.1)

    with pytest.warns(UserWarning, match="Half precision is not used"):
        lpips = select_fastest_backend(lambda _, dtype: build_lpips(Overflowing, dtype), CPU)
    assert lpips.half is None
    assert "warped_precision" not in lpips.protocol


def test_invalid_backend_falls_back():
    def select_backend(make):
        return select_validated_backend(
            "It", make, 1.0, lambda value: [torch.ones(2), torch.tensor(value)], CPU, tolerance=0.01
        )

    def raise_out_of_memory():
        raise torch.OutOfMemoryError

    assert select_backend(lambda: 1.001) == 1.001
    for make, expected_warning in ((lambda: 1.5, "off by 0.5"), (lambda: 1 / 0, "ZeroDivisionError")):
        with pytest.warns(UserWarning, match=expected_warning):
            assert select_backend(make) == 1.0
    with pytest.raises(torch.OutOfMemoryError):
        select_backend(raise_out_of_memory)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_benchmark_passes_on_gpu(weights):
    assert len(run_benchmark("--width", "640", "--frames", "4", "--only", "kernels", "precision", "features")) >= 19
