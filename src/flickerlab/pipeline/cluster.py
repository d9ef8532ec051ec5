"""Runs functions on Dask workers: new ones on this machine, or those of a scheduler."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from flickerlab.errors import FlickerlabError, UsageError
from flickerlab.pipeline.runtime import get_library_versions, hash_source_code

T = TypeVar("T")
_CONNECT_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class WorkerContext:
    """Execution context of a Dask task."""

    worker_count: int
    """The number of tasks that run on this host at once."""
    rank: int | None
    """In a local cluster, or None in any other."""

    def select_device(self, requested: str) -> str:
        """Each worker of a local cluster takes its own GPU."""
        if self.rank is not None and requested in ("auto", "cuda") and torch.cuda.is_available():
            return f"cuda:{self.rank % torch.cuda.device_count()}"
        return requested


class Cluster:
    def __init__(self, client: Any, is_local: bool) -> None:
        self._client, self._is_local = client, is_local

    @property
    def size(self) -> int:
        return max(1, sum(self._client.nthreads().values()))

    def map_tasks(
        self, function: Callable[[Any, Any, WorkerContext], T], common: Any, parts: Sequence[Any]
    ) -> Iterator[tuple[int, T]]:
        """Yield each part's index and `function(common, part, context)` as they finish. Lost parts are rerun."""
        import distributed

        hosts: Counter[str] = Counter()
        for worker in self._client.scheduler_info(n_workers=-1)["workers"].values():
            hosts[worker["host"]] += worker["nthreads"]
        # As a task and not as scattered data, which would be lost with its worker.
        shared = self._client.submit(_SharedArgument, common, _describe_software(), pure=False)
        futures = {
            self._client.submit(
                _run_on_worker, function, shared, part, hosts, self._is_local, pure=False, priority=-number
            ): number
            for number, part in enumerate(parts)
        }
        try:
            for future in distributed.as_completed(futures, loop=self._client.loop):
                yield futures[future], future.result()
        except (distributed.KilledWorker, distributed.client.FutureCancelledError) as error:
            raise FlickerlabError(f"The cluster could not finish; its workers may lack memory. {error}") from error
        finally:
            self._client.cancel([shared, *futures])


@contextmanager
def open_cluster(workers: int | None, scheduler: Any) -> Iterator[Cluster | None]:
    """`scheduler` is an address, a `distributed.Client` or an open cluster. With neither there is none."""
    if workers is None and isinstance(scheduler, Cluster | None):
        yield scheduler
        return
    try:
        import dask
        import distributed
    except ImportError:
        raise UsageError("`workers=` and `scheduler=` need Dask: install flickerlab with its [dask] extra.") from None
    with ExitStack() as stack:
        if workers is not None:
            pages: dict[str, list[str]] = {f"distributed.{role}.http.routes": [] for role in ("scheduler", "worker")}
            stack.enter_context(dask.config.set(pages))
            # Workers run what they are sent, so other users of this machine are kept out by one-off TLS keys.
            scheduler = stack.enter_context(
                distributed.LocalCluster(
                    n_workers=workers,
                    threads_per_worker=1,
                    host="127.0.0.1",
                    security=True,
                    dashboard_address=None,
                    scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
                    memory_limit=None,
                    silence_logs=logging.CRITICAL,
                )
            )
        try:
            if not isinstance(client := scheduler, distributed.Client):
                client = stack.enter_context(distributed.Client(scheduler, set_as_default=False))
            client.wait_for_workers(1, _CONNECT_TIMEOUT_SECONDS)
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            raise UsageError(f"No worker answers at the scheduler {scheduler}: {error}") from error
        yield Cluster(client, is_local=workers is not None)


@dataclass(frozen=True)
class _SharedArgument:
    value: Any
    software: dict[str, str]


def _describe_software() -> dict[str, str]:
    return {**get_library_versions(), "flickerlab's code": hash_source_code()}


def require_equal_environment(expected: Mapping[str, object], actual: Mapping[str, object]) -> None:
    if different := [name for name, value in expected.items() if actual.get(name) != value]:
        raise UsageError(
            f"A worker differs from this machine in {', '.join(different)}, so its numbers could too. "
            "Install the same versions on both, and give a `device=` that both have."
        )


def _run_on_worker[T](
    function: Callable[[Any, Any, WorkerContext], T],
    shared: _SharedArgument,
    part: Any,
    hosts: Counter[str],
    is_local: bool,
) -> T:
    import distributed

    require_equal_environment(shared.software, _describe_software())
    worker = distributed.get_worker()
    return function(shared.value, part, WorkerContext(max(1, hosts[worker.ip]), int(worker.name) if is_local else None))
