"""The `flickerlab mos` commands and the `flickerlab.opinion.mos` API."""

import csv
import json
import shutil

import pytest
import safetensors.torch
import torch

import flickerlab
import footage
from flickerlab.opinion import mos
from flickerlab.opinion.tig import checkpoint, features, training
from flickerlab.opinion.tig.model import Model

FAST_OPTIONS = {"without": "coarse,fine", "epochs": 12, "batch": 4}
"""Training options that load no backbone."""
HEADER = "output,reference,mos,source"


@pytest.fixture(scope="module")
def dataset_directory(tmp_path_factory):
    """A directory with five sources at four noise levels, ratings derived from the levels, and a trained model."""
    directory, rows = tmp_path_factory.mktemp("set"), [HEADER]
    for source in range(5):
        reference = footage.make_scene(4, (64, 48), seed=source)
        footage.save_clip(directory / f"{source}.mkv", reference)
        for level in range(4):
            footage.save_clip(
                directory / f"{source}-{level}.mkv", footage.add_noise(reference, 0.004 * 2**level, source)
            )
            rows.append(f"{source}-{level}.mkv,{source}.mkv,{4.5 - level},scene {source}")
    (directory / "manifest.csv").write_text("\n".join(rows))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FLICKERLAB_CACHE", str(directory / "cache"))
        mos.train(directory / "manifest.csv", directory / "model.safetensors", **FAST_OPTIONS)
    return directory


