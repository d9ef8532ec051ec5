"""The result of aligning an output with its anchor."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from flickerlab.alignment.spatial import Placement
from flickerlab.alignment.temporal import Indices
from flickerlab.ops.image import Affine


@dataclass
class Alignment:
    """Every array has one element per output frame in `frames`."""

    frames: range
    placement: Placement
    anchor_frames: Indices
    """The number of the anchor frame that each output frame matches, or -1."""
    cuts: list[int]
    """Indices into `frames` at which a shot starts."""
    flashes: NDArray[np.bool_]
    """True where the frame pair that ends at this frame is part of a flash in the anchor."""
    unrecognised: NDArray[np.bool_]
    """True where the output frame has content that does not match its anchor frame."""
    cut_bleed: NDArray[np.float32]
    """The fraction of the previous shot's last frame in each frame."""
    times_seconds: NDArray[np.float64] | None
    """The output's `ThumbnailIndex.times_seconds`."""
    step: int = 1
    """Output frames per anchor frame. Above 1, the output is interpolated."""
    corrections: dict[int, Affine] = field(default_factory=dict)
    stabilised: set[int] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)
    with_bars: Placement | None = None
    """The placement that includes the anchor's bars, for the detectors. None unless the output has content there."""
