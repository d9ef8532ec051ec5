"""Time `restore`, `deflicker`, `degrade` and the wLPIPS loss against baseline implementations."""

import subprocess
import tempfile
from pathlib import Path

import av
import cv2
import numpy as np
import spandrel
import torch

from benchmarks import command, speed, stock
from benchmarks.timing import run_in_subprocess, time_call
from flickerlab import restore
from flickerlab.ops.warp import warp_planes
from tests import footage

WEIGHTS_PATH = footage.DATA_DIRECTORY / "weights/realesr-animevideov3.pth"


def iter_frames(path):
    with av.open(str(path)) as container:
        yield from (frame.to_ndarray(format="rgb24") for frame in container.decode(video=0))


def write_frames(path, frames, codec="ffv1", pixel_format="yuv444p", **options):
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, 25, options=options, pix_fmt=pixel_format)
        for index, image in enumerate(frames):
            if not index:
                stream.cctx.height, stream.cctx.width = image.shape[:2]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(image), "rgb24")))
        container.mux(stream.encode())


def time_baseline_restore(source, output):
    """Return the seconds taken to run spandrel on untiled frames and write them as FFV1."""
    model = spandrel.ModelLoader().load_from_file(WEIGHTS_PATH).eval()

    def upscale_frame(image):
        large = model(torch.from_numpy(image).permute(2, 0, 1)[None] / 255)[0]
        return (large * 255).round().byte().permute(1, 2, 0).numpy()

    return time_call(write_frames, output, map(upscale_frame, iter_frames(source)))[0]


def run_baseline_degrade(clean, directory):
    def degrade_frame(image):
        blurred = cv2.GaussianBlur(np.float32(image), (0, 0), 2)
        small = cv2.resize(blurred, None, fx=0.25, fy=0.25, interpolation=cv2.INTER_AREA)
        noisy = (small + rng.normal(0, 5, small.shape)).round().clip(0, 255).astype(np.uint8)
        return cv2.imdecode(cv2.imencode(".jpg", noisy, [cv2.IMWRITE_JPEG_QUALITY, 70])[1], cv2.IMREAD_COLOR)

    rng = np.random.default_rng(0)
    write_frames(
        directory / "coded.mp4",
        map(degrade_frame, iter_frames(clean)),
        "libx264",
        "yuv420p",
        crf="25",
        preset="veryfast",
    )
    write_frames(directory / "plain.mkv", iter_frames(directory / "coded.mp4"))


def time_command(*arguments):
    return time_call(subprocess.run, [command.EXECUTABLE_PATH, *map(str, arguments)], check=True, capture_output=True)[
        0
    ]


def print_row(label, baseline_seconds, *flickerlab_seconds):
    print(
        f"| {label} | {baseline_seconds:.1f} s |",
        *(f"{seconds:.1f} s ({baseline_seconds / seconds:.1f}x) |" for seconds in flickerlab_seconds),
        flush=True,
    )


def benchmark_commands(directory):
    source, output, fixed = (directory / name for name in ("source.mp4", "output.mkv", "fixed.mkv"))
    for width, frame_count in ((320, 60), (640, 16)):
        footage.save_clip(source, footage.add_noise(footage.load_excerpt("dog", 100, frame_count, width=width)), crf=10)
        baseline_seconds, _ = run_in_subprocess(time_baseline_restore, source, directory / "plain.mkv")
        flickerlab_seconds = time_call(restore.upscale, source, output, model=WEIGHTS_PATH)[0]
        label = f"{frame_count} frames to {4 * width} px wide"
        print_row(
            f"`restore`, {label}",
            baseline_seconds,
            time_command("restore", source, "--model", WEIGHTS_PATH, "-o", output),
            flickerlab_seconds,
        )
        flickerlab_seconds = time_call(restore.deflicker, output, fixed, source=source)[0]
        print_row(
            f"`deflicker`, {label}",
            baseline_seconds,
            time_command("deflicker", output, "--source", source, "-o", fixed),
            flickerlab_seconds,
        )
    degradation = restore.Degradation(blur=(2, 2), noise=(0.02, 0.02), jpeg=(70, 70), crf=(25, 25))
    for size, frame_count in (("480p", 200), ("4K", 24)):
        clean = speed.make_clip_files(size, frame_count)[1]
        command_seconds = time_command(
            "degrade", clean, "-o", output, "--blur", 2, "--noise", 0.02, "--jpeg", 70, "--crf", 25
        )
        flickerlab_seconds = time_call(restore.degrade, clean, output, degradation)[0]
        print_row(
            f"`degrade`, {frame_count} x {size}",
            time_call(run_baseline_degrade, clean, directory)[0],
            command_seconds,
            flickerlab_seconds,
        )


def benchmark_loss():
    clip = footage.to_tensor(footage.load_excerpt("dog", 100, 7, crop=(256, 256))).contiguous()[None]
    flow, mask = restore.flow_and_mask(clip)
    package, warped_lpips = stock.load_lpips_vgg(), restore.WarpedLpipsLoss()

    def compute_baseline_loss(output):
        return package(output[0, :-1], warp_planes(output[0, 1:], flow[0]), normalize=True).mean()

    def time_training_step(distance):
        return min(time_call(lambda: distance(clip.clone().requires_grad_()).backward())[0] for _ in range(2))

    print_row(
        "`WarpedLpipsLoss` and its gradient, 7 x 256x256",
        time_training_step(compute_baseline_loss),
        time_training_step(lambda output: warped_lpips(output, flow, mask)),
    )


def main():
    with tempfile.TemporaryDirectory() as temporary_directory:
        benchmark_commands(Path(temporary_directory))
    benchmark_loss()
