"""Per-clip feature extraction: frame alignment, streaming, content-addressed caching, and spilling to disk."""

import hashlib
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import numpy as np
import safetensors.torch
from torch import nn

from flickerlab.alignment.scan import Inputs, align_inputs
from flickerlab.errors import InputError
from flickerlab.features.extractor import FeatureExtractor, map_pairs
from flickerlab.networks.device import select_device
from flickerlab.opinion.tig.frames import FEATURE_WIDTHS, FeatureGroup, FrameFeatureExtractor
from flickerlab.opinion.tig.manifest import ManifestItem
from flickerlab.ops.image import Pixels, get_bounds
from flickerlab.pipeline.branch import Branch
from flickerlab.pipeline.cache import Cache, make_key
from flickerlab.pipeline.executor import FeatureExecutor
from flickerlab.pipeline.request import Request
from flickerlab.pipeline.runtime import Runtime, RuntimeConfig
from flickerlab.pipeline.schedule import FrameSchedule
from flickerlab.progress import ProgressCallback, StageProgress
from flickerlab.storage import translate_spool_errors

MAX_FRAMES = 2000
"""The head's cost is quadratic in the number of segments."""
_MAX_REPORTED_ERRORS = 20

Features = dict[FeatureGroup, Pixels]
"""Per feature group, a (frame pairs, width) array with one row for each consecutive pair within a shot."""


@dataclass(frozen=True)
class ClipFeatureExtractor:
    groups: Sequence[FeatureGroup]
    highlight: bool = True
    device: str = "auto"
    cache: bool = True
    progress: ProgressCallback | None = None
    deformable: nn.ModuleList | None = None

    def extract(self, items: Sequence[ManifestItem]) -> Iterator[Features]:
        """Yield the features of `items` in order. All uncached items are aligned before any network runs."""
        device = select_device(self.device)
        with closing(self._create_runtime(items[0])) as runtime:
            keys = self._make_cache_keys(items, runtime)
            uncached_indices = [
                i
                for i, item_keys in enumerate(keys)
                if len(_load_cached_features(runtime.cache, item_keys)) < len(self.groups)
            ]
        schedules = dict(
            zip(
                uncached_indices,
                _build_schedules([items[index] for index in uncached_indices], self.progress),
                strict=True,
            )
        )
        deformable = self.deformable and self.deformable.to(device)
        reader = FrameFeatureExtractor(self.groups, self.highlight, device, deformable) if schedules else None
        stage = StageProgress(
            self.progress, "Extracting features", sum(pending.scored_pairs.sum() for pending in schedules.values())
        )
        for _, same_size_indices in groupby(range(len(items)), key=lambda index: get_bounds(items[index].output.info)):
            indices = list(same_size_indices)
            with closing(self._create_runtime(items[indices[0]])) as runtime:
                for index in indices:
                    features = _load_cached_features(runtime.cache, keys[index])
                    if missing := [group for group in self.groups if group not in features]:
                        # A cache entry may have been evicted since the first lookup, so the item may have no schedule.
                        schedule = schedules.pop(index, None) or _build_schedule(items[index])
                        reader = reader or FrameFeatureExtractor(self.groups, self.highlight, device, deformable)
                        with items[index].add_row_to_errors():
                            features |= _extract_clip_features(items[index], schedule, runtime, reader, missing, stage)
                        cache_entries = {
                            keys[index][group]: features[group].tobytes() for group in missing if group in keys[index]
                        }
                        runtime.cache.put("readings", cache_entries)
                    yield features

    def _create_runtime(self, item: ManifestItem) -> Runtime:
        return Runtime(RuntimeConfig(device=self.device, cache=self.cache), item.output.info, None)

    def _make_cache_keys(self, items: Sequence[ManifestItem], runtime: Runtime) -> list[dict[FeatureGroup, bytes]]:
        """Return each item's cache key per feature group. Tokens are not cached: they would evict everything else."""
        weights_hash = self.deformable and hashlib.sha256(safetensors.torch.save(self.deformable.state_dict())).digest()
        group_settings: dict[FeatureGroup, object] = {"fine": self.highlight, "coarse": (self.highlight, weights_hash)}
        groups = [group for group in self.groups if group != "tokens"]
        return [
            {
                group: make_key(runtime.cache_identity, item.fingerprints, group, group_settings.get(group))
                for group in groups
            }
            for item in items
        ]


