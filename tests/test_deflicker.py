import tracemalloc

import numpy as np
import pytest

import flickerlab
import footage
from benchmarks.deflicker import measure_chroma_changes, measure_severity, read_frames, run_deflicker
from flickerlab.errors import PairingError
from flickerlab.restore import deflicker
from flickerlab.restore.deflickering import fine
from flickerlab.video.read import open_clip
from video.encoding import encode_video, to_yuv

SIZE = (64, 48)


def apply_gains(clip, gains):
    return footage.quantize_to_uint8(clip / 255 * np.reshape(gains, (len(clip), 1, 1, -1)))


def compute_rmse(clip, truth):
    return np.sqrt(np.square(clip.astype(float) - truth).mean())


def compute_jitter(clip, truth):
    """Return the maximum frame-to-frame change of the mean colour error, in 8-bit levels."""
    return np.abs(np.diff((clip.astype(float) - truth).mean(axis=(1, 2)), axis=0)).max()


def add_flicker(clip, seed=0):
    gains = np.random.default_rng(seed).uniform(0.94, 1.06, (len(clip), 3))
    return apply_gains(clip, gains / gains.mean(axis=0))


def test_halves_upscaler_shimmer_and_preserves_detail(data):
    truth = footage.load_excerpt("walk", 0, 6, crop=(160, 128))
    source = footage.add_noise(footage.scale_clip(truth, 0.25))
    output = footage.run_real_esrgan(source)
    fixed = run_deflicker(output, source)
    before, after = (flickerlab.measure(clip, truth, metrics="wlpips_added,detail").metrics for clip in (output, fixed))
    assert after["wlpips_added"].value < before["wlpips_added"].value / 2
    assert after["detail"].value > 0.9 * before["detail"].value
    assert compute_rmse(fixed, truth) < compute_rmse(output, truth)


def test_reduces_colorizer_chroma_flicker(data):
    directory = data / "restored/goat_colorization"
    grey, output = (read_frames(directory / part)[:, 100:260, :256].copy() for part in ("input", "processed"))
    assert np.all(
        np.divide(measure_chroma_changes(run_deflicker(output, grey), grey), measure_chroma_changes(output, grey)) < 0.3
    )


