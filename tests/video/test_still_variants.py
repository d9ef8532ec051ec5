"""Each variant of a still gives the pixels that an independent library wrote or reads, or a refusal with its cause."""

import os
import struct
import zlib
from itertools import product

import av
import cv2
import numpy as np
import OpenImageIO
import pytest
import tifffile
from PIL import Image, ImageOps

import flickerlab
import footage
from flickerlab.errors import InputError
from flickerlab.video.read import open_clip
from video.encoding import compute_mean_error, encode_image, from_planes, make_frames, read_levels

RGB = make_frames(1, 90, 70)[0]
NOISE = np.random.default_rng(0).random((70, 90, 4))


def make_samples(dtype, channel_count=3):
    """Return the samples, and the 8-bit levels that they stand for."""
    peak = np.iinfo(dtype).max if np.dtype(dtype).kind == "u" else 1
    samples = (NOISE[..., :channel_count] * peak).astype(dtype)
    return samples, samples[None, ..., [0, 1, 2] if channel_count > 2 else [0, 0, 0]].astype(float) / peak * 255


@pytest.mark.parametrize("compression", [None, "lzw", "zlib", "packbits", "lzma", "zstd", "lerc"])
@pytest.mark.parametrize("dtype", ["u1", "u2", "u4", "f2", "f4", "f8"])
def test_lossless_tiff(tmp_path, compression, dtype):
    if (compression, dtype) == ("lerc", "f2"):
        dtype = "f4"  # LERC has no half floats.
    byte_orders = "<" if compression == "lerc" else "<>"
    for tile, order, is_planar, is_big, count in product(
        [None, (32, 48)], byte_orders, *[[False, True]] * 2, [1, 3, 4]
    ):
        samples, expected = make_samples(dtype, count)
        layout = {"photometric": "rgb", "planarconfig": "separate" if is_planar else "contig"} if count > 1 else {}
        samples = np.moveaxis(samples, 2, 0) if is_planar else samples
        options = {"compression": compression, "tile": tile, "byteorder": order, "bigtiff": is_big, **layout}
        tifffile.imwrite(tmp_path / "a.tif", samples.squeeze(), **options)
        assert compute_mean_error(tmp_path / "a.tif", expected) < 1e-4, (options, count)


@pytest.mark.parametrize(
    "options",
    [
        {"compression": "jpeg"},
        {"compression": "jpeg", "tile": (32, 32)},
        {"compression": "jpeg", "subsampling": (1, 1)},
        {"compression": "webp"},
        {"compression": "lzw", "predictor": True},
    ],
    ids=str,
)
def test_lossy_and_predicted_tiff(tmp_path, options):
    tifffile.imwrite(tmp_path / "a.tif", RGB, photometric="rgb", **options)
    assert compute_mean_error(tmp_path / "a.tif", tifffile.imread(tmp_path / "a.tif")[None]) < 0.1


@pytest.mark.parametrize("bits", [10, 12, 14])
def test_packed_tiff_keeps_its_depth(tmp_path, bits):
    codes = make_samples("u2")[0] >> (16 - bits)
    tifffile.imwrite(tmp_path / "a.tif", codes, photometric="rgb", bitspersample=bits)
    assert compute_mean_error(tmp_path / "a.tif", codes[None] / (2**bits - 1) * 255) < 1e-4
    assert open_clip(tmp_path / "a.tif").info.bit_depth == bits


@pytest.mark.parametrize("alpha", ["assocalpha", "unassalpha"])
@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_tiff_alpha_changes_no_colour(tmp_path, alpha, dtype):
    samples, expected = make_samples(dtype, 4)
    tifffile.imwrite(tmp_path / "a.tif", samples, photometric="rgb", extrasamples=[alpha])
    assert compute_mean_error(tmp_path / "a.tif", expected) < 1e-4


@pytest.mark.parametrize(
    ("suffix", "mode"),
    [*product(["png", "tif", "bmp"], ["1", "L", "P", "RGBA"]), *product(["jpg", "tif"], ["RGB", "L", "CMYK"])],
)
def test_colour_models_equal_pillow(tmp_path, suffix, mode):
    Image.fromarray(RGB).convert(mode).save(path := tmp_path / f"a.{suffix}")
    with Image.open(path) as image:
        assert compute_mean_error(path, np.asarray(image.convert("RGB"))[None]) < 1e-4


