"""The options of `check`, `measure`, `Meter`, `compare` and `calibrate`, and their validation."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from flickerlab.errors import UsageError
from flickerlab.progress import ProgressCallback

FLOW_NAMES = ("dis", "raft", "raft-small")
_MAX_WORKERS = 64


@dataclass(frozen=True)
class Config:
    flow: str = "dis"
    exhaustive: bool = False
    frames: slice | str | None = None
    align: bool = False
    crop_border: int = 0
    seed: int = 0
    device: str = "auto"
    cache: bool = True
    workers: int | None = None
    scheduler: Any = None
    """An address, or a `distributed.Client`."""
    output_color: str | None = None
    reference_color: str | None = None
    source_color: str | None = None
    output_stream: int | None = None
    reference_stream: int | None = None
    source_stream: int | None = None
    progress: ProgressCallback | None = None

    def __post_init__(self) -> None:
        if self.flow not in FLOW_NAMES:
            raise UsageError(f"`flow=` must be one of {', '.join(FLOW_NAMES)}, got {self.flow!r}.")
        for name, value in (("seed", self.seed), ("crop_border", self.crop_border)):
            if not isinstance(value, int) or value < 0:
                raise UsageError(f"`{name}=` must be a non-negative integer, got {value!r}.")
        if self.workers is not None and (type(self.workers) is not int or not 1 <= self.workers <= _MAX_WORKERS):
            raise UsageError(f"`workers=` must be an integer from 1 to {_MAX_WORKERS}, got {self.workers!r}.")
        if self.workers is not None and self.scheduler is not None:
            raise UsageError("`workers=` starts a local cluster, and `scheduler=` joins one. Give only one of them.")
        self.parse_frames()

    def parse_frames(self) -> slice | None:
        frames = self.frames
        error = UsageError(f"`frames=` must be START:STOP with no step, such as 0:50 or -50:, got {frames!r}.")
        if isinstance(frames, str):
            try:
                start, stop = (int(end) if end.strip() else None for end in frames.split(":"))
            except ValueError:
                raise error from None
            return slice(start, stop)
        if frames is not None and (not isinstance(frames, slice) or frames.step not in (None, 1)):
            raise error
        return frames


def parse_metric_names(metrics: str | Iterable[str]) -> list[str]:
    groups = [metrics] if isinstance(metrics, str) else metrics
    return [name.strip() for group in groups for name in group.split(",") if name.strip()]
