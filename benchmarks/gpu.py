"""Checks and times the whole GPU path in one run, with no network: python -m benchmarks.gpu

Its exit status is 1 if a check fails. `--device cpu --width 96 --frames 3` rehearses it without a GPU.
"""

import argparse
import itertools
import os
import sys
import tempfile
import time
import traceback
import zlib
from functools import cached_property, partial
from pathlib import Path

import av
import cv2
import numpy as np
import safetensors.numpy
import torch
from av.codec.hwaccel import HWAccel, hwdevices_available

import flickerlab
from benchmarks import raft
from benchmarks.timing import get_peak_memory_gb, run_in_subprocess
from flickerlab.features.color import DecodedImage
from flickerlab.features.flow import FlowField
from flickerlab.features.frame_view import FrameView, read_tensor
from flickerlab.features.lpips import compute_lpips_terms, sum_warped_distances
from flickerlab.flow.dis import Dis
from flickerlab.networks import catalog
from flickerlab.networks.correlation import TorchCorrelation
from flickerlab.networks.device import lock_device, run_and_download, select_device
from flickerlab.networks.lpips import HALF_TOLERANCE, Lpips, load_weights
from flickerlab.networks.vgg import TorchBackbone
from flickerlab.ops.image import get_bounds
from flickerlab.video.color import Tags
from flickerlab.video.decoded import read_view, to_frame
from flickerlab.video.read import open_clip
from tests import footage

CPU = torch.device("cpu")
SECTIONS = ("kernels", "precision", "features", "flow", "i3d", "full_run", "decoding")
MAX_SECONDS, MAX_GB = 15, 8


