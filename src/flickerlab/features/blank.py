"""The fraction of an output frame that is black or blank where its anchor is not."""

import torch
from torch import Tensor

from flickerlab.features.batch import AlignedFrame, FrameBatch
from flickerlab.ops.primitives import compute_std

THUMBNAIL_SIZE = (32, 32)
_MAX_BLACK_LUMA, _MIN_LIT_LUMA = 0.03, 0.25
_MIN_ANCHOR_CONTRAST, _MAX_BLANK_CONTRAST_RATIO = 0.01, 0.08
_MIN_BLANK_FRACTION = 0.5


def compute_blank_fraction(frames: FrameBatch) -> Tensor:
    """Return (T,): the fraction that is black where the anchor is lit, or 1 for a frame with no contrast left."""
    return frames.stack_frames(lambda frame: frame.memoize("blank fraction", lambda: _measure_frame(frame)))


def is_any_blank(*batches: FrameBatch) -> Tensor:
    """Return (T,) booleans. Other extractors abstain on such frames, so that a failure has one reason."""
    return torch.stack([compute_blank_fraction(frames) for frames in batches]).amax(0) > _MIN_BLANK_FRACTION


def _measure_frame(frame: AlignedFrame) -> Tensor:
    output, anchor = (view.load_resized_luma(THUMBNAIL_SIZE) for view in (frame.output, frame.anchor))
    output_contrast, anchor_contrast = compute_std(output), compute_std(anchor)
    is_blank = (anchor_contrast > _MIN_ANCHOR_CONTRAST) & (
        output_contrast < _MAX_BLANK_CONTRAST_RATIO * anchor_contrast
    )
    return ((output < _MAX_BLACK_LUMA) & (anchor > _MIN_LIT_LUMA)).float().mean().masked_fill(is_blank, 1)
