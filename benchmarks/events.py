"""Measure detection rates on real footage: python -m benchmarks.events [patch] [patch-4k] [kinds] [clean]

The environment variable EVENTS_SEED seeds the injected defects.
"""

import os
import sys
import tempfile
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path

import cv2
import numpy as np
from scipy.stats import mannwhitneyu

import flickerlab
from flickerlab.api import synthetic
from flickerlab.ops.image import resize_image
from flickerlab.results.result import EVENT_KINDS
from flickerlab.video.read import open_clip
from tests import footage

# docs/benchmarks.md lists which of these start frames were used for tuning.
PATCH_STARTS = {
    "ferris": (44, 52), "old_film": (50, 80), "panel": (0, 9), "bbb": (250, 500), "walk": (0, 4),
    "dog": (150, 240), "street": (45,), "tears": (240, 1060),
}  # fmt: skip
CLIPS_AT_4K = ("ferris", "old_film", "panel", "bbb", "walk", "dog")
LONG_STARTS = {"blackswan": 6, "ferris": 16, "old_film": 50, "bbb": 300, "dog": 200, "street": 10, "tears": 240}
SEED = int(os.environ.get("EVENTS_SEED", "0"))


def measure_events(output, **anchor):
    return flickerlab.measure(output, **anchor, metrics=EVENT_KINDS)


