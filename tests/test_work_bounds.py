"""Bounds on how often a check decodes, converts colour and solves flow."""

from collections import Counter

import pytest

import flickerlab
import footage
from flickerlab.features.temporal_denoise import RADIUS_FRAMES
from flickerlab.flow.dis import Dis
from flickerlab.video import file_clip, retained
from flickerlab.video.frame import Frame

FRAME_COUNT = 12
PAIR_COUNT = FRAME_COUNT - 1


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    directory, truth = tmp_path_factory.mktemp("clips"), footage.make_scene(FRAME_COUNT, (128, 96))
    clips = {"output": footage.add_noise(truth, 0.004), "reference": truth, "source": footage.scale_clip(truth, 0.5)}
    return {role: footage.save_clip(directory / f"{role}.mp4", clip, 10) for role, clip in clips.items()}


@pytest.fixture
def decoded_counts(monkeypatch):
    """Decoded frames by role, without the first frame that opening a file reads."""
    counts, decode_stream = Counter(), file_clip.decode_stream

    def count_frames(container, stream, path, threads):
        for frame in decode_stream(container, stream, path, threads=threads):
            counts[path.stem] += threads != 1
            yield frame

    monkeypatch.setattr(file_clip, "decode_stream", count_frames)
    return counts


def record_calls(monkeypatch, owner, name):
    calls, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(arguments) or method(*arguments))
    return calls


def test_short_clips_are_decoded_once(paths, decoded_counts):
    flickerlab.check(**paths, cache=False)
    assert decoded_counts == dict.fromkeys(paths, FRAME_COUNT)


def test_long_clips_are_decoded_twice_with_both_anchors(paths, decoded_counts, monkeypatch):
    monkeypatch.setattr(retained, "MAX_RETAINED_BYTES", 0)
    flickerlab.check(**paths, cache=False)
    # Spatial alignment also decodes up to one key frame.
    assert all(2 * FRAME_COUNT <= decoded_counts[role] < 2.5 * FRAME_COUNT for role in paths)


@pytest.mark.parametrize("roles", [("reference",), ("source",), ("reference", "source")])
def test_each_frame_is_converted_to_rgb_once(paths, monkeypatch, roles):
    calls = record_calls(monkeypatch, Frame, "_read_stored_rgb")
    flickerlab.check(paths["output"], **{role: paths[role] for role in roles}, cache=False)
    conversion_counts = Counter(frame for frame, _ in calls)
    assert (len(conversion_counts), max(conversion_counts.values())) == (FRAME_COUNT * (1 + len(roles)), 1)


def test_each_flow_is_solved_once(paths, monkeypatch):
    calls = record_calls(monkeypatch, Dis, "estimate_flow")
    flickerlab.check(paths["output"], paths["reference"], cache=False)
    assert len(calls) == 2 * PAIR_COUNT
    calls.clear()
    flickerlab.check(paths["output"], source=paths["source"], cache=False)
    denoiser_count = sum(2 * (FRAME_COUNT - gap) for gap in range(1, RADIUS_FRAMES + 1))
    assert len(calls) == 2 * PAIR_COUNT + denoiser_count
