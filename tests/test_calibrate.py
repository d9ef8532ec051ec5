import itertools
import shutil
from math import inf

import numpy as np
import pytest

import flickerlab
from flickerlab import InputError, UsageError
from flickerlab.api.limits import load_limits
from flickerlab.calibration.noise_floor import compute_noise_floor, predict_next_run_bound
from flickerlab.results.result import EVENT_KINDS, Check, Color, InputInfo, Measurement, Result, Shot
from footage import (
    add_noise,
    freeze_clip,
    get_failures,
    load_excerpt,
    make_scene,
    run_real_esrgan,
    save_clip,
    scale_clip,
)

FINGERPRINT_COUNTER = itertools.count()
T_QUANTILE = 3.0382
"""Student's t for 10 degrees of freedom at the gate's tail probability per sampling round, 0.025 / 4."""


def make_result(
    *added,
    error=0.0,
    clip="walk",
    anchor="reference",
    flow="dis",
    motion=1.0,
    unrecognised_frames=None,
    **other_metrics,
):
    """Return a `check` result with one shot per `wlpips_added` value. Other metrics are scalars or per-shot lists."""

    def make_input_info(fingerprint):
        color = Color(matrix="rgb", range="full", transfer="sdr")
        size = {"width": 96, "height": 64, "bit_depth": 8}
        return InputInfo(name="clip", kind="array", format="rgb", color=color, fingerprint=fingerprint, **size)

    columns = {
        "coverage": 0.9,
        "motion": 1.0,
        **dict.fromkeys(EVENT_KINDS, 0.0),
        **other_metrics,
        "wlpips_added": added,
    }
    columns = {name: np.broadcast_to(values, len(added)) for name, values in columns.items()}
    shots = [
        Shot(
            first_frame=30 * index,
            last_frame=30 * index + 29,
            unrecognised_frames=unrecognised_frames,
            metrics={name: Measurement(value=values[index]) for name, values in columns.items()}
            | {"wlpips_added": Measurement(value=value, standard_error=error, degrees_of_freedom=10)},
        )
        for index, value in enumerate(added)
    ]
    return Result(
        checks=[Check(name="motion", status="pass", value=motion, limit=0.1, reason="")],
        metrics={name: Measurement(value=values.mean()) for name, values in columns.items()},
        shots=shots,
        inputs={"output": make_input_info(str(next(FINGERPRINT_COUNTER))), anchor: make_input_info(clip)},
        protocol={
            "anchor": anchor,
            "metrics": dict.fromkeys(columns, 1),
            "flow": {"name": flow},
            "frames": [0, 30 * len(added)],
            "area": [0, 0, 96, 64],
            "interpolation": 1,
        },
        provenance={},
    )


def calibrate_limits(**arguments):
    return flickerlab.calibrate(**arguments).file.limits


def get_explanation(**arguments):
    return "\n".join(flickerlab.calibrate(**arguments).explanation)


@pytest.mark.parametrize("runs", [2, 3, 8])
def test_noise_floor_covers_95_percent_of_differences(runs):
    means = np.random.default_rng(runs).normal(0.02, 0.003, (3000, runs + 2)).tolist()
    assert np.mean([abs(row[0] - row[1]) <= compute_noise_floor(row[2:]) for row in means]) == pytest.approx(
        0.95, abs=0.012
    )


@pytest.mark.parametrize(("runs", "shots"), [(2, 1), (3, 4), (5, 30), (10, 30)])
def test_prediction_bound_covers_worst_shot_of_next_run(runs, shots):
    worst = np.random.default_rng(runs).normal(0.02, 0.003, (3000, runs + 1, shots)).max(axis=2).tolist()
    assert 0.945 < np.mean([row[0] <= predict_next_run_bound(row[1:]) for row in worst]) < 0.985


