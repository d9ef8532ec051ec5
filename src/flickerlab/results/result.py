"""The return type of `check` and `measure`, and its JSON schema."""

import json
import os
from contextlib import suppress
from math import isinf
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, PlainSerializer
from pydantic.alias_generators import to_snake

from flickerlab.errors import InputError
from flickerlab.outputs import OutputFile, match_signature, write_output

Verdict = Literal["pass", "fail", "inconclusive"]
Status = Literal["pass", "fail", "inconclusive", "skipped"]
EventKind = Literal[
    "local_flicker", "luminance_flicker", "color_flicker", "shimmer", "drift", "seam", "freeze", "cut_bleed"
]
EVENT_KINDS: tuple[EventKind, ...] = get_args(EventKind)
ASSUMED_FRAME_RATE = 24.0
"""Frames per second, for image sequences and arrays."""

Number = Annotated[float, PlainSerializer(lambda value: json.dumps(value) if isinf(value) else value)]
"""JSON has no infinity, so the PSNR of identical frames is serialized as the string "Infinity"."""


def _make_optional_field() -> Any:
    return Field(default=None, exclude_if=lambda value: value is None)


def format_frame_range(first: int, last: int) -> str:
    return f"frame {first}" if first == last else f"frames {first}-{last}"


class Record(BaseModel):
    model_config = ConfigDict(extra="forbid", serialize_by_alias=True, validate_by_name=True)


class StoredRecord(Record):
    """A record that is saved as a JSON file."""

    def to_json(self) -> str:
        # Unlike pydantic, json can write a file name that is not valid UTF-8.
        return json.dumps(self.model_dump(), indent=2, allow_nan=False) + "\n"

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the record to `path` as JSON, atomically.

        Args:
            path: The output file. Missing parent directories are created.
            overwrite: Replace a non-empty file that is not a record of this type.

        Raises:
            UsageError: `path` is not writable, or has other content and `overwrite` is False.
            WriteError: The write failed.
        """
        write_output(self.make_output(path), self.to_json(), overwrite=overwrite)

    @classmethod
    def make_output(cls, path: str | os.PathLike[str]) -> OutputFile:
        return OutputFile(Path(path), cls.is_saved_in)

    @classmethod
    def is_saved_in(cls, path: Path) -> bool:
        with suppress(InputError):
            return match_signature(rb'\{\s*"')(path) and bool(cls.load(path))
        return False

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a record from the JSON file `path`.

        Raises:
            InputError: The file is unreadable, or does not match the schema.
        """
        try:
            return cls.model_validate(json.loads(Path(path).read_bytes()))
        except (OSError, ValueError) as error:
            kind = to_snake(cls.__name__).replace("_", " ")
            raise InputError(f"{path} is not a flickerlab {kind} of schema 1: {error}") from error


class Color(Record):
    """The parameters of the conversion from stored values to RGB."""

    matrix: str
    range: Literal["limited", "full"]
    transfer: Literal["sdr", "pq", "hlg", "linear"]
    transform: str | None = None
    """The name of the fixed transform that mapped HDR or linear light to display range."""


class InputInfo(Record):
    """Metadata of one decoded input. `width` and `height` are display dimensions in pixels."""

    name: str
    kind: Literal["video", "images", "array"]
    format: str
    width: int
    height: int
    bit_depth: int
    color: Color
    frames: int | None = None
    frame_rate: float | None = None
    notes: list[str] = []
    """The transformations applied to match a player's display."""
    guessed: list[str] = []
    """The values assumed for missing metadata."""
    fingerprint: str | None = None
    """A hash of the content and the decoding parameters."""


class Measurement(Record):
    value: Number | None
    """None if the metric is not applicable or had no data."""
    reason: str | None = _make_optional_field()
    """Why `value` is None."""
    interval: tuple[float, float] | None = _make_optional_field()
    """The 95% confidence interval of a sampled estimate. Its width is 0 if the scoring was exhaustive."""
    standard_error: float | None = _make_optional_field()
    degrees_of_freedom: float | None = _make_optional_field()
    layers: dict[str, float] | None = _make_optional_field()
    """The per-layer terms of an LPIPS score, which sum to `value`."""
    channels: dict[str, float] | None = _make_optional_field()
    statistics: dict[str, float] | None = _make_optional_field()
    """Summary statistics of the per-frame series."""


