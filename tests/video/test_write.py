from fractions import Fraction

import av
import cv2
import numpy as np
import pytest

from flickerlab.errors import FlickerlabError, InputError, UsageError
from flickerlab.video.encoder.write import write_derived_clip, write_video
from flickerlab.video.read import open_clip
from video.encoding import (
    compute_mean_error,
    encode_image,
    encode_video,
    from_planes,
    make_frames,
    read_levels,
    to_yuv,
    write_images,
)


@pytest.mark.parametrize("scale", [1, 1 / 255])
def test_lossless(tmp_path, scale):
    noise = np.random.default_rng(0).integers(0, 256, (3, 33, 47, 3), np.uint8)
    write_video(tmp_path / "a:%d.mkv", iter(noise * scale), frame_rate=30000 / 1001)
    assert compute_mean_error(tmp_path / "a:%d.mkv", noise) < 1e-4
    assert open_clip(tmp_path / "a:%d.mkv").info.frame_rate == pytest.approx(30000 / 1001)


@pytest.mark.parametrize("height", [64, 66])
def test_h264_is_tagged_and_unbiased(tmp_path, capfd, height):
    clip = make_frames(4, height=height)
    write_video(tmp_path / "a.mp4", clip, crf=0)
    difference = read_levels(tmp_path / "a.mp4") - clip
    assert np.abs(difference).mean() < 1
    assert np.abs(difference.mean(axis=(0, 1, 2))).max() < 0.15
    info = open_clip(tmp_path / "a.mp4").info
    assert (info.color.matrix, info.guessed, capfd.readouterr().err) == ("bt709", [], "")


def test_failure_leaves_nothing(tmp_path):
    def iter_until_interrupt():
        yield from make_frames(3)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_video(tmp_path / "a.mkv", iter_until_interrupt())
    with pytest.raises(UsageError, match="no frames"):
        write_video(tmp_path / "a.mkv", [])
    with pytest.raises(UsageError, match="even width and height"):
        write_video(tmp_path / "a.mp4", make_frames(1, 47, 33), crf=20)
    assert list(tmp_path.iterdir()) == []


def write_transformed(destination, source, change=lambda rgb: rgb, **options):
    """Write `source` to `destination` with `change` applied to each frame, and return the warnings."""
    clip, notes = open_clip(source), []
    frames = ((frame, change(frame.to_signal().read_rgb())) for frame in clip.iter_frames())
    assert write_derived_clip(destination, clip, frames, warn=notes.append, **options) == clip.info.frames
    return notes


def upscale_2x(rgb):
    return cv2.resize(rgb, None, fx=2, fy=2)


def decode_frames(path):
    with av.open(str(path)) as container:
        return list(container.decode(video=0))


def get_samples(frame):
    dtype = np.uint8 if frame.format.components[0].bits == 8 else np.uint16
    return [np.frombuffer(p, dtype).reshape(p.height, -1)[:, : p.width].tolist() for p in frame.planes]


def get_tags(frame):
    return frame.format.name, frame.colorspace, frame.color_range, frame.color_primaries, frame.color_trc


def read_audio_packets(path):
    with av.open(str(path)) as container:
        return [(bytes(p), p.pts and float(p.pts * p.time_base)) for p in container.demux(audio=0) if p.size]


SDR = {"colorspace": "5", "color_primaries": "5", "color_trc": "6", "color_range": "tv"}
PQ = {"colorspace": "9", "color_primaries": "9", "color_trc": "16", "color_range": "tv"}


@pytest.mark.parametrize(
    ("pixel_format", "options"),
    [
        ("yuv420p", SDR | {"chroma_sample_location": "topleft"}),
        ("yuv411p", SDR | {"color_range": "pc"}),
        ("yuv422p10le", PQ),
        ("gbrp12le", SDR | {"colorspace": "0", "color_range": "pc"}),
        ("gray16le", {"color_range": "pc"}),
    ],
)
def test_unchanged_frame_preserves_samples_and_tags(tmp_path, pixel_format, options):
    """Random samples are out of gamut and out of range, and have full-bandwidth chroma."""
    empty, random = av.VideoFrame(47, 33, pixel_format), np.random.default_rng(0)
    top = 2 ** empty.format.components[0].bits
    frame = from_planes([random.integers(0, top, (p.height, p.width)) for p in empty.planes], pixel_format)
    source = encode_video(tmp_path / "in.mkv", [frame], "ffv1", pixel_format, options=options)
    write_transformed(tmp_path / "out.MKV", source, dither=True)
    (before,), (after,) = decode_frames(source), decode_frames(tmp_path / "out.MKV")
    assert (get_samples(after), get_tags(after)) == (get_samples(before), get_tags(before))
    assert next(open_clip(tmp_path / "out.MKV").iter_frames()).cosited == next(open_clip(source).iter_frames()).cosited


