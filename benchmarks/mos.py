"""Measure how the opinion model ranks degradation levels on held-out footage: python -m benchmarks.mos [DIRECTORY]

The labels are synthetic degradation levels, so the result shows that the model learns, not that it predicts viewers.
The dataset and models are saved in DIRECTORY. `python -m benchmarks.mos_speed` measures speed and memory.
"""

import contextlib
import csv
import io
import json
import re
import sys
import tempfile
from pathlib import Path

import flickerlab
from benchmarks import mos_set
from flickerlab.cli.app import app
from flickerlab.opinion.agreement import compute_agreement

EPOCHS = 30
NOT_IN_PAPER = "magnitudes"
ABLATIONS = (
    "temporal-guidance", "segmentation", "adaptive-capacity", "coarse", "fine", "gat", "gru", "top-k", "stage-1",
    "stage-2", "spatial-guidance", "guidance",
)  # fmt: skip


def _run_command(*arguments):
    with contextlib.redirect_stdout(io.StringIO()):
        app([*map(str, arguments)], standalone_mode=False)


def _read_rows(manifest):
    with manifest.open(newline="") as file:
        return list(csv.DictReader(file))


def _write_rows(manifest, rows):
    with manifest.open("w", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    return manifest


def _print_srcc_row(name, rows, scores):
    def format_srcc(kinds):
        pairs = [(float(row["mos"]), score) for row, score in zip(rows, scores, strict=True) if row["kind"] in kinds]
        return f"{compute_agreement(*zip(*pairs, strict=True)).srcc:.3f}"

    cells = [format_srcc(mos_set.DEGRADATIONS), *(format_srcc([kind]) for kind in mos_set.DEGRADATIONS)]
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def _train_and_evaluate(name, manifest, *options, test_manifest=None):
    """Run `mos train` and `mos evaluate`, print the SRCC row, and return the manifest rows of the held-out sources."""
    model, table = (manifest.with_name(re.sub(r"\W+", "-", name) + suffix) for suffix in (".safetensors", ".json"))
    _run_command("mos", "train", manifest, "--model", model, "--epochs", EPOCHS, *options)
    _run_command("mos", "evaluate", test_manifest or manifest, "--model", model, "--json", table)
    scores = {Path(clip["output"]).name: clip["predicted"] for clip in json.loads(table.read_text())}
    rows = [row for row in _read_rows(test_manifest or manifest) if row["output"] in scores]
    _print_srcc_row(name, rows, [scores[row["output"]] for row in rows])
    return rows


def benchmark_models(manifest):
    test_rows = _train_and_evaluate("Default", manifest)
    _train_and_evaluate("The magnitudes alone", manifest, "--without", "coarse,fine")
    _train_and_evaluate("The paper's inputs", manifest, "--without", NOT_IN_PAPER)
    paper_options = "--learning-rate", 1e-5, "--dropout", 1, "--epochs", 100
    _train_and_evaluate(
        "The paper's inputs, learning rate, dropout and epochs", manifest, "--without", NOT_IN_PAPER, *paper_options
    )
    return test_rows


def benchmark_metrics(manifest, test_rows):
    signs = {"psnr": -1, "wlpips_added": 1, "inconsistency": 1}
    clips = ((manifest.with_name(row[role]) for role in ("output", "reference")) for row in test_rows)
    results = [flickerlab.measure(*pair, metrics=signs).metrics for pair in clips]
    for name, sign in signs.items():
        scored = [(row, measurements[name].value) for row, measurements in zip(test_rows, results, strict=True)]
        rows, values = zip(*((row, sign * value) for row, value in scored if value is not None), strict=True)
        _print_srcc_row(f"`{name}`, {len(rows)} clips", rows, values)


def benchmark_ablations(manifest):
    for part in ABLATIONS:
        _train_and_evaluate(f"The paper's inputs, without `{part}`", manifest, "--without", f"{NOT_IN_PAPER},{part}")


def benchmark_deformable(manifest, test_rows):
    """End-to-end training is slow on a CPU, so use one crop of each test source and of 6 other sources."""
    held_out = {row["source"] for row in test_rows}
    rows = [row for row in _read_rows(manifest) if row["reference"].endswith("-0.mkv")]
    training_sources = [source for source in dict.fromkeys(row["source"] for row in rows) if source not in held_out][:6]
    small_manifest = _write_rows(
        manifest.with_name("small.csv"), [row for row in rows if row["source"] in training_sources]
    )
    test_manifest = _write_rows(manifest.with_name("scored.csv"), [row for row in rows if row["source"] in held_out])
    for name, epochs in (("without DW-SA", 0), ("with an epoch of DW-SA", 1)):
        options = "--without", NOT_IN_PAPER, "--batch", 4, "--end-to-end", epochs
        _train_and_evaluate(
            f"Small set: the paper's inputs, {name}", small_manifest, *options, test_manifest=test_manifest
        )


def main(directory):
    manifest = mos_set.generate_dataset(directory)
    print(f"| SRCC with the damage level | all | {' | '.join(mos_set.DEGRADATIONS)} |")
    test_rows = benchmark_models(manifest)
    benchmark_metrics(manifest, test_rows)
    benchmark_ablations(manifest)
    benchmark_deformable(manifest, test_rows)
    for name, rows in (("In all", _read_rows(manifest)), ("Held out", test_rows)):
        print(f"{name}: {len(rows)} clips of {len({row['source'] for row in rows})} sources")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(sys.argv[1] if sys.argv[1:] else temporary_directory))