def test_tiff_from_subsampled_video_and_with_white_at_zero(tmp_path):
    tifffile.imwrite(tmp_path / "white.tif", RGB[..., 0], photometric="miniswhite")
    assert compute_mean_error(tmp_path / "white.tif", 255 - RGB[None, ..., [0, 0, 0]]) < 1e-4
    assert compute_mean_error(encode_image(tmp_path / "a.tif", RGB, "tiff", "yuv420p"), RGB[None]) < 2.5


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("variant", ["a.png", "a.jpg", "none.tif", "jpeg.tif", "zstd.tif"])
def test_orientation(tmp_path, variant, orientation):
    path, image = tmp_path / variant, Image.fromarray(RGB)
    image.getexif()[274] = orientation
    if path.suffix == ".tif":
        tifffile.imwrite(path, RGB, photometric="rgb", compression=path.stem, extratags=[(274, "H", 1, orientation)])
    else:
        image.save(path, exif=image.getexif(), quality=95)
    assert compute_mean_error(path, np.asarray(ImageOps.exif_transpose(image))[None]) < 1.5


@pytest.mark.parametrize(
    ("samples", "options", "cause"),
    [
        (RGB, {"photometric": "cielab"}, "photometric interpretation, 8"),
        (RGB[..., 0], {"photometric": "cfa"}, "photometric interpretation, 32803"),
        (RGB.astype("i2"), {"photometric": "rgb"}, "samples are int16"),
        (RGB[..., 0].astype("u2"), {"photometric": "miniswhite"}, "white as zero"),
        (RGB, {"photometric": "rgb", "compression": "jpeg2000"}, "compression|Compression"),
    ],
)
def test_unsupported_tiff_is_rejected_with_its_cause(tmp_path, samples, options, cause):
    tifffile.imwrite(tmp_path / "a.tif", samples, **options)
    with pytest.raises(InputError, match=cause):
        open_clip(tmp_path / "a.tif")


