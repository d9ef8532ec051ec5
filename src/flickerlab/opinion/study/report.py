"""Output of an `Analysis` as terminal tables, and as the CSV manifest that `mos train` and `correlate` read."""

import os
from pathlib import Path

from rich.console import Group, RenderableType
from rich.text import Text

from flickerlab.errors import InputError
from flickerlab.opinion.correlation_report import format_with_interval, make_statistics_table
from flickerlab.opinion.study.analysis import Analysis
from flickerlab.opinion.study.design import REFERENCE_METHOD
from flickerlab.outputs import OutputFile, match_csv_header, write_output
from flickerlab.report.comparison_exports import format_spreadsheet_csv
from flickerlab.report.formatting import format_number, to_printable_line

_COLUMNS = ("output", "reference", "mos", "source", "method", "mos_low", "mos_high", "votes")
is_ratings_csv = match_csv_header(*_COLUMNS)


def render_analysis(analysis: Analysis) -> RenderableType:
    methods = make_statistics_table("Method", "Mean opinion" if analysis.mode == "acr" else "Bradley-Terry", "Votes")
    for name, score in sorted(analysis.methods.items(), key=lambda item: -(item[1].value or 0)):
        methods.add_row(Text(to_printable_line(name)), format_with_interval(score), str(score.votes))
    raters = make_statistics_table("Rater", "Votes", "Agreement", "")
    for rater in analysis.raters:
        raters.add_row(
            Text(to_printable_line(rater.name)),
            str(rater.votes),
            format_number(rater.agreement),
            "excluded" * (not rater.kept),
        )
    return Group(methods, "", raters, "", *(Text(to_printable_line(note), "dim") for note in analysis.notes))


def write_ratings(analysis: Analysis, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    """Write a CSV manifest with one row per scored candidate and clip.

    The reference has no rows, because it would be compared with itself.

    Args:
        analysis: The result of `analyse_study`.
        path: Output file. Its columns are output, reference, mos, source, method, mos_low, mos_high and votes.
        overwrite: Replace an existing file that is not such a manifest.

    Raises:
        InputError: No candidate has a score.
        UsageError: `path` holds another file and `overwrite` is false.
        WriteError: The file cannot be written.

    Example::

        flickerlab.write_ratings(flickerlab.analyse_study("study"), "mos.csv")
    """
    rows = [
        [
            clip_score.output,
            clip_score.reference,
            score.value,
            clip_score.clip,
            clip_score.method,
            *(score.interval or ("", "")),
            score.votes,
        ]
        for clip_score in analysis.clips
        if (score := clip_score.score).value is not None and clip_score.method != REFERENCE_METHOD
    ]
    if not rows:
        raise InputError(f"No candidate has a score yet, so {path} was not written. Collect more votes.")
    write_output(OutputFile(Path(path), is_ratings_csv), format_spreadsheet_csv(_COLUMNS, rows), overwrite=overwrite)
