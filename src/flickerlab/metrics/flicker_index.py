"""The fraction of the colour signal along each pixel's path that lies in fast temporal frequencies, less the anchor's.

The spectrum is the amplitude of a cosine transform, into which a steady fade leaks far less than into a Fourier one.
"""

import numpy as np
import torch
from scipy.fft import dct

from flickerlab.features.batch import PairBatch
from flickerlab.features.extractor import FeatureExtractor, Features
from flickerlab.features.frame_view import FrameView, read_tensor
from flickerlab.metrics.base import FeatureSource, Metric
from flickerlab.ops import warp
from flickerlab.ops.box import Box
from flickerlab.results.result import Measurement
from flickerlab.rules import GateRule

WINDOW_FRAMES = 8
_FIRST_FAST_BIN = 4
"""A quarter of a cycle per frame."""
_COSINES = torch.tensor(dct(np.eye(WINDOW_FRAMES), axis=0, norm="ortho"), dtype=torch.float32)


def _split_windows(length: int) -> list[range]:
    """The last window ends with the run."""
    starts = (
        [*range(0, length - WINDOW_FRAMES, WINDOW_FRAMES), length - WINDOW_FRAMES] if length >= WINDOW_FRAMES else []
    )
    return [range(start, start + WINDOW_FRAMES) for start in starts]


def _track_pixels(batch: PairBatch) -> list[torch.Tensor]:
    """Return, for each frame, the (2, 1, n) output positions of the pixels whose flow is valid throughout."""
    fields = [pair.get_scoring_flow() for pair in batch.pairs]
    positions = [warp.make_pixel_grid(Box(0, 0, *fields[0].size), torch.device("cpu"))]
    is_tracked = torch.ones_like(positions[0][0], dtype=torch.bool)
    for field in fields:
        is_tracked &= warp.sample_planes(torch.from_numpy(field.valid)[None].float(), positions[-1], "nearest")[0] > 0
        positions.append(positions[-1] + warp.sample_planes(field.flow, positions[-1]))
    scale = (torch.tensor(batch.size) / torch.tensor(fields[0].size))[:, None, None]
    return [(grid[:, is_tracked][:, None] + 0.5) * scale - 0.5 for grid in positions]


def _sum_amplitudes(views: list[FrameView], tracks: list[torch.Tensor]) -> torch.Tensor:
    """Return (1, 2): the sum over fast bins, and over all."""
    signal = torch.stack(
        [warp.sample_planes(read_tensor(view), track) for view, track in zip(views, tracks, strict=True)]
    )
    spectrum = (_COSINES @ signal.flatten(1)).abs_().sum(dim=1)
    return torch.stack([spectrum[_FIRST_FAST_BIN:].sum(), spectrum.sum()])[None]


def _extract_amplitudes(batch: PairBatch) -> Features:
    if batch.pairs[0].is_interpolated or not (tracks := _track_pixels(batch))[0].numel():
        return dict.fromkeys(("output", "anchor"), torch.empty(0, 2))
    frames = batch.frames.frames
    return {
        "output": _sum_amplitudes([frame.output for frame in frames], tracks),
        "anchor": _sum_amplitudes([frame.get_resized_anchor() for frame in frames], tracks),
    }


def _pool_index(source: FeatureSource) -> Measurement:
    table = source.get_table(_EXTRACTOR)
    (fast, total), (anchor_fast, anchor_total) = table["output"].sum(axis=0), table["anchor"].sum(axis=0)
    if not (total and anchor_total):
        return Measurement(value=None, reason=f"it needs {WINDOW_FRAMES} lit frames in a row that the anchor has too")
    return Measurement(value=float(fast / total - anchor_fast / anchor_total))


_EXTRACTOR = FeatureExtractor(
    "flicker_index",
    _extract_amplitudes,
    {"output": (2,), "anchor": (2,)},
    "window",
    runs_on_host=True,
    split_windows=_split_windows,
)
FLICKER_INDEX = Metric(
    name="flicker_index",
    summary="fraction of fast change in the colour along each pixel's path, less the anchor's",
    higher_is_better=False,
    extractors=(_EXTRACTOR,),
    pool=_pool_index,
    needs="anchor",
    models=("flow",),
    rule=GateRule(uses_flow=True),
)
