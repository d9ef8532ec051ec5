"""Human review decisions. Each is stored in a separate file, so that concurrent reviewers never conflict."""

import json
import os
from pathlib import Path

from flickerlab.errors import InputError
from flickerlab.results.result import Check, Result, Review

REVIEW_DIRECTORY_NAME = "flickerlab-reviews"
AWAITING_REVIEW = {
    "stylized": "VGG's features expect photographs, so stylized content can fail but not pass",
    "hdr": "the limits are uncalibrated for HDR, so this clip can fail but not pass",
}
_HASH_PREFIX_LENGTH = 16


def save_review(review: Review, directory: Path) -> Path:
    path = directory / f"{review.content[:_HASH_PREFIX_LENGTH]}-{review.time:%Y%m%dT%H%M%S%f}.json"
    review.save(path)
    return path


def find_latest_review(content_hash: str, directory: Path) -> Review | None:
    try:
        names = os.listdir(directory) if directory.is_dir() else []  # noqa: PTH208 - glob hides OSError.
    except OSError as error:
        raise InputError(f"Cannot read the reviews in {directory}: {error.strerror}.") from error
    reviews = [_load_review(directory / name) for name in names if name.startswith(content_hash[:_HASH_PREFIX_LENGTH])]
    return max(
        (review for review in reviews if review.content == content_hash), key=lambda item: item.time, default=None
    )


def _load_review(path: Path) -> Review:
    try:
        return Review.model_validate(json.loads(path.read_bytes()))
    except (OSError, ValueError) as error:
        raise InputError(
            f"{path} is not a review file of format 1. Restore it, or review the clip again: {error}"
        ) from error


def apply_review(review: Review, result: Result, requires_review: bool) -> None:
    """Update the verdict and checks of `result` from `review`.

    A rejection always fails the clip. An acceptance resolves an inconclusive verdict, but overrides a failure only if
    `requires_review`, which marks content (stylized, HDR) for which the gate's metrics are not validated.
    """
    note = f": {review.note}" if review.note else ""
    description = f"{review.by} {review.decision}ed this clip on {review.time:%Y-%m-%d}{note}"
    if review.decision == "accept" and result.verdict == "fail" and not requires_review:
        result.notes.append(f"{description}. That outranks a failure only with --content stylized, or for HDR")
        return
    result.review, result.verdict = review, "pass" if review.decision == "accept" else "fail"
    checks = [check for check in result.checks or [] if check.name not in AWAITING_REVIEW]
    result.checks = [Check(name="review", status=result.verdict, value=None, limit=None, reason=description), *checks]
