"""Later passes seek, and return the same frames as a sequential pass."""

import av
import numpy as np
import pytest

import footage
from flickerlab.video import file_clip
from flickerlab.video.read import open_clip

REQUESTED_INDICES = [2, 47, 48, 95, 119]


def write_clip(path, codec, options):
    with av.open(str(path), "w") as file:
        stream = file.add_stream(codec, 25, {"g": "12", **options}, width=96, height=64, pix_fmt="yuv420p")
        for rgb in footage.make_scene(120):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(rgb, "rgb24")))
        file.mux(stream.encode())
    return path


@pytest.mark.parametrize(
    ("name", "codec", "options", "skips"),
    [
        ("a.mp4", "libx264", {}, True),
        ("a.mkv", "libx264", {"x264-params": "open-gop=1"}, True),
        ("a.mkv", "libx265", {"x265-params": "log-level=none"}, True),
        ("a.mkv", "ffv1", {}, True),
        ("a.mp4", "libx264", {"x264-params": "intra-refresh=1"}, False),
        ("a.ts", "libx264", {}, False),
        ("a.avi", "libx264", {}, False),
        ("a.264", "libx264", {}, False),
    ],
)
def test_seek_matches_sequential_decode(tmp_path, monkeypatch, name, codec, options, skips):
    clip = open_clip(write_clip(tmp_path / name, codec, options))
    frames = list(clip.iter_frames())
    full_passes, decode_stream = [], file_clip.decode_stream
    monkeypatch.setattr(
        file_clip, "decode_stream", lambda *a, **k: (full_passes.append(p) or p for p in decode_stream(*a, **k))
    )
    for index, frame in zip(REQUESTED_INDICES, clip.to_picklable().iter_frames([*REQUESTED_INDICES, 500]), strict=True):
        assert np.array_equal(frame.read_rgb(), frames[index].read_rgb())
        assert frame.time_seconds == frames[index].time_seconds
    assert len(full_passes) < 12 or not skips


def test_frames_past_a_partial_first_pass_are_still_read(tmp_path):
    path = write_clip(tmp_path / "a.mp4", "libx264", {})
    clip, frames = open_clip(path), list(open_clip(path).iter_frames())
    list(clip.iter_frames(range(60)))
    assert all(
        np.array_equal(f.read_rgb(), frames[i].read_rgb())
        for i, f in zip(REQUESTED_INDICES, clip.iter_frames(REQUESTED_INDICES), strict=True)
    )
