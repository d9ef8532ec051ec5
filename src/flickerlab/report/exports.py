"""Exports a result as CSV for spreadsheets, EDL for video editors and JUnit XML for CI servers."""

import csv
import io
from pathlib import PurePath
from xml.etree import ElementTree

from flickerlab.outputs import match_csv_header, match_signature
from flickerlab.report.formatting import (
    format_event_box,
    format_event_kind,
    format_event_timecode,
    format_timecode,
    get_event_seconds,
    get_output_frame_rate,
    to_printable_line,
    to_timecode_frame,
)
from flickerlab.results.result import Event, Result
from flickerlab.tables import FORMULA_START

_COLUMNS = "kind,origin,severity,first_frame,last_frame,timecode,seconds,x,y,width,height,period,description"
_MARKER_COLORS = {"added": "Red", "inherited": "Blue", "unknown": "Yellow"}
# CMX 3600 numbers its events with three digits, and limits the title to 70 characters.
_MAX_MARKERS = 999
_MAX_TITLE_LENGTH = 70

is_events_csv = match_csv_header(*_COLUMNS.split(","))
is_markers_edl = match_signature(
    rb"TITLE: [^\n]*\nFCM: NON-DROP FRAME\s*(\Z|001  001 [^\n]*\n[A-Za-z ]+ \((added|inherited|unknown), severity )"
)


def format_events_csv(result: Result) -> str:
    rate, text = get_output_frame_rate(result), io.StringIO()
    table = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    table.writerow(_COLUMNS.split(","))
    for event in result.events:
        event_fields = event.kind, event.origin, round(event.severity, 3)
        start_seconds, _ = get_event_seconds(event, rate)
        time_fields = event.first_frame, event.last_frame, format_event_timecode(event, rate), round(start_seconds, 3)
        table.writerow([*event_fields, *time_fields, *event.box, event.period, escape_formula(event.description)])
    return text.getvalue()


def escape_formula(text: str) -> str:
    text = to_printable_line(text)
    return f"'{text}" if FORMULA_START.match(text) else text


def format_markers_edl(result: Result) -> str:
    """Return an EDL in DaVinci Resolve's dialect.

    Each marker is a one-frame edit, followed by a line with its note, colour, name and duration.
    """
    rate = get_output_frame_rate(result)
    # A timeline allows one marker per frame, so events with the same start frame are merged.
    events_by_frame: dict[int, list[Event]] = {}
    for event in result.events:
        events_by_frame.setdefault(to_timecode_frame(get_event_seconds(event, rate)[0], rate), []).append(event)
    title = _escape_edl(PurePath(result.inputs["output"].name).name)[:_MAX_TITLE_LENGTH]
    lines = [f"TITLE: {title}", "FCM: NON-DROP FRAME", ""]
    for number, frame in enumerate(sorted(list(events_by_frame)[:_MAX_MARKERS]), 1):
        events, span = events_by_frame[frame], f"{format_timecode(frame, rate)} {format_timecode(frame + 1, rate)}"
        worst = events[0]
        duration = max(1, to_timecode_frame(get_event_seconds(worst, rate)[1], rate) - frame)
        note = _escape_edl(" / ".join(map(_format_marker_note, events)))
        lines += [
            f"{number:03}  001      V     C        {span} {span}",
            f"{note} |C:ResolveColor{_MARKER_COLORS[worst.origin]} |M:{format_event_kind(worst.kind)} |D:{duration}",
            "",
        ]
    return "\r\n".join(lines) + "\r\n"


def _format_marker_note(event: Event) -> str:
    """The note must start with a letter, since a line that starts with a digit is parsed as an edit."""
    details = f"{event.origin}, severity {event.severity:.1f}, {format_event_box(event)}"
    return f"{format_event_kind(event.kind)} ({details}): {event.description}"


def _escape_edl(text: str) -> str:
    return to_printable_line(text).replace("|", "/").encode("ascii", "backslashreplace").decode()


def format_junit_xml(result: Result) -> str:
    """Return JUnit XML with one test case per check.

    An inconclusive verdict is reported as an error, so that CI does not pass. A failure that a review overrides is
    reported as skipped.
    """
    name, checks = to_printable_line(result.inputs["output"].name), result.checks or []
    inconclusive_tag = "error" if result.verdict == "inconclusive" else "skipped"
    tags = {
        "fail": "skipped" if result.verdict == "pass" else "failure",
        "inconclusive": inconclusive_tag,
        "skipped": "skipped",
    }
    root = ElementTree.Element("testsuites", name="flickerlab")
    suite = ElementTree.SubElement(root, "testsuite", name=name, tests=str(len(checks)))
    properties = ElementTree.SubElement(suite, "properties")
    for metric, measurement in result.metrics.items():
        if measurement.value is not None:
            ElementTree.SubElement(
                properties, "property", name=to_printable_line(metric), value=repr(measurement.value)
            )
    for check in checks:
        case = ElementTree.SubElement(suite, "testcase", classname=name, name=to_printable_line(check.name))
        if tag := tags.get(check.status):
            ElementTree.SubElement(
                case, tag, type=check.status, message=to_printable_line(check.reason)
            ).text = to_printable_line(check.reason)
    for total, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(total, str(len(suite.findall(f"testcase/{tag}"))))
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="utf-8", xml_declaration=True).decode() + "\n"
