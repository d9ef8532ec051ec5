"""The frames and pixels that TecoGAN's evaluation keeps."""

from flickerlab.ops.box import Box

SKIPPED_END_FRAMES = 2
TOO_SMALL_REASON = "TecoGAN's protocol needs 6 frames, and 48 pixels a side"


def compute_central_box(frame: Box) -> Box:
    """Each side is cut to the largest multiple of 32 that leaves out at least 16 pixels."""
    width, height = ((side - 16) // 32 * 32 for side in frame.size)
    return Box((frame.width - width) // 2, (frame.height - height) // 2, width, height)
