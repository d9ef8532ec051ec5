import functools

import cv2
import numpy as np
import pytest

import flickerlab
import footage
from flickerlab.api import selftest, synthetic
from flickerlab.api.evidence.extract import render_visualizations
from flickerlab.features import residual
from flickerlab.features.frame_view import FrameView
from flickerlab.ops.box import Box
from flickerlab.ops.image import resize_image
from flickerlab.pipeline import sampling
from flickerlab.results.result import EVENT_KINDS
from flickerlab.video.read import open_clip
from footage import get_failures


@functools.cache
def load_real_clip(name, frame_count):
    return footage.load_excerpt(name, 4, frame_count, width=None if name == "old_film" else 384, crop=(256, 160))


def detect_events(output, origin="added", **anchor):
    detected_events = flickerlab.measure(output, **anchor, metrics=EVENT_KINDS).events
    return [event for event in detected_events if event.origin == origin]


@pytest.mark.parametrize("role", ["reference", "source"])
@pytest.mark.parametrize(
    ("injection", "strength", "frame_count"),
    [
        (synthetic.inject_local_flicker, 8, 12),
        (synthetic.inject_luminance_flicker, 2, 12),
        (synthetic.inject_color_flicker, 4, 12),
        (synthetic.inject_shimmer, 12, 12),
        (synthetic.inject_drift, 5, 44),
        (synthetic.inject_seam, 2, 44),
        (synthetic.inject_freeze, 5, 12),
        (synthetic.inject_cut_bleed, 30, 12),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_injected_defect_is_top_event_with_correct_kind(data, role, injection, strength, frame_count):
    truth = (
        synthetic.insert_cut(load_real_clip("dog", frame_count))
        if injection is synthetic.inject_cut_bleed
        else load_real_clip("dog", frame_count)
    )
    injected = injection(footage.blur_clip(truth, 0.6), strength, np.random.default_rng(0))
    detected_events = detect_events(
        injected.clip, **{role: truth if role == "reference" else footage.scale_clip(truth, 0.25)}
    )
    assert injected.is_found_by(detected_events[0])
    assert {event.kind for event in detected_events} == {injected.kind}


@pytest.mark.parametrize("seed", range(4))
def test_local_flicker_on_real_upscale_is_localized(data, seed):
    source = footage.scale_clip(load_real_clip("blackswan", 10), 0.25)
    injected = synthetic.inject_local_flicker(footage.run_real_esrgan(source), 16, np.random.default_rng(seed))
    top_event = detect_events(injected.clip, source=source)[0]
    assert np.abs(np.subtract(top_event.box, injected.box)).max() <= 8
    assert (top_event.first_frame, top_event.last_frame) == (injected.frames[0], injected.frames[-1])


def test_local_flicker_is_detected_under_fast_motion():
    texture = footage.make_scene(1, (400, 96))[0]
    truth = np.stack([texture[:, 14 * time : 14 * time + 200] for time in range(10)])
    output = truth.astype(int)
    for time in range(3, 7):
        output[time, 40:56, 180 - 14 * time : 196 - 14 * time] += 12 * (-1) ** time
    (event,) = detect_events(footage.quantize_to_uint8(output / 255), reference=truth)
    assert (event.kind, event.first_frame, event.last_frame) == ("local_flicker", 3, 6)


def test_event_coordinates_are_relative_to_uncropped_output():
    truth = footage.make_scene(20, (128, 96))
    injected = synthetic.inject_local_flicker(truth[8:], 20, np.random.default_rng(0))
    output, truth = (np.pad(c, ((0, 0), (24, 24), (0, 0), (0, 0))) for c in (np.r_[truth[:8], injected.clip], truth))
    (event,) = flickerlab.measure(output, truth, metrics="local_flicker", frames="8:").events
    assert event.first_frame == event.anchor_frame == 8 + injected.frames.start
    assert abs(event.box[1] - 24 - injected.box.y) <= 4


@pytest.mark.parametrize("role", ["reference", "source"])
def test_flicker_in_letterbox_is_detected_and_illustrated(role):
    truth = np.pad(footage.make_scene(8, (128, 96)), ((0, 0), (40, 40), (0, 0), (0, 0)))
    anchor = truth if role == "reference" else footage.map_frames(truth, lambda frame: resize_image(frame, (64, 88)))
    output = truth.copy()
    output[2:6:2, 8:24, 40:56] = 40
    result = flickerlab.check(output, **{role: anchor})
    assert (result.verdict, result.events[0].box, result.protocol["area"]) == (
        "fail",
        (40, 8, 16, 16),
        [0, 40, 128, 96],
    )
    visualization = render_visualizations(result, open_clip(output), open_clip(anchor), None)[0]
    assert visualization.crop.clip_to(patch := Box(40, 8, 16, 16)) == patch
    assert 8 <= visualization.slice_row < 24
    output_strip, anchor_strip = (
        cv2.imdecode(np.frombuffer(visualization.strips[strip_name], np.uint8), 1) for strip_name in ("output", role)
    )
    assert np.array_equal(
        output_strip[..., ::-1], np.concatenate(output[visualization.frames][:, *visualization.crop.slices])
    )
    assert (
        np.abs(
            anchor_strip[..., ::-1]
            - np.concatenate(truth[visualization.frames][:, *visualization.crop.slices]).astype(int)
        ).mean()
        < 3
    )


def test_event_outside_reference_crop_has_only_output_strip():
    source = footage.make_scene(8, (192, 96))
    output = source.copy()
    output[2:6:2, 40:56, 4:20] //= 2
    result = flickerlab.measure(output, reference := source[:, :, 32:160], source, metrics="local_flicker")
    visualization = render_visualizations(result, open_clip(output), open_clip(reference), None)[0]
    assert visualization.crop.clip_to(patch := Box(4, 40, 16, 16)) == patch
    assert list(visualization.strips) == ["output"]


def test_weak_local_flicker_is_detected_among_moving_errors():
    rng = np.random.default_rng(0)
    texture = footage.make_scene(1, (720, 360))[0]
    spots = np.kron(rng.choice([-20, 0, 20], (23, 45), p=[0.04, 0.92, 0.04]), np.ones((16, 16)))[:360, :, None]
    spots[160:224] = spots[:, :80] = spots[:, -96:] = 0
    truth, output = (
        np.stack([image[:, 12 * time : 12 * time + 640] for time in range(6)])
        for image in (texture, footage.quantize_to_uint8((texture + spots) / 255))
    )
    assert detect_events(output, reference=truth) == []
    for time in range(1, 5):
        output[time, 184:200, 300:316] = output[time, 184:200, 300:316].astype(int) + 5 * (-1) ** time
    (event,) = detect_events(output, reference=truth)
    assert Box(*event.box).clip_to(patch := Box(300, 184, 16, 16)) == patch
    assert Box(*event.box).area <= 2 * patch.area


def add_brightness(clip, levels):
    return footage.quantize_to_uint8((clip + np.reshape(levels, (-1, 1, 1, 1))) / 255)


def test_weak_seam_is_detected_over_source_flicker(data):
    source = footage.load_excerpt("old_film", 50, 44, crop=(256, 160))
    output = footage.blur_clip(source, 0.6)
    assert detect_events(output, source=source) == []
    (seam,) = [
        event
        for event in detect_events(add_brightness(output, np.arange(44) // 17 % 2 * 2), source=source)
        if event.period
    ]
    assert (seam.kind, seam.period) == ("seam", 17)


@pytest.mark.parametrize("residual_fraction", [0, 0.3, 0.7])
def test_attenuating_source_flicker_or_seams_adds_no_seam(residual_fraction):
    truth, rng = footage.make_scene(44), np.random.default_rng(0)
    flicker, seams = rng.integers(-8, 9, 44), np.arange(44) // 8 % 2 * 10
    flicker[8::8] = flicker[7::8]
    source = add_brightness(truth, flicker + seams)
    for levels in (flicker + residual_fraction * seams, residual_fraction * (flicker + seams)):
        assert [
            event for event in detect_events(add_brightness(truth, levels), source=source) if event.kind == "seam"
        ] == []


@pytest.mark.parametrize("size", [(1024, 576), (1022, 574), (100, 60)])
def test_cell_planes_equal_resized_frame(size):
    rgb = np.random.default_rng(0).integers(0, 256, (1, *size[::-1], 3), np.uint8)
    small = resize_image((rgb[0] / 255).astype(np.float32), (256, 144))
    luma = small @ [0.2126, 0.7152, 0.0722]
    expected = 255 * np.stack([luma, (small[..., 2] - luma) / 1.8556, (small[..., 0] - luma) / 1.5748])
    cells = residual.load_cells(FrameView(next(open_clip(rgb).iter_frames())), (1024, 576))
    assert np.abs(cells.numpy() - expected).max() < 1e-3


def test_accumulating_error_and_sliding_texture_are_drift():
    truth = footage.make_scene(44, (192, 128), speed=0.3)
    pattern = cv2.GaussianBlur(np.random.default_rng(0).normal(0, 1, (128, 192)), (0, 0), 1)[..., None] / 0.28
    accumulating = footage.quantize_to_uint8((truth + pattern * np.linspace(0.5, 9, 44)[:, None, None, None]) / 255)
    still = footage.freeze_clip(truth)
    sliding = still.copy()
    sliding[:, :44, :64] = [footage.shift_image(still[0], 0.15 * time, 0)[:44, :64] for time in range(44)]
    assert any("error grows" in event.description for event in detect_events(accumulating, reference=truth))
    (slide,) = [event for event in detect_events(sliding, reference=still) if "slides" in event.description]
    assert slide.box == (0, 0, 64, 42)


def make_degraded_sources(truth):
    """Map each restoration task to a source that it would restore to `truth`."""
    rng = np.random.default_rng(0)
    with_dirt = truth.copy()
    for frame in with_dirt:
        cv2.circle(frame, rng.integers(20, 140, 2).tolist(), 7, (10, 10, 10), -1)
    gains = 1 + rng.normal(0, 0.03, len(truth)) + 0.05 * np.sin(np.arange(len(truth)) / 5)
    return {
        "denoising": footage.add_noise(truth, 0.04),
        "deblurring": footage.blur_clip(truth, 2),
        "deflickering": footage.quantize_to_uint8(truth / 255 * gains[:, None, None, None]),
        "removing dirt": with_dirt,
        "removing a blinking patch": synthetic.inject_local_flicker(truth, 20, rng).clip,
        "colorizing": footage.map_frames(truth, lambda frame: cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY)),
        "grading": footage.quantize_to_uint8(0.15 + 0.6 * (truth / 255) ** 1.3 * [1.1, 1, 0.85]),
        "upscaling": footage.scale_clip(truth, 0.25),
    }


@pytest.mark.parametrize("name", ["dog", "blackswan"])
def test_correct_restoration_adds_no_event(data, name):
    truth = load_real_clip(name, 24)
    assert {
        task: detected_events
        for task, source in make_degraded_sources(truth).items()
        if (detected_events := detect_events(truth, source=source))
    } == {}


def test_true_motion_blur_scores_better_than_sharp_flicker(data):
    sharp = load_real_clip("blackswan", 8)
    truth = footage.map_frames(sharp, lambda frame: cv2.blur(frame, (5, 1)))
    flickering = np.where(np.arange(8)[:, None, None, None] % 2, sharp, truth)
    blur_preserved, sharpened = (
        flickerlab.check(output, truth) for output in (footage.add_noise(truth, 0.002), flickering)
    )
    assert blur_preserved.verdict == "pass"
    assert all(
        blur_preserved.metrics[name].value <= sharpened.metrics[name].value for name in ("wlpips_added", *EVENT_KINDS)
    )


def test_source_flicker_is_inherited_and_passes(data):
    source = footage.scale_clip(load_real_clip("old_film", 12), 0.25)
    result = flickerlab.check(footage.scale_clip(source, 2), source=source)
    assert result.verdict == "pass"
    assert {(event.kind, event.origin) for event in result.events} >= {("luminance_flicker", "inherited")}
    assert [diagnosis.name for diagnosis in result.diagnosis] == ["inherited"]


def test_event_origin_uses_source_when_available():
    truth = footage.make_scene(12)
    flickering = synthetic.inject_luminance_flicker(truth, 4, np.random.default_rng(0)).clip
    without_source, with_source = flickerlab.check(flickering, truth), flickerlab.check(flickering, truth, flickering)
    assert (without_source.verdict, without_source.events[0].origin) == ("fail", "added")
    assert (with_source.verdict, with_source.events[0].origin) == ("pass", "inherited")


def test_real_colorizer_fails_color_flicker_check(data, monkeypatch):
    monkeypatch.setattr(sampling, "TILE_SIDE", 64)
    directory = data / "restored" / "goat_colorization"
    result = flickerlab.check(directory / "processed", source=directory / "input", frames=":6")
    assert "color_flicker" in get_failures(result)
    assert (result.events[0].kind, result.diagnosis[0].name) == ("color_flicker", "color_flicker")


@pytest.mark.parametrize(
    ("injection", "strength"),
    [(synthetic.inject_local_flicker, 40), (synthetic.inject_luminance_flicker, 5), (synthetic.inject_freeze, 6)],
)
def test_events_without_reference_or_source_have_unknown_origin_and_fail(injection, strength):
    injected = injection(footage.make_scene(12, (128, 96)), strength, np.random.default_rng(0))
    result = flickerlab.check(injected.clip)
    assert (result.verdict, result.events[0].kind, result.events[0].origin) == ("fail", injected.kind, "unknown")


def test_limit_sets_event_threshold():
    truth = footage.make_scene(12)
    strong, weak = (
        synthetic.inject_luminance_flicker(truth, percent, np.random.default_rng(0)).clip for percent in (3, 0.6)
    )
    assert flickerlab.check(strong, truth, limits={"luminance_flicker": 10}).verdict == "pass"
    assert flickerlab.check(weak, truth).events == []
    strict = flickerlab.check(weak, truth, limits={"luminance_flicker": 0.35})
    assert (strict.verdict, len(strict.events)) == ("fail", 1)
    assert max(strict.timeline.series["luminance_flicker"]) == pytest.approx(strict.events[0].severity, abs=1e-3)


def test_blur_that_suppresses_noise_is_diagnosed():
    truth = footage.add_noise(footage.make_scene(8), 0.03)
    assert "blurred" in [
        diagnosis.name for diagnosis in flickerlab.check(footage.blur_clip(truth, 1.5), truth).diagnosis
    ]


def test_selftest_detects_strong_defects_but_not_weak_defects(command, tmp_path):
    clip = footage.save_clip(tmp_path / "mine.mkv", footage.make_scene(44, (128, 96)))
    trials = selftest.run_selftest(clip).trials
    assert {trial.kind for trial in trials[3::4] if trial.is_detected} == set(EVENT_KINDS)
    assert sum(trial.is_detected for trial in trials[::4]) <= 2
    exit_code, output, _ = command("selftest", clip)
    assert (exit_code, output.count("caught")) == (0, sum(trial.is_detected for trial in trials))


@pytest.mark.parametrize(
    ("injection", "strength"),
    [
        (synthetic.inject_drift, 8),
        (synthetic.inject_seam, 3),
        (synthetic.inject_freeze, 5),
        (synthetic.inject_cut_bleed, 40),
    ],
)
def test_report_illustrates_events_spanning_frames_or_shots(tmp_path, injection, strength):
    truth = footage.make_scene(44)
    truth = synthetic.insert_cut(truth) if injection is synthetic.inject_cut_bleed else truth
    injected = injection(truth, strength, np.random.default_rng(0))
    result = flickerlab.measure(injected.clip, truth, metrics=EVENT_KINDS)
    written = flickerlab.write_report(result, tmp_path, injected.clip, truth)
    assert injected.is_found_by(result.events[0])
    assert "data:image/webp" in written.page.read_text()


def test_dark_flicker_in_letterbox_is_detected():
    truth = np.pad(footage.make_scene(8, (160, 96)), ((0, 0), (48, 48), (0, 0), (0, 0)))
    output = truth.copy()
    output[2:6:2, 8:24, 64:80] = 8
    (event,) = flickerlab.measure(output, truth, metrics="local_flicker").events
    assert Box(*event.box).clip_to(Box(64, 8, 16, 16)).area > 128


def test_deflickering_archival_film_adds_no_drift(data, tmp_path):
    film = footage.save_clip(tmp_path / "film.mkv", footage.load_excerpt("old_film", frame_count=96, width=192))
    flickerlab.restore.deflicker(film, tmp_path / "steady.mkv")
    assert flickerlab.measure(tmp_path / "steady.mkv", source=film, metrics="drift").metrics["drift"].value < 1
