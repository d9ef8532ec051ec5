"""The output aligned with one anchor, or with itself, and the cache keys of its features."""

from dataclasses import dataclass
from functools import cached_property

from flickerlab.alignment.scan import Inputs
from flickerlab.features.temporal_denoise import RADIUS_FRAMES
from flickerlab.pipeline.cache import make_key
from flickerlab.pipeline.request import Request
from flickerlab.pipeline.schedule import FrameSchedule


@dataclass(frozen=True)
class Branch:
    inputs: Inputs
    """With at most one anchor."""
    schedule: FrameSchedule

    def list_anchored_positions(self, position: int, denoises: bool) -> range:
        """Return the anchor's frames on both sides of a scored pair, with the denoiser's context for a source."""
        if not self.schedule.scored_pairs[position]:
            return range(0)
        return self.schedule.get_source_context(position, RADIUS_FRAMES * (denoises and self.inputs.role == "source"))

    def make_feature_key(self, request: Request) -> bytes:
        position, extractor, alignment = request.position, request.extractor, self.schedule.alignment
        positions = range(position // alignment.step * alignment.step, position + request.frame_count)
        if extractor.unit in ("pair", "tile"):
            positions = self.list_anchored_positions(position, extractor.denoises_source) or positions
        region = request.tile or (request.local_window, len(request.run))
        content = extractor.name, alignment.anchor_frames[positions].tolist(), position - positions.start, region
        if extractor.is_anchor_only:
            return make_key(self._keys[1], content)
        return make_key(self._keys[0], content, alignment.frames[position])

    def make_flow_key(self, position: int, name: str) -> bytes:
        return make_key(self._keys[1], name, int(self.schedule.alignment.anchor_frames[position]))

    @cached_property
    def _keys(self) -> tuple[bytes, bytes]:
        """The key of this output with this anchor, and the key of what depends on the anchor alone."""
        inputs, alignment = self.inputs, self.schedule.alignment
        placement = alignment.placement
        anchor = (
            inputs.role,
            inputs.anchor and inputs.anchor.info.fingerprint,
            placement.anchor,
            inputs.is_pixel_aligned(placement),
        )
        corrections = [(position, matrix.tolist()) for position, matrix in alignment.corrections.items()]
        output_key = make_key(anchor, inputs.output.info.fingerprint, placement, alignment.step, corrections)
        is_independent = inputs.role and alignment.step == 1 and not corrections
        return output_key, make_key(anchor, placement.output.size) if is_independent else output_key
