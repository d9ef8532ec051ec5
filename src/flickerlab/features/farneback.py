"""Farneback flow on whole 8-bit grey frames, with the settings that published work shares. It runs on the host."""

import cv2
import numpy as np

from flickerlab.features.batch import FramePair
from flickerlab.features.frame_view import FrameView
from flickerlab.ops.image import Pixels

_SETTINGS = {"pyr_scale": 0.5, "levels": 3, "winsize": 15, "iterations": 3, "poly_n": 5, "poly_sigma": 1.2, "flags": 0}


def get_flow_difference(pair: FramePair) -> Pixels:
    """Return (H, W, 2): the output's flow less the reference's."""

    def subtract_flows() -> Pixels:
        outputs, references = zip(pair.first.compared, pair.second.compared, strict=True)
        flow = estimate_farneback(*outputs)
        reference_flow = pair.load_shared("farneback", lambda: estimate_farneback(*references).tobytes())
        return flow - np.frombuffer(reference_flow, np.float32).reshape(flow.shape)

    return pair.memoize("flow difference", subtract_flows)


def get_inconsistency_map(pair: FramePair) -> Pixels:
    """Return (H, W): the distance of the output's flow from the reference's, in pixels."""
    return pair.memoize("inconsistency", lambda: np.asarray(cv2.magnitude(*cv2.split(get_flow_difference(pair)))))


def estimate_farneback(first: FrameView, second: FrameView) -> Pixels:
    return cv2.calcOpticalFlowFarneback(_get_grey(first), _get_grey(second), None, **_SETTINGS)  # type: ignore[call-overload]


def _get_grey(view: FrameView) -> np.ndarray:
    return view.memoize("grey", lambda: cv2.cvtColor(view.get_rgb8(), cv2.COLOR_RGB2GRAY))
