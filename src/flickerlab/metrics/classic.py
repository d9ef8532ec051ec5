"""The wLPIPS recipe in circulation: RAFT flow on the output itself, no mask, overlapping tiles, 16 pairs.

It is provided for comparison. Unprocessed footage often exceeds its usual limit of 0.05, and a frozen clip scores 0.
"""

import numpy as np

from flickerlab.features.batch import FramePair
from flickerlab.features.extractor import FeatureExtractor, Rows, map_pairs
from flickerlab.features.flow import warp_region
from flickerlab.features.frame_view import read_tensor
from flickerlab.features.lpips import compute_lpips_terms
from flickerlab.metrics.base import Metric
from flickerlab.metrics.lpips import LAYER_TERMS, make_layer_pool
from flickerlab.ops.box import Box
from flickerlab.ops.image import get_bounds
from flickerlab.rules import GateRule

TILE_PIXELS, OVERLAP_PIXELS, PAIR_COUNT = 512, 32, 16


def _list_tile_starts(length: int) -> list[int]:
    """The last tile ends at the edge."""
    return [*range(0, length - TILE_PIXELS, TILE_PIXELS - OVERLAP_PIXELS), max(0, length - TILE_PIXELS)]


def _compute_terms(pair: FramePair) -> Rows:
    first, second, raft = pair.first.whole_output, pair.second.whole_output, pair.models.classic_flow()
    frame, lpips = get_bounds(first), pair.models.lpips()
    flow = raft.estimate_flow(first.prepare_flow_input(raft), second.prepare_flow_input(raft))
    rows, columns = _list_tile_starts(frame.height), _list_tile_starts(frame.width)
    tiles = [Box(x, y, TILE_PIXELS, TILE_PIXELS).clip_to(frame) for y in rows for x in columns]
    return np.mean(
        [compute_lpips_terms(lpips, read_tensor(first, tile), warp_region(second, flow, tile)) for tile in tiles], 0
    )


_EXTRACTOR = FeatureExtractor(
    "classic", map_pairs(_compute_terms), LAYER_TERMS, runs_on_host=True, pairs="all", max_rows=PAIR_COUNT
)
WLPIPS_CLASSIC = Metric(
    name="wlpips@classic",
    summary="the recipe in circulation: RAFT on the output, no mask, no floor",
    higher_is_better=False,
    extractors=(_EXTRACTOR,),
    pool=make_layer_pool(_EXTRACTOR),
    models=("classic_flow", "lpips"),
    per_shot=False,
    rule=GateRule(passes_without_anchor=True),
)
