"""Compare chunked VMAF with a single libvmaf run over both complete files."""

import av
import numpy as np
import pytest

import flickerlab
import footage
from benchmarks import baselines
from video.encoding import encode_video


def decode_frames(path):
    with av.open(str(path)) as container:
        return list(container.decode(video=0))


def encode_h264(path, clip, crf, pixel_format="yuv420p"):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 25, {"crf": str(crf), "preset": "veryfast"})
        stream.cctx.height, stream.cctx.width, stream.cctx.pix_fmt = *clip.shape[1:3], pixel_format
        for frame in [*baselines.to_av_frames(clip), None]:
            container.mux(stream.encode(frame))
    return path


@pytest.mark.parametrize("pixel_format", ["yuv420p", "yuv420p10le", "yuv444p", "yuvj420p"])
def test_equals_libvmaf_across_chunks_and_a_cut(data, tmp_path, pixel_format):
    clip = np.concatenate([footage.load_excerpt(name, 0, 15, crop=(256, 176)) for name in ("blackswan", "dog")])
    files = [encode_h264(tmp_path / f"{crf}.mp4", clip, crf, pixel_format) for crf in (34, 12)]
    models = {"vmaf": "vmaf_v0.6.1", "vmaf@4k": "vmaf_4k_v0.6.1", "vmaf@neg": "vmaf_v0.6.1neg"}
    logs = {name: baselines.run_libvmaf(*map(decode_frames, files), model) for name, model in models.items()}
    result = flickerlab.measure(*files, metrics=[*models, "vmaf_temporal"])
    for name, log in logs.items():
        assert result.metrics[name].value == pytest.approx(log["pooled_metrics"]["vmaf"]["mean"], abs=1e-4)
    series, pooled = [f["metrics"]["vmaf"] for f in logs["vmaf"]["frames"]], logs["vmaf"]["pooled_metrics"]["vmaf"]
    assert [shot.metrics["vmaf"].value for shot in result.shots] == pytest.approx(
        [np.mean(series[:15]), np.mean(series[15:])]
    )
    expected = {
        "percentile_5": np.percentile(series, 5),
        "minimum": pooled["min"],
        "harmonic_mean": pooled["harmonic_mean"],
        "change": np.abs(np.diff(series)).mean(),
    }
    assert result.metrics["vmaf_temporal"].statistics == pytest.approx(expected, abs=1e-4)


def test_rgb_conversion_matches_ffmpeg(data):
    directories = [data / "restored/vid4_walk" / name for name in ("iseebetter_x4", "gt")]
    frames = ([decode_frames(path)[0] for path in sorted(directory.iterdir())[:4]] for directory in directories)
    measured = flickerlab.measure(*directories, metrics="vmaf", frames="0:4").metrics["vmaf"].value
    assert measured == pytest.approx(baselines.run_libvmaf(*frames)["pooled_metrics"]["vmaf"]["mean"], abs=0.01)


def test_the_4k_model_is_the_default_from_2160_lines():
    for height, uses_4k_model in ((2160, True), (2158, False)):
        clip = footage.make_scene(1, (96, height))
        measured = flickerlab.measure(footage.blur_clip(clip, 1), clip, metrics="vmaf,vmaf@4k").metrics
        assert (measured["vmaf"].value == measured["vmaf@4k"].value) is uses_4k_model


def test_frames_below_libvmaf_minimum_size_have_no_score():
    small, large_enough = (
        flickerlab.measure(*[footage.make_scene(3, (width, 36))] * 2, metrics="vmaf") for width in (71, 96)
    )
    assert (small.metrics["vmaf"].value, "72x36" in small.metrics["vmaf"].reason) == (None, True)
    assert large_enough.metrics["vmaf"].value > 95


def test_identical_frames_score_high_or_report_libvmaf_bug():
    """At these widths, libvmaf 3.2 with AVX2 scores identical frames as low as 80."""
    results = [
        flickerlab.measure(*[footage.make_scene(1, (width, 48))] * 2, metrics="vmaf") for width in (72, 80, 136, 200)
    ]
    scores = [result.metrics["vmaf"] for result in results]
    assert all("miscomputes" in score.reason if score.value is None else score.value > 97 for score in scores)


@pytest.mark.parametrize("transfer", ["16", "18"], ids=["pq", "hlg"])
def test_two_hdr_files_equal_libvmaf(data, tmp_path, transfer):
    clip, tags = footage.load_excerpt("blackswan", 0, 4, crop=(256, 176)), {"colorspace": "9", "color_trc": transfer}
    files = [
        encode_video(tmp_path / f"{crf}.mp4", clip, "libx265", "yuv420p10le", options={"crf": crf, **tags})
        for crf in ("34", "12")
    ]
    expected = baselines.run_libvmaf(*map(decode_frames, files))["pooled_metrics"]["vmaf"]["mean"]
    assert flickerlab.measure(*files, metrics="vmaf").metrics["vmaf"].value == pytest.approx(expected, abs=1e-4)
