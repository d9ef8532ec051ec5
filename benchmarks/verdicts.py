"""Report verdicts on acceptable and defective outputs of real footage: python -m benchmarks.verdicts [CLIP...]"""

import sys
import tempfile
from pathlib import Path

from benchmarks.command import run_flickerlab
from tests import footage

START_FRAMES = {
    "blackswan": 25,
    "dog": 150,
    "ferris": 35,
    "street": 30,
    "old_film": 60,
    "tears": 165,
    "panel": 2,
    "bbb": 400,
    "walk": 0,
}
SANITY_CHECK_CLIPS = ("blackswan", "ferris", "walk")
FRAME_COUNT = 12
MODEL_CROP_SIZE = (960, 544)


def iter_cases(name, directory):
    """Yield `(label, space-separated expected verdicts, arguments of check)`."""

    def save_case(label, clip, crf=None):
        return footage.save_clip(directory / f"{name}-{label}.mkv", clip, crf)

    uncropped = footage.load_excerpt(name, START_FRAMES[name], FRAME_COUNT)
    yield (
        "re-encoded at CRF 18",
        "pass inconclusive",
        (save_case("crf", uncropped, 18), "--reference", save_case("whole", uncropped)),
    )
    truth = footage.load_excerpt(name, START_FRAMES[name], FRAME_COUNT, crop=MODEL_CROP_SIZE)
    small = footage.scale_clip(truth, 0.25)
    noisy = footage.add_noise(small)
    reference, source, noisy_source = save_case("truth", truth), save_case("small", small), save_case("noisy", noisy)
    shimmering = save_case("boiling", footage.run_real_esrgan(noisy))
    yield "truth, against its source", "pass", (reference, "--source", source)
    yield "truth, against a noisy source", "pass", (reference, "--source", noisy_source)
    yield "boiling, against the reference", "fail", (shimmering, "--reference", reference)
    yield "boiling, against its source", "fail", (shimmering, "--source", noisy_source)
    if name not in SANITY_CHECK_CLIPS:
        return
    for label, clip in (
        ("frozen", footage.freeze_clip(truth)),
        ("black", truth * 0),
        ("blurred", footage.blur_clip(truth, 8)),
    ):
        yield label, "fail", (save_case(label, clip, 18), "--reference", reference)


def main():
    with tempfile.TemporaryDirectory() as directory:
        for name in sys.argv[1:] or START_FRAMES:
            for label, expected_verdicts, arguments in iter_cases(name, Path(directory)):
                outcome = run_flickerlab("check", *arguments)
                mark = "ok   " if outcome.result and outcome.result["verdict"] in expected_verdicts.split() else "WRONG"
                print(f"{mark} {name:10} {label:31} {outcome}", flush=True)


if __name__ == "__main__":
    main()
