"""Rater screening and per-method and per-clip scores from a study's votes."""

import os
from typing import Literal

import numpy as np
from pydantic import Field

from flickerlab.errors import InputError
from flickerlab.opinion.jackknife import Integers
from flickerlab.opinion.study.design import Mode, StudyDesign
from flickerlab.opinion.study.scores import (
    MIN_SCREENING_RATERS,
    MIN_SCREENING_VOTES,
    compute_mean_opinion,
    find_connected_methods,
    fit_bradley_terry,
    screen_raters,
)
from flickerlab.opinion.study.store import Study, Vote
from flickerlab.results.result import Measurement, Record, StoredRecord

_MIN_RENDERED_FRACTION = 0.9


class Rater(Record):
    name: str
    votes: int
    agreement: float | None
    """Correlation of this rater's votes with the mean of the other included raters."""
    kept: bool


class OpinionScore(Measurement):
    votes: int


class ClipScore(Record):
    """Score of one method on one clip."""

    method: str
    clip: str
    output: str
    reference: str | None
    score: OpinionScore


class Analysis(StoredRecord):
    schema_version: Literal[1] = Field(default=1, alias="schema")
    mode: Mode
    question: str
    methods: dict[str, OpinionScore]
    clips: list[ClipScore]
    raters: list[Rater]
    notes: list[str]


def analyse_study(folder: str | os.PathLike[str], *, keep_all: bool = False) -> Analysis:
    """Screen the raters and compute scores from the votes recorded so far.

    Args:
        folder: The study directory.
        keep_all: Include the raters that screening would exclude.

    Returns:
        Scores with 95% intervals per method (`methods`) and per method and clip (`clips`), and the screening result
            (`raters`). Scores are MOS in mode "acr" and Bradley-Terry log-odds in mode "pairs".

    Raises:
        InputError: `folder` contains no readable study, or the study has no votes.

    Example::

        analysis = flickerlab.analyse_study("study")
        print(analysis.methods["Ours"].value, analysis.methods["Ours"].interval)
    """
    study = Study(folder)
    if not (votes := study.read_votes()):
        raise InputError(f"{folder} has no votes yet. Collect some with `flickerlab study serve`.")
    return analyse_votes(study.design, votes, keep_all)


def analyse_votes(design: StudyDesign, votes: list[Vote], keep_all: bool = False) -> Analysis:
    rater_indices = {name: index for index, name in enumerate(dict.fromkeys(vote.rater for vote in votes))}
    raters, videos, values = np.array([(rater_indices[vote.rater], vote.video, vote.value) for vote in votes]).T
    vote_matrix = np.full((len(rater_indices), len(design.videos)), np.nan)
    vote_matrix[raters, videos] = values if design.mode == "acr" else 2 * values - 1
    agreements, included_mask = screen_raters(vote_matrix, design.mode)
    included_mask |= keep_all
    rater_records = [
        Rater(
            name=name,
            votes=int(count),
            agreement=None if np.isnan(correlation) else correlation,
            kept=bool(is_included),
        )
        for name, count, correlation, is_included in zip(
            rater_indices, np.bincount(raters), agreements, included_mask, strict=True
        )
    ]
    raters, videos, values = (entry[included_mask[raters]] for entry in (raters, videos, values))
    clip_indices = {clip: index for index, clip in enumerate(design.scenes)}
    clips = np.array([clip_indices[video.clip] for video in design.videos])[videos]
    method_indices = np.array([[design.methods.index(method) for method in video.methods] for video in design.videos])[
        videos
    ]
    compute_scores = _compute_opinion_scores if design.mode == "acr" else _compute_pair_scores

    def score_rows(rows: Integers) -> dict[str, OpinionScore]:
        return compute_scores(design.methods, method_indices[rows], values[rows], clips[rows], raters[rows])

    clip_scores = [
        ClipScore(method=method, clip=clip, output=scene.outputs[method], reference=scene.reference, score=score)
        for clip, scene in design.scenes.items()
        for method, score in score_rows(np.flatnonzero(clips == clip_indices[clip])).items()
    ]
    incomplete_clips = list(dict.fromkeys(entry.clip for entry in clip_scores if entry.score.value is None))
    # Exclude clips on which any method has no votes: means over different clips would confound method and content.
    excluded_clips = [clip_indices[clip] for clip in incomplete_clips] if design.mode == "acr" else []
    methods = score_rows(np.flatnonzero(~np.isin(clips, excluded_clips)))
    notes = _build_notes(
        design, rater_records, [vote for vote in votes if included_mask[rater_indices[vote.rater]]], incomplete_clips
    )
    notes += dict.fromkeys(score.reason for score in methods.values() if score.reason)
    return Analysis(
        mode=design.mode,
        question=design.question,
        methods=methods,
        clips=clip_scores,
        raters=rater_records,
        notes=notes,
    )


