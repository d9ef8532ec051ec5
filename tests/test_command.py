import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import flickerlab
import footage

TRUTH = footage.make_scene(6, (64, 48))


@pytest.fixture(autouse=True)
def clips(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, clip in {
        "truth": TRUTH,
        "bad": footage.add_noise(TRUTH, 0.08),
        "short": TRUTH[:4],
        "one": TRUTH[:1],
    }.items():
        footage.save_clip(tmp_path / f"{name}.mkv", clip)


def test_installed_command_runs_demo():
    process = subprocess.run([Path(sys.executable).with_name("flickerlab"), "demo"], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert process.stdout.index("PASS") < process.stdout.index("FAIL")


@pytest.mark.parametrize("json_name", ["result.json", "-"])
def test_closed_pipe_keeps_exit_code_and_files(json_name):
    read_end, write_end = os.pipe()
    os.close(read_end)
    arguments = "check", "truth.mkv", "--reference", "truth.mkv", "--json", json_name, "--report", "report"
    with os.fdopen(write_end, "wb") as pipe:
        process = subprocess.run([sys.executable, "-m", "flickerlab", *arguments], stdout=pipe, stderr=pipe)
    assert process.returncode == 0
    assert flickerlab.Result.load("report/result.json").verdict == "pass"


def test_help_does_not_import_slow_libraries():
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "flickerlab", "--help"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "numpy", "cv2", "av", "pydantic"}


@pytest.mark.parametrize(
    ("arguments", "status", "expected_text"),
    [
        ("truth.mkv --reference truth.mkv", 0, "PASS"),
        ("bad.mkv --reference truth.mkv", 1, "FAIL"),
        ("truth.mkv --reference truth.mkv --limit DETAIL=1.5", 1, "blurred"),
        ("truth.mkv --reference truth.mkv --limit lpips@vgg=0.1", 0, "lpips@vgg"),
        ("truth.mkv", 3, "--reference"),
    ],
)
def test_exit_status_and_summary(command, arguments, status, expected_text):
    code, output, errors = command("check", *arguments.split())
    assert (code, errors) == (status, "")
    assert expected_text in output


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("check absent.mp4", "absent.mp4 does not exist"),
        ("check short.mkv --reference truth.mkv", "frames 4-5"),
        ("check one.mkv --reference one.mkv", "only one frame"),
        ("check truth.mkv --limit wlpips", "NAME=VALUE"),
        ("check truth.mkv --limit wlpips=nan", "finite"),
        ("check truth.mkv --limit wlpip=1", "Did you mean wlpips"),
        ("check truth.mkv --limit wlpips=1 --limit wlpips=2", "two limits"),
        ("check truth.mkv --limit wlpips_added=1", "needs --reference or --source"),
        ("check truth.mkv --flow farneback", "dis, raft"),
        ("check truth.mkv --device tpu", "--device must be one of"),
        ("check truth.mkv --frames 0:4:2", "START:STOP"),
        ("check truth.mkv --frames 50:60", "no frames"),
        ("check truth.mkv --json truth.mkv", "write over the input"),
        ("check truth.mkv --json .", "not a regular file"),
        ("check truth.mkv --json truth.mkv/result.json", "Cannot write"),
        ("measure truth.mkv", "at least one metric"),
        ("measure truth.mkv --source truth.mkv --metrics lpips@vgg", "needs --reference"),
    ],
)
def test_usage_error_reports_cause_and_modifies_no_file(command, tmp_path, arguments, cause):
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    status, output, errors = command(*arguments.split())
    assert (status, output) == (2, "")
    assert cause in errors
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_internal_error_exits_with_status_2(command, monkeypatch):
    monkeypatch.setattr("flickerlab.features.flow.FlowField.estimate_between", lambda *_: 1 / 0)
    assert command("check", "truth.mkv")[0] == 2


def test_json_output_matches_schema(command):
    _, output, _ = command("check", "bad.mkv", "--reference", "truth.mkv", "--json", "-")
    result = json.loads(output)
    assert result.keys() >= {
        "schema",
        "verdict",
        "checks",
        "metrics",
        "events",
        "shots",
        "inputs",
        "protocol",
        "provenance",
    }
    assert (result["schema"], result["verdict"]) == (1, "fail")
    assert all(check.keys() == {"name", "status", "value", "limit", "reason"} for check in result["checks"])
    assert len(result["metrics"]["wlpips_added"]["interval"]) == 2
    assert (result["shots"][0]["last_frame"], result["shots"][0]["status"]) == (5, "fail")
    assert flickerlab.Result.model_validate(result) == flickerlab.check("bad.mkv", reference="truth.mkv")


def test_measure_omits_verdict_and_preserves_metric_case(command):
    assert (
        command(
            "measure", "bad.mkv", "--reference", "truth.mkv", "--metrics", "LPIPS@vgg, motion", "--json", "new/m.json"
        )[0]
        == 0
    )
    assert not json.loads(Path("new/m.json").read_text()).keys() & {"verdict", "checks"}
    assert list(flickerlab.Result.load("new/m.json").metrics) == ["LPIPS@vgg", "motion"]


def test_failed_write_preserves_existing_file(command, tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    Path("result.json").write_text("old")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    status, _, errors = command("check", "truth.mkv", "--json", "result.json", "--overwrite")
    assert (status, Path("result.json").read_text()) == (2, "old")
    assert "No space left" in errors
    assert not list(tmp_path.glob(".*"))


def test_markup_and_control_characters_in_file_name_are_escaped(command):
    name = "[bold]é\x1b[31m\udcff.mkv"
    Path("truth.mkv").rename(name)
    status, output, _ = command("check", name, "--json", "result.json")
    assert status == 3
    assert "[bold]é\\x1b[31m" in output
    assert flickerlab.Result.load("result.json").inputs["output"].name.startswith("[bold]é")
