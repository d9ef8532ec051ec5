"""The `report` command, and the `--report` option of other commands."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import flickerlab
from flickerlab.cli.options import Overwrite, make_stream_option

if TYPE_CHECKING:
    from flickerlab.results.result import Result


def _make_clip_option(role: str) -> Any:
    return typer.Option(f"--{role}", metavar="CLIP", help=f"Where the {role} is now, if it has moved.")


def run_report(
    result: Annotated[Path, typer.Argument(help="A result's JSON file, or a report's directory.")],
    report_directory: Annotated[
        Path | None,
        typer.Option("--report", "-o", metavar="DIR", help="Where to write; by default, beside the result."),
    ] = None,
    output: Annotated[str | None, _make_clip_option("output")] = None,
    reference: Annotated[str | None, _make_clip_option("reference")] = None,
    source: Annotated[str | None, _make_clip_option("source")] = None,
    overwrite: Overwrite = False,
    output_stream: Annotated[int | None, make_stream_option("output")] = None,
    reference_stream: Annotated[int | None, make_stream_option("reference")] = None,
    source_stream: Annotated[int | None, make_stream_option("source")] = None,
) -> None:
    """Make a report from a saved result."""
    from flickerlab.report.files import RESULT_FILE_NAME

    result_path = result / RESULT_FILE_NAME if result.is_dir() else result
    streams = {"output": output_stream, "reference": reference_stream, "source": source_stream}
    # NAME.json defaults to the directory NAME-report, so that it never replaces another run's result.json.
    default_directory = (
        result_path.parent
        if result_path.name == RESULT_FILE_NAME
        else result_path.with_name(f"{result_path.stem}-report")
    )
    write_report_with_progress(
        result_path,
        report_directory or default_directory,
        output,
        reference,
        source,
        streams=streams,
        overwrite=overwrite,
    )


def write_report_with_progress(
    result: Result | Path, report_directory: Path, *clips: Any, stderr: bool = False, **options: Any
) -> None:
    """Call `flickerlab.write_report` with a progress bar, and print the page's path."""
    from flickerlab.cli.console import make_console, show_progress
    from flickerlab.report.formatting import to_printable

    with show_progress() as on_progress:
        written = flickerlab.write_report(result, report_directory, *clips, progress=on_progress, **options)
    if written.missing_images_reason:
        message = f"The report has no images. {written.missing_images_reason}"
        make_console(stderr=True).print(to_printable(message), soft_wrap=True)
    make_console(stderr).print(to_printable(f"Report: {written.page}"), soft_wrap=True)
