"""Time the opinion model's feature extraction against a baseline, and measure memory: python -m benchmarks.mos_speed"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import mos_baseline
from flickerlab.opinion.tig.features import ClipFeatureExtractor
from flickerlab.opinion.tig.manifest import open_item
from flickerlab.video.read import open_clip
from tests import footage

PARTS = ("complexity", "fine", "coarse", "magnitudes")
_EXTRACTION_SCRIPT = f"""
import sys
from flickerlab.opinion.tig.features import ClipFeatureExtractor
from flickerlab.opinion.tig.manifest import open_item
list(ClipFeatureExtractor({PARTS}, device="cpu", cache=False).extract([open_item(*sys.argv[1:])]))
"""


def _make_clips(directory, name, frame_count, candidate_count=1, **shape):
    truth = footage.load_excerpt(name, 0, frame_count, **shape)
    outputs = [
        footage.save_clip(directory / f"{n}.mp4", footage.add_noise(truth, seed=n), 18) for n in range(candidate_count)
    ]
    return outputs, footage.save_clip(directory / "reference.mp4", truth, 12)


def _extract_with_flickerlab(outputs, reference):
    """Extract with flickerlab, starting from an empty cache."""
    with tempfile.TemporaryDirectory() as cache:
        os.environ["FLICKERLAB_CACHE"] = cache
        return list(
            ClipFeatureExtractor(PARTS, device="cpu").extract([open_item(output, reference) for output in outputs])
        )


def _extract_with_baseline(outputs, reference):
    def decode_clip(path):
        return np.stack([255 * frame.read_rgb() for frame in open_clip(path).iter_frames()])

    return [mos_baseline.extract_features(decode_clip(output), decode_clip(reference)) for output in outputs]


def _time_extraction(extract, *clips):
    wall, cpu = time.perf_counter(), time.process_time()
    return extract(*clips), time.perf_counter() - wall, time.process_time() - cpu


def benchmark_speed(cases=(("blackswan", 17, 1), ("blackswan", 9, 3), ("street", 9, 1))):
    """Both implementations start from files, with networks loaded. Only flickerlab also hashes and aligns the clips."""
    for name, frame_count, candidate_count in cases:
        with tempfile.TemporaryDirectory() as directory:
            for extract in (_extract_with_flickerlab, _extract_with_baseline):
                extract(*_make_clips(Path(directory), name, 2))
            clips = _make_clips(Path(directory), name, frame_count, candidate_count)
            (actual, wall, cpu), (expected, baseline_wall, baseline_cpu) = (
                _time_extraction(_extract_with_flickerlab, *clips),
                _time_extraction(_extract_with_baseline, *clips),
            )
        relative_error = max(
            np.abs(a[part] - b[part]).mean() / np.abs(b[part]).mean()
            for a, b in zip(actual, expected, strict=True)
            for part in PARTS
        )
        print(
            f"{name}, {candidate_count} x {frame_count} frames: {wall:.1f} s against {baseline_wall:.1f} s, "
            f"{baseline_wall / wall:.2f}x ({baseline_cpu / cpu:.2f}x in CPU time); "
            f"relative feature error {relative_error:.1e}",
            flush=True,
        )


def benchmark_memory(lengths=(12, 120)):
    for frame_count in lengths:
        with tempfile.TemporaryDirectory() as directory:
            (output,), reference = _make_clips(Path(directory), "dog", frame_count, width=640)
            process = subprocess.Popen([sys.executable, "-c", _EXTRACTION_SCRIPT, output, reference])
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode = os.waitstatus_to_exitcode(status)
        assert process.returncode == 0
        feature_mb = (frame_count - 1) * 5639 * 4 / 1e6
        print(f"360p, {frame_count} frames: peak {usage.ru_maxrss / 1e3:.0f} MB, with {feature_mb:.1f} MB of features")


if __name__ == "__main__":
    benchmark_memory()  # Runs first, because a child's ru_maxrss starts from its parent's RSS.
    benchmark_speed()
