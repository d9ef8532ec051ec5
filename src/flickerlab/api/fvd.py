"""The Fréchet Video Distance between two sets of clips."""

import os
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import count
from typing import Any, Literal

import cv2
import numpy as np
from pydantic import Field

from flickerlab.errors import InputError, UsageError
from flickerlab.features.extractor import Rows
from flickerlab.metrics.fvd import MIN_WINDOWS, compute_set_distance
from flickerlab.networks.i3d import I3D_CLASS_COUNT, I3D_FRAME_COUNT, I3D_SIDE_PIXELS
from flickerlab.ops.image import Pixels
from flickerlab.pipeline.cache import make_key
from flickerlab.pipeline.runtime import Runtime, RuntimeConfig
from flickerlab.progress import ProgressCallback, StageProgress
from flickerlab.results.result import Measurement, Record, StoredRecord
from flickerlab.video.clip import Clip
from flickerlab.video.dataset import find_clips
from flickerlab.video.read import ClipSource, open_clip

ClipSet = ClipSource | Iterable[ClipSource]


class ClipSetInfo(Record):
    clips: list[str]
    windows: int


class FvdResult(StoredRecord):
    schema_version: Literal[1] = Field(default=1, alias="schema")
    metrics: dict[str, Measurement]
    inputs: dict[str, ClipSetInfo]
    notes: list[str]
    protocol: dict[str, Any]
    provenance: dict[str, str]


def fvd(
    outputs: ClipSet,
    references: ClipSet,
    *,
    stride: int = I3D_FRAME_COUNT,
    device: str = "auto",
    cache: bool = True,
    progress: ProgressCallback | None = None,
) -> Measurement:
    """Compute the Fréchet Video Distance between two sets of clips.

    A sample is a window of 16 consecutive frames. Each set must have more than 400 windows.

    Args:
        outputs: The model's clips: a directory of clips, or a sequence of paths, (T, H, W, 3) arrays or
            (T, 3, H, W) tensors.
        references: The real clips, in the same forms.
        stride: The number of frames between the starts of consecutive windows.
        device: "auto", "cpu", "cuda", "cuda:N" or "mps".
        cache: Read and store each clip's I3D logits in the cache.
        progress: Called with `(stage_name, completed, total)`.

    Returns:
        The distance as `value`. With at least two clips in each set, `interval` is its 95% interval over clips.

    Raises:
        UsageError: An argument is invalid.
        InputError: A clip is unreadable or shorter than 16 frames, or a set has too few windows.
        WeightsError: The I3D weights are unavailable.

    Example::

        distance = flickerlab.fvd("outputs/", "references/", stride=8)
        print(distance.value, distance.interval)
    """
    sets = FvdClipSets(outputs, references, stride)
    return sets.compute_distance(device, cache, progress).metrics["fvd"]


