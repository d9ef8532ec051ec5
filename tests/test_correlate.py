"""Agreement between ratings and metrics."""

import csv
import json
from itertools import combinations

import numpy as np
import pytest
from scipy import stats
from scipy.optimize import curve_fit

import flickerlab
from flickerlab.opinion.agreement import compute_agreement, fit_logistic
from flickerlab.opinion.correlation import Correlation
from flickerlab.opinion.jackknife import compute_jackknife_margins

ROWS = [("a", 1.2, 20), ("a", 2.0, 25), ("b", 2.9, 24), ("b", 3.1, 30), ("c", 4.4, 33), ("c", 4.6, 39), ("d", 3, 31)]


def write_table(path, rows=ROWS, header=("source", "mos", "psnr")):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def test_agreement_matches_definitions_with_ties():
    ratings, scores = np.random.default_rng(0).integers(1, 6, (2, 30))
    ranks = [[(series < value).sum() + (series == value).sum() / 2 for value in series] for series in (ratings, scores)]
    a, b = (np.sign([x - y for x, y in combinations(series, 2)]) for series in (ratings, scores))
    tau, rmse = a @ b / np.sqrt((a @ a) * (b @ b)), np.linalg.norm(ratings - scores) / 30**0.5
    expected = np.corrcoef(ranks)[0, 1], tau, np.corrcoef(ratings, scores)[0, 1], rmse
    assert compute_agreement(ratings, scores) == pytest.approx(expected)
    assert np.isnan(compute_agreement(ratings, np.ones(30)).srcc)


def test_srcc_and_fit_match_baselines_on_published_ratings(data, command, tmp_path):
    (path,) = (data / "ratings").glob("*.json")
    expected = {"psnr": 0.495, "vmaf": 0.652, "lpips-vgg": -0.709, "cvqa-fr": 0.744}
    status, out, _ = command("correlate", path, "--metrics", ",".join(expected), "--json", tmp_path / "r.json")
    correlation = Correlation.load(tmp_path / "r.json")
    assert (status, correlation.source, len(set(correlation.sources))) == (0, "source", 6)
    for name, srcc in expected.items():
        metric = correlation.metrics[name]
        assert metric.srcc.interval[0] < round(metric.srcc.value, 3) == srcc < metric.srcc.interval[1]
        assert f"{srcc:.3f}" in out

        def compute_standard_logistic(x, high, low, centre, width):
            return low + (high - low) / (1 + np.exp(-(x - centre) / abs(width)))

        x = np.array(metric.scores)
        fitted, _ = curve_fit(
            compute_standard_logistic, x, correlation.ratings, [5, 1, x.mean(), x.std()], maxfev=20_000
        )
        assert (
            metric.fitted_rmse.value
            <= compute_agreement(correlation.ratings, compute_standard_logistic(x, *fitted)).rmse + 1e-4
        )


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (-1, 0), (1e-9, 0), (-1e9, 5e12)])
def test_logistic_fit_is_scale_invariant_and_robust_to_outlier(scale, shift):
    scores = np.append(np.random.default_rng(0).normal(size=40), 1e4)
    ratings, scores = 1 + 4 / (1 + np.exp(-3 * (scores - 0.4))), scores * scale + shift
    assert fit_logistic(ratings, scores)(scores) == pytest.approx(ratings, abs=1e-3)


def test_logistic_fit_is_monotonic_with_rmse_at_most_linear_fit():
    random = np.random.default_rng(0)
    for noise in (0, 0.1, 1, 10) * 3:
        scores = random.standard_cauchy(random.integers(5, 30)).round(1)
        ratings = scores + noise * random.normal(size=len(scores))
        curve, line = fit_logistic(ratings, scores), np.polynomial.Polynomial.fit(scores, ratings, 1)
        assert compute_agreement(ratings, curve(scores)).rmse <= compute_agreement(ratings, line(scores)).rmse + 1e-9
        assert (np.diff(curve(np.sort(scores))) * curve.gain >= 0).all()


