"""Combines the shots' findings into the clip's checks and verdict."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from flickerlab.gate.limits import Limit
from flickerlab.gate.review import AWAITING_REVIEW
from flickerlab.gate.shot import Finding, ShotEvaluator, combine_statuses
from flickerlab.results.result import Check, Event, Measurement, ShotMeasurements, Status, Verdict

_STATUS_PRECEDENCE: tuple[Status, ...] = ("fail", "inconclusive", "pass", "skipped")
_MAX_LISTED_SHOTS = 10
_INCONCLUSIVE_DIVISOR = 10
"""A second of inconclusive frames, or a tenth of a shorter clip, prevents a pass."""
_MISSING_ANCHOR = Finding(
    "anchor",
    "inconclusive",
    None,
    "with nothing to compare with, the footage's own change cannot be told from flicker; "
    "pass --reference or --source, or set --limit wlpips=VALUE",
)


@dataclass(frozen=True)
class Decision:
    verdict: Verdict
    checks: list[Check]
    shots: list[tuple[Verdict, str | None]]
    """Each shot's status, and the reason where it did not pass."""
    events: list[Event]


def compute_verdict(
    evaluator: ShotEvaluator,
    shots: Sequence[ShotMeasurements],
    clip_metrics: Mapping[str, Measurement],
    review_reasons: Sequence[str] = (),
) -> Decision:
    """`review_reasons` are the keys of AWAITING_REVIEW for which only a person can pass the clip."""
    shot_findings = [evaluator.evaluate_shot(shot) for shot in shots]
    clip_findings = [
        evaluator.compare_to_limit(limit, clip_metrics[name], "the clip")
        for name, limit in evaluator.limits.items()
        if name not in shots[0].metrics
    ]
    lacks_anchor = evaluator.role is None and not any(
        limit.rule.passes_without_anchor for limit in evaluator.limits.values()
    )
    clip_findings += [_MISSING_ANCHOR] * lacks_anchor
    for name in review_reasons:
        reason = f"{AWAITING_REVIEW[name]} until someone watches it and runs `flickerlab review`"
        clip_findings.append(Finding(name, "inconclusive", None, reason))

    by_name: dict[str, list[tuple[Finding, str]]] = {}
    for label, findings in [*zip((shot.label for shot in shots), shot_findings, strict=True), ("", clip_findings)]:
        for finding in findings:
            by_name.setdefault(finding.name, []).append((finding, label))
    limits = ({evaluator.fallback.name: evaluator.fallback} if evaluator.fallback else {}) | dict(evaluator.limits)
    checks = [_make_check(findings, limits.get(name)) for name, findings in by_name.items()]

    statuses = [combine_statuses(findings) for findings in shot_findings]
    inconclusive_frames = sum(
        shot.length for shot, status in zip(shots, statuses, strict=True) if status == "inconclusive"
    )
    frame_limit = min(evaluator.frame_rate, sum(shot.length for shot in shots) / _INCONCLUSIVE_DIVISOR)
    verdict = "fail" if "fail" in statuses else combine_statuses(clip_findings)
    if verdict == "pass" and inconclusive_frames >= frame_limit:
        verdict = "inconclusive"
    reasons = [
        "; ".join(finding.reason for finding in findings if finding.status == status != "pass") or None
        for findings, status in zip(shot_findings, statuses, strict=True)
    ]
    if lacks_anchor:
        statuses = ["inconclusive" if status == "pass" else status for status in statuses]
    events = [finding.event for findings in shot_findings for finding in findings if finding.event]
    return Decision(verdict, checks, list(zip(statuses, reasons, strict=True)), events)


def _make_check(findings: list[tuple[Finding, str]], limit: Limit | None) -> Check:
    """Summarise one name's findings, each with its shot's label, by the worst of them."""
    status = min((finding.status for finding, _ in findings), key=_STATUS_PRECEDENCE.index)
    with_status = [(finding, label) for finding, label in findings if finding.status == status]

    def compute_excess(entry: tuple[Finding, str]) -> float:
        value = entry[0].value
        return float("-inf") if value is None else limit.compute_excess(value) if limit else value

    worst, worst_label = max(with_status, key=compute_excess)
    reason = worst.reason or (
        "within the limit" if status == "pass" else "the anchor is too still, flat or dark to tell"
    )
    if worst.reason and (labels := [label for _, label in with_status if label != worst_label]):
        remainder = f" and {len(labels) - _MAX_LISTED_SHOTS} more shots" if len(labels) > _MAX_LISTED_SHOTS else ""
        reason += f" (also {', '.join(labels[:_MAX_LISTED_SHOTS])}{remainder})"
    return Check(name=worst.name, status=status, value=worst.value, limit=limit.value if limit else None, reason=reason)
