"""Synthetic clips whose results are pinned. `python -m golden.cases`, from tests/, records them again.

Record them only in a change that raises a metric's version.
"""

import json
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

import flickerlab
import footage
from flickerlab.api import synthetic
from flickerlab.pipeline.feature_store import FeatureStore
from video.encoding import encode_video, to_yuv

DIRECTORY = Path(__file__).parent
MODES = ("reference", "source", "both", "none")
PUBLISHED_METRICS = (
    "psnr,psnr@y,ssim,ssim@y,lpips@vgg,tof,tof@tecogan,inconsistency,ewarp,ewarp@lai,flicker_index,flicker@vbench"
)


def make_faulty_clips(injector, strength, frame_count=12, size=(96, 64), prepare=lambda clip: clip):
    truth = prepare(footage.make_scene(frame_count, size))
    return injector(footage.blur_clip(truth, 0.5), strength, np.random.default_rng(1)).clip, truth


def make_steady_clips(frame_count=10, size=(96, 64)):
    truth = footage.make_scene(frame_count, size, seed=1)
    return footage.add_noise(footage.blur_clip(truth, 0.6), 0.004), truth


def make_letterboxed_clips():
    output, truth = (np.pad(clip, ((0, 0), (16, 16), (0, 0), (0, 0))) for clip in make_steady_clips(10, (128, 72)))
    output[3:7:2, 2:14, 40:60] = 200
    output[8] = 0
    return output, truth


def make_stabilised_clips():
    output, truth = make_steady_clips(10, (160, 128))
    return output, footage.add_camera_shake(truth)


def make_boiling_clips():
    truth = footage.make_scene(10, (130, 98))
    return footage.add_noise(footage.blur_clip(footage.add_noise(truth, 0.15), 0.8), 0.01), truth


CASES = {
    "steady": lambda: make_steady_clips(17),
    "local_flicker": lambda: make_faulty_clips(synthetic.inject_local_flicker, 30),
    "luminance_flicker": lambda: make_faulty_clips(synthetic.inject_luminance_flicker, 6),
    "color_flicker": lambda: make_faulty_clips(synthetic.inject_color_flicker, 6),
    "boiling": make_boiling_clips,
    "drift": lambda: make_faulty_clips(synthetic.inject_drift, 12, 26, (64, 64)),
    "seam": lambda: make_faulty_clips(synthetic.inject_seam, 4, 38, (64, 64)),
    "freeze": lambda: make_faulty_clips(synthetic.inject_freeze, 5),
    "cut_bleed": lambda: make_faulty_clips(synthetic.inject_cut_bleed, 40, 18, (64, 64), synthetic.insert_cut),
    "letterbox": make_letterboxed_clips,
    "stabilised": make_stabilised_clips,
    "interpolation": lambda: (footage.make_scene(13, speed=1.5),) * 2,
    "hdr_rotated": lambda: make_steady_clips(6),
    "sampled": lambda: make_steady_clips(9, (1024, 608)),
}
RUNS = [(case, mode) for case in CASES for mode in MODES if case != "sampled" or mode == "source"]


def write_hdr_video(path, clip):
    frames = [to_yuv(0.6 * frame / 255, "yuv420p10le", "bt2020") for frame in clip]
    options = {"colorspace": "9", "color_primaries": "9", "color_trc": "16", "chroma_sample_location": "left"}
    return encode_video(
        path, frames, "ffv1", "yuv420p10le", options=options, prepare=lambda s: s.set_display_rotation(90)
    )


def run_case(case, mode, **options):
    """Return the pinned parts of the result, and the feature rows by extractor, with NaN where it abstained."""
    output, truth = CASES[case]()
    source = footage.add_noise(footage.scale_clip(truth, 0.5), 0.01)[:: 2 if case == "interpolation" else 1]
    clips = {"output": output, "reference": truth, "source": source}
    clips = {role: clip for role, clip in clips.items() if role in ("output", mode) or mode == "both"}
    metrics = PUBLISHED_METRICS if mode == "reference" and case in ("steady", "letterbox", "hdr_rotated") else ()
    stores, initialize = [], FeatureStore.__init__

    def record_store(store, *arguments):
        stores.append(store)
        initialize(store, *arguments)

    with tempfile.TemporaryDirectory() as directory, mock.patch.object(FeatureStore, "__init__", record_store):
        if case == "hdr_rotated":
            clips = {role: write_hdr_video(Path(directory, f"{role}.mkv"), clip) for role, clip in clips.items()}
        result = flickerlab.check(**clips, metrics=metrics, cache=False, **{"device": "cpu"} | options)
    return summarize_result(result), collect_features(stores)


def summarize_result(result):
    def get_values(metrics):  # VMAF depends on the CPU's instruction set, and is tested against libvmaf.
        return {name: [value.value, value.standard_error] for name, value in metrics.items() if name != "vmaf"}

    fields = ("kind", "origin", "first_frame", "last_frame", "box", "period", "severity")
    return json.loads(
        json.dumps(
            {
                "verdict": result.verdict,
                "checks": {check.name: [check.status, check.value, check.limit] for check in result.checks},
                "metrics": get_values(result.metrics),
                "events": [[getattr(event, field) for field in fields] for event in result.events],
                "shots": [[shot.first_frame, shot.last_frame, shot.status] for shot in result.shots],
                "diagnosis": sorted(entry.name for entry in result.diagnosis if entry.name != "compression"),
            }
        )
    )


def collect_features(stores):
    return {
        f"{index} {extractor.name}": table
        for index, store in enumerate(stores)
        for extractor, table in store.tables.items()
        if not extractor.name.startswith("vmaf")
    }


def record_all():
    summaries, features = {}, {}
    for case, mode in RUNS:
        summaries[f"{case} {mode}"], rows = run_case(case, mode)
        features |= {f"{case} {mode} {name}": values for name, values in rows.items()}
    lines = (f"{json.dumps(name)}: {json.dumps(summary)}" for name, summary in summaries.items())
    (DIRECTORY / "results.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    np.savez_compressed(DIRECTORY / "features.npz", **features)


if __name__ == "__main__":
    record_all()
