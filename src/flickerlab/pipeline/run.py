"""What `check`, `measure` and `compare` share: open and align the clips, and assemble the result."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Self

import numpy as np

from flickerlab.alignment.scan import Inputs, align_inputs
from flickerlab.config import Config
from flickerlab.detectors.registry import DETECTORS
from flickerlab.errors import InputError, UsageError
from flickerlab.gate.limits import find_fallback, make_limits
from flickerlab.gate.limits_file import LimitsFile
from flickerlab.gate.shot import ShotEvaluator
from flickerlab.metrics.base import Metric
from flickerlab.metrics.registry import find_metric
from flickerlab.metrics.wlpips import WLPIPS, WLPIPS_ADDED, WLPIPS_FLOOR
from flickerlab.pipeline import sampling
from flickerlab.pipeline.branch import Branch
from flickerlab.pipeline.cluster import open_cluster
from flickerlab.pipeline.distributed import DistributedExecutor
from flickerlab.pipeline.evaluator import Evaluator
from flickerlab.pipeline.executor import FeatureExecutor
from flickerlab.pipeline.runtime import Runtime, RuntimeConfig
from flickerlab.pipeline.schedule import FrameSchedule
from flickerlab.pipeline.series import build_timeline
from flickerlab.results.result import ASSUMED_FRAME_RATE, Event, Measurement, Result, Shot, ShotMeasurements
from flickerlab.video.clip import Clip
from flickerlab.video.read import ClipSource, open_clip
from flickerlab.video.retained import RetainedClip

_REQUIRED_PARAMETERS = {
    "anchor": "`reference=` or `source=`",
    "reference": "`reference=`",
    "source": "`source=` and no `reference=`",
}


def open_inputs(output: ClipSource, reference: ClipSource | None, source: ClipSource | None, config: Config) -> Inputs:
    def open_role(role: str, clip: ClipSource) -> Clip:
        color, stream = (getattr(config, f"{role}_{option}") for option in ("color", "stream"))
        return open_clip(clip, name=role, color=color, stream=stream)

    anchors = {"reference": reference, "source": source}
    return Inputs(
        open_role("output", output), {role: open_role(role, clip) for role, clip in anchors.items() if clip is not None}
    )


def find_metrics(names: Iterable[str], inputs: Inputs) -> dict[str, Metric]:
    metrics = {name: find_metric(name) for name in names}
    for name, metric in metrics.items():
        if metric.needs not in ("nothing", inputs.role, inputs.role and "anchor"):
            raise UsageError(f"{name} needs {_REQUIRED_PARAMETERS[metric.needs]}.")
    return metrics


class Run:
    def __init__(
        self,
        inputs: Inputs,
        metrics: Mapping[str, Metric],
        config: Config,
        limits: LimitsFile | None = None,
        worker_count: int = 1,
    ) -> None:
        """Load the models of `metrics`, and align the clips. `worker_count` runs share this machine."""
        retained = {clip: RetainedClip(clip) for clip in inputs.clips.values()}
        inputs = Inputs(retained[inputs.output], {role: retained[clip] for role, clip in inputs.anchors.items()})
        self._inputs, self._config = inputs, config
        with ExitStack() as stack:
            models = tuple(sorted({name for metric in metrics.values() for name in metric.models}))
            runtime_config = RuntimeConfig(models, config.flow, config.crop_border, str(config.device), config.cache)
            self._runtime = Runtime(runtime_config, inputs.output.info, inputs.output.expected_frames, worker_count)
            stack.callback(self._runtime.close)
            if limits:
                versions = {metric.name: metric.version for metric in metrics.values()}
                limits.require_protocol(
                    {"metrics": versions, "crop_border": config.crop_border, **self._runtime.model_protocols}
                )
            cluster = stack.enter_context(open_cluster(config.workers, config.scheduler))
            arguments = self._align_branches(metrics), self._runtime, config.progress
            self._executor = DistributedExecutor(cluster, *arguments) if cluster else FeatureExecutor(*arguments)
            self._stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def make_evaluator(self, metrics: Mapping[str, Metric]) -> Evaluator:
        sizing_metrics = [WLPIPS, WLPIPS_FLOOR, WLPIPS_ADDED] if self._inputs.role else [WLPIPS]
        return Evaluator(
            self._executor, metrics, sizing_metrics, None if self._config.exhaustive else self._config.seed
        )

    def make_gate(self, metrics: Mapping[str, Metric], limit_values: Mapping[str, float]) -> ShotEvaluator:
        return ShotEvaluator(
            make_limits(metrics, limit_values),
            self._inputs.role,
            len(self.schedule.spans),
            self._inputs.output.info.frame_rate or ASSUMED_FRAME_RATE,
            self.schedule.alignment.placement.output,
            find_fallback(metrics),
        )

    def build_result(
        self,
        evaluator: Evaluator,
        metrics: Mapping[str, Metric],
        clip_metrics: dict[str, Measurement],
        spans: list[ShotMeasurements],
        gate_events: Iterable[Event] = (),
        limit_values: Mapping[str, float] | None = None,
    ) -> Result:
        """Events are listed from severity 1, or from their kind's limit if that is lower."""
        schedule, events = self.schedule, [*evaluator.events, *gate_events]
        kinds = [metric.name for metric in metrics.values() if metric.rule.is_event]
        thresholds = {kind: min(1, (limit_values or {}).get(kind, 1)) for kind in kinds}
        listed = [event for event in events if event.severity >= thresholds.get(event.kind, np.inf)]
        listed.sort(key=lambda event: (event.origin == "inherited", -event.severity, event.first_frame))
        for event in listed:
            self._locate_event(event)
        shots = []
        for shot, span in zip(schedule.shots, schedule.map_shots_to_spans(), strict=True):
            frames, pooled = schedule.to_frame_range(shot), schedule.to_frame_range(schedule.spans[span])
            shots.append(
                Shot(
                    **frames.model_dump(),
                    metrics=spans[span].metrics,
                    pooled=None if frames == pooled else pooled,
                    unrecognised_frames=spans[span].unrecognised_frames or None,
                )
            )
        notes = [note for alignment in self._alignments.values() for note in alignment.notes]
        return Result(
            metrics=clip_metrics,
            events=listed,
            event_kinds=tuple(detector.kind for detector in DETECTORS),
            timeline=build_timeline(schedule.alignment.frames, evaluator.stores[0], metrics.values(), events),
            shots=shots,
            inputs={role: clip.info for role, clip in self._inputs.clips.items()},
            notes=list(dict.fromkeys([*notes, *filter(None, [self._runtime.cache.error_message])])),
            protocol=self._build_protocol(metrics),
            provenance=self._runtime.provenance,
        )

    def _align_branches(self, metrics: Mapping[str, Metric]) -> list[Branch]:
        """Metrics use the first anchor. Events use the last, which is the source, with any used letterbox area."""
        inputs, config = self._inputs, self._config
        self._alignments = align_inputs(inputs, config.parse_frames(), config.align, config.progress)
        (first_role, first), (last_role, last) = (list(self._alignments.items())[index] for index in (0, -1))
        self.schedule = FrameSchedule(first)
        if self.schedule.scored_frames.sum() < 2 and not all(
            metric.accepts_single_frame for metric in metrics.values()
        ):
            raise InputError(f"{inputs.output.info.name} has only one frame to score, and flicker needs at least two.")
        for clip in inputs.clips.values():
            clip.info.fingerprint = clip.compute_fingerprint()
        schedules = [(first_role, self.schedule)]
        if last.with_bars or last is not first:
            schedules.append((last_role, FrameSchedule(replace(last, placement=last.with_bars or last.placement))))
        return [
            Branch(Inputs(inputs.output, {role: inputs.anchors[role]} if inputs.role else {}), schedule)
            for role, schedule in schedules
        ]

    def _locate_event(self, event: Event) -> None:
        """Fill in the event's anchor frame and times."""
        alignment = self.schedule.alignment
        start, stop = event.first_frame - alignment.frames.start, event.last_frame + 1 - alignment.frames.start
        if self._inputs.role and (anchor_frame := int(alignment.anchor_frames[: start + 1].max())) >= 0:
            event.anchor_frame = anchor_frame
        if alignment.times_seconds is not None:
            event.start_seconds, event.end_seconds = alignment.times_seconds[[start, stop]].round(6).tolist()

    def _build_protocol(self, metrics: Mapping[str, Metric]) -> dict[str, Any]:
        config, alignment = self._config, self.schedule.alignment
        return {
            "anchor": self._inputs.role,
            "metrics": {metric.name: metric.version for metric in metrics.values()},
            **self._runtime.model_protocols,
            "sampling": "exhaustive" if config.exhaustive else {**sampling.PROTOCOL, "seed": config.seed},
            "frames": [alignment.frames.start, alignment.frames.stop],
            "align": config.align,
            "crop_border": config.crop_border,
            "area": list(alignment.placement.output),
            "anchor_area": list(alignment.placement.anchor),
            "interpolation": alignment.step,
            "color": {role: clip.info.color.model_dump() for role, clip in self._inputs.clips.items()},
        }
