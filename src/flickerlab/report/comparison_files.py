"""Writes the output files of a comparison."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from flickerlab.outputs import OutputFile, Recognizer, match_csv_header, match_signature, validate_outputs
from flickerlab.report import comparison_table
from flickerlab.report.comparison_exports import (
    LATEX_PREAMBLE,
    format_latex_table,
    format_markdown_table,
    format_per_clip_csv,
    format_summary_csv,
)
from flickerlab.report.comparison_plot import is_flickerlab_figure, render_plot
from flickerlab.report.html import is_flickerlab_page, make_data_uri, render_template
from flickerlab.results.comparison import Comparison
from flickerlab.storage import write_file

PAGE_FILE_NAME, COMPARISON_FILE_NAME = "comparison.html", "comparison.json"


def _render_page(comparison: Comparison) -> str:
    plot_uri = make_data_uri(render_plot(comparison, "svg"), "svg+xml")
    return render_template("comparison.html", {}, comparison=comparison, table=comparison_table, plot=plot_uri)


_FILES: dict[str, tuple[Callable[[Comparison], str | bytes], Recognizer]] = {
    COMPARISON_FILE_NAME: (Comparison.to_json, Comparison.is_saved_in),
    "table.csv": (format_summary_csv, match_csv_header("method", "standing", "clips")),
    "per_clip.csv": (
        format_per_clip_csv,
        match_signature(rb'"method","clip","[^\n]*\n"[^\n]*","[^\n]*"(,([-+.e\d]+|inf|""))+\r?\n'),
    ),
    "table.md": (format_markdown_table, match_signature(rb"\| Method \|.*\n\*\*Outcome\.\*\* ")),
    "table.tex": (format_latex_table, match_signature(re.escape("\n".join(LATEX_PREAMBLE).encode()))),
    "methods.txt": (
        lambda comparison: comparison_table.format_methods_paragraph(comparison) + "\n",
        match_signature(rb"We evaluated every method with flickerlab [^\n]*\n\Z"),
    ),
    "plot.pdf": (lambda comparison: render_plot(comparison, "pdf"), is_flickerlab_figure),
    "plot.svg": (lambda comparison: render_plot(comparison, "svg"), is_flickerlab_figure),
    PAGE_FILE_NAME: (_render_page, is_flickerlab_page),
}


def list_comparison_outputs(directory: Path) -> list[OutputFile]:
    return [OutputFile(directory / name, recognizer) for name, (_, recognizer) in _FILES.items()]


def write_comparison(comparison: Comparison, folder: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
    """Write a comparison's tables, plot, methods paragraph, HTML page and JSON.

    Args:
        comparison: The return value of `compare` or `Comparison.load`.
        folder: The output directory, which is created if necessary.
        overwrite: Replace files that flickerlab did not write. Inputs are never replaced.

    Returns:
        The path of comparison.html.

    Raises:
        UsageError: An output is not writable, is an input, or has other content and `overwrite` is False.
        WriteError: A write failed.

    Example::

        page = flickerlab.write_comparison(flickerlab.Comparison.load("comparison.json"), "tables")
    """
    outputs = list_comparison_outputs(Path(folder))
    scores = (score for method in comparison.methods for score in method.clips.values())
    inputs = [*comparison.files, *(info.name for score in scores for info in score.inputs.values())]
    validate_outputs(outputs, map(Path, inputs), overwrite=overwrite)
    for path, _ in outputs:
        write_file(path, _FILES[path.name][0](comparison))
    return Path(folder) / PAGE_FILE_NAME
