"""Plans a comparison as picklable jobs, one per method and clip, and scores them."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from flickerlab.alignment.scan import Inputs
from flickerlab.comparison.manifest import ComparisonDataset
from flickerlab.config import Config
from flickerlab.errors import InputError, UsageError
from flickerlab.gate.limits_file import LimitsFile
from flickerlab.metrics.registry import get_default_limits
from flickerlab.metrics.wlpips import ADDED_METRIC_NAME
from flickerlab.ops.image import Size, get_bounds
from flickerlab.pipeline.cluster import WorkerContext
from flickerlab.pipeline.run import Run, find_metrics
from flickerlab.progress import ProgressCallback
from flickerlab.results.comparison import MethodKind, Score
from flickerlab.video.clip import Clip
from flickerlab.video.filtered import Bicubic, Filter, FilteredClip
from flickerlab.video.read import ClipSource, open_clip

_INTERPOLATION_FRAME_RATIO = 1.6
"""An output with more than this many frames per source frame is an interpolation, and has no bicubic baseline."""
_MAX_SCALE = 32


@dataclass(frozen=True, eq=False)
class ClipSpec:
    """A picklable description of how to open and filter a clip."""

    source: ClipSource
    role: str
    """Selects the `{role}_color` and `{role}_stream` options."""
    steps: tuple[Filter, ...] = ()

    def open(self, config: Config) -> Clip:
        color, stream = (getattr(config, f"{self.role}_{option}") for option in ("color", "stream"))
        clip = open_clip(self.source, name=self.role, color=color, stream=stream)
        return FilteredClip(clip, self.steps) if self.steps else clip

    def resolve_paths(self) -> ClipSpec:
        if isinstance(self.source, str | os.PathLike):
            return replace(self, source=Path(self.source).absolute())
        return self


@dataclass(frozen=True, eq=False)
class Job:
    method: str
    kind: MethodKind
    clip: str
    output: ClipSpec
    anchors: Mapping[str, ClipSpec]
    metrics: tuple[str, ...]
    config: Config
    has_sanity_checks: bool = False
    limits: LimitsFile | None = None
    """A limits file whose protocol the job must match."""

    def open_inputs(self) -> Inputs:
        anchors = {role: spec.open(self.config) for role, spec in self.anchors.items()}
        return Inputs(self.output.open(self.config), anchors)

    def resolve_paths(self) -> Job:
        """Return a copy with absolute paths, for a process with a different working directory."""
        anchors = {role: spec.resolve_paths() for role, spec in self.anchors.items()}
        return replace(self, output=self.output.resolve_paths(), anchors=anchors)


def score_on_worker(_: None, jobs: list[Job], worker: WorkerContext) -> list[Score]:
    """Score all jobs of one clip, which share the anchor's features through the worker's cache."""
    config = replace(jobs[0].config, device=worker.select_device(jobs[0].config.device))
    return [score_job(replace(job, config=config), worker_count=worker.worker_count) for job in jobs]


def score_job(job: Job, progress: ProgressCallback | None = None, worker_count: int = 1) -> Score:
    try:
        return _measure_job(job, progress, worker_count)
    except InputError as error:
        raise type(error)(f"Comparison aborted: {job.method} cannot be measured on {job.clip}. {error}") from error


def _measure_job(job: Job, progress: ProgressCallback | None, worker_count: int) -> Score:
    inputs = job.open_inputs()
    metrics = find_metrics(job.metrics, inputs)
    with Run(inputs, metrics, replace(job.config, progress=progress), job.limits, worker_count) as run:
        defaults = get_default_limits(inputs.role, run.schedule.alignment.step > 1)
        default_metrics = find_metrics(defaults if job.has_sanity_checks else (), inputs)
        sanity_checks = {name: metric for name, metric in default_metrics.items() if metric.rule.sanity_check}
        evaluator = run.make_evaluator(metrics | sanity_checks)
        measurements, shots = evaluator.measure_clip(), evaluator.measure_shots()
        result = run.build_result(evaluator, metrics, measurements, shots, evaluator.events)
        shot_evaluator = run.make_gate(sanity_checks, defaults)
    if ADDED_METRIC_NAME in measurements and measurements[ADDED_METRIC_NAME].value is None:
        raise InputError("No frame pair has valid optical flow.")
    faults = [
        finding.reason
        for shot in shots
        for finding in shot_evaluator.evaluate_shot(shot)
        if finding.status not in ("pass", "skipped")
    ]
    metadata = {key: getattr(result, key) for key in ("notes", "inputs", "protocol", "provenance")}
    return Score(metrics=measurements, faults=faults, **metadata)


def plan_jobs(
    dataset: ComparisonDataset, metrics: tuple[str, ...], with_source: bool, scale: float | None, config: Config
) -> tuple[list[Job], list[str]]:
    """Return the jobs and notes on the baselines. Jobs are clip-major, so the anchor's flow and floor stay cached."""
    if scale is not None and ("source" in dataset.anchors or not 1 < scale <= _MAX_SCALE):
        raise UsageError(f"`scale=` must be in (1, {_MAX_SCALE}] and cannot be combined with `source=`, got {scale!r}.")
    config = replace(config, progress=None, workers=None, scheduler=None)
    shapes = _probe_clips(dataset, config)
    bicubic = {clip: _make_bicubic_spec(dataset, clip, shapes[clip], scale) for clip in dataset.clips}
    notes = []
    if not all(bicubic.values()):
        hint = "give --source, or --scale 4 to make it from the reference"
        notes.append(f"No bicubic row: {'the source has fewer frames' if 'source' in dataset.anchors else hint}.")
    resized = any(spec and spec.steps for spec in bicubic.values())

    def make_unique_name(name: str) -> str:
        used_names = {method.casefold() for method in dataset.outputs}
        while name.casefold() in used_names:
            name += " (baseline)"
        return name

    jobs = []
    for clip in dataset.clips:
        roles = list(dataset.anchors) if with_source else [dataset.role]
        anchors = {role: ClipSpec(dataset.anchors[role][clip], role) for role in roles}
        rows: list[tuple[str, MethodKind, ClipSpec | None]] = [
            *((name, "candidate", ClipSpec(clips[clip], "output")) for name, clips in dataset.outputs.items()),
            (make_unique_name("Bicubic" if resized else "Input"), "bicubic", None if notes else bicubic[clip]),
            (make_unique_name("Ground truth"), "reference", anchors.get("reference")),
        ]
        jobs += [
            Job(name, kind, clip, output, anchors, metrics, config, has_sanity_checks=kind == "candidate")
            for name, kind, output in rows
            if output
        ]
    return jobs, notes


