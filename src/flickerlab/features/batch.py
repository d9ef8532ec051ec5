"""What a feature extractor receives: aligned frames of the output and its anchor, and the pairs between them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from flickerlab.features.flow import FlowField
from flickerlab.features.frame_view import FrameView
from flickerlab.features.memo import Memo
from flickerlab.features.temporal_denoise import DenoisedImage
from flickerlab.flow.estimator import Estimator
from flickerlab.networks.alexnet import AlexLpips
from flickerlab.networks.i3d import I3d
from flickerlab.networks.lpips import Lpips
from flickerlab.ops.box import Box
from flickerlab.ops.image import ResizedImage, Size, compute_halved_size, get_bounds
from flickerlab.ops.primitives import stack_tensors
from flickerlab.video.frame import Frame


@dataclass(frozen=True)
class Models:
    """Getters of the networks and estimators. The field names are stored as keys of a result's `protocol`."""

    flow: Callable[[], Estimator]
    lpips: Callable[[], Lpips]
    alex: Callable[[], AlexLpips]
    i3d: Callable[[], I3d]
    classic_flow: Callable[[], Estimator]
    stablevsr_flow: Callable[[], Estimator]
    evalcrafter_flow: Callable[[], Estimator]
    crop_border: int


@dataclass(frozen=True, eq=False)
class AlignedFrame:
    output: FrameView
    """The scored area of the output."""
    anchor: FrameView
    """The same area of the anchor, at its own resolution. With no anchor, this is `output`."""
    whole_output: FrameView
    """With letterbox and padding, as published metrics take it."""
    compared: tuple[FrameView, FrameView]
    """Output and anchor for full-reference metrics: whole frames where they are pixel-aligned, else the overlap."""
    decoded: tuple[Frame, Frame] | None
    """Those whole frames as decoded, where they are pixel-aligned."""
    models: Models
    memoize: Memo = field(default_factory=Memo)

    @property
    def size(self) -> Size:
        return self.output.width, self.output.height

    def get_resized_anchor(self) -> FrameView:
        """Return the anchor at the output's size."""
        return self.memoize(
            "resized anchor", lambda: FrameView(ResizedImage(self.anchor, *self.size), self.anchor.device)
        )


@dataclass(frozen=True, eq=False)
class FramePair:
    first: AlignedFrame
    second: AlignedFrame
    anchored: tuple[AlignedFrame, AlignedFrame]
    """The nearest frames on either side that the anchor has too. Without interpolation, `first` and `second`."""
    load_shared: Callable[[str, Callable[[], bytes]], bytes]
    """Computes a named value of the anchor's pair, or finds it in the cache from another output's run."""
    phase: float = 1.0
    """The position of `second` between the two anchored frames, in (0, 1]."""
    source_context: Sequence[FrameView] = ()
    """For an extractor that denoises a source: the anchored frames and their neighbours in the shot."""
    source_index: int = 0
    """Of the first anchored frame in `source_context`."""
    memoize: Memo = field(default_factory=Memo)

    @property
    def models(self) -> Models:
        return self.first.models

    @property
    def size(self) -> Size:
        return self.first.size

    @property
    def is_interpolated(self) -> bool:
        return self.anchored != (self.first, self.second)

    def get_anchor_flow(self) -> FlowField:
        """Return the anchor's flow between the anchored frames."""
        return self.get_shared_flow("flow", self.anchored[0].anchor, self.anchored[1].anchor)

    def get_shared_flow(self, name: str, first: FrameView, second: FrameView) -> FlowField:
        """Return the flow between two views of the anchor, through the cache."""

        def load_flow() -> FlowField:
            estimator = self.models.flow()
            stored = self.load_shared(name, lambda: FlowField.estimate_between(first, second, estimator).to_bytes())
            return FlowField.from_bytes(stored, compute_halved_size(get_bounds(first).size, estimator.max_pixels))

        return first.memoize(name, load_flow)

    def get_scoring_flow(self) -> FlowField:
        """Return the flow by which the output is scored: the anchor's, unless the anchor lacks one of the frames."""
        if not self.is_interpolated:
            return self.get_anchor_flow()
        views = self.first.output, self.second.output
        return self.memoize("flow", lambda: FlowField.estimate_between(*views, self.models.flow()))

    def load_flow(self, flow: FlowField) -> tuple[Tensor, Tensor]:
        """Return one of this pair's flows and its mask on the device."""
        return self.memoize(id(flow), lambda: flow.to_tensors(self.first.output.device))

    def get_floor_views(self) -> list[FrameView]:
        """Return the anchored frames of the anchor at the output's size, denoised if it is a source."""
        if not self.source_context:
            return [frame.get_resized_anchor() for frame in self.anchored]

        def get_denoised(index: int) -> FrameView:
            view = self.source_context[index]
            denoised = view.memoize("denoised", lambda: DenoisedImage(self.source_context, index))
            return FrameView(ResizedImage(denoised, *self.size), view.device)

        return self.memoize("floor", lambda: [get_denoised(self.source_index + offset) for offset in (0, 1)])


@dataclass(frozen=True)
class FrameBatch:
    """T aligned frames."""

    frames: Sequence[AlignedFrame]

    def stack_frames(self, compute: Callable[[AlignedFrame], Tensor]) -> Tensor:
        """Return (T, ...). `compute` should memoise, since each frame belongs to two pairs and maybe two batches."""
        return stack_tensors([compute(frame) for frame in self.frames])

    def stack_views(self, compute: Callable[[FrameView], Tensor]) -> tuple[Tensor, Tensor]:
        """Return (T, ...) for the output, and for the anchor."""
        output = self.stack_frames(lambda frame: compute(frame.output))
        return output, self.stack_frames(lambda frame: compute(frame.anchor))


class FlowBatch(NamedTuple):
    flow: Tensor
    """(T, 2, h, w), in pixels."""
    valid: Tensor
    """(T, h, w), boolean."""

    @property
    def size(self) -> Size:
        return self.valid.shape[2], self.valid.shape[1]


@dataclass(frozen=True)
class PairBatch:
    """T frames, T pairs with their first frames, or a window of T frames with the T - 1 pairs between them."""

    frames: FrameBatch
    pairs: Sequence[FramePair] = ()
    tile: Box | None = None
    window: range = range(0)
    """The window's frames without its context, counted from the start of its run."""
    run_length: int = 0
    memoize: Memo = field(default_factory=Memo)

    @property
    def size(self) -> Size:
        return self.frames.frames[0].size

    @property
    def device(self) -> torch.device:
        return self.frames.frames[0].output.device

    @property
    def seconds(self) -> FrameBatch:
        """Each pair's second frame."""
        return FrameBatch([pair.second for pair in self.pairs])

    @property
    def anchored(self) -> tuple[FrameBatch, FrameBatch]:
        """Each pair's first anchored frame, and its second."""
        first, second = zip(*(pair.anchored for pair in self.pairs), strict=True)
        return FrameBatch(first), FrameBatch(second)

    def load_anchor_flow(self) -> FlowBatch:
        return self._load_flows(FramePair.get_anchor_flow)

    def load_scoring_flow(self) -> FlowBatch:
        return self._load_flows(FramePair.get_scoring_flow)

    def _load_flows(self, get_flow: Callable[[FramePair], FlowField]) -> FlowBatch:
        def stack_flows() -> FlowBatch:
            flows, masks = zip(*(pair.load_flow(get_flow(pair)) for pair in self.pairs), strict=True)
            return FlowBatch(stack_tensors(flows), stack_tensors(masks))

        return self.memoize(get_flow, stack_flows)
