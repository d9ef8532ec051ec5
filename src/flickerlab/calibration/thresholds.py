"""Selects limits from repeated runs and from accepted and rejected examples, and explains each.

Scores in this module are signed so that higher is worse. "Good" examples are the runs' clips and the accepted examples.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import inf, isfinite
from statistics import fmean
from typing import TYPE_CHECKING

from flickerlab.calibration.examples import CalibrationExample, get_metric_sign
from flickerlab.calibration.noise_floor import RepeatedRun, compute_noise_floor, predict_next_run_bound
from flickerlab.errors import InputError
from flickerlab.gate.verdict import Decision

if TYPE_CHECKING:
    from flickerlab.metrics.base import Metric

_HEADROOM_FRACTION = 0.05
_MIDPOINT_RANGE = (0.4, 0.6)
"""Fractions of the gap between good and rejected scores within which a midway limit is rounded."""
_ROUNDING_SLACK_DIVISOR = 10
"""A padded limit is rounded up by at most its distance to the nearer bound divided by this."""
_MAX_NOISE_FLOOR_ROUNDING_FACTOR = 1.005
_MIN_RECOMMENDED_RUN_COUNT = 4
_MAX_SIGNIFICANT_DIGITS = 16


@dataclass
class LimitSelection:
    limits: dict[str, float] = field(default_factory=dict)
    noise_floor: dict[str, float] = field(default_factory=dict)
    explanation: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _LimitConstraint:
    """The lower bounds that the good examples impose on one metric's limit."""

    metric: Metric
    min_limit: float
    worst_example: CalibrationExample
    padded_limit: float
    """`min_limit` raised to the prediction bound for a new run, or by `_HEADROOM_FRACTION` for accepted examples."""
    is_predicted: bool

    def format_score(self, score: float) -> str:
        return f"{get_metric_sign(self.metric) * score:z.4g}"

    def compute_fail_bound(self, rejected: CalibrationExample) -> float:
        return bounds.fail_bound if (bounds := rejected.compute_bounds(self.metric)) else -inf

    def compute_separation(self, rejected: CalibrationExample) -> float:
        """Return the relative gap from `min_limit` to `rejected`, in [0, 1] for any metric. 0 means not separable."""
        if (fail_bound := self.compute_fail_bound(rejected)) <= self.min_limit:
            return 0.0
        gap = fail_bound - self.min_limit
        return gap / (abs(fail_bound) + abs(self.min_limit)) if isfinite(gap) else 1.0


def select_limits(
    metrics: Sequence[Metric],
    runs: Sequence[RepeatedRun],
    accepted: Sequence[CalibrationExample],
    rejected: Sequence[CalibrationExample],
) -> LimitSelection:
    """Select a limit per metric, and a noise floor if there are `runs`.

    Raises:
        InputError: `check` would fail an accepted example or pass a rejected one under the limits.
    """
    constraints, selection = [_compute_constraint(metric, runs, accepted) for metric in metrics], LimitSelection()
    must_fail: dict[str, list[CalibrationExample]] = {metric.name: [] for metric in metrics}
    ignored_notes, overlaps = [], []
    for example in rejected:
        unlimited_decision = example.evaluate_limits({metric.name: get_metric_sign(metric) * inf for metric in metrics})
        best = max(constraints, key=lambda constraint: (constraint.compute_separation(example), constraint.metric.name))
        if unlimited_decision.verdict == "fail":
            ignored_notes.append(
                f"{example.name} fails anyway, so it moved no limit: {_describe_decision(unlimited_decision)}."
            )
        elif best.compute_separation(example):
            must_fail[best.metric.name].append(example)
        else:
            overlaps += [_describe_overlap(constraint, example) for constraint in constraints]
    if overlaps:
        advice = (
            "Every clip in `reject=` must fail. Pass only clips that have the defect, or add a metric that detects it "
            "to `metrics=`. If only the sampling margins overlap, rescore the examples with `exhaustive=True`."
        )
        raise InputError("\n".join(["No limit separates the examples, so none was written.", *overlaps, advice]))

    for constraint in constraints:
        name, (limit, reason) = constraint.metric.name, _select_limit(constraint, must_fail[constraint.metric.name])
        if limit is not None:
            selection.limits[name] = get_metric_sign(constraint.metric) * limit + 0.0  # Adding 0.0 turns -0.0 into 0.0.
        direction = "at least" if constraint.metric.higher_is_better else "at most"
        selection.explanation.append(
            f"{name}: {'no limit' if limit is None else f'{direction} {constraint.format_score(limit)}'}. {reason}"
        )
        if runs:
            selection.explanation.append(_add_noise_floor(name, runs, selection.noise_floor))
    selection.explanation += [*ignored_notes, *_verify_limits(selection.limits, runs, accepted, rejected)]
    return selection