def _load_cached_features(cache: Cache, keys: dict[FeatureGroup, bytes]) -> Features:
    entries = {group: cache.get("readings", key) for group, key in keys.items()}
    return {
        group: np.frombuffer(raw, np.float32).reshape(-1, FEATURE_WIDTHS[group])
        for group, raw in entries.items()
        if raw
    }


def _make_inputs(item: ManifestItem) -> Inputs:
    return Inputs(item.output, {"reference": item.reference})


def _build_schedules(items: list[ManifestItem], progress: ProgressCallback | None) -> list[FrameSchedule]:
    """Align every item, collecting up to `_MAX_REPORTED_ERRORS` errors so that one run reports many invalid rows."""
    stage, schedules, errors = StageProgress(progress, "Pairing", len(items)), [], []
    for item in items:
        try:
            schedules.append(_build_schedule(item))
        except InputError as error:
            errors.append(error)
        if len(errors) == _MAX_REPORTED_ERRORS:
            break
        stage.advance()
    if errors:
        raise type(errors[0])("\n".join(map(str, errors)))
    return schedules


def _build_schedule(item: ManifestItem) -> FrameSchedule:
    with item.add_row_to_errors():
        name = item.output.info.name
        length_error = InputError(f"{name} has over {MAX_FRAMES:,} frames. Split it into clips of a few seconds each.")
        if (item.output.expected_frames or 0) > 2 * MAX_FRAMES:  # The header's count is only an estimate.
            raise length_error
        schedule = FrameSchedule(align_inputs(_make_inputs(item), None, False, None)["reference"])
        if schedule.length > MAX_FRAMES:
            raise length_error
        if not schedule.scored_pairs.any():
            raise InputError(
                f"{name} has no frame pair to score: the model requires at least two consecutive frames in one shot."
            )
        return schedule


def _extract_clip_features(
    item: ManifestItem,
    schedule: FrameSchedule,
    runtime: Runtime,
    reader: FrameFeatureExtractor,
    groups: list[FeatureGroup],
    stage: StageProgress,
) -> Features:
    positions, ends = np.flatnonzero(schedule.scored_pairs), np.cumsum([FEATURE_WIDTHS[group] for group in groups])
    # Per-clip cache entries are half the size of per-row ones, and a hit needs no decoding.
    extract = map_pairs(partial(reader.read, groups))
    extractor = FeatureExtractor("opinion features", extract, {"value": (-1,)}, runs_on_host=True, is_cached=False)
    rows = np.empty((len(positions), ends[-1]), np.float32)
    executor = FeatureExecutor([Branch(_make_inputs(item), schedule)], runtime, None)
    for request, row in executor.extract_rows((Request(int(position), extractor) for position in positions), ""):
        rows[np.searchsorted(positions, request.position)] = row
        stage.advance()
    return dict(zip(groups, np.split(rows, ends[:-1], axis=1), strict=True))


def spill_features_to_disk(clips: Iterable[Features]) -> list[Features]:
    """Write `clips` to an anonymous temporary file and return memory-mapped views, so they need not fit in RAM."""
    with translate_spool_errors("features"), tempfile.TemporaryFile() as file:
        layouts: list[dict[FeatureGroup, tuple[int, int, int]]] = []
        for features in clips:
            layouts.append(layout := {})
            for group, rows in features.items():
                layout[group] = file.tell() // rows.itemsize, rows.size, len(rows)
                file.write(np.ascontiguousarray(rows).data)
        file.flush()
        values = np.asarray(np.memmap(file, np.float32, "r"))
    return [
        {group: values[offset : offset + size].reshape(rows, -1) for group, (offset, size, rows) in layout.items()}
        for layout in layouts
    ]
