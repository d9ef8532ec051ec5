"""Reads user-supplied tables: CSV and TSV as spreadsheets export them, and JSON lists of records."""

import csv
import io
import json
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from math import isfinite
from pathlib import Path

from flickerlab.errors import InputError

_MAX_FILE_MEGABYTES = 100
FORMULA_START = re.compile(r"'*\s*[=+@-]")
"""A text cell that matches is written with an extra leading apostrophe, which `read_table` removes."""
_MAX_HEADER_SEARCH_LINES = 50
_NUMBER_TEMPLATE = r"[+-]?(\d*|[1-9]\d{{0,2}}([{group} \u00a0\u202f']\d{{3}})+)([{mark}]\d*)?(e[+-]?\d+)?"
_NUMBER_PATTERNS = {
    mark: re.compile(_NUMBER_TEMPLATE.format(mark=mark, group=group), re.I) for mark, group in (".,", ",.")
}


@dataclass
class Table:
    file: Path
    columns: list[str]
    """Normalized by `normalize_column_name`."""
    separator: str = ","
    rows: list[Row] = field(default_factory=list)
    _decimal_marks: dict[str, set[str]] = field(default_factory=dict)

    def infer_decimal_marks(self, column: str) -> set[str]:
        """Return the decimal marks implied by the cells of `column` that parse under only one mark."""
        if column not in self._decimal_marks:
            candidates = (_parse_number_candidates(row.get_text(column, "")) for row in self.rows)
            self._decimal_marks[column] = {mark for values in candidates if len(values) == 1 for mark in values}
        return self._decimal_marks[column]


@dataclass(frozen=True)
class Row:
    table: Table = field(repr=False, compare=False)
    line: int
    """1-based line number, or record number in JSON."""
    cells: dict[str, str]

    def make_error(self, problem: str) -> InputError:
        return InputError(f"{self.table.file}, {'line' if self.table.separator else 'record'} {self.line}: {problem}")

    def has_value(self, column: str) -> bool:
        return bool(self.cells.get(column))

    def get_text(self, column: str, default: str | None = None) -> str:
        if self.has_value(column):
            return self.cells[column]
        if default is None:
            row_text = ", ".join(filter(None, self.cells.values()))
            raise self.make_error(f"the {column} is empty in {row_text!r:.100}. Enter a value, or delete the row.")
        return default

    def get_path(self, column: str) -> Path:
        """Return the cell as a path relative to the table's directory.

        Backslashes are separators, unless the path exists with literal backslashes.
        """
        if "\0" in self.get_text(column):
            raise self.make_error(f"the {column} must be a path without NUL characters, got {self.get_text(column)!r}.")
        text = os.path.expanduser(self.get_text(column))  # noqa: PTH111 (Path.expanduser raises on an unknown user)
        literal_path = self.table.file.parent / text
        return literal_path if os.path.lexists(literal_path) else self.table.file.parent / text.replace("\\", "/")

    def get_number(self, column: str) -> float:
        """Parse the cell with a decimal point or comma. The column's other cells disambiguate a value such as 1,234."""
        text = self.get_text(column)
        if not (candidates := _parse_number_candidates(text)):
            raise self.make_error(f"the {column} must be a number, got {text!r}.")
        if len(values := set(candidates.values())) == 1:
            return values.pop()
        default_marks = {"."} if "." in text and self.table.separator != ";" else set()
        if len(marks := self.table.infer_decimal_marks(column) or default_marks) != 1:
            low, high = sorted(values, key=abs)
            raise self.make_error(
                f"the {column} {text!r} could be {low:g} or {high:g}. Write it as {low:.4f} or {high:g}."
            )
        return candidates[next(iter(marks))]


def normalize_column_name(heading: str) -> str:
    """Case-fold `heading`, and replace each run of whitespace, hyphens and underscores with one underscore."""
    return re.sub(r"[\s_-]+", "_", heading.strip().casefold())