def _compute_constraint(
    metric: Metric, runs: Sequence[RepeatedRun], accepted: Sequence[CalibrationExample]
) -> _LimitConstraint:
    def find_worst(examples: Sequence[CalibrationExample], label: str) -> tuple[float, CalibrationExample]:
        pass_bounds = [
            (bounds.pass_bound, example) for example in examples if (bounds := example.compute_bounds(metric))
        ]
        if not pass_bounds:
            raise InputError(
                f"The gate could evaluate no shot of {label} on {metric.name}, so no limit can be derived. "
                "`flickerlab check` reports the cause. A sanity check requires a result of `check`, not of `measure`."
            )
        return max(pass_bounds, key=lambda entry: entry[0])

    run_maxima = [find_worst(run.clips, run.name) for run in runs]
    accepted_maxima = [find_worst(accepted, "the accepted examples")] if accepted else []
    min_limit, worst_example = max([*run_maxima, *accepted_maxima], key=lambda entry: entry[0])
    scores = [score for score, _ in run_maxima]
    is_predicted = len(set(scores)) > 1 and all(map(isfinite, scores))
    padded = [_add_headroom(score) for score, _ in (accepted_maxima if is_predicted else [(min_limit, worst_example)])]
    return _LimitConstraint(
        metric,
        min_limit,
        worst_example,
        max([*padded, predict_next_run_bound(scores) if is_predicted else -inf]),
        is_predicted,
    )


def _select_limit(constraint: _LimitConstraint, must_fail: Sequence[CalibrationExample]) -> tuple[float | None, str]:
    """Return the signed limit (None if it would be infinite) and its explanation. `must_fail` must exceed it."""
    min_limit, format_score = constraint.min_limit, constraint.format_score
    default = constraint.worst_example.defaults.get(constraint.metric.name)
    default = None if default is None else get_metric_sign(constraint.metric) * default
    fail_bound, closest_name = min(
        ((constraint.compute_fail_bound(example), example.name) for example in must_fail), default=(inf, "")
    )
    summary = (
        f"The worst good shot, in {constraint.worst_example.name}, "
        f"needs {format_score(min_limit)} to pass, including any sampling margin."
    )
    if must_fail:
        summary += f" The mildest rejected example, {closest_name}, fails up to {format_score(fail_bound)}."
    if not (isfinite(min_limit) or isfinite(fail_bound)):
        return None, f"{summary} A limit must be finite."

    caveat = " Another run may not pass it; more runs would narrow the prediction." if constraint.is_predicted else ""
    if not isfinite(min_limit):
        headroom = _HEADROOM_FRACTION * abs(fail_bound)
        limit = _round_within(fail_bound - headroom, fail_bound - headroom / 2)
        reason = "The limit is slightly stricter than that."
    elif constraint.padded_limit < fail_bound and (constraint.is_predicted or not isfinite(fail_bound)):
        limit, reason = _round_padded_limit(constraint, fail_bound)
    else:
        gap = fail_bound - min_limit
        low, high = (min_limit + fraction * gap for fraction in _MIDPOINT_RANGE)
        limit, reason = _round_within(low, high), f"The limit lies midway.{caveat}"

    # A wide prediction interval or an extreme rejected example does not justify a limit above the default.
    if (
        default is not None
        and min_limit < default < fail_bound
        and (limit > default or not (must_fail or constraint.is_predicted))
    ):
        return default, f"{summary} The default is consistent with these examples, so it is kept.{caveat}"
    if default is not None and min_limit >= default:
        if constraint.padded_limit < limit:
            limit, reason = _round_padded_limit(constraint, limit)
        reason += f" It is looser than the default of {format_score(default)}, which the good examples do not pass."
    return limit, f"{summary} {reason}"


