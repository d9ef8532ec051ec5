"""Extracts the frames for a report's visualizations, decoding each clip once."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from math import sqrt

from flickerlab.alignment.spatial import Placement
from flickerlab.api.evidence.draw import VisualizationInputs, draw_visualization
from flickerlab.api.evidence.plan import MAX_CROP_SIZE, VisualizationPlan, plan_visualizations, select_crop
from flickerlab.errors import InputError
from flickerlab.ops.box import Box
from flickerlab.ops.image import CroppedImage, Image, Pixels, ResizedImage, Size, get_bounds, resize_image
from flickerlab.progress import ProgressCallback, StageProgress
from flickerlab.report.visualization import Visualization
from flickerlab.results.result import Event, Result
from flickerlab.video.clip import Clip
from flickerlab.video.frame import Frame

# Context around the crop, so that flow can track content that leaves it.
_MARGIN_PIXELS = 32
_MAX_THUMBNAIL_PIXELS = 320 * 180


def render_visualizations(
    result: Result, output: Clip, anchor: Clip | None, progress: ProgressCallback | None
) -> list[Visualization]:
    """Render the visualizations of `result`. `output` and `anchor` must be the clips on which it was measured."""
    plans_with_regions = [_select_regions(plan, result, output, anchor) for plan in plan_visualizations(result)]
    plans = [plan for plan, _ in plans_with_regions]
    output_indices = {index for plan in plans for index in plan.frames}
    anchor_indices = {index for plan in plans for index in plan.anchor_frames}
    stage = StageProgress(progress, "Drawing the report", len(output_indices) + len(anchor_indices) + len(plans))
    collectors: dict[int, _FrameCollector] = {}
    for frame_index, frame in _read_frames(output, output_indices, stage):
        for index, (plan, placement) in enumerate(plans_with_regions):
            image = CroppedImage(frame, placement.output)
            if frame_index == plan.frames[0]:
                collectors[index] = _FrameCollector(plan, placement, select_crop(plan.subject, placement.output, image))
            if frame_index == plan.frames[len(plan.frames) // 2]:
                collectors[index].thumbnail = frame.read_downscaled(
                    *_fit_size(get_bounds(frame).size, _MAX_THUMBNAIL_PIXELS)
                )
            if frame_index in plan.frames:
                collectors[index].add_frame("output", image)
    for frame_index, frame in _read_frames(anchor, anchor_indices, stage) if anchor else ():
        for collector in collectors.values():
            matched = ResizedImage(CroppedImage(frame, collector.placement.anchor), *collector.placement.output.size)
            for _ in range(collector.plan.anchor_frames.count(frame_index)):
                collector.add_frame(result.protocol["anchor"], matched)
    visualizations = []
    for index in sorted(collectors):
        visualizations.append(draw_visualization(collectors.pop(index).build_inputs(result)))
        stage.advance()
    return visualizations


def _select_regions(
    plan: VisualizationPlan, result: Result, output: Clip, anchor: Clip | None
) -> tuple[VisualizationPlan, Placement]:
    """Select the region of each clip to read. An event may lie outside the scored area, such as in letterbox bars."""
    scored = Placement(Box(*result.protocol["area"]), Box(*result.protocol["anchor_area"]))
    box = Box(*plan.subject.box) if isinstance(plan.subject, Event) else scored.output
    if box.clip_to(scored.output) == box:
        return plan, scored
    full_frame = get_bounds(output.info)
    if (
        anchor
        and 2 * box.clip_to((extended := scored.extend_to_boxes(full_frame, get_bounds(anchor.info))).output).area
        > box.area
    ):
        return plan, extended
    return replace(plan, anchor_frames=[]), Placement(full_frame, full_frame)


@dataclass
class _FrameCollector:
    """Accumulates one visualization's frames: the crop plus a margin, resized to display size."""

    plan: VisualizationPlan
    placement: Placement
    crop: Box
    images: dict[str, list[Pixels]] = field(default_factory=dict)
    thumbnail: Pixels = field(init=False)

    def __post_init__(self) -> None:
        size = _fit_size(self.crop.size, MAX_CROP_SIZE[0] * MAX_CROP_SIZE[1])
        scale = size[0] / self.crop.width
        self._context = self.crop.expand_by(round(_MARGIN_PIXELS / scale)).clip_to(get_bounds(self.placement.output))
        self._size = max(size[0], round(self._context.width * scale)), max(size[1], round(self._context.height * scale))
        inner = self.crop.to_local(self._context)
        self._local_crop = Box(int(inner.x * scale), int(inner.y * scale), *size).clip_to(Box(0, 0, *self._size))

    def add_frame(self, role: str, image: Image) -> None:
        self.images.setdefault(role, []).append(resize_image(image.read_rgb(self._context), self._size))

    def build_inputs(self, result: Result) -> VisualizationInputs:
        # A source with a lower frame rate repeats frames, so its flow does not describe the output's motion.
        uses_anchor_flow = bool(self.plan.anchor_frames) and result.protocol["interpolation"] == 1
        return VisualizationInputs(
            subject=self.plan.subject,
            frames=self.plan.frames,
            cuts={shot.first_frame for shot in result.shots},
            crop=self.crop.shift_by(self.placement.output.x, self.placement.output.y),
            local_crop=self._local_crop,
            images=dict(reversed(self.images.items())),
            guide_role=result.protocol["anchor"] if uses_anchor_flow else "output",
            thumbnail=self.thumbnail,
        )


def _fit_size(size: Size, max_pixels: int) -> Size:
    scale = min(1, sqrt(max_pixels / (size[0] * size[1])))
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def _read_frames(clip: Clip, frame_indices: Iterable[int], stage: StageProgress) -> Iterator[tuple[int, Frame]]:
    sorted_indices = sorted(frame_indices)
    frames = clip.iter_frames(sorted_indices)
    for frame_index in sorted_indices:
        if (frame := next(frames, None)) is None:
            raise InputError(
                f"{clip.info.name} has no frame {frame_index}, which the result refers to. Check it again."
            )
        yield frame_index, frame
        stage.advance()
