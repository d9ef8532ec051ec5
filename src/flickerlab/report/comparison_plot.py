"""Scatter plot of added wLPIPS against detail, with one point per method."""

import io
import mmap
import warnings
from collections.abc import Callable
from itertools import cycle
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from flickerlab.report.comparison_table import build_rows
from flickerlab.report.formatting import to_printable_line
from flickerlab.results.comparison import Comparison
from flickerlab.results.result import Measurement

# The Okabe-Ito palette. With the markers, series stay distinguishable under colour blindness and in greyscale.
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
MARKERS = "os^Dvph"
_BASELINE_STYLES = {"bicubic": ("#777777", "X"), "reference": ("#000000", "*")}
_MAX_NAME_LENGTH = 40
_CREATOR = "flickerlab with Matplotlib"
_METADATA_BYTES = 1 << 15
_STYLE: Any = {
    "text.parse_math": False,
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "font.size": 9,
    "pdf.fonttype": 42,  # TrueType. Publishers reject the default, Type 3.
    "svg.fonttype": "path",
    "svg.hashsalt": "flickerlab",
}


def render_plot(comparison: Comparison, format: str) -> bytes:
    """Return the plot encoded in `format`, "pdf" or "svg"."""
    return encode_figure(lambda: _build_figure(comparison), format)


def is_flickerlab_figure(path: Path) -> bool:
    """Return whether flickerlab is the creator in the metadata, which is at a PDF's end and an SVG's or PNG's start."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return _CREATOR.encode() in content[:_METADATA_BYTES] + content[-_METADATA_BYTES:]


def encode_figure(build_figure: Callable[[], Figure], format: str) -> bytes:
    """Call `build_figure` under the project's style, which disables math parsing of labels, and encode the figure."""
    buffer = io.BytesIO()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        metadata = {"CreationDate" if format == "pdf" else "Date": None, "Creator": _CREATOR}
        build_figure().savefig(buffer, format=format, metadata=metadata, bbox_inches="tight", facecolor="white")
    return buffer.getvalue()


def _build_figure(comparison: Comparison) -> Figure:
    figure = Figure(figsize=(4.6, 3.4))
    axes = figure.add_subplot()
    styles = zip(cycle(COLORS), cycle(MARKERS))
    points, names = [], []
    for line in build_rows(comparison):
        detail, added = line.method.metrics["detail"], line.method.metrics["wlpips_added"]
        color, marker = _BASELINE_STYLES.get(line.method.kind) or next(styles)
        name = to_printable_line(line.method.name)
        name = (
            name
            if len(name) <= _MAX_NAME_LENGTH
            else f"{name[: _MAX_NAME_LENGTH // 2]}…{name[-_MAX_NAME_LENGTH // 2 :]}"
        )
        coordinates: list[list[float]] = [[], []]
        if detail.value is None or added.value is None:
            name += " (no detail score)"
        else:
            coordinates = [[detail.value], [added.value]]
            error_bars = _get_half_width(added), _get_half_width(detail)
            axes.errorbar(detail.value, added.value, *error_bars, fmt="none", ecolor=color, elinewidth=0.8, alpha=0.5)
        fill = "none" if line.mark else color
        points += axes.plot(
            *coordinates, marker, color=color, markerfacecolor=fill, markersize=10 if marker == "*" else 7
        )
        names.append(
            name + {"winner": " (wins)", "blurrier": " (blurrier)", "faulty": " (faulty)"}.get(line.standing, "")
        )
    anchor = "ground truth" if comparison.protocol["anchor"] == "reference" else "input"
    axes.set_xlabel(f"Detail ({anchor} = 1), sharper →")
    axes.set_ylabel("Added wLPIPS, steadier →")
    axes.margins(0.1)
    axes.invert_yaxis()
    axes.grid(color="#e6e6e6", linewidth=0.6)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(points, names, loc="upper left", bbox_to_anchor=(1.02, 1), frameon=False, borderaxespad=0)
    return figure


def _get_half_width(measurement: Measurement) -> float:
    return (measurement.interval[1] - measurement.interval[0]) / 2 if measurement.interval else 0.0
