"""`upscale`: runs a restoration or upscaling model on a video of any length and resolution."""

import os
import time
import warnings
from collections.abc import Callable, Generator
from contextlib import closing
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor

from flickerlab.alignment.scan import Inputs, align_inputs
from flickerlab.errors import InputError, UsageError, WeightsError
from flickerlab.networks.device import select_device
from flickerlab.ops.box import Box
from flickerlab.ops.image import Pixels, Size
from flickerlab.pipeline.schedule import FrameSchedule
from flickerlab.progress import ProgressCallback, StageProgress
from flickerlab.restore.flow import FullFrameFlows
from flickerlab.restore.models.files import load_model
from flickerlab.restore.models.restorer import Restorer
from flickerlab.restore.upscaling.tiling import Tiling, find_largest_tile, iter_chunks
from flickerlab.video.encoder.write import write_derived_clip
from flickerlab.video.frame import Frame
from flickerlab.video.limits import MIN_SIDE, check_size
from flickerlab.video.read import ClipSource, open_clip

_DEFAULT_TILE_PIXELS, _TEMPORAL_TILE_PIXELS = 512, 256
"""A temporal model uses smaller tiles because it holds the features of a whole chunk in memory."""
_DEFAULT_OVERLAP_PIXELS = 32
_MAX_CHUNK_FRAMES, _MIN_CHUNK_FRAMES, _MAX_CHUNK_PIXELS = 30, 4, 250_000_000
"""_MAX_CHUNK_PIXELS of float32 RGB output occupy 3 GB."""


@dataclass
class UpscaleResult:
    size: Size
    device: str
    precision: str
    latencies_seconds: list[float] = field(default_factory=list, repr=False)
    """Per frame: its chunk's inference time divided by the chunk length, excluding decoding and encoding."""
    seconds: float = 0
    """Total wall-clock time."""

    @property
    def frames(self) -> int:
        return len(self.latencies_seconds)


def upscale(
    input: ClipSource,
    output: str | os.PathLike[str],
    *,
    model: str | os.PathLike[str] | Restorer,
    tile: int | None = None,
    overlap: int | None = None,
    chunk: int | None = None,
    device: str = "auto",
    half: bool = True,
    frame_rate: float | None = None,
    input_color: str | None = None,
    input_stream: int | None = None,
    overwrite: bool = False,
    progress: ProgressCallback | None = None,
    warn: Callable[[str], None] = warnings.warn,
) -> UpscaleResult:
    """Run `model` on the clip `input` in overlapping tiles and chunks, and write the result to `output`.

    Args:
        input: The clip to restore: a path, an open clip or a (T, H, W, 3) array.
        output: The video file or frame directory to write.
        model: A file that `load_model` reads, or a `Restorer`, which is copied.
        tile: Tile side in input pixels, including the overlap. The default is 512, or 256 for a temporal model. For a
            model that does not support tiling, it is the largest size that fits in memory.
        overlap: Tile overlap in input pixels, at most `tile // 3`. The default is 32.
        chunk: Frames per model call, excluding context. The default is 1, or up to 30 for a temporal model.
        device: A torch device name, or "auto".
        half: Use float16 on a GPU if the model supports it.
        frame_rate: Frames per second, if `input` has no timestamps.
        input_color: Override of the colour tags of `input`.
        input_stream: Index of the video stream in `input`.
        overwrite: Replace an existing file that flickerlab did not write.
        progress: Called as `progress(stage, done, total)`.
        warn: Called with each warning message.

    Returns:
        The output `size` as (width, height), the number of `frames`, the `device` and `precision` used, the per-frame
        `latencies_seconds` and the total `seconds`.

    Raises:
        UsageError: An argument is out of range, or the device ran out of memory.
        InputError: `input` cannot be decoded, or the output would exceed the size limit.
        WeightsError: `model` cannot be loaded or outputs NaN.
        WriteError: `output` cannot be written.

    Example:
        >>> model = flickerlab.restore.TemporalRestorer(scale=2, propagation="none", channels=4, blocks=0)
        >>> result = upscale(clip, "restored.mkv", model=model, device="cpu", frame_rate=25)
        >>> result.frames, result.size
        (10, (192, 128))
    """
    start_time, torch_device = time.perf_counter(), select_device(device)
    clip = open_clip(input, name="input", color=input_color, stream=input_stream)
    restorer = deepcopy(model).float() if isinstance(model, Restorer) else load_model(model)
    size = clip.info.width * restorer.scale, clip.info.height * restorer.scale
    check_size(f"At {restorer.scale}x, the output", *size)
    chunk_length, restorer = _resolve_chunk_length(restorer, chunk, size), restorer.to(torch_device).eval()
    if tile is None and not restorer.supports_tiling:
        input_size = clip.info.width, clip.info.height
        largest_tile = find_largest_tile(restorer, input_size, chunk_length + sum(restorer.context), torch_device)
        tile = max(largest_tile, MIN_SIDE, 3 * (overlap or 0))
        if tile < max(input_size):
            warn(f"this model expects whole frames, but memory allows only tiles of {tile} px; seams may be visible")
    tiling = _create_tiling(restorer, tile, overlap)
    half = half and torch_device.type != "cpu" and restorer.supports_half
    runner = _TileRunner(restorer, torch_device, half, warn)
    latencies: list[float] = []

    def iter_restored_frames() -> Generator[tuple[Frame, Pixels]]:
        if clip.info.color.transfer != "sdr":
            warn(f"the model receives the {clip.info.color.transfer.upper()} signal without tone mapping")
        # Detect cuts and decoding errors before inference, which can take hours.
        schedule = FrameSchedule(align_inputs(Inputs(clip, {}), None, False, progress)["output"])
        if torch_device.type == "cpu":
            from flickerlab.restore.upscaling.winograd import (
                patch_winograd_convolutions,  # Imports Numba, which only the CPU needs.
            )

            patch_winograd_convolutions(restorer)
        stage, decoded_frames = StageProgress(progress, "Restoring", schedule.length), clip.iter_frames()
        frames: list[Frame] = []
        first_index = 0
        for output_range, input_range in iter_chunks(schedule.shots, chunk_length, restorer.context):
            frames, first_index = frames[input_range.start - first_index :], input_range.start
            frames += islice(decoded_frames, len(input_range) - len(frames))
            if len(frames) < len(input_range):
                raise InputError(
                    f"Cannot decode frame {first_index + len(frames)} of {clip.info.name}: "
                    "the file changed during the run. Wait until it is completely written."
                )
            output_slice, chunk_start_time = (
                slice(output_range.start - first_index, output_range.stop - first_index),
                time.perf_counter(),
            )
            signals = [frame.to_signal() for frame in frames]
            # Per-tile flow would be inconsistent between tiles and would miss motion across tile borders.
            flows = FullFrameFlows(signals) if restorer.needs_flow and len(frames) > 1 else None
            images = tiling.run(partial(runner, flows=flows), signals, output_slice)
            latencies.extend([(time.perf_counter() - chunk_start_time) / len(output_range)] * len(output_range))
            for frame in frames[output_slice]:
                yield frame, images.pop(0)
                stage.advance()

    with closing(iter_restored_frames()) as images:
        model_paths = [] if isinstance(model, Restorer) else [Path(model)]
        write_derived_clip(
            output, clip, images, inputs=model_paths, frame_rate=frame_rate, overwrite=overwrite, warn=warn
        )
    precision = "float16" if runner.half else "float32"
    return UpscaleResult(size, str(torch_device), precision, latencies, time.perf_counter() - start_time)


