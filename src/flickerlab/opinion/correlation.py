"""Correlation of a table's metric columns with its ratings, with jackknife confidence intervals."""

import os
from collections.abc import Iterable
from dataclasses import asdict
from typing import Literal

import numpy as np
from pydantic import Field

from flickerlab.config import parse_metric_names
from flickerlab.errors import InputError, UsageError
from flickerlab.opinion.agreement import LogisticCurve, compute_agreement, fit_logistic
from flickerlab.opinion.jackknife import Floats, Integers, Mask, compute_jackknife_margins
from flickerlab.results.result import Measurement, Record, StoredRecord
from flickerlab.tables import Row, Table, normalize_column_name, normalize_name, read_table

_MIN_ROWS = 5
_MIN_ROWS_WITHOUT_OVERFIT = 20
_MIN_SOURCES = 3
_MAX_MAGNITUDE = 1e100
_SUMMARY_LABELS = ("total", "totals", "sum", "mean", "average", "avg", "overall")
_STATISTIC_NAMES = ("srcc", "krcc", "plcc", "fitted_plcc", "rmse", "fitted_rmse")


class MetricAgreement(Record):
    srcc: Measurement
    krcc: Measurement
    plcc: Measurement
    rmse: Measurement
    fitted_plcc: Measurement
    fitted_rmse: Measurement
    curve: dict[str, float | None]
    """Fields of the fitted `LogisticCurve`."""
    scores: list[float]


class Correlation(StoredRecord):
    schema_version: Literal[1] = Field(default=1, alias="schema")
    rating: str
    source: str | None
    """Name of the column that defines the jackknife groups."""
    metrics: dict[str, MetricAgreement]
    notes: list[str]
    ratings: list[float]
    sources: list[str]
    """Source ID of each row; empty if there is no source column."""


def correlate(
    table: str | os.PathLike[str],
    metrics: str | Iterable[str],
    *,
    rating: str = "mos",
    source: str | None = None,
    scores: str | os.PathLike[str] | None = None,
) -> Correlation:
    """Compute SRCC, KRCC, PLCC and RMSE between metric columns and ratings, with 95% intervals.

    Args:
        table: Path of a CSV, TSV or JSON table with one row per rated clip and at least 5 rows.
        metrics: Names of the metric columns, as an iterable or a comma-separated string.
        rating: Name of the rating column.
        source: Name of the column that identifies each row's source footage and defines the jackknife groups. Defaults
            to `source`, else `clip`, if either exists.
        scores: Path of a second table, such as `compare`'s per_clip.csv, to read the metrics from. Rows are joined on
            method and clip.

    Returns:
        The statistics and the fitted logistic curve of each metric, in `metrics[name]`.

    Raises:
        UsageError: A column name is empty.
        InputError: A table is unreadable or too short, or has a missing, constant or non-numeric column, a summary row,
            or a row without a match in `scores`.

    Example:
        >>> from pathlib import Path
        >>> rows = ["mos,psnr", "1.2,20", "2.0,25", "2.9,24", "3.1,30", "4.4,33"]
        >>> _ = Path("ratings.csv").write_text("\\n".join(rows))
        >>> round(flickerlab.correlate("ratings.csv", "psnr").metrics["psnr"].srcc.value, 2)
        0.9
    """
    names = list(dict.fromkeys(parse_metric_names(metrics)))
    if not (names and rating.strip()) or (source is not None and not source.strip()):
        raise UsageError(
            "`metrics=`, `rating=` and `source=` must be non-empty column names, "
            f"got {names}, {rating!r} and {source!r}."
        )
    metric_columns = [*map(normalize_column_name, names)]
    required_columns = [
        normalize_column_name(rating),
        *([normalize_column_name(source)] if source else []),
        *(["method"] if scores else metric_columns),
    ]
    rating_table = read_table(table, list(dict.fromkeys(required_columns)))
    if len(rating_table.rows) < _MIN_ROWS:
        raise InputError(
            f"A correlation requires at least {_MIN_ROWS} rows, but {rating_table.file} has {len(rating_table.rows)}."
        )
    _reject_summary_rows(rating_table)
    score_rows = (
        _join_score_rows(rating_table, read_table(scores, ["method", "clip", *metric_columns]))
        if scores
        else rating_table.rows
    )
    ratings, columns = (
        _read_numeric_column(rating_table.rows, rating),
        {name: _read_numeric_column(score_rows, name) for name in names},
    )
    source = source or next((column for column in ("source", "clip") if column in rating_table.columns), None)
    sources = _read_source_ids(rating_table.rows, normalize_column_name(source)) if source else []
    groups = np.unique(sources, return_inverse=True)[1] if source else np.arange(len(ratings))
    return Correlation(
        rating=rating,
        source=source,
        metrics={name: _compute_metric_agreement(ratings, column, groups) for name, column in columns.items()},
        notes=_build_notes(len(ratings), source, len(set(sources))),
        ratings=ratings.tolist(),
        sources=sources,
    )


def _reject_summary_rows(table: Table) -> None:
    """Raise on a spreadsheet summary row, which would count as a clip.

    A label that occurs in several rows, such as a method named "mean", is not a summary.
    """
    labels = [normalize_name(next(filter(None, row.cells.values()), "")).rstrip(":") for row in table.rows]
    for label in _SUMMARY_LABELS:
        if labels.count(label) == 1:
            raise table.rows[labels.index(label)].make_error(
                f"this row appears to be a summary row ({label}). Delete or rename it."
            )


