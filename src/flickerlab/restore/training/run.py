"""`train`. Samples, random state and learning rate are functions of the step index, so resumption is bit-exact."""

import hashlib
import json
import os
import warnings
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from functools import partial
from math import cos, pi
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

from flickerlab.errors import UsageError
from flickerlab.progress import ProgressCallback, StageProgress
from flickerlab.restore.degradation.samples import DegradedClips
from flickerlab.restore.models.files import load_model
from flickerlab.restore.models.network import TemporalRestorer
from flickerlab.restore.models.restorer import Restorer
from flickerlab.restore.models.retrofit import Retrofit
from flickerlab.restore.training.objective import Batch, Objective, create_batch
from flickerlab.restore.training.plan import ARCHITECTURE_FIELDS, Plan
from flickerlab.restore.training.process_group import ProcessGroup, join_process_group
from flickerlab.restore.training.run_directory import LogEntry, RunDirectory, TrainingLog, describe_differences
from flickerlab.restore.training.validation import evaluate_model

_WARM_UP_FRACTION = 0.02
_MAX_GRADIENT_NORM = 1.0


def train(
    data: str | os.PathLike[str],
    folder: str | os.PathLike[str],
    plan: Plan | None = None,
    *,
    validation: str | os.PathLike[str] | None = None,
    validation_samples: int = 8,
    save_every: int = 500,
    stop_after: int | None = None,
    workers: int = 0,
    device: str = "auto",
    progress: ProgressCallback | None = None,
    report: Callable[[LogEntry], None] = lambda entry: None,
    warn: Callable[[str], None] = warnings.warn,
) -> TrainingLog:
    """Train a restorer on the clean clips in `data`, or resume the run in `folder`.

    Only `plan`, the clips and the number of processes determine the result.

    Args:
        data: A clean clip, or a directory of clean clips.
        folder: The run directory, for model.safetensors, log.json and checkpoint.pt.
        plan: The model, degradation, loss and optimiser settings. The default is `Plan()`.
        validation: Clean clips, disjoint from `data`, that are evaluated at each checkpoint.
        validation_samples: Number of fixed crops of the `validation` clips.
        save_every: Steps between checkpoints.
        stop_after: Save and return after this many steps of this call.
        workers: Number of data loader processes.
        device: A torch device name, or "auto".
        progress: Called as `progress(stage, done, total)`.
        report: Called on rank 0 with the log entry of each checkpoint.
        warn: Called with each warning message.

    Returns:
        The training log: `settings`, and `entries` with the `step`, `losses` and `metrics` of each checkpoint.

    Raises:
        UsageError: An argument is out of range, the settings differ from the checkpoint's, or training diverged.
        InputError: A clip or the checkpoint cannot be read.
        WeightsError: `plan.model` cannot be loaded.
        WriteError: `folder` cannot be written.

    Example:
        ::

            log = train("clips/", "run/", Plan("upscaler.pth", retrofit=2, steps=600))
            print(log.entries[-1].losses)
    """
    plan = plan or Plan()
    if min(validation_samples, save_every, 1 if stop_after is None else stop_after, workers + 1) < 1:
        raise UsageError(
            "`validation_samples=`, `save_every=` and `stop_after=` must be at least 1 and `workers=` at least 0, "
            f"got {validation_samples}, {save_every}, {stop_after} and {workers}."
        )
    run_directory = RunDirectory(Path(folder), [] if plan.model is None else [Path(plan.model)])
    with (
        join_process_group(device) as group,
        torch.random.fork_rng([group.device] if group.device.type == "cuda" else []),
    ):
        is_rank_zero = group.rank == 0
        progress = progress if is_rank_zero else None
        torch.manual_seed(plan.seed)
        model, objective = _create_model(plan), Objective(plan).to(group.device)
        create_dataset = partial(DegradedClips, frames=plan.frames, crop=plan.crop, progress=progress)
        samples = create_dataset(data, plan.degradation, seed=plan.seed, length=plan.steps * plan.batch * group.size)
        held_out = None
        if validation is not None:
            # A repeated frame has no flicker with any model, so it would bias the metrics.
            held_out = create_dataset(
                validation, replace(plan.degradation, drop=0, repeat=0), length=validation_samples
            )
            _require_disjoint_clips(held_out, samples)
        if is_rank_zero and (skipped_clips := samples.left_out + (held_out.left_out if held_out else [])):
            warn(f"skipped clips smaller than `crop=` or with no {plan.frames}-frame shot: {', '.join(skipped_clips)}")

        log = TrainingLog(settings=_collect_settings(plan, model, samples, group))
        if changes := describe_differences(group.broadcast_value(log.settings), log.settings):
            raise UsageError(f"The settings of rank {group.rank} differ from those of rank 0: {changes}.")
        optimizer = torch.optim.AdamW(model.to(group.device).train().parameters(), betas=(0.9, 0.99))
        if checkpoint := group.broadcast_value(run_directory.read_checkpoint(log.settings) if is_rank_zero else None):
            model.load_state_dict(checkpoint["model"])
            optimizer.load_state_dict(checkpoint["optimizer"])
            log = TrainingLog.model_validate_json(checkpoint["log"])
        parallel_model = group.wrap_model(model)

        def save_checkpoint(step: int, losses: list[dict[str, float]]) -> None:
            losses = [step_losses for rank_losses in group.gather_values(losses) for step_losses in rank_losses]
            means = {name: fmean(step_losses[name] for step_losses in losses) for name in (losses[0] if losses else ())}
            log.entries.append(LogEntry(step=step, losses=means))
            try:
                log.entries[-1].metrics = evaluate_model(model, held_out, group, warn) if held_out else {}
            finally:  # Save the completed steps even if validation raises.
                if is_rank_zero:
                    run_directory.save(model, optimizer, log)
            if is_rank_zero:
                report(log.entries[-1])

        if not log.entries:
            save_checkpoint(0, [])
        elif is_rank_zero:
            warn(f"resuming the run in {folder} at step {log.entries[-1].step} of {plan.steps}")
            run_directory.save(model, optimizer, log)
        completed_steps = log.entries[-1].step
        steps = range(completed_steps, min(plan.steps, completed_steps + (stop_after or plan.steps)))
        stage, losses = StageProgress(progress, "Training", len(steps)), []
        for step, batch in zip(steps, _iter_batches(samples, steps, plan, group, workers), strict=True):
            losses.append(_run_step(step, batch, parallel_model, objective, optimizer, plan, group))
            if (step + 1) % save_every == 0 or step == steps[-1]:
                save_checkpoint(step + 1, losses)
                losses = []
            stage.advance()
        # Under Gloo, freeing the DistributedDataParallel wrapper after the process group is destroyed can deadlock.
        del parallel_model
    return log


