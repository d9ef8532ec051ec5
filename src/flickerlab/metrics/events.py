"""Each detector as a metric: the worst severity among its events that the output did not inherit."""

from collections.abc import Iterator

from flickerlab.detectors.base import Detector
from flickerlab.detectors.registry import DETECTOR_EXTRACTORS
from flickerlab.metrics.base import FeatureSource, Metric
from flickerlab.results.result import Diagnosis, Measurement, Result
from flickerlab.rules import ALL_ROLES, GateRule


def make_event_metric(detector: Detector) -> Metric:
    kind = detector.kind

    def pool_severity(source: FeatureSource) -> Measurement:
        events = (event for event in source.get_events() if event.kind == kind and event.origin != "inherited")
        return Measurement(value=max((event.severity for event in events), default=0.0))

    def diagnose_event(result: Result) -> Iterator[Diagnosis]:
        has_failed = any((check.name, check.status) == (kind, "fail") for check in result.checks or [])
        if has_failed and (worst := next((event for event in result.events if event.kind == kind), None)):
            finding, advice = (text.format(period=worst.period) for text in (detector.finding, detector.advice))
            yield Diagnosis(name=kind, finding=finding, advice=advice)

    return Metric(
        name=kind,
        summary=detector.summary,
        higher_is_better=False,
        extractors=DETECTOR_EXTRACTORS,  # One detector's events can suppress another's, so all of them run.
        pool=pool_severity,
        models=("flow",),
        is_charted=True,
        rule=GateRule(
            default_limits=dict.fromkeys(ALL_ROLES, 1.0),
            is_event=True,
            diagnose=diagnose_event,
            diagnosis_precedence=detector.precedence,
        ),
        version=detector.version,
    )
