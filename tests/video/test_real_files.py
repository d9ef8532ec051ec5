import cv2
import numpy as np
import pytest

from flickerlab.video.interlace import is_combed
from flickerlab.video.read import open_clip

# Frames, displayed width and height, bit depth, matrix, range, transfer.
EXPECTED = {
    "odd/av1_video.mkv": "125 640 360 8 bt709 limited sdr",
    "odd/bt601_full_range.mp4": "60 320 240 8 bt601 full sdr",
    "odd/bt601_limited_range.mp4": "60 320 240 8 bt601 limited sdr",
    "odd/h264_10bits.mp4": "30 200 200 10 bt601 limited sdr",
    "odd/nasa_13013.mp4": "390 480 270 8 bt709 limited sdr",
    "odd/nasa_13013_hdr.mp4": "325 320 180 10 bt2020 limited pq",
    "odd/nasa_13013_rotated.mp4": "17 270 480 8 bt709 limited sdr",
    "odd/nasa_13013_vfr.mp4": "50 480 270 8 bt709 limited sdr",
    "odd/roof_hdr10_1080p.mp4": "28 1920 1080 10 bt2020 limited pq",
    "odd/test_non_zero_start.mp4": "12 200 112 8 bt601 limited sdr",
    "odd/testsrc2_odd_height_and_width_444_10bit.mp4": "25 321 241 10 bt601 limited sdr",
    "clips/bbb_4k60_animation.mkv": "600 3840 2160 8 bt709 limited sdr",
    "clips/blackswan_480p.mp4": "50 854 480 8 bt601 limited sdr",
    "clips/dog_720p.mp4": "289 1280 720 8 bt709 limited sdr",
    "clips/ferris_720p.mp4": "60 1280 720 8 bt709 limited sdr",
    "clips/old_film_360p.mp4": "96 640 360 8 bt601 full sdr",
    "clips/panel_4k60_portrait.mp4": "18 2160 3840 8 bt601 full sdr",
    "clips/street_1080p.264": "54 1920 1080 8 bt709 full sdr",
    "clips/tears_of_steel_cuts.webm": "1691 800 332 8 bt601 limited sdr",
}


@pytest.mark.parametrize("name", EXPECTED)
def test_full_decode_writes_nothing_to_stderr(data, capfd, name):
    clip = open_clip(data / name)
    times = [frame.time_seconds for frame in clip.iter_frames()]
    info, color = clip.info, clip.info.color
    actual = len(times), info.width, info.height, info.bit_depth, color.matrix, color.range, color.transfer
    assert " ".join(map(str, actual)) == EXPECTED[name]
    assert np.diff(times).min() > 0
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    "name", ["nasa_13013_rotated.mp4", "bt601_full_range.mp4", "bt601_limited_range.mp4", "test_non_zero_start.mp4"]
)
def test_frames_match_opencv(data, name):
    _, expected = cv2.VideoCapture(str(data / "odd" / name)).read()
    frame = next(open_clip(data / "odd" / name).iter_frames())
    # OpenCV's conversion is about one level darker and repeats chroma samples.
    assert np.abs(cv2.blur(255 * frame.read_rgb() - expected[..., ::-1], (8, 8))).mean() < 2


@pytest.mark.parametrize("name", ["street_1080p.264", "blackswan_480p.mp4", "dog_720p.mp4", "old_film_360p.mp4"])
def test_combing_is_distinguished_from_fine_detail(data, name):
    first, second = open_clip(data / "clips" / name).iter_frames([10, 11])
    woven = first.read_luma()
    woven[1::2] = second.read_luma()[1::2]
    assert not is_combed(first)
    assert is_combed(next(open_clip(woven[None]).iter_frames()))


def test_late_start_keeps_its_timestamp(data):
    assert next(open_clip(data / "odd/test_non_zero_start.mp4").iter_frames()).time_seconds == pytest.approx(
        8.333, abs=1e-3
    )
