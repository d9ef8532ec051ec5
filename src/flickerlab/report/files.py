"""Lists and writes the output files of a report."""

from collections.abc import Callable, Mapping
from pathlib import Path

from flickerlab.outputs import OutputFile, Recognizer, match_signature
from flickerlab.report.exports import (
    format_events_csv,
    format_junit_xml,
    format_markers_edl,
    is_events_csv,
    is_markers_edl,
)
from flickerlab.report.html import is_flickerlab_page, render_report_page
from flickerlab.report.markdown import format_markdown_summary
from flickerlab.report.visualization import VisualizationSet
from flickerlab.results.result import Result
from flickerlab.storage import write_file

PAGE_FILE_NAME = "index.html"
RESULT_FILE_NAME = "result.json"
_EXPORTS: dict[str, tuple[Callable[[Result], str], Recognizer]] = {
    RESULT_FILE_NAME: (Result.to_json, Result.is_saved_in),
    "events.csv": (format_events_csv, is_events_csv),
    "markers.edl": (format_markers_edl, is_markers_edl),
    "junit.xml": (format_junit_xml, match_signature(rb'<\?xml [^>]*>\s*<testsuites name="flickerlab">')),
    "summary.md": (format_markdown_summary, match_signature(rb"## flickerlab: [A-Z]+\r?\n")),
}


def list_report_outputs(directory: Path) -> list[OutputFile]:
    exports = (OutputFile(directory / name, recognizer) for name, (_, recognizer) in _EXPORTS.items())
    return [*exports, OutputFile(directory / PAGE_FILE_NAME, is_flickerlab_page)]


def write_exports(result: Result, outputs: list[OutputFile]) -> None:
    for path, _ in outputs:
        if path.name in _EXPORTS:
            write_file(path, _EXPORTS[path.name][0](result))


def write_page(
    result: Result, directory: Path, descriptions: Mapping[str, str], visualization_set: VisualizationSet
) -> None:
    write_file(directory / PAGE_FILE_NAME, render_report_page(result, descriptions, visualization_set))
