"""End-to-end tests of the verdict."""

import cv2
import numpy as np
import pytest

import flickerlab
import footage
from flickerlab.gate import verdict as gate_verdict
from flickerlab.gate.limits import Limit
from flickerlab.gate.shot import ShotEvaluator
from flickerlab.metrics.wlpips import WLPIPS_ADDED
from flickerlab.ops.box import Box
from flickerlab.results.result import Measurement, ShotMeasurements
from footage import get_failures


@pytest.fixture(scope="module")
def truth(data):
    return footage.load_excerpt("walk", frame_count=9, crop=(192, 128))


def get_check_statuses(result):
    return {check.name: check.status for check in result.checks}


def test_crf_18_encode_passes(truth, tmp_path):
    assert flickerlab.check(footage.save_clip(tmp_path / "out.mp4", truth, crf=18), truth).verdict == "pass"


def test_published_upscale_passes(data):
    directory = data / "restored" / "vid4_walk"
    assert (
        flickerlab.check(directory / "iseebetter_x4", directory / "gt", directory / "lr_x4", frames=":3").verdict
        == "pass"
    )


@pytest.mark.parametrize("noise", [0, 0.02])
def test_ground_truth_passes_against_its_source(truth, noise):
    assert flickerlab.check(truth, source=footage.add_noise(footage.scale_clip(truth, 0.25), noise)).verdict == "pass"


def test_shimmer_fails_against_noisy_source(data):
    truth = footage.load_excerpt("blackswan", frame_count=9, crop=(192, 128))
    source = footage.add_noise(footage.scale_clip(truth, 0.25))
    shimmering = footage.run_real_esrgan(source)
    assert "wlpips_added" in get_failures(flickerlab.check(shimmering, truth))
    source_only_result = flickerlab.check(shimmering, source=source, metrics="wlpips_added@raw")
    assert source_only_result.metrics["wlpips_added@raw"].value < 0
    assert "shimmer" in get_failures(source_only_result)
    assert (source_only_result.events[0].kind, source_only_result.events[0].origin) == ("shimmer", "added")


def test_noise_preserved_as_grain_is_inconclusive(truth):
    source = footage.add_noise(footage.scale_clip(truth, 0.25))
    result = flickerlab.check(footage.scale_clip(source, 4), source=source)
    assert (result.verdict, result.events) == ("inconclusive", [])
    assert "grain" in result.shots[0].reason


def test_partial_denoising_does_not_fail(truth):
    source = footage.add_noise(truth, 0.04)
    result = flickerlab.check(footage.add_noise(truth, 0.015, seed=1), source=source)
    assert (get_failures(result), result.events) == ({}, [])


def test_flicker_exceeding_source_fails(truth):
    assert "wlpips_added" in get_failures(
        flickerlab.check(footage.add_noise(truth, 0.06), source=footage.scale_clip(truth, 0.25))
    )


@pytest.mark.parametrize("role", ["reference", "source"])
@pytest.mark.parametrize(
    ("degrade_clip", "check_name", "expected_word"),
    [
        (footage.freeze_clip, "motion", "frozen"),
        (np.zeros_like, "black", "black"),
        (lambda clip: footage.blur_clip(clip, 5), "detail", "blurred"),
    ],
)
def test_degenerate_output_fails_only_matching_sanity_check(truth, role, degrade_clip, check_name, expected_word):
    anchor = truth if role == "reference" else footage.scale_clip(truth, 0.25)
    failed = get_failures(flickerlab.check(degrade_clip(truth), **{role: anchor}))
    assert failed.keys() & {"motion", "black", "detail"} == {check_name}
    assert expected_word in failed[check_name]


def test_frozen_pan_or_zoom_is_not_classified_as_stabilized():
    still = footage.make_scene(1, (128, 96))[0]
    pan = np.stack([footage.shift_image(still, 1.2 * time, 0) for time in range(10)])
    zoom = np.stack([cv2.resize(still[t : 96 - t, t : 128 - t], (128, 96)) for t in range(10)])
    for clip in (pan, zoom):
        assert "motion" in get_failures(flickerlab.check(footage.freeze_clip(clip), clip))


def test_static_shot_skips_motion_check(truth):
    still = footage.freeze_clip(truth)
    result = flickerlab.check(still, footage.add_noise(still))
    assert (result.verdict, get_check_statuses(result)["motion"]) == ("pass", "skipped")
    assert result.metrics["detail"].value == pytest.approx(1, abs=0.05)


