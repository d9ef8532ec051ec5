"""`compare`: scores several methods on several clips, and ranks them."""

import os
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import groupby
from math import isfinite
from numbers import Real
from statistics import fmean
from typing import Any

from flickerlab.api.limits import load_limits
from flickerlab.comparison.jobs import Job, plan_jobs, score_job, score_on_worker
from flickerlab.comparison.manifest import Candidates, ComparisonDataset, resolve_dataset
from flickerlab.comparison.protocol import merge_protocols
from flickerlab.comparison.ranking import rank_candidates
from flickerlab.config import Config, parse_metric_names
from flickerlab.errors import UsageError
from flickerlab.metrics.registry import find_metric
from flickerlab.metrics.wlpips import ADDED_METRIC_NAME
from flickerlab.pipeline.cluster import open_cluster
from flickerlab.pipeline.run import find_metrics
from flickerlab.progress import ProgressCallback, StageProgress
from flickerlab.results.comparison import Column, Comparison, Method, Score, average_over_clips
from flickerlab.results.result import Measurement
from flickerlab.video.filtered import Blur
from flickerlab.video.read import ClipSource

DEFAULT_METRICS = ("psnr", "ssim", "lpips@vgg", "tof@tecogan", "ewarp@lai", ADDED_METRIC_NAME, "detail")
_RANKING_METRICS = (ADDED_METRIC_NAME, "detail", "psnr", "coverage")
_BLUR_SIGMAS_PIXELS = (0.4, 0.5, 0.6, 0.7, 0.85, 1.0, 1.2, 1.4, 1.7, 2.0, 2.5, 3.0, 4.0, 6.0)
_FVD_COLUMN = Column(name="fvd", summary="Fréchet distance from the references, over all clips", higher_is_better=False)


def compare(
    candidates: Candidates = (),
    reference: ClipSource | None = None,
    source: ClipSource | None = None,
    *,
    manifest: str | os.PathLike[str] | None = None,
    clips: str | Iterable[str] = (),
    metrics: str | Iterable[str] = (),
    limits: str | os.PathLike[str] | None = None,
    noise_floor: float | None = None,
    scale: float | None = None,
    **options: Any,
) -> Comparison:
    """Score every candidate, a bicubic baseline and the ground truth on every clip, and select a winner.

    A clip is a path or a (T, H, W, 3) array. Clips in directories are matched by name.

    Args:
        candidates: A mapping from method name to a clip or a directory of clips, or paths to derive the names from.
        reference: The ground truth: a clip or a directory of clips.
        source: The models' input: a clip or a directory of clips.
        manifest: A table with the columns method, clip, output, and reference or source. It replaces `candidates`,
            `reference` and `source`.
        clips: The names of the clips to compare. By default, all.
        metrics: The table's columns. By default, those of `DEFAULT_METRICS` that the inputs allow.
        limits: A limits file from which to read the noise floor of `wlpips_added`.
        noise_floor: The largest difference in `wlpips_added` that is a tie. By default, the sampling uncertainty.
        scale: The downscaling factor, in (1, 32], for deriving the bicubic baseline from `reference` without `source`.
        **options: The options of `measure`.

    Returns:
        A `Comparison` with the scores per method and clip in `methods`, and the ranking in `outcome`.

    Raises:
        UsageError: An argument is invalid, or conflicts with another.
        InputError: A clip is missing or unreadable, or the outputs differ in scale, frame rate or protocol.
        PairingError: An output's frames do not correspond to those of its reference or source.

    Example:
        ::

            comparison = flickerlab.compare({"ours": "results/ours", "theirs": "results/theirs"}, "Vid4/GT")
            print(comparison.outcome.winner)
    """
    dataset = resolve_dataset(candidates, reference, source, manifest, clips)
    return compare_dataset(dataset, Config(**options), metrics, limits, noise_floor, scale)


