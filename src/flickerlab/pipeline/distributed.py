"""Splits the executor's tasks into ranges for a cluster. Only feature rows return, so no value depends on the split."""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from math import ceil
from typing import Any

from flickerlab.alignment.scan import Inputs
from flickerlab.errors import InputError
from flickerlab.features.extractor import Rows
from flickerlab.metrics.registry import EXTRACTORS
from flickerlab.ops.box import split_evenly
from flickerlab.pipeline.branch import Branch
from flickerlab.pipeline.cluster import Cluster, WorkerContext, require_equal_environment
from flickerlab.pipeline.executor import FeatureExecutor, TaskRows
from flickerlab.pipeline.loader import Task
from flickerlab.pipeline.request import Request
from flickerlab.pipeline.runtime import Runtime, RuntimeConfig
from flickerlab.progress import ProgressCallback

_RANGES_PER_WORKER = 4
_MAX_RANGE_TASKS = 240
"""One range is what a lost worker costs."""

_verified_runs: set[uuid.UUID] = set()
"""The runs whose files this worker has hashed."""


@dataclass(frozen=True)
class _RemoteRun:
    token: uuid.UUID
    branches: list[Branch]
    config: RuntimeConfig
    model_protocols: dict[str, Any]


class DistributedExecutor(FeatureExecutor):
    def __init__(
        self, cluster: Cluster, branches: Sequence[Branch], runtime: Runtime, progress: ProgressCallback | None
    ) -> None:
        super().__init__(branches, runtime, progress)
        copies = {clip: clip.to_picklable() for branch in branches for clip in branch.inputs.clips.values()}

        def copy_branch(branch: Branch) -> Branch:
            anchors = {role: copies[clip] for role, clip in branch.inputs.anchors.items()}
            return Branch(Inputs(copies[branch.inputs.output], anchors), branch.schedule)

        self._cluster = cluster
        self._remote_run = _RemoteRun(
            uuid.uuid4(), [*map(copy_branch, branches)], runtime.config, runtime.model_protocols
        )

    def _run_tasks(self, tasks: list[Task]) -> Iterator[TaskRows]:
        range_count = max(self._cluster.size * _RANGES_PER_WORKER, ceil(len(tasks) / _MAX_RANGE_TASKS))
        ranges = [tasks[start:stop] for start, stop in split_evenly(0, len(tasks), range_count)]
        # Extractors hold closures, so they are sent by name.
        messages = [
            [(request.position, request.extractor.name, *request[2:]) for task in part for request in task]
            for part in ranges
        ]
        for index, rows in self._cluster.map_tasks(_extract_range, self._remote_run, messages):
            remaining = iter(rows)
            yield from (self._store_rows([(request, next(remaining)) for request in task]) for task in ranges[index])


def _extract_range(run: _RemoteRun, messages: list[tuple[Any, ...]], worker: WorkerContext) -> list[Rows]:
    config = replace(run.config, device=worker.select_device(run.config.device))
    with closing(Runtime(config, run.branches[0].inputs.output.info, None, worker.worker_count)) as runtime:
        require_equal_environment(run.model_protocols, runtime.model_protocols)
        clips = {clip for branch in run.branches for clip in branch.inputs.clips.values()}
        for clip in clips if run.token not in _verified_runs else ():
            if clip.compute_fingerprint() != clip.info.fingerprint:
                raise InputError(f"A worker finds other content in {clip.info.name}. It needs the same file there.")
        _verified_runs.add(run.token)
        requests = [Request(position, EXTRACTORS[name], *fields) for position, name, *fields in messages]
        rows = dict(FeatureExecutor(run.branches, runtime, None).extract_rows(requests, ""))
        return [rows[request] for request in requests]
