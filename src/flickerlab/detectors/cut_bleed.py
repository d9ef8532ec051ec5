"""The previous shot still shows after a cut, as when a model's state is not reset."""

from collections.abc import Iterator

import numpy as np

from flickerlab.detectors.base import MIN_SEVERITY, Detection, Detector, DetectorInput

_THRESHOLD_WEIGHT, _THRESHOLD_WEIGHT_WITHOUT_ANCHOR = 0.08, 0.35
_MIN_TAIL_SEVERITY = 0.5


def _detect_cut_bleed(clip: DetectorInput) -> Iterator[Detection]:
    for sequence in clip.sequences:
        severities = sequence.cut_bleed / (_THRESHOLD_WEIGHT if clip.role else _THRESHOLD_WEIGHT_WITHOUT_ANCHOR)
        if (severity := float(severities[0])) >= MIN_SEVERITY:
            length = int(np.argmin(np.r_[severities >= min(severity, _MIN_TAIL_SEVERITY), False]))
            yield Detection(
                int(sequence.frames[0]),
                int(sequence.frames[length - 1]),
                severity,
                f"{min(1, sequence.cut_bleed[0]):.0%} of the previous shot shows through after the cut",
                inherited=not clip.role,
                explained_frames=sequence.frames[1 : length + 2].tolist(),
            )


CUT_BLEED = Detector(
    kind="cut_bleed",
    summary="the previous shot showing after a cut",
    extractors=(),
    detect=_detect_cut_bleed,
    precedence=10,
    finding="The previous shot persists after a cut.",
    advice="Reset the model's state, or split its window, at cuts.",
)
