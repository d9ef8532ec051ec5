"""Real and synthetic test clips, and transforms that simulate model artifacts. Clips are (T, H, W, 3) uint8 arrays."""

import functools
import os
import zipfile
from pathlib import Path

import cv2
import numpy as np
import torch
from torch.nn import functional

from flickerlab.ops.image import resize_image
from flickerlab.video.encoder.write import write_video
from flickerlab.video.read import open_clip

DATA_DIRECTORY = Path(os.environ.get("FLICKERLAB_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
CLIP_PATHS = {
    "blackswan": "clips/blackswan_480p.mp4",
    "dog": "clips/dog_720p.mp4",
    "ferris": "clips/ferris_720p.mp4",
    "street": "clips/street_1080p.264",
    "old_film": "clips/old_film_360p.mp4",
    "tears": "clips/tears_of_steel_cuts.webm",
    "panel": "clips/panel_4k60_portrait.mp4",
    "bbb": "clips/bbb_4k60_animation.mkv",
    "walk": "restored/vid4_walk/gt",
}


def quantize_to_uint8(images):
    return np.rint(np.clip(images, 0, 1) * 255).astype(np.uint8)


def load_excerpt(name, start=0, frame_count=12, *, crop=None, width=None):
    """Decode `frame_count` frames of a real clip from index `start`.

    Frames are resized to `width`, then centre-cropped to at most `crop` (width, height). Each side is also limited
    to the largest multiple of 8 that fits the frame.
    """
    images = []
    for frame in open_clip(DATA_DIRECTORY / CLIP_PATHS.get(name, name)).iter_frames(range(start, start + frame_count)):
        image = (
            resize_image(frame.read_rgb(), (width, round(width * frame.height / frame.width)))
            if width
            else frame.read_rgb()
        )
        image_height, image_width = image.shape[:2]
        crop_width, crop_height = np.minimum(
            crop or (image_width, image_height), (image_width // 8 * 8, image_height // 8 * 8)
        )
        top, left = (image_height - crop_height) // 2, (image_width - crop_width) // 2
        images.append(quantize_to_uint8(image[top : top + crop_height, left : left + crop_width]))
    return np.stack(images)


def make_scene(frame_count=12, size=(96, 64), *, seed=0, speed=1.0):
    """Render a camera pan over random texture, with an independently moving disc. All frames are distinct."""
    rng = np.random.default_rng(seed)
    width, height = size

    def make_texture():
        layers = [rng.normal(size=(2 * height // cell, 2 * width // cell, 3)) for cell in (16, 8, 3)]
        total = sum(cv2.resize(layer, (2 * width, 2 * height), interpolation=cv2.INTER_CUBIC) for layer in layers)
        return (0.5 + 0.04 * total + 0.1 * total.mean(axis=2, keepdims=True)).astype(np.float32)

    background_texture, disc = make_texture(), make_texture()
    rows, columns = np.mgrid[:height, :width]
    images = []
    for time in np.arange(frame_count) * speed:
        x, y = width * (0.5 + 0.3 * np.sin(time / 9)), height * (0.5 + 0.2 * np.cos(time / 13))
        disc_mask = (height / 4 - np.hypot(columns - x, rows - y)).clip(0, 1)[..., None]
        background = shift_image(background_texture, 0.8 * time, 6 * np.sin(time / 15), size)
        images.append(background + disc_mask * (shift_image(disc, width - x, height - y, size) - background))
    return quantize_to_uint8(np.stack(images))


def shift_image(image, x, y, size=None):
    """Return `output[row, column] = image[row + y, column + x]`, with bicubic interpolation and reflected borders."""
    flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
    matrix = np.array([[1, 0, x], [0, 1, y]], float)
    return cv2.warpAffine(image, matrix, size or image.shape[1::-1], flags=flags, borderMode=cv2.BORDER_REFLECT)


def map_frames(clip, transform):
    return np.stack([transform(image) for image in clip])


def apply_torch_transform(clip, transform):
    """Apply `transform` to each frame as a (1, 3, H, W) tensor in [0, 1]."""
    with torch.no_grad():
        return map_frames(
            clip,
            lambda image: quantize_to_uint8(
                transform(torch.tensor(image).permute(2, 0, 1)[None] / 255)[0].permute(1, 2, 0).numpy()
            ),
        )


def scale_clip(clip, factor):
    return apply_torch_transform(
        clip, lambda image: functional.interpolate(image, scale_factor=factor, mode="bicubic", antialias=factor < 1)
    )


def add_noise(clip, sigma=0.02, seed=0):
    rng = np.random.default_rng(seed)
    return map_frames(clip, lambda image: quantize_to_uint8(image / 255 + rng.normal(0, sigma, image.shape)))


def blur_clip(clip, sigma):
    return map_frames(clip, lambda image: cv2.GaussianBlur(image, (0, 0), sigma))


def freeze_clip(clip, start=0, stop=None):
    """Replace the frames `[start, stop)` with frame `start`."""
    output = clip.copy()
    output[start:stop] = clip[start]
    return output


def add_camera_shake(clip, pixels=3.6, seed=0):
    """Translate each frame by a Gaussian offset whose RMS length is `pixels`."""
    rng = np.random.default_rng(seed)
    return map_frames(clip, lambda image: shift_image(image, *rng.normal(0, pixels / 2**0.5, 2)))


@functools.cache
def _load_real_esrgan():
    import spandrel

    return spandrel.ModelLoader().load_from_file(DATA_DIRECTORY / "weights" / "realesr-animevideov3.pth").eval()


def run_real_esrgan(clip):
    return apply_torch_transform(clip, _load_real_esrgan())


def save_clip(path, clip, crf=None, frame_rate=25):
    write_video(Path(path), clip, crf=crf, frame_rate=frame_rate)
    return path


def to_tensor(clip):
    """Convert a clip to a (T, 3, H, W) float tensor in [0, 1]."""
    return torch.tensor(clip).permute(0, 3, 1, 2) / 255


def get_failures(result):
    """Map the name of each failed check to its reason."""
    return {check.name: check.reason for check in result.checks if check.status == "fail"}


def load_trusted_checkpoint(path):
    """Load with `torch.load`, as a test oracle. It executes pickled code, so `path` must be trusted test data."""
    return torch.load(path, map_location="cpu", weights_only=False)


def write_torchscript_archive(path):
    with zipfile.ZipFile(path, "w") as archive:
        for name in ("data.pkl", "constants.pkl", "code/__torch__.py"):
            archive.writestr(f"model/{name}", b"")