def test_noise_floor_uses_run_means_and_limit_uses_worst_shots():
    runs = [[make_result(0.004, x), make_result(0.003, clip="city")] for x in (0.020, 0.022, 0.024)]
    file = flickerlab.calibrate(runs=runs).file
    # Student's t for 2 degrees of freedom is 4.303. The means are 0.0005 apart, and the worst shots 0.002.
    assert 1 <= file.noise_floor["wlpips_added"] / (4.3026 * 2**0.5 * 0.0005) < 1.01
    assert 1 <= file.limits["wlpips_added"] / (0.022 + 4.3026 * (4 / 3) ** 0.5 * 0.002) < 1.03
    assert file.protocol == {"anchor": "reference", "flow": {"name": "dis"}, "metrics": {"wlpips_added": 1}}


def test_limit_exceeds_default_only_when_accepted_examples_require_it():
    assert calibrate_limits(runs=[make_result(0.02), make_result(0.03)]) == {"wlpips_added": 0.05}
    assert calibrate_limits(accept=[make_result(0.01)], reject=[make_result(0.9)]) == {"wlpips_added": 0.05}
    assert calibrate_limits(accept=[make_result(0.0)]) == {"wlpips_added": 0.05}
    assert 0.06 < calibrate_limits(accept=[make_result(0.06)], reject=[make_result(0.9)])["wlpips_added"] < 0.065
    assert "looser than the default" in get_explanation(accept=[make_result(0.06)])


def test_limit_is_outside_both_sampling_margins():
    rng = np.random.default_rng(0)
    separable_count = 0
    for good, bad, error in rng.uniform((-0.01, 0.0, 0.0), (0.08, 0.16, 0.008), (60, 3)):
        examples = {"accept": [make_result(good - 0.02, good, error=error)], "reject": [make_result(bad, error=error)]}
        if bad - good > 2 * T_QUANTILE * error:
            separable_count += 1
            assert good + T_QUANTILE * error < calibrate_limits(**examples)["wlpips_added"] < bad - T_QUANTILE * error
        else:
            with pytest.raises(InputError, match="No limit separates"):
                calibrate_limits(**examples)
    assert 15 < separable_count < 45


def test_rejected_example_caps_prediction_bound():
    assert (
        0.012
        < calibrate_limits(runs=[make_result(0.01), make_result(0.012)], reject=[make_result(0.02)])["wlpips_added"]
        < 0.02
    )


def test_overlapping_examples_are_reported_and_output_is_unchanged(tmp_path, command):
    for name, value in (("fine", 0.01), ("grainy", 0.03), ("subtle", 0.02), ("awful", 0.2)):
        make_result(value).save(tmp_path / ("good" if name in ("fine", "grainy") else "bad") / f"{name}.json")
    (output := tmp_path / "limits.toml").write_text("kept")
    arguments = "--accept", tmp_path / "good", "--reject", tmp_path / "bad", "-o", output, "--overwrite"
    status, _, error = command("calibrate", *arguments)
    assert (status, output.read_text()) == (2, "kept")
    assert [name for name in ("fine", "grainy", "subtle", "awful") if f"{name}.json" in error] == ["grainy", "subtle"]


@pytest.mark.parametrize("defect", [{"motion": 0.3}, {"seam": 1.5}])
def test_rejected_example_failing_another_check_does_not_affect_limit(defect):
    examples = {
        "accept": [make_result(0.01)],
        "reject": [make_result(0.03), make_result(0.0, **defect), make_result(0.012, **defect)],
    }
    assert calibrate_limits(**examples) == {"wlpips_added": 0.02}
    assert get_explanation(**examples).count("fails anyway") == 2


def test_rejected_example_with_unconfirmed_shimmer_constrains_limit():
    assert calibrate_limits(accept=[make_result(0.070)], reject=[make_result(0.072, invented=0.9)]) == {
        "wlpips_added": 0.071
    }


