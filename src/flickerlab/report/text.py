"""The terminal summary of a result. Text from input files is never interpreted as Rich markup."""

from collections.abc import Mapping

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from flickerlab.report.formatting import (
    format_count,
    format_headline,
    format_input_info,
    format_measurement,
    format_number,
    list_summary_checks,
    to_printable,
)
from flickerlab.results.result import Check, Result

_STYLES = {"pass": "green", "fail": "red", "inconclusive": "yellow", "skipped": "dim"}
_MAX_EVENTS = 8


def render_summary(result: Result, descriptions: Mapping[str, str]) -> RenderableType:
    """`descriptions` maps each metric name in `result` to a one-line summary."""
    parts: list[RenderableType] = [
        *_render_verdict(result),
        *_render_events(result),
        _render_metrics(result, descriptions),
        "",
    ]
    details = Table.grid(padding=(0, 2))
    details.add_column(style="bold", no_wrap=True)
    details.add_column(overflow="fold")
    for role, info in result.inputs.items():
        details.add_row(role, to_printable(format_input_info(info)))
    for note in result.notes:
        details.add_row("note", to_printable(note))
    return Group(*parts, details)


def _render_verdict(result: Result) -> list[RenderableType]:
    if result.verdict is None:
        return []
    frame_count = sum(shot.length for shot in result.shots)
    extent = f"{format_count(frame_count, 'frame')} in {format_count(len(result.shots), 'shot')}"
    badge = f" {result.verdict.upper()} ", f"bold reverse {_STYLES[result.verdict]}"
    parts: list[RenderableType] = [Text.assemble(badge, f" {format_headline(result)} ({extent}).")]
    lines = Table.grid(padding=(0, 1))
    for check in list_summary_checks(result):
        lines.add_row(Text("  -", _STYLES[check.status]), to_printable(check.reason))
    parts += [lines, ""] if lines.rows else [""]
    for diagnosis in result.diagnosis:
        parts += [f"{diagnosis.finding} {diagnosis.advice}", ""]
    return parts


def _render_events(result: Result) -> list[RenderableType]:
    if not result.events:
        return ["The detectors, which see every frame, found no event.", ""] * bool(result.verdict)
    table = Table("event", "frames", "at x, y", "size", "severity", "origin", box=None, pad_edge=False)
    for event in result.events[:_MAX_EVENTS]:
        x, y, width, height = event.box
        frames = f"{event.first_frame}-{event.last_frame}"
        table.add_row(event.kind, frames, f"{x}, {y}", f"{width}x{height}", f"{event.severity:.1f}", event.origin)
    omitted_count = len(result.events) - _MAX_EVENTS
    return [table, *[f"and {omitted_count} more, in --json and --report"] * (omitted_count > 0), ""]


def _render_metrics(result: Result, descriptions: Mapping[str, str]) -> Table:
    checks = {check.name: check for check in result.checks or []}
    table = Table(box=None, pad_edge=False)
    for heading in ("metric", "value", *(("worst", "limit", "") if checks else ())):
        table.add_column(heading, no_wrap=True, justify="left" if heading in ("metric", "value", "") else "right")
    table.add_column("meaning", style="dim")
    for name, measurement in result.metrics.items():
        if checks and name in result.event_kinds:
            continue
        check_cells = _format_check_cells(checks.get(name)) if checks else ()
        table.add_row(to_printable(name), format_measurement(measurement), *check_cells, descriptions[name])
    return table


def _format_check_cells(check: Check | None) -> tuple[str, str, Text]:
    if check is None:
        return "", "", Text()
    status = "unsure" if check.status == "inconclusive" else check.status
    return format_number(check.value), f"{check.limit:g}", Text(status, _STYLES[check.status])