def _create_model(plan: Plan) -> Restorer:
    scale = plan.degradation.scale
    network = {name: value for name in ARCHITECTURE_FIELDS if (value := getattr(plan, name)) is not None}
    model = TemporalRestorer(scale=scale, **network) if plan.model is None else load_model(plan.model)
    if model.scale != scale:
        raise UsageError(f"{plan.model} has scale {model.scale}, but `scale=` is {scale}. Pass `scale={model.scale}`.")
    return Retrofit(model, plan.retrofit) if plan.retrofit else model


def _require_disjoint_clips(held_out: DegradedClips, samples: DegradedClips) -> None:
    training_hashes = {clip.content_hash for clip in samples.clips.values()}
    if duplicates := [name for name, clip in held_out.clips.items() if clip.content_hash in training_hashes]:
        raise UsageError(
            f"`validation=` must be disjoint from the training clips, but both have: {', '.join(duplicates)}."
        )


def _collect_settings(plan: Plan, model: Restorer, samples: DegradedClips, group: ProcessGroup) -> dict[str, Any]:
    """Return the settings that must match on resumption. Files are identified by content hash, so they may move."""
    settings = asdict(plan) | asdict(plan.degradation) | {"processes": group.size, "architecture": model.architecture}
    for redundant_key in ("degradation", *ARCHITECTURE_FIELDS):
        del settings[redundant_key]
    if plan.model is not None:
        with Path(plan.model).open("rb") as file:
            settings["model"] = hashlib.file_digest(file, "sha256").hexdigest()[:16]
    clips = "".join(clip.compute_fingerprint() for clip in samples.clips.values())
    return json.loads(json.dumps(settings | {"data": hashlib.sha256(clips.encode()).hexdigest()[:16]}))


def _iter_batches(
    samples: DegradedClips, steps: range, plan: Plan, group: ProcessGroup, workers: int
) -> Iterator[Batch]:
    samples_per_step = plan.batch * group.size
    indices = range(steps.start * samples_per_step + group.rank, steps.stop * samples_per_step, group.size)
    loader = DataLoader(
        samples,
        plan.batch,
        sampler=indices,
        collate_fn=partial(create_batch, with_motion=plan.temporal_weight > 0),
        num_workers=workers,
        multiprocessing_context="spawn" if workers else None,  # fork would copy locks held by decoder threads.
        pin_memory=group.device.type == "cuda",
    )
    return iter(loader)


def _run_step(
    step: int,
    batch: Batch,
    model: nn.Module,
    objective: Objective,
    optimizer: torch.optim.Optimizer,
    plan: Plan,
    group: ProcessGroup,
) -> dict[str, float]:
    torch.manual_seed(int(np.random.default_rng([plan.seed, step, group.rank]).integers(2**63)))
    fraction = (step + 0.5) / plan.steps
    optimizer.param_groups[0]["lr"] = (
        plan.learning_rate * min(1, fraction / _WARM_UP_FRACTION) * (1 + cos(pi * fraction)) / 2
    )
    degraded, *targets = (tensor.to(group.device, non_blocking=True) for tensor in (*batch[:2], *batch.motion))
    with torch.autocast(group.device.type, torch.bfloat16, enabled=plan.precision == "bfloat16"):
        terms = objective(model(degraded), *targets)
    optimizer.zero_grad()
    torch.stack(list(terms.values())).sum().backward()
    if not nn.utils.clip_grad_norm_(model.parameters(), _MAX_GRADIENT_NORM).isfinite():
        raise UsageError(f"Training diverged at step {step + 1}. The last checkpoint is kept. Lower `learning_rate=`.")
    optimizer.step()
    return {name: term.item() for name, term in terms.items()}
