import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import flickerlab
import footage
from flickerlab.alignment.scan import Inputs, align_inputs
from flickerlab.video.read import open_clip
from footage import get_failures

TRUTH = footage.make_scene(100, (64, 48))
WIDE = footage.make_scene(8, (320, 192))


def align_clips(output, anchor=None, role="reference", align=False, frames=None):
    anchors = {} if anchor is None else {role: open_clip(anchor)}
    return next(iter(align_inputs(Inputs(open_clip(output), anchors), frames, align, None).values()))


@pytest.mark.parametrize(
    ("anchor_indices", "message"),
    [
        ([0, *range(99)], "repeats or inserts frame 1, and is then late by 1"),
        ([*range(1, 100)], "1 frame early: its frame 0 shows reference frame 1"),
        ([*range(40), *range(41, 100)], "is missing reference frame 40 before its frame 40"),
        ([*range(93)], "is missing reference frames 93-99 at its end"),
        ([*range(30), *range(31, 71), *range(70, 100)], "frame 30 before its frame 30\n.*inserts frame 70"),
    ],
)
def test_mismatch_is_rejected_and_align_scores_what_matches(anchor_indices, message, monkeypatch):
    monkeypatch.setattr("flickerlab.pipeline.sampling.TILE_SIDE", 32)
    with pytest.raises(flickerlab.PairingError, match=message):
        flickerlab.check(TRUTH[anchor_indices], TRUTH)
    result = flickerlab.check(TRUTH[anchor_indices], TRUTH, align=True)
    assert (result.verdict, result.metrics["wlpips_added"].value) == ("pass", 0)
    assert any(note.startswith("--align") for note in result.notes)


@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(start=st.integers(0, 20), gap=st.integers(30, 60), drop_count=st.integers(0, 9), stop=st.integers(80, 100))
def test_any_trim_and_drop_is_recovered_through_noise_and_blur(start, gap, drop_count, stop):
    anchor_indices = [*range(start, gap), *range(gap + drop_count, stop)]
    output = footage.add_noise(footage.blur_clip(TRUTH[anchor_indices], 1))
    assert align_clips(output, TRUTH, align=True).anchor_frames.tolist() == anchor_indices


def test_late_upscale_of_slow_real_footage_is_found(data):
    source = footage.add_noise(
        footage.scale_clip(footage.load_excerpt("ferris", frame_count=16, width=320, crop=(320, 176)), 0.25)
    )
    output = footage.run_real_esrgan(source)
    assert align_clips(output, source, "source").anchor_frames.tolist() == list(range(16))
    with pytest.raises(flickerlab.PairingError):
        align_clips(output[:-1], source[1:], "source")


def test_truncated_source_is_not_classified_as_interpolation():
    with pytest.raises(flickerlab.PairingError, match="source ends before output frames 20-39"):
        align_clips(TRUTH[:40], TRUTH[:20], "source")


def test_too_many_frames_are_rejected_at_once():
    with pytest.raises(flickerlab.InputError, match="1,000,000"):
        align_clips(np.broadcast_to(TRUTH[:1], (10**6 + 1, *TRUTH.shape[1:])))


def test_still_frozen_and_colourised_clips_are_not_misaligned(data):
    still, directory = footage.freeze_clip(TRUTH[:20]), data / "restored" / "goat_colorization"
    for output, anchor in (
        (footage.add_noise(still), footage.add_noise(still, seed=1)),
        (still, TRUTH[:20]),
        (footage.freeze_clip(TRUTH[:20], 5, 10), TRUTH[:20]),
        (directory / "processed", directory / "input"),
    ):
        alignment = align_clips(output, anchor, "source")
        assert alignment.anchor_frames.tolist() == list(alignment.frames)
        assert not alignment.corrections


def test_another_clip_is_rejected_even_with_align():
    with pytest.raises(flickerlab.PairingError, match="do not show the same content"):
        align_clips(footage.make_scene(8, (320, 192), seed=1), WIDE, align=True)


def test_wrong_shot_does_not_pass():
    shots = [footage.make_scene(12, seed=seed) for seed in range(3)]
    result = flickerlab.check(np.concatenate(shots[::2]), np.concatenate(shots[:2]))
    assert [shot.status == "pass" for shot in result.shots] == [True, False]


def test_source_is_verified_beside_a_reference():
    with pytest.raises(flickerlab.PairingError, match="source"):
        flickerlab.check(TRUTH[:20], TRUTH[:20], TRUTH[1:21])


def test_reference_must_have_the_scale_and_rate_of_the_output():
    for reference in (footage.scale_clip(WIDE, 0.5), WIDE[::2]):
        with pytest.raises(flickerlab.PairingError, match="`source=`"):
            align_clips(WIDE, reference)


def pad_rows(clip, top, bottom, mode="constant"):
    return np.pad(clip, ((0, 0), (top, bottom), (0, 0), (0, 0)), mode)