@pytest.fixture
def directory(dataset_directory, tmp_path, monkeypatch):
    shutil.copytree(dataset_directory, tmp_path, dirs_exist_ok=True)
    monkeypatch.setenv("FLICKERLAB_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_train_evaluate_predict_and_correlate(directory, command):
    status, output_text, _ = command(
        "mos", "train", "manifest.csv", "-o", "new", "--without", "Coarse,fine", "--epochs", 12, "--batch", 4
    )
    assert (status, "Trained on 3 sources" in output_text, "Test: SRCC 1.000" in output_text) == (0, True, True)
    assert (directory / "new").read_bytes() == (directory / "model.safetensors").read_bytes()

    status, json_text, output_text = command("mos", "evaluate", "manifest.csv", "--model", "new", "--json", "-")
    clips = json.loads(json_text)
    assert (status, [clip["split"] for clip in clips], "Excluded 16 clips" in output_text) == (0, ["test"] * 4, True)
    assert [clip["predicted"] for clip in clips] == pytest.approx([4.5, 3.5, 2.5, 1.5], abs=0.8)
    output, reference, predicted = (clips[1][key] for key in ("output", "reference", "predicted"))
    assert mos.predict(output, reference, "new", cache=False) == predicted
    assert (
        command("mos", "predict", output, "--reference", reference, "--model", "new")[1]
        == f"{predicted:.3f}  {output}\n"
    )

    assert (
        command("mos", "predict", "--manifest", "manifest.csv", "--model", "new", "--csv", "a.csv", "--json", "a.json")[
            0
        ]
        == 0
    )
    expected = mos.evaluate("manifest.csv", "new", include_seen=True).agreement.srcc
    for table in ("a.csv", "a.json"):
        result = json.loads(command("correlate", table, "--metrics", "predicted", "--json", "-")[1])
        assert result["metrics"]["predicted"]["srcc"]["value"] == pytest.approx(expected)


def test_spreadsheet_dialect_manifest_trains_identical_model(directory):
    rows = list(csv.reader((directory / "manifest.csv").read_text().splitlines()[1:]))[::-1]
    lines = [f"{s.upper() + '.' if i % 4 else s};{m.replace('.', ',')};{o};{r}" for i, (o, r, m, s) in enumerate(rows)]
    (directory / "typed.csv").write_text(
        "\r\n".join(["\ufeffOur study", "", "Source;MOS;Distorted;Reference", *lines, ";;;"])
    )
    mos.train("typed.csv", "new", **FAST_OPTIONS)
    assert (directory / "new").read_bytes() == (directory / "model.safetensors").read_bytes()


def test_renamed_training_source_is_detected_by_content_hash(directory):
    (directory / "renamed.csv").write_text((directory / "manifest.csv").read_text().replace("scene", "=shot"))
    result = mos.evaluate("renamed.csv", "model.safetensors")
    assert (len(result.clips), result.left_out, "'=shot" in result.to_csv()) == (4, 16, True)


def make_interrupting_callback(step, stage_name):
    def report_progress(stage, done, total):
        if stage == stage_name and done == step:
            raise KeyboardInterrupt

    return report_progress


def test_interrupted_training_resumes_to_identical_weights(directory, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(checkpoint, "SAVE_INTERVAL_SECONDS", 0)
        mos.train("manifest.csv", "new", **FAST_OPTIONS, progress=make_interrupting_callback(7, "Training"))
    assert not (directory / "new").exists()
    totals = {}
    mos.train("manifest.csv", "new", **FAST_OPTIONS, progress=lambda stage, done, total: totals.update({stage: total}))
    assert totals["Training, resumed"] == 36 - 7
    assert (directory / "new").read_bytes() == (directory / "model.safetensors").read_bytes()
    assert not list(directory.glob("*.checkpoint"))


def test_end_to_end_training_updates_all_deformable_weights_and_resumes(tmp_path, monkeypatch):
    rows = [HEADER]
    for source, level in ((0, 0), (0, 1), (1, 0), (1, 1), (2, 0), (2, 1)):
        reference = footage.make_scene(2, seed=source)
        clips = (footage.add_noise(reference, 0.01 + 0.04 * level), reference)
        names = [footage.save_clip(tmp_path / f"{source}-{level}-{n}.mkv", clip).name for n, clip in enumerate(clips)]
        rows.append(f"{','.join(names)},{level},{source}")
    (manifest := tmp_path / "manifest.csv").write_text("\n".join(rows))
    # Weight decay would also update weights that receive no gradient.
    monkeypatch.setattr(training, "_WEIGHT_DECAY", 0)
    options = {"without": "fine", "epochs": 1, "end_to_end": 1, "batch": 1, "dropout": 0}
    uninterrupted = mos.train(manifest, tmp_path / "whole", **options)
    initial_model = training.initialize_model(
        uninterrupted.model.card,
        [training.TrainingExample({p: torch.ones(1, w).numpy() for p, w in (("coarse", 1536), ("magnitudes", 6))}, 0)],
    )
    before, after = initial_model.deformable.state_dict(), Model.load(tmp_path / "whole").deformable.state_dict()
    assert [name for name in before if torch.equal(before[name], after[name])] == []
    clip = uninterrupted.test.clips[0]
    assert mos.predict(clip.output, clip.reference, tmp_path / "whole", cache=False) == clip.predicted

    monkeypatch.setattr(checkpoint, "SAVE_INTERVAL_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        mos.train(
            manifest, tmp_path / "resumed", **options, progress=make_interrupting_callback(1, "Training end to end")
        )
    mos.train(manifest, tmp_path / "resumed", **options)
    assert (tmp_path / "resumed").read_bytes() == (tmp_path / "whole").read_bytes()


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("gone.mkv,0.mkv,3,scene 0", "line 22: gone.mkv does not exist"),
        ("0.mkv,0.mkv,good,scene 0", "line 22: the mos must be a number"),
        ("0.mkv,0.mkv,3,", "line 22: the source is empty"),
        ("./0-1.mkv,0.mkv,3,scene 0", "line 22: ./0-1.mkv is listed twice"),
        ("0.mkv,0.mkv,3,another", "line 22: the source is 'another', but its reference is that of 'scene 0'"),
        ("late.mkv,early.mkv,3,scene 9", "line 22: The output"),
    ],
)
def test_invalid_row_is_reported_before_networks_load(directory, command, monkeypatch, row, message):
    clip = footage.make_scene(9, seed=9, speed=3)
    footage.save_clip("late.mkv", clip[1:]), footage.save_clip("early.mkv", clip[:-1])
    (directory / "manifest.csv").write_text((directory / "manifest.csv").read_text() + f"\n{row}")
    monkeypatch.setattr(features, "FrameFeatureExtractor", None)
    status, _, output_text = command("mos", "train", "manifest.csv", "-o", "new", "--without", "coarse,fine")
    assert (status, message in output_text) == (2, True), output_text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("predict 0-1.mkv --reference 0.mkv", "flickerlab mos train"),
        ("predict 0-1.mkv --model model.safetensors", "--reference"),
        ("predict 0-1.mkv --reference 0.mkv --model manifest.csv", "not an opinion model"),
        ("evaluate manifest.csv --model model.safetensors --csv manifest.csv", "write over the input"),
        ("evaluate manifest.csv --model model.safetensors --json model.safetensors", "write over the input"),
        ("train manifest.csv -o 3-1.mkv", "write over the input"),
        ("train manifest.csv -o new --without gru,lstm", "unknown component 'lstm'"),
        ("train manifest.csv -o new --without stage-1,stage-2", "at least one stage"),
        ("train manifest.csv -o new --without coarse --end-to-end 1", "--without cannot include coarse or dw-sa"),
        ("train manifest.csv -o new --learning-rate nan", "--learning-rate"),
    ],
)
def test_invalid_arguments_are_rejected(directory, command, arguments, message):
    status, _, output_text = command("mos", *arguments.split())
    assert (status, message in output_text) == (2, True), output_text


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda state, card: state.pop("head.second.regress.bias"), "Missing key"),
        (lambda state, card: state.update(extra=torch.ones(1)), "Unexpected key"),
        (lambda state, card: state["head.centre"].fill_(torch.nan), "NaN"),
        (lambda state, card: card.update(format=2), "format 1"),
        (lambda state, card: card["protocol"].update(version=0), "different feature protocol"),
    ],
)
def test_load_rejects_corrupt_or_incompatible_model(dataset_directory, tmp_path, corrupt, message):
    model = Model.load(dataset_directory / "model.safetensors")
    state, card = model.state_dict(), json.loads(model.card.to_json())
    corrupt(state, card)
    safetensors.torch.save_file(state, tmp_path / "changed", {"flickerlab.mos": json.dumps(card)})
    with pytest.raises(flickerlab.InputError, match=message):
        Model.load(tmp_path / "changed")
