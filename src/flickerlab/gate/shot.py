"""Evaluates one shot against each limit, by the rule that its metric declares."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from flickerlab.gate.limits import Limit
from flickerlab.ops.box import Box
from flickerlab.ops.statistics import compute_margin
from flickerlab.results.result import Event, Measurement, ShotMeasurements, Status, Verdict
from flickerlab.rules import GateRule, Role, SanityCheck, SourceNoiseRule

MAX_SAMPLING_ROUNDS = 4
"""A shot is evaluated at most this often, on a sample that doubles each time."""
ERROR_PROBABILITY = 0.025
_MAX_UNEXAMINED_FRACTION = 0.25
_ALIGNMENT_CHECK = "pairing"


@dataclass(frozen=True)
class SampleRequest:
    """What could decide an inconclusive finding."""

    doubles_sample: bool = False
    added_metric: str | None = None


LARGER_SAMPLE = SampleRequest(doubles_sample=True)


@dataclass(frozen=True)
class Finding:
    name: str
    status: Status
    value: float | None
    reason: str = ""
    request: SampleRequest | None = None
    event: Event | None = None
    """An event that only the gate could confirm."""


@dataclass(frozen=True)
class ShotEvaluator:
    limits: Mapping[str, Limit]
    role: Role
    shot_count: int
    frame_rate: float
    area: Box
    fallback: Limit | None = None

    def evaluate_shot(self, shot: ShotMeasurements) -> list[Finding]:
        findings = [self._apply_rule(shot, limit) for name, limit in self.limits.items() if name in shot.metrics]
        prerequisites = [finding for finding in findings if self._get_rule(finding).prerequisite_reason]
        is_misaligned = shot.unrecognised_frames >= self._get_unexamined_limit(shot)
        if is_misaligned:
            reason = f"{shot.unrecognised_frames} of {shot.label} do not match the {self.role}'s content or framing"
            findings.append(Finding(_ALIGNMENT_CHECK, "inconclusive", shot.unrecognised_frames / shot.length, reason))
            prerequisites.append(findings[-1])
        # Where the flow or the alignment is wrong, a metric that uses flow scores the warp and not the output.
        if unmet := next((finding for finding in prerequisites if finding.status != "pass"), None):
            reason = f"flicker in {shot.label} is not judged, because the {unmet.name} check did not pass"
            findings = [
                Finding(finding.name, "inconclusive", finding.value, reason)
                if self._get_rule(finding).uses_flow
                else finding
                for finding in findings
            ]
            if self.fallback and not is_misaligned:
                findings = self._apply_fallback(shot, self.fallback, findings)
        findings += self._confirm_synthesis(shot, findings)
        if combine_statuses(findings) == "fail":
            return [
                replace(finding, request=None) if finding.request == LARGER_SAMPLE else finding for finding in findings
            ]
        return findings

    def compare_to_limit(self, limit: Limit, measurement: Measurement, frames: str) -> Finding:
        if (value := measurement.value) is None:
            cause = f": {measurement.reason}" if measurement.reason else ""
            return Finding(limit.name, "inconclusive", None, f"{limit.name} could not be measured in {frames}{cause}")
        statement = f"{limit.name} is {value:.3g} in {frames}"
        match self._test_interval(limit, measurement):
            case "pass":
                return Finding(limit.name, "pass", value)
            case "fail":
                reason = f"{statement}, {'under' if limit.is_minimum else 'over'} the limit of {limit.value:g}"
                return Finding(limit.name, "fail", value, limit.rule.failure_prefix.format(role=self.role) + reason)
        reason = f"{statement}, too near the limit of {limit.value:g} for a sample to decide"
        if limit.rule.fallback:  # Its sample has a fixed size.
            return Finding(limit.name, "inconclusive", value, reason)
        return Finding(limit.name, "inconclusive", value, f"{reason}; --exhaustive will", LARGER_SAMPLE)

    def _apply_rule(self, shot: ShotMeasurements, limit: Limit) -> Finding:
        rule = limit.rule
        if rule.sanity_check:
            return self._check_worst_window(shot, limit, rule.sanity_check)
        if rule.is_event:
            return _check_worst_event(shot.events, limit)
        finding = self.compare_to_limit(limit, shot.metrics[limit.name], shot.label)
        if finding.status == "fail" and rule.prerequisite_reason:
            reason = rule.prerequisite_reason.format(value=finding.value, frames=shot.label)
            return Finding(limit.name, "inconclusive", finding.value, reason)
        if finding.status == "fail" and rule.source_noise and self.role == "source":
            return self._check_source_noise(shot, limit, rule.source_noise, finding)
        return finding

    def _apply_fallback(self, shot: ShotMeasurements, fallback: Limit, findings: list[Finding]) -> list[Finding]:
        """The fallback replaces the findings that depend on flow, and no others."""
        name, user_limit = fallback.name, self.limits.get(fallback.name)
        measurement = next((value for spelling, value in shot.metrics.items() if spelling.lower() == name), None)
        if measurement is None or fallback.rule.fallback is None:
            return findings
        decision = self.compare_to_limit(user_limit or fallback, measurement, shot.label)
        pass_limit = user_limit or replace(fallback, value=fallback.rule.fallback.pass_limit)
        if decision.status == "pass" and self._test_interval(pass_limit, measurement) != "pass":
            reason = f"{name} is {decision.value:.3g} in {shot.label}, as it is for good and bad outputs alike"
            decision = replace(decision, status="inconclusive", reason=reason)
        elif decision.status == "pass" and (
            shot.length - (measurement.statistics or {})["frames"] >= self._get_unexamined_limit(shot)
        ):
            decision = replace(
                decision, status="inconclusive", reason=f"{name} could not be measured in much of {shot.label}"
            )

        def skip_if_replaced(finding: Finding) -> Finding:
            rule = self._get_rule(finding)
            if decision.status == "inconclusive" or not (rule.uses_flow or rule.prerequisite_reason):
                return finding
            return replace(finding, status="skipped", reason=f"the flow failed in {shot.label}, so {name} decides")

        return [*(skip_if_replaced(finding) for finding in findings if finding.name != name), decision]

    def _get_rule(self, finding: Finding) -> GateRule:
        return self.limits[finding.name].rule if finding.name in self.limits else GateRule()

    def _get_unexamined_limit(self, shot: ShotMeasurements) -> float:
        """Return the number of unexamined frames from which a shot cannot pass."""
        return min(self.frame_rate, _MAX_UNEXAMINED_FRACTION * shot.length)

    def _check_worst_window(self, shot: ShotMeasurements, limit: Limit, check: SanityCheck) -> Finding:
        if (worst := shot.worst.get(limit.name)) is None:
            return Finding(limit.name, "skipped", None)
        if limit.compute_excess(worst.value) <= 0:
            return Finding(limit.name, "pass", worst.value)
        explanation = check.explanation.format(value=worst.value, limit=limit.value, role=self.role)
        return Finding(limit.name, "fail", worst.value, f"the output is {check.fault} in {worst.label}: {explanation}")

    def _check_source_noise(
        self, shot: ShotMeasurements, limit: Limit, rule: SourceNoiseRule, failure: Finding
    ) -> Finding:
        """Make a failure inconclusive if the output has only kept its source's noise."""
        if _has_synthesized_texture(shot, rule):
            return failure
        if (raw := shot.metrics.get(rule.raw_metric)) is None:
            return replace(failure, status="inconclusive", request=SampleRequest(added_metric=rule.raw_metric))
        status = self._test_interval(replace(limit, value=min(limit.value, rule.raw_limit)), raw)
        if status == "fail":
            return failure
        reason = (
            f"in {shot.label} the output is less steady than the denoised source ({limit.name} {failure.value:.3g}, "
            f"limit {limit.value:g}) but not clearly worse than the source itself: it has kept the source's noise "
            "as grain. Inspect it, or check it against a reference"
        )
        return Finding(limit.name, "inconclusive", failure.value, reason, LARGER_SAMPLE if status is None else None)

    def _confirm_synthesis(self, shot: ShotMeasurements, findings: list[Finding]) -> list[Finding]:
        """Report an event that is too faint for its detector, where a failed metric shows synthesised texture."""
        failures = [(finding, self._get_rule(finding)) for finding in findings if finding.status == "fail"]
        explanations = {finding.name for finding, rule in failures if rule.is_event or rule.sanity_check}
        confirmed = []
        for failure, noise_rule in ((finding, rule.source_noise) for finding, rule in failures if rule.source_noise):
            severity, is_explained = (
                (failure.value or 0) / noise_rule.event_unit,
                explanations - {*noise_rule.compatible_events},
            )
            if severity >= 1 and not is_explained and _has_synthesized_texture(shot, noise_rule):
                event = Event(
                    first_frame=shot.first_frame,
                    last_frame=shot.last_frame,
                    kind=noise_rule.event_kind,
                    box=self.area,
                    severity=severity,
                    origin="added",
                    description=f"texture that the {self.role} does not have changes from frame to frame",
                )
                confirmed.append(replace(_check_worst_event([event], self.limits[event.kind]), event=event))
        return confirmed

    def _test_interval(self, limit: Limit, measurement: Measurement) -> Literal["pass", "fail"] | None:
        """Any one shot can fail the clip, so a failure's error probability is divided among the shots."""
        if measurement.value is None:
            return None
        excess = limit.compute_excess(measurement.value)
        pass_margin, fail_margin = self.compute_margins(measurement)
        return "pass" if excess + pass_margin <= 0 else "fail" if excess - fail_margin > 0 else None

    def compute_margins(self, measurement: Measurement) -> tuple[float, float]:
        """Return how far within a limit `measurement` must be to pass, and how far beyond it to fail."""
        spread = measurement.standard_error, measurement.degrees_of_freedom
        probability = ERROR_PROBABILITY / MAX_SAMPLING_ROUNDS
        return compute_margin(*spread, probability), compute_margin(*spread, probability / self.shot_count)


def _has_synthesized_texture(shot: ShotMeasurements, rule: SourceNoiseRule) -> bool:
    measurement = shot.metrics.get(rule.synthesis_metric)
    return measurement is not None and (measurement.value or 0) > rule.synthesis_threshold


def _check_worst_event(events: list[Event], limit: Limit) -> Finding:
    added = [event for event in events if event.kind == limit.name and event.origin != "inherited"]
    if (worst := max(added, key=lambda event: event.severity, default=None)) is None:
        return Finding(limit.name, "pass", 0.0)
    if worst.severity < limit.value:
        return Finding(limit.name, "pass", worst.severity)
    reason = f"{limit.name.replace('_', ' ')} in {worst.label}: {worst.description}"
    return Finding(limit.name, "fail", worst.severity, reason)


def combine_statuses(findings: list[Finding]) -> Verdict:
    statuses = {finding.status for finding in findings}
    return "fail" if "fail" in statuses else "inconclusive" if "inconclusive" in statuses else "pass"
