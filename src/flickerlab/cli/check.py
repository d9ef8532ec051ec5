"""The `check`, `measure`, `demo` and `selftest` commands."""

import tempfile
from functools import partial
from itertools import chain, groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import flickerlab
from flickerlab.cli.options import (
    Json,
    Overwrite,
    Reference,
    Source,
    add_config_options,
    make_option,
    make_reviews_option,
)
from flickerlab.cli.output import print_result
from flickerlab.cli.report import write_report_with_progress
from flickerlab.errors import UsageError

if TYPE_CHECKING:
    from flickerlab.results.result import Result

EXIT_CODES = {None: 0, "pass": 0, "fail": 1, "inconclusive": 3}


OutputArgument = Annotated[str, typer.Argument(help="The restored video, or a directory or pattern of its frames.")]
ReportOption = Annotated[
    Path | None, make_option("--report", "Write a page with images, and files for editors and CI.", "DIR")
]


def make_scoring_command(gated: bool) -> Any:
    """Return the `check` command if `gated`, else `measure`, which hides and rejects the gate's options."""
    metrics_help = "More metrics to report." if gated else "The metrics to compute."
    gate_option = partial(make_option, hidden=not gated)

    @add_config_options
    def run_scoring(
        output: OutputArgument,
        options: dict[str, Any],
        reference: Reference = None,
        source: Source = None,
        limit: Annotated[list[str] | None, gate_option("--limit", "Set a limit. Repeatable.", "NAME=VALUE")] = None,
        limits: Annotated[
            list[Path] | None, gate_option("--limits", "A limits file. --limit overrides it.", "FILE")
        ] = None,
        content: Annotated[str | None, gate_option("--content", "stylized needs a review to pass.", "KIND")] = None,
        reviews: Annotated[Path | None, make_reviews_option(hidden=not gated)] = None,
        metrics: Annotated[list[str] | None, make_option("--metrics", metrics_help, "NAME,...")] = None,
        json: Json = None,
        report: ReportOption = None,
        overwrite: Overwrite = False,
    ) -> None:
        from flickerlab.api.limits import merge_limits
        from flickerlab.cli.console import show_progress

        merged_limits = merge_limits(limits or [], _parse_limits(limit or [])) if limit or limits else None
        gate_arguments = {"limits": merged_limits, "content": content and content.lower(), "reviews": reviews}
        gate_options: dict[str, Any] = {name: value for name, value in gate_arguments.items() if value}
        if gate_options and not gated:
            raise UsageError("`measure` gives no verdict, so it takes no limits, --content or --reviews. Use `check`.")
        streams = {role: options[f"{role}_stream"] for role in ("output", "reference", "source")}
        clips = dict(zip((output, reference, source), streams.values(), strict=True))
        _validate_output_paths(json, report, clips, limits or [], overwrite)
        score = flickerlab.check if gated else flickerlab.measure
        with show_progress() as on_progress:
            result = score(
                output, reference, source, metrics=metrics or [], progress=on_progress, **gate_options, **options
            )
        _print_summary(result, json)
        if report:
            write_report_with_progress(
                result, report, output, reference, source, streams=streams, overwrite=overwrite, stderr=json == "-"
            )
        raise typer.Exit(EXIT_CODES[result.verdict])

    return run_scoring


def run_demo(report: ReportOption = None, overwrite: Overwrite = False) -> None:
    """Render a steady and a flickering clip, and check both. The report is of the flickering one."""
    from flickerlab.api.synthetic import render_clips
    from flickerlab.cli.console import make_console, show_progress

    _validate_output_paths(None, report, {}, [], overwrite)
    verdicts = []
    with tempfile.TemporaryDirectory(prefix="flickerlab-demo-") as directory:
        clips = render_clips(Path(directory))
        for name in ("steady", "flickering"):
            make_console().print(f"$ flickerlab check {name}.mp4 --reference truth.mp4\n", style="bold")
            with show_progress() as on_progress:
                result = flickerlab.check(clips[name], clips["truth"], cache=False, progress=on_progress)
            for info in result.inputs.values():
                info.name = Path(info.name).name
            _print_summary(result, None)
            make_console().print()
            verdicts.append(result.verdict)
        if report:
            write_report_with_progress(result, report, clips["flickering"], clips["truth"], overwrite=overwrite)
    raise typer.Exit(0 if verdicts == ["pass", "fail"] else 1)


def _print_summary(result: Result, json: str | None) -> None:
    from flickerlab.metrics.registry import find_metric
    from flickerlab.report.text import render_summary

    print_result(render_summary(result, {name: find_metric(name).summary for name in result.metrics}), result, json)


def _parse_limits(assignments: list[str]) -> dict[str, float]:
    limits: dict[str, float] = {}
    for assignment in assignments:
        name, _, value = (part.strip().lower() for part in assignment.partition("="))
        try:
            number = float(value)
        except ValueError:
            raise UsageError(f"--limit must be NAME=VALUE, such as wlpips_added=0.03, got {assignment!r}.") from None
        if name in limits and limits[name] != number:
            raise UsageError(f"--limit sets two limits for {name}, {limits[name]:g} and {number:g}. Pass only one.")
        limits[name] = number
    return limits


def _validate_output_paths(
    json: str | None,
    report: Path | None,
    clips: dict[str | None, int | None],
    limits_files: list[Path],
    overwrite: bool,
) -> None:
    """Validate the --json and --report paths. `clips` maps each input's path to its stream index."""
    from flickerlab.outputs import add_json_output, validate_outputs
    from flickerlab.report.files import RESULT_FILE_NAME, list_report_outputs
    from flickerlab.results.result import Result
    from flickerlab.video.read import open_clip

    files = add_json_output(list_report_outputs(report) if report else [], json, Result.make_output(RESULT_FILE_NAME))
    input_clips = (open_clip(clip, stream=stream) for clip, stream in clips.items() if clip)
    validate_outputs(
        files, chain(limits_files, (path for clip in input_clips for path in clip.paths)), overwrite=overwrite
    )


def run_selftest(
    clip: Annotated[str, typer.Argument(help="Clean footage of your own.")],
    start: Annotated[int, typer.Option(min=0, metavar="FRAME", help="The first frame to search for a shot.")] = 0,
    seed: Annotated[int, typer.Option(min=0, metavar="N", help="Seed of the defects' positions.")] = 0,
) -> None:
    """Inject each defect into a clip, at graded strengths, and show what is caught."""
    from rich.table import Table
    from rich.text import Text

    from flickerlab.api.selftest import run_selftest as run
    from flickerlab.cli.console import make_console, show_progress

    with show_progress() as on_progress:
        result = run(clip, start=start, seed=seed, progress=on_progress)
    table = Table("defect", "faint", "", "", "strong", box=None, pad_edge=False, padding=(0, 2))
    for kind, trials in groupby(result.trials, lambda trial: trial.kind):
        cells = [
            Text(f"{trial.strength}\n{label} ({trial.severity:.1f})\n", style)
            for trial in trials
            for label, style in [("caught", "green") if trial.is_detected else ("missed", "dim")]
        ]
        table.add_row(kind, *cells)
    box = result.box
    make_console().print(
        f"Defects put into {result.frames.label}, {box.width}x{box.height} at {box.x}, {box.y}:\n", table
    )
    make_console().print("In brackets is the severity. An event counts, and fails a check, from 1.")
