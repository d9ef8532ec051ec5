"""Tests that a user's file is replaced only with `overwrite`, and that flickerlab's earlier outputs always are."""

import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import av
import pytest

import flickerlab
import footage
from flickerlab import restore, storage
from flickerlab.report.comparison_files import list_comparison_outputs
from flickerlab.report.files import list_report_outputs
from video.encoding import encode_video, read_levels

STORED_DIRECTORY = Path(__file__).parent / "stored" / "format-1"
REPORT_FILES = [f"out/{output.path}" for output in list_report_outputs(Path())]
COMPARISON_FILES = [f"out/{output.path}" for output in list_comparison_outputs(Path())]
MODEL_OPTION = "--model restorers/window-flow.safetensors"
COMMANDS = {
    "check output.mp4 --json master.mkv": ["master.mkv"],
    "check output.mp4 --reference truth.mp4 --report out": REPORT_FILES,
    "report result.json -o out": REPORT_FILES,
    "compare output.mp4 --reference truth.mp4 --metrics psnr -o out --json a.json": [*COMPARISON_FILES, "a.json"],
    "calibrate --accept truth.mp4 --reject noisy.mkv --reference truth.mp4 -o a.toml": ["a.toml"],
    "deflicker output.mp4 -o master.mkv": ["master.mkv"],
    "deflicker output.mp4 -o master.mp4": ["master.mp4"],
    "deflicker output.mp4 -o master.mov": ["master.mov"],
    "deflicker output.mp4 -o master.webm": ["master.webm"],
    f"restore output.mp4 {MODEL_OPTION} -o master.mkv": ["master.mkv"],
    "degrade truth.mp4 --scale 1 -o a.mkv --truth b.mkv --record a.json": ["a.mkv", "b.mkv", "a.json"],
    "correlate ratings.csv --metrics psnr --plot a.png --json a.json": ["a.png", "a.json"],
    "study analyse . --export a.csv --json a.json": ["a.csv", "a.json"],
    "mos predict output.mp4 --reference truth.mp4 --model opinion.safetensors --csv a.csv --json b": ["a.csv", "b"],
}


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED_DIRECTORY, tmp_path / "stored"))
    rows = (f"s{index % 4},{index},{index + index % 3}" for index in range(12))
    Path("ratings.csv").write_text("\n".join(["source,mos,psnr", *rows]))
    with closing(sqlite3.connect("study.sqlite")) as database:
        database.executescript(Path("study-acr.sql").read_text())
    footage.save_clip("noisy.mkv", footage.add_noise(footage.quantize_to_uint8(read_levels("truth.mp4") / 255), 0.05))
    Path("out").mkdir()


@pytest.mark.parametrize("line", COMMANDS)
def test_every_output_requires_overwrite_to_replace_user_file(command, line):
    for path in map(Path, COMMANDS[line]):
        path.write_text("User content.")
        status, _, errors = command(*line.split())
        assert (status, str(path) in errors, "--overwrite" in errors) == (2, True, True), errors
        assert [name for name in COMMANDS[line] if Path(name).exists()] == [str(path)]
        assert path.read_text() == "User content."
        path.unlink()
    for path in map(Path, COMMANDS[line]):
        path.write_text("User content.")
    for flags in (["--overwrite"], []):
        status, _, errors = command(*line.split(), *flags)
        assert status != 2, errors
        assert all(Path(name).read_bytes() != b"User content." for name in COMMANDS[line])


@pytest.mark.parametrize("suffix", [".mkv", ".mp4"])
def test_remuxed_output_is_treated_as_user_file(suffix):
    restore.deflicker("output.mp4", f"ours{suffix}")
    with av.open(f"ours{suffix}") as reader, av.open(f"master{suffix}", "w") as writer:
        writer.metadata.update(reader.metadata)
        stream = writer.add_stream_from_template(reader.streams.video[0])
        for packet in (packet for packet in reader.demux(video=0) if packet.size):
            packet.stream = stream
            writer.mux(packet)
    with pytest.raises(flickerlab.UsageError, match="overwrite=True"):
        restore.deflicker("output.mp4", f"master{suffix}")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("index.html", "<!doctype html><title>Our paper on flickerlab</title>"),
        ("result.json", '{"schema": 1, "metrics": {}}'),
        ("summary.md", "## flickerlab: notes\n"),
        ("junit.xml", '<?xml version="1.0"?><testsuites name="pytest tests"></testsuites>'),
        ("markers.edl", "TITLE: Cut\nFCM: NON-DROP FRAME\n\n001  001      V     C\nFix this |C:ResolveColorRed\n"),
    ],
)
def test_similar_file_does_not_match_output_signature(name, content):
    Path("out", name).write_text(content)
    with pytest.raises(flickerlab.UsageError, match=name):
        flickerlab.write_report("result.json", "out")


def test_inputs_and_outputs_of_other_kinds_are_not_replaced(command):
    restore.deflicker("output.mp4", "restored.mkv")
    for name in ("restored.mkv", "comparison.json"):
        assert command("measure", "output.mp4", "--metrics", "flicker@vbench", "--json", name)[0] == 2
    assert "over the input" in command("deflicker", "restored.mkv", "-o", "restored.mkv", "--overwrite")[2]


def test_python_save_requires_overwrite_to_replace_other_files():
    result, model = flickerlab.Result.load("result.json"), restore.load_model("restorers/window-flow.safetensors")
    Path("empty").touch()
    for name in ("empty", "result.json"):
        result.save(name)
        assert flickerlab.Result.load(name) == result
    restore.save_model(model, "restorers/retrofit.safetensors")
    for save in (result.save, lambda *arguments, **options: restore.save_model(model, *arguments, **options)):
        shutil.copy("opinion.safetensors", "other")
        with pytest.raises(flickerlab.UsageError, match="overwrite=True"):
            save("other")
        save("other", overwrite=True)
        assert Path("other").read_bytes() != Path("opinion.safetensors").read_bytes()


def test_limits_file_with_user_comments_is_not_replaced(command):
    line = next(line for line in COMMANDS if line.startswith("calibrate")).split()
    Path("a.toml").write_text(Path("limits.toml").read_text() + "# Agreed with the client.\n")
    assert command(*line)[0] == 2
    shutil.copy("limits.toml", "a.toml")
    assert command(*line)[0] == 0


@pytest.mark.parametrize("name", ["a.mkv", "frames", "."])
def test_rerun_removes_staging_directory_of_killed_process(name):
    source, destination = encode_video(Path("source.mkv"), footage.make_scene(4)), Path("out", name)
    script = f"""
import os, signal
from flickerlab.video.read import open_clip
from flickerlab.video.encoder.write import write_derived_clip
clip = open_clip("{source}")
def generate_frames():
    yield from ((frame, frame.read_rgb()) for frame in clip.iter_frames())
    os.kill(os.getpid(), signal.SIGKILL)
write_derived_clip("{destination}", clip, generate_frames())
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == -9
    (abandoned,) = Path("out").iterdir()
    with storage.open_staging_directory(Path("out")) as active_staging:
        assert not abandoned.exists()
        restore.deflicker(source, destination, warn=lambda _: None)
        assert active_staging.is_dir()
    assert list(Path("out").glob(".*")) == []
