"""Check a complete film, and report its cuts, peak memory and resumption after SIGKILL: python -m benchmarks.film"""

import os
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.command import EXECUTABLE_PATH, run_flickerlab
from flickerlab.video.read import open_clip
from tests import footage


def main():
    film = footage.DATA_DIRECTORY / footage.CLIP_PATHS["tears"]
    with tempfile.TemporaryDirectory() as directory:
        os.environ["FLICKERLAB_CACHE"] = directory
        output = footage.save_clip(
            Path(directory) / "film.mp4", (frame.read_rgb() for frame in open_clip(film).iter_frames()), 18, 24
        )
        arguments = "check", output, "--reference", film
        full_run = run_flickerlab(*arguments, "--no-cache")
        shots = full_run.result["shots"]
        print(f"whole: {full_run}, {full_run.peak_gb:.2f} GB\ncuts: {[shot['first_frame'] for shot in shots[1:]]}")
        print("not passed:", [shot["reason"] for shot in shots if shot["status"] != "pass"])
        print("added events:", [event for event in full_run.result["events"] if event["origin"] == "added"], flush=True)
        partial_run = run_flickerlab(*arguments, "--no-cache", "--frames", f":{shots[-1]['last_frame'] // 10}")
        print(f"first tenth: {partial_run}, {partial_run.peak_gb:.2f} GB", flush=True)

        with subprocess.Popen(
            [EXECUTABLE_PATH, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        ) as process:
            time.sleep(full_run.seconds / 2)
            process.kill()
        resumed = run_flickerlab(*arguments)
        print(f"killed halfway and resumed: {resumed}; identical: {resumed.result == full_run.result}")


if __name__ == "__main__":
    main()
