import json
from itertools import islice, pairwise

import av
import cv2
import numpy as np
import pytest
import torch
from scipy import ndimage
from torch.utils.data import DataLoader

import footage
from flickerlab import InputError, UsageError
from flickerlab.ops.image import ArrayImage
from flickerlab.restore.degradation import operators
from flickerlab.restore.degradation.operators import apply_degradation
from flickerlab.restore.degradation.parameters import CODECS, Degradation
from flickerlab.restore.degradation.run import degrade
from flickerlab.restore.degradation.samples import DegradedClips
from flickerlab.video.read import open_clip

CLEAN = footage.make_scene(12, (70, 66))
IMAGES = CLEAN.astype(np.float32) / 255
DISABLED_OPTIONS = ("--blur", "OFF", "--noise", "0", "--jpeg", "off", "--codec", "None")


def make_degradation(**overrides):
    return Degradation(**{"scale": 1, "blur": None, "noise": None, "jpeg": None, "codecs": ()} | overrides)


def degrade_images(degradation, seed=0, images=IMAGES):
    return np.stack(list(apply_degradation(map(ArrayImage, images), degradation, seed)))


def read_frames(path):
    return footage.quantize_to_uint8(np.stack([frame.read_rgb() for frame in open_clip(path).iter_frames()]))


def compute_frame_rmse(first, second):
    return np.sqrt(np.square(first - second).mean(axis=(1, 2, 3)))