class FvdClipSets:
    """The output and reference clips. The constructor validates their window counts from the container headers."""

    def __init__(self, outputs: ClipSet, references: ClipSet, stride: int) -> None:
        if not isinstance(stride, int) or stride < 1:
            raise UsageError(f"`stride=` must be a positive integer, got {stride!r}.")
        self._stride = stride
        self.clips = {
            "outputs": _open_clip_set(outputs, "output"),
            "references": _open_clip_set(references, "reference"),
        }
        self._expected_window_count = 0
        for set_name, clips in self.clips.items():
            window_counts = [len(range(0, _estimate_frame_count(clip) - I3D_FRAME_COUNT + 1, stride)) for clip in clips]
            _validate_window_counts(set_name, clips, window_counts)
            self._expected_window_count += sum(window_counts)

    def compute_distance(self, device: str, cache: bool, progress: ProgressCallback | None) -> FvdResult:
        infos = [clip.info for clips in self.clips.values() for clip in clips]
        largest = max(infos, key=lambda info: info.width * info.height)
        config = RuntimeConfig(models=("i3d",), device=str(device), cache=cache)
        with closing(Runtime(config, largest, len(infos))) as runtime:
            logits = self._compute_logits(runtime, StageProgress(progress, "Running I3D", self._expected_window_count))
        inputs = {}
        for set_name, clips in self.clips.items():
            window_counts = [len(rows) for rows in logits[set_name]]
            _validate_window_counts(set_name, clips, window_counts)  # The header's frame count was an estimate.
            inputs[set_name] = ClipSetInfo(clips=[clip.info.name for clip in clips], windows=sum(window_counts))
        return FvdResult(
            metrics={"fvd": compute_set_distance(logits["outputs"], logits["references"])},
            inputs=inputs,
            notes=[runtime.cache.error_message] if runtime.cache.error_message else [],
            protocol={"metrics": {"fvd": 1}, **runtime.model_protocols, "stride": self._stride},
            provenance=runtime.provenance,
        )

    def _compute_logits(self, runtime: Runtime, stage: StageProgress) -> dict[str, list[Rows]]:
        stopped = threading.Event()

        def compute_clip_logits(clip: Clip) -> Rows:
            key = make_key(runtime.cache_identity, runtime.model_protocols, self._stride, clip.compute_fingerprint())
            if logit_bytes := runtime.cache.get("readings", key):
                stage.advance(len(logit_bytes) // (np.dtype(np.float32).itemsize * I3D_CLASS_COUNT))
            else:
                rows = []
                for window in _iter_windows(clip, self._stride):
                    if stopped.is_set():
                        raise InterruptedError
                    rows.append(runtime.models.i3d().compute_logits(window).tobytes())
                    stage.advance()
                runtime.cache.put("readings", {key: (logit_bytes := b"".join(rows))})
            return np.frombuffer(logit_bytes, np.float32).reshape(-1, I3D_CLASS_COUNT).astype(float)

        with runtime.threads.limit_library_threads():
            try:
                pending = {
                    set_name: runtime.threads.pool.map(compute_clip_logits, clips)
                    for set_name, clips in self.clips.items()
                }
                return {set_name: list(results) for set_name, results in pending.items()}
            finally:
                stopped.set()  # After an error or Ctrl-C, cancel the workers without finishing their clips.


def _open_clip_set(sources: Any, role: str) -> list[Clip]:
    if isinstance(sources, str | os.PathLike) and os.fspath(sources):
        sources = find_clips(sources, role).values()
    elif isinstance(sources, Clip) or getattr(sources, "ndim", None) == 4:
        sources = [sources]
    elif isinstance(sources, str) or not isinstance(sources, Iterable):
        raise UsageError(f"{role}s must be a directory or a sequence of clips, got {sources!r:.60}.")
    return [open_clip(clip, name=f"{role} {i}") for i, clip in enumerate(sources)]


def _estimate_frame_count(clip: Clip) -> int:
    """Return the header's frame count. Decode and count if it is missing or less than one window."""
    header_count = clip.expected_frames or 0
    return header_count if header_count >= I3D_FRAME_COUNT else sum(1 for _ in clip.iter_frames())


def _validate_window_counts(set_name: str, clips: list[Clip], window_counts: list[int]) -> None:
    if sum(window_counts) < MIN_WINDOWS:
        raise InputError(
            f"FVD needs at least {MIN_WINDOWS} windows of {I3D_FRAME_COUNT} frames per set "
            f"for a nonsingular covariance, "
            f"but the {set_name} hold {sum(window_counts)}. Add clips, or score each with `flickerlab measure OUTPUT "
            "--reference REF --metrics fvd@patch`, which supports small samples."
        )
    if 0 in window_counts:
        name = clips[window_counts.index(0)].info.name
        raise InputError(
            f"{name} has under {I3D_FRAME_COUNT} frames, the length of an FVD window. Remove it from the {set_name}."
        )


def _iter_windows(clip: Clip, stride: int) -> Iterator[list[Pixels]]:
    """Yield windows of full frames resized to 224x224, bilinearly without antialiasing, as in the published code."""
    window: deque[Pixels] = deque(maxlen=I3D_FRAME_COUNT)
    step = min(stride, I3D_FRAME_COUNT)
    for frame_count, frame in enumerate(
        clip.iter_frames(start + i for start in count(0, stride) for i in range(step)), 1
    ):
        window.append(
            np.asarray(cv2.resize(frame.read_rgb(), (I3D_SIDE_PIXELS, I3D_SIDE_PIXELS), interpolation=cv2.INTER_LINEAR))
        )
        if frame_count >= I3D_FRAME_COUNT and (frame_count - I3D_FRAME_COUNT) % step == 0:
            yield list(window)
