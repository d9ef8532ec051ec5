"""Terminal tables and scatter plots of a `Correlation`."""

import os
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from flickerlab.errors import UsageError
from flickerlab.opinion.agreement import LogisticCurve
from flickerlab.opinion.correlation import Correlation
from flickerlab.outputs import OutputFile, write_output
from flickerlab.report.comparison_plot import COLORS, MARKERS, encode_figure, is_flickerlab_figure
from flickerlab.report.formatting import to_printable_line
from flickerlab.results.result import Measurement

_MAX_PLOT_COLUMNS = 3
_MAX_LEGEND_SOURCES = 12
_MAX_VECTOR_POINTS = 5000
_MAX_LABEL_LENGTH = 40


def render_correlation(correlation: Correlation) -> RenderableType:
    tables = []
    for headings in (
        {"srcc": "SRCC", "krcc": "KRCC", "plcc": "PLCC"},
        {"rmse": "RMSE", "fitted_plcc": "PLCC, fitted", "fitted_rmse": "RMSE, fitted"},
    ):
        table = make_statistics_table("Metric", *headings.values())
        for name, metric in correlation.metrics.items():
            table.add_row(
                Text(to_printable_line(name)),
                *(format_with_interval(getattr(metric, statistic)) for statistic in headings),
            )
        tables.append(table)
    return Group(tables[0], "", tables[1], "", *(Text(to_printable_line(note), "dim") for note in correlation.notes))


def make_statistics_table(label_heading: str, *value_headings: str) -> Table:
    value_columns = (Column(heading, justify="right", overflow="fold") for heading in value_headings)
    return Table(Column(label_heading, overflow="fold"), *value_columns, box=None, pad_edge=False)


def format_with_interval(measured: Measurement) -> Text:
    if measured.value is None:
        return Text("n/a")
    interval = " [{:z.2f}, {:z.2f}]".format(*measured.interval) if measured.interval else ""
    return Text.assemble(f"{measured.value:z.3f}", (interval, "dim"))


def get_plot_format(path: Path) -> str:
    if (format := path.suffix.lower()[1:]) not in ("pdf", "svg", "png"):
        raise UsageError(f"Cannot write a plot to {path}. The extension must be .pdf, .svg or .png.")
    return format


def write_scatter(correlation: Correlation, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    """Write one scatter plot of ratings against scores per metric, with the fitted curve.

    Args:
        correlation: The result of `correlate`.
        path: Output file. Its extension (.pdf, .svg or .png) selects the format.
        overwrite: Replace an existing file that is not a flickerlab plot.

    Raises:
        UsageError: The extension is unsupported, or `path` holds another file and `overwrite` is false.
        WriteError: The file cannot be written.

    Example:
        >>> from pathlib import Path
        >>> rows = ["mos,psnr", "1.2,20", "2.0,25", "2.9,24", "3.1,30", "4.4,33"]
        >>> _ = Path("ratings.csv").write_text("\\n".join(rows))
        >>> flickerlab.write_scatter(flickerlab.correlate("ratings.csv", "psnr"), "scatter.svg")
    """
    content = encode_figure(lambda: _build_figure(correlation), get_plot_format(Path(path)))
    write_output(OutputFile(Path(path), is_flickerlab_figure), content, overwrite=overwrite)


def _build_figure(correlation: Correlation) -> Figure:
    metric_count = len(correlation.metrics)
    column_count = 2 if metric_count == 4 else min(metric_count, _MAX_PLOT_COLUMNS)
    row_count = -(-metric_count // column_count)
    figure = Figure(figsize=(3.2 * column_count, 2.8 * row_count), dpi=150, layout="constrained")
    ratings, names = np.array(correlation.ratings), list(dict.fromkeys(correlation.sources))
    names = names if len(names) <= _MAX_LEGEND_SOURCES else []
    groups: list[Any] = [np.array(correlation.sources) == name for name in names] or [slice(None)]
    marker_style: dict[str, Any] = {
        "markersize": 3.5,
        "alpha": 0.7,
        "mew": 0,
        "rasterized": len(ratings) > _MAX_VECTOR_POINTS,
    }
    for index, (name, metric) in enumerate(correlation.metrics.items()):
        axes, scores = figure.add_subplot(row_count, column_count, index + 1), np.array(metric.scores)
        points = [
            axes.plot(scores[rows], ratings[rows], marker, color=color, **marker_style)[0]
            for rows, color, marker in zip(groups, cycle(COLORS), cycle(MARKERS))
        ]
        curve_scores, curve = np.linspace(scores.min(), scores.max(), 200), LogisticCurve(**metric.curve)  # type: ignore[arg-type]
        axes.plot(curve_scores, curve(curve_scores), color="black", linewidth=1)
        axes.set_title(f"SRCC {metric.srcc.value:z.3f}, fitted PLCC {metric.fitted_plcc.value:z.3f}", fontsize=9)
        axes.set(xlabel=_truncate_label(name), ylabel=_truncate_label(correlation.rating))
        axes.spines[["top", "right"]].set_visible(False)
    if names:
        figure.legend(
            points, map(_truncate_label, names), loc="upper left", bbox_to_anchor=(1, 1), frameon=False, markerscale=2
        )
    return figure


def _truncate_label(name: str) -> str:
    name = to_printable_line(name)
    return name if len(name) <= _MAX_LABEL_LENGTH else f"…{name[-_MAX_LABEL_LENGTH:]}"