def test_short_defect_in_long_shot_fails():
    truth = footage.make_scene(60, (48, 32))
    output = footage.freeze_clip(truth, 30, 40)
    output[10] = 0
    failed = get_failures(flickerlab.check(output, truth))
    assert "frame 10" in failed["black"]
    assert "frozen in frames" in failed["motion"]


def test_failing_shot_is_reported_despite_passing_clip_mean():
    truth = np.concatenate(
        [footage.make_scene(frame_count, (64, 48), seed=frame_count) for frame_count in (30, 10, 3, 29)]
    )
    output = truth.copy()
    output[30:40] = footage.add_noise(truth[30:40], 0.06)
    result = flickerlab.check(output, truth)
    assert result.metrics["wlpips_added"].value < 0.05
    assert [(shot.first_frame, shot.status) for shot in result.shots] == [
        (0, "pass"),
        (30, "fail"),
        (40, "pass"),
        (43, "pass"),
    ]
    assert (result.shots[2].pooled.first_frame, result.shots[2].pooled.last_frame) == (40, 71)
    assert "frames 30-39" in get_failures(result)["wlpips_added"]


def test_low_coverage_is_inconclusive():
    truth = footage.make_scene()
    result = flickerlab.check(truth, truth, limits={"coverage": 0.999})
    assert (result.verdict, get_check_statuses(result)["wlpips_added"]) == ("inconclusive", "inconclusive")
    assert "--flow raft" in result.shots[0].reason


@pytest.mark.parametrize(
    ("limits", "verdict"), [({}, "inconclusive"), ({"wlpips": 0.5}, "pass"), ({"wlpips": 0}, "fail")]
)
def test_verdict_without_reference_or_source_requires_limit(limits, verdict):
    assert flickerlab.check(footage.make_scene(), limits=limits).verdict == verdict


def test_hdr_is_inconclusive(data):
    clip = data / "odd" / "nasa_13013_hdr.mp4"
    result = flickerlab.check(clip, clip, frames="0:3")
    assert (result.verdict, get_check_statuses(result)["hdr"]) == ("inconclusive", "inconclusive")


def test_tint_is_reported_per_channel_and_passes():
    truth = footage.make_scene()
    result = flickerlab.check(footage.quantize_to_uint8((truth + np.array([6, 0, -3])) / 255), truth)
    assert result.verdict == "pass"
    assert list(result.metrics["tint"].channels.values()) == pytest.approx([6, 0, -3], abs=0.2)


def compute_verdict(*shots):
    """Each shot is `(frame_count, wlpips_added, standard_error)`."""
    measurements, start = [], 0
    for frame_count, value, standard_error in shots:
        added = Measurement(value=value, standard_error=standard_error, degrees_of_freedom=20)
        measurements.append(
            ShotMeasurements(first_frame=start, last_frame=start + frame_count - 1, metrics={"wlpips_added": added})
        )
        start += frame_count
    evaluator = ShotEvaluator(
        {"wlpips_added": Limit("wlpips_added", 0.05, False, WLPIPS_ADDED.rule)},
        "reference",
        len(shots),
        25,
        Box(0, 0, 64, 64),
    )
    return gate_verdict.compute_verdict(evaluator, measurements, {}).verdict


PASSING_SHOT = (1000, 0.0, 0.001)


@pytest.mark.parametrize(
    ("shots", "verdict"),
    [
        ([(50, 0.049, 0)], "pass"),
        ([(50, 0.051, 0)], "fail"),
        ([(50, 0.045, 0.004)], "inconclusive"),
        ([(50, None, None)], "inconclusive"),
        ([(50, float("nan"), 0)], "inconclusive"),
        ([(50, 0.08, 0.01)], "fail"),
        ([(50, 0.08, 0.01), *[PASSING_SHOT] * 99], "inconclusive"),
        ([(24, 0.05, 0.01), PASSING_SHOT], "pass"),
        ([(25, 0.05, 0.01), PASSING_SHOT], "inconclusive"),
        ([(10, 0.05, 0.01), (90, 0.0, 0.001)], "inconclusive"),
    ],
)
def test_verdict_depends_on_intervals_shot_count_and_inconclusive_duration(shots, verdict):
    assert compute_verdict(*shots) == verdict
