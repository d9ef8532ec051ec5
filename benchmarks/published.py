"""Time the published metrics against their baseline implementations, in one run."""

import os
import tempfile
from pathlib import Path
from unittest import mock

import cv2
import numpy as np

import flickerlab
from benchmarks import baselines, command
from benchmarks.timing import time_call
from tests import footage

METRIC_NAMES = ("psnr", "ssim", "lpips@vgg", "tof@tecogan", "ewarp@lai")


def write_png_frames(directory, clip):
    directory.mkdir()
    for index, frame in enumerate(clip):
        cv2.imwrite(str(directory / f"{index:08}.png"), frame[..., ::-1])
    return directory


def read_png_frames(directory):
    return np.stack([cv2.imread(str(path))[..., ::-1] for path in sorted(directory.iterdir())])


def benchmark_metrics(temporary_directory, reference):
    outputs = [footage.scale_clip(footage.scale_clip(reference, factor), 1 / factor) for factor in (0.25, 0.5)]
    first, second, truth = (
        write_png_frames(temporary_directory / str(i), clip) for i, clip in enumerate([*outputs, reference])
    )
    print(f"{len(reference)} PNG frames of {reference.shape[2]}x{reference.shape[1]}")
    decode_seconds, clips = time_call(lambda: (read_png_frames(first), read_png_frames(truth)))
    baseline_total = decode_seconds
    baselines = {name: baselines.METRICS.get(name) or baselines.make_lpips_metric() for name in METRIC_NAMES}
    for name, baseline in baselines.items():
        baseline_seconds, expected = time_call(baseline, *clips)
        baseline_total += baseline_seconds
        array_seconds, _ = time_call(flickerlab.measure, *clips, metrics=name, cache=False)
        file_seconds, result = time_call(flickerlab.measure, first, truth, metrics=name, cache=False)
        print(
            f"  {name}: baseline {baseline_seconds:.2f} s; from arrays {baseline_seconds / array_seconds:.1f}x, "
            f"from files {(decode_seconds + baseline_seconds) / file_seconds:.1f}x; "
            f"values differ by {abs(result.metrics[name].value / expected - 1):.0e}",
            flush=True,
        )
    combined_seconds, _ = time_call(flickerlab.measure, first, truth, metrics=baselines)
    second_candidate_seconds, _ = time_call(flickerlab.measure, second, truth, metrics=baselines)
    cached_seconds, _ = time_call(flickerlab.measure, first, truth, metrics=baselines)
    command_result = command.run_flickerlab(
        "measure", first, "--reference", truth, "--metrics", ",".join(baselines), "--no-cache"
    )
    print(
        f"  all five: baseline {baseline_total:.1f} s; Python {baseline_total / combined_seconds:.1f}x, "
        f"command {baseline_total / command_result.seconds:.1f}x; "
        f"a second candidate {baseline_total / second_candidate_seconds:.1f}x, "
        f"the first from the cache {cached_seconds:.1f} s"
    )


def main():
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        mock.patch.dict(os.environ, FLICKERLAB_CACHE=temporary_directory),
    ):
        benchmark_metrics(Path(temporary_directory), footage.load_excerpt("dog", 100, 24, width=960, crop=(720, 480)))
