"""Prediction intervals from repeated training runs, and validation that the runs are comparable."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from math import sqrt
from statistics import fmean, stdev

from flickerlab.calibration.examples import CalibrationExample
from flickerlab.errors import UsageError
from flickerlab.ops.statistics import compute_margin

_TAIL_PROBABILITY = 0.025


@dataclass(frozen=True)
class RepeatedRun:
    name: str
    clips: list[CalibrationExample]


def compute_noise_floor(means: Sequence[float]) -> float:
    """Return the two-sided 95% Student's t prediction bound on the difference between the means of two new runs."""
    return compute_margin(sqrt(2) * stdev(means), len(means) - 1, _TAIL_PROBABILITY)


def predict_next_run_bound(scores: Sequence[float]) -> float:
    """Return a one-sided 97.5% prediction bound. Worst-shot `scores` are skewed, so its coverage is about 95%."""
    count = len(scores)
    margin = compute_margin(stdev(scores) * sqrt(1 + 1 / count), count - 1, _TAIL_PROBABILITY)
    return max(*scores, fmean(scores) + margin)


def require_repeats(runs: Sequence[RepeatedRun]) -> None:
    """Raise `UsageError` unless the runs cover the same clips, once per run, with distinct outputs."""
    for run in runs:
        clips_by_key: dict[object, CalibrationExample] = {}
        for clip in run.clips:
            if (earlier := clips_by_key.setdefault(_get_content_key(clip), clip)) is not clip and clip.result.protocol[
                "anchor"
            ]:
                raise make_duplicate_clip_error(earlier.name, clip.name)
    for first, second in combinations(runs, 2):
        first_counts, second_counts = (Counter(map(_get_content_key, run.clips)) for run in (first, second))
        if first_counts != second_counts:
            unmatched_clip = next(
                c
                for c in (*first.clips, *second.clips)
                if first_counts[_get_content_key(c)] != second_counts[_get_content_key(c)]
            )
            raise make_clip_mismatch_error(first.name, second.name, unmatched_clip.name)
        # Equal scores detect identical frames in a different container.
        if any(
            set(map(get_key, first.clips)) == set(map(get_key, second.clips))
            for get_key in (_get_output_fingerprint, _get_scores)
        ):
            raise make_identical_runs_error(first.name, second.name)


def make_duplicate_clip_error(first: str, second: str) -> UsageError:
    return UsageError(
        f"{first} and {second} are outputs for the same clip within one run. "
        "Pass each run as a separate item of runs (--run)."
    )


def make_clip_mismatch_error(first: str, second: str, unmatched_clip: str) -> UsageError:
    return UsageError(
        f"The runs {first} and {second} do not cover the same clips and frames: {unmatched_clip} has no counterpart. "
        "Their score difference would measure the content, not the seed."
    )


def make_identical_runs_error(first: str, second: str) -> UsageError:
    return UsageError(f"{first} and {second} are the same output, not independent runs. Retrain with a different seed.")


def _get_content_key(clip: CalibrationExample) -> tuple[object, ...]:
    """Return a key that identifies the clip's content. Without an anchor it has only the size and the frame range."""
    inputs, protocol = clip.result.inputs, clip.result.protocol
    anchor = inputs[protocol["anchor"]].fingerprint if protocol["anchor"] else None
    return anchor, inputs["output"].width, inputs["output"].height, *protocol["frames"]


def _get_output_fingerprint(clip: CalibrationExample) -> object:
    return clip.result.inputs["output"].fingerprint


def _get_scores(clip: CalibrationExample) -> object:
    return frozenset((name, measurement.value) for name, measurement in clip.result.metrics.items())
