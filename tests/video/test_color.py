import av
import numpy as np
import pytest

from flickerlab.errors import InputError, UsageError
from flickerlab.video.read import open_clip
from video.encoding import (
    MATRICES,
    compute_mean_error,
    encode_image,
    encode_video,
    from_planes,
    make_frames,
    read_levels,
    to_yuv,
)

CLIP = make_frames(3)


def make_tags(matrix, full=False):
    return {"colorspace": str(MATRICES[matrix][2]), "color_range": "pc" if full else "tv"}


@pytest.mark.parametrize("matrix", MATRICES)
@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize("pixel_format", ["yuv420p", "yuv422p10le", "yuv420p10le", "yuv444p"])
def test_decode_is_unbiased_within_one_level(tmp_path, matrix, full, pixel_format):
    frames = [to_yuv(rgb / 255, pixel_format, matrix, full) for rgb in CLIP]
    path = encode_video(
        tmp_path / "a.mp4", frames, "libx264", pixel_format, options=make_tags(matrix, full) | {"crf": "1"}
    )
    difference = read_levels(path) - CLIP
    assert np.abs(difference).mean() < 1
    assert np.abs(difference.mean(axis=(0, 1, 2))).max() < 0.25
    info = open_clip(path).info
    assert (info.color.matrix, info.color.range, info.guessed) == (matrix, "full" if full else "limited", [])


@pytest.mark.parametrize(
    ("matrix", "red", "green"), [("bt601", (81, 90, 240), (145, 54, 34)), ("bt709", (63, 102, 240), (173, 42, 26))]
)
def test_colour_bars_decode_to_primaries(tmp_path, matrix, red, green):
    frames = [from_planes([np.full((32, 32), code) for code in levels], "yuv444p") for levels in (red, green)]
    path = encode_video(tmp_path / "a.mkv", frames, "ffv1", "yuv444p", options=make_tags(matrix))
    assert read_levels(path)[:, 0, 0] == pytest.approx(np.array([[255, 0, 0], [0, 255, 0]]), abs=1.5)


@pytest.mark.parametrize(("lines", "matrix"), [(718, "bt601"), (720, "bt709")])
def test_missing_matrix_is_inferred_from_height_and_reported(tmp_path, lines, matrix):
    clip = make_frames(1, 32, lines)
    path = encode_video(tmp_path / "a.y4m", [to_yuv(clip[0] / 255, matrix=matrix)], "rawvideo", "yuv444p")
    assert compute_mean_error(path, clip) < 0.6
    assert matrix in open_clip(path).info.guessed[0]


def test_override_takes_precedence_over_tag(tmp_path):
    frames = [to_yuv(rgb / 255, matrix="bt709", full=True) for rgb in CLIP]
    path = encode_video(tmp_path / "a.mkv", frames, "ffv1", "yuv444p", options=make_tags("bt601"))
    assert compute_mean_error(path, CLIP) > 4
    assert compute_mean_error(path, CLIP, color="709, FULL") < 0.6


def test_unsupported_matrix_is_rejected(tmp_path):
    with pytest.raises(InputError, match="matrix that is not supported"):
        open_clip(encode_video(tmp_path / "a.mp4", CLIP, options={"colorspace": "ictcp"}))


@pytest.mark.parametrize("color", ["rec709", "601,709", "full,limited", "pq,sdr"])
def test_bad_override_is_rejected(color):
    with pytest.raises(UsageError, match="bt601"):
        open_clip(CLIP, color=color)


@pytest.mark.parametrize("bits", [10, 12, 16])
def test_one_level_difference_is_preserved(tmp_path, bits):
    middle, pixel_format = np.full((32, 32), 2 ** (bits - 1)), f"yuv444p{bits}le"
    frames = [from_planes([middle + step, middle, middle], pixel_format) for step in (0, 1)]
    before, after = open_clip(encode_video(tmp_path / "a.mkv", frames, "ffv1", pixel_format)).iter_frames()
    for view in (
        lambda frame: frame.read_rgb(),
        lambda frame: frame.read_luma(),
        lambda frame: frame.read_downscaled(5, 5),
    ):
        assert view(after) - view(before) == pytest.approx(1 / (219 * 2 ** (bits - 8)), rel=0.02)


