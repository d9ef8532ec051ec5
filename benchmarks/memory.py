"""Measure peak memory at 4K, on a short clip and on one ten times longer: python -m benchmarks.memory"""

import tempfile
from pathlib import Path

from benchmarks.command import run_flickerlab
from flickerlab.video.read import open_clip
from tests import footage

SHORT_FRAME_COUNT = 24
"""Enough frames to fill VMAF's frame buffer."""


def main():
    reference = footage.DATA_DIRECTORY / footage.CLIP_PATHS["bbb"]
    with tempfile.TemporaryDirectory() as directory:
        images = (frame.read_rgb() for frame in open_clip(reference).iter_frames(range(10 * SHORT_FRAME_COUNT)))
        output = footage.save_clip(Path(directory) / "output.mp4", images, 18)
        for flow, frame_count in (("dis", SHORT_FRAME_COUNT), ("dis", 10 * SHORT_FRAME_COUNT), ("raft-small", 4)):
            options = "--flow", flow, "--frames", f":{frame_count}", "--no-cache"
            outcome = run_flickerlab("check", output, "--reference", reference, *options)
            print(f"4K, {frame_count} frames, {flow}: {outcome.peak_gb:.2f} GB; {outcome}", flush=True)


if __name__ == "__main__":
    main()
