"""Records and looks up human reviews of clips."""

import getpass
import os
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from flickerlab.errors import UsageError
from flickerlab.gate.review import REVIEW_DIRECTORY_NAME, find_latest_review, save_review
from flickerlab.results.result import Review
from flickerlab.video.clip import Clip
from flickerlab.video.read import STANDARD_INPUT, ClipSource, open_clip

ReviewsDirectory = str | os.PathLike[str] | None


def review(
    output: ClipSource,
    decision: Literal["accept", "reject"],
    *,
    by: str | None = None,
    note: str = "",
    reviews: ReviewsDirectory = None,
    output_stream: int | None = None,
) -> Path:
    """Record a human decision to accept or reject a clip.

    The decision is keyed by the clip's content hash, so it applies to the same bytes under any file name.

    Args:
        output: The reviewed clip: a path, (T, H, W, 3) array or (T, 3, H, W) tensor.
        decision: "accept" or "reject".
        by: The reviewer's name. By default, the login name.
        note: The reason for the decision.
        reviews: The directory of reviews. By default, flickerlab-reviews next to the clip. Required for an array or
            standard input.
        output_stream: The video stream index, if the file has several.

    Returns:
        The path of the review's JSON file.

    Raises:
        UsageError: `decision` is invalid, or `reviews` is required and missing.
        InputError: The clip is unreadable.
        WriteError: The write failed.

    Example:
        >>> flickerlab.review(clip, "accept", by="QC", reviews="reviews").parent.name
        'reviews'
    """
    if decision not in ("accept", "reject"):
        raise UsageError(f"decision must be 'accept' or 'reject', got {decision!r}.")
    clip = open_clip(output, name="output", stream=output_stream)
    if (directory := _resolve_reviews_directory(clip, reviews)) is None:
        raise UsageError(
            "`reviews=` is required for an array or standard input. Pass the same directory to review and to check."
        )
    new_review = Review(
        decision=decision,
        by=by or getpass.getuser(),
        time=datetime.now(UTC),
        note=note,
        name=Path(clip.info.name).name,
        content=clip.content_hash,
    )
    return save_review(new_review, directory)


def find_review(clip: Clip, reviews: ReviewsDirectory) -> Review | None:
    if reviews is not None and not Path(reviews).is_dir():
        raise UsageError(f"`reviews=` must be an existing directory, got {reviews}.")
    directory = _resolve_reviews_directory(clip, reviews)
    return find_latest_review(clip.content_hash, directory) if directory else None


def _resolve_reviews_directory(clip: Clip, reviews: ReviewsDirectory) -> Path | None:
    if reviews is not None:
        return Path(reviews)
    if not clip.paths or clip.info.name == STANDARD_INPUT:
        return None
    first_path = clip.paths[0].resolve()
    return (first_path.parent if clip.info.kind == "images" else first_path).parent / REVIEW_DIRECTORY_NAME