def _round_padded_limit(constraint: _LimitConstraint, fail_bound: float) -> tuple[float, str]:
    slack = (
        min(constraint.padded_limit - constraint.min_limit, fail_bound - constraint.padded_limit)
        / _ROUNDING_SLACK_DIVISOR
    )
    reason = (
        "Another run on these clips should pass this limit with about 95% probability."
        if constraint.is_predicted
        else f"The limit includes {_HEADROOM_FRACTION:.0%} headroom."
    )
    return _round_within(constraint.padded_limit, constraint.padded_limit + slack), reason


def _add_noise_floor(name: str, runs: Sequence[RepeatedRun], floors: dict[str, float]) -> str:
    values = [[clip.result.metrics[name].value for clip in run.clips] for run in runs]
    finite = [[value for value in run if value is not None and isfinite(value)] for run in values]
    if finite != values:
        return f"{name}: no noise floor, because a clip's score is infinite or missing."
    means = [fmean(run) for run in finite]
    floor = compute_noise_floor(means)
    floors[name] = _round_within(floor, _MAX_NOISE_FLOOR_ROUNDING_FACTOR * floor)
    caveat = (
        " It is wide with so few runs: five runs give about a quarter of the width of two."
        if len(runs) < _MIN_RECOMMENDED_RUN_COUNT
        else ""
    )
    return (
        f"{name}: noise floor {floors[name]:g}. The means of {len(runs)} runs go from {min(means):.4g} to "
        f"{max(means):.4g}, and the seed alone keeps two runs within this gap 95% of the time.{caveat}"
    )


def _describe_overlap(constraint: _LimitConstraint, rejected: CalibrationExample) -> str:
    name = constraint.metric.name
    if not (bounds := rejected.compute_bounds(constraint.metric)):
        return f"The gate could evaluate no shot of the rejected {rejected.name} on {name}."
    return (
        f"The rejected {rejected.name} fails on {name} "
        f"only up to a limit of {constraint.format_score(bounds.fail_bound)}, "
        f"but {constraint.worst_example.name} needs {constraint.format_score(constraint.min_limit)} to pass."
    )


def _verify_limits(
    limits: Mapping[str, float],
    runs: Sequence[RepeatedRun],
    accepted: Sequence[CalibrationExample],
    rejected: Sequence[CalibrationExample],
) -> list[str]:
    """Run the gate on every example and return summary lines. Raise `InputError` on a forbidden verdict."""
    groups = (
        ("The runs' clips", [clip for run in runs for clip in run.clips], "pass", None),
        ("Accepted examples", accepted, "pass", "fail"),
        ("Rejected examples", rejected, "fail", "pass"),
    )
    lines: list[str] = []
    errors: list[str] = []
    for title, examples, expected_verdict, forbidden_verdict in groups:
        decisions = [(example, example.evaluate_limits(limits)) for example in examples]
        mismatches = [(example, decision) for example, decision in decisions if decision.verdict != expected_verdict]
        lines += (
            [f"{title} that {expected_verdict}: {len(examples) - len(mismatches)} of {len(examples)}."]
            if examples
            else []
        )
        for example, decision in mismatches:
            line = f"{example.name} would get the verdict {decision.verdict}: {_describe_decision(decision)}."
            (errors if decision.verdict == forbidden_verdict else lines).append(line)
    if errors:
        advice = "Add the failing metric to `metrics=`, or remove the example."
        raise InputError("\n".join(["The gate disagrees with an example, so no limit was written.", *errors, advice]))
    if any(example.result.checks is None for _, examples, _, _ in groups for example in examples):
        lines.append("Results of `measure` have no sanity checks and may have no events, so `check` may find more.")
    return lines


def _describe_decision(decision: Decision) -> str:
    status = "fail" if decision.verdict == "fail" else "inconclusive"
    return "; ".join(f"{check.reason} ({check.name})" for check in decision.checks if check.status == status)


def _add_headroom(score: float) -> float:
    return score + _HEADROOM_FRACTION * abs(score) if isfinite(score) else score


def _round_within(low: float, high: float) -> float:
    """Return the midpoint of [`low`, `high`], rounded to the fewest significant digits that keep it in that range."""
    middle = (low + high) / 2
    candidates = (float(f"{middle:.{digits}g}") for digits in range(1, _MAX_SIGNIFICANT_DIGITS + 1))
    return next((rounded for rounded in candidates if low <= rounded <= high), middle)
