"""Every detector, and the events that they find together."""

from collections.abc import Iterable

from flickerlab.detectors import cut_bleed, drift, freeze, global_flicker, local_flicker, seam, shimmer
from flickerlab.detectors.base import Detection, Detector, DetectorInput
from flickerlab.ops.box import Box
from flickerlab.results.result import Event

DETECTORS = (
    local_flicker.LOCAL_FLICKER,
    global_flicker.LUMINANCE_FLICKER,
    global_flicker.COLOR_FLICKER,
    shimmer.SHIMMER,
    drift.DRIFT,
    seam.SEAM,
    freeze.FREEZE,
    cut_bleed.CUT_BLEED,
)
DETECTOR_EXTRACTORS = tuple(dict.fromkeys(extractor for detector in DETECTORS for extractor in detector.extractors))

_MIN_EXPLAINED_FRACTION = 0.7
_MAX_EXPLAINED_SEVERITY_RATIO = 1.5
_WEAK_DETECTION_BIN_FRAMES = 8

_Causes = dict[tuple[int, bool], list[Detection]]
"""Counted detections, by frame and by whether they are inherited."""


def detect_events(clip: DetectorInput) -> list[Event]:
    """Return the events, including those under the threshold."""
    whole_area = Box(0, 0, *clip.area.size)
    causes: _Causes = {}
    events = []
    for detector in sorted(DETECTORS, key=lambda detector: detector.precedence):
        unexplained = (item for item in detector.detect(clip) if not _is_explained(item, causes, whole_area))
        detections = _drop_weak_duplicates(unexplained)
        events += [_to_event(detector, detection, clip, whole_area) for detection in detections]
        counted = [detection for detection in detections if detection.severity >= 1]
        # A seam in the anchor must not hide what the output adds there.
        added = (detection for detection in counted if not detection.inherited or clip.role is None)
        clip = clip.drop_pairs([frame for detection in added for frame in detection.explained_frames])
        for detection in (detection for detection in counted if not detection.explained_frames):
            for frame in range(detection.first_frame, detection.last_frame + 1):
                causes.setdefault((frame, detection.inherited), []).append(detection)
    return events


def _drop_weak_duplicates(detections: Iterable[Detection]) -> list[Detection]:
    """Of the detections under severity 1, keep the strongest in each bin of frames: a film has very many."""
    counted, weak = [], dict[tuple[int, bool], Detection]()
    for detection in detections:
        key = detection.first_frame // _WEAK_DETECTION_BIN_FRAMES, detection.inherited
        if detection.severity >= 1:
            counted.append(detection)
        elif weak.setdefault(key, detection).severity < detection.severity:
            weak[key] = detection
    return [*counted, *weak.values()]


def _to_event(detector: Detector, detection: Detection, clip: DetectorInput, whole_area: Box) -> Event:
    return Event(
        kind=detector.kind,
        first_frame=detection.first_frame,
        last_frame=detection.last_frame,
        box=(detection.box or whole_area).shift_by(clip.area.x, clip.area.y),
        severity=detection.severity,
        origin="unknown" if clip.role is None else "inherited" if detection.inherited else "added",
        description=detection.description,
        period=detection.period,
    )


def _is_explained(detection: Detection, causes: _Causes, whole_area: Box) -> bool:
    """Return whether `detection` lies mostly inside earlier ones, and is not far stronger than they are."""
    box, frames = detection.box or whole_area, range(detection.first_frame, detection.last_frame + 1)

    def is_cause(cause: Detection) -> bool:
        covers_box = (cause.box or whole_area).clip_to(box).area >= _MIN_EXPLAINED_FRACTION * box.area
        return covers_box and detection.severity < _MAX_EXPLAINED_SEVERITY_RATIO * cause.severity

    explained_count = sum(any(map(is_cause, causes.get((frame, detection.inherited), ()))) for frame in frames)
    return explained_count >= _MIN_EXPLAINED_FRACTION * len(frames)