_Shape = tuple[Size, int]


def _probe_clips(dataset: ComparisonDataset, config: Config) -> dict[str, dict[str, _Shape]]:
    """Return (size, frame count) by clip and role, using the largest output. One `InputError` lists all problems."""
    problems = dataset.describe_missing_clips()
    shapes: dict[str, dict[str, _Shape]] = {clip: {} for clip in dataset.clips}
    groups = [(f"the {role}", role, clips) for role, clips in dataset.anchors.items()]
    groups += [(method, "output", clips) for method, clips in dataset.outputs.items()]
    must_match = dataset.role == "reference" and not config.align and config.frames is None
    for clip, role_shapes in shapes.items():
        reference_count = None
        for label, role, clips in (group for group in groups if clip in group[2]):
            try:
                opened = ClipSpec(clips[clip], role).open(config)
            except InputError as error:
                problems.append(f"{label}, {clip}: {error}")
                continue
            shape, frame_count = (get_bounds(opened.info).size, opened.expected_frames or 0), opened.info.frames
            role_shapes[role] = max(shape, role_shapes.get(role, shape))
            reference_count = frame_count if role == "reference" else reference_count
            if role == "output" and must_match and frame_count and reference_count and frame_count != reference_count:
                problems.append(
                    f"{label}, {clip}: the output has {frame_count} frames, but the reference has {reference_count}. "
                    "Pass `align=True` to score the matching frames."
                )
    if problems:
        problem_list = "".join(f"\n  - {problem}" for problem in problems)
        raise InputError(
            f"Comparison aborted: every method must be scored on every clip:{problem_list}\n"
            "Clips are matched by name. Pass `clips=` to select a subset, or `manifest=` to match different names."
        )
    return shapes


def _make_bicubic_spec(
    dataset: ComparisonDataset, clip: str, shapes: Mapping[str, _Shape], scale: float | None
) -> ClipSpec | None:
    (width, height), frame_count = shapes.get("reference", shapes["output"])
    if scale is not None:
        low_size = max(1, round(width / scale)), max(1, round(height / scale))
        return ClipSpec(dataset.anchors["reference"][clip], "reference", (Bicubic(low_size), Bicubic((width, height))))
    if "source" not in shapes or frame_count > _INTERPOLATION_FRAME_RATIO * shapes["source"][1] > 0:
        return None
    source_width, source_height = low_size = shapes["source"][0]
    factor = width // source_width
    # A source is usually downscaled from the ground truth cropped to a multiple of the scale factor.
    if 0 <= width - factor * source_width < factor and 0 <= height - factor * source_height < factor:
        width, height = factor * source_width, factor * source_height
    steps = () if (width, height) == low_size else (Bicubic((width, height)),)
    return ClipSpec(dataset.anchors["source"][clip], "source", steps)
