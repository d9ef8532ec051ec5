"""The ranking rule and the report files, on synthetic scores."""

import csv
import itertools
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt
from rich.console import Console
from scipy import stats

import flickerlab
import footage
from flickerlab.comparison.ranking import rank_candidates
from flickerlab.report.comparison_exports import render_comparison
from flickerlab.report.comparison_table import build_rows
from flickerlab.results.comparison import Column, Comparison, Method, Score, average_over_clips
from flickerlab.results.result import Measurement
from flickerlab.video.read import open_clip

INPUTS = {"output": open_clip(footage.make_scene(1)).info}


def make_method(name, added, psnr=30.0, detail=0.8, *, error=0.0, coverage=0.9, faults=(), kind="candidate"):
    values = {"wlpips_added": added, "psnr": psnr, "detail": detail, "coverage": coverage}
    metrics = {key: Measurement(value=value) for key, value in values.items() if value is not None}
    metrics["wlpips_added"] = Measurement(value=added, standard_error=error, degrees_of_freedom=20)
    metadata = {"notes": [], "inputs": INPUTS, "protocol": {"frames": [0, 8]}, "provenance": {}}
    score = Score(metrics=metrics, faults=list(faults), **metadata)
    return Method(name=name, kind=kind, metrics=metrics, clips={"walk_1": score})


def rank_permutations(methods, noise_floor, blurred_score=None, role="reference"):
    """Rank `methods`, and assert that every permutation gives the same outcome."""
    first, *others = (
        rank_candidates(order, role, noise_floor, lambda *_: blurred_score) for order in itertools.permutations(methods)
    )
    assert all(other.model_dump_json() == first.model_dump_json() for other in others)
    return first


def test_ties_are_not_transitive():
    chain = [make_method("a", 0.010, 28), make_method("b", 0.014, 29), make_method("c", 0.018, 35)]
    assert rank_permutations(chain, 0.005).standings == {"b": "winner", "a": "tied", "c": "behind"}
    assert rank_permutations(chain, 0.001).winner == "a"
    assert rank_permutations(chain, 0.01).winner == "c"


def test_tie_margin_defaults_to_sampling_uncertainty():
    # Welch's margin for two errors of 0.002 with 20 degrees of freedom each.
    margin = stats.t.ppf(0.975, 40) * 0.002 * 2**0.5
    for fraction, winner in ((0.99, "b"), (1.01, "a")):
        outcome = rank_permutations(
            [make_method("a", 0, 28, error=0.002), make_method("b", fraction * margin, 29, error=0.002)], None
        )
        assert outcome.winner == winner
        assert "No noise floor was given" in outcome.reasons[-1]


def test_tie_with_equal_or_missing_psnr_has_no_winner():
    assert rank_permutations([make_method("a", 0.01), make_method("b", 0.011)], 0.005).winner is None
    outcome = rank_permutations([make_method("a", 0.01, None), make_method("b", 0.011, None)], 0.005, role="source")
    assert outcome.standings == {"a": "tied", "b": "tied"}
    assert "no PSNR" in outcome.reasons[0]


def test_blur_disqualifies_only_if_it_explains_the_lead():
    methods = [make_method("soft", 0.01, 33, detail=0.5), make_method("sharp", 0.05, 27, detail=0.9)]
    assert rank_permutations(methods, 0.002, blurred_score=0.012).standings == {"sharp": "winner", "soft": "blurrier"}
    assert rank_permutations(methods, 0.002, blurred_score=0.04).standings == {"soft": "winner", "sharp": "behind"}
    noisy = [make_method("exact", 0.0, detail=1.0), make_method("noisy", 0.1, detail=1.5)]
    assert rank_permutations(noisy, 0.002, blurred_score=0.0).winner == "exact"