def normalize_name(name: str) -> str:
    """Return a key that is equal for names that differ only in case, spacing or Unicode normalization form."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def read_table(path: str | os.PathLike[str], required: Sequence[str]) -> Table:
    """Read a table. The header is the first row that has every `required` column, and it determines the separator."""
    file = Path(path)
    try:
        with file.open("rb") as stream:
            content = stream.read(_MAX_FILE_MEGABYTES * 10**6 + 1)
        if len(content) > _MAX_FILE_MEGABYTES * 10**6:
            raise InputError(f"{file} exceeds the maximum table size of {_MAX_FILE_MEGABYTES} MB.")
        text = content.decode("utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from error
    except UnicodeDecodeError:
        raise InputError(f"{file} is not UTF-8 text. In a spreadsheet, save it as 'CSV UTF-8'.") from None
    table = (_parse_json if file.suffix.lower() == ".json" else _parse_csv)(file, text, required)
    if not table.rows:
        raise InputError(f"{file} has no rows of data.")
    return table


def _parse_csv(file: Path, text: str, required: Sequence[str]) -> Table:
    lines = io.StringIO(text, newline="").readlines()
    header, separator, columns = _find_header(file, lines, required)
    table = Table(file, _require_unique_columns(file, columns), separator)
    for line, cells in _iter_records(file, lines, header + 1, separator):
        row = Row(table, line, {column: cell for column, cell in zip(columns, cells, strict=False) if column})
        is_comment = bool(cells) and cells[0].startswith("#") and not any(cells[1:])
        if (
            not any(cells)
            or is_comment
            or all(normalize_column_name(row.get_text(heading, "")) == heading for heading in table.columns)
        ):
            continue
        if extra := [cell for cell in cells[columns.index(table.columns[-1]) + 1 :] if cell]:
            raise row.make_error(
                f"{extra[0]!r} is beyond the last column. Add a heading, or quote a cell that contains {separator!r}."
            )
        table.rows.append(row)
    return table


def _find_header(file: Path, lines: list[str], required: Sequence[str]) -> tuple[int, str, list[str]]:
    best_match: list[str] = []
    for index, line in [(index, line) for index, line in enumerate(lines) if line.strip()][:_MAX_HEADER_SEARCH_LINES]:
        for separator in ",;\t|":
            cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True))
            columns = [normalize_column_name(_unescape_formula(cell)) for cell in cells]
            if set(required) <= set(columns):
                return index, separator, columns
            best_match = max(best_match, columns, key=lambda headings: len(set(required) & set(headings)))
    raise _make_missing_column_error(file, best_match, required)


def _iter_records(file: Path, lines: list[str], start: int, separator: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader([*lines[start:], "\n", "end"], delimiter=separator, skipinitialspace=True)
    line = start + 1
    try:
        for cells in reader:
            if line > len(lines):
                return
            # Only an unterminated quote can consume the appended sentinel lines.
            if start + reader.line_num > len(lines):
                raise csv.Error("a quote is never closed")
            yield line, [_unescape_formula(cell.strip()) for cell in cells]
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{file}, line {line}: {error}.") from None


def _unescape_formula(cell: str) -> str:
    return cell.removeprefix("'").strip() if FORMULA_START.match(cell) else cell


def _parse_json(file: Path, text: str, required: Sequence[str]) -> Table:
    try:
        # Parse objects as tuples of pairs, so that duplicate keys can be detected.
        records = json.loads(text, object_pairs_hook=tuple)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not valid JSON: {error}.") from None
    if not (isinstance(records, list) and all(isinstance(record, tuple) for record in records)):
        raise InputError(f'{file} must be a list of records, such as [{{"{required[0]}": ...}}].')
    table = Table(file, [], separator="")
    for number, record in enumerate(records, 1):
        cells = [(normalize_column_name(key), "" if value is None else str(value).strip()) for key, value in record]
        _require_unique_columns(file, [column for column, _ in cells])
        table.rows += [Row(table, number, dict(cells))] if any(cell for _, cell in cells) else []
    table.columns = list(dict.fromkeys(column for row in table.rows for column in row.cells))
    if table.rows and not set(required) <= set(table.columns):
        raise _make_missing_column_error(file, table.columns, required)
    return table


def _require_unique_columns(file: Path, columns: list[str]) -> list[str]:
    seen: dict[str, None] = {}
    for column in filter(None, columns):
        if column in seen:
            raise InputError(f"{file} has two columns named {column}. Keep one.")
        seen[column] = None
    return list(seen)


def _make_missing_column_error(file: Path, columns: list[str], required: Sequence[str]) -> InputError:
    missing = " or ".join(column for column in required if column not in columns)
    column_list = f" It has {', '.join(filter(None, columns)):.200}." if columns else ""
    return InputError(f"{file} has no column named {missing}.{column_list} Required columns: {', '.join(required)}.")


def _parse_number_candidates(text: str) -> dict[str, float]:
    """Return `{decimal_mark: value}` for each mark under which `text` is a valid finite number."""
    text, candidates = text.replace("\N{MINUS SIGN}", "-"), {}
    for mark, pattern in _NUMBER_PATTERNS.items():
        digits = re.sub(rf"[^\deE+{mark}-]", "", text).replace(mark, ".")
        if pattern.fullmatch(text) and re.match(r"[+-]?\.?\d", digits) and isfinite(float(digits)):
            candidates[mark] = float(digits)
    return candidates
