import numpy as np
import pytest
import torch

from flickerlab.errors import InputError, UsageError
from flickerlab.video.read import open_clip
from video.encoding import compute_mean_error, make_frames, read_levels

CLIP = make_frames(4)
UNIT = CLIP / 255
TENSOR = torch.tensor(UNIT, dtype=torch.float32).permute(0, 3, 1, 2)


@pytest.mark.parametrize(
    ("source", "tolerance"),
    [
        (CLIP, 1e-4),
        (CLIP.astype(np.uint16) * 257, 1e-4),
        (UNIT, 1e-4),
        (UNIT.astype(np.float16), 0.1),
        (CLIP[..., ::-1].copy()[..., ::-1], 1e-4),
        (TENSOR, 1e-4),
        (TENSOR.contiguous().requires_grad_(), 1e-4),
        (TENSOR.half(), 0.1),
        (TENSOR.bfloat16(), 0.5),
        (torch.tensor(CLIP).permute(0, 3, 1, 2), 1e-4),
    ],
)
def test_types_and_layouts(source, tolerance):
    assert compute_mean_error(source, CLIP) < tolerance
    clip = open_clip(source)
    assert (clip.info.frames, clip.paths, len(list(clip.iter_frames([1, 3, 4])))) == (4, [], 2)
    assert clip.compute_fingerprint() != open_clip(source[:3]).compute_fingerprint()


@pytest.mark.parametrize("source", [CLIP[..., 0], CLIP[..., :1], TENSOR[:, :1]])
def test_grey(source):
    assert compute_mean_error(source, CLIP[..., [0, 0, 0]]) < 1e-4


def replace_last_value(value):
    changed = UNIT.copy()
    changed[-1, -1, -1, -1] = value
    return changed


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (CLIP.astype(np.float32), "divide it by 255"),
        (2 * UNIT - 1, r"\(x \+ 1\) / 2"),
        (UNIT.clip(0.35, 0.6) * 2 - 1, r"\(x \+ 1\) / 2"),
        (replace_last_value(np.nan), "Frame 3 of output contains NaN"),
        (CLIP.astype(np.int64), "int64"),
        (CLIP.transpose(0, 3, 1, 2), r"must be \(T, H, W, 3\)"),
        (CLIP[0], r"must be \(T, H, W, 3\)"),
        (torch.tensor(CLIP), r"must be \(T, 3, H, W\)"),
        (TENSOR[None], "batch axis"),
        (CLIP[:0], "no frames"),
        (CLIP[:, :31], "at least 32"),
        (np.broadcast_to(0.0, (2, 20_000, 20_000, 3)), "at most 16,384"),
    ],
)
def test_invalid_array_error_names_remedy(source, cause):
    with pytest.raises(InputError, match=cause):
        read_levels(source, name="output")


def test_overshoot_is_clipped_without_mutating_input():
    ringing = replace_last_value(1.3)
    assert read_levels(ringing)[-1, -1, -1, -1] == 255
    assert ringing.max() == 1.3


def test_options_that_do_not_apply_are_not_ignored_silently():
    assert "no effect" in open_clip(CLIP, color="bt709").info.notes[0]
    with pytest.raises(UsageError, match="no streams"):
        open_clip(CLIP, stream=0)
