"""Fine-tunes a x4 upscaler with and without the temporal loss, and compares the two on held-out clips.

    python examples/finetune.py realesr-animevideov3.pth --train a.mp4 b.mp4 --test c.mp4 d.mp4 -o finetune/

The settings are small enough for a CPU. Run the same command again to resume.
"""

import argparse
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from flickerlab import Comparison
from flickerlab.video.dataset import get_clip_name
from flickerlab.video.read import open_clip

SHORT_SIDE_PIXELS = 256
DEGRADATION_OPTIONS = ["--scale", "4", "--blur", "0.5:1", "--noise", "0.02:0.04", "--jpeg", "off", "--codec", "off"]
TRAINING_OPTIONS = [
    "--retrofit",
    "2",
    "--steps",
    "600",
    "--batch",
    "1",
    "--frames",
    "5",
    "--crop",
    "96",
    "--save-every",
    "200",
]
TEMPORAL_LOSS_OPTIONS = ["--temporal-loss", "wlpips", "--vgg-blocks", "2"]
TEMPORAL_WEIGHTS = {"without": 0, "with": 0.12}


def run_flickerlab(*arguments):
    command = ["flickerlab", *map(str, arguments)]
    print("$", shlex.join(command), flush=True)
    if status := subprocess.run([sys.executable, "-m", *command]).returncode:
        sys.exit(status)


def save_excerpts(paths, directory, count, length):
    """Save `count` evenly spaced excerpts of `length` frames. Downscaling speeds up decoding and hides artefacts."""
    for clip_index, path in enumerate(paths):
        clip = open_clip(path)
        stride = max(length, (clip.expected_frames or 0) // count)
        scale = min(1, SHORT_SIDE_PIXELS / min(clip.info.width, clip.info.height))
        size = [int(side * scale) // 4 * 4 for side in (clip.info.width, clip.info.height)]
        indices = [stride * excerpt + frame for excerpt in range(count) for frame in range(length)]
        for index, frame in zip(indices, clip.iter_frames(indices), strict=False):
            excerpt = directory / f"{clip_index}-{get_clip_name(path)}-{index // stride * stride}"
            excerpt.mkdir(parents=True, exist_ok=True)
            pixels = np.rint(255 * frame.read_downscaled(*size)).astype(np.uint8)
            Image.fromarray(pixels).save(excerpt / f"{index:06}.png", compress_level=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="any x4 upscaler that spandrel loads")
    parser.add_argument("--train", type=Path, nargs="+", required=True, metavar="CLIP")
    parser.add_argument("--test", type=Path, nargs="+", required=True, metavar="CLIP")
    parser.add_argument("-o", "--out", type=Path, required=True, metavar="DIR")
    arguments = parser.parse_args()
    if {path.resolve() for path in arguments.train} & {path.resolve() for path in arguments.test}:
        parser.error("--train and --test must not share a clip")
    output_directory = arguments.out.absolute()

    save_excerpts(arguments.train, output_directory / "clean", count=12, length=8)
    save_excerpts(arguments.test, output_directory / "truth", count=1, length=12)
    names = sorted(path.name for path in (output_directory / "truth").iterdir())
    for seed, name in enumerate(names):
        options = *DEGRADATION_OPTIONS, "--seed", seed, "--frame-rate", 25
        run_flickerlab(
            "degrade", output_directory / "truth" / name, "-o", output_directory / "input" / f"{name}.mkv", *options
        )

    models = {"pretrained": arguments.model}
    for run, weight in TEMPORAL_WEIGHTS.items():
        options = *DEGRADATION_OPTIONS, *TRAINING_OPTIONS, *TEMPORAL_LOSS_OPTIONS, "--temporal-weight", weight
        run_flickerlab(
            "train",
            output_directory / "clean",
            "-o",
            output_directory / "runs" / run,
            "--model",
            arguments.model,
            *options,
        )
        models[run] = output_directory / "runs" / run / "model.safetensors"

    for run, model in models.items():
        for name in names:
            run_flickerlab(
                "restore",
                output_directory / "input" / f"{name}.mkv",
                "--model",
                model,
                "-o",
                output_directory / run / f"{name}.mkv",
            )
    input_options = "--reference", output_directory / "truth", "--source", output_directory / "input"
    metrics = "--metrics", "wlpips_added,detail,psnr"
    run_flickerlab(
        "compare",
        *(f"{run}={output_directory / run}" for run in models),
        *input_options,
        *metrics,
        "-o",
        output_directory / "table",
    )

    scores = {
        run: Comparison.load(output_directory / "table" / "comparison.json").method(run).metrics
        for run in TEMPORAL_WEIGHTS
    }
    flicker, detail = (
        scores["with"][name].value / scores["without"][name].value for name in ("wlpips_added", "detail")
    )
    print(f"With the temporal loss, wlpips_added is {flicker:.0%} and detail {detail:.0%} of the baseline run.")


if __name__ == "__main__":
    main()
