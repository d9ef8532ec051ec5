"""End-to-end tests of `compare` on video."""

import csv
import json
import pickle

import cv2
import numpy as np
import pytest
from torch.nn import functional

import flickerlab
import footage
from flickerlab.comparison import compare as comparing
from flickerlab.comparison.jobs import plan_jobs, score_job
from flickerlab.comparison.manifest import map_names_to_paths, resolve_dataset
from flickerlab.config import Config
from flickerlab.flow.dis import Dis
from flickerlab.gate.limits_file import LimitsFile
from flickerlab.networks.lpips import Lpips
from flickerlab.results.result import Measurement
from flickerlab.video.filtered import Bicubic, FilteredClip
from flickerlab.video.read import open_clip

REFERENCE = footage.make_scene(5, (64, 64))


def write_frames(directory, clip):
    directory.mkdir(parents=True)
    for index, frame in enumerate(clip):
        cv2.imwrite(str(directory / f"{index:03}.png"), frame[..., ::-1])


def resize_bicubic(clip, size):
    """Resize with torch's antialiased bicubic kernel, which has a = -0.5."""
    return footage.apply_torch_transform(
        clip, lambda p: functional.interpolate(p, size, mode="bicubic", antialias=True)
    )


def compute_psnr(output, reference):
    return np.mean([cv2.PSNR(*frames) for frames in zip(output, reference, strict=True)])


