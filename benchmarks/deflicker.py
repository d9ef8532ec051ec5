"""Compare `deflicker` with FFmpeg's filters.

python -m benchmarks.deflicker [boiling [CLIP[:START]...] | colour | alone]
Requires an `ffmpeg` executable, because PyAV's wheel has no hqdn3d filter.
"""

import subprocess
import sys
import tempfile

import cv2
import numpy as np

import flickerlab
from benchmarks.verdicts import START_FRAMES
from flickerlab.ops.image import blur_gaussian
from flickerlab.restore import deflicker
from flickerlab.results.result import EVENT_KINDS
from flickerlab.video.read import open_clip
from tests import footage

CLIPS = ("ferris", "old_film", "tears", "tears:900", "panel", "bbb", "bbb:100", "walk", "odd/nasa_13013.mp4:20")
"""The parameters of `deflicker` were tuned on blackswan, dog, street and the last clip."""
FRAME_COUNT, CROP_SIZE = 12, (320, 256)
BASELINE_FILTERS = {
    "hqdn3d": lambda s: f"hqdn3d={s * 4 / 6}:{s / 2}:{s}:{s * 3 / 4}",
    "hqdn3d, temporal only": lambda s: f"hqdn3d=0.01:0.01:{s}:{s}",
    "atadenoise": lambda s: "atadenoise=" + ":".join(f"{p}a={min(s / 200, 0.3)}:{p}b={s / 100}" for p in range(3)),
}
"""Filter graphs for a strength `s` in [1, 128], with parameters in the same ratios as the filter's defaults."""


def read_frames(source):
    return footage.quantize_to_uint8(np.stack([frame.read_rgb() for frame in open_clip(source).iter_frames()]))


def run_deflicker(clip, source=None):
    with tempfile.TemporaryDirectory() as directory:
        deflicker(clip, f"{directory}/fixed.mkv", source=source, warn=lambda note: None)
        return read_frames(f"{directory}/fixed.mkv")


def run_ffmpeg(clip, graph):
    raw = "-f", "rawvideo", "-pix_fmt", "rgb24"
    graph = f"scale=flags=accurate_rnd+full_chroma_int:out_range=pc,format=yuv444p,{graph}"
    command = (
        "ffmpeg",
        "-v",
        "error",
        *raw,
        "-s",
        f"{clip.shape[2]}x{clip.shape[1]}",
        "-i",
        "-",
        "-vf",
        graph,
        *raw,
        "-",
    )
    stdout = subprocess.run(command, input=clip.tobytes(), capture_output=True, check=True).stdout
    return np.frombuffer(stdout, np.uint8).reshape(clip.shape)


def compute_high_pass(clip):
    return np.array([luma - blur_gaussian(luma, 1.5) for luma in clip @ np.array([0.2126, 0.7152, 0.0722], np.float32)])


def compute_sharpness(clip):
    """Approximate the `detail` metric, fast enough for a bisection search."""
    return compute_high_pass(clip).std()


def filter_to_sharpness(clip, graph, target_sharpness):
    """Filter `clip` at the strength, found by bisection, whose output has `target_sharpness`."""
    min_strength, max_strength = 1, 128
    for _ in range(7):
        filtered = run_ffmpeg(clip, graph(strength := (min_strength * max_strength) ** 0.5))
        min_strength, max_strength = (
            (strength, max_strength) if compute_sharpness(filtered) > target_sharpness else (min_strength, strength)
        )
    return filtered


def get_added_event_kinds(result):
    return {event.kind for event in result.events if event.origin == "added"}


