"""Tests of the report files, each read back by a third-party parser."""

import csv
import io
import shutil

import junitparser
import numpy as np
import pycmx
import pytest
from markdown_it import MarkdownIt

import flickerlab
import footage
from flickerlab.results.result import Check, Color, Diagnosis, Event, InputInfo, Measurement, Result, Shot

REPORT_FILES = {"result.json", "index.html", "events.csv", "markers.edl", "junit.xml", "summary.md"}
MARKUP = "=1+1 <b>x</b> *y* _z_ `w` [a](b) | &amp; @name \x1b\udcff\n002  é"
ESCAPED_MARKUP = MARKUP.replace("\x1b", "\\x1b").replace("\udcff", "\\udcff").replace("\n", "\\n")


def make_event(first, last, kind="local_flicker", origin="added"):
    fields = {"box": (8, 16, 24, 32), "severity": 2.5, "description": MARKUP}
    return Event(kind=kind, origin=origin, first_frame=first, last_frame=last, **fields)


def write_sample_report(directory, rate=25.0, events=(), verdict="fail"):
    color = Color(matrix="rgb", range="full", transfer="sdr")
    info = InputInfo(
        name=MARKUP, kind="array", format="uint8", width=96, height=64, bit_depth=8, color=color, frame_rate=rate
    )
    statuses = {"wlpips": verdict, "detail": "pass", "motion": "skipped"}
    result = Result(
        verdict=verdict,
        checks=[Check(name=name, status=status, value=1, limit=2, reason=MARKUP) for name, status in statuses.items()],
        metrics={"wlpips": Measurement(value=0.25), "motion": Measurement(value=None)},
        events=list(events),
        diagnosis=[Diagnosis(name="ringing", finding=MARKUP, advice="Try less.")],
        shots=[Shot(first_frame=0, last_frame=200_000, metrics={})],
        inputs={"output": info},
        notes=[MARKUP],
        protocol={"anchor": None},
        provenance={},
    )
    assert "was an array" in flickerlab.write_report(result, directory).missing_images_reason
    assert Result.load(directory / "result.json") == result
    return directory


def test_csv_has_one_row_per_event_and_escapes_formulas(tmp_path):
    with (write_sample_report(tmp_path, events=[make_event(30, 33)]) / "events.csv").open(
        newline="", encoding="utf-8"
    ) as file:
        (row,) = csv.DictReader(file)
    assert [row[key] for key in ("first_frame", "timecode", "seconds", "height")] == ["30", "01:00:01:05", "1.2", "32"]
    assert row["description"] == f"'{ESCAPED_MARKUP}"


@pytest.mark.parametrize("rate", [24000 / 1001, 25, 30000 / 1001, 60])
def test_marker_timecodes_match_event_frames(tmp_path, rate):
    events = [
        make_event(107_892, 107_900),
        make_event(7, 9, "seam", "inherited"),
        make_event(7, 8),
        make_event(1800, 1800),
    ]
    text = (write_sample_report(tmp_path, rate, events) / "markers.edl").read_text("ascii")
    timecodes = [entry.edits[0].record_in for entry in pycmx.parse_cmx3600(io.StringIO(text)).events]
    frames_per_field = round(rate) * np.array([3600, 60, 1, 1 / round(rate)])
    starts = [
        round(np.array(timecode.split(":"), int) @ frames_per_field) - 3600 * round(rate) for timecode in timecodes
    ]
    assert starts == [7, 1800, 107_892]
    assert [line.split("|")[1:] for line in text.splitlines() if "|" in line] == [
        ["C:ResolveColorBlue ", "M:Seam ", "D:3"],
        ["C:ResolveColorRed ", "M:Local flicker ", "D:1"],
        ["C:ResolveColorRed ", "M:Local flicker ", "D:9"],
    ]


@pytest.mark.parametrize(("verdict", "totals"), [("fail", (1, 0)), ("inconclusive", (0, 1)), ("pass", (0, 0))])
def test_junit_succeeds_only_for_pass_verdict(tmp_path, verdict, totals):
    (suite,) = junitparser.JUnitXml.fromfile(str(write_sample_report(tmp_path, verdict=verdict) / "junit.xml"))
    assert (suite.name, suite.tests, suite.skipped, (suite.failures, suite.errors)) == (ESCAPED_MARKUP, 3, 1, totals)
    assert {outcome.message for case in suite for outcome in case.result} == {ESCAPED_MARKUP}