@pytest.mark.parametrize("with_source", [True, False])
@pytest.mark.parametrize("seed", range(2))
def test_removes_global_flicker_and_preserves_cut(with_source, seed):
    truth = np.concatenate(
        [footage.make_scene(12, SIZE, seed=seed), footage.make_scene(12, SIZE, seed=9)[:, ::-1] // 2]
    )
    output = np.concatenate([add_flicker(shot, seed) for shot in np.split(truth, 2)])
    fixed = run_deflicker(output, truth if with_source else None)
    for shot in (slice(12), slice(12, 24)):
        assert compute_jitter(fixed[shot], truth[shot]) < 0.25 * compute_jitter(output[shot], truth[shot])
        assert compute_rmse(fixed[shot], truth[shot]) < 0.7 * compute_rmse(output[shot], truth[shot])


@pytest.mark.parametrize("with_source", [True, False])
@pytest.mark.parametrize(
    "gains",
    [
        np.r_[np.ones(6), np.linspace(1, 0, 10), np.zeros(4)],
        np.abs(np.linspace(-1, 1, 21)),
        np.r_[np.full(10, 0.8), np.ones(10)],
    ],
    ids=["fade", "dip to black", "lighting step"],
)
def test_preserves_scene_illumination_changes(with_source, gains):
    truth = apply_gains(footage.make_scene(len(gains), SIZE), gains)
    fixed = run_deflicker(truth, truth if with_source else None)
    assert np.abs((fixed.astype(float) - truth).mean(axis=(1, 2))).max() < 1
    assert not fixed[gains == 0].any()


def test_removes_single_frame_brightness_pulse():
    truth = footage.make_scene(15, SIZE)
    assert compute_jitter(run_deflicker(apply_gains(truth, np.r_[np.ones(7), 1.15, np.ones(7)])), truth) < 1


@pytest.mark.parametrize("seed", range(2))
def test_removes_regional_flicker_without_source(seed):
    truth, rng = footage.make_scene(24, SIZE, seed=seed), np.random.default_rng(seed)
    slopes = np.linspace(0, 2, SIZE[0])[:, None] * rng.normal(0, 0.05, (24, 1, 1, 1))
    output = footage.quantize_to_uint8(truth / 255 * (1 + slopes - slopes.mean(axis=0)))
    fixed = run_deflicker(output)
    for side in (np.s_[:, :, :16], np.s_[:, :, -16:]):
        assert compute_jitter(fixed[side], truth[side]) < 0.2 * compute_jitter(output[:, :, -16:], truth[:, :, -16:])


def test_local_blinking_does_not_affect_other_regions():
    clip = footage.make_scene(20, SIZE, speed=0.3)
    clip[::4, 4:16, 4:20] = 255
    assert compute_jitter(run_deflicker(clip)[:, 24:], clip[:, 24:]) < 0.3


def test_reduces_film_flicker_without_adding_events(data):
    film = footage.load_excerpt("old_film", 56, 36, width=256)
    fixed, kind = run_deflicker(film), "luminance_flicker"
    assert measure_severity(kind, fixed) < measure_severity(kind, film) / 4
    assert measure_severity(kind, fixed, film) < 1


def test_does_not_reintroduce_source_flicker():
    truth = footage.make_scene(12, SIZE)
    source = add_flicker(truth)
    assert compute_jitter(run_deflicker(truth, source), truth) < 0.1 * compute_jitter(source, truth)


def test_untracked_motion_causes_no_ghosting():
    truth = footage.make_scene(8, (128, 96), speed=0.3)
    for index, image in enumerate(truth):
        image[index % 2 * 60 + 8 :][:12, 14 * index :][:, :12] = 255
    fixed = run_deflicker(truth, footage.add_noise(footage.scale_clip(truth, 0.5)))
    assert np.abs(fixed[truth == 255].astype(int) - 255).mean() < 4
    vacated = (truth[:-1] == 255) & (truth[1:] != 255)
    assert abs((fixed[1:].astype(float) - truth[1:])[vacated].mean()) < 2


def test_black_regions_do_not_bias_noise_estimate():
    def compute_residual_error(clip):
        source = footage.add_noise(clip)
        return compute_rmse(run_deflicker(source, source)[4:, 8:24, 8:40], clip[4:, 8:24, 8:40])

    truth = footage.make_scene(8, (128, 96), speed=0.1)
    dark = truth.copy()
    dark[:, 32:] = dark[:, :, 48:] = 0
    assert compute_residual_error(dark) < 1.3 * compute_residual_error(
        truth
    )  # About 1.9 if black pixels bias the noise estimate.


def test_source_noise_adds_no_jitter_to_static_clip():
    truth = footage.freeze_clip(footage.make_scene(8, (192, 128)))
    assert compute_rmse(run_deflicker(truth, footage.add_noise(footage.scale_clip(truth, 0.25), 0.03)), truth) < 0.6


def test_letterbox_stays_black_and_output_is_independent_of_band_size(monkeypatch):
    truth = np.pad(footage.make_scene(6, SIZE), ((0, 0), (12, 12), (0, 0), (0, 0)))
    output = add_flicker(truth)
    single_band = run_deflicker(output, truth)
    assert not single_band[truth == 0].any()
    monkeypatch.setattr(fine, "BAND_PIXELS", 1000)
    assert np.abs(run_deflicker(output, truth).astype(int) - single_band).max() <= 1


def test_rejects_interpolated_output_and_requires_align_for_offset(tmp_path):
    truth = footage.make_scene(13, SIZE, speed=2)
    with pytest.raises(PairingError, match="before interpolating"):
        deflicker(truth, tmp_path / "a", source=truth[::2])
    output = add_flicker(truth)
    with pytest.raises(PairingError, match="`align=True`"):
        deflicker(output, tmp_path / "a", source=truth[2:])
    assert deflicker(output, tmp_path / "a", source=truth[2:], align=True).frames == 13
    assert np.array_equal(read_frames(tmp_path / "a")[:2], output[:2])
    assert compute_jitter(read_frames(tmp_path / "a")[2:], truth[2:]) < 2


@pytest.mark.parametrize("length", [1, 2])
def test_handles_one_and_two_frame_clips(length):
    truth = footage.make_scene(length, (33, 32))
    assert max(compute_rmse(run_deflicker(truth), truth), compute_rmse(run_deflicker(truth, truth), truth)) < 1.5


def test_memory_does_not_grow_with_length(tmp_path):
    def record_memory(stage, done, total):
        if stage == "Deflickering":
            traced_bytes.append(tracemalloc.get_traced_memory()[0])

    clip, traced_bytes = footage.save_clip(tmp_path / "a.mkv", footage.make_scene(80, SIZE, speed=0.5)), []
    tracemalloc.start()
    try:
        deflicker(clip, tmp_path / "b.mkv", source=clip, progress=record_memory)
    finally:
        tracemalloc.stop()
    assert max(traced_bytes[45:]) < 1.2 * max(traced_bytes[:30])


def test_command_preserves_hdr_and_audio(tmp_path, command):
    truth = footage.make_scene(10, SIZE)
    frames = [to_yuv(image / 255, "yuv420p10le", "bt2020") for image in add_flicker(truth)]
    tags = {"colorspace": "9", "color_primaries": "9", "color_trc": "16"}
    output = encode_video(tmp_path / "in.mkv", frames, "ffv1", "yuv420p10le", options=tags, audio_seconds=1)
    status, stdout, notes = command("deflicker", output, "-o", tmp_path / "fixed.mkv")
    assert (status, "10 frame(s) in 1 shot(s)" in stdout, "HDR" in notes, "audio" in notes) == (0, True, True, False)
    fixed = open_clip(tmp_path / "fixed.mkv")
    assert (fixed.info.format, fixed.info.color.transfer) == ("ffv1 yuv420p10le", "pq")
    assert compute_jitter(255 * np.stack([frame.to_signal().read_rgb() for frame in fixed.iter_frames()]), truth) < 2


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("a.mkv -o a.mkv", "over the input"),
        ("a.mkv --source b.mkv -o b.mkv", "over the input"),
        ("a.mkv --source b.mkv -o c.mkv --history nan", "--history must be"),
        ("a.mkv -o c.mkv --history 3", "require --source"),
        ("a.mkv -o c.mkv --frame-rate 0", "frame rate must be"),
    ],
)
def test_invalid_arguments_exit_2_without_modifying_files(tmp_path, command, monkeypatch, arguments, expected_message):
    monkeypatch.chdir(tmp_path)
    before = {
        name: footage.save_clip(tmp_path / name, footage.make_scene(3, SIZE)).read_bytes()
        for name in ("a.mkv", "b.mkv")
    }
    status, _, message = command("deflicker", *arguments.split())
    assert (status, expected_message in message) == (2, True)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before
