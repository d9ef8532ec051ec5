"""A study's statistics, on simulated votes."""

import random
from itertools import combinations, pairwise

import numpy as np
import pytest
from scipy import stats
from scipy.optimize import minimize
from scipy.special import expit, log_expit

from flickerlab.opinion.study.analysis import analyse_votes
from flickerlab.opinion.study.design import Scene, StudyDesign, Video
from flickerlab.opinion.study.scores import fit_bradley_terry
from flickerlab.opinion.study.store import Vote

TRUE_SCORES = {"a": -1.0, "b": -0.2, "c": 0.2, "d": 1.0}


def make_design(mode, clips=5):
    scene_fields = {"width": 32, "height": 32, "frame_rate": 1, "frames_used": 5, "frames_shown": 5, "is_cut": False}
    scenes = {
        f"clip{n}": Scene(outputs={m: m for m in TRUE_SCORES}, reference=None, **scene_fields) for n in range(clips)
    }
    method_combinations = list(combinations(TRUE_SCORES, 2 if mode == "pairs" else 1))
    videos = [Video(file="", clip=clip, methods=methods) for clip in scenes for methods in method_combinations]
    return StudyDesign(mode=mode, question="", methods=list(TRUE_SCORES), scenes=scenes, videos=videos, notes=[])


def generate_votes(study_design, rng, raters=10, signal=1.0, rater_bias_std=0.0, name="rater"):
    votes = []
    for rater in range(raters):
        perceived_scores = {
            method: signal * score + rater_bias_std * rng.normal() for method, score in TRUE_SCORES.items()
        }
        for index, video in enumerate(study_design.videos):
            first, last = perceived_scores[video.methods[0]], perceived_scores[video.methods[-1]]
            opinion = np.clip(round(3 + first + 0.6 * rng.normal()), 1, 5)
            value = opinion if study_design.mode == "acr" else rng.random() < expit(last - first)
            votes.append(Vote(f"{name}{rater}", index, int(value), 1, 1))
    return votes


def test_opinion_scores_have_t_intervals_over_raters():
    study_design = make_design("acr")
    votes = generate_votes(study_design, np.random.default_rng(0))
    analysis, grid = (
        analyse_votes(study_design, votes, keep_all=True),
        np.reshape([vote.value for vote in votes], (10, 5, 4)),
    )
    for score, values in ((analysis.methods["b"], grid[..., 1].mean(axis=1)), (analysis.clips[6].score, grid[:, 1, 2])):
        assert (score.value, *score.interval) == pytest.approx(
            (values.mean(), *stats.ttest_1samp(values, 0).confidence_interval())
        )


def test_incompletely_rated_clip_is_excluded_from_means():
    votes = [Vote("r", video, value, 0.5, 1) for video, value in enumerate([2, 2, 2, 2, 5])]
    analysis = analyse_votes(make_design("acr", 2), votes)
    assert [(score.value, score.interval) for score in analysis.methods.values()] == [(2, None)] * 4
    assert all(
        any(words in note for note in analysis.notes) for words in ("clip1", "5 of the votes", "Screening skipped")
    )


def test_bradley_terry_maximises_its_likelihood():
    rng = np.random.default_rng(0)
    pairs = np.array([rng.permutation(5)[:2] for _ in range(60)] + [(0, 4)] * 500)
    compared_pairs = np.array(sorted({pair for a, b in pairs for pair in ((a, b), (b, a))}))

    def compute_loss(scores):
        return (
            scores.sum() ** 2
            - log_expit(-np.diff(scores[pairs])).sum()
            - log_expit(np.diff(scores[compared_pairs])).sum() / 5
        )

    assert fit_bradley_terry(pairs, np.zeros(560, int), 5)[0] == pytest.approx(
        minimize(compute_loss, np.zeros(5)).x, abs=1e-4
    )


def test_undefeated_method_has_haldane_odds_and_nonzero_interval():
    scores, margins = fit_bradley_terry(np.array([(0, 1)] * 20), np.arange(20) % 4, 2)
    assert scores[0] - scores[1] == pytest.approx(np.log(20.5 / 0.5))
    assert 2 * margins == pytest.approx(1.96 * np.sqrt(1 / 20.5 + 1 / 0.5), abs=1e-3)


def test_bradley_terry_intervals_have_nominal_coverage():
    rng, study_design, true_scores = (
        np.random.default_rng(0),
        make_design("pairs", 3),
        np.array(list(TRUE_SCORES.values())),
    )
    method_combinations, covered = np.array(list(combinations(range(4), 2)) * 3), []
    for _ in range(50):
        _, videos, values, *_ = map(np.array, zip(*generate_votes(study_design, rng, 6), strict=True))
        pairs = np.where(values[:, None], method_combinations[videos, ::-1], method_combinations[videos])
        scores, margins = fit_bradley_terry(pairs, np.arange(6).repeat(18), 4)
        covered.append(abs(scores - true_scores) < margins)
    assert 0.93 < np.mean(covered) < 1


def test_disconnected_design_reports_components():
    analysis = analyse_votes(make_design("pairs", 1), [Vote("r", 0, 0, 1, 1), Vote("r", 5, 1, 1, 1)])
    assert all(score.value is None for score in analysis.methods.values())
    assert "disconnected" in analysis.notes[-1]
    assert "a, b | c, d" in analysis.notes[-1]


@pytest.mark.parametrize("mode", ["acr", "pairs"])
def test_screening_excludes_outliers_and_retains_all_raters_at_zero_signal(mode):
    rng, study_design = np.random.default_rng(0), make_design(mode, 10)
    unreliable_votes = generate_votes(study_design, rng, 1, -2, name="reversed") + generate_votes(
        study_design, rng, 1, 0, name="guesser"
    )
    unreliable_votes += [Vote("same", video, 3, 1, 1) for video in range(40) if mode == "acr"]
    reliable_votes = generate_votes(study_design, rng, signal=2)
    analysis = analyse_votes(study_design, reliable_votes + unreliable_votes)
    assert {rater.name for rater in analysis.raters if not rater.kept} == {vote.rater for vote in unreliable_votes}
    assert (
        analysis.methods
        == analyse_votes(study_design, reliable_votes, keep_all=True).methods
        != analyse_votes(study_design, reliable_votes + unreliable_votes, True).methods
    )
    assert sorted(TRUE_SCORES, key=lambda method: analysis.methods[method].value) == list(TRUE_SCORES)
    assert all(rater.kept for rater in analyse_votes(study_design, generate_votes(study_design, rng, signal=0)).raters)


def test_playlist_is_random_permutation_with_random_sides():
    study_design = make_design("pairs", 2)
    playlists = np.array([study_design.generate_playlist(random.Random(seed)) for seed in range(200)])
    assert (np.sort(playlists[..., 0]) == np.arange(12)).all()
    assert all(
        study_design.videos[a].clip != study_design.videos[b].clip
        for order in playlists[..., 0]
        for a, b in pairwise(order)
    )
    assert stats.chisquare(np.bincount(playlists[:, 0, 0])).pvalue > 0.01
    assert playlists[..., 1].mean() == pytest.approx(0.5, abs=0.04)