def test_markdown_escapes_markup(tmp_path):
    text = (write_sample_report(tmp_path, events=[make_event(n, n) for n in range(50)]) / "summary.md").read_text(
        "utf-8"
    )
    blocks = MarkdownIt().enable("table").parse(text)
    spans = [span for block in blocks for span in block.children or []]
    assert {span.type for span in spans} == {"text", "code_inline", "strong_open", "strong_close"}
    assert sum(ESCAPED_MARKUP in span.content.replace("\N{WORD JOINER}", "") for span in spans) == 4
    assert not any("@name" in span.content for span in spans if span.type == "text")
    assert sum(block.type == "tr_open" for block in blocks) == 1 + 10 + 1 + 2


@pytest.fixture
def clips(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    truth = footage.make_scene(6)
    footage.save_clip("truth.mkv", truth, crf=10)
    footage.save_clip("bad.mkv", footage.add_noise(truth, 0.06), crf=10)


def test_report_can_be_regenerated_from_saved_result(clips, command, tmp_path):
    arguments = "check bad.mkv --reference truth.mkv --reference-color bt601 --report out --json -"
    status, output, errors = command(*arguments.split())
    directory = tmp_path / "out"
    assert (status, output) == (1, (directory / "result.json").read_text())
    assert "index.html" in errors
    assert {path.name for path in directory.iterdir()} == REPORT_FILES
    page, original_stat = (directory / "index.html").read_text("utf-8"), (directory / "result.json").stat()
    assert "data:image/webp" in page

    shutil.move("truth.mkv", "moved.mkv")
    for options, cause in (("", "does not exist"), ("--reference bad.mkv", "differs from the reference")):
        status, _, errors = command("report", "out", *options.split())
        assert status == 0
        assert cause in errors
        assert cause in (page_without_images := (directory / "index.html").read_text("utf-8"))
        assert "data:image" not in page_without_images
    assert command("report", "out", "--reference", "moved.mkv")[0] == 0
    assert (directory / "index.html").read_text("utf-8") == page
    assert (directory / "result.json").stat().st_ino == original_stat.st_ino

    shutil.copy(directory / "result.json", "run.json")
    assert command("report", "run.json")[0] == 0
    assert {path.name for path in (tmp_path / "run-report").iterdir()} == REPORT_FILES
    assert "with no source" in command("report", "out", "--source", "moved.mkv")[2]


def test_measure_writes_report_without_reference_or_source(clips, command, tmp_path):
    assert command("measure", "bad.mkv", "--metrics", "coverage", "--report", "out")[0] == 0
    page = (tmp_path / "out" / "index.html").read_text("utf-8")
    assert "The worst shot" in page
    assert "data:image/webp" in page


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--report truth.mkv", "not a writable directory"),
        ("--report linked", "write over the input"),
        ("--report out --json out", "another path for --json"),
        ("--report out --json out/index.html", "another path for --json"),
    ],
)
def test_invalid_report_directory_is_rejected_before_measurement(clips, command, tmp_path, monkeypatch, options, cause):
    (tmp_path / "linked").mkdir()
    (tmp_path / "linked" / "events.csv").symlink_to(tmp_path / "truth.mkv")
    monkeypatch.setattr(
        flickerlab, "check", lambda *_, **__: pytest.fail("check ran before the outputs were validated")
    )
    status, _, errors = command("check", "truth.mkv", *options.split())
    assert status == 2
    assert cause in errors


@pytest.mark.parametrize(
    ("rate", "frame", "expected"),
    [(120, 119, "01:00:01:00"), (120, 118, "01:00:00:59"), (240, 600, "01:00:02:30"), (25, 25 * 86_400, "01:00:00:00")],
)
def test_timecode_is_valid_at_any_rate_and_length(tmp_path, rate, frame, expected):
    text = (write_sample_report(tmp_path, rate, [make_event(frame, frame + 1)]) / "markers.edl").read_text("ascii")
    assert next(iter(pycmx.parse_cmx3600(io.StringIO(text)).events)).edits[0].record_in == expected
