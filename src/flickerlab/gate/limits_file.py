"""The limits file: limits, noise floors and the protocol under which they are valid."""

import difflib
import json
import os
import sys
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import tomli_w

from flickerlab.errors import UsageError
from flickerlab.outputs import OutputFile, write_output

SCHEMA_VERSION = 1
_TABLES = ("limits", "noise_floor", "protocol")
_MAX_CHARACTERS = 100_000
_FORMAT_HINT = 'A limits file is TOML: the line [limits], then lines such as wlpips_added = 0.03 or "lpips@vgg" = 0.3.'


@dataclass(frozen=True)
class LimitsFile:
    limits: dict[str, float] = field(default_factory=dict)
    noise_floor: dict[str, float] = field(default_factory=dict)
    """By metric, the 95% bound on the difference between two runs' mean scores due to the training seed alone."""
    protocol: dict[str, Any] = field(default_factory=dict)
    """The entries of a result's protocol that determine these values."""
    name: str = field(default="The limits file", compare=False)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read `path` and validate its structure. `api.limits.load_limits` also validates the metric names."""
        try:
            with Path(path).open(encoding="utf-8-sig") as file:
                text = file.read(_MAX_CHARACTERS + 1)
        except UnicodeDecodeError:
            raise UsageError(f"{path} is not UTF-8 text. Pass a limits file encoded as UTF-8.") from None
        except OSError as error:
            raise UsageError(f"Cannot read the limits file {path}: {error.strerror}.") from error
        try:
            return cls(**_parse_tables(text), name=os.fspath(path))
        except UsageError as error:
            raise UsageError(f"{path}: {error}") from error

    @classmethod
    def make_output(cls, path: str | os.PathLike[str]) -> OutputFile:
        return OutputFile(Path(path), _is_calibrated_file)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        tables = {table: _normalize_value(getattr(self, table)) for table in _TABLES if getattr(self, table)}
        write_output(self.make_output(path), tomli_w.dumps({"schema": SCHEMA_VERSION, **tables}), overwrite=overwrite)

    def require_protocol(self, protocol: Mapping[str, Any]) -> None:
        """Raise `UsageError` if `protocol`, a result's complete or partial protocol, differs from the file's."""
        if mismatch := describe_protocol_differences(self.protocol, protocol, "in the file", "here"):
            raise UsageError(
                f"{self.name} was created under another protocol: {mismatch}. Use the same options, or recalibrate."
            )


def _is_calibrated_file(path: Path) -> bool:
    """Return whether `calibrate` wrote `path`: it has a protocol and no comments. Other files are not replaced."""
    try:
        return bool(LimitsFile.load(path).protocol) and b"#" not in path.read_bytes()
    except UsageError:
        return False


def describe_protocol_differences(
    first: Mapping[str, Any], second: Mapping[str, Any], first_label: str, second_label: str
) -> str:
    """Describe how two protocols differ, or return "". A metric or network that only one of them has is ignored."""
    first_entries, second_entries = _flatten_protocol(first), _flatten_protocol(second)
    descriptions = []
    for key in filter(second_entries.__contains__, first_entries):
        pairs = {key: (first_entries[key], second_entries[key])}
        if isinstance(first_entries[key], dict) and isinstance(second_entries[key], dict):
            parts = {
                f"{key}.{part}": (first_entries[key].get(part), second_entries[key].get(part))
                for part in first_entries[key] | second_entries[key]
            }
            parts.pop("lpips.warped_precision", None)  # Its effect is far below the sampling error.
            # If the network names differ, report only the names, since every other setting differs too.
            pairs = {f"{key}.name": names} if (names := parts.get(f"{key}.name")) and names[0] != names[1] else parts
        descriptions += [
            f"{key_path} is {_format_value(a)} {first_label} and {_format_value(b)} {second_label}"
            for key_path, (a, b) in pairs.items()
            if a != b
        ]
    return "; ".join(descriptions)


def require_known_key(key: str, valid_keys: Collection[str], location: str) -> None:
    if key not in valid_keys:
        close_matches = difflib.get_close_matches(key, valid_keys, n=1)
        hint = f"Did you mean {close_matches[0]}?" if close_matches else f"Valid keys: {', '.join(valid_keys)}."
        raise UsageError(f"{location} has the unknown key {key!r}. {hint}")


def _parse_tables(text: str) -> dict[str, Any]:
    if len(text) > _MAX_CHARACTERS:
        raise UsageError(f"The file exceeds {_MAX_CHARACTERS // 1000} kB, too large for a limits file.")
    try:
        document = _normalize_keys(tomllib.loads(text))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{error}. {_FORMAT_HINT}") from None
    schema = document.pop("schema", SCHEMA_VERSION)
    if type(schema) is not int or schema != SCHEMA_VERSION:
        upgrade_hint = " Upgrade flickerlab." if type(schema) is int and schema > SCHEMA_VERSION else ""
        raise UsageError(
            f"schema is {_format_value(schema)}, but this flickerlab reads schema {SCHEMA_VERSION}.{upgrade_hint}"
        )
    for key, table in document.items():
        if not isinstance(table, dict) and not difflib.get_close_matches(key, ["schema"]):
            raise UsageError(f"{key!r} is outside any table. {_FORMAT_HINT}")
        require_known_key(key, ("schema", *_TABLES), "The file")
    numbers = {table: _parse_numbers(document.get(table, {}), table) for table in ("limits", "noise_floor")}
    if not any(numbers.values()):
        raise UsageError(f"The file sets no limit and no noise floor. {_FORMAT_HINT}")
    if negative := [name for name, floor in numbers["noise_floor"].items() if floor < 0]:
        raise UsageError(
            f"{negative[0]} under [noise_floor] must be non-negative, got {numbers['noise_floor'][negative[0]]:g}."
        )
    protocol = document.get("protocol", {})
    if not isinstance(protocol.get("metrics", {}), dict):
        raise UsageError(
            f"protocol.metrics must be a table of metric versions, got {_format_value(protocol['metrics'])}."
        )
    return {**numbers, "protocol": protocol}


def _normalize_keys(table: dict[str, Any]) -> dict[str, Any]:
    original_keys: dict[str, str] = {}
    for key in table:
        if (earlier := original_keys.setdefault(key.strip().lower(), key)) != key:
            raise UsageError(f"{earlier!r} and {key!r} are the same key. Remove one of them.")
    return {
        key: _normalize_keys(table[original]) if isinstance(table[original], dict) else table[original]
        for key, original in original_keys.items()
    }


def _parse_numbers(table: dict[str, Any], table_name: str) -> dict[str, float]:
    for name, value in table.items():
        if type(value) not in (int, float) or not abs(value) <= sys.float_info.max:
            raise UsageError(
                f"{name} under [{table_name}] must be a finite number without quotes, got {_format_value(value)}."
            )
    return {name: float(value) for name, value in table.items()}


def _normalize_value(value: Any) -> Any:
    """Sort keys and lower-case strings, so that equal content gives equal bytes. None becomes "none" for TOML."""
    if isinstance(value, Mapping):
        return {key: _normalize_value(value[key]) for key in sorted(value)}
    if isinstance(value, list | tuple):
        return [_normalize_value(item) for item in value]
    return str(value).lower() if value is None or isinstance(value, str) else value


def _flatten_protocol(protocol: Mapping[str, Any]) -> dict[str, Any]:
    entries = _normalize_value(protocol)
    versions = entries.pop("metrics", {})
    return entries | {f"the version of {name}": version for name, version in versions.items()}


def _format_value(value: Any) -> str:
    return "absent" if value is None else json.dumps(value, default=str)