class GpuBenchmark:
    def __init__(self, device, width, frames, directory):
        self.device, self.width, self.frames, self.directory = device, width, frames, directory
        self.on_gpu = device.type == "cuda"
        self.failure_count = 0

    def expect_at_most(self, label, value, limit):
        passed = bool(value <= limit)
        self.failure_count += not passed
        print(f"{'ok' if passed else 'FAILED':7}{label}: {value:.3g} (at most {limit:g})", flush=True)

    def time_on_gpu(self, label, function, repeats=3):
        """On a CPU the kernels are interpreted, so their times are not reported."""
        if self.on_gpu:
            with lock_device(self.device), torch.inference_mode():
                function()
                torch.cuda.synchronize(), torch.cuda.empty_cache(), torch.cuda.reset_peak_memory_stats()
                started = time.perf_counter()
                for _ in range(repeats):
                    function()
                torch.cuda.synchronize()
                seconds = (time.perf_counter() - started) / repeats
                print_note(f"{label}: {seconds * 1000:.1f} ms, {torch.cuda.max_memory_allocated() / 1e9:.2f} GB")

    def make_lpips(self, backend, dtype):
        blocks, channel_weights, hashes = self.weights
        return Lpips(backend(blocks, channel_weights, self.device, dtype), hashes)

    @cached_property
    def weights(self):
        return load_weights()

    @cached_property
    def files(self):
        """An output and its reference."""
        reference = load_clip("bbb" if self.width > 848 else "blackswan", self.frames, self.width, start=20)
        return [footage.save_clip(self.directory / f"{crf}.mp4", reference, crf) for crf in (28, 10)]

    def check_kernels(self):
        from flickerlab.networks.correlation_gpu import TritonCorrelation
        from flickerlab.networks.vgg_gpu import TritonBackbone

        torch.manual_seed(0)
        small = torch.rand(2, 3, *((301, 223) if self.on_gpu else (19, 37)))
        large = torch.rand(2, 3, self.width * 9 // 16, self.width, device=self.device)
        for dtype in (torch.float32, torch.float16):
            maps = []
            for backend in (TorchBackbone, TritonBackbone):
                lpips = self.make_lpips(backend, dtype)
                self.time_on_gpu(
                    f"LPIPS of a whole pair, {backend.__name__}, {dtype}", partial(lpips.compute_maps, *large)
                )
                lpips.backbone.tile_sides = (small.shape[3] * 2 // 3,) * 5
                with lock_device(self.device):
                    maps.append(torch.cat([layer.flatten() for layer in lpips.compute_maps(*small)]))
            self.expect_at_most(f"fused distance against torch, {dtype}", (maps[0] - maps[1]).abs().max().item(), 1e-6)

        cells = (135, 240) if self.on_gpu else (1, 4)
        for channels, radius in ((256, 4), (128, 3)):
            first = torch.randn(1, channels, *cells, device=self.device)
            second = torch.randn(1, channels, 17 + cells[0], 21 + cells[1], device=self.device)
            positions = torch.rand(1, 2, *cells, device=self.device) * (cells[1] + 30) - 5
            positions[0, :, 0, 0] = 1e12

            def sample_windows(backend, first=first, second=second, radius=radius, positions=positions):
                return backend(first, second, levels=4, radius=radius).sample_windows(positions)

            with lock_device(self.device):
                error = (sample_windows(TritonCorrelation) - sample_windows(TorchCorrelation)).abs().max().item()
            self.expect_at_most(f"fused lookup against torch, radius {radius}", error, 1e-4)
            for backend in (TorchCorrelation, TritonCorrelation):
                self.time_on_gpu(f"one lookup at 1080p, {backend.__name__}", partial(sample_windows, backend))

    def check_precision(self):
        """The device's route in half precision, against the CPU's own in float32."""
        on_cpu = Lpips.load(CPU)
        if self.on_gpu:
            full = Lpips.load(self.device)
            half = full.half or full
            fused = type(half.backbone).__name__ == "TritonBackbone"
            self.expect_at_most("fast paths rejected at loading", (half is full) + (not fused), 0)
        else:
            full, half = (self.make_lpips(TorchBackbone, dtype) for dtype in (torch.float32, torch.float16))
        side = min(self.width // 2, 512)
        for name in ("blackswan", "dog", "ferris", "street", "old_film")[: self.frames - 2]:
            truth = load_clip(name, 2, side, crop=True)
            clips = footage.add_noise(footage.blur_clip(truth, 0.8), 0.01), truth
            output, truth = (make_views(frames, CPU) for frames in clips)
            flow = FlowField.estimate_between(*truth, Dis())
            errors = [
                self.score_pair(half, frames, flow, self.device) - self.score_pair(on_cpu, frames, flow, CPU)
                for frames in clips
            ]
            self.expect_at_most(f"{name}: wlpips in half precision", max(map(abs, errors)), HALF_TOLERANCE)
            self.expect_at_most(f"{name}: wlpips_added in half precision", abs(errors[0] - errors[1]), HALF_TOLERANCE)
            expected, *actual = (
                sum(compute_lpips_terms(n, read_tensor(output[0]), read_tensor(truth[0]))) for n in (on_cpu, full, half)
            )
            self.expect_at_most(f"{name}: lpips@vgg", abs(actual[0] - expected), 1e-5)
            self.expect_at_most(
                f"{name}: lpips@vgg, were it in half precision", abs(actual[1] - expected), HALF_TOLERANCE
            )

    def score_pair(self, lpips, frames, flow, device):
        views, flow_tensors = make_views(frames, device), flow.to_tensors(device)

        def compute_wlpips():
            return torch.div(*sum_warped_distances(lpips, *views, *flow_tensors, get_bounds(views[0]))).sum()

        return run_and_download(device, partial(self.run_without_sync, compute_wlpips)).item()

    def check_features(self):
        """Every default metric and detector on the device, against the CPU."""
        reference = load_clip("dog", min(self.frames, 12), min(max(self.width, 128), 640))
        output = footage.add_noise(reference, 0.02)
        anchors = {"reference": reference, "source": footage.scale_clip(reference, 0.5)}
        for role, anchor in anchors.items():
            actual, expected = (
                flickerlab.check(output, **{role: anchor}, cache=False, device=str(device_choice))
                for device_choice in (self.device, CPU)
            )
            errors = {
                name: abs(actual.metrics[name].value - measurement.value)
                for name, measurement in expected.metrics.items()
                if measurement.value is not None
            }
            lpips_error = max(errors.pop(name) for name in list(errors) if name.startswith("wlpips"))
            self.expect_at_most(f"wLPIPS against the {role}, against the CPU", lpips_error, HALF_TOLERANCE)
            self.expect_at_most(f"other metrics against the {role}, against the CPU", max(errors.values()), 1e-3)
            self.expect_at_most(f"verdicts that differ with the {role}", actual.verdict != expected.verdict, 0)

    def run_without_sync(self, queue):
        """Raise if `queue` synchronises with the GPU."""
        if not self.on_gpu:
            return queue()
        queue()  # The first call uploads constants.
        torch.cuda.set_sync_debug_mode("error")
        try:
            return queue()
        finally:
            torch.cuda.set_sync_debug_mode("default")

    def check_flow(self):
        from flickerlab.networks.raft import MODELS, Raft

        models = {"RAFT-large, seeded": raft.make_seeded_raft()}
        if self.on_gpu and catalog.RAFT_SMALL.find_local_copy():
            small = models["RAFT-small"] = MODELS["raft-small"][0]().eval()
            stored = map(torch.tensor, catalog.RAFT_SMALL.load().tensors.values())
            small.load_state_dict(dict(zip(small.state_dict(), stored, strict=True)))
        pair = footage.to_tensor(load_clip("blackswan", 2, 128, crop=True))
        for name, model in models.items():
            estimator = Raft(model, self.device)

            def estimate_forward(estimator=estimator):
                return next(raft.iter_bidirectional_flows(estimator, pair))

            error = run_and_download(
                self.device, partial(self.run_without_sync, estimate_forward)
            ) - raft.compute_torchvision_flow(model, *pair)
            self.expect_at_most(f"{name} against torchvision on the CPU, px", error.norm(dim=0).mean().item(), 0.002)
            if self.on_gpu:
                frames = footage.to_tensor(load_clip("street", 3, 1920))
                self.time_on_gpu(
                    f"{name}, 4 flows at 1080p",
                    lambda o=estimator, f=frames: list(raft.iter_bidirectional_flows(o, f)),
                    1,
                )
                self.time_on_gpu(
                    f"{name}, 1 by torchvision",
                    partial(raft.compute_torchvision_flow, model.to(self.device), *frames[:2].to(self.device)),
                    1,
                )

    def check_i3d(self):
        if "i3d" not in catalog.CATALOG or not catalog.CATALOG["i3d"].find_local_copy():
            return print_note("skipped: I3D's weights were not found")
        from flickerlab.networks.i3d import I3D_FRAME_COUNT, I3D_SIDE_PIXELS, I3d

        frames, network = (
            list(load_clip("dog", I3D_FRAME_COUNT, I3D_SIDE_PIXELS, crop=True) / np.float32(255)),
            I3d.load(self.device),
        )
        self.expect_at_most(
            "logits against the CPU",
            np.abs(network.compute_logits(frames) - I3d.load(CPU).compute_logits(frames)).max(),
            1e-3,
        )
        started = time.perf_counter()
        network.compute_logits(frames)
        return print_note(f"one clip: {(time.perf_counter() - started) * 1000:.0f} ms")

    def check_full_run(self):
        files = self.files
        run_check = partial(time_check, *files, self.device)
        if self.on_gpu:
            torch.cuda.empty_cache()
        started = time.perf_counter()
        seconds, host_gb, device_gb = run_in_subprocess(run_check)[0] if self.on_gpu else run_check()
        print_note(
            f"{self.frames} frames, {self.width} wide, exhaustive: {time.perf_counter() - started:.1f} s with start-up"
        )
        if self.on_gpu:
            self.expect_at_most("seconds in flickerlab.check", seconds, MAX_SECONDS)
            self.expect_at_most("GB on the device", device_gb, MAX_GB)
            self.expect_at_most("GB on the host", host_gb, MAX_GB)
        limits = {"wlpips": HALF_TOLERANCE, "wlpips_added": HALF_TOLERANCE, "lpips@vgg": 1e-5}
        options = {"metrics": ",".join(limits), "frames": "0:2", "exhaustive": True, "cache": False}
        actual, expected = (
            flickerlab.measure(*files, device=str(device_choice), **options).metrics
            for device_choice in (self.device, CPU)
        )
        for name, limit in limits.items():
            self.expect_at_most(
                f"{name} of two frames, against the CPU", abs(actual[name].value - expected[name].value), limit
            )

    def check_decoding(self):
        """For information: flickerlab decodes in software, which detects corruption."""
        print_note(f"PyAV {av.__version__} offers {', '.join(hwdevices_available())}")
        other_paths = (footage.DATA_DIRECTORY / footage.CLIP_PATHS[name] for name in ("panel", "bbb", "tears"))
        for path in [self.files[1], *(path for path in other_paths if self.on_gpu and path.exists())]:
            seconds, expected = decode_frames(path, self.frames, None)
            line = f"{path.name}: software {seconds:.2f} s"
            if self.on_gpu:
                try:
                    hardware = HWAccel("cuda", str(self.device.index or 0), allow_software_fallback=False)
                    seconds, actual = decode_frames(path, self.frames, hardware)
                    line += f", NVDEC {seconds:.2f} s with {'identical' if actual == expected else 'OTHER'} pixels"
                except (av.FFmpegError, RuntimeError, ValueError) as error:
                    line += f", NVDEC fails ({error})"
            print_note(line)


def print_note(text):
    print(f"{'':7}{text}", flush=True)


def load_clip(name, count, width, *, start=0, crop=False):
    """Return real footage if available. With `crop`, a square at native scale."""
    if footage.DATA_DIRECTORY.is_dir():
        return footage.load_excerpt(name, start, count, **({"crop": (width, width)} if crop else {"width": width}))
    size = width, width if crop else width * 9 // 32 * 2
    synthetic = footage.make_scene(count, np.minimum(size, (960, 540)).tolist(), seed=len(name))
    return footage.map_frames(synthetic, lambda image: cv2.resize(image, size, interpolation=cv2.INTER_CUBIC))


def make_views(frames, device):
    return [FrameView(DecodedImage(frame, device), device) for frame in open_clip(frames).iter_frames()]


def time_check(output, reference, device):
    run = flickerlab.check  # It is imported on first use.
    started = time.perf_counter()
    run(output, reference, exhaustive=True, cache=False, device=str(device))
    device_bytes = torch.cuda.max_memory_reserved(device) if device.type == "cuda" else 0
    return time.perf_counter() - started, get_peak_memory_gb(), device_bytes / 1e9


def decode_frames(path, count, hardware):
    """Return the seconds to decode `count` frames, and the checksums and metadata of their pixels."""
    started = time.perf_counter()
    with av.open(path, hwaccel=hardware) as container:
        container.streams.video[0].codec_context.thread_type = "AUTO"
        frames = itertools.islice(container.decode(video=0), count)
        frames = [to_frame(frame, path.name, Tags(), read_view(frame, path.name), (False, False)) for frame in frames]
    seconds = time.perf_counter() - started
    return seconds, [(frame.coding, frame.view, [zlib.crc32(p.tobytes()) for p in frame.planes]) for frame in frames]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--width", type=int, default=3840)
    parser.add_argument("--frames", type=int, default=50, help="at least 3")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument(
        "--pack", type=Path, help="only write VGG16's convolutions (59 MB) here, for FLICKERLAB_WEIGHTS"
    )
    options = parser.parse_args()
    if options.pack:
        options.pack.mkdir(parents=True, exist_ok=True)
        return safetensors.numpy.save_file(catalog.VGG16.load().tensors, options.pack / "model.safetensors")
    if not catalog.VGG16.find_local_copy():
        return "VGG16's weights were not found. Export them with --pack."
    device = select_device(options.device)
    if device.type == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import, and torchvision imports Triton.
    print(torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU", f"torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as directory:
        benchmark = GpuBenchmark(device, options.width, options.frames, Path(directory))
        for section in options.only:
            print(section, flush=True)
            try:
                getattr(benchmark, f"check_{section}")()
            except Exception:  # A failed section must not stop the others.
                benchmark.failure_count += 1
                traceback.print_exc()
    print(f"{benchmark.failure_count} failed")
    return int(benchmark.failure_count > 0)


if __name__ == "__main__":
    sys.exit(main())
