"""The images of a report, as plain data. Each is encoded as lossless WebP."""

from dataclasses import dataclass, field

from flickerlab.ops.box import Box
from flickerlab.results.result import Event, Shot


@dataclass(frozen=True)
class Visualization:
    """The images of one event or shot over a short range of frames."""

    subject: Event | Shot
    frames: range
    peak_index: int
    """The index into `frames` of the largest change, which the still images show."""
    crop: Box
    """In output pixels."""
    size: tuple[int, int]
    """(width, height) of one frame of a strip, at most the size of `crop`."""
    strips: dict[str, bytes]
    """By role, with the frames stacked from top to bottom."""
    heatmap: bytes
    """A strip of the motion-compensated change from each frame to the next."""
    heatmap_max_levels: float
    """The change, in 8-bit levels, at the top of the heat map's colour scale."""
    excludes_anchor_change: bool
    """Whether the change in the reference or source is subtracted from the heat map."""
    slices: dict[str, bytes]
    """By role, the x-t slice: one row of the crop from every frame."""
    slice_row: int
    """In output pixels."""
    thumbnail: bytes
    flow: bytes
    max_flow_speed: float
    """The flow magnitude drawn at full saturation, in output pixels between consecutive `frames`."""
    mask: bytes
    inconsistency: tuple[bytes, float] | None = None
    """With a reference: the flow-difference map at `peak_index`, and the top of its colour scale in output pixels."""


@dataclass(frozen=True)
class VisualizationSet:
    visualizations: list[Visualization] = field(default_factory=list)
    missing_reason: str | None = None
    """Why `visualizations` is empty."""