def compare_dataset(
    dataset: ComparisonDataset,
    config: Config,
    metrics: str | Iterable[str],
    limits: str | os.PathLike[str] | None,
    noise_floor: float | None,
    scale: float | None,
) -> Comparison:
    if limits is not None and noise_floor is not None:
        raise UsageError("`limits=` and `noise_floor=` are mutually exclusive. Pass only one.")
    if noise_floor is not None and not (isinstance(noise_floor, Real) and isfinite(noise_floor) and noise_floor >= 0):
        raise UsageError(f"`noise_floor=` must be a finite, non-negative number, got {noise_floor!r}.")
    limits_file = None if limits is None else load_limits(limits)
    if limits_file and (noise_floor := limits_file.noise_floor.get(ADDED_METRIC_NAME)) is None:
        raise UsageError(
            f"{limits} has no noise floor for {ADDED_METRIC_NAME}. Calibrate on repeated runs, or pass `noise_floor=`."
        )
    if limits_file:
        limits_file.require_protocol({"anchor": dataset.role})

    def filter_available(names: Iterable[str]) -> list[str]:
        return [name for name in names if find_metric(name).needs != "reference" or dataset.role == "reference"]

    columns = [
        _make_column(name) for name in dict.fromkeys(parse_metric_names(metrics) or filter_available(DEFAULT_METRICS))
    ]
    names = tuple(
        dict.fromkeys([*(c.name for c in columns if not _is_fvd(c.name)), *filter_available(_RANKING_METRICS)])
    )
    jobs, notes = plan_jobs(dataset, names, any(find_metric(name).rule.is_event for name in names), scale, config)
    find_metrics(names, jobs[0].open_inputs())
    # FVD runs first, so that too few clips raise an error before the slow per-clip scoring.
    set_metrics = {column.name: _compute_fvd(jobs, config) for column in columns if _is_fvd(column.name)}
    scores = _score_jobs([replace(job, limits=limits_file) for job in jobs], config)

    methods = _group_by_method(jobs, scores, names)
    for name, by_method in set_metrics.items():
        for method in methods:
            method.metrics[name] = by_method[method.name]
    protocol, protocol_notes = merge_protocols(methods)
    if baseline := next((job.output for job in jobs if job.kind == "bicubic" and job.output.steps), None):
        protocol["bicubic"] = {"from": baseline.role, "scale": scale}
    score_at_detail = partial(_score_at_detail, jobs, cache(partial(_score_blurred_job, config.progress)))
    return Comparison(
        outcome=rank_candidates(
            (entry for entry in methods if entry.kind == "candidate"), dataset.role, noise_floor, score_at_detail
        ),
        columns=columns,
        clips=dataset.clips,
        methods=methods,
        notes=[*notes, *protocol_notes, *_describe_missing_means(methods, columns)],
        files=[*dataset.files, *([] if limits is None else [os.fspath(limits)])],
        protocol=protocol,
        provenance=scores[0].provenance,
    )


def _is_fvd(name: str) -> bool:
    return name.lower() == _FVD_COLUMN.name


def _make_column(name: str) -> Column:
    metric = _FVD_COLUMN if _is_fvd(name) else find_metric(name)
    return Column(name=name, summary=metric.summary, higher_is_better=metric.higher_is_better)


def _score_jobs(jobs: Sequence[Job], config: Config) -> list[Score]:
    with open_cluster(config.workers, config.scheduler) as cluster:
        by_clip = [
            [job.resolve_paths() for job in clip_jobs] for _, clip_jobs in groupby(jobs, key=lambda job: job.clip)
        ]
        if cluster and len(by_clip) >= cluster.size:
            stage, scores = StageProgress(config.progress, "Comparing", len(by_clip)), {}
            for index, clip_scores in cluster.map_tasks(score_on_worker, None, by_clip):
                scores[index] = clip_scores
                stage.advance()
            return [clip_score for index in sorted(scores) for clip_score in scores[index]]
        # With fewer clips than workers, distribute each clip's frames instead.
        distributed_jobs = [replace(job, config=replace(job.config, scheduler=cluster)) for job in jobs]
        return [
            score_job(job, _wrap_progress(config.progress, f"{number}/{len(jobs)}"))
            for number, job in enumerate(distributed_jobs, 1)
        ]


