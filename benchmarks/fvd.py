"""Score acceptable and defective outputs of real footage with `fvd@patch`: python -m benchmarks.fvd [CLIP...]

The logits are stored in the cache directory, so a second run needs no inference.
"""

import functools
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

from flickerlab.metrics import fvd
from flickerlab.metrics.fvd import FVD_FAIL_LIMIT, FVD_PASS_LIMIT
from flickerlab.networks.i3d import I3d
from flickerlab.ops.image import resize_image
from flickerlab.ops.statistics import compute_margin
from flickerlab.storage import get_cache_directory, open_atomic_output
from flickerlab.video.read import open_clip
from tests import footage

TUNING_START_FRAMES = {"blackswan": 10, "dog": 150, "tears": 240}
HELD_OUT_START_FRAMES = {"ferris": 16, "street": 10, "old_film": 50, "bbb": 300}
FRAME_COUNT, CROP_SIZE = 32, (672, 448)


@functools.cache
def load_i3d():
    return I3d.load(torch.device("cpu"))


@functools.lru_cache(maxsize=1)
def load_reference(name):
    return footage.load_excerpt(
        name,
        (TUNING_START_FRAMES | HELD_OUT_START_FRAMES)[name],
        FRAME_COUNT,
        crop=CROP_SIZE,
        width=960 if name == "bbb" else None,
    )


def encode_and_decode(clip):
    with tempfile.TemporaryDirectory() as directory:
        path = footage.save_clip(Path(directory) / "clip.mkv", clip, crf=18)
        return np.stack([footage.quantize_to_uint8(frame.read_rgb()) for frame in open_clip(path).iter_frames()])


def add_flicker(clip, amplitude):
    gains = 1 + amplitude * np.random.default_rng(0).choice([-1, 1], len(clip))
    return footage.quantize_to_uint8(clip * (gains / 255).astype(np.float32)[:, None, None, None])


TRANSFORMS = {
    "truth": lambda clip: clip,
    "source": lambda clip: footage.scale_clip(clip, 0.25),
    "noisy source": lambda clip: footage.add_noise(footage.scale_clip(clip, 0.25)),
    "CRF 18": encode_and_decode,
    "Real-ESRGAN": lambda clip: footage.run_real_esrgan(TRANSFORMS["source"](clip)),
    "boiling": lambda clip: footage.run_real_esrgan(TRANSFORMS["noisy source"](clip)),
    "10% flicker": lambda clip: add_flicker(clip, 0.1),
    "shuffled": lambda clip: np.random.default_rng(0).permutation(clip),
    "frozen": footage.freeze_clip,
    "black": np.zeros_like,
}
ACCEPTABLE_PAIRS = [
    ("truth", "truth"),
    ("CRF 18", "truth"),
    ("truth", "source"),
    ("truth", "noisy source"),
    ("Real-ESRGAN", "truth"),
    ("Real-ESRGAN", "source"),
]
DEFECTIVE_PAIRS = [
    ("boiling", "truth"),
    ("boiling", "noisy source"),
    ("10% flicker", "truth"),
    ("shuffled", "truth"),
    ("frozen", "truth"),
    ("black", "truth"),
]


def compute_logits(name, transform_name, seeds=(0,)):
    """Return the I3D logits, with one row per tube per seed."""
    path = get_cache_directory() / "benchmark-fvd-1" / f"{name} {transform_name} {seeds}.npy"
    if not path.exists():
        clip, size = TRANSFORMS[transform_name](load_reference(name)), load_reference(name).shape[2:0:-1]
        frames = [resize_image(frame / np.float32(255), size).clip(0, 1) for frame in clip]
        tubes = [tube for seed in seeds for tube in fvd.list_tubes(size, FRAME_COUNT, seed)]
        with open_atomic_output(path) as temporary_path:
            np.save(
                temporary_path,
                [load_i3d().compute_logits([frames[t][box.slices] for t in times]) for times, box in tubes],
            )
    return np.load(path).astype(float)


def compute_distance(output, anchor):
    """Return the distance and the half-width of its 95% confidence interval."""
    value, variance = fvd.compute_tube_distance(output, anchor)
    return value, compute_margin(variance**0.5, len(anchor) - 1, 0.025)


def measure_coverage(name, tube_count, resample_count=200):
    """Report how often the interval of `tube_count` tubes, resampled from six seeds, contains the resampling mean."""
    output, anchor = (compute_logits(name, transform_name, tuple(range(6))) for transform_name in ("truth", "source"))
    resamples = np.random.default_rng(0).integers(len(anchor), size=(resample_count, tube_count))
    values, half_widths = np.array([compute_distance(output[rows], anchor[rows]) for rows in resamples]).T
    coverage_fraction = np.mean(abs(values - values.mean()) <= half_widths)
    return f"mean {values.mean():.2f}, median half-width {np.median(half_widths):.2f}, coverage {coverage_fraction:.0%}"


def main():
    names = sys.argv[1:] or [*TUNING_START_FRAMES, *HELD_OUT_START_FRAMES]
    for name in names:
        for output, anchor in ACCEPTABLE_PAIRS + DEFECTIVE_PAIRS:
            value, half_width = compute_distance(compute_logits(name, output), compute_logits(name, anchor))
            decision = "close" if value + half_width < FVD_PASS_LIMIT else "cannot tell"
            decision = "over the limit" if value - half_width > FVD_FAIL_LIMIT else decision
            label = f"{'good' if (output, anchor) in ACCEPTABLE_PAIRS else 'bad '} {output}, against {anchor}"
            print(f"{name:10} {label:40} {value:6.2f} ±{half_width:<5.2f} {decision}", flush=True)
    for name in ("blackswan", "old_film"):
        for tube_count in (fvd.MIN_TUBES, fvd.MAX_TUBES) if name in names else ():
            print(f"{name:10} intervals of {tube_count} tubes: {measure_coverage(name, tube_count)}", flush=True)


if __name__ == "__main__":
    main()
