"""Scoring of clips with a trained model, and the resulting predictions, which `flickerlab correlate` reads."""

import json
import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import asdict, astuple, dataclass, fields, replace
from math import isnan

from flickerlab.errors import InputError, UsageError
from flickerlab.opinion.agreement import Agreement, compute_agreement
from flickerlab.opinion.tig.design import MISSING_MODEL_MESSAGE
from flickerlab.opinion.tig.features import ClipFeatureExtractor, Features
from flickerlab.opinion.tig.manifest import SPLITS, ManifestItem, normalize_source_id
from flickerlab.opinion.tig.model import Model, ModelCard, get_input_groups
from flickerlab.outputs import match_csv_header, match_signature
from flickerlab.progress import ProgressCallback
from flickerlab.report.comparison_exports import format_spreadsheet_csv
from flickerlab.report.formatting import format_count, format_number


def resolve_model(model: Model | str | os.PathLike[str] | None) -> Model:
    if model is None:
        raise UsageError(MISSING_MODEL_MESSAGE)
    return model if isinstance(model, Model) else Model.load(model)


def create_extractor(
    without: Collection[str], model: Model | None, device: str, cache: bool, progress: ProgressCallback | None
) -> ClipFeatureExtractor:
    highlight, deformable = "spatial-guidance" not in without, model.deformable if model else None
    return ClipFeatureExtractor(
        ["complexity", *get_input_groups(without)], highlight, device, cache, progress, deformable
    )


def score_items(
    model: Model,
    items: Sequence[ManifestItem],
    device: str,
    cache: bool,
    progress: ProgressCallback | None,
    unseen_only: bool = False,
) -> Predictions:
    splits = _find_splits(model.card, items)
    selected_items = [
        item for item, split in zip(items, splits, strict=True) if not unseen_only or split in ("test", "new")
    ]
    if not selected_items:
        raise InputError(
            "Every source matches a training or validation source by ID or reference content. Assign new IDs to new "
            "footage, or pass `include_seen=True` for an optimistically biased result."
        )
    features = create_extractor(model.card.without, model, device, cache, progress).extract(selected_items)
    return replace(build_predictions(model, selected_items, features), left_out=len(items) - len(selected_items))


def build_predictions(model: Model, items: Sequence[ManifestItem], features: Iterable[Features]) -> Predictions:
    return Predictions(
        [
            Prediction(
                item.output.info.name,
                item.reference.info.name,
                item.source,
                item.mos,
                model.predict_score(item_features),
                split,
            )
            for item, item_features, split in zip(items, features, _find_splits(model.card, items), strict=True)
        ]
    )


def _find_splits(card: ModelCard, items: Sequence[ManifestItem]) -> list[str]:
    """Return each item's split, matched by source ID or by reference hash to survive cropping or renaming."""
    by_id = {normalize_source_id(name): source.split for name, source in card.sources.items()}
    by_content = {content: source.split for source in card.sources.values() for content in source.references}
    matches = [
        (by_id.get(normalize_source_id(item.source or "")), by_content.get(item.reference.content_hash))
        for item in items
    ]
    return [next((split for split in SPLITS if split in item_splits), "new") for item_splits in matches]


@dataclass(frozen=True)
class Prediction:
    output: str
    reference: str
    source: str | None
    mos: float | None
    predicted: float
    split: str
    """Split of the clip's source in the model card: train, validation or test; otherwise new."""


_COLUMNS = [field.name for field in fields(Prediction)]
is_predictions_csv = match_csv_header(*_COLUMNS)
is_predictions_json = match_signature(rb"\[\s*\{" + b"[^\n]*".join(b'\\s*"%s":' % name.encode() for name in _COLUMNS))


@dataclass(frozen=True)
class Predictions:
    """Predicted scores of a set of clips.

    Attributes:
        clips: One `Prediction` per scored clip.
        left_out: Number of clips excluded because their source was used for training or validation.

    Example:
        >>> from flickerlab.opinion import mos
        >>> clips = [Prediction(f"{n}.mp4", "truth.mp4", "walk", n, n + 0.5, "new") for n in (1, 2, 3)]
        >>> mos.Predictions(clips).agreement.rmse
        0.5
    """

    clips: list[Prediction]
    left_out: int = 0

    @property
    def agreement(self) -> Agreement:
        """SRCC, KRCC, PLCC and RMSE over the clips that have a `mos`. Raises `UsageError` if none has."""
        rated = [clip for clip in self.clips if clip.mos is not None]
        return compute_agreement([clip.mos or 0.0 for clip in rated], [clip.predicted for clip in rated])

    def format_summary(self) -> str:
        statistics = self.agreement._asdict().items()
        statistics_text = ", ".join(
            f"{name.upper()} {format_number(None if isnan(value) else value)}" for name, value in statistics
        )
        sources = format_count(len({clip.source for clip in self.clips}), "source")
        seen_count = sum(clip.split in ("train", "validation") for clip in self.clips)
        bias_note = (
            f". Training or validation sources account for {seen_count} of the clips, so the result is optimistic"
            if seen_count
            else " unseen in training"
        )
        exclusion_note = f" Excluded {format_count(self.left_out, 'clip')} of seen sources." if self.left_out else ""
        return f"{statistics_text}, on {format_count(len(self.clips), 'clip')} of {sources}{bias_note}.{exclusion_note}"

    def to_json(self) -> str:
        return json.dumps([asdict(clip) for clip in self.clips], indent=2) + "\n"

    def to_csv(self) -> str:
        return format_spreadsheet_csv(_COLUMNS, map(astuple, self.clips))
