"""How the gate treats a metric. Each metric declares its rule, so the gate names no metric."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from flickerlab.results.result import Diagnosis, Result

Role = str | None
"""The anchor's role: "reference", "source", or None without an anchor."""
ANCHOR_ROLES: tuple[Role, ...] = ("reference", "source")
ALL_ROLES: tuple[Role, ...] = (*ANCHOR_ROLES, None)


@dataclass(frozen=True)
class SanityCheck:
    """Judges the worst run of `window_length` feature rows, so that a long shot cannot dilute a short fault."""

    window_length: int
    fault: str
    """Completes "the output is ..."."""
    explanation: str
    """A format string with the fields `value`, `limit` and `role`."""


@dataclass(frozen=True)
class SourceNoiseRule:
    """Separates noise that the output kept from its source from texture that it synthesised."""

    raw_metric: str
    """The same metric against the source without denoising."""
    raw_limit: float
    synthesis_metric: str
    synthesis_threshold: float
    event_kind: str
    """Reported for a failure with synthesised texture, at a severity of the value over `event_unit`."""
    event_unit: float
    compatible_events: tuple[str, ...]
    """A failed event of any other kind, or a failed sanity check, explains the failure instead."""


@dataclass(frozen=True)
class FallbackRule:
    """Decides a shot in place of the metrics that use flow, where a prerequisite fails."""

    pass_limit: float
    fail_limit: float
    """Between the two limits the shot is inconclusive, unless the user has set a limit."""


@dataclass(frozen=True)
class Advisory:
    """A diagnosis for a passing clip that is beyond `limit`, where the user has set none."""

    limit: float
    name: str
    meaning: str


@dataclass(frozen=True)
class GateRule:
    default_limits: Mapping[Role, float] = field(default_factory=dict)
    reported_with: tuple[Role, ...] = ()
    """The roles with which `check` reports the metric, besides those that have a default limit."""
    requires_interpolation: bool = False
    uses_flow: bool = False
    """Where a prerequisite fails, the metric scores the warp and not the output, so it is not judged."""
    prerequisite_reason: str | None = None
    """Makes the metric a prerequisite: beyond its limit, a shot is inconclusive. Fields: `value` and `frames`."""
    failure_prefix: str = ""
    """A format string with the field `role`."""
    passes_without_anchor: bool = False
    """A limit on this metric lets a clip pass with no anchor."""
    is_event: bool = False
    """The metric is the worst severity among the events of the kind with its name."""
    sanity_check: SanityCheck | None = None
    source_noise: SourceNoiseRule | None = None
    fallback: FallbackRule | None = None
    advisory: Advisory | None = None
    diagnose: Callable[[Result], Iterable[Diagnosis]] | None = None
    diagnosis_precedence: int = 100
    """Diagnoses with a lower value come first."""