@pytest.mark.parametrize(("siting", "x", "y"), [("left", 0, 0.5), ("center", 0.5, 0.5), ("topleft", 0, 0)])
def test_chroma_siting_follows_tag(tmp_path, siting, x, y):
    rows, columns = np.mgrid[:16, :16]
    planes = [np.full((32, 32), 128), 96 + 2 * (2 * columns + x), 96 + 2 * (2 * rows + y)]
    options = {"chroma_sample_location": siting}
    subsampled = encode_video(tmp_path / "a.mkv", [from_planes(planes, "yuv420p")], "ffv1", options=options)
    rows, columns = np.mgrid[:32, :32]
    whole = from_planes([planes[0], 96 + 2 * columns, 96 + 2 * rows], "yuv444p")
    difference = read_levels(subsampled) - read_levels(encode_video(tmp_path / "b.mkv", [whole], "ffv1", "yuv444p"))
    assert np.abs(difference[0, 1:-1, 1:-1]).max() < 1e-3


def test_odd_sizes_with_subsampled_chroma(tmp_path):
    clip = make_frames(2, 97, 65)
    assert (
        compute_mean_error(
            encode_video(tmp_path / "a.mkv", clip, "ffv1", options={"chroma_sample_location": "left"}), clip
        )
        < 1
    )


def to_srgb_levels(light):
    return 255 * (1.055 * np.asarray(light) ** (1 / 2.4) - 0.055)


def to_pq_signal(nits):
    power = (np.asarray(nits) / 10_000) ** 0.1593017578125
    return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375


def write_hdr_file(path, signals, transfer):
    frames = [to_yuv(signal * np.ones((32, 32, 3)), "yuv444p16le", "bt2020") for signal in signals]
    options = make_tags("bt2020") | {"color_trc": transfer, "color_primaries": "bt2020"}
    return encode_video(path, frames, "ffv1", "yuv444p16le", options=options)


@pytest.mark.parametrize(
    ("transfer", "name", "signals"),
    [("smpte2084", "pq", to_pq_signal([26, 203, 1000])), ("arib-std-b67", "hlg", [0.3785, 0.75, 1])],
)
def test_hdr_grey_card_white_and_peak_follow_one_curve(tmp_path, transfer, name, signals):
    clip = open_clip(write_hdr_file(tmp_path / "a.mkv", signals, transfer))
    expected = to_srgb_levels([26 / 203, 0.75, 0.9493])
    assert [255 * frame.read_rgb().mean() for frame in clip.iter_frames()] == pytest.approx(expected, abs=0.5)
    assert [255 * frame.read_luma().mean() for frame in clip.iter_frames()] == pytest.approx(expected, abs=0.5)
    assert (clip.info.color.transfer, clip.info.color.transform) == (name, "soft-knee-203")


def test_hdr_primaries_are_converted_and_the_curve_ignores_the_rest_of_the_frame(tmp_path):
    light = np.array([0.4, 0.1, 0.05])
    to_bt2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
    plain = to_pq_signal(203 * to_bt2020 @ light) * np.ones((32, 32, 3))
    flash = plain.copy()
    flash[8:] = 1
    path = write_hdr_file(tmp_path / "a.mkv", [plain, flash], "smpte2084")
    assert read_levels(path)[:, 0, 0] == pytest.approx(np.stack([to_srgb_levels(light)] * 2), abs=0.2)
    assert compute_mean_error(path, 255 * np.stack([plain, flash]), color="sdr") < 0.1


@pytest.mark.parametrize("precision", ["half", "float"])
def test_exr_is_linear_light_and_is_not_clipped_at_one(tmp_path, precision):
    def write_exr(light):
        frame = av.VideoFrame.from_ndarray(light, "gbrpf32le")
        return encode_image(tmp_path / "a.exr", frame, "exr", options={"format": precision})

    light = np.full((32, 32, 3), [0.18, 0.3, 0.05], np.float32)
    light[1], light[2], light[3] = 2, 4, np.inf
    levels = read_levels(write_exr(light))[0, :, 0]
    assert levels[0] == pytest.approx(to_srgb_levels([0.18, 0.3, 0.05]), abs=0.1)
    assert levels[1, 0] + 3 < levels[2, 0] < levels[3, 0] <= 255
    assert read_levels(write_exr(light.clip(0, 1)), color="sdr")[0, 0, 0] == pytest.approx(255 * light[0, 0], abs=0.1)
    light[5] = np.nan
    with pytest.raises(InputError, match="NaN"):
        open_clip(write_exr(light))
