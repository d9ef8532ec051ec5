"""The `flickerlab` command. Slow imports are deferred to the subcommands that need them."""

import signal
import sys
import traceback
from typing import Annotated

import typer

from flickerlab.cli import catalog, check, compare, degrade, gate, mos, opinion, report, restore, train
from flickerlab.cli.application import Application
from flickerlab.errors import FlickerlabError, translate_to_flags

ERROR_EXIT_CODE = 2

app = Application(
    help="Tells whether a restored or upscaled video flickers, and whether the model caused it.",
    epilog="Exit status: 0 pass, 1 fail, 2 could not measure, 3 inconclusive.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("check", help="Judge a clip against its reference or source.")(check.make_scoring_command(gated=True))
app.command("measure", help="Compute metrics, with no verdict.")(check.make_scoring_command(gated=False))
app.command("demo")(check.run_demo)
app.command("report")(report.run_report)
app.command("selftest")(check.run_selftest)
app.command("metrics")(catalog.list_metrics)
app.add_typer(catalog.weights_app, name="weights")
app.command("compare", rich_help_panel="Deciding")(compare.run_compare)
app.command("fvd", rich_help_panel="Deciding")(compare.run_fvd)
app.command("calibrate", rich_help_panel="Deciding")(gate.run_calibrate)
app.command("review", rich_help_panel="Deciding")(gate.run_review)
app.command("deflicker", rich_help_panel="Removing flicker")(restore.run_deflicker)
app.command("restore", rich_help_panel="Removing flicker")(restore.run_restore)
app.command("degrade", rich_help_panel="Removing flicker")(degrade.run_degrade)
app.command("train", rich_help_panel="Removing flicker")(train.run_train)
app.command("correlate", rich_help_panel="Human opinion")(opinion.run_correlate)
app.add_typer(opinion.app, name="study", rich_help_panel="Human opinion")
app.add_typer(mos.mos_app, name="mos", rich_help_panel="Human opinion")


def _print_version(requested: bool) -> None:
    if requested:
        from importlib.metadata import version

        typer.echo(f"flickerlab {version('flickerlab')}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    pass


def run() -> None:
    """Run the command. Every error exits with status 2, since status 1 means that the clip failed."""
    # Convert SIGTERM to SystemExit, so that stack unwinding removes partial files, as on Ctrl-C.
    signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))
    try:
        app(windows_expand_args=False)  # A frame pattern must reach the command unexpanded.
    except FlickerlabError as error:
        from flickerlab.report.formatting import to_printable

        print(f"flickerlab: {to_printable(translate_to_flags(str(error)))}", file=sys.stderr)
        sys.exit(ERROR_EXIT_CODE)
    except MemoryError:
        print("flickerlab: Out of memory. Close other programs, or check a crop of the clip.", file=sys.stderr)
        sys.exit(ERROR_EXIT_CODE)
    except Exception:
        traceback.print_exc()
        print("flickerlab: Internal error. Nothing was scored.", file=sys.stderr)
        sys.exit(ERROR_EXIT_CODE)