def test_jackknife_of_mean_equals_t_interval_of_group_means():
    values = np.random.default_rng(0).normal(size=(7, 5))
    (margin,) = compute_jackknife_margins(
        lambda row_mask: values.ravel()[row_mask].mean(keepdims=True), np.arange(7).repeat(5)
    )
    assert margin == pytest.approx(
        stats.ttest_1samp(values.mean(1), values.mean()).confidence_interval()[1] - values.mean()
    )


def test_duplicate_rows_within_source_do_not_narrow_interval(tmp_path):
    once, repeated = (
        flickerlab.correlate(write_table(tmp_path / "t.csv", ROWS * n), "PSNR").metrics["PSNR"] for n in (1, 4)
    )
    assert repeated.plcc.interval == pytest.approx(once.plcc.interval)
    ungrouped = flickerlab.correlate(write_table(tmp_path / "t.csv", ROWS * 2, ("name", "mos", "psnr")), "psnr")
    assert "independent" in ungrouped.notes[0]
    assert np.ptp(ungrouped.metrics["psnr"].plcc.interval) < np.ptp(once.plcc.interval)
    two_sources = flickerlab.correlate(write_table(tmp_path / "t.csv", ROWS[:4] * 2), "psnr")
    assert (two_sources.metrics["psnr"].srcc.interval, "3 sources" in two_sources.notes[0]) == (None, True)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([*ROWS, ("e", 3, "n/a")], "line 9: the psnr must be a number"),
        ([*ROWS, ("e", 3, "inf")], "line 9: the psnr must be a number"),
        ([*ROWS, ("e", "", 30)], "line 9: the mos is empty"),
        ([*ROWS, ("", 3, 30)], "line 9: the source is empty"),
        ([(name, mos, 30) for name, mos, _ in ROWS], "psnr is 30 in every row"),
        ([*ROWS, ("Average", 3, 29)], "line 9: this row appears to be a summary row (average)"),
        ([*ROWS, ("A.", 3, 29)], "line 9: the source 'A.' differs from 'a'"),
        (ROWS[:4], "at least 5 rows"),
    ],
)
def test_invalid_table_is_rejected(rows, message, command, tmp_path):
    status, out, err = command("correlate", write_table(tmp_path / "t.csv", rows), "--metrics", "psnr")
    assert (status, out, message in err) == (2, "", True)


def test_scores_are_joined_on_method_and_clip(tmp_path):
    ratings_path = write_table(
        tmp_path / "r.csv", [(*row[:2], f"m{index % 2}") for index, row in enumerate(ROWS)], ("source", "mos", "method")
    )
    rows = [(f"M{index % 2}", clip, psnr) for index, (clip, _, psnr) in enumerate(ROWS)][::-1]
    scores = write_table(tmp_path / "s.csv", [*rows, ("Ground truth", "a", "inf")], ("method", "clip", "psnr"))
    assert flickerlab.correlate(ratings_path, "psnr", scores=scores).metrics["psnr"].scores == [row[2] for row in ROWS]
    with pytest.raises(flickerlab.InputError, match=r"line 8: .* no scores of m0 on d"):
        flickerlab.correlate(ratings_path, "psnr", scores=write_table(scores, rows[1:], ("method", "clip", "psnr")))


def test_column_names_are_escaped_and_input_is_not_overwritten(command, tmp_path):
    name = "$\\bad{[bold]<b>\x1b[2J$"
    path = write_table(tmp_path / "t.csv", [(name + row[0], *row[1:]) for row in ROWS], ("source", "mos", name))
    status, out, err = command("correlate", path, "--metrics", name, "--plot", tmp_path / "p.svg", "--json", "-")
    assert (status, list(json.loads(out)["metrics"])) == (0, [name])
    assert "[bold]<b>\\x1b[2J" in err
    assert "<b>" not in (tmp_path / "p.svg").read_text()
    before = path.read_bytes()
    assert command("correlate", path, "--metrics", name, "--json", path)[0] == 2
    assert path.read_bytes() == before
