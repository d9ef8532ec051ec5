"""Clip discovery in the directory layouts of common data sets."""

import pytest

from flickerlab import InputError
from flickerlab.video.dataset import find_clips


def create_tree(root, *entries):
    """Create `entries` under `root`: a file for a name with a suffix, otherwise a directory of two frames."""
    for entry in map(root.joinpath, entries):
        for file in [entry] if entry.suffix else [entry / "000.png", entry / "001.png"]:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.touch()
    return root


LAYOUTS = {
    "REDS": ("val/val_sharp/{}", "val/val_sharp_bicubic/X4/{}"),
    "REDS4": ("GT/{}", "sharp_bicubic/{}"),
    "Vid4": ("GT/{}", "BIx4/{}"),
    "UDM10": ("{}/truth", "{}/blur4"),
    "videos": ("gt/{}.MP4", "lq/{}.mkv"),
    "videos by clip": ("{}/gt.mp4", "{}/lr_x4.mp4"),
}


@pytest.mark.parametrize("clips", [("000", "011"), ("walk",)])
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_finds_clips_for_each_role(tmp_path, layout, clips):
    create_tree(tmp_path, *(template.format(clip) for template in layout for clip in clips), "README.txt", "teaser.png")
    for role, template in zip(("reference", "source"), layout, strict=True):
        assert find_clips(tmp_path, role) == {clip: tmp_path / template.format(clip) for clip in clips}


def test_finds_videos_and_sequences_and_ignores_other_files(tmp_path):
    create_tree(tmp_path, "X4/city", "X4/walk.v2.mp4", "X4/logs/run.txt", "X4/._walk.mp4", "__MACOSX/X4/city")
    assert find_clips(tmp_path, "output") == {"city": tmp_path / "X4/city", "walk.v2": tmp_path / "X4/walk.v2.mp4"}


@pytest.mark.parametrize(("relative_path", "name"), [("walk/gt", "walk"), ("walk/gt/%03d.png", "walk"), ("a.mp4", "a")])
def test_single_clip_is_named_after_its_path(tmp_path, relative_path, name):
    assert find_clips(create_tree(tmp_path, "walk/gt", "a.mp4") / relative_path, "reference") == {
        name: tmp_path / relative_path
    }


@pytest.mark.parametrize(
    ("entries", "role", "cause"),
    [
        (["GT/a", "BIx4/a", "BDx4/a"], "source", "which of BDx4, BIx4"),
        (["X2/a", "X4/a"], "source", "which of X2, X4"),
        (["a/truth", "a/blur4"], "output", "which of blur4, truth"),
        (["a/truth"], "output", "which of truth"),
        (["a/truth", "a/ours", "a/theirs"], "output", "which of ours, theirs"),
        (["ours/a", "ours/b", "theirs/a", "theirs/b"], "output", "ours holds several"),
        (["a", "a.mp4"], "output", "twice"),
        (["000.png", "001.png", "a"], "output", "both frames and clips"),
        (["notes.txt"], "output", "no videos"),
    ],
)
def test_ambiguous_layout_raises(tmp_path, entries, role, cause):
    with pytest.raises(InputError, match=cause):
        find_clips(create_tree(tmp_path, *entries), role)
