"""Collects the likely causes and remedies that the metrics declare."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from flickerlab.gate.limits import Limit
from flickerlab.results.result import Diagnosis, Result

if TYPE_CHECKING:
    from flickerlab.metrics.base import Metric


def diagnose_result(result: Result, metrics: Mapping[str, Metric]) -> list[Diagnosis]:
    unique = {metric.name: metric for metric in metrics.values()}.values()
    rules = sorted((metric.rule for metric in unique), key=lambda rule: rule.diagnosis_precedence)
    diagnoses = [diagnosis for rule in rules if rule.diagnose for diagnosis in rule.diagnose(result)]
    if inherited := sorted({event.kind.replace("_", " ") for event in result.events if event.origin == "inherited"}):
        finding = f"The anchor has {' and '.join(inherited)} of its own, which the output keeps."
        diagnoses.append(Diagnosis(name="inherited", finding=finding, advice="That does not fail it."))
    if result.verdict == "pass":
        diagnoses += [diagnosis for metric in unique for diagnosis in _check_advisory(result, metric)]
    return diagnoses


def _check_advisory(result: Result, metric: Metric) -> Iterator[Diagnosis]:
    advisory, name = metric.rule.advisory, metric.name
    if advisory is None or any(check.name == name for check in result.checks or []):
        return
    limit = Limit(name, advisory.limit, metric.higher_is_better)
    values = ((shot.metrics[name].value, shot.label) for shot in result.shots if name in shot.metrics)
    if beyond := [(value, label) for value, label in values if value is not None and limit.compute_excess(value) > 0]:
        value, label = max(beyond, key=lambda entry: limit.compute_excess(entry[0]))
        yield Diagnosis(
            name=advisory.name,
            finding=f"The output is steady, but {advisory.meaning}: {name} is {value:.3g} in {label}.",
            advice=f"That fails it only with --limit {name}={limit.value:g}.",
        )
