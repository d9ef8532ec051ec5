"""A short Markdown summary of a result, for a pull request."""

import re
from collections.abc import Iterable, Sequence

from flickerlab.report import formatting
from flickerlab.report.formatting import format_measurement, format_number
from flickerlab.results.result import Result

_MAX_EVENTS = 10
_MARKUP = re.compile(r"[\\`*\[\]<>|~&$]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.", re.IGNORECASE)


def format_markdown_summary(result: Result) -> str:
    inputs = ", ".join(
        f"{escape_markdown(role)} {_format_code_span(info.name)}" for role, info in result.inputs.items()
    )
    blocks = [
        f"## flickerlab: {(result.verdict or 'measured').upper()}",
        f"{escape_markdown(formatting.format_headline(result))}. Inputs: {inputs}.",
        _format_bullets((check.name, check.reason) for check in formatting.list_summary_checks(result)),
        "### Diagnosis" if result.diagnosis else "",
        _format_bullets((diagnosis.name, f"{diagnosis.finding} {diagnosis.advice}") for diagnosis in result.diagnosis),
        *_format_events(result),
        "### Metrics",
        _format_metrics(result),
        _format_bullets(("note", note) for note in result.notes),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _format_events(result: Result) -> list[str]:
    if not result.events:
        return []
    rows = [
        (
            formatting.format_event_kind(event.kind),
            event.origin,
            f"{event.severity:.1f}",
            event.label,
            formatting.format_event_box(event),
        )
        for event in result.events[:_MAX_EVENTS]
    ]
    overflow_note = f"`events.csv` lists all {len(result.events)}." if len(result.events) > len(rows) else ""
    return ["### Events", _format_table(("Event", "Origin", "Severity", "When", "Where"), rows), overflow_note]


def _format_metrics(result: Result) -> str:
    check_cells = {
        check.name: (format_number(check.value), format_number(check.limit), check.status)
        for check in result.checks or []
    }
    headings = ("Worst shot", "Limit", "Status") if check_cells else ()
    rows = [
        (name, format_measurement(measurement), *check_cells.get(name, [""] * len(headings)))
        for name, measurement in result.metrics.items()
    ]
    return _format_table(("Metric", "Value", *headings), rows)


def _format_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(
        f"| {' | '.join(map(escape_markdown, row))} |" for row in (headings, ["---"] * len(headings), *rows)
    )


def _format_bullets(entries: Iterable[tuple[str, str]]) -> str:
    return "\n".join(f"- **{escape_markdown(label)}**: {escape_markdown(text)}" for label, text in entries)


def escape_markdown(text: str) -> str:
    text = _MARKUP.sub(r"\\\g<0>", formatting.to_printable_line(text))
    # Code hosts autolink @mentions and #issues even when escaped, but not across a word joiner.
    return re.sub(r"(?<!\w)[@#](?=\w)", "\\g<0>\N{WORD JOINER}", text)


def _format_code_span(text: str) -> str:
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {formatting.to_printable_line(text)} {fence}"
