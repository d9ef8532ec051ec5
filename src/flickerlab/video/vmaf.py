"""Runs libvmaf, as FFmpeg's filter, on pairs of frames."""

import json
import tempfile
from collections.abc import Iterable
from fractions import Fraction
from functools import cache
from pathlib import Path
from typing import cast

import av
import cv2
import numpy as np
from av.filter import Graph

from flickerlab.ops.image import Image, get_bounds
from flickerlab.video.color import Coding, get_luma_weights
from flickerlab.video.frame import BAND_PIXELS, Frame
from flickerlab.video.view import View

_FORMATS = {8: "yuv420p", 10: "yuv420p10le", 12: "yuv420p12le", 16: "yuv420p16le"}
_PROBE_HEIGHT = 48
_MAX_DETAIL_ERROR = 0.001


def compute_scores(pairs: Iterable[tuple[Image, Image]], coding: Coding, model: str) -> list[float]:
    """Return the VMAF of each (output, reference) pair. libvmaf reads only luma, which is converted to `coding`."""
    return [features["vmaf"] for features in _compute_features(pairs, coding, model)]


@cache
def is_width_supported(width: int, model: str) -> bool:
    """Return whether libvmaf finds no detail loss between equal frames: at some small widths, 3.2 does with AVX2."""
    noise = np.random.default_rng(0).integers(16, 236, (_PROBE_HEIGHT, width), np.uint8)
    frame = Frame((noise,), Coding("grey", 8, False, "grey", "limited"), View((width, _PROBE_HEIGHT)))
    (features,) = _compute_features([(frame, frame)], select_common_coding(None), model)
    return all(abs(value - 1) < _MAX_DETAIL_ERROR for name, value in features.items() if "adm2" in name)


def _compute_features(pairs: Iterable[tuple[Image, Image]], coding: Coding, model: str) -> list[dict[str, float]]:
    with tempfile.TemporaryDirectory(prefix="flickerlab-") as directory:
        log_path = Path(directory) / "vmaf.json"
        _run_filter(pairs, coding, model, log_path)
        return [frame["metrics"] for frame in json.loads(log_path.read_bytes())["frames"]]


def select_signals(frames: tuple[Frame, Frame]) -> tuple[Frame, Frame]:
    """Return two PQ or two HLG frames as stored, as libvmaf reads them. Other pairs are compared tone-mapped."""
    first, second = (frame.coding.to_color_info().transfer for frame in frames)
    return (frames[0].to_signal(), frames[1].to_signal()) if first == second != "linear" else frames


def select_common_coding(frames: tuple[Frame, Frame] | None) -> Coding:
    """Return the reference's YUV coding, else the output's, at the greater depth. RGB uses BT.601, as in FFmpeg."""
    codings = [frame.coding for frame in reversed(frames or ())]
    max_depth = max((candidate.bit_depth for candidate in codings if not candidate.is_float), default=8)
    depth = min(candidate for candidate in _FORMATS if candidate >= max_depth)
    yuv_coding = next((candidate for candidate in codings if candidate.model == "yuv" and not candidate.tone_map), None)
    return Coding(
        "yuv", depth, False, yuv_coding.matrix if yuv_coding else "bt601", yuv_coding.range if yuv_coding else "limited"
    )


def _run_filter(pairs: Iterable[tuple[Image, Image]], coding: Coding, model: str, log_path: Path) -> None:
    """Run the libvmaf filter on `pairs`. It writes `log_path` when the graph is freed, on return."""
    graph = Graph()
    graph.threads = 1
    for index, images in enumerate(pairs):
        frames = [_to_video_frame(image, coding) for image in images]
        if not index:
            vmaf = graph.add("libvmaf", model=f"version={model}", log_path=str(log_path), log_fmt="json")
            for input_index, frame in enumerate(frames):
                source = graph.add_buffer(None, frame.width, frame.height, frame.format, time_base=Fraction(1))
                source.link_to(vmaf, 0, input_index)
            vmaf.link_to(graph.add("buffersink"))
            graph.configure()
        for input_index, frame in enumerate(frames):
            frame.pts = index
            graph.vpush(frame, at=input_index)
        if index:
            graph.vpull()  # The filter has a latency of one pair.
    graph.vpush(None)
    graph.vpull()


def _to_video_frame(image: Image, coding: Coding) -> av.VideoFrame:
    frame = av.VideoFrame(image.width, image.height, _FORMATS[coding.bit_depth])
    planes = [np.frombuffer(cast(bytearray, plane), "u1" if coding.bit_depth == 8 else "<u2") for plane in frame.planes]
    planes[1][:] = planes[2][:] = 0
    luma = planes[0].reshape(image.height, -1)[:, : image.width]
    if isinstance(image, Frame) and image.coding.to_color_info() == coding.to_color_info():
        samples = image.read_luma_samples()
        samples *= coding.levels[1] / image.coding.levels[1]
        luma[:] = np.rint(samples, out=samples)
    else:
        black, span = coding.levels
        to_luma = np.r_[get_luma_weights(coding.matrix) * span, black][None]
        for band in get_bounds(image).split_bands(BAND_PIXELS):
            luma[band.slices] = np.rint(cv2.transform(image.read_rgb(band), to_luma))
    return frame
