"""A Typer application whose help shows flags without a value."""

from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup, TyperOption


def _hide_flag_types(parameters: list[Any]) -> list[Any]:
    """Typer prints `<bool>` after a flag that has no metavar, as if it took a value."""
    for parameter in parameters:
        if isinstance(parameter, TyperOption) and parameter.is_flag:
            parameter.metavar = ""
    return parameters


class _Command(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        return _hide_flag_types(super().get_params(ctx))


class _Group(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _hide_flag_types(super().get_params(ctx))


class Application(typer.Typer):
    def __init__(self, **options: Any) -> None:
        super().__init__(cls=_Group, **options)

    def command(self, name: str | None = None, **options: Any) -> Any:
        return super().command(name, cls=_Command, **options)
