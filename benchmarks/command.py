"""Run the installed `flickerlab` executable in a subprocess, and record its wall time and peak memory."""

import json
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks.timing import get_peak_memory_gb

EXECUTABLE_PATH = Path(sys.executable).with_name("flickerlab")


@dataclass
class CommandResult:
    status: int
    result: dict | None
    errors: str
    seconds: float
    peak_gb: float

    def get_metric_value(self, metric):
        return self.result["metrics"][metric]["value"]

    def __str__(self):
        if self.result is None:
            return f"exit {self.status}: {' '.join(self.errors.split())}"
        checks = [check for check in self.result["checks"] if check["status"] in ("fail", "inconclusive")]
        values = (
            f"{name} {self.get_metric_value(name):.3f}"
            for name in ("wlpips_added", "coverage")
            if self.get_metric_value(name) is not None
        )
        problems = (f"{check['name']}: {check['status']}" for check in checks)
        return f"{self.result['verdict']:12} {', '.join([*values, *problems])} ({self.seconds:.0f} s)"


def run_flickerlab(*arguments):
    start_time = time.perf_counter()
    with tempfile.TemporaryFile("w+") as stderr, tempfile.TemporaryFile("w+") as stdout:
        process = subprocess.Popen([EXECUTABLE_PATH, *map(str, arguments), "--json", "-"], stdout=stdout, stderr=stderr)
        peak = 0.0
        while process.poll() is None:
            peak = max(peak, get_peak_memory_gb(process.pid))
            time.sleep(0.02)
        seconds = time.perf_counter() - start_time
        stderr.seek(0), stdout.seek(0)
        return CommandResult(process.returncode, json.loads(stdout.read() or "null"), stderr.read(), seconds, peak)
