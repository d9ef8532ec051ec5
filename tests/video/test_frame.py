import cv2
import numpy as np
import pytest

from flickerlab.ops.box import Box
from flickerlab.video.color import Coding
from flickerlab.video.frame import Frame
from flickerlab.video.hdr import ToneMap
from flickerlab.video.read import open_clip
from flickerlab.video.view import View

SIZE = (403, 301)
VIEWS = [View(SIZE), View(SIZE, 1, True, True, False), View(SIZE, 4 / 3, False, True, True), View(SIZE, 0.9, True)]


def make_noise_frame(view, chroma=(2, 2), spread=127, tone_map=None):
    rng = np.random.default_rng(0)
    shapes = [SIZE[::-1]] + [(-(-SIZE[1] // chroma[1]), -(-SIZE[0] // chroma[0]))] * 2
    planes = tuple(rng.integers(128 - spread, 128 + spread, shape, np.uint8) for shape in shapes)
    return Frame(planes, Coding("yuv", 8, False, "bt709", "limited", tone_map), view, cosited=(True, False))


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize(
    ("chroma", "tone_map"), [((2, 2), None), ((2, 1), None), ((4, 1), None), ((1, 1), ToneMap("hlg", "bt2020"))]
)
def test_box_equals_the_same_crop_of_the_whole(view, chroma, tone_map):
    frame = make_noise_frame(view, chroma, tone_map=tone_map)
    whole = frame.read_rgb()
    assert whole.shape == (frame.height, frame.width, 3)
    assert 0 <= whole.min() < whole.max() <= 1
    corner = Box(frame.width - 7, frame.height - 5, 7, 5)
    for box in (Box(0, 0, 1, 1), Box(1, 3, 50, 41), Box(34, 20, 201, 200), Box(9, 0, 1, 99), corner):
        part = frame.read_rgb(box)
        assert part.dtype == np.float32
        assert part.flags.c_contiguous
        np.testing.assert_allclose(part, whole[box.slices], rtol=0, atol=2e-5 if tone_map else 1e-6)


def test_box_outside_the_frame_is_an_error():
    with pytest.raises(ValueError, match="not inside"):
        make_noise_frame(VIEWS[0]).read_rgb(Box(400, 0, 8, 8))


@pytest.mark.parametrize("view", VIEWS[:2])
def test_reduced_and_luma_agree_with_rgb(view):
    frame = make_noise_frame(view, (1, 1), spread=25)
    rgb = frame.read_rgb()
    np.testing.assert_allclose(
        frame.read_downscaled(40, 27), cv2.resize(rgb, (40, 27), interpolation=cv2.INTER_AREA), atol=1e-5
    )
    np.testing.assert_allclose(frame.read_luma(), rgb @ [0.2126, 0.7152, 0.0722], atol=1e-5)


def test_8_bit_rgb_is_exact_and_results_are_copies():
    values = np.random.default_rng(0).integers(0, 256, (1, 40, 64, 3), np.uint8)
    (frame,) = open_clip(values).iter_frames()
    frame.read_rgb()[:] = 0
    assert np.array_equal(frame.read_rgb(), (values[0] / 255).astype(np.float32))
    np.testing.assert_allclose(frame.read_luma(), values[0] / 255 @ [0.2126, 0.7152, 0.0722], atol=1e-6)
    np.testing.assert_allclose(
        frame.read_downscaled(8, 5), values.reshape(5, 8, 8, 8, 3).mean(axis=(1, 3)) / 255, atol=1e-6
    )
    np.testing.assert_allclose(frame.read_downscaled(128, 80)[::2, ::2], frame.read_rgb(), atol=1e-6)
