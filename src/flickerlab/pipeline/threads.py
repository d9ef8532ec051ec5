"""Divides a machine's cores among the frames that are scored concurrently."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import cv2
import torch

from flickerlab.ops.image import Sized, get_bounds
from flickerlab.pipeline.memory import get_memory_limit

_BYTES_PER_THREAD, _BYTES_PER_PIXEL = 350e6, 60
"""VGG's buffers, and a pair's planes."""
_MEMORY_FRACTION = 0.4
_MAX_THREADS = 16
"""More threads only wait for the GIL; `workers` scales further."""


class ThreadBudget:
    """One thread for each frame, as far as memory allows. Cores left over go to the libraries' own threads."""

    def __init__(self, frame: Sized, frame_count: int | None, worker_count: int = 1) -> None:
        cores = max(1, cv2.getNumberOfCPUs() // worker_count)  # It honours affinity and container quotas.
        max_by_memory = (
            _MEMORY_FRACTION
            * get_memory_limit()
            / worker_count
            / (_BYTES_PER_THREAD + _BYTES_PER_PIXEL * get_bounds(frame).area)
        )
        self.count = max(1, min(cores, _MAX_THREADS, int(max_by_memory), frame_count or cores))
        self.cores_per_thread = cores // self.count
        # The same threads serve every pass, since each new one would keep its own heap of freed memory.
        self.pool = ThreadPoolExecutor(self.count)

    def map_items[T, R](self, function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        return self.pool.map(function, items, buffersize=self.count)

    @contextmanager
    def limit_library_threads(self) -> Iterator[None]:
        previous = torch.get_num_threads(), cv2.getNumThreads()
        torch.set_num_threads(self.cores_per_thread)
        cv2.setNumThreads(self.cores_per_thread)
        try:
            yield
        finally:
            torch.set_num_threads(previous[0])
            cv2.setNumThreads(previous[1])
