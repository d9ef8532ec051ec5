"""What only a container states (colour, crop, field order, start time), and the less common containers."""

import csv
import json
import struct
import subprocess
import sys

import av
import cv2
import numpy as np
import pytest
from PIL import Image

import flickerlab
import footage
from flickerlab.errors import InputError
from flickerlab.video.encoder.write import write_derived_clip
from flickerlab.video.read import open_clip
from video.encoding import compute_mean_error, encode_video, make_frames, read_levels, to_yuv

CLIP = make_frames(12)
PQ_TAGS = {"colorspace": 9, "color_primaries": 9, "color_trc": 16}


def remux_with_tags(source, destination, **tags):
    """Copy the bitstream into a container that states `tags`."""
    with av.open(source) as reader, av.open(destination, "w") as writer:
        stream = writer.add_stream_from_template(reader.streams.video[0], opaque=True)
        for name, value in tags.items():
            setattr(stream.cctx, name, value)
        for packet in (packet for packet in reader.demux(video=0) if packet.size):
            packet.stream = stream
            writer.mux(packet)
    return destination


@pytest.mark.parametrize(
    ("suffix", "codec", "pixel_format", "options"),
    [
        ("mov", "prores_ks", "yuv422p10le", {}),
        ("mov", "dnxhd", "yuv422p10le", {"profile": "dnxhr_hqx"}),
        ("mp4", "libx265", "yuv420p10le", {}),
        ("mkv", "libx265", "yuv420p10le", {}),
        ("mkv", "libx264", "yuv420p", {}),
        ("mkv", "ffv1", "yuv422p10le", {}),
        ("webm", "libvpx-vp9", "yuv420p", {}),
    ],
)
def test_container_tags_fill_unspecified_ones(tmp_path, suffix, codec, pixel_format, options):
    clip = make_frames(2, 256, 128)
    frames = [to_yuv(rgb / 255, pixel_format, "bt2020") for rgb in clip]
    untagged = encode_video(tmp_path / f"untagged.{suffix}", frames, codec, pixel_format, options=options)
    tagged = remux_with_tags(untagged, tmp_path / f"tagged.{suffix}", **PQ_TAGS)
    info = open_clip(tagged).info
    assert (info.color.matrix, info.color.transfer, open_clip(tagged).color_codes) == ("bt2020", "pq", (9, 9, 16))
    assert np.array_equal(read_levels(tagged), read_levels(untagged, color="bt2020,pq"))
    assert compute_mean_error(tagged, clip, color="sdr") < 1.5


@pytest.mark.parametrize(("suffix", "codec"), [("mp4", "libx265"), ("mkv", "libx264")])
def test_container_full_range_applies_to_untagged_bitstream(tmp_path, suffix, codec):
    frames = [to_yuv(rgb / 255, "yuv420p", "bt709", full=True) for rgb in CLIP]
    untagged = encode_video(tmp_path / f"untagged.{suffix}", frames, codec)
    tags = {"colorspace": 1, "color_primaries": 1, "color_trc": 1, "color_range": 2}
    assert compute_mean_error(remux_with_tags(untagged, tmp_path / f"tagged.{suffix}", **tags), CLIP) < 1.5


def test_bitstream_tags_override_container_tags(tmp_path):
    options = {"colorspace": "1", "color_primaries": "1", "color_trc": "1"}
    tagged = remux_with_tags(encode_video(tmp_path / "a.mp4", CLIP, options=options), tmp_path / "b.mp4", **PQ_TAGS)
    assert open_clip(tagged).color_codes == (1, 1, 1)


