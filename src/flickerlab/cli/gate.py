"""The `calibrate` and `review` commands, which supply the gate's limits and human decisions."""

from pathlib import Path
from typing import Annotated, Any

import typer

import flickerlab
from flickerlab.cli.options import (
    Overwrite,
    Reference,
    Source,
    add_config_options,
    make_reviews_option,
    make_stream_option,
)
from flickerlab.errors import UsageError


@add_config_options
def run_calibrate(
    options: dict[str, Any],
    run: Annotated[
        list[str] | None, typer.Option("--run", metavar="EXAMPLE", help="One of two or more runs of a recipe.")
    ] = None,
    accept: Annotated[
        list[str] | None, typer.Option("--accept", metavar="EXAMPLE", help="Clips that must pass. Repeatable.")
    ] = None,
    reject: Annotated[
        list[str] | None, typer.Option("--reject", metavar="EXAMPLE", help="Clips that must each fail. Repeatable.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="The limits file to write.")
    ] = None,
    reference: Reference = None,
    source: Source = None,
    overwrite: Overwrite = False,
    metrics: Annotated[
        list[str] | None, typer.Option("--metrics", metavar="NAME,...", help="Calibrate these, not wlpips_added.")
    ] = None,
) -> None:
    """Derive limits from labelled examples: saved results, clips, or directories of either."""
    from flickerlab.cli.console import make_console, show_progress
    from flickerlab.report.formatting import to_printable_line

    with show_progress() as on_progress:
        calibration = flickerlab.calibrate(
            runs=run or [],
            accept=accept or [],
            reject=reject or [],
            reference=reference,
            source=source,
            metrics=metrics or [],
            output=output,
            overwrite=overwrite,
            progress=on_progress,
            **options,
        )
    final_line = f"Limits: {output}" if output else "Nothing was written. Pass -o FILE to save these limits."
    for line in (*calibration.explanation, final_line):
        make_console().print(to_printable_line(line), soft_wrap=True)


def run_review(
    output: Annotated[str, typer.Argument(help="The clip that you watched.")],
    accept: Annotated[bool, typer.Option("--accept", help="Accept the clip.")] = False,
    reject: Annotated[bool, typer.Option("--reject", help="Reject the clip.")] = False,
    by: Annotated[str | None, typer.Option(metavar="NAME", help="Who decided. By default, your login.")] = None,
    note: Annotated[str, typer.Option(metavar="TEXT", help="The reason for the decision.")] = "",
    reviews: Annotated[Path | None, make_reviews_option()] = None,
    output_stream: Annotated[int | None, make_stream_option("output")] = None,
) -> None:
    """Record your decision on a clip. Later checks of the same content follow it."""
    from flickerlab.report.formatting import to_printable

    if accept == reject:
        raise UsageError("Pass exactly one of --accept or --reject.")
    path = flickerlab.review(
        output, "accept" if accept else "reject", by=by, note=note, reviews=reviews, output_stream=output_stream
    )
    typer.echo(to_printable(f"{'Accepted' if accept else 'Rejected'}. The decision is in {path}"))
