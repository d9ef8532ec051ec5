"""Ranks the candidates of a comparison and explains the outcome.

Ties are not transitive, so they are defined relative to the eligible candidate with the lowest `wlpips_added`.
Candidates are sorted by score and name, so the outcome does not depend on the input order.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from math import fsum, hypot
from statistics import fmean

from flickerlab.metrics.registry import get_default_limits
from flickerlab.metrics.wlpips import ADDED_METRIC_NAME
from flickerlab.ops.statistics import compute_margin
from flickerlab.results.comparison import Method, Outcome, Standing, average_over_clips

_MIN_DETAIL_RATIO = 0.9
"""A candidate is blurrier than a rival if its detail is below this fraction of the rival's."""
_MIN_RETAINED_LEAD_FRACTION = 0.25
"""The fraction of its lead that a blurrier candidate must retain after the rival is blurred to the same detail."""
_TAIL_PROBABILITY = 0.025

ScoreAtDetail = Callable[[Method, float, Sequence[str]], float]
"""Maps (method, max_detail, clips) to `wlpips_added` after blurring until mean detail on `clips` <= `max_detail`."""


def rank_candidates(
    candidates: Iterable[Method], role: str, noise_floor: float | None, score_at_detail: ScoreAtDetail
) -> Outcome:
    sorted_methods = sorted(candidates, key=lambda method: (_average_added_flicker(method), method.name))
    ranker = _Ranker(
        [method for method in sorted_methods if not _describe_fault(method)], role, noise_floor, score_at_detail
    )
    faulty: dict[str, Standing] = {method.name: "faulty" for method in sorted_methods if _describe_fault(method)}
    faults = [
        f"{method.name} cannot win: {_describe_fault(method)}." for method in sorted_methods if _describe_fault(method)
    ]
    if unranked_reason := _find_unranked_reason(ranker.eligible, role):
        unranked: dict[str, Standing] = {method.name: "unranked" for method in ranker.eligible}
        reasons = [f"No winner: {unranked_reason}.", *faults]
        return Outcome(winner=None, standings=unranked | faulty, noise_floor=noise_floor, reasons=reasons)

    tied, behind = ranker.partition_by_tie()
    order = sorted(tied, key=lambda method: -_average_psnr(method))
    winner = order[0] if len(order) == 1 or _average_psnr(order[0]) > _average_psnr(order[1]) else None
    standings: dict[str, Standing] = {method.name: "winner" if method is winner else "tied" for method in order}
    standings.update((method.name, "behind") for method in behind)
    standings.update((name, "blurrier") for name in sorted(ranker.blur_disqualifications))
    reasons = ranker.describe_lead(tied[0], behind) if len(tied) == 1 else ranker.describe_tie(tied[0], order, winner)
    reasons += [*ranker.blur_disqualifications.values(), *filter(None, [ranker.blur_notes.get(order[0].name)]), *faults]
    if noise_floor is None and len(tied + behind) > 1:
        reasons.append(
            "No noise floor was given, so only the measurement's own uncertainty makes a tie. Training again with "
            "another seed may move a score by more: `flickerlab calibrate` measures that."
        )
    return Outcome(
        winner=winner.name if winner else None, standings=standings | faulty, noise_floor=noise_floor, reasons=reasons
    )