def _read_source_ids(rows: list[Row], column: str) -> list[str]:
    spellings: dict[str, str] = {}
    sources = []
    for row in rows:
        text = row.get_text(column)
        sources.append(first := spellings.setdefault(normalize_name(text).rstrip(".,;"), text))
        if normalize_name(first) != normalize_name(text):
            raise row.make_error(
                f"the {column} {text!r} differs from {first!r} only in trailing punctuation. "
                "Use identical or clearly distinct IDs."
            )
    return sources


def _join_score_rows(rating_table: Table, score_table: Table) -> list[Row]:
    def map_rows_by_key(table: Table) -> dict[tuple[str, str], Row]:
        if not (clip := next((column for column in ("clip", "source") if column in table.columns), None)):
            raise InputError(f"{table.file} requires a column named clip or source to join its rows with `scores=`.")
        rows: dict[tuple[str, str], Row] = {}
        for row in table.rows:
            if (
                rows.setdefault((normalize_name(row.get_text("method")), normalize_name(row.get_text(clip))), row)
                is not row
            ):
                raise row.make_error(
                    f"{row.get_text('method')} is listed twice for {row.get_text(clip)}. Keep one row."
                )
        return rows

    rating_rows, score_rows = map_rows_by_key(rating_table), map_rows_by_key(score_table)
    for (method, clip), row in rating_rows.items():
        if (method, clip) not in score_rows:
            raise row.make_error(
                f"{score_table.file} has no scores of {method} on {clip}. Use the same names in both tables."
            )
    return [score_rows[key] for key in rating_rows]


def _read_numeric_column(rows: list[Row], name: str) -> Floats:
    column = normalize_column_name(name)
    values = np.array([row.get_number(column) for row in rows])
    if abs(values[max_index := int(np.abs(values).argmax())]) > _MAX_MAGNITUDE:
        raise rows[max_index].make_error(
            f"the {column} {values[max_index]:g} exceeds the maximum magnitude of {_MAX_MAGNITUDE:g}."
        )
    if np.ptp(values) < 1 / _MAX_MAGNITUDE:
        raise InputError(
            f"The {name} is {values[0]:g} in every row of {rows[0].table.file}, so its correlation is undefined."
        )
    return values


def _compute_metric_agreement(ratings: Floats, scores: Floats, groups: Integers) -> MetricAgreement:
    curve = fit_logistic(ratings, scores)

    def compute_statistics(sample_ratings: Floats, sample_scores: Floats, fit: LogisticCurve) -> Floats:
        unmapped, fitted = (
            compute_agreement(sample_ratings, sample_scores),
            compute_agreement(sample_ratings, fit(sample_scores)),
        )
        return np.array(
            [unmapped.srcc, unmapped.krcc, unmapped.plcc, np.nan_to_num(fitted.plcc), unmapped.rmse, fitted.rmse]
        )

    def compute_replicate(row_mask: Mask) -> Floats:
        sample_ratings, sample_scores = ratings[row_mask], scores[row_mask]
        return _to_unbounded_scale(
            compute_statistics(sample_ratings, sample_scores, fit_logistic(sample_ratings, sample_scores, curve))
        )

    values = compute_statistics(ratings, scores, curve)
    has_enough_sources = len(np.unique(groups)) >= _MIN_SOURCES
    margins = compute_jackknife_margins(compute_replicate, groups) if has_enough_sources else values * np.nan
    lows = np.minimum(_from_unbounded_scale(_to_unbounded_scale(values) - margins), values)
    highs = np.maximum(_from_unbounded_scale(_to_unbounded_scale(values) + margins), values)
    lows[3] = np.maximum(lows[3], 0)  # The fitted PLCC is non-negative by construction.
    measured = {
        name: Measurement(value=value, interval=(low, high) if np.isfinite([low, high]).all() else None)
        for name, value, low, high in zip(_STATISTIC_NAMES, values, lows, highs, strict=True)
    }
    return MetricAgreement(**measured, curve=asdict(curve), scores=scores.tolist())


def _to_unbounded_scale(statistics: Floats) -> Floats:
    """Apply Fisher's z to the four correlations and log to the two RMSEs, which makes intervals nearly symmetric."""
    return np.concatenate([np.arctanh(statistics[:4].clip(-1 + 1e-9, 1 - 1e-9)), np.log(statistics[4:] + 1e-12)])


def _from_unbounded_scale(statistics: Floats) -> Floats:
    with np.errstate(over="ignore"):
        return np.concatenate([np.tanh(statistics[:4]), np.exp(statistics[4:])])


def _build_notes(row_count: int, source: str | None, source_count: int) -> list[str]:
    if source is None:
        note = (
            f"{row_count} rows. The 95% intervals assume independent rows, so they are too narrow if rows share "
            "source footage. Specify the source column with --source."
        )
    elif source_count < _MIN_SOURCES:
        note = (
            f"{row_count} rows. Intervals require at least {_MIN_SOURCES} sources; column {source} has {source_count}."
        )
    else:
        note = f"{row_count} rows. The 95% intervals are over the {source_count} groups in the column {source}."
    overfit_note = f"With fewer than {_MIN_ROWS_WITHOUT_OVERFIT} rows, the fitted statistics are optimistic."
    return [note, overfit_note] if row_count < _MIN_ROWS_WITHOUT_OVERFIT else [note]
