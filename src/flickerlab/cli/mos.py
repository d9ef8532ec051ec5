"""The `mos train`, `mos predict` and `mos evaluate` commands."""

import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from flickerlab.cli.application import Application
from flickerlab.cli.options import Device, NoCache, Overwrite, Reference, add_shared_options, make_option
from flickerlab.cli.output import validate_named_outputs, write_named_output
from flickerlab.errors import UsageError
from flickerlab.opinion.tig.design import ABLATIONS, MISSING_MODEL_MESSAGE, TrainingConfig

if TYPE_CHECKING:
    from flickerlab.opinion.tig.scoring import Predictions

mos_app = Application(help="Learn viewers' scores from rated clips, and predict them.", no_args_is_help=True)

ManifestArgument = Annotated[str, typer.Argument(help="A table of output, reference, mos and source.")]
_WITHOUT_OPTION = make_option("--without", f"Leave out parts: guidance, {', '.join(ABLATIONS)}.", "PART,...")
_END_TO_END_OPTION = make_option("--end-to-end", "Then train the deformable-window blocks for N epochs.", "N")


@mos_app.command("train")
def run_train(
    manifest: ManifestArgument,
    model: Annotated[str, typer.Option("--model", "-o", metavar="FILE", help="Where to save the model.")],
    without: Annotated[list[str] | None, _WITHOUT_OPTION] = None,
    epochs: Annotated[int, make_option("--epochs", "Passes over the training clips.", "N")] = TrainingConfig.epochs,
    end_to_end: Annotated[int, _END_TO_END_OPTION] = TrainingConfig.end_to_end,
    learning_rate: Annotated[
        float, make_option("--learning-rate", "Adam's initial rate.", "RATE")
    ] = TrainingConfig.learning_rate,
    batch: Annotated[int, make_option("--batch", "Maximum clips per step.", "N")] = TrainingConfig.batch,
    dropout: Annotated[float, make_option("--dropout", "Scales the paper's rates.", "FACTOR")] = TrainingConfig.dropout,
    correlation: Annotated[
        float, make_option("--correlation", "The weight of a 1 - PLCC loss.", "W")
    ] = TrainingConfig.correlation,
    seed: Annotated[int, make_option("--seed", "Seed of the split and initial weights.", "N")] = TrainingConfig.seed,
    device: Device = "auto",
    no_cache: NoCache = False,
    overwrite: Overwrite = False,
) -> None:
    """Train TIG-SVQA on rated clips. Run it again to resume."""
    from flickerlab.cli.console import show_progress
    from flickerlab.opinion import mos
    from flickerlab.report.formatting import format_count, format_number, to_printable_line

    with show_progress() as on_progress:
        trained = mos.train(
            manifest, model, without=without or (), device=device, cache=not no_cache, progress=on_progress,
            epochs=epochs, end_to_end=end_to_end, learning_rate=learning_rate, batch=batch, dropout=dropout,
            correlation=correlation, seed=seed, overwrite=overwrite,
        )  # fmt: skip
    card = trained.model.card
    splits = [source.split for source in card.sources.values()]
    print(f"Trained on {format_count(splits.count('train'), 'source')}, and validated on {splits.count('validation')}.")
    for phase, choice in zip(("Head", "End to end"), card.choices, strict=False):
        print(f"{phase}: kept epoch {choice.epoch}, with a validation SRCC of {format_number(choice.srcc)}.")
    print(f"Test: {trained.test.format_summary()}\nModel: {to_printable_line(model)}")


@dataclass(frozen=True)
class _ScoringOptions:
    """The options of `predict` and `evaluate`."""

    model: Annotated[str | None, make_option("--model", "A model from `flickerlab mos train`.", "FILE")] = None
    csv: Annotated[
        str | None, make_option("--csv", "Write each clip's score as CSV; - is standard output.", "FILE")
    ] = None
    json: Annotated[str | None, make_option("--json", "The same, as a JSON list.", "FILE")] = None
    device: Device = "auto"
    no_cache: NoCache = False
    overwrite: Overwrite = False

    def __post_init__(self) -> None:
        if self.model is None:
            raise UsageError(MISSING_MODEL_MESSAGE)

    def score_clips(self, clips: str | tuple[str, str], rated: bool = False, unseen_only: bool = False) -> Predictions:
        from flickerlab.cli.console import show_progress
        from flickerlab.opinion.tig.manifest import iter_input_files, open_item, read_manifest
        from flickerlab.opinion.tig.scoring import is_predictions_csv, is_predictions_json, resolve_model, score_items

        trained = resolve_model(self.model)
        with show_progress() as on_progress:
            items = read_manifest(clips, rated, on_progress) if isinstance(clips, str) else [open_item(*clips)]
            outputs = [(self.csv, is_predictions_csv), (self.json, is_predictions_json)]
            validate_named_outputs(
                outputs, [Path(self.model or ""), *iter_input_files(items)], overwrite=self.overwrite
            )
            predictions = score_items(trained, items, self.device, not self.no_cache, on_progress, unseen_only)
        write_named_output(predictions.to_csv(), self.csv)
        write_named_output(predictions.to_json(), self.json)
        return predictions

    def print_line(self, line: str) -> None:
        print(line, file=sys.stderr if "-" in (self.csv, self.json) else sys.stdout)


_add_scoring_options = partial(
    add_shared_options, template=_ScoringOptions, name="scoring", convert=lambda options: _ScoringOptions(**options)
)


@mos_app.command("predict")
@_add_scoring_options
def run_predict(
    scoring: _ScoringOptions,
    output: Annotated[str | None, typer.Argument(help="The clip to score.")] = None,
    reference: Reference = None,
    manifest: Annotated[str | None, make_option("--manifest", "Or a table of output and reference.", "FILE")] = None,
) -> None:
    """Predict the opinion score of a clip, or of each clip in a table."""
    from flickerlab.report.formatting import to_printable_line

    if [bool(output), bool(reference)] != [not manifest] * 2:
        raise UsageError("Pass either a clip and its --reference, or --manifest.")
    for clip in scoring.score_clips(manifest or (output or "", reference or "")).clips:
        scoring.print_line(f"{clip.predicted:.3f}  {to_printable_line(clip.output)}")


@mos_app.command("evaluate")
@_add_scoring_options
def run_evaluate(
    scoring: _ScoringOptions,
    manifest: ManifestArgument,
    include_seen: Annotated[bool, make_option("--include-seen", "Also score the training sources.")] = False,
) -> None:
    """Compare a model's scores with ratings, on held-out sources."""
    scoring.print_line(scoring.score_clips(manifest, rated=True, unseen_only=not include_seen).format_summary())
