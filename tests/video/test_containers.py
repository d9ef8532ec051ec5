import os
from fractions import Fraction
from itertools import count

import av
import numpy as np
import pytest

from flickerlab.errors import InputError, UsageError
from flickerlab.video.read import open_clip
from video.encoding import (
    add_video,
    compute_mean_error,
    encode_video,
    make_frames,
    mux_frames,
    mux_silence,
    read_levels,
)

CLIP = make_frames(12)
B_FRAMES = {"x264-params": "bframes=3:b-adapt=0"}


def read_timestamps(path):
    return [frame.time_seconds for frame in open_clip(path).iter_frames()]


@pytest.mark.parametrize(
    ("name", "codec", "pixel_format"),
    [
        ("a.mp4", "libx264", "yuv420p"),
        ("a.mp4", "libx265", "yuv420p10le"),
        ("a.mkv", "libsvtav1", "yuv420p"),
        ("a.mkv", "ffv1", "bgr0"),
        ("a.webm", "libvpx-vp9", "yuv420p"),
        ("a.webm", "libvpx", "yuv420p"),
        ("a.mov", "prores_ks", "yuv422p10le"),
        ("a.avi", "mpeg4", "yuv420p"),
        ("a.avi", "libx264", "yuv420p"),
        ("a.avi", "rawvideo", "bgr24"),
        ("a.avi", "rawvideo", "uyvy422"),
        ("a.avi", "rawvideo", "nv12"),
        ("a.y4m", "rawvideo", "yuv444p"),
        ("a.264", "libx264", "yuv420p"),
        ("a.hevc", "libx265", "yuv420p"),
        ("a.ts", "libx264", "yuv420p"),
        ("a.mpg", "mpeg2video", "yuv420p"),
        ("a.mxf", "mpeg2video", "yuv422p"),
    ],
)
def test_frames_decode_in_order_with_timestamps(tmp_path, name, codec, pixel_format):
    path = encode_video(tmp_path / name, CLIP, codec, pixel_format, options=B_FRAMES if codec == "libx264" else None)
    assert np.abs(read_levels(path) - CLIP).mean(axis=(1, 2, 3)).max() < 2.5
    assert np.abs(np.diff(CLIP.astype(int), axis=0)).mean(axis=(1, 2, 3)).min() > 4
    assert np.diff(read_timestamps(path)) == pytest.approx([0.04] * 11)
    assert open_clip(path).info.frame_rate == 25


def test_gif(tmp_path):
    primaries = (CLIP > 128).astype(np.uint8) * 255
    path = encode_video(tmp_path / "a.gif", primaries, "gif", "rgb8")
    assert compute_mean_error(path, primaries) < 2
    assert read_timestamps(path) == pytest.approx(np.arange(12) / 25)


def test_requested_indices_and_frame_count(tmp_path):
    clip = open_clip(encode_video(tmp_path / "a.mkv", CLIP, "ffv1", "bgr0"))
    assert clip.expected_frames == 12
    assert np.array_equal([np.rint(255 * frame.read_rgb()) for frame in clip.iter_frames([0, 4, 5])], CLIP[[0, 4, 5]])
    assert clip.info.frames is None
    assert len(list(clip.iter_frames(count(1, 5)))) == 3
    assert clip.info.frames == 12
    with pytest.raises(ValueError, match="ascend"):
        list(clip.iter_frames([3, 3]))


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_variable_rate_and_longer_audio(tmp_path, name):
    ticks = [0, 1, 2, 9, 10, 11, 12, 40, 41, 42, 45, 46]
    path = encode_video(tmp_path / name, CLIP, options=B_FRAMES, ticks=ticks, audio_seconds=5)
    stamps = np.array(read_timestamps(path))
    assert stamps - stamps[0] == pytest.approx(np.array(ticks) / 25)


def test_edit_list_hides_frames(tmp_path):
    path = encode_video(tmp_path / "a.mp4", CLIP, options=B_FRAMES, ticks=range(-3, 9))
    assert compute_mean_error(path, CLIP[3:]) < 1.5
    clip = open_clip(path)
    assert (clip.expected_frames, clip.info.notes) == (9, ["an edit list shows 9 of its 12 frames"])


