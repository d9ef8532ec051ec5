import os
import struct

import av
import cv2
import numpy as np
import pytest

from flickerlab.errors import InputError
from flickerlab.video.read import open_clip
from video.encoding import compute_mean_error, encode_image, from_planes, make_frames, read_levels, write_images

CLIP = make_frames(3)
SAMPLES_16_BIT = np.random.default_rng(0).integers(0, 65536, (1, 33, 47, 3), np.uint16)


@pytest.mark.parametrize(
    "names",
    [
        ["9.png", "10.png", "11.png"],
        ["0.PNG", "1.png", "2.tif"],
        ["take2_0001_x4.png", "take2_0002_x4.png", "take2_0003_x4.png"],
    ],
)
def test_numeric_order_ignores_unrelated_files(tmp_path, names):
    directory = write_images(tmp_path / "a [1] %d", [*CLIP, CLIP[0]], [*names, "preview.png"])
    for stray in ("Thumbs.db", "._0001.png", "notes.txt"):
        (directory / stray).write_text("stray")
    (directory / "12.png").mkdir()
    assert compute_mean_error(directory, CLIP) < 1e-4
    clip = open_clip(directory)
    assert ([path.name for path in clip.paths], clip.info.frames) == (names, 3)
    assert "preview.png" in clip.info.notes[0]


@pytest.mark.parametrize("pattern", ["out_%04d.png", "out_%d.png", "out_*.png", "out_000[1-3].png"])
def test_patterns(tmp_path, pattern):
    write_images(tmp_path, CLIP, [f"out_{number:04}.png" for number in (1, 2, 3)])
    write_images(tmp_path, CLIP[::-1], [f"in_{number:04}.png" for number in (1, 2, 3)])
    assert compute_mean_error(tmp_path / pattern, CLIP) < 1e-4


def test_existing_path_takes_precedence_over_pattern(tmp_path):
    write_images(tmp_path, CLIP, ["y%d.png", "y1.png", "y2.png"])
    assert compute_mean_error(tmp_path / "y%d.png", CLIP[:1]) < 1e-4


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ("1.png 2.png 4.png", "is missing frame 3, between 2.png and 4.png"),
        ("1.png 5.png", "is missing frames 2 to 4"),
        ("1.png 01.png 2.png", "repeats a frame number: 01.png and 1.png"),
        ("1.png 1.jpg", "repeats a frame number"),
        ("a1.png a2.png b1.png b2.png", r"a\*\.png"),
        ("left.png right.png", "one numbered sequence"),
        ("1_1.png 1_2.png 2_1.png", "More than one number"),
        ("", "has no PNG"),
    ],
)
def test_ambiguous_directories_are_rejected(tmp_path, names, cause):
    write_images(tmp_path, [CLIP[0]] * len(names.split()), names.split())
    with pytest.raises(InputError, match=cause):
        open_clip(tmp_path)


@pytest.mark.parametrize(("suffix", "tolerance"), [("tif", 1e-4), ("bmp", 1e-4), ("jpg", 1.5)])
def test_formats_are_known_by_content(tmp_path, suffix, tolerance):
    write_images(tmp_path, CLIP[:1], [f"a.{suffix}"])
    assert compute_mean_error((tmp_path / f"a.{suffix}").rename(tmp_path / "a.png"), CLIP[:1]) < tolerance


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("channels", [[0], [2, 1, 0], [2, 1, 0, 0]], ids=["grey", "rgb", "alpha"])
@pytest.mark.parametrize("values", [SAMPLES_16_BIT, SAMPLES_16_BIT.astype(np.uint8)], ids=["16", "8"])
def test_depths_and_channels_are_exact(tmp_path, suffix, channels, values):
    path = tmp_path / f"a.{suffix}"
    cv2.imwrite(str(path), values[0][..., channels])
    expected = values[..., [0, 0, 0]] if len(channels) == 1 else values
    assert compute_mean_error(path, expected / np.iinfo(values.dtype).max * 255) < 1e-4
    info = open_clip(path).info
    assert (info.bit_depth, info.notes) == (8 * values.itemsize, ["alpha channel ignored"] * (len(channels) == 4))


def test_float_tiff(tmp_path):
    path, uncompressed = tmp_path / "a.tif", [cv2.IMWRITE_TIFF_COMPRESSION, 1]
    values = CLIP[0, ..., ::-1].astype(np.float32)
    cv2.imwrite(str(path), values / 255, uncompressed)
    assert compute_mean_error(path, CLIP[:1]) < 1e-4
    cv2.imwrite(str(path), values[..., 0] / 255, uncompressed)
    assert compute_mean_error(path, CLIP[:1, ..., [2, 2, 2]]) < 1e-4
    cv2.imwrite(str(path), values, uncompressed)
    with pytest.raises(InputError, match="divide it by 255"):
        open_clip(path)


def test_10_bit_dpx(tmp_path):
    samples = SAMPLES_16_BIT >> 6
    frame = from_planes([samples[0, ..., channel] for channel in (1, 2, 0)], "gbrp10le")
    assert compute_mean_error(encode_image(tmp_path / "a.dpx", frame, "dpx"), samples / 1023 * 255) < 1e-4


def test_sequence_may_mix_pixel_formats(tmp_path):
    grey = CLIP[0, ..., 0]
    palette = np.random.default_rng(0).integers(0, 256, (256, 4), np.uint8)
    palette[:, 0] = 255
    write_images(tmp_path, [CLIP[0], grey])
    encode_image(tmp_path / "0002.png", av.VideoFrame.from_ndarray((grey, palette), "pal8"))
    encode_image(tmp_path / "0003.png", np.dstack([grey] * 3), "png", "ya8")
    cv2.imwrite(str(tmp_path / "0004.png"), 255 * (grey > 128).astype(np.uint8), [cv2.IMWRITE_PNG_BILEVEL, 1])
    expected = [
        CLIP[0],
        np.dstack([grey] * 3),
        palette[grey, 1:],
        np.dstack([grey] * 3),
        np.dstack([grey > 128] * 3) * 255,
    ]
    assert compute_mean_error(tmp_path, np.stack(expected)) < 1e-4


def test_exif_orientation(tmp_path):
    jpeg = cv2.imencode(".jpg", CLIP[0, ..., ::-1])[1].tobytes()
    exif = b"Exif\0\0II*\0" + struct.pack("<IHHHIII", 8, 1, 0x112, 3, 1, 6, 0)
    (tmp_path / "a.jpg").write_bytes(jpeg[:2] + b"\xff\xe1" + struct.pack(">H", len(exif) + 2) + exif + jpeg[2:])
    assert compute_mean_error(tmp_path / "a.jpg", np.rot90(CLIP[:1], -1, axes=(1, 2))) < 1.5


@pytest.mark.parametrize(
    ("corrupt_file", "cause"),
    [
        (lambda path: cv2.imwrite(str(path), CLIP[0, :40]), "0003.png is 96x40"),
        (lambda path: path.write_text("not a picture"), "0003.png is not an image"),
        (lambda path: path.touch(), "0003.png is empty"),
        (os.mkfifo, "0003.png is a pipe"),
    ],
)
def test_invalid_frame_raises_only_when_requested(tmp_path, corrupt_file, cause):
    corrupt_file(write_images(tmp_path, CLIP) / "0003.png")
    assert len(list(open_clip(tmp_path).iter_frames([0, 2, 4]))) == 2
    with pytest.raises(InputError, match=cause):
        read_levels(tmp_path)
