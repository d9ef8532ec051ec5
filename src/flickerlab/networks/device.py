"""Selects the device, shares it between threads, and transfers tensors without stalling it."""

import importlib.util
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from flickerlab.errors import UsageError

_ACCELERATOR = threading.RLock()


def select_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    present = ["cpu"] + ["mps"] * torch.backends.mps.is_available()
    if torch.cuda.is_available():
        present += ["cuda", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if name not in present:
        raise UsageError(f"`device=` must be one of auto, {', '.join(present)} on this machine, got {name!r}.")
    return torch.device(name)


def select_feature_device(device: torch.device) -> torch.device:
    """Return where features are extracted when the networks run on `device`. MPS has no float64."""
    return torch.device("cpu") if device.type == "mps" else device


@contextmanager
def lock_device(device: torch.device) -> Iterator[None]:
    """Give one thread at a time the accelerator, in full float32: cuDNN would otherwise round to TF32."""
    with ExitStack() as stack:
        if device.type != "cpu":
            stack.enter_context(_ACCELERATOR)
            _configure_exact_cudnn(stack)
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))  # Triton launches on the current one.
            stack.enter_context(torch.autocast("cuda", enabled=False))
        yield


def _configure_exact_cudnn(stack: ExitStack) -> None:
    """Select deterministic IEEE float32 until `stack` closes. `cudnn.flags` raises once `fp32_precision` is set."""
    cudnn = torch.backends.cudnn
    for name, value in (("enabled", True), ("benchmark", False), ("deterministic", True)):
        stack.callback(setattr, cudnn, name, getattr(cudnn, name))
        setattr(cudnn, name, value)
    # The parent comes first, so that a child is changed only if the caller has set it explicitly.
    backends: tuple[Any, ...] = cudnn, cudnn.conv, torch.backends.cuda.matmul  # type: ignore[attr-defined]
    for backend in backends:
        if backend.fp32_precision != "ieee":
            stack.callback(_restore_precision, backend, backend.fp32_precision)
            backend.fp32_precision = "ieee"


def _restore_precision(backend: Any, precision: str) -> None:
    """The getter returns the inherited value, so inheritance is restored wherever it gives `precision`."""
    backend.fp32_precision = "none"
    if backend.fp32_precision != precision:
        backend.fp32_precision = precision


def upload_tensor(values: Tensor, device: torch.device) -> Tensor:
    """Copy to `device`, through pinned memory for CUDA: a plain copy would wait for all queued work."""
    if device.type != "cuda" or not values.is_cpu:
        return values.to(device)
    return torch.empty_like(values, pin_memory=True).copy_(values).to(device, non_blocking=True)


def run_and_download(device: torch.device, queue: Callable[[], Tensor]) -> Tensor:
    """Return the result of `queue` on the CPU."""
    return run_and_download_all(device, lambda: [queue()])[0]


def run_and_download_all(device: torch.device, queue: Callable[[], Sequence[Tensor]]) -> list[Tensor]:
    """Run `queue` under the device lock, and wait once for all its results. Other threads can queue meanwhile."""
    with lock_device(device):
        if device.type != "cuda":
            return [result.cpu() for result in queue()]
        results = [result.to("cpu", non_blocking=True) for result in queue()]
        downloaded = torch.cuda.Event(blocking=True)  # Waiting for it spins no core.
        downloaded.record()
    downloaded.synchronize()
    return [result.clone() for result in results]  # Pinned memory is scarce, and a result may be retained.


def has_triton(device: torch.device) -> bool:
    return device.type == "cuda" and importlib.util.find_spec("triton") is not None


@torch.inference_mode()
def select_validated_backend[T](
    name: str,
    make: Callable[[], T],
    plain: T,
    trial: Callable[[T], Sequence[Tensor]],
    device: torch.device,
    tolerance: float,
) -> T:
    """Return `make()` if its `trial` runs on `device` and is within `tolerance` of `plain`'s, or else `plain`."""
    with lock_device(device):
        expected = trial(plain)
        try:
            fast = make()
            error = torch.stack([(a - b).abs().max() for a, b in zip(trial(fast), expected, strict=True)]).max().item()
            if error <= tolerance:
                return fast
            problem = f"it is off by {error:.2g} on a test image"
        except torch.OutOfMemoryError:
            raise  # No score may depend on free memory.
        except Exception as failure:  # Triton needs a C compiler and a recent GPU, and has no one error for their lack.
            problem = f"{type(failure).__name__}: {failure}"
    warnings.warn(f"{name} is not used on {device} ({problem}). A slower implementation is used.", stacklevel=1)
    return plain