@pytest.mark.parametrize(
    ("name", "muxer"), [("a.mp4", {"movflags": "frag_keyframe+empty_moov"}), ("a.mkv", {"live": "1"})]
)
def test_files_written_as_a_stream(tmp_path, name, muxer):
    assert compute_mean_error(encode_video(tmp_path / name, CLIP, options={"g": "4"}, muxer=muxer), CLIP) < 1.5


@pytest.mark.parametrize("codec", ["libx264", "libx265"])
def test_open_gop_cut_skips_leading_frames(tmp_path, codec):
    clip = make_frames(24)
    settings = "bframes=3:b-adapt=0:keyint=8:min-keyint=8:scenecut=0:open-gop=1"
    options = {"x264-params": settings} if codec == "libx264" else {"x265-params": f"{settings}:log-level=none"}
    whole = encode_video(tmp_path / "whole.mkv", clip, codec, options=options)
    with av.open(whole) as source, av.open(tmp_path / "cut.mkv", "w") as cut:
        stream = cut.add_stream_from_template(source.streams[0])
        packets = [packet for packet in source.demux() if packet.size]
        start = [index for index, packet in enumerate(packets) if packet.is_keyframe][1]
        assert packets[start + 1].pts < packets[start].pts
        for packet in packets[start:]:
            packet.stream = stream
            cut.mux(packet)
    assert compute_mean_error(tmp_path / "cut.mkv", clip[8:]) < 2


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("mirrored", [False, True])
def test_rotation_and_mirror_tags(tmp_path, degrees, mirrored):
    path = encode_video(
        tmp_path / "a.mp4", CLIP, "libx264rgb", "rgb24", prepare=lambda s: s.set_display_rotation(degrees, mirrored)
    )
    rotated = np.rot90(CLIP, degrees // 90, axes=(1, 2))
    assert compute_mean_error(path, rotated[:, :, ::-1] if mirrored else rotated) < 1e-4
    assert bool(open_clip(path).info.notes) == bool(degrees or mirrored)


def test_slanted_rotation_is_rejected(tmp_path):
    with pytest.raises(InputError, match="multiples of 90"):
        open_clip(encode_video(tmp_path / "a.mp4", CLIP, prepare=lambda stream: stream.set_display_rotation(30)))


@pytest.mark.parametrize(("aspect", "size"), [("4/3", (128, 64)), ("8/9", (96, 72)), ("224/225", (96, 64))])
def test_non_square_pixels_are_stretched_never_shrunk(tmp_path, aspect, size):
    def set_aspect(stream):
        stream.cctx.sample_aspect_ratio = Fraction(aspect)

    path = encode_video(tmp_path / "a.mp4", CLIP, "libx264rgb", "rgb24", prepare=set_aspect)
    frames = [av.VideoFrame.from_ndarray(rgb, "rgb24").reformat(*size) for rgb in CLIP]
    assert compute_mean_error(path, np.stack([frame.to_ndarray() for frame in frames])) < 1
    assert bool(open_clip(path).info.notes) == (size != (96, 64))


def add_cover(container):
    cover = add_video(container, make_frames(1, 256, 256), "png", "rgb24")
    cover.disposition = av.stream.Disposition.attached_pic
    return cover


def test_stream_is_selected_by_disposition_or_index(tmp_path):
    path, small = tmp_path / "a.mp4", make_frames(12, 48, 32)
    with av.open(path, "w") as container:
        streams = [add_video(container, small), add_video(container, CLIP), add_cover(container)]
        streams[1].disposition = av.stream.Disposition.default
        for stream, frames in zip(streams, [small, CLIP, make_frames(1, 256, 256)], strict=True):
            mux_frames(container, stream, frames)
    assert compute_mean_error(path, CLIP) < 1.5
    assert compute_mean_error(path, small, stream=0) < 1.5
    assert open_clip(path).info.notes == ["read stream 1 of video streams 0 (48x32), 1 (96x64)"]
    assert open_clip(path).compute_fingerprint() != open_clip(path, stream=0).compute_fingerprint()
    with pytest.raises(UsageError, match="no video stream 2"):
        open_clip(path, stream=2)


def test_audio_with_cover_art_is_rejected(tmp_path):
    with av.open(tmp_path / "a.mp4", "w") as container:
        audio = container.add_stream("aac", 8000, layout="mono")
        mux_frames(container, add_cover(container), make_frames(1, 256, 256))
        mux_silence(container, audio, 1)
    with pytest.raises(InputError, match="no video stream"):
        open_clip(tmp_path / "a.mp4")


def test_interlaced_is_rejected_but_progressive_that_is_only_flagged_is_read(tmp_path):
    woven = CLIP[::2].copy()
    woven[:, 1::2] = CLIP[1::2, 1::2]
    flagged = {"x264-params": "tff=1"}
    with pytest.raises(InputError, match=r"interlaced.*bwdif"):
        open_clip(encode_video(tmp_path / "woven.mp4", woven, options=flagged))
    with pytest.raises(InputError, match="frame 2 shows combing"):
        read_levels(encode_video(tmp_path / "later.mp4", [CLIP[0], CLIP[0], *woven], options=flagged))
    path = encode_video(tmp_path / "whole.mp4", CLIP, options=flagged)
    assert compute_mean_error(path, CLIP) < 1.5
    assert "flagged as interlaced" in open_clip(path).info.notes[0]


def test_size_change_is_named_even_in_skipped_frames(tmp_path):
    parts = [encode_video(tmp_path / "a.264", frames).read_bytes() for frames in (CLIP, make_frames(4, 128, 64))]
    (tmp_path / "a.264").write_bytes(b"".join(parts))
    with pytest.raises(InputError, match="from 96x64 to 128x64 at frame 12"):
        list(open_clip(tmp_path / "a.264").iter_frames([0, 99]))


def test_one_frame_opens(tmp_path):
    assert compute_mean_error(encode_video(tmp_path / "a.mp4", CLIP[:1]), CLIP[:1]) < 1.5


@pytest.mark.parametrize("name", ["a b é.mp4", "a:b.mp4", "y%d.mp4", "<a>.mp4", "-i.mp4", "concat:a|b", "a[1]*.mp4"])
def test_special_characters_in_paths_are_literal(tmp_path, monkeypatch, name):
    encode_video(tmp_path / "plain.mp4", CLIP).rename(tmp_path / name)
    monkeypatch.chdir(tmp_path)
    assert compute_mean_error(name, CLIP) < 1.5


def test_latin_1_tags(tmp_path):
    path = encode_video(
        tmp_path / "a.mp4", CLIP, prepare=lambda stream: stream.container.metadata.update(title="cafe!")
    )
    path.write_bytes(path.read_bytes().replace(b"cafe!", b"caf\xe9!"))
    assert len(read_levels(path)) == 12


@pytest.mark.parametrize("name", ["posing.mp4", "posing.m3u8", "posing.txt"])
@pytest.mark.parametrize(
    "text",
    [
        "ffconcat version 1.0\nfile real.ts\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:0.48,\nreal.ts\n#EXT-X-ENDLIST\n",
        "FFmpeg would draw these words as a video.\n" * 200,
    ],
    ids=["concat", "playlist", "text"],
)
def test_playlists_and_text_are_rejected(tmp_path, name, text):
    encode_video(tmp_path / "real.ts", CLIP)
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match="not a video"):
        open_clip(tmp_path / name)


