"""VMAF (Li et al., 2016), from libvmaf, and statistics of its series."""

from math import ceil

import numpy as np
import torch

from flickerlab.features.batch import PairBatch
from flickerlab.features.extractor import SCALAR, FeatureExtractor
from flickerlab.metrics.base import FeatureSource, Metric, make_mean_pool
from flickerlab.ops.box import split_evenly
from flickerlab.results.result import Measurement
from flickerlab.rules import Advisory, GateRule
from flickerlab.video import vmaf

_HD_MODEL, _4K_MODEL, _NEG_MODEL = "vmaf_v0.6.1", "vmaf_4k_v0.6.1", "vmaf_v0.6.1neg"
_MIN_4K_LINES = 2160
_MIN_WIDTH, _MIN_HEIGHT = 72, 36
"""On some smaller frames, libvmaf 3.2 gives a different score in each run."""
_SIZE_REASON = f"libvmaf needs frames of at least {_MIN_WIDTH}x{_MIN_HEIGHT}, and miscomputes some small widths"
_CHUNK_FRAMES = 13
"""Per run of libvmaf. More would save little time, and all of them are held in memory."""
_ADVISORY = Advisory(60, "compression", "it is far from the reference, as after hard compression")


def _make_extractor(fixed_model: str | None) -> FeatureExtractor:
    def compute_scores(batch: PairBatch) -> list[float]:
        frames = batch.frames.frames
        view, decoded = frames[0].compared[0], frames[0].decoded
        model = fixed_model or (_4K_MODEL if view.height >= _MIN_4K_LINES else _HD_MODEL)
        if view.width < _MIN_WIDTH or view.height < _MIN_HEIGHT or not vmaf.is_width_supported(view.width, model):
            return []
        pairs = (vmaf.select_signals(frame.decoded) if frame.decoded else frame.compared for frame in frames)
        scores = vmaf.compute_scores(pairs, vmaf.select_common_coding(decoded and vmaf.select_signals(decoded)), model)
        return scores[min(batch.window.start, 1) :][: len(batch.window)]

    # A frame's motion feature depends on one frame each way, so with that context chunking changes no score.
    return FeatureExtractor(
        f"vmaf {fixed_model}",
        lambda batch: {"value": torch.tensor(compute_scores(batch), dtype=torch.float64)},
        SCALAR,
        "window",
        runs_on_host=True,
        split_windows=lambda length: [range(*ends) for ends in split_evenly(0, length, ceil(length / _CHUNK_FRAMES))],
        context_frames=1,
        has_row_per_frame=True,
    )


def _make_metric(name: str, summary: str, extractor: FeatureExtractor, rule: GateRule) -> Metric:
    return Metric(
        name, summary, True, (extractor,), make_mean_pool(extractor, _SIZE_REASON), needs="reference", rule=rule
    )


def _pool_statistics(source: FeatureSource) -> Measurement:
    if not (series := source.get_table(_BY_SIZE)["value"]).size:
        return Measurement(value=None, reason=_SIZE_REASON)
    statistics = {
        "percentile_5": float(np.percentile(series, 5)),
        "minimum": float(series.min()),
        "harmonic_mean": float(1 / np.mean(1 / (series + 1)) - 1),  # Offset as in libvmaf, since a frame may score 0.
        "change": float(np.abs(np.diff(series)).sum() / max(series.size - 1, 1)),
    }
    return Measurement(value=statistics["percentile_5"], statistics=statistics)


_BY_SIZE = _make_extractor(None)
VMAF = _make_metric(
    "vmaf",
    "compression damage: VMAF from 0 to 100, with the 4K model from 2160 lines",
    _BY_SIZE,
    GateRule(reported_with=("reference",), advisory=_ADVISORY),
)
VMAF_4K = _make_metric("vmaf@4k", "VMAF with the 4K model", _make_extractor(_4K_MODEL), GateRule())
VMAF_NEG = _make_metric("vmaf@neg", "VMAF that gives no credit for sharpening", _make_extractor(_NEG_MODEL), GateRule())
VMAF_TEMPORAL = Metric(
    name="vmaf_temporal",
    summary="the 5th percentile of the frames' VMAF",
    higher_is_better=True,
    extractors=(_BY_SIZE,),
    pool=_pool_statistics,
    needs="reference",
)
