"""Renders a visualization from its frames: strips, heat maps, x-t slices, flow and validity mask."""

from dataclasses import dataclass
from itertools import pairwise

import cv2
import numpy as np
from numpy.typing import NDArray

from flickerlab.features.farneback import estimate_farneback
from flickerlab.features.flow import FlowField
from flickerlab.features.frame_view import FrameView
from flickerlab.flow.dis import Dis
from flickerlab.ops.box import Box
from flickerlab.ops.image import Pixels, blur_box, to_uint8
from flickerlab.report.visualization import Visualization
from flickerlab.results.result import Event, Shot
from flickerlab.video.array_clip import ArrayClip
from flickerlab.video.color import Tags

# Lower bounds on the colour scales, so that a stable clip's rounding errors are not amplified to full scale.
_MIN_HEATMAP_SCALE = 8 / 255
_MIN_FLOW_SCALE_PIXELS = 1.0
# The quantiles at the top of the colour scales.
_HEATMAP_QUANTILE, _FLOW_QUANTILE = 0.995, 0.99
_COMPARED_ROLES = ("output", "reference")
# OpenCV encodes WebP losslessly at any quality over 100. Lossy encoding would both remove and add flicker.
_LOSSLESS_WEBP = [cv2.IMWRITE_WEBP_QUALITY, 101]


@dataclass(frozen=True)
class VisualizationInputs:
    subject: Event | Shot
    frames: range
    cuts: set[int]
    crop: Box
    """In output pixels."""
    local_crop: Box
    """The crop in the coordinates of `images`."""
    images: dict[str, list[Pixels]]
    guide_role: str
    """The role on which optical flow is estimated."""
    thumbnail: Pixels


def draw_visualization(inputs: VisualizationInputs) -> Visualization:
    local_crop, crop = inputs.local_crop, inputs.crop
    flow_fields = _estimate_flow_fields(inputs.images[inputs.guide_role])
    heatmaps = np.stack(
        [_compute_heatmap(inputs, index, flow_field)[local_crop.slices] for index, flow_field in enumerate(flow_fields)]
    )
    peak_index, row = _find_peak(inputs, heatmaps)
    peak = max(_MIN_HEATMAP_SCALE, float(np.quantile(heatmaps[peak_index], _HEATMAP_QUANTILE)))
    crops = {role: np.stack([frame[local_crop.slices] for frame in frames]) for role, frames in inputs.images.items()}
    scale = crop.height / local_crop.height
    flow, max_speed = _render_flow(flow_fields[peak_index].flow.numpy()[:, *local_crop.slices] * scale)
    is_valid = flow_fields[peak_index].valid[local_crop.slices][..., None]
    return Visualization(
        subject=inputs.subject,
        frames=inputs.frames,
        peak_index=peak_index,
        crop=crop,
        size=local_crop.size,
        strips={role: _encode_rgb(np.concatenate(frames)) for role, frames in crops.items()},
        heatmap=_encode_heatmap(np.concatenate(heatmaps) / peak),
        heatmap_max_levels=255 * peak,
        excludes_anchor_change=inputs.guide_role != "output",
        slices={role: _encode_rgb(frames[:, row]) for role, frames in crops.items()},
        slice_row=crop.y + int(row * scale),
        thumbnail=_encode_rgb(inputs.thumbnail),
        flow=_encode_rgb(flow),
        max_flow_speed=max_speed,
        mask=_encode_rgb(np.where(is_valid, 0.7 + 0.3 * crops[inputs.guide_role][peak_index], 0.1)),
        inconsistency=_render_flow_difference(inputs, peak_index, scale) if inputs.guide_role == "reference" else None,
    )


def _render_flow_difference(inputs: VisualizationInputs, index: int, scale: float) -> tuple[bytes, float] | None:
    if not _has_next_in_shot(inputs, index):
        return None
    output, reference = (
        estimate_farneback(*_make_frame_views(inputs.images[role][index : index + 2])) for role in _COMPARED_ROLES
    )
    distance = np.linalg.norm(output - reference, axis=2)[inputs.local_crop.slices] * scale
    peak = max(_MIN_FLOW_SCALE_PIXELS, float(np.quantile(distance, _HEATMAP_QUANTILE)))
    return _encode_heatmap(distance / peak), peak