def test_empty_files_pipes_and_non_paths_are_rejected(tmp_path):
    real = encode_video(tmp_path / "real.ts", CLIP)
    (tmp_path / "empty.mp4").touch()
    os.mkfifo(tmp_path / "pipe.mp4")
    causes = {tmp_path / "empty.mp4": "is empty", tmp_path / "pipe.mp4": "a pipe", f"concat:{real}": "does not exist"}
    for source, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            open_clip(source)
    for source in ("", [real]):
        with pytest.raises(UsageError, match="Expected a path"):
            open_clip(source)


@pytest.mark.parametrize(("size", "cause"), [((30, 64), "at least 32"), ((16_400, 32), "at most 16,384")])
def test_sizes_past_the_limits(tmp_path, size, cause):
    with pytest.raises(InputError, match=cause):
        open_clip(encode_video(tmp_path / "a.mkv", make_frames(1, *size), "ffv1", "bgr0"))


def test_fingerprint_depends_on_content_and_color_not_name(tmp_path):
    path = encode_video(tmp_path / "a.y4m", CLIP, "rawvideo")
    original = open_clip(path).compute_fingerprint()
    path = path.rename(tmp_path / "b.y4m")
    assert open_clip(path).compute_fingerprint() == original != open_clip(path, color="full").compute_fingerprint()
    path.write_bytes(path.read_bytes()[:-1] + b"\0")
    assert open_clip(path).compute_fingerprint() != original