@dataclass
class _Ranker:
    eligible: list[Method]
    """The candidates that passed the sanity checks, by ascending `wlpips_added`."""
    role: str
    noise_floor: float | None
    score_at_detail: ScoreAtDetail
    blur_disqualifications: dict[str, str] = field(default_factory=dict)
    blur_notes: dict[str, str] = field(default_factory=dict)

    def partition_by_tie(self) -> tuple[list[Method], list[Method]]:
        """Return (the leader and the candidates tied with it, the rest), omitting those that lead only by blur."""
        tied: list[Method] = []
        behind = []
        for method in self.eligible:
            if tied and not self._is_tied(tied[0], method):
                behind.append(method)
            elif not any(self._is_lead_due_to_blur(method, rival) for rival in self.eligible):
                tied.append(method)
        return tied, behind

    def describe_lead(self, winner: Method, behind: list[Method]) -> list[str]:
        if not behind:
            return [f"{winner.name} wins: it is the only candidate that can."]
        second = behind[0]
        gap = _average_added_flicker(second) - _average_added_flicker(winner)
        reasons = [
            f"{winner.name} wins: it adds less flicker than {second.name} "
            f"({ADDED_METRIC_NAME} {_average_added_flicker(winner):z.4f} "
            f"against {_average_added_flicker(second):z.4f}), "
            f"and the gap is outside {self._describe_tie_margin(winner, second)}."
        ]
        if gap <= _compute_sampling_margin(winner, second):
            reasons.append("That gap is inside the sample's uncertainty. --exhaustive would settle it.")
        second_values, winner_values = (
            _get_clip_values(second, ADDED_METRIC_NAME),
            _get_clip_values(winner, ADDED_METRIC_NAME),
        )
        gaps = {clip: second_values[clip] - winner_values[clip] for clip in winner_values}
        if (interval := average_over_clips(gaps).interval) and interval[0] <= 0:
            reasons.append(
                f"It leads on {sum(clip_gap > 0 for clip_gap in gaps.values())} of {len(gaps)} clips, and the gap's "
                "95% interval over clips includes zero, so other clips could reverse the order."
            )
        return reasons

    def describe_tie(self, leader: Method, order: list[Method], winner: Method | None) -> list[str]:
        others = (
            f"{method.name} ({_average_added_flicker(method):z.4f}) "
            f"is within {self._describe_tie_margin(leader, method)}"
            for method in order
            if method is not leader
        )
        tie_reason = (
            f"{leader.name} adds the least flicker of the eligible candidates "
            f"({ADDED_METRIC_NAME} {_average_added_flicker(leader):z.4f}), but {'; '.join(others)}."
        )
        if winner:
            details_text = (
                f"{_average_psnr(winner):.2f} dB against {_average_psnr(order[1]):.2f} dB for {order[1].name}"
            )
            return [f"{winner.name} wins on PSNR ({details_text}), after a tie on flicker.", tie_reason]
        tied_names = " and ".join(method.name for method in order if _average_psnr(method) == _average_psnr(order[0]))
        cause = "their PSNR is equal" if self.role == "reference" else "with no reference there is no PSNR to decide"
        return [f"No winner: {tied_names} tie on flicker, and {cause}.", tie_reason]

    def _compute_tie_margin(self, first: Method, second: Method) -> float:
        return _compute_sampling_margin(first, second) if self.noise_floor is None else self.noise_floor

    def _describe_tie_margin(self, first: Method, second: Method) -> str:
        margin_name = "the measurement's uncertainty" if self.noise_floor is None else "the noise floor"
        return f"{margin_name} of {self._compute_tie_margin(first, second):.2g}"

    def _is_tied(self, leader: Method, other: Method) -> bool:
        return _average_added_flicker(other) - _average_added_flicker(leader) <= self._compute_tie_margin(leader, other)

    def _is_lead_due_to_blur(self, method: Method, rival: Method) -> bool:
        details = _get_clip_values(method, "detail"), _get_clip_values(rival, "detail")
        clips = sorted(details[0].keys() & details[1].keys())
        if self._is_tied(method, rival) or not clips:
            return False
        detail, rival_detail = (fmean(values[clip] for clip in clips) for values in details)
        # Detail above 1 (the ground truth's) is noise or sharpening, so its absence does not count as blur.
        if detail >= _MIN_DETAIL_RATIO * (min(rival_detail, 1) if self.role == "reference" else rival_detail):
            return False
        blurred_score = self.score_at_detail(rival, detail, clips)
        retained_lead, lead = (
            blurred_score - _average_added_flicker(method),
            _average_added_flicker(rival) - _average_added_flicker(method),
        )
        details_text = (
            f"(detail {detail:.2f} against {rival_detail:.2f}). Blurred to match, {rival.name} "
            f"goes from {_average_added_flicker(rival):z.4f} "
            f"to {blurred_score:z.4f}, against its {_average_added_flicker(method):z.4f}."
        )
        if is_due_to_blur := retained_lead <= _MIN_RETAINED_LEAD_FRACTION * lead:
            reason = (
                f"{method.name} cannot win: it is steadier than {rival.name} only because it is blurrier {details_text}"
            )
            self.blur_disqualifications[method.name] = reason
        else:
            reason = f"{method.name} is blurrier than {rival.name}, but that does not explain its lead {details_text}"
            self.blur_notes.setdefault(method.name, reason)
        return is_due_to_blur


def _find_unranked_reason(eligible: list[Method], role: str) -> str | None:
    """Return the reason why no winner can be selected, or None."""
    if not eligible:
        return "every candidate failed a sanity check"
    min_coverage = get_default_limits(role, is_interpolated=False)["coverage"]
    if low_coverage_clips := sorted(
        {
            clip
            for method in eligible
            for clip, coverage in _get_clip_values(method, "coverage").items()
            if coverage < min_coverage
        }
    ):
        return (
            f"the optical flow is valid in under {min_coverage:.0%} of the frame in {', '.join(low_coverage_clips)}, "
            "so wLPIPS measures warping error there rather than flicker. --flow raft tracks larger motion"
        )
    return None


def _describe_fault(method: Method) -> str | None:
    faults = [f"on {clip}, {score.faults[0]}" for clip, score in sorted(method.clips.items()) if score.faults]
    return faults[0] + (f" (it fails on {len(faults)} clips)" if len(faults) > 1 else "") if faults else None


def _get_clip_values(method: Method, metric: str) -> dict[str, float]:
    measurements = ((clip, score.metrics.get(metric)) for clip, score in method.clips.items())
    return {
        clip: measurement.value for clip, measurement in measurements if measurement and measurement.value is not None
    }


def _average_added_flicker(method: Method) -> float:
    return fmean(_get_clip_values(method, ADDED_METRIC_NAME).values())


def _average_psnr(method: Method) -> float:
    return fmean(_get_clip_values(method, "psnr").values() or [0])


def _compute_sampling_margin(first: Method, second: Method) -> float:
    """Return the 95% margin of the score difference due to tile sampling, assuming independent samples."""
    measurements = [score.metrics[ADDED_METRIC_NAME] for method in (first, second) for score in method.clips.values()]
    errors = [(measurement.standard_error, measurement.degrees_of_freedom) for measurement in measurements]
    nonzero_errors = sorted((error, dof) for error, dof in errors if error and dof)
    if not nonzero_errors:
        return 0.0
    total_error = hypot(*(error for error, _ in nonzero_errors))
    pooled_dof = total_error**4 / fsum(error**4 / dof for error, dof in nonzero_errors)  # Welch-Satterthwaite
    return compute_margin(total_error / len(first.clips), pooled_dof, _TAIL_PROBABILITY)
