"""A limit on a metric, with the rule by which it is applied."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from flickerlab.rules import GateRule

if TYPE_CHECKING:
    from flickerlab.metrics.base import Metric


@dataclass(frozen=True)
class Limit:
    name: str
    value: float
    is_minimum: bool
    rule: GateRule = field(default_factory=GateRule)

    def compute_excess(self, measured: float) -> float:
        """Return how far `measured` is beyond the limit. It is negative within the limit."""
        return self.value - measured if self.is_minimum else measured - self.value


def make_limits(metrics: Mapping[str, Metric], values: Mapping[str, float]) -> dict[str, Limit]:
    """Return the limits for those `values` whose names are in `metrics`."""
    return {
        name: Limit(name, value, metrics[name].higher_is_better, metrics[name].rule)
        for name, value in values.items()
        if name in metrics
    }


def find_fallback(metrics: Mapping[str, Metric]) -> Limit | None:
    """Return the default limit of the metric that decides where a prerequisite fails, if one was measured."""
    for metric in metrics.values():
        if metric.rule.fallback:
            return Limit(metric.name, metric.rule.fallback.fail_limit, metric.higher_is_better, metric.rule)
    return None
