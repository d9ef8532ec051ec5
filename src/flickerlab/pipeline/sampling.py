"""Selects the tiles that VGG scores. It depends on the seed and on frame and tile indices, never on pixels."""

from dataclasses import dataclass
from itertools import pairwise
from math import ceil

import numpy as np

from flickerlab.networks.lpips import CELL_PIXELS
from flickerlab.ops.box import Box, split_evenly

TILE_SIDE = 256
CLIP_TILES = 20
"""The first sample of a clip holds at least this many tiles' pixels..."""
SHOT_TILES = 8
"""...and each shot's at least this many..."""
PAIRS_PER_TILE = 12
"""...and one more tile for each this many pairs of a long shot."""
_EXHAUSTIVE_FRACTION = 0.45
"""A tile's halo makes it cost about 2.2 times its area, so from this fraction on, scoring everything is cheaper."""

PROTOCOL = {
    "tile_side": TILE_SIDE,
    "clip_tiles": CLIP_TILES,
    "shot_tiles": SHOT_TILES,
    "pairs_per_tile": PAIRS_PER_TILE,
}


@dataclass(frozen=True)
class SampledTile:
    position: int
    box: Box
    weight: int


def list_tiles(frame: Box) -> list[Box]:
    """Return tiles in boustrophedon order, so that tiles adjacent in the list are adjacent in the frame."""
    rows, columns = (
        split_evenly(0, side, round(side / TILE_SIDE), CELL_PIXELS) for side in (frame.height, frame.width)
    )
    return [
        Box.from_edges(left, top, right, bottom)
        for index, (top, bottom) in enumerate(rows)
        for left, right in columns[:: -1 if index % 2 else 1]
    ]


def sample_tiles(
    positions: np.ndarray, clip_pairs: int, frame: Box, doublings: int | None, seed: tuple[int, int]
) -> list[SampledTile]:
    """Return one shot's sample. Each doubling keeps the previous tiles, and None selects every pixel.

    Listed tile by tile, each through all the shot's pairs, the population is cut into equal strata, and each gives
    one unit. The first sample's draws are also spread evenly through time, as in a Latin hypercube.
    """
    tiles, pairs = list_tiles(frame), len(positions)
    population = len(tiles) * pairs
    budget = max(SHOT_TILES, CLIP_TILES * pairs / max(clip_pairs, 1), pairs / PAIRS_PER_TILE) * TILE_SIDE**2
    count = max(SHOT_TILES, ceil(budget * len(tiles) / frame.area))
    if doublings is None or count * 2**doublings >= _EXHAUSTIVE_FRACTION * population:
        return [SampledTile(int(position), frame, 1) for position in positions]

    random = np.random.default_rng(seed)
    strata = split_evenly(0, population, count)
    selected = []
    for (start, stop), rank in zip(strata, random.permutation(count), strict=True):
        units = random.permutation(np.arange(start, stop))
        by_time = units[np.argsort(units % pairs, kind="stable")]
        selected.append(int(by_time[int((rank + random.random()) / count * len(units))]))
    for _ in range(doublings):
        halves = [half for start, stop in strata for half in pairwise((start, (start + stop) // 2, stop))]
        selected = [
            selected[index // 2] if start <= selected[index // 2] < stop else int(random.integers(start, stop))
            for index, (start, stop) in enumerate(halves)
        ]
        strata = halves
    return [
        SampledTile(int(positions[unit % pairs]), tiles[unit // pairs], stop - start)
        for unit, (start, stop) in zip(selected, strata, strict=True)
    ]
