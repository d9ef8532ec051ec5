import json
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import av
import numpy as np
import pytest

from flickerlab.errors import InputError
from video.encoding import encode_image, encode_video, make_frames, read_levels, write_images

CLIP = make_frames(12)
TRIALS = 12
VIDEOS = {
    "front.mp4": {"muxer": {"movflags": "faststart"}, "audio_seconds": 1},
    "hevc.mp4": {"codec": "libx265"},
    "prores.mov": {"codec": "prores_ks", "pixel_format": "yuv422p10le", "muxer": {"movflags": "faststart"}},
    "h264.mkv": {"options": {"g": "4"}, "audio_seconds": 1},
    "ffv1.mkv": {"codec": "ffv1", "options": {"level": "3"}},
    "vp9.webm": {"codec": "libvpx-vp9"},
    "mpeg4.avi": {"codec": "mpeg4"},
    "raw.y4m": {"codec": "rawvideo"},
    "palette.gif": {"codec": "gif", "pixel_format": "rgb8"},
    "mpeg2.mxf": {"codec": "mpeg2video"},
    "raw.264": {},
    "h264.ts": {},
}
FORMATS_WITHOUT_LENGTH = {"raw.264", "h264.ts"}
IMAGES = ["a.png", "a.jpg", "a.tif", "a.bmp", "float.tif", "a.dpx", "a.exr"]


def write_originals(directory):
    for name, settings in VIDEOS.items():
        encode_video(directory / name, CLIP, **settings)
    write_images(directory, [CLIP[0]] * 4 + [CLIP[0].astype(np.float32) / 255], IMAGES[:5])
    encode_image(directory / "a.dpx", CLIP[0], "dpx")
    encode_image(directory / "a.exr", CLIP[0], "exr", "gbrpf32le", {"compression": "zip16"})


def write_oversized(directory):
    """Small files whose headers claim 17,000 x 15,000 pixels."""
    png = (directory / "a.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", 17_000, 15_000) + png[24:29]
    (directory / "huge.png").write_bytes(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])
    for name, stated, claimed in [
        ("a.jpg", struct.pack(">HH", 64, 96), struct.pack(">HH", 15_000, 17_000)),
        ("raw.y4m", b"W96 H64", b"W17000 H15000"),
        ("palette.gif", struct.pack("<HH", 96, 64), struct.pack("<HH", 17_000, 15_000)),
        ("a.dpx", struct.pack("<II", 96, 64), struct.pack("<II", 17_000, 15_000)),
    ]:
        (directory / f"huge{Path(name).suffix}").write_bytes(
            (directory / name).read_bytes().replace(stated, claimed, 1)
        )


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("the memory cap needs Linux")
    directory = tmp_path_factory.mktemp("damage")
    write_originals(directory)
    write_oversized(directory)
    rng = np.random.default_rng(0)
    for name in [*VIDEOS, *IMAGES]:
        content = np.fromfile(directory / name, np.uint8)
        for trial in range(TRIALS):
            content[: rng.integers(len(content))].tofile(directory / f"cut{trial}-{name}")
            damaged = content.copy()
            max_offset = len(content) if trial % 2 else min(len(content), 600)
            damaged[rng.integers(max_offset, size=1 + trial)] = rng.integers(256, size=1 + trial)
            damaged.tofile(directory / f"hit{trial}-{name}")
    reader = Path(__file__).with_name("read_capped.py")
    run = subprocess.run([sys.executable, reader, directory], capture_output=True, text=True, timeout=120)
    # OpenImageIO lets libpng print the error that the refusal repeats.
    assert (run.returncode, [line for line in run.stderr.splitlines() if not line.startswith("libpng error")]) == (
        0,
        [],
    )
    return json.loads(run.stdout)


@pytest.mark.parametrize("name", [*VIDEOS, *IMAGES])
def test_truncated_file_is_rejected_unless_frames_are_intact(report, name):
    whole = report["outcomes"][name]
    assert whole["frames"] == (len(CLIP) if name in VIDEOS else 1)
    cuts = [report["outcomes"][f"cut{trial}-{name}"] for trial in range(TRIALS)]
    assert any(name in cut.get("refusal", "") for cut in cuts)
    if name not in FORMATS_WITHOUT_LENGTH:
        assert [cut for cut in cuts if "refusal" not in cut and cut != whole] == []


@pytest.mark.parametrize("name", sorted(VIDEOS.keys() - FORMATS_WITHOUT_LENGTH))
def test_corruption_never_drops_frames_silently(report, name):
    outcomes = [report["outcomes"][f"hit{trial}-{name}"] for trial in range(TRIALS)]
    assert [
        outcome
        for outcome in outcomes
        if "refusal" not in outcome and outcome["frames"] < len(CLIP) and not outcome["notes"]
    ] == []


@pytest.mark.parametrize("name", ["a.png", "ffv1.mkv"])
def test_checksums_are_verified(tmp_path, name):
    path = (
        encode_image(tmp_path / name, CLIP[0])
        if name in IMAGES
        else encode_video(tmp_path / name, CLIP, **VIDEOS[name])
    )
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    with pytest.raises(InputError, match="damaged"):
        read_levels(path)


@pytest.mark.parametrize("name", ["a.jpg", "h264.ts", "raw.y4m", "palette.gif"])
def test_tail_truncation_is_detected(tmp_path, name):
    write_originals(tmp_path)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-3])
    with pytest.raises(InputError, match="truncated"):
        read_levels(tmp_path / name)


def test_unknown_size_matroska_is_checked_by_duration(tmp_path):
    path = encode_video(tmp_path / "a.mkv", make_frames(50), "ffv1", muxer={"cluster_time_limit": "500"})
    content = path.read_bytes()
    size_at = content.index(b"\x18\x53\x80\x67") + 4
    content = content[:size_at] + b"\x01" + b"\xff" * 7 + content[size_at + 8 :]
    path.write_bytes(content)
    assert len(read_levels(path)) == 50
    path.write_bytes(content[: content.index(b"\x1f\x43\xb6\x75", len(content) // 3)])
    with pytest.raises(InputError, match=r"of 2\.00 s"):
        read_levels(path)


@pytest.mark.parametrize("suffix", ["png", "jpg", "y4m", "gif", "dpx"])
def test_oversized_header_is_rejected(report, suffix):
    assert "at most 16,384" in report["outcomes"][f"huge.{suffix}"]["refusal"]


def test_nothing_large_is_allocated(report):
    assert report["growth_bytes"] < 200e6


@pytest.mark.parametrize("name", ["front.mp4", "h264.mkv", "mpeg4.avi"])
def test_cut_between_frames_is_rejected(tmp_path, name):
    path = encode_video(tmp_path / name, CLIP, **VIDEOS[name])
    with av.open(path) as container:
        ninth = list(container.demux(video=0))[8]
    path.write_bytes(path.read_bytes()[: ninth.pos + ninth.size])
    with pytest.raises(InputError, match="truncated"):
        read_levels(path)


@pytest.mark.parametrize("name", ["front.mp4", "hevc.mp4", "prores.mov", "h264.mkv", "ffv1.mkv", "vp9.webm"])
@pytest.mark.parametrize("index", [0, 5, 11])
def test_zeroed_frame_is_not_skipped_silently(tmp_path, name, index):
    path = encode_video(tmp_path / name, CLIP, **VIDEOS[name])
    with av.open(path) as container:
        packet = bytes(list(container.demux(video=0))[index])
    path.write_bytes(path.read_bytes().replace(packet, bytes(len(packet))))
    with pytest.raises(InputError, match="damaged"):
        read_levels(path)