@pytest.mark.parametrize(("role", "scale"), [("reference", 1), ("source", 4)])
@pytest.mark.parametrize(
    ("output", "output_box", "anchor_box"),
    [
        (WIDE[:, 12:-12], (0, 0, 320, 168), (0, 12, 320, 168)),
        (WIDE[:, :168], (0, 0, 320, 168), (0, 0, 320, 168)),
        (WIDE[:, 20:180, 40:240], (0, 0, 200, 160), (40, 20, 200, 160)),
        (pad_rows(WIDE, 0, 2, "edge"), (0, 0, 320, 192), (0, 0, 320, 192)),
        (pad_rows(WIDE, 30, 30), (0, 30, 320, 192), (0, 0, 320, 192)),
        (footage.map_frames(WIDE, lambda p: cv2.resize(p, (320, 168))), (0, 0, 320, 168), (0, 0, 320, 192)),
    ],
    ids=["centre crop", "top crop", "any crop", "pad", "letterbox", "stretch"],
)
def test_crop_pad_and_scale_are_identified(role, scale, output, output_box, anchor_box):
    alignment = align_clips(output, footage.scale_clip(WIDE, 1 / scale), role)
    assert alignment.placement == (output_box, tuple(side // scale for side in anchor_box))
    assert alignment.notes


def test_source_may_have_any_scale():
    source = footage.map_frames(WIDE, lambda image: cv2.resize(image, (123, 74), interpolation=cv2.INTER_AREA))
    assert flickerlab.check(WIDE[:4], source=source[:4]).verdict == "pass"


def test_bars_do_not_dilute_the_score():
    truth = TRUTH[:5]
    output = footage.add_noise(truth)
    plain, boxed = (
        flickerlab.measure(pad_rows(output, bar, bar), pad_rows(truth, bar, bar), metrics="wlpips_added")
        for bar in (0, 16)
    )
    assert boxed.metrics == plain.metrics


def test_cuts_are_found_and_fades_flashes_and_held_frames_are_not_cuts():
    first, second, third = (footage.make_scene(20, seed=seed) for seed in range(3))
    first[8:10] = 255
    faded = footage.quantize_to_uint8(second / 255 * np.linspace(1, 0.1, 20)[:, None, None, None])
    truth = np.concatenate([first, faded, third[np.arange(20) * 4 // 5]])
    result = flickerlab.check(truth, truth)
    assert [shot.first_frame for shot in result.shots] == [0, 20, 40]
    assert result.verdict == "pass"


def test_flash_only_in_the_output_is_not_a_cut():
    output = TRUTH[:20].copy()
    output[9] = 255
    result = flickerlab.check(output, TRUTH[:20])
    assert (len(result.shots), result.verdict) == (1, "fail")


def test_cuts_of_a_real_film(data):
    alignment = align_clips(data / footage.CLIP_PATHS["tears"], frames=slice(0, 1000))
    assert alignment.cuts == [52, 122, 158, 221, 309, 715, 788, 872, 901, 987]


@pytest.mark.parametrize("count", [11, 12])
def test_interpolation_passes_only_with_real_motion(data, count):
    truth = footage.load_excerpt("blackswan", frame_count=count, width=320, crop=(192, 128))
    source = truth[::2]
    blended = truth.copy()
    blended[1:-1:2] = footage.quantize_to_uint8((source[:-1] / 255 + source[1:] / 255) / 2)
    result = flickerlab.check(truth, source=source)
    assert (result.verdict, result.protocol["interpolation"]) == ("pass", 2)
    assert any("interpolation" in note for note in result.notes)
    for fake in (blended, source.repeat(2, axis=0)[:count]):
        assert "inbetween" in get_failures(flickerlab.check(fake, source=source))


@pytest.mark.parametrize(("role", "scale"), [("reference", 1), ("source", 0.5)])
def test_removing_shake_passes_and_adding_it_fails(data, role, scale):
    steady = footage.load_excerpt("walk", frame_count=10, crop=(224, 160))
    shaky = footage.add_camera_shake(steady)
    result = flickerlab.check(steady, **{role: footage.scale_clip(shaky, scale)})
    assert result.verdict == "pass"
    assert any("camera shake" in note for note in result.notes)
    assert flickerlab.check(shaky, **{role: footage.scale_clip(steady, scale)}).verdict == "fail"


@pytest.mark.parametrize(("frames", "first", "last"), [("10:14", 10, 13), ("-4:", 96, 99), (slice(None, -97), 0, 2)])
def test_slice_keeps_the_frame_numbers(frames, first, last):
    output = footage.add_noise(TRUTH)
    result = flickerlab.measure(output, TRUTH, metrics="wlpips", frames=frames)
    alone = flickerlab.measure(output[first : last + 1], TRUTH[first : last + 1], metrics="wlpips")
    assert (result.shots[0].first_frame, result.shots[0].last_frame) == (first, last)
    assert result.metrics == alone.metrics


def test_score_is_independent_of_input_format(tmp_path):
    clip = footage.add_noise(footage.make_scene(4))
    for directory, samples in (("8", clip), ("16", clip.astype(np.uint16) * 257)):
        (tmp_path / directory).mkdir()
        for index, image in enumerate(samples):
            cv2.imwrite(str(tmp_path / directory / f"{index}.png"), image[..., ::-1])
    forms = (
        clip,
        footage.to_tensor(clip),
        tmp_path / "8",
        tmp_path / "16",
        footage.save_clip(tmp_path / "rgb.mkv", clip),
    )
    scores = [flickerlab.measure(form, metrics="wlpips").metrics["wlpips"].value for form in forms]
    assert scores == pytest.approx([scores[0]] * len(forms), abs=1e-4)
