"""Encoding of clips as browser-playable H.264, with identical settings for every method."""

import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, count, islice
from math import ceil, isclose
from pathlib import Path

import numpy as np

from flickerlab.errors import InputError, PairingError, WriteError
from flickerlab.opinion.study.design import Scene
from flickerlab.ops.box import Box
from flickerlab.ops.image import Pixels, Size
from flickerlab.results.result import ASSUMED_FRAME_RATE
from flickerlab.video.clip import Clip
from flickerlab.video.encoder.write import write_video
from flickerlab.video.frame import Frame

MIN_DURATION_SECONDS, MAX_DURATION_SECONDS = 5, 10
MIN_FRAME_RATE, MAX_FRAME_RATE = 1, 240
_MAX_SIDE_PIXELS = 4096
_MAX_BUFFERED_PIXELS = 50_000_000
_QP = 4
# Constant QP, a single key frame, and no deblocking, skipping or dead zone: the encoder must neither add nor suppress
# flicker. Lossless H.264 requires a profile that few browsers support.
_X264_PARAMETERS = (
    f"qp={_QP}:ipratio=1:bframes=0:keyint=infinite:scenecut=0:aq-mode=0:psy=0:"
    "no-deblock=1:fast-pskip=0:dct-decimate=0:deadzone-inter=0:deadzone-intra=0:cabac=0"
)


def plan_scene(
    name: str, clips: Mapping[str, Clip], reference: str | None, frame_rate: float | None, crop: Size | None
) -> Scene:
    """Validate the versions of clip `name`, decoding every frame to be displayed, and return their `Scene`.

    Size, frame rate and length must match across `clips`, because a difference would reveal the method to raters.
    """

    def make_mismatch_error(property_name: str, values: Mapping[str, object], remedy: str) -> PairingError:
        details = ", ".join(f"{method} {value}" for method, value in values.items())
        return PairingError(f"The versions of {name} differ in {property_name}: {details}. {remedy}")

    sizes = {method: f"{clip.info.width}x{clip.info.height}" for method, clip in clips.items()}
    if len(set(sizes.values())) > 1:
        raise make_mismatch_error("size", sizes, "Resize them to the same size.")
    info = next(iter(clips.values())).info
    width, height = (int(side) // 2 * 2 for side in np.minimum((info.width, info.height), crop or np.inf))
    if max(width, height) > _MAX_SIDE_PIXELS:
        raise InputError(f"{name} is {width}x{height}, but the maximum side is {_MAX_SIDE_PIXELS} px. Pass `crop=`.")
    rates = {method: round(clip.info.frame_rate, 3) for method, clip in clips.items() if clip.info.frame_rate}
    rate = frame_rate or min(rates.values(), default=ASSUMED_FRAME_RATE)
    if not frame_rate and not isclose(rate, max(rates.values(), default=rate), rel_tol=0.002):
        raise make_mismatch_error("frame rate", rates, "If they have the same frames, pass `frame_rate=`.")
    if not MIN_FRAME_RATE <= rate <= MAX_FRAME_RATE:
        raise InputError(
            f"{name} is {rate:g} fps, outside the range {MIN_FRAME_RATE} to {MAX_FRAME_RATE}. Pass `frame_rate=`."
        )
    max_frames = int(MAX_DURATION_SECONDS * rate)
    lengths = {method: sum(1 for _ in clip.iter_frames(range(max_frames + 1))) for method, clip in clips.items()}
    if is_cut := min(lengths.values()) > max_frames:
        lengths = {method: clip.expected_frames for method, clip in clips.items() if clip.expected_frames}
    # Truncated clips are not fully decoded, so only the headers' estimated frame counts can be compared.
    if lengths and max(lengths.values()) - min(lengths.values()) > (rate / 2 if is_cut else 0):
        raise make_mismatch_error("their number of frames", lengths, "Trim them to the same frames.")
    if (used_frame_count := max_frames if is_cut else min(lengths.values())) < 2:
        raise InputError(f"{name} has one frame, but at least 2 are required. Pass a video or a directory of frames.")
    return Scene(
        outputs={method: str(Path(clip.info.name).absolute()) for method, clip in clips.items()},
        reference=reference and str(Path(reference).absolute()),
        width=width,
        height=height,
        frame_rate=rate,
        frames_used=used_frame_count,
        frames_shown=max(used_frame_count, ceil(MIN_DURATION_SECONDS * rate)),
        is_cut=is_cut,
    )


def encode_study_video(path: Path, clips: Sequence[Clip], scene: Scene, on_frame: Callable[[], None]) -> None:
    """Encode `clips` side by side in one file, which keeps a pair synchronised. `on_frame` is called per frame."""
    info = clips[0].info
    box = Box((info.width - scene.width) // 2, (info.height - scene.height) // 2, scene.width, scene.height)

    def iter_stacked_frames() -> Iterator[Pixels]:
        for frames in zip(*(_iter_ping_pong_frames(clip, scene) for clip in clips), strict=True):
            yield np.hstack([frame.read_rgb(box) for frame in frames])
            on_frame()

    write_video(path, iter_stacked_frames(), frame_rate=scene.frame_rate, crf=_QP, x264=_X264_PARAMETERS)


def _iter_ping_pong_frames(clip: Clip, scene: Scene) -> Iterator[Frame]:
    """Yield `scene.frames_shown` frames, playing `clip` alternately forwards and backwards.

    Wrapping to frame 0 would resemble flicker; reversing contains only transitions between adjacent frames.
    """
    chunk_frames = max(8, _MAX_BUFFERED_PIXELS // (clip.info.width * clip.info.height))

    def iter_passes() -> Iterator[Iterator[Frame]]:
        for _ in count():
            yield clip.iter_frames(range(scene.frames_used))
            for stop in range(scene.frames_used - 1, 1, -chunk_frames):
                yield reversed(list(clip.iter_frames(range(max(1, stop - chunk_frames), stop))))

    return islice(chain.from_iterable(iter_passes()), scene.frames_shown)


def pad_to_equal_size(paths: Sequence[Path]) -> None:
    """Pad `paths` to equal size with an MP4 `free` box, which players skip.

    File size would otherwise reveal the method, because blurrier output compresses better.
    """
    try:
        size = max(path.stat().st_size for path in paths) + 16
        for path in paths:
            with path.open("ab") as file:
                file.write(struct.pack(">I4sQ", 1, b"free", size - file.tell()))
                file.truncate(size)
    except OSError as error:
        raise WriteError(f"Cannot write in {paths[0].parent}: {error.strerror}.") from error
