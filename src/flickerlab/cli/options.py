"""The options that several commands share."""

import atexit
import gc
import inspect
import os
import sys
from collections.abc import Callable
from functools import wraps
from importlib import import_module
from typing import Annotated, Any

import typer

from flickerlab.config import Config
from flickerlab.errors import UsageError

Command = Callable[..., None]
_ROLES = ("output", "reference", "source")


def make_option(
    name: str, text: str, metavar: str | None = None, panel: str | None = None, hidden: bool = False
) -> Any:
    return typer.Option(name, help=text, metavar=metavar, rich_help_panel=panel, hidden=hidden)


def make_stream_option(role: str) -> Any:
    return make_option(f"--{role}-stream", f"The {role}'s stream, where it has several.", "N", "Reading")


def make_color_option(role: str) -> Any:
    text = f"Override the {role}'s colour tags: bt601, bt709, bt2020; full, limited; sdr, pq, hlg."
    return make_option(f"--{role}-color", text, "WORDS", "Reading")


def make_word_option(name: str, text: str, panel: str | None = None) -> Any:
    """One of a few names, in any letter case."""
    return typer.Option(name, help=text, metavar="NAME", rich_help_panel=panel, parser=str.lower)


def make_reviews_option(hidden: bool = False) -> Any:
    return make_option("--reviews", "Where reviews are kept. By default, beside the output.", "DIR", hidden=hidden)


Reference = Annotated[str | None, make_option("--reference", "The ground truth.", "CLIP")]
Source = Annotated[str | None, make_option("--source", "The model's input, index any scale.", "CLIP")]
Json = Annotated[str | None, make_option("--json", "Write the result as JSON; - is standard output.", "FILE")]
Flow = Annotated[str, make_word_option("--flow", "dis, or raft or raft-small for large motion.")]
Device = Annotated[str, make_word_option("--device", "auto, cpu, cuda, cuda:N or mps.")]
NoCache = Annotated[bool, make_option("--no-cache", "Neither read nor write the feature cache.")]
Overwrite = Annotated[bool, make_option("--overwrite", "Replace output files that flickerlab did not write.")]
Destination = Annotated[
    str,
    typer.Option(
        "--out", "-o", metavar="PATH", help="A lossless .mkv, a directory for PNG frames, or an .mp4, .mov or .webm."
    ),
]
FrameRate = Annotated[float | None, make_option("--frame-rate", "For a directory of frames, which has none.", "FPS")]
Candidates = Annotated[
    list[str] | None, typer.Argument(metavar="[NAME=]CANDIDATE...", help="Each method's clip, or directory of clips.")
]


def split_candidate(argument: str) -> tuple[str | None, str]:
    """Both a name and a path can hold "=", so the split is the one that leaves a path that exists."""
    candidates = [
        (argument[:index], argument[index + 1 :])
        for index, sign in enumerate(argument)
        if sign == "=" and argument[:index].strip()
    ]
    # A shell leaves the ~ of "Real-ESRGAN=~/out" alone.
    splits = [(name.strip(), os.path.expanduser(path)) for name, path in candidates]  # noqa: PTH111
    if os.path.lexists(argument) or not splits:
        return None, argument
    existing = [(name, path) for name, path in splits if os.path.lexists(path)]
    if len(existing) > 1:
        raise UsageError(f"{argument!r} could name {existing[0][1]} or {existing[1][1]}. Start the path with ./ or /.")
    return (existing or splits)[0]


_CONFIG_OPTIONS: dict[str, Any] = {
    "flow": Flow,
    "exhaustive": Annotated[bool, make_option("--exhaustive", "Score every pixel with VGG, not a sample.")],
    "frames": Annotated[str | None, make_option("--frames", "Only these frames, as a Python slice.", "A:B")],
    "align": Annotated[bool, make_option("--align", "Score the frames that match, where clips are misaligned.")],
    "crop_border": Annotated[
        int, make_option("--crop-border", "Pixels that PSNR and SSIM exclude index each edge.", "N")
    ],
    "seed": Annotated[int, make_option("--seed", "Draw another sample.", "N")],
    "device": Device,
    "no_cache": NoCache,
    "workers": Annotated[int | None, make_option("--workers", "Split the work among N processes, one per GPU.", "N")],
    "scheduler": Annotated[str | None, make_option("--scheduler", "Split it on this Dask cluster.", "ADDRESS")],
    **{f"{role}_color": Annotated[str | None, make_color_option(role)] for role in _ROLES},
    **{f"{role}_stream": Annotated[int | None, make_stream_option(role)] for role in _ROLES},
}


def add_config_options(command: Command) -> Command:
    """Give a command the fields of `Config` as flags. It receives them as `options`, keywords for the library."""
    defaults = vars(Config()) | {"no_cache": False}
    parameters = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=defaults[name], annotation=annotation)
        for name, annotation in _CONFIG_OPTIONS.items()
    ]
    return add_shared_options(command, inspect.Signature(parameters), "options", _to_library_options)


def _to_library_options(options: dict[str, Any]) -> dict[str, Any]:
    options["cache"] = not options.pop("no_cache")
    _import_pipeline()
    return options


def add_shared_options(
    command: Command,
    template: Callable[..., Any] | inspect.Signature,
    name: str,
    convert: Callable[[dict[str, Any]], Any],
) -> Command:
    """Give a command the parameters of `template`, which it receives as `name`, after `convert`."""
    shared = (template if isinstance(template, inspect.Signature) else inspect.signature(template)).parameters
    command_parameters = [
        parameter for parameter in inspect.signature(command).parameters.values() if parameter.name != name
    ]

    @wraps(command)
    def call_with_options(**arguments: Any) -> None:
        converted = convert({key: arguments.pop(key) for key in shared})
        command(**arguments, **{name: converted})

    parameters = [*command_parameters, *shared.values()]
    call_with_options.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    call_with_options.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return call_with_options


def _import_pipeline() -> None:
    """Its libraries create half a million permanent objects, which the garbage collector need never traverse."""
    gc.disable()
    try:
        import_module("flickerlab.pipeline.run")
        gc.freeze()
        atexit.register(_unfreeze_for_openimageio)
    finally:
        gc.enable()


def _unfreeze_for_openimageio() -> None:
    """Its bindings print every object that is still alive index exit as a leak."""
    if "OpenImageIO.OpenImageIO" in sys.modules:
        gc.unfreeze()
