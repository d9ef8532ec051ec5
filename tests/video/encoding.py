"""Frames and files for the reader tests, created without the code under test."""

import os
from fractions import Fraction

import av
import cv2
import numpy as np

from flickerlab.video.read import open_clip

# Kr and Kb, and the H.273 code point.
MATRICES = {"bt601": (0.299, 0.114, 6), "bt709": (0.2126, 0.0722, 1), "bt2020": (0.2627, 0.0593, 9)}
QUALITY = {
    "libx264": {"crf": "4", "preset": "veryfast"},
    "libx264rgb": {"qp": "0"},
    "libx265": {"crf": "4", "preset": "ultrafast", "x265-params": "log-level=none:pools=1"},
    "libsvtav1": {"crf": "4", "preset": "12"},
    "libvpx-vp9": {"lossless": "1", "cpu-used": "8"},
    "libvpx": {"crf": "4", "b": "2M"},
    "mpeg4": {"qmax": "2"},
    "mpeg2video": {"qmax": "2"},
    "mjpeg": {"qmax": "2"},
}


def make_frames(count=8, width=96, height=64):
    """A smooth, colourful scene that pans 3 px a frame, as (T, H, W, 3) uint8."""
    span = width + 3 * count
    seeds = np.random.default_rng(0).uniform(40, 215, (height // 32 + 2, span // 32 + 2, 3))
    scene = cv2.resize(seeds, (span, height), interpolation=cv2.INTER_CUBIC).clip(0, 255).round().astype(np.uint8)
    return np.stack([scene[:, 3 * index : 3 * index + width] for index in range(count)])


def from_planes(planes, pixel_format):
    frame = av.VideoFrame(planes[0].shape[1], planes[0].shape[0], pixel_format)
    dtype = np.uint8 if frame.format.components[0].bits == 8 else np.uint16
    for target, values in zip(frame.planes, planes, strict=True):
        np.frombuffer(target, dtype).reshape(target.height, -1)[:, : target.width] = np.rint(values)
    return frame


def to_yuv(rgb, pixel_format="yuv444p", matrix="bt601", full=False):
    """RGB in 0..1 by the formulas of ITU-T H.273. Subsampled chroma is the left sample of each row pair's mean."""
    layout = av.VideoFormat(pixel_format)
    bits = layout.components[0].bits
    kr, kb, _ = MATRICES[matrix]
    y = rgb @ [kr, 1 - kr - kb, kb]
    chroma = [(rgb[..., 2] - y) / (2 - 2 * kb), (rgb[..., 0] - y) / (2 - 2 * kr)]
    chroma = [plane[:, :: 4 // layout.chroma_width(4)] for plane in chroma]
    if layout.chroma_height(4) == 2:
        chroma = [np.pad(plane, ((0, len(plane) % 2), (0, 0)), "edge") for plane in chroma]
        chroma = [(plane[::2] + plane[1::2]) / 2 for plane in chroma]
    if full:
        planes = [y * (2**bits - 1), *(plane * (2**bits - 1) + 2 ** (bits - 1) for plane in chroma)]
    else:
        planes = [(219 * y + 16) * 2 ** (bits - 8), *((224 * plane + 128) * 2 ** (bits - 8) for plane in chroma)]
    return from_planes(planes, pixel_format)


def as_frame(image, pixel_format):
    if isinstance(image, av.VideoFrame):
        return image
    if pixel_format in ("yuv420p", "yuv422p", "yuv444p") or pixel_format.endswith(("0p10le", "2p10le")):
        return to_yuv(image / 255, pixel_format)
    return av.VideoFrame.from_ndarray(np.ascontiguousarray(image), "rgb24").reformat(format=pixel_format)


def add_video(container, frames, codec="libx264", pixel_format="yuv420p", options=None):
    if codec == "libsvtav1":
        os.environ.setdefault("SVT_LOG", "1")  # It is read once, and a later test may want silence.
    first = as_frame(frames[0], pixel_format)
    options = QUALITY.get(codec, {}) | (options or {})
    return container.add_stream(codec, 25, options, width=first.width, height=first.height, pix_fmt=pixel_format)


def mux_frames(container, stream, frames, ticks=None):
    for tick, image in zip(ticks or range(len(frames)), frames, strict=True):
        frame = as_frame(image, stream.cctx.pix_fmt)
        frame.pts, frame.time_base = tick, Fraction(1, 25)
        container.mux(stream.encode(frame))
    container.mux(stream.encode())


def mux_silence(container, stream, seconds):
    silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * seconds), np.float32), "fltp", "mono")
    silence.sample_rate, silence.pts = 8000, 0
    container.mux(stream.encode(silence) + stream.encode())


def encode_video(
    path,
    frames,
    codec="libx264",
    pixel_format="yuv420p",
    *,
    options=None,
    muxer=None,
    ticks=None,
    audio_seconds=0,
    prepare=lambda stream: None,
):
    """Write uint8 RGB frames (as untagged BT.601 where the format is YUV) or VideoFrames. Ticks are 1/25 s."""
    with av.open(f"file:{path}", "w", container_options=muxer) as container:
        stream = add_video(container, frames, codec, pixel_format, options)
        prepare(stream)
        audio = container.add_stream("aac", 8000, layout="mono") if audio_seconds else None
        mux_frames(container, stream, frames, ticks)
        if audio:
            mux_silence(container, audio, audio_seconds)
    return path


def encode_image(path, image, codec="png", pixel_format="rgb24", options=None):
    frame = as_frame(image, pixel_format)
    encoder = av.CodecContext.create(codec, "w")
    encoder.width, encoder.height, encoder.pix_fmt = frame.width, frame.height, frame.format.name
    encoder.time_base = Fraction(1, 25)
    encoder.options = QUALITY.get(codec, {}) | (options or {})
    path.write_bytes(b"".join(map(bytes, encoder.encode(frame) + encoder.encode())))
    return path


def write_images(directory, frames, names=None):
    """Write RGB frames with OpenCV, whose codecs are not the ones that read them back."""
    directory.mkdir(exist_ok=True)
    for name, image in zip(names or [f"{index:04}.png" for index in range(len(frames))], frames, strict=True):
        assert cv2.imwrite(str(directory / name), image[..., ::-1] if image.ndim == 3 else image)
    return directory


def read_levels(source, **options):
    """Return every frame as RGB in 8-bit levels, with shape (T, H, W, 3)."""
    return 255 * np.stack([frame.read_rgb() for frame in open_clip(source, **options).iter_frames()])


def compute_mean_error(source, expected, **options):
    levels = read_levels(source, **options)
    assert levels.shape == expected.shape
    return np.abs(levels - expected).mean()
