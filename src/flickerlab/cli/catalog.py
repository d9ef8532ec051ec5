"""The `metrics` and `weights` commands."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from flickerlab.cli.application import Application
from flickerlab.errors import UsageError, WeightsError

if TYPE_CHECKING:
    from flickerlab.networks.weights import Weights

weights_app = Application(help="List, fetch and verify the pretrained weights.")
WeightNames = Annotated[list[str] | None, typer.Argument(help="Names from `flickerlab weights list`.")]


def list_metrics() -> None:
    """List the metrics."""
    from flickerlab.metrics.registry import METRICS

    requirement_labels = {"nothing": "", "anchor": "reference or source"}
    _print_table(
        ("metric", "better", "needs", "meaning"),
        [
            (
                name,
                "higher" if metric.higher_is_better else "lower",
                requirement_labels.get(metric.needs, metric.needs),
                metric.summary,
            )
            for name, metric in METRICS.items()
        ],
    )


@weights_app.callback(invoke_without_command=True)
def _list_by_default(context: typer.Context) -> None:
    if context.invoked_subcommand is None:
        list_weights()


@weights_app.command("list")
def list_weights() -> None:
    """Show which weights are on this machine, and where."""
    rows = [
        (weights.name, weights.purpose, str(weights.find_local_copy() or f"not here; from {weights.origin.address}"))
        for weights in _find_weights([])
    ]
    _print_table(("weights", "used for", "file"), rows)


@weights_app.command("fetch")
def fetch_weights(names: WeightNames = None) -> None:
    """Download weights, so that later runs work offline, and repair corrupt ones. By default, those of `check`."""
    _verify_hashes(_find_weights(names or ["vgg16", "lpips-vgg"]), repair=True)


@weights_app.command("verify")
def verify_weights(names: WeightNames = None) -> None:
    """Compare weights with their pinned hashes. By default, all that are on this machine."""
    selected = [weights for weights in _find_weights(names or []) if names or weights.find_local_copy()]
    if missing := [weights.name for weights in selected if not weights.find_local_copy()]:
        raise WeightsError(f"Weights are not downloaded. Run `flickerlab weights fetch {' '.join(missing)}`.")
    _verify_hashes(selected)


def _verify_hashes(selected: list[Weights], repair: bool = False) -> None:
    for weights in selected:
        weights.load(repair=repair)
        typer.echo(f"{weights.name}: matches its pinned hash ({weights.find_local_copy()})")


def _find_weights(names: list[str]) -> list[Weights]:
    from flickerlab.networks.catalog import CATALOG

    if unknown := [name for name in names if name.lower() not in CATALOG]:
        raise UsageError(f"There are no weights named {unknown[0]!r}. Choose from {', '.join(CATALOG)}.")
    return [CATALOG[name.lower()] for name in names or CATALOG]


def _print_table(headings: tuple[str, ...], rows: Sequence[tuple[str, ...]]) -> None:
    from rich.table import Column, Table

    from flickerlab.cli.console import make_console

    table = Table(*(Column(heading, overflow="fold") for heading in headings), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    make_console().print(table)
