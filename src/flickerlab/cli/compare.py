"""The `compare` and `fvd` commands, which score sets of clips."""

import io
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from flickerlab.cli.options import (
    Candidates,
    Device,
    Json,
    NoCache,
    Overwrite,
    add_config_options,
    make_option,
    split_candidate,
)
from flickerlab.cli.output import print_result, validate_named_outputs

if TYPE_CHECKING:
    from flickerlab.comparison.manifest import ComparisonDataset


@add_config_options
def run_compare(
    options: dict[str, Any],
    candidates: Candidates = None,
    reference: Annotated[
        str | None, make_option("--reference", "The ground truth: a clip or a data set.", "PATH")
    ] = None,
    source: Annotated[str | None, make_option("--source", "The models' input: a clip or a data set.", "PATH")] = None,
    manifest: Annotated[
        str | None, make_option("--manifest", "A table of method, clip, output, reference and source.", "FILE")
    ] = None,
    clips: Annotated[list[str] | None, make_option("--clips", "Only these clips.", "NAME,...")] = None,
    metrics: Annotated[list[str] | None, make_option("--metrics", "The table's columns.", "NAME,...")] = None,
    limits: Annotated[
        str | None, make_option("--limits", "Take the noise floor from this limits file.", "FILE")
    ] = None,
    noise_floor: Annotated[
        float | None, make_option("--noise-floor", "A gap in wlpips_added up to this is a tie.", "VALUE")
    ] = None,
    scale: Annotated[
        float | None, make_option("--scale", "With no source, make the bicubic row at this scale.", "N")
    ] = None,
    report_directory: Annotated[
        Path | None,
        typer.Option("--report", "-o", metavar="DIR", help="Write CSV, Markdown, LaTeX, HTML, the plot and methods."),
    ] = None,
    json: Json = None,
    overwrite: Overwrite = False,
) -> None:
    """Make a paper's table of several methods, and say which wins."""
    from flickerlab.cli.console import make_console, show_progress
    from flickerlab.comparison.compare import compare_dataset
    from flickerlab.comparison.manifest import map_names_to_paths, resolve_dataset
    from flickerlab.config import Config
    from flickerlab.report.comparison_exports import render_comparison
    from flickerlab.report.comparison_files import write_comparison
    from flickerlab.report.formatting import to_printable

    resolved_dataset = resolve_dataset(
        map_names_to_paths(map(split_candidate, candidates or [])), reference, source, manifest, clips or []
    )
    _validate_output_paths(json, report_directory, resolved_dataset, limits, overwrite)
    with show_progress() as on_progress:
        config = Config(**options, progress=on_progress)
        comparison = compare_dataset(resolved_dataset, config, metrics or [], limits, noise_floor, scale)
    output_console = make_console(stderr=json == "-")
    if isinstance(output_console.file, io.TextIOWrapper):
        output_console.file.reconfigure(errors="replace")  # Some console encodings lack arrow characters.
    print_result(render_comparison(comparison, output_console.width), comparison, json)
    if report_directory:
        page = write_comparison(comparison, report_directory, overwrite=overwrite)
        output_console.print(to_printable(f"\nTables, plot and page: {page}"), soft_wrap=True)


def _validate_output_paths(
    json: str | None,
    report_directory: Path | None,
    resolved_dataset: ComparisonDataset,
    limits: str | None,
    overwrite: bool,
) -> None:
    from flickerlab.outputs import add_json_output, validate_outputs
    from flickerlab.report.comparison_files import COMPARISON_FILE_NAME, list_comparison_outputs
    from flickerlab.results.comparison import Comparison

    files = add_json_output(
        list_comparison_outputs(report_directory) if report_directory else [],
        json,
        Comparison.make_output(COMPARISON_FILE_NAME),
    )
    clip_paths = [
        Path(str(clip))
        for paths_by_clip in (*resolved_dataset.outputs.values(), *resolved_dataset.anchors.values())
        for clip in paths_by_clip.values()
    ]
    frames = (frame for clip in clip_paths if not clip.is_file() for frame in _iter_image_files(clip))
    validate_outputs(
        files,
        chain(map(Path, filter(None, [*resolved_dataset.files, limits])), clip_paths, frames),
        overwrite=overwrite,
    )


def _iter_image_files(clip: Path) -> Iterator[Path]:
    from flickerlab.video.sequence import IMAGE_SUFFIXES

    paths = clip.glob("*") if clip.is_dir() else clip.parent.glob("*")
    return (path for path in paths if path.suffix.lower() in IMAGE_SUFFIXES)


def run_fvd(
    outputs: Annotated[str, typer.Argument(help="A directory of the model's clips: videos, or frame directories.")],
    references: Annotated[str, typer.Argument(help="A directory of real clips.")],
    stride: Annotated[int, typer.Option(metavar="N", help="Start a 16-frame window every N frames.")] = 16,
    json: Json = None,
    overwrite: Overwrite = False,
    device: Device = "auto",
    no_cache: NoCache = False,
) -> None:
    """Compute the Fréchet Video Distance between two sets of clips."""
    from flickerlab.api.fvd import FvdClipSets, FvdResult
    from flickerlab.cli.console import show_progress
    from flickerlab.report.formatting import format_count, to_printable

    clip_sets = FvdClipSets(outputs, references, stride)
    inputs = (path for clips in clip_sets.clips.values() for clip in clips for path in clip.paths)
    validate_named_outputs([(json, FvdResult.is_saved_in)], inputs, overwrite=overwrite)
    with show_progress() as on_progress:
        result = clip_sets.compute_distance(device, not no_cache, on_progress)

    measurement = result.metrics["fvd"]
    interval_text = "no interval: it requires two clips per set"
    if measurement.interval:
        interval_text = "95% interval over clips {:.2f} to {:.2f}".format(*measurement.interval)
    set_infos = result.inputs.items()
    lines = [
        f"fvd {measurement.value:.2f} ({interval_text})",
        *(f"{name}: {info.windows} windows from {format_count(len(info.clips), 'clip')}" for name, info in set_infos),
        "Fewer windows give a higher FVD, so compare only results with the same numbers of them.",
        *result.notes,
    ]
    print_result(to_printable("\n".join(lines)), result, json)
