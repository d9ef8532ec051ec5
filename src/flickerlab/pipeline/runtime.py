"""What one process needs to extract features: the device, the models, the threads and the cache."""

import hashlib
import os
import platform
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib.metadata import version
from pathlib import Path

import cv2
import torch

from flickerlab.features.batch import Models
from flickerlab.flow.dis import Dis
from flickerlab.flow.estimator import Estimator
from flickerlab.networks.alexnet import AlexLpips
from flickerlab.networks.device import select_device, select_feature_device
from flickerlab.networks.i3d import I3d
from flickerlab.networks.lpips import Lpips
from flickerlab.networks.weights import WEIGHTS_DIRECTORY_VARIABLE
from flickerlab.pipeline.cache import Cache
from flickerlab.pipeline.threads import ThreadBudget
from flickerlab.results.result import InputInfo
from flickerlab.video.limits import MAX_SIDE


@dataclass(frozen=True)
class RuntimeConfig:
    """The part of a run's configuration that a worker needs."""

    models: tuple[str, ...] = ()
    flow: str = "dis"
    crop_border: int = 0
    device: str = "auto"
    cache: bool = True


class Runtime:
    def __init__(
        self, config: RuntimeConfig, output: InputInfo, frame_count: int | None, worker_count: int = 1
    ) -> None:
        """`worker_count` runtimes share this machine. Missing weights raise here."""
        self.config, device = config, select_device(config.device)
        self.feature_device = select_feature_device(device)
        self.threads = ThreadBudget(output, frame_count, worker_count)
        self.models = _make_models(config, device)
        self.model_protocols = {name: getattr(self.models, name)().protocol for name in config.models}
        hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
        self.provenance = {**get_library_versions(), "device": f"{device.type} ({hardware})"}
        self.cache_identity = (hash_source_code(), self.provenance, config.flow, config.crop_border)
        """Everything besides the clips that determines a feature row."""
        self.cache = Cache.open() if config.cache else Cache(None)

    def close(self) -> None:
        self.threads.pool.shutdown(cancel_futures=True)
        self.cache.close()


@cache
def get_library_versions() -> dict[str, str]:
    packages = {name: version(name) for name in ("flickerlab", "torch", "numpy", "av", "numba")}
    return {**packages, "opencv": cv2.__version__, "python": platform.python_version()}


@cache
def hash_source_code() -> str:
    """Cached features are never reused by other code, even under the same version number."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def _make_models(config: RuntimeConfig, device: torch.device) -> Models:
    def make_published_getter(name: str, updates: int) -> Callable[[], Estimator]:
        """A published protocol solves at any size, with the small model if that was requested."""
        model = config.flow if config.flow == "raft-small" else name
        return cache(lambda: _load_raft(model, device, max_pixels=MAX_SIDE**2, updates=updates))

    return Models(
        flow=cache(lambda: Dis() if config.flow == "dis" else _load_raft(config.flow, device)),
        lpips=cache(lambda: _load_lpips(device, os.environ.get(WEIGHTS_DIRECTORY_VARIABLE))),
        alex=cache(lambda: AlexLpips(device)),
        i3d=cache(lambda: I3d.load(device)),
        classic_flow=make_published_getter("raft", 24),
        stablevsr_flow=make_published_getter("raft", 12),
        evalcrafter_flow=make_published_getter("raft-things", 20),
        crop_border=config.crop_border,
    )


def _load_raft(name: str, device: torch.device, **options: int) -> Estimator:
    from flickerlab.flow.raft import RaftFlow  # torchvision takes over a second to import.

    return RaftFlow(name, device, **options)


@lru_cache(maxsize=1)
def _load_lpips(device: torch.device, weights_directory: str | None) -> Lpips:
    """Cached between calls, for programs that check many clips."""
    return Lpips.load(device)
