"""Time each metric and a complete `check` against a baseline in the same run, for the tables in docs/benchmarks.md."""

import functools
import importlib.util
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import av
import cv2
import numpy as np

import flickerlab
from benchmarks import baselines, command, stock
from benchmarks.timing import run_in_subprocess, time_call
from tests import footage

BASELINE_PAIR_COUNT = 16
SIZES = {"256x256": (256, 256), "480p": (848, 480), "1080p": (1920, 1080), "4K": (3840, 2160)}
_TEMPORARY_DIRECTORY = tempfile.TemporaryDirectory()


@functools.cache
def make_clip_files(size, frame_count):
    """Encode one real scene at `size`, looped forwards and backwards: the output at CRF 20, the reference at CRF 10."""
    scene = footage.load_excerpt("street", frame_count=min(frame_count, 50))
    order = [*range(len(scene)), *range(len(scene) - 2, 0, -1)]

    def iter_frames():
        for index in range(frame_count):
            frame = scene[order[index % len(order)]]
            if size == "256x256":
                yield frame[400:656, 800:1056]
            else:
                yield cv2.resize(frame, SIZES[size], interpolation=cv2.INTER_CUBIC if size == "4K" else cv2.INTER_AREA)

    return [
        footage.save_clip(Path(_TEMPORARY_DIRECTORY.name) / f"{size}-{frame_count}-{crf}.mp4", iter_frames(), crf)
        for crf in (20, 10)
    ]


def decode_frames(path):
    with av.open(str(path)) as container:
        return list(container.decode(video=0))


def time_baseline_metric(name, paths):
    """Return the baseline's time in seconds, including decoding but excluding imports and weight loading."""
    if name == "vmaf":
        return time_call(lambda: baselines.run_libvmaf(*map(decode_frames, paths)))[0]
    baseline = baselines.make_lpips_metric() if name == "lpips@vgg" else baselines.METRICS[name]
    return time_call(
        lambda: baseline(*(np.stack([f.to_ndarray(format="rgb24") for f in decode_frames(p)]) for p in paths))
    )[0]


def time_baseline_wlpips(path):
    frames = np.stack([frame.to_ndarray(format="rgb24") for frame in decode_frames(path)[:2]])
    return time_call(stock.BaselineWarpedLpips(), *footage.to_tensor(frames).split(1))[0]


def time_flickerlab(subcommand, paths, metrics=()):
    metric_options = ["--metrics", metrics] if metrics else []
    command_result = command.run_flickerlab(
        subcommand, paths[0], "--reference", paths[1], *metric_options, "--no-cache"
    )
    assert command_result.result, command_result.errors
    return command_result, time_call(getattr(flickerlab, subcommand), *paths, metrics=metrics, cache=False)[0]


def print_row(label, command_result, api_seconds, baseline=None):
    times = [
        f"{seconds:.1f} s" + (f" ({baseline[0] / seconds:.1f}x)" if baseline else "")
        for seconds in (command_result.seconds, api_seconds)
    ]
    baseline_cell = f"{baseline[0]:.1f} s, {baseline[1]:.1f} GB" if baseline else ""
    print(f"| {label} | {baseline_cell} | {' | '.join(times)} | {command_result.peak_gb:.1f} GB |", flush=True)


def benchmark_metrics():
    with_baselines = ("psnr", "ssim", "tof@tecogan", "ewarp@lai", "flicker@vbench", "vmaf")
    for name in (*with_baselines, "tof", "ewarp", "flicker_index", "inconsistency"):
        for size, frame_count in (("480p", 50), ("1080p", 16), ("4K", 8)):
            paths = make_clip_files(size, frame_count)
            # The baseline warping error estimates flow at full resolution, so it is comparable only up to 480p.
            has_baseline = name in with_baselines and (name != "ewarp@lai" or size == "480p")
            baseline = run_in_subprocess(time_baseline_metric, name, paths) if has_baseline else None
            print_row(f"`{name}` | {frame_count} x {size}", *time_flickerlab("measure", paths, name), baseline)


def benchmark_lpips():
    for size, frame_count in (("256x256", 60), ("480p", 8), ("1080p", 3), ("4K", 1)):
        paths = make_clip_files(size, frame_count)
        baseline = (
            run_in_subprocess(time_baseline_metric, "lpips@vgg", paths) if size != "4K" else None
        )  # 4K needs about 25 GB.
        print_row(f"`lpips@vgg` | {frame_count} x {size}", *time_flickerlab("measure", paths, "lpips@vgg"), baseline)


def benchmark_check():
    for size in ("480p", "1080p", "4K"):
        paths = make_clip_files(size, 50)
        command_result, api_seconds = time_flickerlab("check", paths)
        pair = run_in_subprocess(time_baseline_wlpips, paths[0]) if size != "4K" else None  # 4K needs about 89 GB.
        print_row(
            f"`check` | 50 x {size}", command_result, api_seconds, pair and (BASELINE_PAIR_COUNT * pair[0], pair[1])
        )
        if size == "1080p" and importlib.util.find_spec("pycvvdp"):
            print_row(
                "`check` against ColorVideoVDP | 50 x 1080p",
                command_result,
                api_seconds,
                run_in_subprocess(time_color_video_vdp, paths),
            )


def time_color_video_vdp(paths):
    import pycvvdp

    metric = pycvvdp.cvvdp(display_name="standard_fhd", quiet=True)
    clips = (np.stack([frame.to_ndarray(format="rgb24") for frame in decode_frames(path)]) for path in paths)
    return time_call(lambda: metric.predict(*clips, dim_order="FHWC", frames_per_second=25))[0]


def benchmark_clip_length():
    short, long = (
        command.run_flickerlab("check", paths[0], "--reference", paths[1], "--no-cache")
        for paths in (make_clip_files("480p", 50), make_clip_files("480p", 500))
    )
    print(f"480p check: 50 frames {short.seconds:.1f} s, 500 frames {long.seconds:.1f} s")
    print(f"Peak memory: {short.peak_gb:.2f} and {long.peak_gb:.2f} GB")


def benchmark_startup():
    def time_command(*arguments):
        return statistics.median(
            time_call(subprocess.run, arguments, check=True, capture_output=True)[0] for _ in range(5)
        )

    import_seconds, help_seconds = (
        time_command(sys.executable, "-c", "import torch"),
        time_command(command.EXECUTABLE_PATH, "--help"),
    )
    print(
        f"--help {help_seconds:.2f} s, import torch {import_seconds:.2f} s: ratio {help_seconds / import_seconds:.2f}"
    )
