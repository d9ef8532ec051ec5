"""Applies a `Degradation` to a stream of frames, in the order of a camera and encoder pipeline.

The last stage is an in-memory round trip through a video encoder and decoder, as 8-bit 4:2:0.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from itertools import chain, count, repeat
from math import ceil
from typing import Any, cast

import av
import cv2
import numpy as np
from av.stream import Stream
from numpy.lib.stride_tricks import sliding_window_view
from scipy.sparse import csr_array

from flickerlab.errors import UsageError
from flickerlab.ops.box import Box
from flickerlab.ops.image import Image, Pixels, Sized, to_uint8
from flickerlab.restore.degradation.parameters import Degradation, Encoding, FrameParameters
from flickerlab.video.decoded import get_planes
from flickerlab.video.encoder.formats import make_h264_format
from flickerlab.video.frame import Frame

MapFunction = Callable[[Callable[[Any], Pixels], Iterable[Any]], Iterator[Pixels]]

_BAND_ROWS = 32


def apply_degradation(
    images: Iterable[Image],
    degradation: Degradation,
    seed: int = 0,
    frame_rate: float = 25,
    map_function: MapFunction = map,
) -> Iterator[Pixels]:
    """Return the degraded frames. `degradation.iter_timing(seed)` gives the index of the clean frame for each.

    `map_function` may be a multi-threaded `map`.
    """
    downscaled = map_function(
        lambda arguments: _blur_and_downscale(arguments[0], degradation.scale, arguments[1].blur),
        zip(images, degradation.iter_frame_parameters(seed), strict=False),
    )
    if degradation.motion_blur or degradation.rolling_shutter:
        from flickerlab.restore.degradation.shutter import apply_shutter  # Only this stage imports torch.

        downscaled = apply_shutter(downscaled, degradation.iter_frame_parameters(seed))
    captured = map_function(
        lambda arguments: _add_noise_and_jpeg(*arguments),
        zip(
            downscaled,
            degradation.iter_frame_parameters(seed),
            map(degradation.create_noise_rng, repeat(seed), count()),
            strict=False,
        ),
    )
    retimed_images = (image for _, image in apply_timing(captured, degradation.iter_timing(seed)))
    encoding = degradation.sample_encoding(seed)
    return encode_and_decode(retimed_images, encoding, frame_rate) if encoding else retimed_images


def apply_timing[Item](items: Iterable[Item], timing: Iterator[tuple[int, int]]) -> Iterator[tuple[Item, Item]]:
    """Yield (items[time_index], items[content_index]) for each index pair of `timing` that is within `items`."""
    time_index, content_index = next(timing)
    for index, item in enumerate(items):
        if index == content_index:
            content = item
        if index == time_index:
            yield item, content
            time_index, content_index = next(timing)


def compute_divisible_bounds(image: Sized, scale: int) -> Box:
    """Return the bounds of `image`, cropped at the right and bottom to multiples of `scale`."""
    return Box(0, 0, image.width // scale * scale, image.height // scale * scale)


def _blur_and_downscale(image: Image, scale: int, sigma: float) -> Pixels:
    """Apply a Gaussian blur, then area downscaling. Only the output rows are computed, in horizontal bands."""
    area, radius = compute_divisible_bounds(image, scale), ceil(4 * sigma)
    gaussian = cv2.getGaussianKernel(2 * radius + 1, sigma or 1, cv2.CV_32F).ravel()
    weights = np.convolve(gaussian, np.full(scale, 1 / scale, np.float32))
    taps = sliding_window_view(np.pad(np.arange(area.height), radius, "reflect"), len(weights))[::scale]
    bands = []
    for rows in np.array_split(taps, ceil(len(taps) / _BAND_ROWS)):
        box = Box.from_edges(0, int(rows.min()), area.width, int(rows.max()) + 1)
        # A sparse product is single-threaded. A dense one would start BLAS threads that contend with the thread pool.
        row_filter = csr_array(
            (np.tile(weights, len(rows)), rows.ravel() - box.y, np.arange(len(rows) + 1) * len(weights))
        )
        filtered_rows = (row_filter @ image.read_rgb(box).reshape(box.height, -1)).reshape(len(rows), -1, 3)
        blurred = cv2.sepFilter2D(filtered_rows, -1, gaussian, np.ones(1, np.float32))
        bands.append(cv2.resize(blurred, (area.width // scale, len(rows)), interpolation=cv2.INTER_AREA))
    return np.concatenate(bands, dtype=np.float32)


def _add_noise_and_jpeg(image: Pixels, parameters: FrameParameters, rng: np.random.Generator) -> Pixels:
    image = (image + parameters.noise * rng.standard_normal(image.shape, np.float32)).clip(0, 1)
    if not parameters.jpeg:
        return image
    _, encoded = cv2.imencode(".jpg", to_uint8(image[..., ::-1]), [cv2.IMWRITE_JPEG_QUALITY, round(parameters.jpeg)])
    return np.divide(np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR_RGB)), 255, dtype=np.float32)


# Encoder output can depend on the thread count and on scheduling, so each encoder is single-threaded.
_CODECS = {
    "h264": ("libx264", "h264", {"preset": "veryfast", "x264-params": "threads=1:scenecut=0:cpu-independent=1"}),
    "h265": (
        "libx265",
        "hevc",
        {"preset": "veryfast", "x265-params": "pools=none:frame-threads=1:scenecut=0:ctu=32:log-level=none"},
    ),
    "av1": ("libsvtav1", "libdav1d", {"preset": "10", "svtav1-params": "lp=1"}),
}
_MIN_SIDE_PIXELS, _SIDE_MULTIPLE_PIXELS = 96, 8
"""Frames are padded to these. x265 is non-deterministic on frames that are only one or two coding units wide."""
_AV1_CRF_SCALE = 63 / 51


def encode_and_decode(images: Iterable[Pixels], encoding: Encoding, frame_rate: float = 25) -> Iterator[Pixels]:
    images = iter(images)
    if (first := next(images, None)) is None:
        return
    box = Box(0, 0, first.shape[1], first.shape[0])
    width, height = (max(_MIN_SIDE_PIXELS, side + -side % _SIDE_MULTIPLE_PIXELS) for side in box.size)
    padding = (0, height - box.height), (0, width - box.width), (0, 0)
    layout = make_h264_format((width, height), crf=0).layout
    try:
        encoder, decoder = _open_codecs(encoding, width, height, Fraction(frame_rate).limit_denominator(1001))

        def iter_packets() -> Iterator[av.Packet[Stream] | None]:
            for index, image in enumerate(chain([first], images)):
                frame = layout.to_video_frame(np.pad(image, padding, "edge"))
                frame.pts = index
                yield from encoder.encode(frame)
            yield from (*encoder.encode(), None)

        for decoded in chain.from_iterable(map(decoder.decode, iter_packets())):
            yield Frame(get_planes(decoded)[1], layout.coding, layout.view, cosited=layout.cosited).read_rgb(box)
    except av.FFmpegError as error:
        raise UsageError(f"Cannot encode {width}x{height} frames with {encoding}: {error.strerror}.") from error


def _open_codecs(encoding: Encoding, width: int, height: int, frame_rate: Fraction) -> list[av.VideoCodecContext]:
    """Return [encoder, decoder] for `encoding`."""
    encoder_name, decoder_name, options = _CODECS[encoding.codec]
    if not {encoder_name, decoder_name} <= av.codecs_available:
        raise UsageError(
            f"This build of PyAV lacks {encoder_name} or {decoder_name}. Install its wheel, or choose another codec."
        )
    os.environ.setdefault("SVT_LOG", "1")  # SVT-AV1 has no other setting that suppresses its banner on stderr.
    encoder = cast(av.VideoCodecContext, av.CodecContext.create(encoder_name, "w"))
    decoder = cast(av.VideoCodecContext, av.CodecContext.create(decoder_name, "r"))
    encoder.width, encoder.height, encoder.pix_fmt, encoder.gop_size = width, height, "yuv420p", encoding.gop
    encoder.framerate, encoder.time_base = frame_rate, 1 / frame_rate
    encoder.thread_count = decoder.thread_count = 1
    encoder.bit_rate = 1000 * (encoding.bitrate or 0)
    if encoding.crf:
        options = options | {"crf": str(round(encoding.crf * (_AV1_CRF_SCALE if encoding.codec == "av1" else 1)))}
    encoder.options = dict(options)
    return [encoder, decoder]
