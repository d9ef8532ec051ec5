"""A small patch that changes one way and soon changes back: peaks of opposite sign at one position."""

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from flickerlab.detectors import patches
from flickerlab.detectors.base import (
    MIN_SEVERITY,
    Detection,
    Detector,
    DetectorInput,
    PairSequence,
    compute_reversal_score,
)
from flickerlab.features.extractor import Rows
from flickerlab.features.residual import CELL_PIXELS
from flickerlab.ops.box import Box

_MAX_GAP_PAIRS = 3
_MIN_TRACK_OVERLAP = 0.15
_INTERMITTENT_WEIGHT = 0.65
_OVERLAP_RANGE, _OVERLAP_WEIGHT_RANGE = (0.2, 0.5), (0.65, 1)
_MIN_SPAN_SCORE_FRACTION, _MIN_BOX_SCORE_FRACTION = 0.3, 0.7


class _ScoreMap(NamedTuple):
    column: str
    single_reversal_weight: float
    """Against a sustained alternation. Motion alone often causes one reversal at a fixed position."""
    margin_cells: int
    """By how much the boxes of one track may miss each other."""
    inherited: bool = False


_SCORE_MAPS = _ScoreMap("fixed", 0.3, 0), _ScoreMap("flow", 0.55, 2), _ScoreMap("inherited", 0.55, 1, True)


class _Peak(NamedTuple):
    pair: int
    score: float
    levels: float
    plane: int
    box: Box


def _track_peaks(peaks: Rows, margin_cells: int) -> Iterator[list[_Peak]]:
    """Link overlapping peaks of nearby pairs into tracks."""
    tracks: list[list[_Peak]] = []
    for pair, row in enumerate(peaks):
        yield from (track for track in tracks if pair - track[-1].pair > _MAX_GAP_PAIRS)
        tracks = [track for track in tracks if pair - track[-1].pair <= _MAX_GAP_PAIRS]
        for score, levels, plane, *box in row[row[:, 0] != 0].tolist():
            peak = _Peak(pair, score, levels, int(plane), Box(*map(int, box)))
            candidates = [track for track in tracks if track[-1].pair < pair and track[-1].plane == peak.plane]
            overlaps = [_compute_overlap(track[-1].box.expand_by(margin_cells), peak.box) for track in candidates]
            if max(overlaps, default=0) > _MIN_TRACK_OVERLAP:
                candidates[overlaps.index(max(overlaps))].append(peak)
            else:
                tracks.append([peak])
    yield from tracks


def _compute_overlap(first: Box, second: Box) -> float:
    return first.clip_to(second).area / max(first.area, second.area)


def _compute_overlap_weights(track: list[_Peak]) -> Rows:
    """Return a weight for each three consecutive peaks. Peaks that meet by chance overlap little."""
    overlaps = np.array([_compute_overlap(first.box, second.box) for first, second in pairwise(track)])
    return np.interp(np.minimum(overlaps[:-1], overlaps[1:]), _OVERLAP_RANGE, _OVERLAP_WEIGHT_RANGE)


def _score_track(track: list[_Peak], score_map: _ScoreMap, sequence: PairSequence, area: Box) -> Detection | None:
    indices, scores = [peak.pair - track[0].pair for peak in track], np.array([peak.score for peak in track])
    series = np.zeros(indices[-1] + 1)
    series[indices] = scores
    reversals = compute_reversal_score(series, _MAX_GAP_PAIRS)[indices]
    is_alternating = (scores[1:-1] * scores[:-2] < 0) & (scores[1:-1] * scores[2:] < 0)
    sustained = np.minimum.reduce(np.abs([scores[:-2], scores[1:-1], scores[2:]])) * is_alternating
    sustained *= np.where(np.subtract(indices[2:], indices[:-2]) == 2, 1, _INTERMITTENT_WEIGHT)
    if not score_map.margin_cells:
        sustained *= _compute_overlap_weights(track)
    if (severity := max(score_map.single_reversal_weight * reversals.max(), sustained.max(initial=0))) < MIN_SEVERITY:
        return None
    span_score, box_score = (
        min(1, fraction * reversals.max()) for fraction in (_MIN_SPAN_SCORE_FRACTION, _MIN_BOX_SCORE_FRACTION)
    )
    strong = [peak for peak, reversal in zip(track, reversals, strict=True) if reversal >= span_score]
    strongest = track[int(reversals.argmax())]
    quantity = "colour" if strongest.plane else "brightness"
    cells = reduce(Box.merge_with, (peak.box for peak in strong if abs(peak.score) >= box_score))
    return Detection(
        int(sequence.frames[strong[0].pair + 1]),
        int(sequence.frames[strong[-1].pair]),
        float(severity),
        f"a patch jumps by {abs(strongest.levels):.0f} levels in {quantity} and back",
        Box(*(CELL_PIXELS * value for value in cells)).clip_to(Box(0, 0, *area.size)),
        score_map.inherited,
    )


def _detect_patches(clip: DetectorInput) -> Iterator[Detection]:
    for sequence in clip.sequences:
        if table := sequence.get_table(patches.EXTRACTOR):
            detections = [
                detection
                for score_map in _SCORE_MAPS
                for track in _track_peaks(np.nan_to_num(table[score_map.column]), score_map.margin_cells)
                if len(track) > 1 and (detection := _score_track(track, score_map, sequence, clip.area))
            ]
            yield from (detection for detection in detections if detection.severity < 1)
            yield from _merge_detections([detection for detection in detections if detection.severity >= 1])


def _merge_detections(detections: list[Detection]) -> Iterator[Detection]:
    """Several score maps and planes may detect one patch."""
    active: list[Detection] = []
    for detection in sorted(detections, key=lambda detection: detection.first_frame):
        yield from (other for other in active if other.last_frame < detection.first_frame)
        active = [other for other in active if other.last_frame >= detection.first_frame]
        group = [detection, *(other for other in active if _is_adjacent(other, detection))]
        merged = replace(
            max(group, key=lambda member: member.severity),
            first_frame=min(member.first_frame for member in group),
            last_frame=max(member.last_frame for member in group),
            box=reduce(Box.merge_with, (member.box for member in group if member.box)),
        )
        active = [*(other for other in active if other not in group), merged]
    yield from active


def _is_adjacent(first: Detection, second: Detection) -> bool:
    assert first.box
    assert second.box
    return first.inherited == second.inherited and first.box.expand_by(CELL_PIXELS).clip_to(second.box).area > 0


LOCAL_FLICKER = Detector(
    kind="local_flicker",
    summary="a small patch that blinks",
    extractors=(patches.EXTRACTOR,),
    detect=_detect_patches,
    precedence=70,
    finding="Small areas blink.",
    advice="Inspect the boxes listed. On a grid, they point to tile borders; on one object, to an unstable prediction.",
    version=2,
)
