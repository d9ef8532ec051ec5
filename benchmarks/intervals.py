"""Measure how often the sampled confidence interval contains the exhaustive value: python -m benchmarks.intervals

Per-tile features are cached, so 100 seeds cost about as much as scoring every tile once.
"""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np

import flickerlab
from tests import footage

METRICS = ("wlpips", "wlpips_floor", "wlpips_added")
START_FRAMES = {"blackswan": 0, "dog": 100, "tears": 230}
SEED_COUNT = 100


def main():
    with tempfile.TemporaryDirectory() as directory:
        os.environ["FLICKERLAB_CACHE"] = directory
        for name in sys.argv[1:] or START_FRAMES:
            truth = footage.load_excerpt(name, START_FRAMES[name], 50, crop=(848, 480))
            upscaled = footage.run_real_esrgan(footage.add_noise(footage.scale_clip(truth, 0.25), 0.005))
            clips = [
                footage.save_clip(Path(directory) / f"{role}.mkv", clip) for role, clip in enumerate((upscaled, truth))
            ]
            exact = flickerlab.measure(*clips, metrics=METRICS, exhaustive=True).metrics
            sampled = [flickerlab.measure(*clips, metrics=METRICS, seed=seed).metrics for seed in range(SEED_COUNT)]
            for metric in METRICS:
                low, high = np.array([metrics[metric].interval for metrics in sampled]).T
                value = exact[metric].value
                print(
                    f"{name:10} {metric:13} {value:.4f}: inside for {np.mean((low <= value) & (value <= high)):.0%} "
                    f"of seeds; half-width {np.median(high - low) / 2:.4f}, at most {np.max(high - low) / 2:.4f}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