def benchmark_shimmer(*names):
    for name in names or CLIPS:
        film, _, start = name.partition(":")
        truth = footage.load_excerpt(film, int(start or START_FRAMES[film]), FRAME_COUNT, crop=CROP_SIZE)
        source = footage.add_noise(footage.scale_clip(truth, 0.25))
        output = footage.run_real_esrgan(source)
        clips = {"Real-ESRGAN": output, "deflicker": run_deflicker(output, source)}
        clips |= {
            filter_name: filter_to_sharpness(
                output, BASELINE_FILTERS[filter_name], compute_sharpness(clips["deflicker"])
            )
            for filter_name in BASELINE_FILTERS
        }
        clips["FFmpeg's deflicker"] = run_ffmpeg(output, "deflicker")
        before = None
        for label, clip in clips.items():
            result = flickerlab.measure(clip, truth, metrics=["wlpips_added", "detail", "psnr", *EVENT_KINDS])
            before = before or result
            added, detail, psnr = (result.metrics[key].value for key in ("wlpips_added", "detail", "psnr"))
            detail_ratio = (
                detail / before.metrics["detail"].value
                if detail
                else compute_sharpness(clip) / compute_sharpness(output)
            )
            true_detail_ratio = (compute_high_pass(clip) * compute_high_pass(truth)).sum() / (
                compute_high_pass(output) * compute_high_pass(truth)
            ).sum()
            print(
                f"{name:9} {label:22} wlpips_added {added:6.3f}, detail kept {detail_ratio:.3f}, "
                f"true detail {true_detail_ratio:.3f}, PSNR {psnr:.2f} dB, "
                f"new events: {', '.join(get_added_event_kinds(result) - get_added_event_kinds(before)) or 'none'}",
                flush=True,
            )


def measure_chroma_changes(clip, grey):
    """Return the mean frame-to-frame chroma change `(per pixel, of the frame mean)` in 8-bit levels.

    Motion is compensated with Farneback flow, which is independent of the flow that `deflicker` uses.
    """
    chroma = [cv2.cvtColor(frame.astype(np.float32), cv2.COLOR_RGB2YCrCb)[..., 1:] for frame in clip]
    grid = np.dstack(np.meshgrid(np.arange(clip.shape[2]), np.arange(clip.shape[1]))).astype(np.float32)
    pixels, means = [], []
    for t in range(len(clip) - 1):
        pair = grey[t : t + 2, ..., 0]
        forward, backward = (
            cv2.calcOpticalFlowFarneback(*pair[::step], None, 0.5, 4, 15, 3, 5, 1.2, 0) for step in (1, -1)
        )
        warped = cv2.remap(
            np.dstack([chroma[t + 1], backward]), grid + forward, None, cv2.INTER_LINEAR, borderValue=[1e3] * 4
        )
        change = (warped[..., :2] - chroma[t])[np.linalg.norm(forward + warped[..., 2:], axis=2) < 1]
        pixels.append(np.linalg.norm(change, axis=1).mean())
        means.append(np.linalg.norm(change.mean(axis=0)))
    return np.mean(pixels), np.mean(means)


def measure_severity(kind, clip, source=None):
    return flickerlab.measure(clip, source=source, metrics=kind).metrics[kind].value


def benchmark_color_flicker():
    grey, output = (
        read_frames(footage.DATA_DIRECTORY / "restored/goat_colorization" / part) for part in ("input", "processed")
    )
    clips = {"colouriser": output, "deflicker": run_deflicker(output, grey), "with no source": run_deflicker(output)}
    for label, clip in clips.items():
        pixels, means = measure_chroma_changes(clip, grey)
        print(
            f"goat {label:14} chroma change {pixels:.2f} levels per pixel, {means:.2f} of the mean; "
            f"color_flicker severity {measure_severity('color_flicker', clip, grey):.2f}"
        )


def benchmark_without_source():
    film = footage.load_excerpt("old_film", 0, 100)
    for label, clip in {
        "as it is": film,
        "deflicker": run_deflicker(film),
        "FFmpeg's": run_ffmpeg(film, "deflicker"),
    }.items():
        jitter = np.abs(np.diff(clip.mean(axis=(1, 2, 3)), 2)).mean()
        print(
            f"old film, {label:9} second difference of the mean {jitter:.2f} levels; "
            f"luminance_flicker severity {measure_severity('luminance_flicker', clip):.2f}, "
            f"and {measure_severity('luminance_flicker', clip, film):.2f} added to the film's"
        )


if __name__ == "__main__":
    parts = {"boiling": benchmark_shimmer, "colour": benchmark_color_flicker, "alone": benchmark_without_source}
    for name in sys.argv[1:2] or parts:
        parts[name](*sys.argv[2:])