@pytest.mark.parametrize("name", ["a.mkv", "a.mp4", "a.mov", "a.webm", "frames"])
@pytest.mark.parametrize("resize", [lambda rgb: rgb, upscale_2x])
def test_transform_round_trips_in_every_format(tmp_path, capfd, name, resize):
    source = encode_video(tmp_path / "in.mp4", make_frames(3))
    write_transformed(tmp_path / name, source, lambda rgb: resize(rgb[..., ::-1] * 0.8))
    expected = np.stack([resize(rgb[..., ::-1] * 0.8) for rgb in read_levels(source)])
    assert compute_mean_error(tmp_path / name, expected) < (0.6 if name in ("a.mkv", "frames") else 1.6)
    assert (open_clip(tmp_path / name).info.guessed, capfd.readouterr().err) == ([], "")


@pytest.mark.parametrize("name", ["a.mkv", "a.mp4", "frames"])
def test_hdr_keeps_its_signal_at_a_new_size(tmp_path, name):
    frames = [to_yuv(rgb / 255, "yuv420p10le", "bt2020") for rgb in make_frames(2)]
    source = encode_video(tmp_path / "in.mkv", frames, "ffv1", "yuv420p10le", options=PQ)
    assert "HDR" in write_transformed(tmp_path / name, source, upscale_2x)[0]
    written = open_clip(tmp_path / name)
    assert (written.info.color.transfer, written.info.bit_depth) == ("pq", 16 if name == "frames" else 10)
    assert np.abs(255 * next(written.iter_frames()).to_signal().read_rgb() - upscale_2x(make_frames(2)[0])).mean() < 1.5


@pytest.mark.parametrize("name", ["a.mkv", "a.mp4"])
def test_variable_timestamps_and_audio_are_kept(tmp_path, name):
    ticks = [0, 1, 2, 7, 8, 20]
    source = encode_video(tmp_path / "in.mp4", make_frames(6), ticks=ticks, audio_seconds=2)
    assert write_transformed(tmp_path / name, source) == []
    assert [frame.time_seconds for frame in open_clip(tmp_path / name).iter_frames()] == [tick / 25 for tick in ticks]
    before, after = read_audio_packets(source), read_audio_packets(tmp_path / name)
    assert [packet for packet, _ in after] == [packet for packet, _ in before]
    assert after[1:] == before[1:]


@pytest.mark.parametrize("name", ["a.mkv", "a.mp4", "a.webm", "frames"])
@pytest.mark.parametrize(("degrees", "mirrored", "aspect"), [(90, False, 1), (270, True, 1), (180, False, 1.5)])
def test_display_geometry_is_preserved(tmp_path, name, degrees, mirrored, aspect):
    def configure_stream(stream):
        stream.set_display_rotation(degrees, hflip=mirrored)
        stream.cctx.sample_aspect_ratio = Fraction(aspect)

    source = encode_video(tmp_path / "in.mp4", make_frames(2), prepare=configure_stream)
    displayed = read_levels(source)
    ramp = np.add.outer(np.linspace(0.5, 0.8, displayed.shape[1]), np.linspace(0, 0.2, displayed.shape[2]))[..., None]
    write_transformed(tmp_path / name, source, lambda rgb: rgb * ramp)
    assert compute_mean_error(tmp_path / name, displayed * ramp) < 1.5


def test_non_square_pixels_preserve_16_bit_samples(tmp_path):
    def configure_stream(stream):
        stream.cctx.sample_aspect_ratio = Fraction(32, 27)

    source = encode_video(tmp_path / "in.mkv", make_frames(2), "ffv1", "yuv422p16le", prepare=configure_stream)
    write_transformed(tmp_path / "a.mkv", source)
    assert list(map(get_samples, decode_frames(tmp_path / "a.mkv"))) == list(map(get_samples, decode_frames(source)))
    with av.open(str(tmp_path / "a.mkv")) as container:
        assert container.streams.video[0].sample_aspect_ratio == Fraction(32, 27)