def _has_next_in_shot(inputs: VisualizationInputs, index: int) -> bool:
    """Return whether `frames[index + 1]` exists and is in the same shot as `frames[index]`."""
    start = inputs.frames[index]
    return start != inputs.frames[-1] and inputs.cuts.isdisjoint(range(start + 1, inputs.frames[index + 1] + 1))


def _make_frame_views(frames: list[Pixels]) -> list[FrameView]:
    return [FrameView(frame) for frame in ArrayClip(np.stack(frames).clip(0, 1), "crop", Tags()).iter_frames()]


def _estimate_flow_fields(frames: list[Pixels]) -> list[FlowField]:
    """Return the flow from each frame to the next. The last frame is paired with itself."""
    views, estimator = _make_frame_views(frames), Dis()
    return [FlowField.estimate_between(first, second, estimator) for first, second in pairwise([*views, views[-1]])]


def _compute_heatmap(inputs: VisualizationInputs, index: int, flow_field: FlowField) -> Pixels:
    """Return the (H, W) warp residual of the output minus the guide's, along the guide's flow, clipped at 0."""
    if not _has_next_in_shot(inputs, index):
        return np.zeros(flow_field.valid.shape, np.float32)

    def compute_residual(role: str) -> Pixels:
        earlier, later = (frame.transpose(2, 0, 1) for frame in inputs.images[role][index : index + 2])
        return blur_box(np.abs(np.stack(flow_field.warp_arrays(*later)) - earlier).max(axis=0), 3)

    excess = compute_residual("output") - (0 if inputs.guide_role == "output" else compute_residual(inputs.guide_role))
    return excess.clip(0) * flow_field.valid


def _find_peak(inputs: VisualizationInputs, heatmaps: Pixels) -> tuple[int, int]:
    """Return the frame index and the crop row with the largest total change within the subject."""
    subject, crop, local_crop = inputs.subject, inputs.crop, inputs.local_crop
    box = Box(*subject.box).clip_to(crop).to_local(crop) if isinstance(subject, Event) else crop.to_local(crop)
    rows, columns = np.arange(local_crop.height), np.arange(local_crop.width)
    rows, columns = rows * crop.height // local_crop.height, columns * crop.width // local_crop.width
    spatial_mask = np.outer((box.y <= rows) & (rows < box.bottom), (box.x <= columns) & (columns < box.right))
    temporal_mask = np.array([subject.first_frame <= frame <= subject.last_frame for frame in inputs.frames])
    row_sums = (heatmaps * spatial_mask).sum(axis=2) * temporal_mask[:, None]
    return int(row_sums.sum(axis=1).argmax()), int(row_sums.sum(axis=0).argmax())


def _render_flow(flow: Pixels) -> tuple[Pixels, float]:
    speed, direction = np.hypot(*flow), np.degrees(np.arctan2(flow[1], flow[0])) % 360
    max_speed = max(_MIN_FLOW_SCALE_PIXELS, float(np.quantile(speed, _FLOW_QUANTILE)))
    hsv = np.dstack([direction, (speed / max_speed).clip(0, 1), np.ones_like(speed)]).astype(np.float32)
    return np.asarray(cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB)), max_speed


def _encode_heatmap(normalized: Pixels) -> bytes:
    return _encode_bgr(cv2.applyColorMap(to_uint8(normalized), cv2.COLORMAP_INFERNO))


def _encode_rgb(rgb: Pixels) -> bytes:
    return _encode_bgr(to_uint8(rgb[..., ::-1].clip(0, 1)))


def _encode_bgr(bgr: NDArray[np.generic]) -> bytes:
    return cv2.imencode(".webp", np.asarray(bgr, np.uint8), _LOSSLESS_WEBP)[1].tobytes()