def test_no_winner_with_failed_sanity_checks_or_low_coverage():
    assert rank_permutations([make_method("a", 0, faults=["frozen"])], None).standings == {"a": "faulty"}
    outcome = rank_permutations([make_method("a", 0.01, coverage=0.3), make_method("b", 0.05, coverage=0.3)], None)
    assert outcome.winner is None
    assert "walk_1" in outcome.reasons[0]


def test_mean_has_t_interval_and_requires_every_clip():
    values = [28.1, 30.4, 25.9, 31.0]
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert average_over_clips(dict(zip("abcd", values, strict=True))).interval == pytest.approx(tuple(expected))
    assert average_over_clips({"a": 1.0}).interval is None
    assert average_over_clips({"a": 1.0, "b": None}) == Measurement(value=None, reason="it has no value on b")


NAMES = [
    r"a_b 5% & #1 $x^{2$ ~\input{none} <b>|</b>",
    '[1] λ×2 é--"`',  # noqa: RUF001
    "*star* \x1b[31m[red]",
    "=1+1",
    "_<script>alert(1)</script>",
]


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    candidates = [make_method(name, 0.01 * i, 30 + i, faults=["frozen"] * (i == 0)) for i, name in enumerate(NAMES)]
    comparison = Comparison(
        outcome=rank_candidates(candidates, "reference", 0.001, None),
        columns=[Column(name=name, summary="", higher_is_better=name == "psnr") for name in ("psnr", "wlpips_added")],
        clips=["walk_1"],
        methods=[*candidates, make_method("Ground truth", 0.0, float("inf"), 1.0, kind="reference")],
        notes=NAMES,
        files=[],
        protocol={
            "anchor": "reference",
            "sampling": "exhaustive",
            "crop_border": 0,
            "align": False,
            "flow": {"name": "dis"},
        },
        provenance={"flickerlab": "0"},
    )
    return comparison, flickerlab.write_comparison(comparison, tmp_path_factory.mktemp("table")).parent


def test_baselines_and_faulty_methods_are_not_bold(report):
    bold = [[cell.best for cell in line.cells] for line in build_rows(report[0])]
    assert bold == [[0, 0], [0, 1], [0, 0], [0, 0], [1, 0], [0, 0]]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_table_compiles(report):
    directory = report[1]
    paper = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{table}\end{document}"
    (directory / "paper.tex").write_text(paper)
    process = subprocess.run(["pdflatex", "-halt-on-error", "paper"], cwd=directory, capture_output=True, input=b"")
    assert process.returncode == 0, process.stdout[-800:]
    assert b"Missing character" not in (directory / "paper.log").read_bytes()
    assert r"{}*star*" in (directory / "table.tex").read_text()


class TextCollector(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.texts = []
        self.feed(page)

    def handle_data(self, data):
        self.texts.append(data.strip().rstrip("‡"))


def test_method_names_are_escaped(report):
    comparison, directory = report
    escaped_names = {name.replace("\x1b", r"\x1b") for name in NAMES}
    assert escaped_names <= set(TextCollector((directory / "comparison.html").read_text()).texts)
    page = MarkdownIt().enable("table").render((directory / "table.md").read_text())
    assert escaped_names <= set(TextCollector(page.replace("\N{WORD JOINER}", "")).texts)
    for name in ("table.csv", "per_clip.csv"):
        assert "'=1+1" in [row["method"] for row in csv.DictReader((directory / name).read_text().splitlines())]
    console = Console(width=200, force_terminal=False)
    with console.capture() as captured:
        console.print(render_comparison(comparison, 200))
    assert all(name in captured.get() for name in escaped_names)


def test_narrow_terminal_truncates_no_value(report):
    comparison = report[0]
    console = Console(width=21, force_terminal=False)
    with console.capture() as captured:
        console.print(render_comparison(comparison, 21))
    assert all(cell.value in captured.get() for line in build_rows(comparison) for cell in line.cells)


def test_comparison_json_round_trips(report):
    assert Comparison.load(report[1] / "comparison.json") == report[0]
