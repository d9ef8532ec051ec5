"""The `degrade` command, and the degradation options that it shares with `train`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from flickerlab.cli.options import (
    Command,
    Destination,
    FrameRate,
    Overwrite,
    add_shared_options,
    make_color_option,
    make_option,
    make_stream_option,
)
from flickerlab.cli.output import print_note
from flickerlab.errors import UsageError

if TYPE_CHECKING:
    from flickerlab.restore.degradation.parameters import Degradation

_DISABLED_VALUES = ("off", "none")


def _make_degradation_option(name: str, text: str, metavar: str = "A:B") -> Any:
    return make_option(f"--{name}", text, metavar, "Degradation: a range A:B to sample from, one value, or off")


def _declare_degradation_options(
    scale: Annotated[int, _make_degradation_option("scale", "Downscale by this factor.", "N")] = 4,
    blur: Annotated[
        str, _make_degradation_option("blur", "A Gaussian's sigma, in pixels before downscaling.")
    ] = "0.5:3",
    noise: Annotated[str, _make_degradation_option("noise", "The noise sigma, where white is 1.")] = "0.005:0.05",
    jpeg: Annotated[str, _make_degradation_option("jpeg", "JPEG quality.")] = "40:95",
    motion_blur: Annotated[
        str, _make_degradation_option("motion-blur", "Exposure as a fraction of the frame interval.")
    ] = "off",
    rolling_shutter: Annotated[
        str, _make_degradation_option("rolling-shutter", "Readout time as a fraction of it.")
    ] = "off",
    codec: Annotated[str, _make_degradation_option("codec", "Sample from h264, h265 and av1.", "NAME,...")] = "h264",
    crf: Annotated[str, _make_degradation_option("crf", "The codec's quality, from 1 (best) to 51.")] = "18:32",
    bitrate: Annotated[str, _make_degradation_option("bitrate", "In kbit/s, in place of --crf.")] = "off",
    gop: Annotated[str, _make_degradation_option("gop", "Frames from one key frame to the next.")] = "8:60",
    drop: Annotated[float, _make_degradation_option("drop", "Probability of dropping each frame.", "P")] = 0,
    repeat: Annotated[
        float, _make_degradation_option("repeat", "Probability of repeating the previous frame.", "P")
    ] = 0,
    drift: Annotated[
        float, _make_degradation_option("drift", "Drift per frame, as a fraction of each range.", "FRACTION")
    ] = 0,
) -> None:
    """Declares the shared options. Only the signature is used."""


def add_degradation_options(command: Command) -> Command:
    """Add the degradation options to `command`, which receives them as one `degradation` argument."""
    return add_shared_options(command, _declare_degradation_options, "degradation", _parse_degradation)


def _parse_degradation(options: dict[str, Any]) -> Degradation:
    from flickerlab.restore.degradation.parameters import RANGES, Degradation

    names = options.pop("codec").lower().replace(".", "").replace("hevc", "h265").replace(",", " ").split()
    ranges: dict[str, Any] = {name: _parse_range(name, options[name]) for name in RANGES}
    return Degradation(**options | ranges, codecs=tuple(name for name in names if name not in _DISABLED_VALUES))


def _parse_range(name: str, text: str) -> tuple[float, float] | None:
    if text.strip().lower() in _DISABLED_VALUES:
        return None
    low, colon, high = text.partition(":")
    try:
        return float(low), float(high if colon else low)
    except ValueError:
        raise UsageError(f"--{name.replace('_', '-')} must be LOW:HIGH, one number, or off; got {text!r}.") from None


@add_degradation_options
def run_degrade(
    degradation: Any,
    clip: Annotated[str, typer.Argument(help="A clean video, or a directory or pattern of frames.")],
    output: Destination,
    truth: Annotated[str | None, make_option("--truth", "Also write the clean frames that match.", "PATH")] = None,
    record: Annotated[str | None, make_option("--record", "Write the sampled parameters as JSON.", "FILE")] = None,
    seed: Annotated[int, make_option("--seed", "Seed of the sampled parameters.", "N")] = 0,
    frame_rate: FrameRate = None,
    overwrite: Overwrite = False,
    input_color: Annotated[str | None, make_color_option("input")] = None,
    input_stream: Annotated[int | None, make_stream_option("input")] = None,
) -> None:
    """Degrade a clip as a camera and an encoder would, with one set of parameters throughout."""
    from flickerlab.cli.console import show_progress
    from flickerlab.report.formatting import to_printable
    from flickerlab.restore.degradation.run import degrade as run
    from flickerlab.video.read import open_clip

    input_clip = open_clip(clip, color=input_color, stream=input_stream)
    with show_progress() as on_progress:
        result = run(
            input_clip,
            output,
            degradation,
            truth=truth,
            record=record,
            seed=seed,
            frame_rate=frame_rate,
            overwrite=overwrite,
            progress=on_progress,
            warn=print_note,
        )
    parameters = {"scale": degradation.scale} | result.first_look | (result.encoding or {})
    formatted = {
        name: f"{value:.3g}" if isinstance(value, float) else value for name, value in parameters.items() if value
    }
    description = ", ".join(f"{name.replace('_', ' ')} {value}" for name, value in formatted.items())
    typer.echo(to_printable(f"Wrote {len(result.source_frames)} frames to {output}: {description}"))