def test_unevaluated_shots_do_not_affect_limit():
    assert calibrate_limits(accept=[make_result(0.01, 0.4, coverage=[0.9, 0.2])], reject=[make_result(0.03)]) == {
        "wlpips_added": 0.02
    }
    for unevaluated in ({"coverage": 0.2}, {"unrecognised_frames": 30}):
        with pytest.raises(InputError, match="could evaluate no shot of the rejected"):
            calibrate_limits(accept=[make_result(0.01)], reject=[make_result(0.4, **unevaluated)])


def test_preserved_grain_is_inconclusive():
    def get_explanation_for_raw(raw):
        rejected = make_result(0.03, anchor="source", **{"wlpips_added@raw": raw})
        return get_explanation(accept=[make_result(0.01, anchor="source")], reject=[rejected])

    assert "Rejected examples that fail: 1 of 1" in get_explanation_for_raw(0.03)
    assert "would get the verdict inconclusive" in get_explanation_for_raw(-0.01)


def test_accepted_example_must_pass_all_checks():
    examples = {"accept": [make_result(0.01, drift=1.4)], "reject": [make_result(0.01, drift=1.45), make_result(0.03)]}
    with pytest.raises(InputError, match=r"accepted example 1 would get the verdict fail: .*\(drift\)"):
        calibrate_limits(**examples)
    selected = calibrate_limits(**examples, metrics="wlpips_added,DRIFT")
    assert (selected["wlpips_added"], 1.4 < selected["drift"] < 1.45) == (0.02, True)


def test_low_severity_events_can_be_calibrated():
    assert calibrate_limits(accept=[make_result(0, seam=0.2)], reject=[make_result(0, seam=0.8)], metrics="seam") == {
        "seam": 0.5
    }
    assert calibrate_limits(runs=[make_result(0.01), make_result(0.02)], metrics="seam") == {"seam": 1.0}


def test_higher_is_better_metric_handles_infinite_scores(tmp_path):
    def calibrate_psnr(good, bad=()):
        return calibrate_limits(
            accept=[make_result(0, psnr=x) for x in good], reject=[make_result(0, psnr=x) for x in bad], metrics="psnr"
        )

    assert calibrate_psnr([32, inf], [28, 20]) == {"psnr": 30}
    assert 40 < calibrate_psnr([inf], [40])["psnr"] < 43
    assert 28 < calibrate_psnr([30])["psnr"] < 30
    for good, bad in (([30], [inf]), ([inf], [inf]), ([inf], [])):
        with pytest.raises(InputError):
            calibrate_psnr(good, bad)
    for seed, value in enumerate((30.0, 30.1, 30.2)):
        make_result(0, psnr=value).save(tmp_path / str(seed) / "walk.json")
        make_result(0, psnr=inf, clip="black").save(tmp_path / str(seed) / "black" / "result.json")
    file = flickerlab.calibrate(runs=list(tmp_path.iterdir()), metrics="psnr").file
    assert (file.limits, file.noise_floor) == ({"psnr": pytest.approx(29.6, abs=0.05)}, {})


def test_duplicate_or_incomparable_examples_raise_usage_error():
    first = make_result(0.01)
    for arguments, cause in (
        ({"runs": [first]}, "at least 2 runs to estimate noise, got 1"),
        ({"reject": [first]}, "No example that must pass"),
        ({"runs": [first, make_result(0.02), first]}, "run 1 and run 3 are the same output"),
        ({"runs": [first, make_result(0.01)]}, "same output"),
        ({"runs": [first, make_result(0.02, clip="city")]}, "do not cover the same clips"),
        ({"runs": [first, make_result(0.02, 0.02)]}, "do not cover the same clips and frames"),
        ({"runs": [first, [make_result(0.02), make_result(0.02, clip="city")]]}, "do not cover the same clips"),
        ({"runs": [[first, make_result(0.02)], [make_result(0.03), make_result(0.04)]]}, "same clip within one run"),
        ({"accept": [first], "reject": [make_result(0.1, flow="raft")]}, "flow.name"),
        ({"accept": [first, make_result(0.01, anchor="source")]}, "anchor is"),
        ({"accept": [first], "metrics": "psnr"}, "has no psnr"),
        ({"accept": [first], "metrics": "coverage"}, "measures only the reference or source"),
    ):
        with pytest.raises(UsageError, match=cause):
            flickerlab.calibrate(**arguments)


