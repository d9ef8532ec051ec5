"""The return type of `compare`, and its JSON schema."""

from collections.abc import Mapping
from math import fsum, inf, sqrt
from statistics import stdev
from typing import Any, Literal

from pydantic import Field

from flickerlab.ops.statistics import compute_margin
from flickerlab.results.result import InputInfo, Measurement, Record, StoredRecord

MethodKind = Literal["candidate", "bicubic", "reference"]
Standing = Literal["winner", "tied", "behind", "blurrier", "faulty", "unranked"]


class Column(Record):
    name: str
    summary: str
    higher_is_better: bool


class Score(Record):
    """The measurements of one method on one clip."""

    metrics: dict[str, Measurement]
    faults: list[str]
    """The sanity checks that failed."""
    notes: list[str]
    inputs: dict[str, InputInfo]
    protocol: dict[str, Any]
    provenance: dict[str, str]


class Method(Record):
    name: str
    kind: MethodKind = "candidate"
    metrics: dict[str, Measurement]
    """The mean over clips, with a 95% interval over clips."""
    clips: dict[str, Score]


class Outcome(Record):
    winner: str | None
    standings: dict[str, Standing]
    """By candidate name, best first."""
    noise_floor: float | None
    reasons: list[str]
    """Explanatory sentences. The first states the outcome."""


class Comparison(StoredRecord):
    """The return value of `compare`. Its attributes are the keys of its JSON.

    Attributes:
        outcome: The winner, each candidate's standing and the reasons.
        columns: The metrics, in table order.
        clips: The clip names.
        methods: Per-clip scores and means of each candidate and baseline.
        notes: Caveats about the comparison.
        provenance: Software versions.

    Example::

        comparison = flickerlab.Comparison.load("comparison.json")
        print(comparison.outcome.winner, comparison.method("Ours").metrics["psnr"].interval)
    """

    schema_version: Literal[1] = Field(default=1, alias="schema")
    kind: Literal["comparison"] = "comparison"
    outcome: Outcome
    columns: list[Column]
    clips: list[str]
    methods: list[Method]
    notes: list[str]
    files: list[str]
    """Paths of the manifest and the limits file, if any."""
    protocol: dict[str, Any]
    """The protocol entries common to all scores."""
    provenance: dict[str, str]

    def method(self, name: str) -> Method:
        """Return the method called `name`. Raises `KeyError` if there is none."""
        return {method.name: method for method in self.methods}[name]


def average_over_clips(values: Mapping[str, float | None]) -> Measurement:
    """Return the unweighted mean of `values` (by clip name) with a 95% t interval, or no value if any is None."""
    present_values = [value for value in values.values() if value is not None]
    if len(present_values) < len(values):
        missing_clips = ", ".join(clip for clip, value in values.items() if value is None)
        return Measurement(value=None, reason=f"it has no value on {missing_clips}")
    mean = fsum(present_values) / len(present_values)
    if len(present_values) == 1 or mean == inf:
        return Measurement(value=mean)
    standard_error, degrees_of_freedom = stdev(present_values) / sqrt(len(present_values)), len(present_values) - 1
    half_width = compute_margin(standard_error, degrees_of_freedom, 0.025)
    return Measurement(
        value=mean,
        interval=(mean - half_width, mean + half_width),
        standard_error=standard_error,
        degrees_of_freedom=degrees_of_freedom,
    )