@pytest.mark.parametrize("name", ["a.mkv", "a.mp4"])
def test_title_in_another_encoding_keeps_its_bytes(tmp_path, name):
    source = encode_video(
        tmp_path / "in.mp4", make_frames(2), prepare=lambda s: s.container.metadata.update(title="cafe!")
    )
    source.write_bytes(source.read_bytes().replace(b"cafe!", b"caf\xe9!"))
    write_transformed(tmp_path / name, source)
    assert b"caf\xe9!" in (tmp_path / name).read_bytes()


def test_duplicate_timestamp_is_repaired(tmp_path):
    write_transformed(
        tmp_path / "a.mp4", encode_video(tmp_path / "in.mkv", make_frames(5), "ffv1", ticks=[0, 1, 1, 3, 4])
    )
    assert [frame.time for frame in decode_frames(tmp_path / "a.mp4")] == pytest.approx(np.arange(5) / 25)


def test_dither_preserves_sub_level_change(tmp_path):
    write_transformed(tmp_path / "a.mkv", make_frames(1), lambda rgb: rgb + 0.3 / 255, dither=True)
    assert (read_levels(tmp_path / "a.mkv") - make_frames(1)).mean() == pytest.approx(0.3, abs=0.02)


def test_frames_keep_their_names_and_depth_beside_other_files(tmp_path):
    deep = np.random.default_rng(0).integers(0, 65536, (2, 32, 32, 3), np.uint16)
    source = write_images(tmp_path / "in", deep, ["shot_9.tif", "shot_10.tif"])
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "notes.txt").write_text("mine")
    write_transformed(tmp_path / "out", source)
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["notes.txt", "shot_10.png", "shot_9.png"]
    assert np.array_equal(cv2.imread(str(tmp_path / "out" / "shot_10.png"), -1)[..., ::-1], deep[1])
    assert "25 frames a second" in write_transformed(tmp_path / "a.mkv", source)[0]
    assert write_transformed(tmp_path / "a.mp4", source, frame_rate=12) == ["16-bit values are rounded to 12 bits"]
    assert open_clip(tmp_path / "a.mp4").info.frame_rate == 12


def fail_on_iteration():
    raise AssertionError("the long work began")
    yield


@pytest.mark.parametrize("name", ["a.webm", "frames"])
def test_dropped_streams_warn_before_iteration(tmp_path, name):
    clip, notes = open_clip(encode_video(tmp_path / "in.mp4", make_frames(2), audio_seconds=1)), []
    with pytest.raises(AssertionError, match="long work"):
        write_derived_clip(tmp_path / name, clip, fail_on_iteration(), warn=notes.append)
    assert "audio stream 1 (aac)" in notes[0]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("in.mkv", "over the input"),
        ("link.mkv", "over the input"),
        ("other.mkv", "over the input"),
        ("full", "already contains images"),
        ("in.mkv/a.mkv", "Not a directory"),
        ("a.gif", "or a directory"),
        ("a.webm", "at 8 bits"),
        ("x" * 300 + ".mkv", "too long"),
    ],
    ids=lambda text: text[:20],
)
def test_bad_destination_is_rejected_first(tmp_path, name, cause):
    source = encode_video(tmp_path / "in.mkv", make_frames(1), "ffv1", "yuv420p10le")
    (tmp_path / "link.mkv").symlink_to(source)
    (tmp_path / "other.mkv").touch()
    write_images(tmp_path / "full", make_frames(1))
    with pytest.raises(FlickerlabError, match=cause):
        write_derived_clip(tmp_path / name, open_clip(source), fail_on_iteration(), inputs=[tmp_path / "other.mkv"])


def test_linear_light_is_rejected(tmp_path):
    bright = av.VideoFrame.from_ndarray(np.full((32, 32, 3), 4, np.float32), "gbrpf32le")
    with pytest.raises(InputError, match="linear light"):
        write_derived_clip(
            tmp_path / "out", open_clip(encode_image(tmp_path / "a.exr", bright, "exr")), fail_on_iteration()
        )


@pytest.mark.parametrize("name", ["old.mkv", "frames", "."])
def test_failed_write_leaves_destination_unchanged(tmp_path, name):
    (tmp_path / "old.mkv").write_text("mine")
    factors = iter([1, 1, np.nan])
    with pytest.raises(InputError, match="NaN"):
        write_transformed(tmp_path / name, make_frames(3), lambda rgb: rgb * next(factors), overwrite=True)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("old.mkv", "mine")]
