"""Backward compatibility: every release must read these synthetic files of each released format. Never regenerate."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch

import flickerlab
from flickerlab import restore
from flickerlab.api.fvd import FvdResult
from flickerlab.api.limits import load_limits
from flickerlab.opinion import mos
from flickerlab.opinion.correlation import Correlation
from flickerlab.opinion.study.analysis import Analysis
from flickerlab.restore.degradation.run import DegradationRecord
from flickerlab.restore.flow import Flows
from flickerlab.restore.training.run_directory import TrainingLog
from flickerlab.video.read import open_clip

STORED_DIRECTORY = Path(__file__).parent / "stored" / "format-1"
EXPECTED = json.loads((STORED_DIRECTORY / "expected.json").read_text())


@pytest.fixture(autouse=True)
def stored_files_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED_DIRECTORY, tmp_path / "stored"))


@pytest.mark.parametrize(
    ("record_class", "filename"),
    [
        (flickerlab.Result, "result.json"),
        (flickerlab.Comparison, "comparison.json"),
        (DegradationRecord, "damage.json"),
        (TrainingLog, "run/log.json"),
        (FvdResult, "fvd.json"),
        (Correlation, "correlation.json"),
        (Analysis, "analysis.json"),
    ],
)
def test_record_round_trips_without_loss(record_class, filename):
    assert json.loads(record_class.load(filename).to_json()) == json.loads(Path(filename).read_text())


def test_mos_predictions_load_as_correlation_table():
    rows = json.loads(Path("predictions.json").read_text())
    correlation = flickerlab.correlate("predictions.json", "predicted")
    assert correlation.metrics["predicted"].scores == [row["predicted"] for row in rows]
    assert correlation.ratings == [row["mos"] for row in rows]
    assert correlation.sources == [row["source"] for row in rows]


def test_stored_result_and_comparison_render_reports():
    assert flickerlab.write_report("result.json", "report").missing_images_reason is None
    assert "Same wins" in flickerlab.write_comparison(flickerlab.Comparison.load("comparison.json"), "t").read_text()


def test_stored_limits_and_reviews_apply():
    result = flickerlab.check("output.mp4", "truth.mp4", limits="limits.toml", reviews="reviews")
    limits = {check.name: check.limit for check in result.checks}
    assert (limits["psnr"], limits["wlpips_added"], result.review.note) == (32.265, -0.0023, "It pulses.")
    assert load_limits("limits.toml").noise_floor == {"psnr": 0.0128, "wlpips_added": 0.00231}
    assert flickerlab.check("frames", reviews="reviews").review.by == "QC"


def test_array_content_hash_is_stable():
    clip = np.arange(2 * 32 * 32 * 3).reshape(2, 32, 32, 3).astype(np.uint8)
    assert open_clip(clip).content_hash == "a5421a0aed5d7ccfc2f45da4be321c1cf303c0dc4b8b19439bc12da45e022a9f"


@pytest.mark.parametrize("name", ["study-acr", "study-pairs"])
def test_stored_votes_reproduce_scores(name):
    with closing(sqlite3.connect("study.sqlite")) as database:
        database.executescript(Path(f"{name}.sql").read_text())
    scores = {method: score.value for method, score in flickerlab.analyse_study(".").methods.items()}
    assert scores == pytest.approx(EXPECTED[name])


def test_stored_opinion_model_reproduces_score():
    assert mos.predict("output.mp4", "truth.mp4", "opinion.safetensors") == pytest.approx(EXPECTED["opinion"], abs=0.01)


@pytest.mark.parametrize("name", ["window-flow", "recurrent-deformable", "bidirectional-attention", "retrofit"])
def test_stored_restorer_reproduces_output(name):
    model = restore.load_model(f"restorers/{name}.safetensors")
    clip = 0.5 + 0.3 * torch.sin(0.37 * torch.arange(3 * 3 * 32 * 32).view(1, 3, 3, 32, 32))
    flows = [Flows(*(torch.full((1, 2, 2, 32, 32), step) for step in (0.7, -0.7)))] * model.needs_flow
    assert model(clip, *flows).flatten()[::3001].tolist() == pytest.approx(EXPECTED[name], abs=1e-4)


def test_stored_training_run_resumes():
    sizes = {"channels": 2, "blocks": 0, "steps": 4, "batch": 1, "frames": 3, "crop": 32}
    plan = restore.Plan(**sizes, temporal_loss="pixels", degradation=restore.Degradation(scale=2))
    with pytest.warns(UserWarning, match="at step 2 of 4"):
        assert [entry.step for entry in restore.train("truth.mp4", "run", plan).entries] == [0, 2, 4]