def _compute_opinion_scores(
    methods: list[str], method_indices: Integers, values: Integers, clips: Integers, raters: Integers
) -> dict[str, OpinionScore]:
    def score_rows(rows: Integers) -> OpinionScore:
        if not len(rows):
            return OpinionScore(value=None, votes=0, reason="There are too few votes for a score.")
        mean, margin = compute_mean_opinion(values[rows].astype(float), clips[rows], raters[rows])
        interval = None if np.isnan(margin) else (max(1, mean - margin), min(5, mean + margin))
        return OpinionScore(value=mean, interval=interval, votes=len(rows))

    return {method: score_rows(np.flatnonzero(method_indices[:, 0] == index)) for index, method in enumerate(methods)}


def _compute_pair_scores(
    methods: list[str], method_indices: Integers, values: Integers, _clips: Integers, raters: Integers
) -> dict[str, OpinionScore]:
    pairs = np.where(values[:, None] == 0, method_indices, method_indices[:, ::-1])
    counts = dict(zip(methods, np.bincount(pairs.ravel(), minlength=len(methods)).tolist(), strict=True))
    if len(groups := find_connected_methods(pairs, len(methods))) > 1:
        group_names = " | ".join(", ".join(methods[index] for index in group) for group in groups)
        reason = (
            f"The design is disconnected: no votes connect these groups of methods: {group_names}. Collect more votes."
        )
        return {method: OpinionScore(value=None, votes=counts[method], reason=reason) for method in methods}
    return {
        method: OpinionScore(value=score, interval=(score - margin, score + margin), votes=counts[method])
        for method, score, margin in zip(methods, *fit_bradley_terry(pairs, raters, len(methods)), strict=True)
    }


def _build_notes(
    design: StudyDesign, rater_records: list[Rater], votes: list[Vote], incomplete_clips: list[str]
) -> list[str]:
    excluded_names = [rater.name for rater in rater_records if not rater.kept]
    downscaled_count, frame_drop_count = (
        sum(vote.scale < 1 for vote in votes),
        sum(vote.rendered_fraction < _MIN_RENDERED_FRACTION for vote in votes),
    )
    is_unscreened = sum(rater.agreement is not None for rater in rater_records) < MIN_SCREENING_RATERS
    effect = "they are excluded from the per-method means" if design.mode == "acr" else "they have no per-clip scores"
    notes = {
        f"Votes counted: {len(votes)}. Raters counted: {len(rater_records) - len(excluded_names)}. "
        "The 95% intervals are for other raters on these same clips.": True,
        "A gap of 1 is a 73% preference. Scores have a mean of 0 on each clip, so they do not compare one clip with "
        "another.": design.mode == "pairs",
        f"Excluded by screening (--keep-all includes them): {', '.join(excluded_names)}.": excluded_names,
        f"Screening skipped: it requires {MIN_SCREENING_RATERS} raters "
        f"with {MIN_SCREENING_VOTES} votes each.": is_unscreened,
        f"Some clips have too few votes, so {effect}: {', '.join(incomplete_clips):.300}.": incomplete_clips,
        f"{downscaled_count} of the votes were cast on a downscaled video, which hides fine flicker.": downscaled_count,
        f"{frame_drop_count} of the votes were cast while the browser rendered under "
        f"{_MIN_RENDERED_FRACTION:.0%} of the frames.": frame_drop_count,
    }
    return [*filter(notes.get, notes), *design.notes]
