"""End-to-end tests of how FVD and VMAF affect the verdict. I3D is stubbed; tests/test_fvd.py uses the real network."""

import cv2
import numpy as np
import pytest

import flickerlab
import footage
from flickerlab.metrics import fvd
from flickerlab.networks.i3d import I3d

TRUTH = footage.make_scene(16)
UNREACHABLE_COVERAGE = {"coverage": 0.999}


class StubI3d:
    protocol = {"name": "colours"}  # noqa: RUF012

    def compute_logits(self, frames):
        return cv2.resize(np.mean(frames, axis=(0, 3)), (20, 20), interpolation=cv2.INTER_AREA).ravel() * 30


@pytest.fixture(autouse=True)
def small_tubes(monkeypatch):
    monkeypatch.setattr(I3d, "load", lambda device: StubI3d())
    monkeypatch.setattr(fvd, "I3D_SIDE_PIXELS", 20)


def make_brightened_clip(offset_levels):
    return footage.quantize_to_uint8((TRUTH + float(offset_levels)) / 255)


def run_check(output, **limits):
    result = flickerlab.check(output, TRUTH, metrics="fvd@patch", limits=limits)
    return result.verdict, {check.name: check.status for check in result.checks}, [d.name for d in result.diagnosis]


@pytest.mark.parametrize(
    ("offset_levels", "limits", "verdict"),
    [(0, {}, "pass"), (12, {}, "inconclusive"), (70, {}, "fail"), (12, {"fvd@patch": 4}, "pass")],
)
def test_fvd_determines_verdict_when_flow_coverage_is_low(offset_levels, limits, verdict):
    actual_verdict, statuses, _ = run_check(make_brightened_clip(offset_levels), **UNREACHABLE_COVERAGE, **limits)
    assert (actual_verdict, statuses["fvd@patch"]) == (verdict, verdict)
    assert statuses["wlpips_added"] == ("inconclusive" if verdict == "inconclusive" else "skipped")


def test_too_few_tubes_are_inconclusive():
    result = flickerlab.check(TRUTH[:4], TRUTH[:4], metrics="fvd@patch", limits=UNREACHABLE_COVERAGE)
    assert (result.verdict, "too few samples" in result.shots[0].reason) == ("inconclusive", True)


def test_fvd_is_advisory_without_explicit_limit():
    verdict, statuses, diagnosis = run_check(make_brightened_clip(70))
    assert (verdict, "fvd@patch" in statuses, diagnosis) == ("pass", False, ["distribution_drift"])
    assert run_check(make_brightened_clip(70), **{"fvd@patch": 5})[0] == "fail"


def test_vmaf_is_advisory_without_explicit_limit():
    blurred_clip, truth = footage.blur_clip(TRUTH[:3], 1.9), TRUTH[:3]
    without_limit, with_limit = (
        flickerlab.check(blurred_clip, truth),
        flickerlab.check(blurred_clip, truth, limits={"vmaf": 60}),
    )
    assert (without_limit.verdict, "compression" in [diagnosis.name for diagnosis in without_limit.diagnosis]) == (
        "pass",
        True,
    )
    assert footage.get_failures(with_limit).keys() == {"vmaf"}


@pytest.mark.parametrize(
    ("degrade_clip", "limits"),
    [(lambda clip: footage.add_noise(clip, 0.08), {}), (footage.freeze_clip, UNREACHABLE_COVERAGE)],
)
def test_passing_fvd_and_vmaf_do_not_override_failure(degrade_clip, limits):
    verdict, statuses, _ = run_check(degrade_clip(TRUTH), **limits, **{"fvd@patch": 1000, "vmaf": 0})
    assert (verdict, statuses["fvd@patch"], statuses["vmaf"]) == ("fail", "pass", "pass")