def make_upscaled_clip(name, start, frame_count, size):
    """Return Real-ESRGAN's output and a dict of its reference and source, resized to cover `size`, then cropped."""
    info = open_clip(footage.DATA_DIRECTORY / footage.CLIP_PATHS[name]).info
    width = -(-info.width * max(size[0] / info.width, size[1] / info.height) // 8) * 8
    truth = footage.load_excerpt(name, start, frame_count, width=int(width), crop=size)
    source = footage.scale_clip(truth, 0.25)
    return footage.run_real_esrgan(source), {"reference": truth, "source": source}


def compute_auc(positives, negatives):
    return mannwhitneyu(positives, negatives).statistic / len(positives) / len(negatives)


def benchmark_local_flicker(size, starts, frame_count, trial_count, with_baselines):
    rng = np.random.default_rng(SEED)
    scores, is_top_event, baseline_scores = defaultdict(list), defaultdict(list), defaultdict(list)
    for name, start_frames in starts.items():
        for start in start_frames:
            output, anchors = make_upscaled_clip(name, start, frame_count, size)
            for amplitude_levels in (0, 8, 16):
                for trial in range(trial_count if amplitude_levels else 1):
                    injected = synthetic.inject_local_flicker(output, amplitude_levels, rng)
                    for role, anchor in anchors.items():
                        result = measure_events(injected.clip, **{role: anchor})
                        scores[role, amplitude_levels].append(result.metrics["local_flicker"].value)
                        is_top_event[role, amplitude_levels].append(any(map(injected.is_found_by, result.events[:1])))
                        if amplitude_levels and not is_top_event[role, amplitude_levels][-1]:
                            print(f"  missed: {name} {start}, ±{amplitude_levels}, {role}, {injected.box}", flush=True)
                    if with_baselines and start == start_frames[0] and not trial:
                        from benchmarks import peers

                        flickerlab_scores = {"flickerlab": scores["reference", amplitude_levels][-1]}
                        for tool, score in (
                            flickerlab_scores | peers.compute_baseline_scores(injected.clip, anchors["reference"])
                        ).items():
                            baseline_scores[tool, amplitude_levels].append(score)
    for (role, amplitude_levels), values in scores.items():
        if amplitude_levels:
            auc, top_fraction = compute_auc(values, scores[role, 0]), np.mean(is_top_event[role, amplitude_levels])
            print(f"{size} ±{amplitude_levels} {role}: AUC {auc:.3f}, top event in {top_fraction:.1%} of {len(values)}")
        else:
            print(f"{size} no patch, {role}: an event in {sum(value >= 1 for value in values)} of {len(values)}")
    for (tool, amplitude_levels), values in baseline_scores.items():
        if amplitude_levels:
            auc = compute_auc(values, baseline_scores[tool, 0])
            print(f"first trial of each clip, ±{amplitude_levels}, {tool}: AUC {auc:.2f}")


def benchmark_event_kinds():
    injections = [
        (synthetic.inject_luminance_flicker, 2, 14),
        (synthetic.inject_freeze, 5, 14),
        (synthetic.inject_cut_bleed, 30, 14),
    ]
    injections += [(synthetic.inject_drift, 5, 44), (synthetic.inject_seam, 2, 44)]
    rng, detections = np.random.default_rng(SEED), defaultdict(list)
    for name, start in LONG_STARTS.items():
        output, anchors = make_upscaled_clip(name, start, 44, (640, 360))
        for injection, strength, length in injections:
            prepare_clip = synthetic.insert_cut if injection is synthetic.inject_cut_bleed else np.asarray
            for trial in range(3):
                frames = slice(first := trial * (44 - length) // 2, first + length)
                injected = injection(prepare_clip(output[frames]), strength, rng)
                for role, anchor in anchors.items():
                    events = measure_events(injected.clip, **{role: prepare_clip(anchor[frames])}).events
                    detections[injected.kind].append(any(map(injected.is_found_by, events)))
                    if not detections[injected.kind][-1]:
                        print(f"  missed: {injected.kind}, {name}, {role}", flush=True)
    for kind, hits in detections.items():
        print(f"{kind}: detected with the correct kind in {sum(hits)} of {len(hits)}")


def benchmark_false_positives(directory):
    def print_events(label, output, **anchor):
        result = measure_events(output, **anchor)
        worst = max(result.metrics, key=lambda kind: result.metrics[kind].value)
        added = [event for event in result.events if event.origin == "added"]
        print(f"{label}: {len(added)} added; worst {worst} {result.metrics[worst].value:.2f}", *added[:2], flush=True)

    for name, frame_count in {**dict.fromkeys(footage.CLIP_PATHS, 50), "panel": 18, "bbb": 18}.items():
        truth = footage.load_excerpt(name, 160 if name in ("bbb", "tears") else 0, frame_count)
        print_events(f"{name}, CRF 18", footage.save_clip(directory / "crf.mp4", truth, 18), reference=truth)
        print_events(f"{name}, against its x4 downscale", truth, source=footage.scale_clip(truth, 0.25))

    def iter_film_frames(transform):
        images = (
            resize_image(frame.read_rgb(), (200, 84))
            for frame in open_clip(footage.DATA_DIRECTORY / footage.CLIP_PATHS["tears"]).iter_frames()
        )
        return (transform(footage.quantize_to_uint8(image)) for image in images)

    large = iter_film_frames(lambda image: cv2.resize(image, (800, 336), interpolation=cv2.INTER_LANCZOS4))
    source = footage.save_clip(directory / "small.mkv", iter_film_frames(np.asarray))
    print_events("all of tears, Lanczos x4", footage.save_clip(directory / "large.mp4", large, 16), source=source)


def main():
    with tempfile.TemporaryDirectory() as directory:
        os.environ["FLICKERLAB_CACHE"] = directory
        parts = {
            "patch": lambda: benchmark_local_flicker(
                (848, 480), PATCH_STARTS, 8, 4, with_baselines=bool(find_spec("pycvvdp"))
            ),
            "patch-4k": lambda: benchmark_local_flicker(
                (3840, 2160), {n: PATCH_STARTS[n][:1] for n in CLIPS_AT_4K}, 6, 3, False
            ),
            "kinds": benchmark_event_kinds,
            "clean": lambda: benchmark_false_positives(Path(directory)),
        }
        for part in sys.argv[1:] or parts:
            parts[part]()


if __name__ == "__main__":
    main()