def add_clean_aperture(path, size, offset):
    """Insert a `clap` box into the sample description of a MOV whose `moov` box comes last."""
    content = bytearray(path.read_bytes())
    box = struct.pack(">I4s8i", 40, b"clap", size[0], 1, size[1], 1, offset[0], 1, offset[1], 1)
    entry = content.rindex(b"stsd") + 12
    starts = [content.rindex(name) - 4 for name in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd")]
    for start in (*starts, entry):
        struct.pack_into(">I", content, start, struct.unpack_from(">I", content, start)[0] + len(box))
    content[entry + 86 : entry + 86] = box
    path.write_bytes(content)
    return path


@pytest.mark.parametrize("suffix", ["mov", "mkv"])
@pytest.mark.parametrize(("offset", "origin"), [((0, 0), (8, 8)), ((4, -2), (12, 6)), ((1, 1), (8, 8))])
def test_tagged_crop_is_applied(tmp_path, suffix, offset, origin):
    whole = encode_video(tmp_path / "whole.mov", make_frames(40, 160, 96), options={"g": "10"})
    expected = read_levels(whole)[:, origin[1] :, origin[0] :][:, :80, :144]
    cropped = remux_with_tags(add_clean_aperture(whole, (144, 80), offset), tmp_path / f"cropped.{suffix}")
    clip = open_clip(cropped)
    assert clip.info.notes == ["cropped from 160x96 to 144x80, as tagged"]
    assert np.abs(read_levels(clip) - expected)[:, 2:-2, 2:-2].max() < 1e-3  # Chroma is clamped at the new edges.
    assert np.abs(255 * next(clip.iter_frames([35])).read_rgb() - expected[35])[2:-2, 2:-2].max() < 1e-3


OTHER_CONTAINERS = {
    "a.wmv": {"codec": "wmv2", "options": {"qmax": "2"}},
    "a.flv": {},
    "sorenson.flv": {"codec": "flv", "options": {"qmax": "2"}},
    "a.ogv": {"codec": "libvpx"},
    "a.ivf": {"codec": "libvpx-vp9"},
    "a.nut": {"codec": "ffv1"},
}


def write_other_container(path):
    if path.name in OTHER_CONTAINERS:
        return encode_video(path, CLIP, **OTHER_CONTAINERS[path.name])
    first, *others = map(Image.fromarray, CLIP)
    first.save(path, save_all=True, append_images=others, duration=40, lossless=path.stem != "lossy", quality=95)
    return path


@pytest.mark.parametrize("name", [*OTHER_CONTAINERS, "a.webp", "lossy.webp", "a.png"])
def test_other_containers_are_read_whole_or_rejected(tmp_path, name):
    path = write_other_container(tmp_path / name)
    assert compute_mean_error(path, CLIP) < (1e-4 if name in ("a.webp", "a.png") else 2.5)
    assert [
        frame.time_seconds - open_clip(path).start_seconds for frame in open_clip(path).iter_frames()
    ] == pytest.approx(np.arange(12) / 25)
    content, whole = path.read_bytes(), read_levels(path)
    for length in np.random.default_rng(0).integers(1, len(content), 20):
        path.write_bytes(content[:length])
        try:
            levels = read_levels(path)
        except InputError:
            continue
        assert np.array_equal(levels, whole), f"cut at {length} of {len(content)}"


def test_y4m_on_standard_input(tmp_path):
    path = encode_video(tmp_path / "a.y4m", CLIP, "rawvideo")
    (temporary := tmp_path / "temporary").mkdir()

    def run_measure(*arguments):
        command = ["env", f"TMPDIR={temporary}", sys.executable, "-m", "flickerlab", "measure", "-", *arguments]
        return subprocess.run([*command, "--metrics", "psnr"], input=path.read_bytes(), capture_output=True)

    result = json.loads(run_measure("--reference", path, "--json", "-", "--report", tmp_path / "report").stdout)
    assert (result["metrics"]["psnr"]["value"], result["inputs"]["output"]["frames"]) == ("Infinity", 12)
    assert "data:image/webp" in (tmp_path / "report" / "index.html").read_text()
    assert (
        "standard input" in flickerlab.write_report(tmp_path / "report" / "result.json", tmp_path).missing_images_reason
    )
    assert b"Only one clip" in run_measure("--reference", "-").stderr
    assert list(temporary.glob(".flickerlab*")) == []


def test_oversized_y4m_error_reports_size(tmp_path):
    (tmp_path / "a.y4m").write_bytes(b"YUV4MPEG2 W20000 H20000 F25:1 Ip A1:1 C420\nFRAME\n")
    with pytest.raises(InputError, match="20000x20000, and a side may be at most 16,384"):
        open_clip(tmp_path / "a.y4m")


@pytest.mark.parametrize("level", ["3", "4"])
@pytest.mark.parametrize("index", [0, 5, 11])
def test_changed_byte_in_ffv1_is_rejected(tmp_path, level, index):
    path = encode_video(tmp_path / "a.mkv", CLIP, "ffv1", options={"level": level, "strict": "-2", "g": "1"})
    assert compute_mean_error(path, CLIP) < 1.5
    with av.open(path) as container:
        packet = bytes(list(container.demux(video=0))[index])
    content = bytearray(path.read_bytes())
    content[content.index(packet) + len(packet) // 3] ^= 1
    path.write_bytes(content)
    with pytest.raises(InputError, match=f"frame {index} fails its checksum"):
        read_levels(path)


def merge_fields(fields):
    frames = fields[::2].copy()
    frames[:, 1::2] = fields[1::2, 1::2]
    return frames


def encode_flagged_mpeg2(path, frames):
    return encode_video(path, frames, "mpeg2video", options={"flags": "+ildct+ilme", "field_order": "tt"})


def test_small_interlaced_object_is_rejected(tmp_path):
    fields = np.repeat(make_frames(1, 720, 576), 16, axis=0)
    for index, field in enumerate(fields):
        cv2.circle(field, (200 + 4 * index, 301), 10, (255, 255, 255), -1)
    with pytest.raises(InputError, match=r"interlaced.*bwdif"):
        read_levels(encode_flagged_mpeg2(tmp_path / "woven.mpg", merge_fields(fields)))
    fields[:, 96:112:2, 96:128] = 0  # Static one-pixel stripes, as in a graphic.
    assert len(read_levels(encode_flagged_mpeg2(tmp_path / "progressive.mpg", fields[::2]))) == 8


@pytest.mark.parametrize("name", ["blackswan", "ferris", "street", "tears", "old_film"])
def test_real_progressive_footage_that_is_only_flagged_is_read(data, tmp_path, name):
    clip = footage.load_excerpt(name, 10, 12, crop=(640, 352))
    assert len(read_levels(encode_flagged_mpeg2(tmp_path / "a.mpg", clip))) == 12


def test_container_field_order_enables_combing_check(tmp_path):
    flagged = remux_with_tags(encode_video(tmp_path / "a.mkv", merge_fields(CLIP)), tmp_path / "b.mkv", field_order=2)
    with pytest.raises(InputError, match="interlaced"):
        open_clip(flagged)


def write_copy(source, destination):
    clip = open_clip(source)
    write_derived_clip(
        destination, clip, ((frame, frame.to_signal().read_rgb()) for frame in clip.iter_frames()), warn=lambda _: None
    )
    return destination


@pytest.mark.parametrize("source", ["a.ts", "a.mkv", "a.nut"])
@pytest.mark.parametrize("destination", ["b.mkv", "b.mp4"])
def test_start_offset_is_removed(tmp_path, source, destination):
    path = encode_video(tmp_path / source, make_frames(25), muxer={"output_ts_offset": "36000"}, audio_seconds=1)
    assert open_clip(path).expected_frames < 35

    def measure_audio_lead(container):
        first = dict.fromkeys(("audio", "video"))
        for packet in (packet for packet in container.demux() if packet.size):
            first[packet.stream.type] = first[packet.stream.type] or [float(packet.pts * packet.time_base)]
        return first["video"][0] - first["audio"][0]

    with av.open(path) as before, av.open(write_copy(path, tmp_path / destination)) as after:
        assert 1 <= after.duration / av.time_base < 1.4
        assert measure_audio_lead(after) == pytest.approx(measure_audio_lead(before), abs=0.005)


@pytest.mark.parametrize("primaries", [11, 12, 9, 8])
def test_hdr_primaries_are_kept(tmp_path, primaries):
    options = {"colorspace": "9", "color_primaries": str(primaries), "color_trc": "16"}
    path = encode_video(tmp_path / "a.mkv", CLIP, "ffv1", "yuv420p10le", options=options)
    assert open_clip(write_copy(path, tmp_path / "b.mkv")).color_codes == (9, primaries, 16)
    assert any("primaries" in guess for guess in open_clip(path).info.guessed) == (primaries == 8)


@pytest.mark.parametrize("frames", [None, "40:"])
def test_event_in_a_variable_rate_clip_has_its_timestamp(tmp_path, frames):
    truth = footage.make_scene(60, speed=0.3)
    output = truth.copy()
    output[50:56:2, 16:40, 16:40] //= 2
    ticks = [100 + tick for tick in (*range(0, 50, 2), *range(50, 85))]  # Frame 50 is shown 3 s after frame 0.
    paths = [encode_video(tmp_path / f"{index}.mkv", clip, ticks=ticks) for index, clip in enumerate((output, truth))]
    result = flickerlab.measure(*paths, metrics="local_flicker", frames=frames)
    flickerlab.write_report(result, tmp_path)
    event = result.events[0]
    assert event.start_seconds == pytest.approx(3 + (event.first_frame - 50) / 25)
    with (tmp_path / "events.csv").open(newline="") as file:
        row = next(csv.DictReader(file))
    assert float(row["seconds"]) == pytest.approx(event.start_seconds)
    *_, seconds, frame = map(int, row["timecode"].split(":"))
    assert seconds + frame / round(result.inputs["output"].frame_rate) == pytest.approx(event.start_seconds, abs=0.03)
    assert row["timecode"] in (tmp_path / "markers.edl").read_text()
