"""Training pairs: crops of clean clips that never span a cut, degraded on demand."""

import json
import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice, pairwise
from sys import maxsize
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from flickerlab.alignment.scene_cuts import find_transitions
from flickerlab.alignment.thumbnails import ThumbnailIndex, Thumbnails
from flickerlab.errors import InputError, UsageError
from flickerlab.ops.box import Box
from flickerlab.ops.image import ArrayImage, Pixels
from flickerlab.pipeline.cache import Cache, make_key
from flickerlab.progress import ProgressCallback, StageProgress
from flickerlab.restore.degradation.operators import apply_degradation
from flickerlab.restore.degradation.parameters import Degradation
from flickerlab.video.clip import Clip
from flickerlab.video.dataset import find_clips
from flickerlab.video.read import open_clip


class TrainingSample(NamedTuple):
    degraded: Tensor
    """(T, 3, h, w) in 0..1."""
    truth: Tensor
    """(T, 3, scale * h, scale * w): the ground truth of each frame of `degraded`."""
    source_frames: Tensor
    """(T,): the frame indices in the clip."""


class TrainingShot(NamedTuple):
    clip: Clip
    frames: range
    active_area: Box
    """The frame bounds, excluding letterbox bars."""


class DegradedClips(Dataset[TrainingSample]):
    """A dataset of randomly flipped and degraded crops of clean clips.

    Each sample depends only on `seed` and its index, so it is identical in any worker and any access order. All
    `length` samples differ; set a new `seed` for another epoch. A sample is `(degraded, truth, source_frames)`, with
    shapes (T, 3, crop / scale, crop / scale), (T, 3, crop, crop) and (T,). The attribute `left_out` names the clips
    that are smaller than `crop` or have no shot of `frames` frames.

    Args:
        path: A clean clip, or a directory of clean clips.
        degradation: The parameter ranges. The default is `Degradation()`.
        frames: Frames per sample, T.
        crop: Side of the ground truth crop in pixels, a multiple of `degradation.scale`.
        seed: Non-negative seed of the crops and the degradation.
        length: Number of samples.
        progress: Called as `progress(stage, done, total)` during shot detection.

    Raises:
        UsageError: `frames`, `crop` or `seed` is out of range.
        InputError: A clip cannot be decoded, or no clip has a usable shot.

    Example:
        >>> _ = flickerlab.restore.degrade(clip, "degraded.mkv", Degradation(scale=2), truth="clean.mkv", frame_rate=25)
        >>> degraded, truth, _ = DegradedClips("clean.mkv", Degradation(scale=2), frames=3, crop=64)[0]
        >>> degraded.shape, truth.shape
        (torch.Size([3, 3, 32, 32]), torch.Size([3, 3, 64, 64]))
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        degradation: Degradation | None = None,
        *,
        frames: int = 7,
        crop: int = 256,
        seed: int = 0,
        length: int = 10_000,
        progress: ProgressCallback | None = None,
    ) -> None:
        self.degradation = degradation or Degradation()
        self.frames, self.crop, self.seed, self.length = frames, crop, seed, length
        if frames < 1 or seed < 0:
            raise UsageError(f"`frames=` must be at least 1 and `seed=` non-negative, got {frames} and {seed}.")
        if crop < 1 or crop % self.degradation.scale:
            raise UsageError(f"`crop=` must be a positive multiple of the scale, {self.degradation.scale}, got {crop}.")
        self.clips = {name: open_clip(clip_source) for name, clip_source in find_clips(path, "reference").items()}
        self.shots: list[TrainingShot] = []
        self.left_out: list[str] = []
        stage = StageProgress(progress, "Finding shots", len(self.clips))
        for name, clip in self.clips.items():
            usable = [
                shot
                for shot in _detect_shots(clip)
                if len(shot.frames) >= frames and min(shot.active_area.size) >= crop
            ]
            self.shots += usable
            self.left_out += [] if usable else [name]
            stage.advance()
        if not self.shots:
            raise InputError(
                f"No clip in {path} has a shot of {frames} frames and {crop} px per side. Lower `frames=` or `crop=`."
            )

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> TrainingSample:
        if not 0 <= index < self.length:
            raise IndexError(f"index must be from 0 to {self.length - 1}, got {index}")
        rng = np.random.default_rng([self.seed, index])
        seed, degradation = int(rng.integers(2**63)), self.degradation
        if _count_source_frames(degradation, seed, self.frames) > max(len(shot.frames) for shot in self.shots):
            degradation = replace(degradation, drop=0)
        span = _count_source_frames(degradation, seed, self.frames)
        starts = np.array([max(0, len(shot.frames) - span + 1) for shot in self.shots])
        shot = self.shots[rng.choice(len(starts), p=starts / starts.sum())]
        start = shot.frames[rng.integers(len(shot.frames) - span + 1)]
        x, y = (int(rng.integers(side - self.crop + 1)) for side in shot.active_area.size)
        box = Box(shot.active_area.x + x, shot.active_area.y + y, self.crop, self.crop)
        flip_axes = tuple(np.flatnonzero(rng.integers(2, size=2)).tolist())
        clean = [
            np.flip(frame.read_rgb(box), flip_axes).copy()
            for frame in shot.clip.iter_frames(range(start, start + span))
        ]
        if len(clean) < span:
            raise InputError(
                f"Cannot decode frame {start + len(clean)} of {shot.clip.info.name}: the file changed during training."
            )
        content_indices = [content_index for _, content_index in islice(degradation.iter_timing(seed), self.frames)]
        degraded = list(apply_degradation(map(ArrayImage, clean), degradation, seed))
        return TrainingSample(
            _stack_images(degraded), _stack_images(clean)[content_indices], start + torch.tensor(content_indices)
        )


def _count_source_frames(degradation: Degradation, seed: int, frame_count: int) -> int:
    """Return the number of clean frames that produce `frame_count` degraded frames."""
    return next(islice(degradation.iter_timing(seed), frame_count - 1, None))[0] + 1


def _stack_images(images: Sequence[Pixels]) -> Tensor:
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2).contiguous()


def _detect_shots(clip: Clip) -> list[TrainingShot]:
    """Cached by content hash, because detection decodes every frame and a resumed run would repeat it."""
    key = make_key("shots", 1, clip.compute_fingerprint())
    with closing(Cache.open()) as cache:
        if (stored := cache.get("readings", key)) is None:
            thumbnail_index = ThumbnailIndex.from_clip(clip, range(maxsize), lambda: None)
            cuts = find_transitions(Thumbnails(thumbnail_index, thumbnail_index.active_box)).cuts
            stored = json.dumps(
                [[0, *cuts, len(thumbnail_index.frames)], list(map(int, thumbnail_index.active_box))]
            ).encode()
            cache.put("readings", {key: stored})
    boundaries, active_area = json.loads(stored)
    return [TrainingShot(clip, range(*shot), Box(*active_area)) for shot in pairwise(boundaries)]
