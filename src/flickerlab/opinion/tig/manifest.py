"""The manifest of output, reference, mos and source columns, and its train/validation/test split by source."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from flickerlab.errors import InputError
from flickerlab.progress import ProgressCallback, StageProgress
from flickerlab.tables import Row, normalize_name, read_table
from flickerlab.video.clip import Clip
from flickerlab.video.read import ClipSource, open_clip

_OUTPUT_COLUMN_NAMES = ("output", "distorted")


@dataclass(frozen=True)
class ManifestItem:
    output: Clip
    reference: Clip
    mos: float | None = None
    source: str | None = None
    """Source ID, in the spelling of its first occurrence."""
    row: Row | None = None

    @property
    def fingerprints(self) -> tuple[str | None, str | None]:
        return self.output.info.fingerprint, self.reference.info.fingerprint

    @contextmanager
    def add_row_to_errors(self) -> Iterator[None]:
        """Prefix any `InputError` raised in the block with this item's manifest file and row."""
        with _prefix_errors_with_row(self.row):
            yield


def open_item(output: ClipSource, reference: ClipSource) -> ManifestItem:
    return ManifestItem(_open_and_fingerprint(output, "output"), _open_and_fingerprint(reference, "reference"))


def _open_and_fingerprint(clip: ClipSource, role: str) -> Clip:
    opened_clip = open_clip(clip, name=role)
    opened_clip.info.fingerprint = opened_clip.compute_fingerprint()
    return opened_clip


def normalize_source_id(source: str) -> str:
    """Return the canonical form of a source ID, for comparison."""
    return normalize_name(source).rstrip(".")


def read_manifest(
    path: str | os.PathLike[str], rated: bool, progress: ProgressCallback | None = None
) -> list[ManifestItem]:
    """Read the manifest at `path` and open its clips. The mos and source columns are required only if `rated`."""
    table = read_table(path, ("reference", "mos", "source") if rated else ("reference",))
    if len(output_columns := [name for name in _OUTPUT_COLUMN_NAMES if name in table.columns]) != 1:
        raise InputError(
            f"{table.file} requires exactly one column named output or distorted, got {', '.join(table.columns)}."
        )
    entries: dict[tuple[str, str], tuple[Row, float | None, str | None]] = {}
    spellings: dict[str, str] = {}
    # Validate every row before hashing any clip.
    for row in table.rows:
        paths = os.path.realpath(row.get_path(output_columns[0])), os.path.realpath(row.get_path("reference"))
        if paths in entries:
            raise row.make_error(
                f"{row.get_text(output_columns[0])} is listed twice. Keep one row, with the mean of its ratings."
            )
        mos = row.get_number("mos") if rated or row.has_value("mos") else None
        source = row.get_text("source") if rated or row.has_value("source") else None
        entries[paths] = row, mos, source and spellings.setdefault(normalize_source_id(source), source)
    clips: dict[Path, Clip] = {}
    items, stage = [], StageProgress(progress, "Opening clips", len(entries))
    for row, mos, source in entries.values():
        output, reference = row.get_path(output_columns[0]), row.get_path("reference")
        with _prefix_errors_with_row(row):
            clips |= {
                clip_path: _open_and_fingerprint(clip_path, "clip")
                for clip_path in (output, reference)
                if clip_path not in clips
            }
        items.append(ManifestItem(clips[output], clips[reference], mos, source, row))
        stage.advance()
    return items


def iter_input_files(items: list[ManifestItem]) -> Iterator[Path]:
    for item in items:
        yield from (*item.output.paths, *item.reference.paths, *([item.row.table.file] if item.row else []))


@contextmanager
def _prefix_errors_with_row(row: Row | None) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        if row is None:
            raise
        raise type(error)(str(row.make_error(str(error)))) from error


Split = Literal["train", "validation", "test"]
SPLITS: tuple[Split, ...] = get_args(Split)
_TEST_FRACTION, _VALIDATION_FRACTION = 0.2, 0.1


def split_sources(items: Sequence[ManifestItem], seed: int) -> dict[str, Split]:
    """Assign 70%, 10% and 20% of the sources to train, validation and test, independently of row order."""
    _require_one_id_per_reference(items)
    sources = {item.source or "" for item in items}
    if len(sources) < 3:
        raise InputError(f"Training requires at least 3 sources (train, validation and test), got {len(sources)}.")
    shuffled = sorted(
        sources, key=lambda source: hashlib.sha256(ascii((seed, normalize_source_id(source))).encode()).digest()
    )
    test_count, validation_count = (
        max(1, round(fraction * len(shuffled))) for fraction in (_TEST_FRACTION, _VALIDATION_FRACTION)
    )
    return {
        source: "test" if index < test_count else "validation" if index < test_count + validation_count else "train"
        for index, source in enumerate(shuffled)
    }


def _require_one_id_per_reference(items: Sequence[ManifestItem]) -> None:
    items_by_hash: dict[str, ManifestItem] = {}
    for item in items:
        first = items_by_hash.setdefault(item.reference.content_hash, item)
        if first.source != item.source:
            with item.add_row_to_errors():
                raise InputError(
                    f"the source is {item.source!r}, but its reference is that of {first.source!r}. "
                    "Use one ID for the same footage, or training data would leak into the test split."
                )
