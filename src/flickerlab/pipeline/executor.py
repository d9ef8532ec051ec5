"""The one frame loop: it extracts every requested feature row that is not in the cache."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from flickerlab.features.extractor import Features, Rows
from flickerlab.networks.device import run_and_download_all
from flickerlab.ops.primitives import uses_opencv
from flickerlab.pipeline.branch import Branch
from flickerlab.pipeline.cache import make_key
from flickerlab.pipeline.loader import FrameLoader, Job, LoadedTask, Task
from flickerlab.pipeline.request import Request
from flickerlab.pipeline.runtime import Runtime
from flickerlab.progress import ProgressCallback, StageProgress

_TILE_PIXELS_PER_PAIR = 45_000
"""For the progress estimate: VGG on this many pixels costs about as much as the rest of a pair."""
_MAX_DEVICE_BATCH_PAIRS, _DEVICE_BATCH_PIXELS = 4, 4_200_000

TaskRows = list[tuple[Request, Rows]]
"""Each request of a task, with its rows flattened."""


def select_batch_size(frame_pixels: int, device: torch.device) -> int:
    """It follows the resolution and the device type, never free memory. One pair at a time suits a CPU's cache."""
    return 1 if uses_opencv(device) else max(1, min(_MAX_DEVICE_BATCH_PAIRS, _DEVICE_BATCH_PIXELS // frame_pixels))


class FeatureExecutor:
    def __init__(self, branches: Sequence[Branch], runtime: Runtime, progress: ProgressCallback | None) -> None:
        """All `branches` have the same output, which is decoded once for all of them."""
        self.branches, self._runtime, self._progress = branches, runtime, progress
        self._cache, self._runtime_key = runtime.cache, make_key(runtime.cache_identity)

    def extract_rows(self, requests: Iterable[Request], stage_name: str) -> Iterator[tuple[Request, Rows]]:
        """Yield each request with its flattened rows, in no fixed order."""
        missing = []
        for request in requests:
            stored = self._cache.get("readings", self._make_key(request)) if request.extractor.is_cached else None
            if stored is None:
                missing.append(request)
            else:
                yield request, np.frombuffer(stored)
        if not missing:
            return
        missing.sort(key=lambda request: request.position)
        output = self.branches[0].inputs.output.info
        batch_size = select_batch_size(output.width * output.height, self._runtime.feature_device)
        tasks = [list(task) for _, task in groupby(missing, key=lambda request: request.position // batch_size)]
        stage = StageProgress(self._progress, stage_name, sum(map(_estimate_cost, tasks)))
        for rows in self._run_tasks(tasks):
            yield from rows
            stage.advance(_estimate_cost([request for request, _ in rows]))

    def _run_tasks(self, tasks: list[Task]) -> Iterator[TaskRows]:
        threads = self._runtime.threads
        loader = FrameLoader(self.branches, self._runtime.models, self._runtime.feature_device, self._load_shared)
        running: set[Future[TaskRows]] = set()
        with threads.limit_library_threads(), closing(loader.iter_tasks(tasks)) as loaded_tasks:
            for task in loaded_tasks:
                running.add(threads.pool.submit(self._run_task, task))
                if len(running) > threads.count:
                    finished, running = wait(running, return_when=FIRST_COMPLETED)
                    yield from (future.result() for future in finished)
            yield from (future.result() for future in running)

    @torch.no_grad()
    def _run_task(self, task: LoadedTask) -> TaskRows:
        device = self._runtime.feature_device
        prefetch_inputs(task, device)
        device_jobs = [job for job in task.jobs if not job.requests[0].extractor.runs_on_host]
        host_jobs = [job for job in task.jobs if job.requests[0].extractor.runs_on_host]
        features: list[Features] = []

        def queue_device_jobs() -> list[Tensor]:
            features.extend(map(run_job, device_jobs))
            return [values for columns in features for values in columns.values()]

        downloads = iter(run_and_download_all(device, queue_device_jobs) if device_jobs else ())
        features = [{name: next(downloads) for name in columns} for columns in features]
        features += map(run_job, host_jobs)
        results: TaskRows = []
        for job, columns in zip([*device_jobs, *host_jobs], features, strict=True):
            rows = job.requests[0].extractor.to_rows({name: values.numpy() for name, values in columns.items()})
            results += zip(job.requests, map(np.ravel, np.split(rows, len(job.requests))), strict=True)
        return self._store_rows(results)

    def _store_rows(self, results: TaskRows) -> TaskRows:
        entries = {self._make_key(request): rows.tobytes() for request, rows in results if request.extractor.is_cached}
        self._cache.put("readings", entries)
        return results

    def _make_key(self, request: Request) -> bytes:
        return make_key(self._runtime_key, self.branches[request.branch].make_feature_key(request))

    def _load_shared(self, branch: Branch, position: int, name: str, compute: Callable[[], bytes]) -> bytes:
        key = make_key(self._runtime_key, branch.make_flow_key(position, name))
        if stored := self._cache.get("flows", key):
            return stored
        value = compute()
        # The flows of a long clip would only evict each other.
        if len(value) * branch.schedule.length < self._cache.max_bytes / 2:
            self._cache.put("flows", {key: value})
        return value


def prefetch_inputs(task: LoadedTask, device: torch.device) -> None:
    """Do a task's host work, and start its uploads, before the device is locked."""
    for image in () if uses_opencv(device) else task.images:
        image.upload_planes()
    for job in task.jobs:
        for prefetch in job.requests[0].extractor.requires:
            for pair in job.batch.pairs:
                prefetch(pair)


def run_job(job: Job) -> Features:
    return job.requests[0].extractor.extract(job.batch)


def _estimate_cost(task: Task) -> float:
    tile_pixels = sum(request.tile.area for request in task if request.tile)
    return len({request.position for request in task}) + tile_pixels / _TILE_PIXELS_PER_PAIR