def test_output_is_deterministic_and_never_overwrites_inputs(tmp_path, command):
    paths = [tmp_path / f"{seed}.json" for seed in range(3)]
    for path, value in zip(paths, (0.0101, 0.0113, 0.0108), strict=True):
        make_result(value, psnr=30 + 10 * value).save(path)

    def run_calibrate(paths, metrics, output):
        return command("calibrate", *(f"--run={path}" for path in paths), "--metrics", metrics, "-o", output)[0]

    assert (
        run_calibrate(paths, "psnr,wlpips_added", tmp_path / "a")
        == run_calibrate(paths[::-1], "wlpips_added,psnr", tmp_path / "b")
        == 0
    )
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    assert run_calibrate(paths, "psnr", paths[1]) == 2
    assert Result.load(paths[1]).metrics["wlpips_added"].value == 0.0113


def test_partially_readable_directory_raises(tmp_path):
    make_result(0.01).save(tmp_path / "walk.json")
    (tmp_path / "city.json").write_text('{"schema": 1, "metr')
    with pytest.raises(InputError, match=r"city\.json"):
        calibrate_limits(accept=tmp_path)
    save_clip(tmp_path / "calendar.mkv", make_scene(2))
    with pytest.raises(UsageError, match="both saved results and clips"):
        calibrate_limits(accept=tmp_path)


def test_limits_from_clip_directories_apply_in_check(tmp_path, command):
    references = {name: make_scene(9, (64, 48), seed=seed) for seed, name in enumerate(("city", "walk"))}
    for name, reference in references.items():
        save_clip(tmp_path / "gt" / f"{name}.mkv", reference)
        for seed in range(3):
            save_clip(tmp_path / f"seed{seed}" / f"{name}.mkv", add_noise(reference, 0.002, seed))
    (tmp_path / "seed0" / "config.json").write_text("{}")
    save_clip(tmp_path / "stuck" / "walk.mkv", freeze_clip(references["walk"]))
    runs, output = [f"--run={tmp_path / f'seed{seed}'}" for seed in range(3)], tmp_path / "limits.toml"
    common = "--reference", tmp_path / "gt", "-o", output
    status, stdout, error = command("calibrate", *runs, "--reject", tmp_path / "stuck", *common)
    assert (status, "that pass: 6 of 6" in stdout, "fails anyway" in stdout) == (0, True, True), error
    assert set(load_limits(output).protocol) == {"anchor", "flow", "lpips", "metrics"}

    reference = references["walk"]
    assert flickerlab.check(add_noise(reference, 0.002, seed=9), reference, limits=output).verdict == "pass"
    assert list(get_failures(flickerlab.check(add_noise(reference, 0.01), reference, limits=output))) == [
        "wlpips_added"
    ]

    shutil.copytree(tmp_path / "seed0", tmp_path / "copy")
    assert "same output" in command("calibrate", runs[0], "--run", tmp_path / "copy", *common)[2]
    assert "city.mkv has no counterpart" in command("calibrate", runs[0], "--run", tmp_path / "stuck", *common)[2]


def test_calibrated_verdicts_match_labels_on_real_outputs(data):
    reference = load_excerpt("walk", frame_count=6, crop=(128, 96))
    good, bad = (
        scale_clip(scale_clip(reference, 0.25), 4),
        run_real_esrgan(add_noise(scale_clip(reference, 0.25), 0.004)),
    )
    assert flickerlab.check(bad, reference).verdict == "pass"
    file = flickerlab.calibrate(accept=[good], reject=[bad], reference=reference).file
    assert [flickerlab.check(clip, reference, limits=file).verdict for clip in (good, bad)] == ["pass", "fail"]