def _wrap_progress(progress: ProgressCallback | None, label: str) -> ProgressCallback | None:
    return (lambda stage, done, total: progress(f"{label} {stage}", done, total)) if progress else None


def _group_by_method(jobs: Sequence[Job], scores: Sequence[Score], names: Sequence[str]) -> list[Method]:
    """Group `scores` by method in the conventional table order: bicubic, candidates, ground truth."""
    methods: dict[str, Method] = {}
    for job, job_score in zip(jobs, scores, strict=True):
        method = methods.setdefault(job.method, Method(name=job.method, kind=job.kind, metrics={}, clips={}))
        method.clips[job.clip] = job_score
    for method in methods.values():
        for name in names:
            method.metrics[name] = average_over_clips(
                {clip: clip_score.metrics[name].value for clip, clip_score in method.clips.items()}
            )
    return sorted(methods.values(), key=lambda method: ("bicubic", "candidate", "reference").index(method.kind))


def _describe_missing_means(methods: Sequence[Method], columns: Sequence[Column]) -> list[str]:
    missing: dict[tuple[str, str | None], list[str]] = {}
    for method in methods:
        for column in columns:
            if (measurement := method.metrics[column.name]).value is None:
                missing.setdefault((column.name, measurement.reason), []).append(method.name)
    return [
        f"{name} has no mean for {', '.join(method_names)}: {reason}."
        for (name, reason), method_names in missing.items()
    ]


def _compute_fvd(jobs: Sequence[Job], config: Config) -> Mapping[str, Measurement]:
    from flickerlab.api.fvd import fvd

    if config.frames is not None or "reference" not in jobs[0].anchors:
        raise UsageError("fvd compares whole clips with their references. Pass `reference=` and omit `frames=`.")
    measurements = {}
    for method in dict.fromkeys(job.method for job in jobs):
        method_clips = [job.open_inputs().clips for job in jobs if job.method == method]
        outputs, references = ([clips[role] for clips in method_clips] for role in ("output", "reference"))
        measurements[method] = fvd(
            outputs, references, device=config.device, cache=config.cache, progress=config.progress
        )
    return measurements


def _score_blurred_job(progress: ProgressCallback | None, job: Job, sigma: float, metric: str) -> float:
    blurred_job = replace(
        job, output=replace(job.output, steps=(Blur(sigma),)), metrics=(metric,), has_sanity_checks=False
    )
    return score_job(blurred_job, _wrap_progress(progress, "Blur check:")).metrics[metric].value or 0.0


def _score_at_detail(
    jobs: Sequence[Job],
    score_blurred: Callable[[Job, float, str], float],
    method: Method,
    max_detail: float,
    clips: Sequence[str],
) -> float:
    """Return the mean `wlpips_added` of `method` at the smallest blur sigma with mean detail <= `max_detail`.

    The binary search evaluates only `detail`, on `clips`, so VGG runs for one sigma.
    """
    method_jobs = [job for job in jobs if job.method == method.name]

    def is_within_max_detail(sigma: float) -> bool:
        return fmean(score_blurred(job, sigma, "detail") for job in method_jobs if job.clip in clips) <= max_detail

    sigma = _BLUR_SIGMAS_PIXELS[
        bisect_left(_BLUR_SIGMAS_PIXELS, True, hi=len(_BLUR_SIGMAS_PIXELS) - 1, key=is_within_max_detail)
    ]
    return fmean(score_blurred(job, sigma, ADDED_METRIC_NAME) for job in method_jobs)
