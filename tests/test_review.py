"""Tests of human reviews, which stylized and HDR clips require and which are keyed by content hash."""

import json
import shutil
from xml.etree import ElementTree

import cv2
import pytest

import flickerlab
import footage

TRUTH = footage.make_scene(3, (64, 48))


@pytest.fixture
def clips(tmp_path):
    arrays = {"truth": TRUTH, "good": TRUTH, "bad": footage.add_noise(TRUTH, 0.1)}
    return {name: footage.save_clip(tmp_path / f"{name}.mkv", clip, crf=None) for name, clip in arrays.items()}


@pytest.mark.parametrize(
    ("clip", "content", "decision", "before", "after"),
    [
        ("good", "stylized", "--accept", 3, 0),
        ("good", "stylized", "--reject", 3, 1),
        ("bad", "stylized", "--accept", 1, 0),
        ("good", "photoreal", "--reject", 0, 1),
        ("bad", "photoreal", "--accept", 1, 1),
    ],
)
def test_review_overrides_verdict_by_content_kind(command, clips, tmp_path, clip, content, decision, before, after):
    check = "check", clips[clip], "--reference", clips["truth"], "--content", content
    assert command(*check)[0] == before
    assert command("review", clips[clip], decision, "--by", "[red]A", "--note", "on a projector")[0] == 0
    status, output, _ = command(*check, "--report", tmp_path / "report")
    assert (status, "[red]A" in output, "on a projector" in output) == (after, True, True)
    suite = ElementTree.parse(tmp_path / "report" / "junit.xml").find("testsuite")
    assert (int(suite.get("failures")) + int(suite.get("errors")) > 0) == bool(after)


def test_latest_review_applies_by_content_hash(clips, tmp_path):
    def get_verdict(path):
        return flickerlab.check(path, TRUTH, content="stylized").verdict

    flickerlab.review(clips["good"], "accept")
    renamed = clips["good"].rename(tmp_path / "final.mkv")
    assert get_verdict(renamed) == "pass"
    flickerlab.review(renamed, "reject")
    assert get_verdict(renamed) == "fail"
    flickerlab.review(renamed, "accept")
    footage.save_clip(renamed, footage.add_noise(TRUTH, 0.002))
    assert get_verdict(renamed) == "inconclusive"


def test_changed_frame_invalidates_review_of_image_sequence(tmp_path):
    (directory := tmp_path / "frames").mkdir()
    for index, frame in enumerate(TRUTH):
        cv2.imwrite(str(directory / f"{index}.png"), frame[..., ::-1])
    assert flickerlab.review(directory, "accept").parent == tmp_path / "flickerlab-reviews"
    assert flickerlab.check(directory, TRUTH, content="stylized").verdict == "pass"
    cv2.imwrite(str(directory / "2.png"), TRUTH[2, ..., ::-1] | 1)
    assert flickerlab.check(directory, TRUTH, content="stylized").verdict == "inconclusive"


def test_hdr_passes_once_accepted(data, tmp_path):
    clip = shutil.copy(data / "odd" / "nasa_13013_hdr.mp4", tmp_path)
    flickerlab.review(clip, "accept", reviews=tmp_path / "kept")
    result = flickerlab.check(clip, clip, frames="0:2", reviews=tmp_path / "kept")
    assert (result.verdict, result.review.decision) == ("pass", "accept")
    result.save(tmp_path / "result.json")
    assert flickerlab.Result.load(tmp_path / "result.json") == result


def test_corrupt_review_or_invalid_option_is_an_error(command, clips, tmp_path):
    check = "check", clips["good"], "--reference", clips["truth"]
    flickerlab.review(clips["good"], "reject").write_text("{")
    for arguments, cause in (
        (check, "not a review"),
        ((*check, "--reviews", tmp_path / "typo"), "--reviews must be an existing directory"),
        ((*check, "--content", "cartoon"), "photoreal or stylized"),
        (("review", clips["good"]), "--accept or --reject"),
    ):
        status, _, error = command(*arguments)
        assert (status, cause in error) == (2, True)


def test_stored_review_of_format_1_is_applied(tmp_path):
    """Users' stored reviews depend on this content hash and these keys."""
    frame = b"FRAME\n" + bytes(range(32, 224)) * 8
    (clip := tmp_path / "clip.y4m").write_bytes(b"YUV4MPEG2 W32 H32 F25:1 Ip C420jpeg\n" + frame * 2)
    content = "cae71c88cce34a7a5e5006e1cf57ba34e08fb1e03c91223657c76caa154edd94"
    stored = {"format": 1, "decision": "reject", "by": "A", "time": "2027-01-02T10:00:00+00:00", "note": ""}
    (tmp_path / f"{content[:16]}-1.json").write_text(json.dumps(stored | {"name": "clip.y4m", "content": content}))
    assert flickerlab.check(clip, clip, reviews=tmp_path).review.decision == "reject"
