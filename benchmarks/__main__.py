"""Run every timing benchmark in docs/benchmarks.md: python -m benchmarks [PART...]"""

import sys
from importlib import import_module

import flickerlab
from tests import footage

PARTS = {
    "start": "speed.benchmark_startup",
    "check": "speed.benchmark_check",
    "length": "speed.benchmark_clip_length",
    "lpips": "speed.benchmark_lpips",
    "metrics": "speed.benchmark_metrics",
    "published": "published.main",
    "raft": "raft.main",
    "mos": "mos_speed.benchmark_speed",
    "networks": "networks.main",
    "fixing": "restore_speed.main",
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - PARTS.keys():
        sys.exit(f"PART must be one of {', '.join(PARTS)}, got {unknown.pop()!r}.")
    flickerlab.check(
        footage.make_scene(3), footage.make_scene(3), cache=False
    )  # Warm-up: load weights and compile kernels.
    for part in sys.argv[1:] or PARTS:
        module, function = PARTS[part].split(".")
        print(f"\n{part}", flush=True)
        getattr(import_module(f"benchmarks.{module}"), function)()
