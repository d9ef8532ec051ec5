"""Renders a comparison for the terminal, and as CSV, Markdown and LaTeX."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from rich.cells import cell_len
from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from flickerlab.report import markdown
from flickerlab.report.comparison_table import INFINITY, Cell, build_rows, format_caption, format_heading
from flickerlab.report.exports import escape_formula
from flickerlab.report.formatting import to_printable_line
from flickerlab.results.comparison import Comparison
from flickerlab.results.result import Measurement

_COLUMN_GAP = 2


def render_comparison(comparison: Comparison, width: int) -> RenderableType:
    """Render the table within `width` characters. Columns that do not fit move to another table, never truncated."""
    rows = build_rows(comparison)
    names = [to_printable_line(line.method.name) + line.mark for line in rows]
    names_width = min(max(map(cell_len, ["Method", *names])), width // 3)
    groups: list[dict[str, list[Text]]] = []
    remaining_width = 0
    for index, column in enumerate(comparison.columns):
        title = format_heading(column).replace(" (", "\n(").replace("Added ", "Added\n")
        cells = [_format_terminal_cell(line.cells[index]) for line in rows]
        column_width = _COLUMN_GAP + max(len(part) for text in (title, *map(str, cells)) for part in text.split("\n"))
        if column_width > remaining_width:
            groups.append({})
            remaining_width = width - names_width
        groups[-1][title] = cells
        remaining_width -= column_width
    parts: list[RenderableType] = []
    for group in groups:
        first_column = Column("Method", width=names_width, overflow="fold")
        table = Table(first_column, *(Column(title, justify="right") for title in group), box=None, pad_edge=False)
        for name, line, *cells in zip(names, rows, *group.values(), strict=True):
            table.add_row(Text(name), *cells, style="dim" if line.standing == "baseline" else "")
        parts += [table, ""]
    first, *rest = map(to_printable_line, comparison.outcome.reasons)
    return Group(
        *parts,
        *(Text(to_printable_line(text), "dim") for text in (format_caption(comparison), *comparison.notes)),
        "",
        Text(first, "bold"),
        *map(Text, rest),
    )


def _format_terminal_cell(cell: Cell) -> Text:
    return Text.assemble((cell.value, "bold" if cell.best else ""), (f"\n±{cell.margin}" * bool(cell.margin), "dim"))


def format_summary_csv(comparison: Comparison) -> str:
    names = [column.name for column in comparison.columns]
    rows = (
        [
            line.method.name,
            line.standing,
            len(comparison.clips),
            *_flatten_intervals(map(line.method.metrics.get, names)),
        ]
        for line in build_rows(comparison)
    )
    return format_spreadsheet_csv(
        ["method", "standing", "clips", *(name + end for name in names for end in ("", "_low", "_high"))], rows
    )


def _flatten_intervals(measurements: Iterable[Measurement | None]) -> Iterator[float | None]:
    for measurement in filter(None, measurements):
        yield from (measurement.value, *(measurement.interval or (None, None)))


def format_per_clip_csv(comparison: Comparison) -> str:
    scores = [(method.name, clip, score) for method in comparison.methods for clip, score in method.clips.items()]
    names = [column.name for column in comparison.columns if column.name in scores[0][2].metrics]
    rows = ([method, clip, *(score.metrics[name].value for name in names)] for method, clip, score in scores)
    return format_spreadsheet_csv(["method", "clip", *names], rows)


def format_spreadsheet_csv(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    table = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    table.writerows([escape_formula(c) if isinstance(c, str) else c for c in row] for row in (headings, *rows))
    return text.getvalue()


def format_markdown_table(comparison: Comparison) -> str:
    def format_cell(cell: Cell) -> str:
        return (f"**{cell.value}**" if cell.best else cell.value) + f" ± {cell.margin}" * bool(cell.margin)

    rows = [
        ["Method", *(markdown.escape_markdown(format_heading(column)) for column in comparison.columns)],
        ["---", *["---:"] * len(comparison.columns)],
        *(
            [markdown.escape_markdown(line.method.name) + line.mark, *map(format_cell, line.cells)]
            for line in build_rows(comparison)
        ),
    ]
    # Each paragraph starts with fixed text, since a name such as "1. a" or "# b" would open a Markdown block.
    blocks = [
        "\n".join(f"| {' | '.join(row)} |" for row in rows),
        markdown.escape_markdown(" ".join([format_caption(comparison), *comparison.notes])),
        "**Outcome.** " + markdown.escape_markdown(" ".join(comparison.outcome.reasons)),
    ]
    return "\n\n".join(blocks) + "\n"


_GREEK_LETTERS = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau upsilon phi chi psi "
    "omega Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega"
)
_LATEX_ESCAPES = {
    **{character: f"\\{character}" for character in "_%&#${}"},
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "\\": r"\textbackslash{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    "↑": r"$\uparrow$",
    "↓": r"$\downarrow$",
    "†": r"$^\dagger$",
    "‡": r"$^\ddagger$",
    INFINITY: r"$\infty$",
    **{
        unicodedata.lookup(f"GREEK {'SMALL' if name.islower() else 'CAPITAL'} LETTER {unicode_name}"): f"$\\{name}$"
        for name in _GREEK_LETTERS.split()
        for unicode_name in [name.upper().replace("LAMBDA", "LAMDA")]
    },
}
LATEX_PREAMBLE = (
    r"% Needs \usepackage{booktabs}.",
    r"\begin{table*}",
    r"\centering\footnotesize\setlength{\tabcolsep}{4pt}",
)


def escape_latex(text: str) -> str:
    composed = unicodedata.normalize("NFC", to_printable_line(text))
    return re.sub("-(?=-)", "-{}", composed.translate(str.maketrans(_LATEX_ESCAPES)))


def format_latex_table(comparison: Comparison) -> str:
    """Return a LaTeX table that requires only booktabs and compiles in any font encoding."""
    titles = [format_heading(column).partition(" (") for column in comparison.columns]
    body = [_format_latex_row("Method", [escape_latex(name + rest[-2:]) for name, _, rest in titles])]
    if any(rest for *_, rest in titles):
        body.append(_format_latex_row("", [_format_scriptsize(escape_latex(rest[:-3])) for *_, rest in titles]))
    for _, group in groupby(build_rows(comparison), key=lambda line: line.method.kind):
        body.append(r"\midrule")
        for line in group:
            # Without the braces, a leading [ or * would parse as an argument of the previous row's \\.
            body.append(
                _format_latex_row(
                    "{}" + escape_latex(line.method.name + line.mark), [*map(_format_latex_cell, line.cells)]
                )
            )
            if any(cell.margin for cell in line.cells):
                body.append(
                    _format_latex_row(
                        "", [_format_scriptsize(cell.margin and rf"$\pm${cell.margin}") for cell in line.cells]
                    )
                )
    text = [
        *LATEX_PREAMBLE,
        rf"\caption{{{escape_latex(' '.join([format_caption(comparison), *comparison.notes]))}}}",
        rf"\begin{{tabular}}{{l{'r' * len(titles)}}}",
        r"\toprule",
        *body,
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{table*}",
    ]
    return "\n".join(text) + "\n"


def _format_latex_row(first: str, cells: list[str]) -> str:
    return " & ".join([first, *cells]) + r" \\"


def _format_scriptsize(text: str) -> str:
    return text and rf"{{\scriptsize {text}}}"


def _format_latex_cell(cell: Cell) -> str:
    value = escape_latex(cell.value).replace("-", "$-$")
    return rf"\textbf{{{value}}}" if cell.best else value