@pytest.fixture
def clean(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return footage.save_clip("clean.mkv", CLEAN)


def test_blur_resize_and_jpeg_match_their_definitions():
    expected = ndimage.gaussian_filter(IMAGES[:, :66, :69], (0, 1.5, 1.5, 0), mode="mirror")
    expected = expected.reshape(12, 22, 3, 23, 3, 3).mean(axis=(2, 4))
    np.testing.assert_allclose(degrade_images(make_degradation(scale=3, blur=(1.5, 1.5))), expected, atol=1e-4)
    encoded = cv2.imencode(".jpg", CLEAN[0, ..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 50])[1]
    assert np.array_equal(
        footage.quantize_to_uint8(degrade_images(make_degradation(jpeg=(50, 50)))[0]),
        cv2.imdecode(encoded, 1)[..., ::-1],
    )


@pytest.mark.parametrize("seed", range(8))
def test_banded_downscale_matches_full_frame_blur(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    height, width, scale, band = rng.integers([8, 8, 1, 1], [90, 90, 9, 30]).tolist()
    sigma = float(rng.choice([0, 0.5, 3, 32]))
    monkeypatch.setattr(operators, "_BAND_ROWS", band)
    image = rng.random((height, width, 3), np.float32)
    cropped = image[: height // scale * scale, : width // scale * scale]
    blurred = ndimage.gaussian_filter(cropped, sigma, mode="mirror", radius=int(4 * sigma), axes=(0, 1))
    expected = blurred.reshape(height // scale, scale, -1, scale, 3).mean(axis=(1, 3))
    np.testing.assert_allclose(operators._blur_and_downscale(ArrayImage(image), scale, sigma), expected, atol=1e-5)


def test_noise_sigma_is_constant_and_noise_is_independent_per_frame():
    degradation, levels = make_degradation(noise=(0.005, 0.05)), []
    for seed in range(5):
        noise = degrade_images(degradation, seed) - IMAGES
        levels.append(next(degradation.iter_frame_parameters(seed)).noise)
        np.testing.assert_allclose(noise.std(axis=(1, 2, 3)), levels[-1], rtol=0.04)
        assert abs(np.corrcoef(noise[0].ravel(), noise[1].ravel())[0, 1]) < 0.05
    assert 0.005 <= min(levels) < max(levels) / 1.5 <= 0.05 / 1.5


def test_drift_is_smooth_and_stays_in_range():
    sigmas = np.array(
        [parameters.blur for parameters in islice(Degradation(drift=0.02).iter_frame_parameters(0), 2000)]
    )
    steps = np.diff(sigmas) / 2.5
    assert 0.5 <= sigmas.min() < 0.7 < 2.8 < sigmas.max() <= 3
    assert steps.std() == pytest.approx(0.02, rel=0.2)
    assert np.corrcoef(steps[1:], steps[:-1])[0, 1] > 0.7


def test_shutter_simulation_follows_flow_and_stops_at_cut():
    texture = footage.make_scene(1, (128, 64))[0].astype(np.float32) / 255
    pan = np.stack(
        [texture[:, 4 * t : 4 * t + 64] for t in range(3)]
        + [footage.make_scene(1, (64, 64), seed=5)[0].astype(np.float32) / 255]
    )
    inner = np.s_[:3, :, 10:-10]
    blurred = ndimage.convolve1d(pan, np.array([1, 2, 2, 2, 1]) / 8, axis=2)
    # The top row is read half a frame early, so its content is shifted 2 px to the right.
    rows = [[ndimage.shift(row, (2 - 4 * y / 63, 0)) for y, row in enumerate(image)] for image in pan]
    for kind, expected in ({"motion_blur": (1, 1)}, blurred), ({"rolling_shutter": (1, 1)}, np.array(rows)):
        actual = degrade_images(make_degradation(**kind), images=pan)
        assert (
            compute_frame_rmse(actual[inner], expected[inner]) < 0.3 * compute_frame_rmse(pan[inner], expected[inner])
        ).all()
        np.testing.assert_allclose(actual[3], pan[3], atol=1e-4)


@pytest.mark.parametrize("codec", CODECS)
def test_codec_is_deterministic_preserves_order_and_applies_rate_and_gop(codec, capfd):
    def compress_images(**options):
        return degrade_images(make_degradation(codecs=(codec,), **options), images=IMAGES[:, :35, :51])

    truth, high_quality, low_quality = IMAGES[:, :35, :51], compress_images(crf=(10, 10)), compress_images(crf=(40, 40))
    assert np.array_equal(low_quality, compress_images(crf=(40, 40)))
    assert (compute_frame_rmse(high_quality, truth) < compute_frame_rmse(low_quality, truth)).all()
    assert (compute_frame_rmse(high_quality[1:], truth[1:]) < compute_frame_rmse(high_quality[1:], truth[:-1])).all()
    assert not np.array_equal(low_quality, compress_images(crf=(40, 40), gop=(3, 3)))
    low_bitrate = compress_images(bitrate=(5, 5))
    assert np.array_equal(low_bitrate, compress_images(bitrate=(5, 5)))
    assert (
        compute_frame_rmse(compress_images(bitrate=(500, 500)), truth).mean()
        < compute_frame_rmse(low_bitrate, truth).mean()
    )
    assert capfd.readouterr() == ("", "")


def test_input_is_consumed_lazily():
    consumed = []
    endless = (consumed.append(n) or IMAGES[n % 12] for n in range(10**6))
    assert len(list(islice(apply_degradation(map(ArrayImage, endless), Degradation(scale=2, drop=0.1)), 40))) == 40
    assert len(consumed) < 100


def test_command_records_drops_and_repeats_and_writes_matching_ground_truth(command, clean, tmp_path):
    files = "-o", "low.mkv", "--truth", "truth", "--record", "record.json"
    status, output, _ = command(
        "degrade", clean, *files, *DISABLED_OPTIONS, "--scale", 1, "--drop", 0.25, "--repeat", 0.25
    )
    record = json.loads((tmp_path / "record.json").read_text())
    source_indices = record["source_frames"]
    assert (status, record["schema"], output) == (0, 1, f"Wrote {len(source_indices)} frames to low.mkv: scale 1\n")
    assert len(set(source_indices)) < len(source_indices) < 12
    assert np.array_equal(read_frames("low.mkv"), CLEAN[source_indices])
    assert np.array_equal(read_frames("truth"), CLEAN[source_indices])
    with av.open("low.mkv") as low:
        time_indices = [round(frame.time * 25) for frame in low.decode(video=0)]
    assert all(
        time_index == current
        for time_index, (before, current) in zip(time_indices, pairwise([-1, *source_indices]), strict=True)
        if current > before
    )


def test_output_is_deterministic_per_seed(clean):
    degradation = Degradation(scale=2, motion_blur=(0, 1), rolling_shutter=(0, 1), codecs=CODECS, drift=0.05)
    for name, seed in ("a.mkv", 1), ("b.mkv", 1), ("c.mkv", 2):
        degrade(clean, name, degradation, seed=seed)
    assert read_frames("a.mkv").shape == (12, 33, 35, 3)
    assert np.array_equal(read_frames("a.mkv"), read_frames("b.mkv"))
    assert not np.array_equal(read_frames("a.mkv"), read_frames("c.mkv"))


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("-o clean.mkv", "over the input"),
        ("-o a.mkv --truth clean.mkv", "over the input"),
        ("-o a.mkv --record clean.mkv", "over the input"),
        ("-o a.mkv --truth ./a.mkv", "must be distinct paths"),
        ("-o a.mkv --truth clean.mkv/b.mkv", "Cannot write"),
        ("-o a.mkv --truth b.mp4", "--truth must be lossless"),
        ("-o a.mkv --drop 0.1", "must be recorded"),
        ("-o a.mkv --scale 4", "at least 32 px"),
        ("-o a.mkv --blur 3:1", "min <= max"),
        ("-o a.mkv --noise 25", "within 0 to 1"),
        ("-o a.mkv --noise nan", "within 0 to 1"),
        ("-o a.mkv --noise 0,02", "LOW:HIGH"),
        ("-o a.mkv --codec vp9", "h264, h265, av1"),
        ("-o a.mkv --codec AV1 --bitrate 50 --gop 1:9", "--gop must be at least 2"),
        ("-o a.mkv --seed -1", "--seed must be a non-negative integer"),
    ],
)
def test_invalid_arguments_exit_2_without_writing_files(command, clean, tmp_path, arguments, expected_message):
    status, _, message = command("degrade", clean, "--scale", 2, *arguments.split())
    assert (status, expected_message in message) == (2, True), message
    assert [path.name for path in tmp_path.iterdir()] == [clean]


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    directory = tmp_path_factory.mktemp("clips")
    two_shots = np.concatenate([footage.make_scene(8, (64, 64), seed=seed) for seed in (1, 2)])
    footage.save_clip(directory / "cut.mkv", two_shots)
    footage.save_clip(directory / "short.mkv", CLEAN[:3])
    return directory, footage.to_tensor(two_shots)


def test_samples_stay_aligned_and_within_a_shot(clips):
    directory, all_frames = clips
    samples = DegradedClips(directory, make_degradation(scale=2, drop=0.3, repeat=0.2), frames=5, crop=64, length=20)
    steps = set()
    for degraded, truth, indices in samples:
        assert indices.max() < 8 or indices.min() >= 8
        assert any(torch.allclose(truth.flip(axes), all_frames[indices]) for axes in ([], [2], [3], [2, 3]))
        torch.testing.assert_close(degraded, torch.nn.functional.avg_pool2d(truth, 2))
        steps |= set(indices.diff().tolist())
    assert (samples.left_out, steps >= {0, 1, 2}) == (["short"], True)
    with pytest.raises(InputError, match="a shot of 9 frames"):
        DegradedClips(directory, frames=9, crop=64)
    with pytest.raises(UsageError, match="multiple of the scale"):
        DegradedClips(directory, crop=50)


def test_samples_are_independent_of_worker_and_access_order(clips):
    samples = DegradedClips(clips[0], Degradation(scale=2, codecs=CODECS), frames=4, crop=48, length=6)
    main_process_samples = [samples[index].degraded for index in reversed(range(6))][::-1]
    worker_samples = [sample.degraded for sample in DataLoader(samples, None, num_workers=2, timeout=60)]
    assert torch.equal(torch.stack(main_process_samples), torch.stack(worker_samples))
    assert not torch.equal(main_process_samples[0], main_process_samples[1])
