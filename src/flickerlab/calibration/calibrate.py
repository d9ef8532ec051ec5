"""`calibrate`: derives limits and noise floors from repeated runs and labelled examples."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Any

from flickerlab.api.check import check
from flickerlab.api.limits import select_deciding_protocol
from flickerlab.calibration import noise_floor
from flickerlab.calibration.examples import (
    CalibrationExample,
    ExampleGroup,
    ExampleSource,
    UncheckedClip,
    find_groups,
    make_example,
)
from flickerlab.calibration.thresholds import select_limits
from flickerlab.config import Config, parse_metric_names
from flickerlab.errors import InputError, UsageError
from flickerlab.gate.limits_file import LimitsFile, describe_protocol_differences
from flickerlab.metrics.base import Metric
from flickerlab.metrics.registry import find_metric
from flickerlab.metrics.wlpips import ADDED_METRIC_NAME, WLPIPS_ADDED_RAW
from flickerlab.outputs import validate_outputs
from flickerlab.video.read import ClipSource


@dataclass(frozen=True)
class Calibration:
    file: LimitsFile
    explanation: list[str]
    """One line per selected value, with its derivation, then the verdict counts of the examples."""


def calibrate(
    *,
    runs: Iterable[ExampleSource] = (),
    accept: Iterable[ExampleSource] = (),
    reject: Iterable[ExampleSource] = (),
    reference: ClipSource | None = None,
    source: ClipSource | None = None,
    metrics: str | Iterable[str] = (),
    output: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    **options: Any,
) -> Calibration:
    """Select limits that `runs` and the `accept` examples pass and that the `reject` examples fail.

    An example is a `Result`, a list of results, a result file, a directory of results, a clip or a directory of clips.
    A clip is a path or a (T, H, W, 3) array, and is scored by `check` against `reference` or `source`.

    Args:
        runs: Two or more training runs that differ only in their seed, on the same clips. They give the noise floor.
        accept: Examples that must pass.
        reject: Examples that must each fail.
        reference: The ground truth: one clip for all outputs, or a directory of clips matched by name.
        source: The model's input, in the same forms as `reference`.
        metrics: The metrics to calibrate. By default `wlpips_added`, or `wlpips` without a reference or source.
        output: The path of the limits file to write. By default no file is written.
        overwrite: Replace `output` even if `calibrate` did not write it.
        **options: The options of `check`.

    Returns:
        A `Calibration`: `file` has the `limits`, `noise_floor` and `protocol`, and `explanation` their derivation.

    Raises:
        UsageError: There is exactly one run or no example that must pass, the runs are identical or cover different
            clips, or the results differ in protocol.
        InputError: An example cannot be read, or no limit separates the accepted from the rejected examples.

    Example:
        ::

            calibration = flickerlab.calibrate(runs=["seed1/", "seed2/"], reference="gt/", output="limits.toml")
            print(calibration.file.noise_floor["wlpips_added"])
    """
    config = Config(**options)
    requested_metrics = list(
        {metric.name: metric for metric in map(_find_calibratable_metric, parse_metric_names(metrics))}.values()
    )
    anchors = {role: clip for role, clip in (("reference", reference), ("source", source)) if clip is not None}
    run_groups, accepted, rejected = (
        find_groups(sources, kind, anchors)
        for kind, sources in (("run", runs), ("accepted example", accept), ("rejected example", reject))
    )
    _validate_groups(run_groups, accepted)
    members = [member for group in (*run_groups, *accepted, *rejected) for member in group.members]
    saved_examples, clips = (
        [item for item in members if isinstance(item, CalibrationExample)],
        [item for item in members if isinstance(item, UncheckedClip)],
    )
    has_anchor = saved_examples[0].result.protocol["anchor"] if saved_examples else anchors
    requested_metrics = requested_metrics or [find_metric(ADDED_METRIC_NAME if has_anchor else "wlpips")]
    metric_names = [metric.name for metric in requested_metrics]
    # Open every clip now, so that an unreadable clip raises before any is scored.
    input_paths = [Path(example.name) for example in saved_examples] + [
        path for clip in clips for path in clip.list_paths(config)
    ]
    validate_outputs([] if output is None else [LimitsFile.make_output(output)], input_paths, overwrite=overwrite)

    pinned_protocol = (
        LimitsFile(protocol=_get_shared_protocol(saved_examples, metric_names), name=saved_examples[0].name)
        if saved_examples
        else None
    )
    # Against a source, only the score over the raw floor distinguishes added flicker from preserved grain.
    check_metrics = [*metric_names, WLPIPS_ADDED_RAW.name] if list(anchors) == ["source"] else metric_names
    checked_examples = {
        clip: make_example(clip.name, check(*clip.clips, limits=pinned_protocol, metrics=check_metrics, **options))
        for clip in clips
    }

    def get_examples(*groups: ExampleGroup) -> list[CalibrationExample]:
        return [
            checked_examples[entry] if isinstance(entry, UncheckedClip) else entry
            for group in groups
            for entry in group.members
        ]

    protocol = _get_shared_protocol([*saved_examples, *checked_examples.values()], metric_names)
    repeated_runs = [noise_floor.RepeatedRun(run.name, get_examples(run)) for run in run_groups]
    noise_floor.require_repeats(repeated_runs)
    selection = select_limits(requested_metrics, repeated_runs, get_examples(*accepted), get_examples(*rejected))
    if not (selection.limits or selection.noise_floor):
        raise InputError("\n".join(["The examples yield no limit and no noise floor.", *selection.explanation]))
    file = LimitsFile(selection.limits, selection.noise_floor, protocol)
    if output is not None:
        file.save(output, overwrite=overwrite)
    return Calibration(file, selection.explanation)


def _find_calibratable_metric(name: str) -> Metric:
    metric = find_metric(name)
    if all(extractor.is_anchor_only for extractor in metric.extractors):
        raise UsageError(
            f"Cannot calibrate {metric.name}: it measures only the reference or source, not the output. "
            "Remove it from `metrics=`."
        )
    return metric


def _validate_groups(runs: Sequence[ExampleGroup], accepted: Sequence[ExampleGroup]) -> None:
    """Run the checks that need no scores. `require_repeats` later compares the content of the runs."""
    if len(runs) == 1:
        raise UsageError(
            "runs (--run) must name at least 2 runs to estimate noise, got 1. Add a run, or pass it as `accept=`."
        )
    if not (runs or accepted):
        raise UsageError("No example that must pass was given. Pass `accept=`, or at least 2 runs (--run).")
    for run in runs:
        clips = [member for member in run.members if isinstance(member, UncheckedClip) and member.anchors]
        if len(clips) > 1 and all(anchor is clips[1].anchors[role] for role, anchor in clips[0].anchors.items()):
            raise noise_floor.make_duplicate_clip_error(clips[0].name, clips[1].name)
    for first, second in combinations(runs, 2):
        if Path(first.name).resolve() == Path(second.name).resolve():
            raise noise_floor.make_identical_runs_error(first.name, second.name)
        if len(first.members) != len(second.members):
            longer, shorter = sorted((first, second), key=lambda run: -len(run.members))
            stems = {Path(member.name).stem for member in shorter.members}
            unmatched_name = next(
                (member.name for member in longer.members if Path(member.name).stem not in stems), "a clip"
            )
            raise noise_floor.make_clip_mismatch_error(first.name, second.name, unmatched_name)


def _get_shared_protocol(examples: Sequence[CalibrationExample], metric_names: Sequence[str]) -> dict[str, object]:
    for example in examples:
        if missing := [name for name in metric_names if name not in example.metrics]:
            raise UsageError(f"{example.name} has no {missing[0]} score. Rescore it with `metrics={missing[0]!r}`.")
    shared = select_deciding_protocol(examples[0].result.protocol, metric_names)
    for example in examples[1:]:
        if mismatch := describe_protocol_differences(
            shared, example.result.protocol, f"in {examples[0].name}", f"in {example.name}"
        ):
            raise UsageError(f"The results have different protocols: {mismatch}. Rescore them with the same options.")
    return shared
