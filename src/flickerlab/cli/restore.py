"""The `restore` and `deflicker` commands."""

from typing import Annotated

import typer

from flickerlab.cli.options import (
    Destination,
    Device,
    FrameRate,
    Overwrite,
    Source,
    make_color_option,
    make_option,
    make_stream_option,
)
from flickerlab.cli.output import print_note


def run_restore(
    input: Annotated[str, typer.Argument(help="The video to restore or upscale.")],
    model: Annotated[
        str, make_option("--model", "An upscaler that spandrel supports, or a model from `train`.", "FILE")
    ],
    output: Destination,
    tile: Annotated[int | None, make_option("--tile", "A tile's side: 512, or 256 for a temporal model.", "PX")] = None,
    overlap: Annotated[int | None, make_option("--overlap", "Overlap between adjacent tiles: 32.", "PX")] = None,
    chunk: Annotated[
        int | None, make_option("--chunk", "Frames at a time: 1, or 30 for a temporal model.", "N")
    ] = None,
    device: Device = "auto",
    no_half: Annotated[bool, make_option("--no-half", "Use float32 on a GPU too.")] = False,
    frame_rate: FrameRate = None,
    overwrite: Overwrite = False,
    input_color: Annotated[str | None, make_color_option("input")] = None,
    input_stream: Annotated[int | None, make_stream_option("input")] = None,
) -> None:
    """Run a model over a video of any length and size, in tiles and chunks."""
    import numpy as np

    from flickerlab.cli.console import make_console, show_progress
    from flickerlab.report.formatting import to_printable
    from flickerlab.restore.upscaling.run import upscale

    with show_progress() as on_progress:
        result = upscale(
            input,
            output,
            model=model,
            tile=tile,
            overlap=overlap,
            chunk=chunk,
            device=device,
            half=not no_half,
            frame_rate=frame_rate,
            input_color=input_color,
            input_stream=input_stream,
            overwrite=overwrite,
            progress=on_progress,
            warn=print_note,
        )
    median, p95 = 1000 * np.quantile(result.latencies_seconds, [0.5, 0.95])
    make_console().print(
        f"Wrote {to_printable(output)}: {result.frames} frame(s) of {result.size[0]}x{result.size[1]}.\n"
        f"Latency per frame on {result.device} in {result.precision}: median {median:.1f} ms, "
        f"95th percentile {p95:.1f} ms. With reading and writing: {1000 * result.seconds / result.frames:.1f} ms.",
        soft_wrap=True,
    )


def run_deflicker(
    output: Annotated[str, typer.Argument(help="The video that flickers.")],
    destination: Destination,
    source: Source = None,
    history: Annotated[
        float | None, make_option("--history", "Frames of fine detail to mix in, 6 by default. More is steadier.", "N")
    ] = None,
    align: Annotated[bool, make_option("--align", "Process only the matching frames of misaligned clips.")] = False,
    frame_rate: FrameRate = None,
    overwrite: Overwrite = False,
    output_color: Annotated[str | None, make_color_option("output")] = None,
    source_color: Annotated[str | None, make_color_option("source")] = None,
    output_stream: Annotated[int | None, make_stream_option("output")] = None,
    source_stream: Annotated[int | None, make_stream_option("source")] = None,
) -> None:
    """Remove the flicker that a model added or, with no source, the flicker of whole frames."""
    from flickerlab.cli.console import make_console, show_progress
    from flickerlab.report.formatting import to_printable
    from flickerlab.restore.deflickering.run import deflicker as run

    with show_progress() as on_progress:
        result = run(
            output,
            destination,
            source=source,
            history=history,
            align=align,
            frame_rate=frame_rate,
            output_color=output_color,
            source_color=source_color,
            output_stream=output_stream,
            source_stream=source_stream,
            overwrite=overwrite,
            progress=on_progress,
            warn=print_note,
        )
    for note in result.notes:
        print_note(note)
    make_console().print(
        f"Wrote {to_printable(destination)}: {result.frames} frame(s) in {result.shots} shot(s).", soft_wrap=True
    )
    if source is None:
        make_console().print("Brightness and colour were stabilised. To stabilise fine detail too, pass --source.")
