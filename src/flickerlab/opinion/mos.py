"""Train and apply a mean opinion score (MOS) model. flickerlab includes no trained model."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from flickerlab.config import parse_metric_names
from flickerlab.errors import InputError
from flickerlab.networks.device import select_device
from flickerlab.opinion.tig.design import TrainingConfig, resolve_ablations
from flickerlab.opinion.tig.features import spill_features_to_disk
from flickerlab.opinion.tig.frames import FeatureGroup, get_coarse_branch
from flickerlab.opinion.tig.manifest import (
    SPLITS,
    ManifestItem,
    Split,
    iter_input_files,
    open_item,
    read_manifest,
    split_sources,
)
from flickerlab.opinion.tig.model import PROTOCOL, Model, ModelCard, SourceRecord
from flickerlab.opinion.tig.scoring import Predictions, build_predictions, create_extractor, resolve_model, score_items
from flickerlab.opinion.tig.segments import ComplexityStatistics
from flickerlab.opinion.tig.training import Trainer, TrainingExample, initialize_model
from flickerlab.outputs import validate_outputs
from flickerlab.pipeline.cache import make_key
from flickerlab.pipeline.runtime import get_library_versions, hash_source_code
from flickerlab.progress import ProgressCallback
from flickerlab.video.read import ClipSource

__all__ = ["Model", "Predictions", "Trained", "evaluate", "predict", "predict_manifest", "train"]

type FilePath = str | os.PathLike[str]


@dataclass(frozen=True)
class Trained:
    """The result of `train`.

    Attributes:
        model: The model at its best validation epoch.
        test: Its predictions on the held-out test sources.
    """

    model: Model
    test: Predictions


def train(
    manifest: FilePath,
    path: FilePath,
    *,
    without: str | Iterable[str] = (),
    device: str = "auto",
    cache: bool = True,
    overwrite: bool = False,
    progress: ProgressCallback | None = None,
    **schedule: Any,
) -> Trained:
    """Train a model on rated clips and save it.

    An interrupted run resumes from its checkpoint when it is called again with the same arguments.

    Args:
        manifest: Path of a table with output, reference, mos and source columns and at least 3 sources.
        path: Output safetensors file.
        without: Model components to ablate, as an iterable or a comma-separated string.
        device: Device for the backbones, such as "auto", "cpu" or "cuda".
        cache: Read and write cached features.
        overwrite: Replace an existing file at `path` that is not a flickerlab model.
        progress: Callback that receives (stage name, completed count, total count).
        **schedule: Fields of `TrainingConfig`: epochs, end_to_end, learning_rate, batch, dropout, correlation, seed.

    Returns:
        The model and its predictions on the test split.

    Raises:
        UsageError: An option is invalid, `path` may not be replaced, or training diverges.
        InputError: A manifest row or clip is invalid, there are too few sources, or the training MOS is constant.
        WeightsError: The backbone weights are unavailable.

    Example::

        trained = mos.train("mos.csv", "model.safetensors", epochs=50)
        print(trained.test.agreement.srcc)
    """
    config, file = TrainingConfig(**schedule), Path(path)
    ablations, torch_device = resolve_ablations(parse_metric_names(without), config), select_device(device)
    items = read_manifest(manifest, rated=True, progress=progress)
    validate_outputs([Model.make_output(file)], iter_input_files(items), overwrite=overwrite)
    splits = split_sources(items, config.seed)
    # Process the outputs of one reference consecutively, so that its cached flow is reused before eviction.
    items.sort(key=lambda item: (item.output.info.width, item.output.info.height, item.fingerprints[::-1], item.mos))
    # Sort by fingerprint, so that the trained weights are independent of the manifest's row order.
    order = sorted(range(len(items)), key=lambda index: items[index].fingerprints)
    split_indices = {
        split: [index for index in order if splits[items[index].source or ""] == split] for split in SPLITS
    }
    ratings = np.array([item.mos for item in items])
    if not np.ptp(ratings[split_indices["train"]]):
        raise InputError(
            f"Every training clip in {manifest} has the same mos. Training requires at least two distinct values."
        )

    extractor = create_extractor(ablations, None, device, cache, progress)
    tokens: list[FeatureGroup] = ["tokens"] if config.end_to_end else []
    features = spill_features_to_disk(replace(extractor, groups=[*extractor.groups, *tokens]).extract(items))
    training, validation = (
        [TrainingExample(features[i], float(ratings[i])) for i in split_indices[split]] for split in SPLITS[:2]
    )
    card = ModelCard(
        protocol=PROTOCOL,
        without=ablations,
        memory=ComplexityStatistics.from_complexities([example.features["complexity"] for example in training]),
        mos_mean=ratings[split_indices["train"]].mean(),
        mos_deviation=ratings[split_indices["train"]].std(),
        schedule=config,
        sources=_build_source_records(items, splits),
        provenance={**get_library_versions(), "device": torch_device.type},
    )
    run_id = make_key(hash_source_code(), card.to_json(), [(item.fingerprints, item.mos) for item in items]).hex()[:12]
    checkpoints = [file.with_name(f"{file.name}.{run_id}.{phase}.checkpoint") for phase in ("head", "end-to-end")]
    model = initialize_model(card, training)
    card.choices.append(Trainer(model, training, validation).fit_model(checkpoints[0], progress))
    if model.deformable:
        model.deformable.to(torch_device)
        card.choices.append(
            Trainer(model, training, validation, get_coarse_branch(torch_device)).fit_model(checkpoints[1], progress)
        )
    model.eval().save(file, overwrite=overwrite)
    for checkpoint in checkpoints:
        checkpoint.unlink(missing_ok=True)

    test_items = [items[index] for index in split_indices["test"]]
    test_features = (
        create_extractor(ablations, model, device, cache, progress).extract(test_items) if model.deformable else None
    )
    return Trained(
        model,
        build_predictions(model, test_items, test_features or [features[index] for index in split_indices["test"]]),
    )


def predict(
    output: ClipSource,
    reference: ClipSource,
    model: Model | FilePath | None = None,
    *,
    device: str = "auto",
    cache: bool = True,
    progress: ProgressCallback | None = None,
) -> float:
    """Predict the MOS of one clip.

    Args:
        output: The clip to score: a path, or an array or tensor of frames such as (T, H, W, 3) uint8.
        reference: Its aligned ground truth, at the same size.
        model: A `Model`, or the path of a file written by `train`. Required.
        device: Device for the backbones, such as "auto", "cpu" or "cuda".
        cache: Read and write cached features.
        progress: Callback that receives (stage name, completed count, total count).

    Returns:
        The score on the scale of the training ratings, not clamped to their range.

    Raises:
        UsageError: `model` is None.
        InputError: The model file or a clip is invalid, or the clips are not aligned.

    Example::

        score = mos.predict("restored.mp4", "truth.mp4", "model.safetensors")
    """
    return score_items(resolve_model(model), [open_item(output, reference)], device, cache, progress).clips[0].predicted


def predict_manifest(
    manifest: FilePath,
    model: Model | FilePath | None = None,
    *,
    device: str = "auto",
    cache: bool = True,
    progress: ProgressCallback | None = None,
) -> Predictions:
    """Predict the MOS of every clip in a manifest.

    Args:
        manifest: Path of a table with output and reference columns. The mos and source columns are optional.
        model: A `Model`, or the path of a file written by `train`. Required.
        device: Device for the backbones, such as "auto", "cpu" or "cuda".
        cache: Read and write cached features.
        progress: Callback that receives (stage name, completed count, total count).

    Returns:
        One prediction per row, in manifest order.

    Raises:
        UsageError: `model` is None.
        InputError: The model file, a manifest row or a clip is invalid.

    Example::

        csv_text = mos.predict_manifest("new.csv", "model.safetensors").to_csv()
    """
    return score_items(
        resolve_model(model), read_manifest(manifest, rated=False, progress=progress), device, cache, progress
    )


def evaluate(
    manifest: FilePath,
    model: Model | FilePath | None = None,
    *,
    include_seen: bool = False,
    device: str = "auto",
    cache: bool = True,
    progress: ProgressCallback | None = None,
) -> Predictions:
    """Predict the MOS of the rated clips whose sources were not used for training or validation.

    Args:
        manifest: Path of a table with output, reference, mos and source columns.
        model: A `Model`, or the path of a file written by `train`. Required.
        include_seen: Also score training and validation sources, which biases the result upwards.
        device: Device for the backbones, such as "auto", "cpu" or "cuda".
        cache: Read and write cached features.
        progress: Callback that receives (stage name, completed count, total count).

    Returns:
        The predictions. Their `agreement` holds SRCC, KRCC, PLCC and RMSE against the ratings.

    Raises:
        UsageError: `model` is None.
        InputError: The model file, a manifest row or a clip is invalid, or every source is excluded.

    Example::

        print(mos.evaluate("other.csv", "model.safetensors").agreement.srcc)
    """
    trained, items = resolve_model(model), read_manifest(manifest, rated=True, progress=progress)
    return score_items(trained, items, device, cache, progress, unseen_only=not include_seen)


def _build_source_records(items: list[ManifestItem], splits: dict[str, Split]) -> dict[str, SourceRecord]:
    references: dict[str, set[str]] = {source: set() for source in sorted(splits)}
    for item in items:
        references[item.source or ""].add(item.reference.content_hash)
    return {
        source: SourceRecord(split=splits[source], references=sorted(content_hashes))
        for source, content_hashes in references.items()
    }
