"""Limits and limits files, with their names checked against the metrics."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from math import isfinite
from numbers import Real
from typing import Any

from flickerlab.errors import UsageError
from flickerlab.gate.limits_file import LimitsFile, require_known_key
from flickerlab.metrics.registry import METRICS, find_metric

Limits = Mapping[str, float] | str | os.PathLike[str] | LimitsFile | None


def to_limits_file(limits: Limits) -> LimitsFile:
    """Return any form of `limits=` as a file, with canonical metric names."""
    if isinstance(limits, str | os.PathLike):
        return load_limits(limits)
    file = limits if isinstance(limits, LimitsFile) else LimitsFile(dict(limits or {}))
    for name, value in file.limits.items():
        if not (isinstance(value, Real) and isfinite(value)):
            raise UsageError(f"The limit on {name} must be a finite number, got {value!r}.")
    return replace(file, limits=_normalize_names({name: float(value) for name, value in file.limits.items()}))


def merge_limits(paths: Sequence[os.PathLike[str]], overrides: Mapping[str, float]) -> LimitsFile:
    """Combine --limits and --limit. A second file is refused, since the first would be ignored silently."""
    if len(paths) > 1:
        raise UsageError("Give --limits once. --limit NAME=VALUE overrides single limits.")
    file = load_limits(paths[0]) if paths else LimitsFile()
    return replace(file, limits=file.limits | to_limits_file(overrides).limits)


def load_limits(path: str | os.PathLike[str]) -> LimitsFile:
    file = LimitsFile.load(path)
    models = sorted({model for metric in METRICS.values() for model in metric.models})
    try:
        for key in file.protocol:
            require_known_key(key, ("anchor", "crop_border", "metrics", *models), "[protocol]")
        _normalize_names(file.protocol.get("metrics", {}))
        return replace(file, limits=_normalize_names(file.limits), noise_floor=_normalize_names(file.noise_floor))
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from error


def select_deciding_protocol(protocol: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Return what determines these metrics, without what varies by clip or by run."""
    metrics = [find_metric(name) for name in names]
    keys = ["anchor", *(model for metric in metrics for model in metric.models)]
    keys += ["crop_border"] * any(metric.crops_border for metric in metrics)
    versions = {metric.name: protocol["metrics"][metric.name] for metric in metrics}
    return {key: protocol[key] for key in keys if key in protocol} | {"metrics": versions}


def _normalize_names(values: Mapping[str, float]) -> dict[str, float]:
    spellings: dict[str, str] = {}
    for name in values:
        if (earlier := spellings.setdefault(find_metric(name).name, name)) != name:
            raise UsageError(f"{earlier!r} and {name!r} are the same metric. Give it once.")
    return {metric: values[name] for metric, name in spellings.items()}
