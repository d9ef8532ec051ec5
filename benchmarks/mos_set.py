"""A dataset of real footage with graded temporal degradation. The labels are degradation levels, not human ratings."""

import csv
from itertools import pairwise

import cv2
import numpy as np

from flickerlab.alignment.scan import Inputs, align_inputs
from flickerlab.errors import PairingError
from flickerlab.ops.image import blur_gaussian, resize_image
from flickerlab.video.read import open_clip
from tests import footage

CROP_PIXELS, FRAME_COUNT, LEVEL_COUNT = 128, 6, 6
SHORT_SIDE_PIXELS = 256
"""Footage is resized to this shorter side before cropping."""


def _make_noise_field(rng, sigma, channels=1):
    """Return low-pass Gaussian noise with unit standard deviation."""
    noise = blur_gaussian(rng.standard_normal((CROP_PIXELS, CROP_PIXELS, channels), np.float32), sigma).reshape(
        CROP_PIXELS, CROP_PIXELS, channels
    )
    return noise / noise.std()


def _apply_random_warp(image, strength, rng):
    coordinates = np.dstack(
        np.meshgrid(*[np.arange(CROP_PIXELS, dtype=np.float32)] * 2)
    ) + strength * _make_noise_field(rng, 6, 2)
    return cv2.remap(image, coordinates, None, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REFLECT)


DEGRADATIONS = {
    "boil": lambda image, strength, rng: image + 0.06 * strength * _make_noise_field(rng, 0.8),
    "wobble": _apply_random_warp,
    "blotches": lambda image, strength, rng: image + 0.06 * strength * _make_noise_field(rng, 5),
    "colour": lambda image, strength, rng: image + 0.06 * strength * _make_noise_field(rng, 3, 3),
}
"""Sampled independently per frame. At the highest level, the standard deviation is 15 8-bit levels or 1 pixel."""


def degrade_clip(clip, kind, level, rng):
    """Apply a temporally stable x2 upscale, then a degradation whose strength doubles per `level` (0: none)."""
    strength = 2.0 ** (level - LEVEL_COUNT + 1) if level else 0.0
    upscaled = (
        resize_image(resize_image(image / np.float32(255), (CROP_PIXELS // 2,) * 2), (CROP_PIXELS,) * 2)
        for image in clip
    )
    return footage.quantize_to_uint8(np.stack([DEGRADATIONS[kind](image, strength, rng) for image in upscaled]))


def iter_sources():
    """Yield `(name, clip)` for the start of each clip and, in "tears", the middle of each shot of 0.5 s or more."""
    for name, path in footage.CLIP_PATHS.items():
        clip, starts = open_clip(footage.DATA_DIRECTORY / path), [0]
        area = None
        if name == "tears":
            alignment = align_inputs(Inputs(clip, {}), None, False, None)["output"]
            shots = pairwise([0, *alignment.cuts, len(alignment.frames)])
            starts, area = [(a + b - FRAME_COUNT) // 2 for a, b in shots if b - a >= 12], alignment.placement.output
        frames = clip.iter_frames(start + step for start in starts for step in range(FRAME_COUNT))
        for start in starts:
            images = [next(frames).read_rgb(area) for _ in range(FRAME_COUNT)]
            size = np.array(images[0].shape[1::-1])
            size = tuple(int(side) for side in size * SHORT_SIDE_PIXELS // size.min())
            yield (
                f"{name}-{start}",
                footage.quantize_to_uint8(np.stack([resize_image(image, size) for image in images])),
            )


def generate_dataset(directory):
    """Write two crops of each source at every level, cycling through the kinds. The `mos` column is the level."""
    rng, rows = np.random.default_rng(0), []
    for source, clip in iter_sources():
        middle, top = clip.shape[2] // 2, (clip.shape[1] - CROP_PIXELS) // 2
        first_kind = rng.integers(len(DEGRADATIONS))
        for crop_index, left in enumerate((middle - CROP_PIXELS, middle)):
            crop = clip[:, top : top + CROP_PIXELS, left : left + CROP_PIXELS]
            if crop[0].mean(axis=2).std() < 5:  # Nearly uniform, such as a black frame.
                continue
            reference = footage.save_clip(directory / f"{source}-{crop_index}.mkv", crop)
            for level in range(LEVEL_COUNT):
                kind = list(DEGRADATIONS)[(first_kind + level + 2 * crop_index) % len(DEGRADATIONS)]
                output = footage.save_clip(
                    directory / f"{source}-{crop_index}-{level}.mkv", degrade_clip(crop, kind, level, rng)
                )
                try:
                    align_inputs(Inputs(open_clip(output), {"reference": open_clip(reference)}), None, False, None)
                except PairingError:
                    print(f"Skipped {output.stem} ({kind}): alignment with its reference failed")
                else:
                    rows.append([output.name, reference.name, level, source, kind])
    with (manifest := directory / "manifest.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["output", "reference", "mos", "source", "kind"], *rows])
    return manifest
