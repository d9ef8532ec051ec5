"""Measures a clip, and applies the gate."""

from collections.abc import Iterable, Mapping
from typing import Any

from flickerlab.api.limits import Limits, to_limits_file
from flickerlab.api.review import ReviewsDirectory, find_review
from flickerlab.config import Config, parse_metric_names
from flickerlab.errors import UsageError
from flickerlab.gate.diagnosis import diagnose_result
from flickerlab.gate.review import apply_review
from flickerlab.gate.shot import MAX_SAMPLING_ROUNDS, SampleRequest, ShotEvaluator
from flickerlab.gate.verdict import compute_verdict
from flickerlab.metrics.base import Metric
from flickerlab.metrics.registry import find_metric, get_default_limits, list_default_metrics
from flickerlab.pipeline.evaluator import Evaluator
from flickerlab.pipeline.run import Run, find_metrics, open_inputs
from flickerlab.results.result import Result, ShotMeasurements
from flickerlab.video.read import ClipSource


def check(
    output: ClipSource,
    reference: ClipSource | None = None,
    source: ClipSource | None = None,
    *,
    limits: Limits = None,
    metrics: str | Iterable[str] = (),
    content: str = "photoreal",
    reviews: ReviewsDirectory = None,
    **options: Any,
) -> Result:
    """Judge whether `output` flickers more than its reference or source.

    Args:
        output: A video file, a directory or pattern of frames, a (T, H, W, 3) array or a (T, 3, H, W) tensor.
        reference: The ground truth, in any of those forms.
        source: The model's input, at any scale.
        limits: Limits by metric name, or the path of a limits file. They replace or add to the default limits.
        metrics: More metrics to report.
        content: "photoreal", or "stylized", which passes only after a review.
        reviews: The directory of reviews. By default, it is beside the output.
        **options: `flow`, `exhaustive`, `frames`, `align`, `crop_border`, `seed`, `device`, `cache`, `workers`,
            `scheduler`, `progress`, and `ROLE_color` and `ROLE_stream` for each clip.

    Returns:
        The result, with its verdict, checks, metrics and events.

    Raises:
        FlickerlabError: An argument is invalid, a clip cannot be read or aligned, or weights are missing.

    >>> flickerlab.check(clip, reference=clip).verdict
    'pass'
    """
    config = Config(**options)
    if content not in ("photoreal", "stylized"):
        raise UsageError(f"`content=` must be photoreal or stylized, got {content!r}.")
    limits_file = to_limits_file(limits)
    inputs = open_inputs(output, reference, source, config)
    limits_file.require_protocol({"anchor": inputs.role})
    names = [*list_default_metrics(inputs.role), *parse_metric_names(metrics), *limits_file.limits]
    requested = find_metrics(names, inputs)
    is_hdr = any(clip.info.color.transfer != "sdr" for clip in inputs.clips.values())
    review_reasons = ["stylized"] * (content == "stylized") + ["hdr"] * is_hdr
    review = find_review(inputs.output, reviews)
    with Run(inputs, requested, config, limits_file) as run:
        limit_values = get_default_limits(inputs.role, run.schedule.alignment.step > 1) | limits_file.limits
        requested |= find_metrics(limit_values, inputs)
        evaluator, gate = run.make_evaluator(requested), run.make_gate(requested, limit_values)
        clip_metrics, shots = evaluator.measure_clip(), evaluator.measure_shots()
        sampled = {name: requested[name] for name in limit_values if requested[name].is_sampled}
        decision = compute_verdict(gate, _serve_requests(evaluator, gate, shots, sampled), clip_metrics, review_reasons)
        result = run.build_result(evaluator, requested, clip_metrics, shots, decision.events, limit_values)
    result.verdict, result.checks = decision.verdict, decision.checks
    for shot, span in zip(result.shots, run.schedule.map_shots_to_spans(), strict=True):
        shot.status, shot.reason = decision.shots[span]
    result.diagnosis = diagnose_result(result, requested)
    if review:
        apply_review(review, result, bool(review_reasons))
    return result


def _serve_requests(
    evaluator: Evaluator, gate: ShotEvaluator, first_round: list[ShotMeasurements], sampled: Mapping[str, Metric]
) -> list[ShotMeasurements]:
    """Return the shots, measured further where the gate requests it. This changes checks, and never metrics."""
    shots = [shot.model_copy(deep=True) for shot in first_round]
    companions = [metric.rule.source_noise.raw_metric for metric in sampled.values() if metric.rule.source_noise]

    def list_requests() -> list[tuple[int, SampleRequest]]:
        findings = ((index, finding) for index, shot in enumerate(shots) for finding in gate.evaluate_shot(shot))
        return [(index, finding.request) for index, finding in findings if finding.request]

    def update_shots(names_by_shot: Mapping[int, Iterable[str]], doubles_sample: bool) -> None:
        metrics_by_shot = {index: {name: find_metric(name) for name in names} for index, names in names_by_shot.items()}
        for index, measurements in evaluator.extend_sample(metrics_by_shot, doubles_sample).items():
            shots[index].metrics |= measurements

    for round_index in range(MAX_SAMPLING_ROUNDS):
        if round_index:
            indices = [index for index, request in list_requests() if request.doubles_sample]
            update_shots({index: [*sampled, *shots[index].metrics.keys() & companions] for index in indices}, True)
        update_shots(
            {index: [request.added_metric] for index, request in list_requests() if request.added_metric}, False
        )
    return shots
