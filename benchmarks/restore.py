"""Compare `restore` with untiled, unchunked inference: python -m benchmarks.restore [tiles | chunks | memory]"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import flickerlab
from benchmarks.deflicker import read_frames
from flickerlab.restore import upscale
from flickerlab.restore.models.files import load_model, save_model
from flickerlab.restore.models.network import TemporalRestorer
from tests import footage

WEIGHTS_PATH = footage.DATA_DIRECTORY / "weights/realesr-animevideov3.pth"


def restore_in_one_pass(model, clip):
    with torch.no_grad():
        return footage.quantize_to_uint8(model.eval()(footage.to_tensor(clip)[None])[0].permute(0, 2, 3, 1).numpy())


def compute_psnr(clip, truth):
    return 10 * np.log10(255**2 / (np.square(clip.astype(np.float32) - truth).mean() + 1e-9))


def benchmark_tiles(directory):
    clip, model = footage.add_noise(footage.load_excerpt("ferris", 35, 2, width=640)), load_model(WEIGHTS_PATH)
    start_time = time.perf_counter()
    expected = np.concatenate([restore_in_one_pass(model, frame[None]) for frame in clip])
    seconds = time.perf_counter() - start_time
    for tile in (512, 256):
        summary = upscale(clip, directory / str(tile), model=model, tile=tile)
        print(
            f"Real-ESRGAN, tiles of {tile}: {compute_psnr(read_frames(directory / str(tile)), expected):.1f} dB "
            f"against whole frames, "
            f"in {sum(summary.latencies_seconds) / seconds:.2f} of their time"
        )


def train_denoiser(propagation):
    """Train a small denoiser until its output depends on neighbouring frames."""
    torch.manual_seed(0)
    model = TemporalRestorer(scale=1, propagation=propagation, channels=8, blocks=1)
    truth = footage.to_tensor(footage.load_excerpt("blackswan", 0, 7, width=160, crop=(48, 48)))[None]
    optimiser = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(100):
        optimiser.zero_grad()
        (model(truth + 0.05 * torch.randn_like(truth)) - truth).abs().mean().backward()
        optimiser.step()
    return model


def benchmark_chunks(directory):
    clip = footage.add_noise(truth := footage.load_excerpt("dog", 100, 40, width=192), 0.05)
    for propagation in ("window", "recurrent", "bidirectional"):
        expected = restore_in_one_pass(model := train_denoiser(propagation), clip)
        print(
            f"{propagation}, whole: {compute_psnr(expected, truth):.1f} dB against the truth, "
            f"from {compute_psnr(clip, truth):.1f}"
        )
        results = {
            "chunks with no context": np.concatenate([restore_in_one_pass(model, part) for part in np.split(clip, 4)])
        }
        for label, tile in (("chunks of 10", 256), ("and tiles of 160", 160)):
            upscale(clip, directory / f"{propagation}{tile}", model=model, chunk=10, tile=tile)
            results[label] = read_frames(directory / f"{propagation}{tile}")
        for label, result in results.items():
            seams = flickerlab.measure(result, expected, metrics="seam").events
            print(f"{propagation:13} {label:22} {compute_psnr(result, expected):.1f} dB, {len(seams)} seam event(s)")


def benchmark_memory(directory):
    save_model(
        TemporalRestorer(scale=2, propagation="recurrent", alignment="flow", channels=4, blocks=0), directory / "m"
    )
    clip = footage.load_excerpt("dog", 0, 30, width=160)
    peak_memory_script = (
        "import atexit; atexit.register(lambda: print(open('/proc/self/status').read())); import flickerlab.__main__"
    )
    for repeats in (1, 10):
        source = footage.save_clip(directory / "source.mkv", np.concatenate([clip, clip[::-1]] * repeats))
        for arguments in (
            ("restore", source, "--model", directory / "m", "-o", directory / "output.mkv"),
            ("deflicker", directory / "output.mkv", "--source", source, "-o", directory / "fixed.mkv"),
        ):
            process = subprocess.run(
                [sys.executable, "-c", peak_memory_script, *arguments], capture_output=True, text=True, check=True
            )
            kilobytes = int(process.stdout.split("VmHWM:")[1].split()[0])
            print(f"{arguments[0]:9} {60 * repeats:4} frames: {kilobytes / 1e3:.0f} MB at the peak", flush=True)


if __name__ == "__main__":
    parts = {"tiles": benchmark_tiles, "chunks": benchmark_chunks, "memory": benchmark_memory}
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as temporary_directory:
            parts[name](Path(temporary_directory))
