"""Direct, frame-by-frame implementations of the published metrics: test oracles and speed baselines."""

import json
import tempfile
from fractions import Fraction
from itertools import pairwise
from pathlib import Path

import av
import cv2
import numpy as np
import torch
from av.filter import Graph
from torch.nn import functional


def compute_psnr(output, reference):
    errors = [np.mean((a.astype(float) - b.astype(float)) ** 2) for a, b in zip(output, reference, strict=True)]
    return np.mean(10 * np.log10(255**2 / np.array(errors)))


def compute_ssim(output, reference):
    kernel = cv2.getGaussianKernel(11, 1.5)

    def compute_local_mean(plane):
        return cv2.filter2D(plane, -1, kernel @ kernel.T)[5:-5, 5:-5]

    def compute_plane_ssim(a, b):
        mean_a, mean_b = compute_local_mean(a), compute_local_mean(b)
        squares, product = mean_a**2 + mean_b**2, mean_a * mean_b
        numerator = (2 * product + 2.55**2) * (2 * (compute_local_mean(a * b) - product) + 7.65**2)
        return np.mean(
            numerator
            / ((squares + 2.55**2) * (compute_local_mean(a * a) + compute_local_mean(b * b) - squares + 7.65**2))
        )

    frames, channels = zip(output, reference, strict=True), range(output[0].shape[2])
    return np.mean(
        [compute_plane_ssim(a[..., c].astype(float), b[..., c].astype(float)) for a, b in frames for c in channels]
    )


def get_tecogan_crop(*sides):
    crop_sizes = [max(size for size in range(0, side, 32) if size <= side - 16) for side in sides]
    return tuple(
        slice((side - size) // 2, (side - size) // 2 + size) for side, size in zip(sides, crop_sizes, strict=True)
    )


def compute_tof_tecogan(output, reference):
    def iter_flows(clip):
        greys = (cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) for image in clip[2:-2])
        return (cv2.calcOpticalFlowFarneback(*pair, None, 0.5, 3, 15, 3, 5, 1.2, 0) for pair in pairwise(greys))

    crop = get_tecogan_crop(*output[0].shape[:2])
    pairs = zip(iter_flows(output), iter_flows(reference), strict=True)
    return np.mean([np.sqrt(np.square(a - b)[crop].sum(axis=2)).mean() for a, b in pairs])


def estimate_bidirectional_dis(first, second):
    """Return `(forward, backward)` flow, equal to flickerlab's default for frames of up to 0.6 megapixels."""
    greys = [
        cv2.convertScaleAbs(cv2.transform(np.float32(p) / 255, np.array([[0.2126, 0.7152, 0.0722]])), alpha=255)
        for p in (first, second)
    ]

    def estimate_flows(patch_size):
        solver = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
        solver.setFinestScale(0), solver.setPatchSize(patch_size), solver.setPatchStride(patch_size * 3 // 8)
        return solver.calc(*greys, None), solver.calc(*greys[::-1], None)

    flow_pair = estimate_flows(8)
    return (
        flow_pair
        if compute_consistency_mask(*flow_pair).mean() >= 0.6
        else max(flow_pair, estimate_flows(16), key=lambda candidate: compute_consistency_mask(*candidate).sum())
    )


def _compute_targets(flow):
    return flow + np.indices(flow.shape[:2], np.float32)[::-1].transpose(1, 2, 0)


def warp_image(image, flow):
    grid = torch.from_numpy(_compute_targets(flow) * 2 / np.float32([flow.shape[1] - 1, flow.shape[0] - 1]) - 1)[None]
    planes = torch.from_numpy(np.float32(image)).permute(2, 0, 1)[None]
    return functional.grid_sample(planes, grid, padding_mode="border", align_corners=True)[0].permute(1, 2, 0).numpy()


def compute_consistency_mask(forward, backward):
    warped_backward, targets = warp_image(backward, forward), _compute_targets(forward)
    inside = ((targets >= -0.5) & (targets <= np.array(forward.shape[1::-1]) - 0.5)).all(axis=2)
    return inside & (
        np.square(forward + warped_backward).sum(2) < 0.01 * (forward**2 + warped_backward**2).sum(2) + 0.5
    )


def compute_ewarp_lai(output, reference, estimate_flows):
    errors = []
    for (first, second), reference_pair in zip(pairwise(output), pairwise(reference), strict=True):
        forward, backward = estimate_flows(*reference_pair)
        steps = (np.diff(forward, axis=axis, append=np.take(forward, [-1], axis)) for axis in (0, 1))
        smooth = sum(step**2 for step in steps).sum(2) <= 0.01 * (forward**2).sum(2) + 0.002
        if (mask := compute_consistency_mask(forward, backward) & smooth).any():
            errors.append(np.square((warp_image(second, forward) - first)[mask] / 255).mean(dtype=float))
    return np.mean(errors)


def run_libvmaf(output, reference, model="vmaf_v0.6.1"):
    """Return the JSON log of one libvmaf run over two sequences of PyAV frames, with FFmpeg's format conversions."""
    with tempfile.TemporaryDirectory() as directory:
        log, graph = Path(directory) / "vmaf.json", Graph()
        sources = [graph.add_buffer(template=clip[0], time_base=Fraction(1, 25)) for clip in (output, reference)]
        scorer = graph.add("libvmaf", model=f"version={model}", log_path=str(log), log_fmt="json")
        for index, source in enumerate(sources):
            source.link_to(scorer, 0, index)
        scorer.link_to(graph.add("buffersink"))
        graph.configure()
        for time, frames in enumerate(zip(output, reference, strict=True)):
            for source, frame in zip(sources, frames, strict=True):
                frame.pts, frame.time_base = time, Fraction(1, 25)
                source.push(frame)
        graph.push(None)
        for _ in output:
            graph.pull()
        del graph, sources, source, scorer  # The log is written when the graph is freed.
        return json.loads(log.read_text())


def to_av_frames(clip):
    return [av.VideoFrame.from_ndarray(np.ascontiguousarray(image), "rgb24") for image in clip]


def compute_vbench_flicker(output, _):
    return 1 - np.mean([np.mean(cv2.absdiff(np.float32(a), np.float32(b))) for a, b in pairwise(output)]) / 255


def make_lpips_metric():
    from benchmarks import stock

    package = stock.load_lpips_vgg()

    def to_tensor(image):
        return torch.tensor(image[None].copy()).permute(0, 3, 1, 2) / 255  # Channels-last is its fastest layout.

    def compute_lpips(output, reference):
        return np.mean(
            [package(to_tensor(a), to_tensor(b), normalize=True).item() for a, b in zip(output, reference, strict=True)]
        )

    return compute_lpips


METRICS = {
    "psnr": compute_psnr,
    "ssim": compute_ssim,
    "tof@tecogan": compute_tof_tecogan,
    # Published implementations use FlowNet2 or RAFT, which are much slower than the DIS flow used here.
    "ewarp@lai": lambda *clips: compute_ewarp_lai(*clips, estimate_bidirectional_dis),
    "flicker@vbench": compute_vbench_flicker,
}
