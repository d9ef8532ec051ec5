"""The examples of `calibrate`: discovery of saved results and clips, and re-evaluation under other limits."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING

from flickerlab.config import Config
from flickerlab.errors import InputError, UsageError
from flickerlab.gate.limits import find_fallback, make_limits
from flickerlab.gate.review import AWAITING_REVIEW
from flickerlab.gate.shot import ShotEvaluator
from flickerlab.gate.verdict import Decision, compute_verdict
from flickerlab.metrics.registry import find_metric, get_default_limits
from flickerlab.ops.box import Box
from flickerlab.pipeline.run import open_inputs
from flickerlab.report.files import RESULT_FILE_NAME
from flickerlab.results.result import (
    ASSUMED_FRAME_RATE,
    Event,
    Measurement,
    Result,
    Shot,
    ShotMeasurements,
    WorstRange,
)
from flickerlab.video.dataset import find_clips
from flickerlab.video.read import ClipSource

ExampleSource = ClipSource | Result | list[Result]


@dataclass(frozen=True, eq=False)
class UncheckedClip:
    """An output clip that `check` has not scored yet, with its reference and source by role."""

    name: str
    output: ClipSource
    anchors: Mapping[str, ClipSource]

    @property
    def clips(self) -> tuple[ClipSource, ClipSource | None, ClipSource | None]:
        return self.output, self.anchors.get("reference"), self.anchors.get("source")

    def list_paths(self, config: Config) -> list[Path]:
        inputs = open_inputs(*self.clips, config)
        return [path for clip in inputs.clips.values() for path in clip.paths]


@dataclass(frozen=True)
class ExampleGroup:
    """The examples of one item of `runs`, `accept` or `reject`."""

    name: str
    members: Sequence[CalibrationExample | UncheckedClip]


def find_groups(sources: Iterable[ExampleSource], kind: str, anchors: Mapping[str, ClipSource]) -> list[ExampleGroup]:
    is_single = isinstance(sources, str | os.PathLike | Result) or getattr(sources, "ndim", 0) == 4
    source_list: Iterable[ExampleSource] = [sources] if is_single else sources  # type: ignore[list-item]
    return [_load_group(source, f"{kind} {number}", anchors) for number, source in enumerate(source_list, 1)]


def make_example(name: str, result: Result) -> CalibrationExample:
    """Wrap a copy of `result` whose metric keys are canonical names rather than the requested spellings."""
    result = result.model_copy(deep=True)
    result.metrics = {find_metric(key).name: value for key, value in result.metrics.items()}
    for shot in result.shots:
        shot.metrics = {find_metric(key).name: value for key, value in shot.metrics.items()}
    return CalibrationExample(name, result, {key: find_metric(key) for key in result.metrics})


def _load_group(source: ExampleSource, label: str, anchors: Mapping[str, ClipSource]) -> ExampleGroup:
    if isinstance(source, Result):
        return ExampleGroup(label, [make_example(label, source)])
    if isinstance(source, list):
        if not source or not all(isinstance(result, Result) for result in source):
            raise UsageError(f"The list passed as {label} must be non-empty and contain only Result objects.")
        return ExampleGroup(
            label, [make_example(f"{label}, clip {number}", result) for number, result in enumerate(source, 1)]
        )
    if not isinstance(source, str | os.PathLike):
        return ExampleGroup(label, _match_anchors({label: source}, anchors))
    if not os.fspath(source):
        raise UsageError(f"The path of {label} is empty.")
    path = Path(source)
    if path.suffix.lower() == ".json" and not path.is_dir():
        return ExampleGroup(str(path), [make_example(str(path), Result.load(path))])
    return ExampleGroup(str(path), _load_results(path) or _match_anchors(find_clips(path, "output"), anchors))


def _load_results(directory: Path) -> list[CalibrationExample]:
    """Load `*.json` and `*/result.json` in `directory`. Other JSON files are ignored if it contains clips."""
    files = [*directory.glob("[!.]*.[jJ][sS][oO][nN]"), *directory.glob(f"[!.]*/{RESULT_FILE_NAME}")]
    examples, errors = [], []
    for file in sorted(files):
        try:
            examples.append(make_example(str(file), Result.load(file)))
        except InputError as error:
            errors.append(error)
    try:
        clips = find_clips(directory, "output") if files else {}
    except InputError:
        clips = {}
    if clips and examples:
        raise UsageError(
            f"{directory} contains both saved results and clips, such as {examples[0].name} and "
            f"{next(iter(clips.values()))}. Move the results to a separate directory."
        )
    if errors and not clips:
        raise errors[0]
    return examples


def _match_anchors(outputs: Mapping[str, ClipSource], anchors: Mapping[str, ClipSource]) -> list[UncheckedClip]:
    """Pair `outputs` with `anchors`. A single anchor clip applies to every output; several are matched by name."""
    anchors_by_output: dict[str, dict[str, ClipSource]] = {name: {} for name in outputs}
    for role, anchor in anchors.items():
        clips = find_clips(anchor, role) if isinstance(anchor, str | os.PathLike) else {role: anchor}
        for name, output_anchors in anchors_by_output.items():
            if len(clips) > 1 and name not in clips:
                raise InputError(f"The {role} {anchor} has no clip named {name}. Name each output after its {role}.")
            output_anchors[role] = clips[name] if len(clips) > 1 else next(iter(clips.values()))
    return [
        UncheckedClip(str(output) if isinstance(output, Path) else name, output, anchors_by_output[name])
        for name, output in outputs.items()
    ]


if TYPE_CHECKING:
    from flickerlab.metrics.base import Metric


@dataclass(frozen=True)
class LimitBounds:
    """Limits below `fail_bound` fail and limits above `pass_bound` pass; between them the sample is too small.

    Both are signed so that higher is worse.
    """

    fail_bound: float
    pass_bound: float


def get_metric_sign(metric: Metric) -> int:
    """Return the factor, 1 or -1, that makes higher scores of `metric` worse."""
    return -1 if metric.higher_is_better else 1


@dataclass(frozen=True, eq=False)
class CalibrationExample:
    name: str
    result: Result
    metrics: Mapping[str, Metric]
    """The definition of each metric in `result`, by name."""

    @property
    def defaults(self) -> Mapping[str, float]:
        return get_default_limits(self.result.protocol["anchor"], self.result.protocol["interpolation"] > 1)

    def evaluate_limits(self, limits: Mapping[str, float]) -> Decision:
        """Return the decision of `check` after its first sampling round, with `limits` overriding the defaults.

        Later sampling rounds never reverse a pass or a fail.
        """
        pending_reviews = [check.name for check in self.result.checks or [] if check.name in AWAITING_REVIEW]
        return compute_verdict(
            self._make_evaluator(limits), self._shot_measurements, self.result.metrics, pending_reviews
        )

    def compute_bounds(self, metric: Metric) -> LimitBounds | None:
        """Return the worst shot's bounds with the gate's margins, or None if no shot is evaluated on `metric`."""
        name, sign = metric.name, get_metric_sign(metric)
        evaluator = self._make_evaluator({name: sign * inf})
        evaluated: list[tuple[float, Measurement]] = []
        for shot in self._shot_measurements:
            metric_finding = next((finding for finding in evaluator.evaluate_shot(shot) if finding.name == name), None)
            if metric_finding and metric_finding.status in ("pass", "fail") and metric_finding.value is not None:
                evaluated.append((metric_finding.value, shot.metrics[name]))
        clip_measurement = self.result.metrics[name]
        if not metric.per_shot and clip_measurement.value is not None:
            evaluated.append((clip_measurement.value, clip_measurement))
        if not evaluated:
            return None
        estimates = [(sign * value, *evaluator.compute_margins(measurement)) for value, measurement in evaluated]
        return LimitBounds(
            max(value - fail_margin for value, _, fail_margin in estimates),
            max(value + pass_margin for value, pass_margin, _ in estimates),
        )

    def _make_evaluator(self, limits: Mapping[str, float]) -> ShotEvaluator:
        return ShotEvaluator(
            make_limits(self.metrics, {**self.defaults, **limits}),
            self.result.protocol["anchor"],
            len(self._shot_measurements),
            self.result.inputs["output"].frame_rate or ASSUMED_FRAME_RATE,
            Box(*self.result.protocol["area"]),
            find_fallback(self.metrics),
        )

    @cached_property
    def _shot_measurements(self) -> list[ShotMeasurements]:
        spans = {(shot.pooled or shot).first_frame: shot for shot in self.result.shots}
        return [self._get_shot_measurements(shot) for shot in spans.values()]

    def _get_shot_measurements(self, shot: Shot) -> ShotMeasurements:
        span, shots = shot.pooled or shot, self.result.shots
        frames = span.model_dump(include={"first_frame", "last_frame"})
        # A result stores a sanity check's worst window per clip, not per shot, which suffices for the verdict.
        worst_ranges = {
            check.name: WorstRange(first_frame=shots[0].first_frame, last_frame=shots[-1].last_frame, value=check.value)
            for check in self.result.checks or []
            if check.value is not None
        }
        # `result.events` omits low-severity events, and includes shimmer that only a failed limit confirmed.
        events = [
            Event(
                **frames,
                kind=kind,
                box=self.result.protocol["area"],
                severity=severity,
                origin="added",
                description=f"its severity is {severity:.3g}",
            )
            for kind, metric in self.metrics.items()
            if metric.rule.is_event and kind in shot.metrics and (severity := shot.metrics[kind].value)
        ]
        return ShotMeasurements(
            **frames,
            metrics=shot.metrics,
            worst=worst_ranges,
            events=events,
            unrecognised_frames=shot.unrecognised_frames or 0,
        )