@pytest.mark.parametrize("compression", [None, "lzw", "jpeg", "lzma", "zstd"])
@pytest.mark.parametrize("tile", [None, (32, 32)])
def test_truncated_tiff_is_not_read_as_black(tmp_path, compression, tile):
    tifffile.imwrite(path := tmp_path / "a.tif", RGB, photometric="rgb", compression=compression, tile=tile)
    content = path.read_bytes()
    for length in (len(content) // 2, len(content) - 40):
        path.write_bytes(content[:length])
        with pytest.raises(InputError, match="truncated"):
            open_clip(path)


@pytest.mark.parametrize("compression", [None, "zlib", "zstd"])
def test_tiff_with_an_unwritten_tile_is_not_read_as_black(tmp_path, compression):
    tiles = iter([RGB[:32, :32], None, RGB[:32, :32], RGB[:32, :32]])
    tifffile.imwrite(tmp_path / "a.tif", tiles, shape=(64, 64, 3), dtype="u1", tile=(32, 32), compression=compression)
    with pytest.raises(InputError, match="damaged"):
        open_clip(tmp_path / "a.tif")


@pytest.mark.parametrize("options", [{"tile": (32, 32)}, {"compression": "jpeg"}], ids=str)
def test_flicker_in_tiled_or_jpeg_tiff_fails(tmp_path, options):
    truth = footage.make_scene(10)
    output = footage.quantize_to_uint8(truth / 255 * (1 + 0.2 * (-1) ** np.arange(10))[:, None, None, None])
    for name, clip in (("output", output), ("truth", truth)):
        (tmp_path / name).mkdir()
        for index, frame in enumerate(clip):
            tifffile.imwrite(tmp_path / name / f"{index}.tif", frame, photometric="rgb", **options)
    assert "luminance_flicker" in footage.get_failures(flickerlab.check(tmp_path / "output", tmp_path / "truth"))


@pytest.mark.parametrize(
    ("pixel_format", "bits"), [("gbrp10le", 10), ("gbrp10be", 10), ("gbrp12le", 12), ("gbrp12be", 12), ("gbrp16le", 16)]
)
@pytest.mark.parametrize("width", [90, 47])
def test_dpx_from_ffmpeg(tmp_path, pixel_format, bits, width):
    codes = make_samples("u2")[0][:, :width] >> (16 - bits)
    frame = from_planes([codes[..., channel] for channel in (1, 2, 0)], f"gbrp{bits}le")
    path = encode_image(tmp_path / "a.dpx", frame.reformat(format="rgb48be" if bits == 16 else pixel_format), "dpx")
    assert compute_mean_error(path, codes[None] / (2**bits - 1) * 255) < 1e-4


@pytest.mark.parametrize("bits", [8, 10, 12, 16])
@pytest.mark.parametrize("channel_count", [1, 3, 4])
def test_dpx_of_any_width_and_packing(tmp_path, bits, channel_count):
    codes = make_samples("u2", channel_count)[0] >> (16 - bits)
    for width, packing in product([44, 45, 46, 47], ["Filled, method A", "Filled, method B", "Packed"]):
        spec = OpenImageIO.ImageSpec(width, 70, channel_count, "uint8" if bits == 8 else "uint16")
        spec.attribute("oiio:BitsPerSample", bits)
        spec.attribute("dpx:Packing", packing)
        writer = OpenImageIO.ImageOutput.create("dpx")
        assert writer.open(str(tmp_path / "a.dpx"), spec)
        assert writer.write_image((codes[:, :width] << (16 - bits)) if bits > 8 else codes[:, :width].astype("u1"))
        writer.close()
        expected = codes[None, :, :width, [0, 1, 2] if channel_count > 1 else [0, 0, 0]] / (2**bits - 1) * 255
        assert compute_mean_error(tmp_path / "a.dpx", expected) < 1e-4, (width, packing)


@pytest.mark.parametrize("width", [44, 45, 46, 47])
def test_8_bit_dpx_from_ffmpeg(tmp_path, width):
    assert compute_mean_error(encode_image(tmp_path / "a.dpx", RGB[:, :width], "dpx"), RGB[None, :, :width]) < 1e-4


def write_exr(path, layers, *, window=None, tile_side=0, **attributes):
    """`layers` maps a prefix to (H, W, 3) light. `window` is the data window's origin and the display window's size."""
    values = np.dstack(list(layers.values())).astype(np.float32)
    spec = OpenImageIO.ImageSpec(values.shape[1], values.shape[0], values.shape[2], "float")
    spec.channelnames = [prefix + channel for prefix in layers for channel in "RGB"]
    spec.tile_width = spec.tile_height = tile_side
    if window:
        spec.x, spec.y, spec.full_width, spec.full_height = window
    for name, value in attributes.items():
        spec.attribute(name, *(["float[8]", value] if name == "chromaticities" else [value]))
    writer = OpenImageIO.ImageOutput.create(str(path))
    assert writer.open(str(path), spec)
    assert writer.write_image(values)
    writer.close()
    return path


def to_srgb_levels(light):
    """Below the tone curve's knee, which is 0.5."""
    return 255 * np.where(light <= 0.0031308, 12.92 * light, 1.055 * np.maximum(light, 0) ** (1 / 2.4) - 0.055)[None]


LIGHT = RGB / 255 * 0.2 + 0.1


@pytest.mark.parametrize("compression", ["none", "rle", "zip", "piz", "pxr24", "dwaa"])
@pytest.mark.parametrize("tile_side", [0, 32])
def test_exr_equals_ffmpeg(tmp_path, compression, tile_side):
    path = write_exr(tmp_path / "a.exr", {"": LIGHT}, compression=compression, tile_side=tile_side)
    expected = LIGHT
    if compression != "dwaa":  # FFmpeg reads that only as half floats.
        with av.open(str(path)) as container:
            expected = next(container.decode(video=0)).to_ndarray()
    assert compute_mean_error(path, to_srgb_levels(expected)) < (1 if compression == "dwaa" else 1e-3)


@pytest.mark.parametrize("main", ["", "ViewLayer.Combined.", "beauty."])
def test_main_exr_layer_is_read(tmp_path, main):
    path = write_exr(tmp_path / "a.exr", {"Albedo.": 0 * LIGHT, main: LIGHT, "specular.": 0 * LIGHT})
    assert compute_mean_error(path, to_srgb_levels(LIGHT)) < 1e-3
    assert open_clip(path).info.notes == [f"read channels {main}R, {main}G, {main}B"]


def test_ambiguous_exr_layers_are_named(tmp_path):
    assert compute_mean_error(write_exr(tmp_path / "a.exr", {"left.": LIGHT}), to_srgb_levels(LIGHT)) < 1e-3
    with pytest.raises(InputError, match=r"left\.R.*right\.R"):
        open_clip(write_exr(tmp_path / "a.exr", {"left.": LIGHT, "right.": LIGHT}))


def test_exr_is_shown_in_its_display_window(tmp_path):
    expected = np.pad(LIGHT[5:45, :56], ((0, 0), (8, 0), (0, 0)))
    assert (
        compute_mean_error(write_exr(tmp_path / "a.exr", {"": LIGHT}, window=(8, -5, 64, 40)), to_srgb_levels(expected))
        < 1e-3
    )


def test_exr_chromaticities(tmp_path):
    acescg = 0.713, 0.293, 0.165, 0.830, 0.128, 0.044, 0.32168, 0.33767
    # The Academy's published matrix from linear BT.709 to ACEScg, with Bradford adaptation.
    to_acescg = np.array([[0.6131, 0.3395, 0.0474], [0.0702, 0.9164, 0.0135], [0.0206, 0.1096, 0.8698]])
    path = write_exr(tmp_path / "a.exr", {"": LIGHT @ to_acescg.T}, chromaticities=acescg)
    assert compute_mean_error(path, to_srgb_levels(LIGHT)) < 0.05
    assert open_clip(path).info.guessed == []
    with pytest.raises(InputError, match="chromaticities"):
        open_clip(write_exr(path, {"": LIGHT}, chromaticities=(0.0,) * 8))


def test_colour_override_applies_to_a_jpegs_stored_values(tmp_path):
    Image.fromarray(RGB).save(path := tmp_path / "a.jpg", quality=100, subsampling=0)
    with av.open(str(path)) as container:
        frame = next(container.decode(video=0)).reformat(format="rgb24", src_colorspace="itu709")
    assert (
        compute_mean_error(path, frame.to_ndarray()[None], color="bt709")
        < 1
        < compute_mean_error(path, RGB[None], color="bt709")
    )
    assert open_clip(path).compute_fingerprint() == open_clip(path, color="bt601,full,sdr").compute_fingerprint()


@pytest.mark.parametrize("name", [os.fsdecode(b"caf\xe9.png"), "a?b=1.png", "<UDIM> %04d.png"])
def test_special_characters_in_paths_are_literal(tmp_path, name):
    (tmp_path / name).write_bytes(cv2.imencode(".png", RGB[..., ::-1])[1])
    assert compute_mean_error(tmp_path / name, RGB[None]) < 1e-4


def test_png_colour_metadata_changes_no_value_and_prints_nothing(tmp_path, capfd):
    content = bytes(cv2.imencode(".png", np.dstack([RGB[..., ::-1], RGB[..., 0]]))[1])
    chunks = b"gAMA" + struct.pack(">I", 100_000), b"iCCP" + b"name\0\0" + zlib.compress(bytes(200))
    extra = b"".join(struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body)) for body in chunks)
    (tmp_path / "a.png").write_bytes(content[:33] + extra + content[33:])
    assert compute_mean_error(tmp_path / "a.png", RGB[None]) < 1e-4
    assert capfd.readouterr().err == ""


def test_largest_png_is_read(tmp_path):
    cv2.imwrite(str(tmp_path / "a.png"), np.full((16_384, 16_384), 51, np.uint8))
    (frame,) = open_clip(tmp_path / "a.png").iter_frames()
    assert (frame.planes[0].shape, frame.planes[0].min(), frame.planes[0].max()) == ((16_384, 16_384), 51, 51)


def test_png_sequence_keeps_its_hdr_tags(tmp_path):
    frame = av.VideoFrame.from_ndarray(RGB, "rgb24")
    frame.color_primaries, frame.color_trc, frame.colorspace, frame.color_range = 9, 16, 0, 2
    path = encode_image(tmp_path / "a.png", frame)
    assert (open_clip(path).info.color.transfer, open_clip(path).info.guessed) == ("pq", [])
    assert np.abs(read_levels(path, color="sdr") - RGB).max() < 1e-4
