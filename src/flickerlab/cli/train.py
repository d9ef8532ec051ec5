"""The `train` command."""

from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from flickerlab.cli.degrade import add_degradation_options
from flickerlab.cli.options import Device, add_shared_options, make_option
from flickerlab.cli.output import print_note

if TYPE_CHECKING:
    from flickerlab.restore.training.run_directory import LogEntry


def _make_model_option(name: str, text: str, metavar: str = "N") -> Any:
    return make_option(f"--{name}", text, metavar, "Model")


def _make_training_option(name: str, text: str, metavar: str = "N") -> Any:
    return make_option(f"--{name}", text, metavar, "Learning")


def _declare_plan_options(
    model: Annotated[
        str | None, _make_model_option("model", "Fine-tune this file. With none, a new model starts.", "FILE")
    ] = None,
    retrofit: Annotated[
        int, _make_model_option("retrofit", "Put this many temporal blocks into a per-frame model.")
    ] = 0,
    alignment: Annotated[
        str | None, _make_model_option("alignment", "flow (default), deformable or attention.", "NAME")
    ] = None,
    propagation: Annotated[
        str | None, _make_model_option("propagation", "bidirectional (default), recurrent, window or none.", "NAME")
    ] = None,
    channels: Annotated[int | None, _make_model_option("channels", "A new model's width (default 32).")] = None,
    blocks: Annotated[int | None, _make_model_option("blocks", "Its residual blocks on each side (default 3).")] = None,
    window: Annotated[int | None, _make_model_option("window", "Frames in its sliding window (default 5).")] = None,
    steps: Annotated[int, _make_training_option("steps", "The length of the run.")] = 10_000,
    batch: Annotated[int, _make_training_option("batch", "Clips per step and process.")] = 4,
    frames: Annotated[int, _make_training_option("frames", "Frames per clip.")] = 7,
    crop: Annotated[int, _make_training_option("crop", "Crop size in pixels, before downscaling.")] = 256,
    learning_rate: Annotated[float, _make_training_option("learning-rate", "AdamW's peak rate.", "RATE")] = 1e-4,
    temporal_loss: Annotated[
        str, _make_training_option("temporal-loss", "pixels, features or wlpips.", "NAME")
    ] = "wlpips",
    temporal_weight: Annotated[float, _make_training_option("temporal-weight", "0 turns it off.", "WEIGHT")] = 0.12,
    perceptual_weight: Annotated[
        float, _make_training_option("perceptual-weight", "Of LPIPS to the truth.", "WEIGHT")
    ] = 0,
    vgg_blocks: Annotated[int, _make_training_option("vgg-blocks", "How many of VGG's blocks the losses use.")] = 2,
    precision: Annotated[str, _make_training_option("precision", "float32 or bfloat16.", "NAME")] = "float32",
    seed: Annotated[int, _make_training_option("seed", "Seed of the initial weights and the samples.")] = 0,
) -> None:
    """Declares the training plan's options. Only the signature is used."""


def _normalize_case(options: dict[str, Any]) -> dict[str, Any]:
    return options | {
        name: value.lower() for name, value in options.items() if isinstance(value, str) and name != "model"
    }


@add_degradation_options
@partial(add_shared_options, template=_declare_plan_options, name="plan_options", convert=_normalize_case)
def run_train(
    degradation: Any,
    plan_options: dict[str, Any],
    data: Annotated[str, typer.Argument(help="A directory of clean clips.")],
    run_directory: Annotated[
        str, typer.Option("--out", "-o", metavar="DIR", help="The run's directory. An existing run resumes.")
    ],
    validation: Annotated[
        str | None, make_option("--validation", "Other clean clips, scored at each save.", "PATH")
    ] = None,
    validation_samples: Annotated[int, make_option("--validation-samples", "How many crops of them.", "N")] = 8,
    save_every: Annotated[int, make_option("--save-every", "Steps between checkpoints.", "N")] = 500,
    stop_after: Annotated[int | None, make_option("--stop-after", "Save and stop after this many steps.", "N")] = None,
    workers: Annotated[int, make_option("--workers", "Processes that prepare samples.", "N")] = 0,
    device: Device = "auto",
) -> None:
    """Train or fine-tune a restorer on clips that are degraded on the fly. It runs under torchrun too."""
    from flickerlab.cli.console import show_progress
    from flickerlab.restore.training.plan import Plan
    from flickerlab.restore.training.run import train as run

    with show_progress() as on_progress:
        run(
            data,
            run_directory,
            Plan(**plan_options, degradation=degradation),
            validation=validation,
            validation_samples=validation_samples,
            save_every=save_every,
            stop_after=stop_after,
            workers=workers,
            device=device,
            progress=on_progress,
            report=lambda entry: print(_format_log_entry(entry, plan_options["steps"]), flush=True),
            warn=print_note,
        )


def _format_log_entry(entry: LogEntry, steps: int) -> str:
    values = {f"{name} loss": value for name, value in entry.losses.items()} | entry.metrics
    parts = [f"{name} {'not measured' if value is None else format(value, '.4g')}" for name, value in values.items()]
    return ", ".join([f"Saved step {entry.step} of {steps}", *parts])