@pytest.fixture
def udm_dataset(tmp_path, monkeypatch):
    """Two clips in UDM10's layout, with one method as image sequences and one as video files."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lr=3").mkdir()
    reference_clips = {"city": REFERENCE, "walk": footage.make_scene(5, (64, 64), seed=1)}
    for name, reference in reference_clips.items():
        write_frames(tmp_path / "udm" / name / "truth", reference)
        write_frames(tmp_path / "udm" / name / "blur4", resize_bicubic(reference, (32, 32)))
        write_frames(tmp_path / "ours" / name, footage.add_noise(reference, 0.005))
        footage.save_clip(tmp_path / "lr=3" / f"{name}.mkv", footage.add_noise(reference, 0.04))
    return reference_clips


def test_command_writes_table_matching_measure_and_manifest(udm_dataset, command, tmp_path):
    status, out, err = command(
        "compare", "=a_b=lr=3", "ours", "--reference", "udm", "--source", "udm", "-o", "t", "--json", "-"
    )
    assert status == 0, err
    assert "ours wins" in err
    assert json.loads(out) == json.loads((tmp_path / "t/comparison.json").read_text())
    rows = {row["method"]: row for row in csv.DictReader((tmp_path / "t/table.csv").read_text().splitlines())}
    standings = [(name, row["standing"]) for name, row in rows.items()]
    assert standings == [("Bicubic", "baseline"), ("'=a_b", "behind"), ("ours", "winner"), ("Ground truth", "baseline")]
    for name, make_output in (
        ("ours", lambda t: footage.add_noise(t, 0.005)),
        ("Bicubic", lambda t: resize_bicubic(resize_bicubic(t, (32, 32)), (64, 64))),
    ):
        assert float(rows[name]["psnr"]) == pytest.approx(
            np.mean([compute_psnr(make_output(t), t) for t in udm_dataset.values()]), abs=1e-3
        )
        assert float(rows[name]["psnr_low"]) < float(rows[name]["psnr"])
    assert [float(rows["Ground truth"][name]) for name in ("psnr", "lpips@vgg", "wlpips_added")] == pytest.approx(
        [np.inf, 0, 0]
    )

    comparison = flickerlab.Comparison.load(tmp_path / "t/comparison.json")
    names = [column.name for column in comparison.columns]
    assert names == ["psnr", "ssim", "lpips@vgg", "tof@tecogan", "ewarp@lai", "wlpips_added", "detail"]
    expected_metrics = flickerlab.measure("ours/walk", "udm/walk/truth", metrics=names, cache=False).metrics
    assert {name: comparison.method("ours").clips["walk"].metrics[name] for name in names} == expected_metrics

    (tmp_path / "t/runs.csv").write_text(
        "Runs\n\nClip;Method;Output;Reference\n"
        + "".join(f"{c};ours;..\\ours\\{c};../udm/{c}/truth\n{c};=a_b;../lr=3/{c}.mkv;\n" for c in udm_dataset)
    )
    from_manifest = flickerlab.compare(manifest="t/runs.csv", scale=2, metrics="psnr")
    for method in from_manifest.methods:
        assert method.metrics["psnr"].value == pytest.approx(
            comparison.method(method.name).metrics["psnr"].value, abs=0.01
        )
    assert len(from_manifest.methods) == 4


def test_all_input_errors_are_listed_before_scoring(udm_dataset, command, tmp_path, monkeypatch):
    monkeypatch.setattr(comparing, "score_job", None)
    (tmp_path / "lr=3/walk.mkv").unlink()
    (tmp_path / "lr=3/city.mkv").write_text("not a video")
    (tmp_path / "ours/city/004.png").unlink()
    write_frames(tmp_path / "ours/foliage", REFERENCE)
    status, out, err = command("compare", "ours", "theirs=lr=3", "--reference", "udm", "-o", "t")
    assert (status, out, (tmp_path / "t").exists()) == (2, "", False)
    for problem in (
        "theirs lacks foliage, walk",
        "the reference lacks foliage",
        "theirs, city: ",
        "ours, city: the output has 4",
    ):
        assert problem in err


def test_unpairable_clip_raises_pairing_error():
    with pytest.raises(flickerlab.PairingError, match="late cannot be measured on clip"):
        flickerlab.compare({"late": footage.make_scene(9)[1:]}, footage.make_scene(8))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("ours", "--reference or --source"),
        ("ours ours --reference udm", "Two candidates"),
        ("ours --reference udm --clips wlak", "no clip named wlak"),
        ("ours --reference udm --noise-floor nan", "--noise-floor must be"),
        ("ours --source udm --metrics psnr", "psnr needs --reference"),
        ("ours --source udm --scale 4", "--scale"),
        ("ours --reference udm --json ours/city/001.png", "write over the input"),
        ("--manifest table.csv -o .", "write over the input"),
        ("--manifest table.csv ours", "lists every clip"),
        ("--manifest twice.csv", "line 3: a is listed twice"),
        ("--manifest two.csv", "line 3: the reference of c is"),
        ("--manifest typo.csv", "Did you mean reference"),
    ],
)
def test_invalid_arguments_fail_before_scoring(udm_dataset, command, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.setattr(comparing, "score_job", None)
    for name, extra_row in {"table": "", "twice": "a,c,y,r", "two": "b,c,y,s"}.items():
        (tmp_path / f"{name}.csv").write_text(f"method,clip,output,reference\na,c,x,r\n{extra_row}")
    (tmp_path / "typo.csv").write_text("method,clip,output,refrence,source\na,c,x,r,s")
    status, _, err = command("compare", *arguments.split())
    assert status == 2
    assert cause in err


def test_psnr_breaks_tie_within_noise_floor(tmp_path):
    candidates = {
        "steady": footage.quantize_to_uint8(REFERENCE / 255 + 0.04),
        "faithful": footage.add_noise(REFERENCE, 0.01),
    }
    separated = flickerlab.compare(candidates, REFERENCE, metrics="detail", noise_floor=0.0001)
    assert separated.outcome.winner == "steady"
    assert "--scale 4" in separated.notes[0]
    LimitsFile(noise_floor={"wlpips_added": 0.1}, protocol={"anchor": "reference"}).save(limits := tmp_path / "l.toml")
    tied = flickerlab.compare(candidates, REFERENCE, metrics="detail", limits=limits)
    assert tied.outcome.standings == {"faithful": "winner", "steady": "tied"}
    with pytest.raises(flickerlab.UsageError, match="another protocol"):
        flickerlab.compare(candidates, source=REFERENCE, limits=limits)


def test_blurred_frozen_and_black_outputs_are_disqualified(data):
    reference = footage.load_excerpt("walk", frame_count=5, crop=(96, 64))
    sharp = footage.add_noise(reference, 0.02)
    candidates = {
        "sharp": sharp,
        "blurred": footage.blur_clip(sharp, 0.9),
        "frozen": footage.freeze_clip(reference),
        "black": 0 * reference,
    }
    comparison = flickerlab.compare(candidates, reference, metrics="wlpips_added,detail")
    added = {method.name: method.metrics["wlpips_added"].value for method in comparison.methods}
    assert max(added["blurred"], added["black"]) < added["sharp"]
    assert comparison.outcome.standings == {
        "sharp": "winner",
        "blurred": "blurrier",
        "frozen": "faulty",
        "black": "faulty",
    }
    assert "detail has no mean for black" in comparison.notes[-1]


def test_blurrier_candidate_wins_if_blur_does_not_explain_lead():
    blotches = footage.blur_clip(footage.add_noise(np.full_like(REFERENCE, 128), 0.4), 3) / 255 - 0.5
    candidates = {
        "soft": footage.blur_clip(REFERENCE, 0.7),
        "blotchy": footage.quantize_to_uint8(REFERENCE / 255 + blotches),
    }
    outcome = flickerlab.compare(candidates, REFERENCE, metrics="detail").outcome
    assert outcome.winner == "soft"
    assert "does not explain its lead" in " ".join(outcome.reasons)


def test_area_mismatch_adds_note_and_scale_mismatch_raises():
    reference = footage.make_scene(5, (80, 64))
    source = resize_bicubic(reference, (32, 40))
    comparison = flickerlab.compare({"bicubic": reference, "cropped": reference[:, :, :72]}, source=source)
    assert [method.name for method in comparison.methods] == ["Bicubic (baseline)", "bicubic", "cropped"]
    assert [column.name for column in comparison.columns] == ["ewarp@lai", "wlpips_added", "detail"]
    assert "cropped: frames 0-4, 36x32" in comparison.notes[0]
    with pytest.raises(flickerlab.InputError, match="differ in scale"):
        flickerlab.compare({"x2": reference, "x1": source}, source=source)


def test_added_candidate_reuses_cached_features(monkeypatch):
    calls = []
    for owner, name in ((Lpips, "compute_maps"), (Dis, "estimate_flow")):
        original = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda *a, name=name, original=original, **k: calls.append(name) or original(*a, **k)
        )
    candidates = {"a": footage.add_noise(REFERENCE, 0.01)}
    flickerlab.compare(candidates, REFERENCE, metrics="wlpips_added")
    assert "estimate_flow" in calls
    calls.clear()
    flickerlab.compare(candidates | {"b": footage.add_noise(REFERENCE, 0.02)}, REFERENCE, metrics="wlpips_added")
    assert calls == ["compute_maps"] * (len(REFERENCE) - 1)


def test_fvd_is_computed_once_per_method_over_all_clips(udm_dataset, monkeypatch):
    with pytest.raises(flickerlab.InputError, match="FVD needs at least"):
        flickerlab.compare("ours", "udm", metrics="fvd")
    fvd_calls = []

    def record_fvd_call(outputs, references, **_):
        fvd_calls.append([clip.info.name for clip in (*outputs, *references)])
        return Measurement(value=len(fvd_calls))

    monkeypatch.setattr("flickerlab.api.fvd.fvd", record_fvd_call)
    comparison = flickerlab.compare("ours", "udm", metrics="fvd")
    reference_clips = ["udm/city/truth", "udm/walk/truth"]
    assert fvd_calls == [["ours/city", "ours/walk", *reference_clips], reference_clips * 2]
    assert [method.metrics["fvd"].value for method in comparison.methods] == [1, 2]
    assert flickerlab.write_comparison(comparison, "t").is_file()


def test_candidates_are_named_after_their_paths(tmp_path):
    paths = [tmp_path / name for name in ("blur", "ours/BIx4", "a/out", "b/out")]
    for path in paths:
        path.mkdir(parents=True)
    assert list(map_names_to_paths((None, str(path)) for path in paths)) == ["blur", "ours", *map(str, paths[2:])]


def test_jobs_are_clip_major_and_survive_pickling(udm_dataset):
    settings = Config(progress=lambda *_: None)
    jobs, _ = plan_jobs(resolve_dataset("ours", "udm", "udm", None, ()), ("psnr",), False, None, settings)
    assert [job.clip for job in jobs] == ["city"] * 3 + ["walk"] * 3
    assert score_job(pickle.loads(pickle.dumps(jobs[1]))) == score_job(jobs[1])


@pytest.mark.parametrize("size", [(40, 36), (192, 160)])
def test_bicubic_is_keys_kernel_rounded_to_8_bits(size):
    resized = (
        np.stack([frame.read_rgb() for frame in FilteredClip(open_clip(REFERENCE), (Bicubic(size),)).iter_frames()])
        * 255
    )
    assert np.abs(resized - np.rint(resized)).max() < 1e-4
    assert np.mean(np.rint(resized) != resize_bicubic(REFERENCE, size[::-1])) < 1e-3
