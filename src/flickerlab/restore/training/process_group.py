"""The processes of a training run: a single process, or those started by torchrun."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import distributed, nn

from flickerlab.networks.device import select_device


@dataclass(frozen=True)
class ProcessGroup:
    rank: int
    size: int
    device: torch.device

    def gather_values[Value](self, value: Value) -> list[Value]:
        """Return the `value` of every process, in rank order."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    def broadcast_value[Value](self, value: Value) -> Value:
        """Return the `value` of rank 0."""
        values = [value]
        if self.size > 1:
            distributed.broadcast_object_list(values)
        return values[0]

    def wrap_model(self, model: nn.Module) -> nn.Module:
        # find_unused_parameters also fixes the gradient reduction order, which bit-exact resumption requires.
        return nn.parallel.DistributedDataParallel(model, find_unused_parameters=True) if self.size > 1 else model


@contextmanager
def join_process_group(device_name: str) -> Iterator[ProcessGroup]:
    device = select_device(device_name)
    with ExitStack() as stack:
        if "LOCAL_RANK" in os.environ and device == torch.device("cuda"):
            device = select_device(f"cuda:{os.environ['LOCAL_RANK']}")
            stack.enter_context(torch.cuda.device(device))
        if "LOCAL_RANK" in os.environ and not distributed.is_initialized():
            distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
            stack.callback(distributed.destroy_process_group)
        is_distributed = distributed.is_available() and distributed.is_initialized()
        yield (
            ProcessGroup(distributed.get_rank(), distributed.get_world_size(), device)
            if is_distributed
            else ProcessGroup(0, 1, device)
        )