class FrameRange(Record):
    """An inclusive range of output frame indices, 0-based in display order."""

    first_frame: int
    last_frame: int

    @property
    def label(self) -> str:
        return format_frame_range(self.first_frame, self.last_frame)

    @property
    def length(self) -> int:
        return self.last_frame - self.first_frame + 1


class Shot(FrameRange):
    status: Verdict | None = _make_optional_field()
    reason: str | None = _make_optional_field()
    metrics: dict[str, Measurement]
    pooled: FrameRange | None = _make_optional_field()
    """The frames over which a very short shot was measured and evaluated, together with adjacent shots."""
    unrecognised_frames: int | None = _make_optional_field()
    """The number of evaluated frames whose content does not match the reference or source."""


class Check(Record):
    name: str
    status: Status
    value: Number | None
    """The value in the worst shot."""
    limit: float | None
    reason: str


class Event(FrameRange):
    kind: str
    box: tuple[int, int, int, int]
    """x, y, width and height, in displayed output pixels."""
    severity: float
    """1 is the threshold at which an event counts."""
    origin: Literal["added", "inherited", "unknown"]
    description: str
    period: int | None = _make_optional_field()
    """A seam's period in frames. For a seam, `first_frame` is the last frame before the first discontinuity."""
    anchor_frame: int | None = _make_optional_field()
    """The index of the reference or source frame that corresponds to `first_frame`."""
    start_seconds: float | None = _make_optional_field()
    """The presentation time of `first_frame`, relative to output frame 0. Absent if the output has no time stamps."""
    end_seconds: float | None = _make_optional_field()
    """The presentation time of the frame after `last_frame`."""


class Diagnosis(Record):
    name: str
    finding: str
    advice: str


class Review(StoredRecord):
    """A human reviewer's decision on a clip."""

    format: Literal[1] = 1
    decision: Literal["accept", "reject"]
    by: str
    time: Annotated[AwareDatetime, PlainSerializer(lambda time: time.isoformat())]
    note: str = ""
    name: str
    """The clip's file name at the time of the review."""
    content: str
    """The content hash of the reviewed clip."""


class Timeline(Record):
    """Downsampled per-frame series.

    Each point covers `frames_per_point` frames. It is their maximum severity or pooled metric, or None if none of them
    was measured.
    """

    first_frame: int
    frames_per_point: int
    series: dict[str, list[float | None]]


class Result(StoredRecord):
    """The return value of `check` and `measure`. Its attributes are the keys of its JSON.

    Attributes:
        verdict: "pass", "fail" or "inconclusive". None from `measure`.
        checks: The status of each limit and sanity check. None from `measure`.
        metrics: Whole-clip measurements, by metric name.
        diagnosis: Probable causes, with advice.
        timeline: Downsampled per-frame series.
        shots: Per-shot measurements.
        inputs: Metadata by role: "output", "reference" or "source".
        provenance: Software versions.

    Example:
        >>> result = flickerlab.measure(clip, reference=clip, metrics="psnr")
        >>> result.verdict, result.metrics["psnr"].value
        (None, inf)
        >>> result.save("result.json")
        >>> flickerlab.Result.load("result.json") == result
        True
    """

    schema_version: Literal[1] = Field(default=1, alias="schema")
    verdict: Verdict | None = _make_optional_field()
    checks: list[Check] | None = _make_optional_field()
    review: Review | None = _make_optional_field()
    """The human review, if it determined the verdict."""
    metrics: dict[str, Measurement]
    events: list[Event] = []
    """Events with origin "added" come first, in descending severity."""
    event_kinds: tuple[str, ...] = Field(default=EVENT_KINDS, exclude_if=lambda kinds: kinds == EVENT_KINDS)
    """The names of the detectors. Stored only if they differ from those of format 1."""
    diagnosis: list[Diagnosis] = []
    timeline: Timeline | None = _make_optional_field()
    shots: list[Shot]
    inputs: dict[str, InputInfo]
    notes: list[str] = []
    """How the clips were aligned, and other caveats."""
    protocol: dict[str, Any]
    """All parameters that affect the values. Results are comparable only if their protocols are equal."""
    provenance: dict[str, str]


class WorstRange(FrameRange):
    """The frames in which a metric had its worst value within a shot."""

    value: float


class ShotMeasurements(FrameRange):
    """The gate's input for one shot, or for several short shots pooled."""

    metrics: dict[str, Measurement]
    worst: dict[str, WorstRange] = {}
    events: list[Event] = []
    unrecognised_frames: int = 0
