"""The `study create`, `study serve`, `study analyse` and `correlate` commands."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer

import flickerlab
from flickerlab.cli.application import Application
from flickerlab.cli.options import Candidates, Json, Overwrite, make_option, make_word_option, split_candidate
from flickerlab.cli.output import print_result, validate_named_outputs
from flickerlab.errors import UsageError

app = Application(help="Have people rate clips in a browser, and analyse their votes.", no_args_is_help=True)
StudyDirectory = Annotated[Path, typer.Argument(metavar="STUDY", help="The study's directory.")]


@app.command("create")
def run_create(
    directory: StudyDirectory,
    candidates: Candidates = None,
    reference: Annotated[
        str | None, make_option("--reference", "The ground truth, which is rated too.", "PATH")
    ] = None,
    source: Annotated[
        str | None, make_option("--source", "With no ground truth, the input. Not shown.", "PATH")
    ] = None,
    manifest: Annotated[str | None, make_option("--manifest", "A table of the clips, as for compare.", "FILE")] = None,
    clips: Annotated[list[str] | None, make_option("--clips", "Only these clips.", "NAME,...")] = None,
    mode: Annotated[str, make_word_option("--mode", "acr: score each from 1 to 5. pairs: choose one of two.")] = "acr",
    question: Annotated[str | None, make_option("--question", "What raters are asked.", "TEXT")] = None,
    without_reference: Annotated[bool, make_option("--without-reference", "Show only the candidates.")] = False,
    frame_rate: Annotated[float | None, make_option("--frame-rate", "Play every clip at this rate.", "FPS")] = None,
    crop: Annotated[str | None, make_option("--crop", "Show only the centre, so that it fits a screen.", "WxH")] = None,
) -> None:
    """Prepare the videos in a new directory."""
    from flickerlab.cli.console import show_progress
    from flickerlab.comparison.manifest import map_names_to_paths
    from flickerlab.opinion.study.create import create_study
    from flickerlab.report.formatting import to_printable_line

    size = re.fullmatch(r"\s*(\d{1,9})\s*[x\N{MULTIPLICATION SIGN}]\s*(\d{1,9})\s*", crop or "", re.I)
    if crop is not None and not size:
        raise UsageError(f"--crop must be WIDTHxHEIGHT, such as 940x880, got {crop!r}.")
    options: dict[str, Any] = {
        "manifest": manifest,
        "clips": clips or [],
        "mode": mode,
        "question": question,
        "with_reference": not without_reference,
        "frame_rate": frame_rate,
        "crop": size and (int(size[1]), int(size[2])),
    }
    candidate_paths = map_names_to_paths(map(split_candidate, candidates or []))
    with show_progress() as on_progress:
        design = create_study(directory, candidate_paths, reference, source, **options, progress=on_progress).design
    scenes = [design.scenes[video.clip] for video in design.videos]
    minutes = sum(scene.frames_shown / scene.frame_rate for scene in scenes) / 60
    summary = (
        f"{directory} is ready for `flickerlab study serve`. Videos: {len(scenes)}, lasting {minutes:.1f} minutes."
    )
    for line in (*design.notes, summary):
        typer.echo(to_printable_line(line))


@app.command("serve")
def run_serve(
    directory: StudyDirectory,
    port: Annotated[int, make_option("--port", "0 selects a free port.", "N")] = 8765,
    host: Annotated[str, make_option("--host", "0.0.0.0 lets anyone on the network rate.", "ADDRESS")] = "127.0.0.1",
) -> None:
    """Serve the rating page until Ctrl+C."""
    from flickerlab.opinion.study.server import serve_study

    serve_study(directory, host, port, lambda address: typer.echo(f"Rate at {address} (Ctrl+C stops; votes are kept)."))


@app.command("analyse")
def run_analyse(
    directory: StudyDirectory,
    export: Annotated[
        Path | None, make_option("--export", "Write the CSV for mos train and correlate.", "FILE")
    ] = None,
    keep_all: Annotated[bool, make_option("--keep-all", "Count the raters that screening leaves out.")] = False,
    json: Json = None,
    overwrite: Overwrite = False,
) -> None:
    """Screen the raters, and score the methods."""
    from flickerlab.opinion.study.analysis import Analysis, analyse_study
    from flickerlab.opinion.study.report import is_ratings_csv, render_analysis, write_ratings
    from flickerlab.opinion.study.store import Study

    validate_named_outputs(
        [(export, is_ratings_csv), (json, Analysis.is_saved_in)],
        Study(directory).list_protected_files(),
        overwrite=overwrite,
    )
    analysis = analyse_study(directory, keep_all=keep_all)
    print_result(render_analysis(analysis), analysis, json)
    if export:
        write_ratings(analysis, export, overwrite=overwrite)


def run_correlate(
    table: Annotated[Path, typer.Argument(metavar="TABLE", help="CSV or JSON, with one row per rated clip.")],
    metrics: Annotated[list[str], make_option("--metrics", "The columns of the metrics.", "NAME,...")],
    rating: Annotated[str, make_option("--rating", "The column of the ratings.", "NAME")] = "mos",
    source: Annotated[
        str | None,
        make_option("--source", "The column of each row's original footage. Default: source, or clip.", "NAME"),
    ] = None,
    scores: Annotated[
        Path | None, make_option("--scores", "Take the metrics from compare's per_clip.csv.", "FILE")
    ] = None,
    plot: Annotated[Path | None, make_option("--plot", "Write a scatter plot: .pdf, .svg or .png.", "FILE")] = None,
    json: Json = None,
    overwrite: Overwrite = False,
) -> None:
    """Correlate metrics with viewers' ratings."""
    from flickerlab.opinion.correlation import Correlation
    from flickerlab.opinion.correlation_report import get_plot_format, render_correlation, write_scatter
    from flickerlab.report.comparison_plot import is_flickerlab_figure

    if plot:
        get_plot_format(plot)
    validate_named_outputs(
        [(plot, is_flickerlab_figure), (json, Correlation.is_saved_in)],
        [table, *filter(None, [scores])],
        overwrite=overwrite,
    )
    correlation = flickerlab.correlate(table, metrics, rating=rating, source=source, scores=scores)
    print_result(render_correlation(correlation), correlation, json)
    if plot:
        write_scatter(correlation, plot, overwrite=overwrite)