def _create_tiling(model: Restorer, tile: int | None, overlap: int | None) -> Tiling:
    if tile is None:
        tile = max(_TEMPORAL_TILE_PIXELS if any(model.context) else _DEFAULT_TILE_PIXELS, 4 * (overlap or 0))
    if tile < MIN_SIDE:
        raise UsageError(f"`tile=` must be at least {MIN_SIDE} px, got {tile}.")
    if overlap is None:
        overlap = min(_DEFAULT_OVERLAP_PIXELS, tile // 3)
    if not 0 <= overlap <= tile // 3:
        raise UsageError(f"`overlap=` must be from 0 to {tile // 3} px, a third of the tile, got {overlap}.")
    return Tiling(tile, overlap, model.scale, model.multiple)


def _resolve_chunk_length(model: Restorer, chunk: int | None, size: Size) -> int:
    if chunk is not None and chunk < 1:
        raise UsageError(f"`chunk=` must be at least 1 frame, got {chunk}.")
    if not any(model.context):
        return chunk or 1
    return chunk or min(_MAX_CHUNK_FRAMES, max(_MIN_CHUNK_FRAMES, _MAX_CHUNK_PIXELS // (size[0] * size[1])))


@dataclass
class _TileRunner:
    model: Restorer
    device: torch.device
    half: bool
    warn: Callable[[str], None]

    def __call__(self, frames: Tensor, box: Box, flows: FullFrameFlows | None = None) -> Tensor:
        flow_arguments = [flows.crop_to(box, self.device)] if flows else []
        try:
            with torch.no_grad(), torch.autocast(self.device.type, torch.float16, enabled=self.half):
                output = self.model(frames[None].to(self.device), *flow_arguments)[0].float()
        except torch.OutOfMemoryError as error:
            raise UsageError(f"{self.device} ran out of memory. Lower `tile=` or `chunk=`.") from error
        if output.sum().isfinite():
            return output
        if not self.half:
            raise WeightsError("The model outputs NaN or infinity for this clip. Check whether its training diverged.")
        self.half = False
        self.warn("the model overflows in float16; continuing in float32")
        return self(frames, box, flows)
