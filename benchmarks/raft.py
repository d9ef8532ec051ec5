"""Time bidirectional RAFT-large flow over a clip against torchvision's, with seeded random weights."""

import time
from dataclasses import dataclass
from itertools import pairwise

import torch

from benchmarks.timing import get_peak_memory_gb, run_in_subprocess
from tests import footage


@dataclass
class ResourceUsage:
    seconds: float
    peak_gb: float
    """Peak RSS of the process, including libraries."""


@dataclass
class RaftComparison:
    flickerlab: ResourceUsage
    torchvision: ResourceUsage
    """`seconds` is the time of one flow times `flow_count`, because torchvision reuses no work between flows."""
    flow_count: int
    error_pixels: float
    """Mean end-point error between the first flow of each implementation."""

    def __str__(self):
        usage, baseline = self.flickerlab, self.torchvision
        return (
            f"{self.flow_count} flows: ours {usage.seconds:.1f} s, {usage.peak_gb:.2f} GB; "
            f"torchvision {baseline.seconds:.1f} s (one flow, scaled), {baseline.peak_gb:.2f} GB; "
            f"{baseline.seconds / usage.seconds:.1f}x in {usage.peak_gb / baseline.peak_gb:.0%} of the memory; "
            f"the flows differ by {self.error_pixels:.0e} px"
        )


def benchmark_raft(width=1920, frame_count=3):
    clip = footage.load_excerpt("street", frame_count=frame_count, width=width)
    flow_count = 2 * (frame_count - 1)
    (usage, flow), (baseline, expected) = (
        run_in_subprocess(measure, clip)[0] for measure in (_measure_flickerlab, _measure_torchvision)
    )
    baseline.seconds *= flow_count
    return RaftComparison(usage, baseline, flow_count, torch.tensor(flow - expected).norm(dim=0).mean().item())


def make_seeded_raft():
    from torchvision.models.optical_flow import raft_large

    torch.manual_seed(0)
    return raft_large().eval()


@torch.no_grad()
def compute_torchvision_flow(model, first, second):
    return model(first[None] * 2 - 1, second[None] * 2 - 1, num_flow_updates=24)[-1][0]


def iter_bidirectional_flows(raft, frames):
    for first, second in pairwise(map(raft.encode_frame, frames)):
        yield raft.estimate_flow(first, second)
        yield raft.estimate_flow(second, first)


def _measure_flickerlab(clip):
    from flickerlab.networks.raft import Raft

    raft = Raft(make_seeded_raft(), torch.device("cpu"))
    return _measure_usage(lambda frames: _get_first_and_exhaust(iter_bidirectional_flows(raft, frames)), clip)


def _get_first_and_exhaust(flows):
    first = next(flows)
    for _ in flows:
        pass
    return first


def _measure_torchvision(clip):
    model = make_seeded_raft()
    return _measure_usage(lambda frames: compute_torchvision_flow(model, *frames[:2]), clip)


def _measure_usage(function, clip):
    frames = footage.to_tensor(clip)
    function(frames[:2, :, :128, :128])  # Warm-up: both implementations compile kernels on first use.
    start_time = time.perf_counter()
    flow = function(frames)
    return ResourceUsage(time.perf_counter() - start_time, get_peak_memory_gb()), flow.numpy()


def main():
    print("RAFT-large at 1920x1080,", benchmark_raft())
