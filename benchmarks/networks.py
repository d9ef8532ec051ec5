"""Time the metrics that use AlexNet, RAFT-large (both with seeded random weights) or I3D, through the Python API."""

import os
from itertools import pairwise
from unittest import mock

import numpy as np
import torch
from torch.nn import functional
from torchvision.models.optical_flow import raft_large

import flickerlab
from benchmarks import speed, stock
from benchmarks.timing import time_call
from flickerlab.networks import catalog, i3d_layout
from flickerlab.networks.weights import LoadedWeights, Weights
from tests import footage, i3d_weights


def patch_weights(weights, module):
    substitute, load = (
        LoadedWeights({key: value.numpy() for key, value in module.state_dict().items()}, ""),
        Weights.load,
    )
    return mock.patch.object(Weights, "load", lambda self: substitute if self is weights else load(self))


def read_tensor(path):
    return (
        footage.to_tensor(np.stack([frame.to_ndarray(format="rgb24") for frame in speed.decode_frames(path)])) * 2 - 1
    )


def print_row(label, flickerlab_seconds, baseline_seconds):
    speedup = baseline_seconds / flickerlab_seconds
    print(f"| {label} | {flickerlab_seconds:.1f} s | {baseline_seconds:.1f} s | {speedup:.1f}x |", flush=True)


def benchmark_metric(name, size, frame_count, run_baseline):
    paths = speed.make_clip_files(size, frame_count)
    with torch.no_grad():
        baseline_seconds, _ = time_call(lambda: run_baseline(*(read_tensor(path).split(1) for path in paths)))
    flickerlab_seconds, _ = time_call(flickerlab.measure, *paths, metrics=name, cache=False)
    print_row(f"`{name}`, {frame_count} x {size}", flickerlab_seconds, baseline_seconds)


def benchmark_alexnet():
    package = stock.build_lpips("alex")
    with patch_weights(catalog.ALEXNET, package.net):
        for size, frame_count in (("480p", 50), ("1080p", 16)):
            benchmark_metric("lpips@alex", size, frame_count, lambda *clips: list(map(package, *clips, strict=False)))
            benchmark_metric(
                "tlp@stablevsr",
                size,
                frame_count,
                lambda *clips: [package(*pair) for c in clips for pair in pairwise(c)],
            )


def benchmark_raft():
    model = raft_large().eval()
    with patch_weights(catalog.RAFT_LARGE, model):
        benchmark_metric(
            "tof@stablevsr", "480p", 5, lambda *clips: [model(b, a) for c in clips for a, b in pairwise(c)]
        )


def run_baseline_i3d(clip, weights):
    """Run I3D layer by layer, as the common ports do: (N, 3, T, 224, 224) in [-1, 1] to logits."""

    def pad_same(x, kernel, stride):
        totals = [max(k - (n % s or s), 0) for n, k, s in zip(x.shape[2:], kernel, stride, strict=True)]
        return functional.pad(x, [side for total in totals[::-1] for side in (total // 2, total - total // 2)])

    def apply_conv_unit(name, x, stride=1):
        kernel, bias, mean, variance = (weights[f"{name}.{part}"] for part in i3d_layout.PARAMETER_NAMES)
        x = functional.conv3d(pad_same(x, kernel.shape[2:], [stride] * 3), kernel, None, stride)
        return functional.batch_norm(x, mean, variance, None, bias, eps=1e-3).relu()

    def apply_max_pool(x, kernel, stride):
        return functional.max_pool3d(pad_same(x, kernel, stride), kernel, stride)

    first, second, third = i3d_layout.STEM
    x = apply_conv_unit(
        third, apply_conv_unit(second, apply_max_pool(apply_conv_unit(first, clip, 2), (1, 3, 3), (1, 2, 2)))
    )
    pools = ((1, 3, 3), (1, 2, 2)), ((3, 3, 3), (2, 2, 2)), ((2, 2, 2), (2, 2, 2))
    for stage, pool in zip(i3d_layout.STAGES, pools, strict=True):
        x = apply_max_pool(x, *pool)
        for block in stage:
            branches = [
                apply_conv_unit(f"{block}.b{branch}b", apply_conv_unit(f"{block}.b{branch}a", x)) for branch in (1, 2)
            ]
            x = torch.cat(
                [
                    apply_conv_unit(f"{block}.b0", x),
                    *branches,
                    apply_conv_unit(f"{block}.b3b", apply_max_pool(x, (3, 3, 3), (1, 1, 1))),
                ],
                1,
            )
    logits = functional.conv3d(
        functional.avg_pool3d(x, (2, 7, 7), 1), *(weights[key] for key in i3d_layout.LOGITS_KEYS)
    )
    return logits.mean((2, 3, 4))


def benchmark_fvd():
    """Use fewer windows than FVD requires, because the time is linear in the window count."""

    def run_baseline(paths):
        for path in paths:
            resized = functional.interpolate(read_tensor(path), (224, 224), mode="bilinear")
            run_baseline_i3d(resized.unflatten(0, (-1, 16)).transpose(1, 2).contiguous(), weights)

    paths = speed.make_clip_files("480p", 64)
    with (
        mock.patch.dict(os.environ, FLICKERLAB_WEIGHTS=str(i3d_weights.prepare_weights_directory())),
        mock.patch("flickerlab.api.fvd.MIN_WINDOWS", 2),
    ):
        weights = {key: torch.tensor(value) for key, value in catalog.I3D.load().tensors.items()}
        baseline_seconds, _ = time_call(run_baseline, paths * 2)
        flickerlab_seconds, _ = time_call(flickerlab.fvd, paths, paths[::-1], cache=False)
    print_row("`fvd`, 16 windows of 480p", flickerlab_seconds, baseline_seconds)


def main():
    for part in (benchmark_alexnet, benchmark_raft, benchmark_fvd):
        part()
