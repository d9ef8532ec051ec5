import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path


def time_call(function, *arguments, **options):
    """Return `(wall time in seconds, return value)` of `function`."""
    start_time = time.perf_counter()
    value = function(*arguments, **options)
    return time.perf_counter() - start_time, value


def run_in_subprocess(function, *arguments):
    """Call `function` in a spawned process, and return `(return value, peak RSS in GB)`."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_call_with_peak_memory, function, *arguments).result()


def get_peak_memory_gb(process="self"):
    """Read VmHWM, which, unlike `ru_maxrss`, is not inherited from the parent process."""
    lines = Path(f"/proc/{process}/status").read_text().splitlines()
    return next((int(line.split()[1]) / 1e6 for line in lines if line.startswith("VmHWM")), 0.0)


def _call_with_peak_memory(function, *arguments):
    return function(*arguments), get_peak_memory_gb()
