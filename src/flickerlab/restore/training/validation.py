"""Evaluates a model during training on fixed held-out samples, with the metrics that `check` gates on."""

from collections.abc import Callable
from math import isfinite
from statistics import fmean

import torch

from flickerlab.api.measure import measure
from flickerlab.errors import PairingError
from flickerlab.restore.degradation.samples import DegradedClips
from flickerlab.restore.models.restorer import Restorer
from flickerlab.restore.training.process_group import ProcessGroup

METRICS = ("wlpips_added", "detail", "psnr")


def evaluate_model(
    model: Restorer, samples: DegradedClips, group: ProcessGroup, warn: Callable[[str], None]
) -> dict[str, float | None]:
    scores = []
    model.eval()
    for index in range(group.rank, len(samples), group.size):
        degraded, truth, _ = samples[index]
        with torch.no_grad():
            output = model(degraded[None].to(group.device))[0]
        try:
            result = measure(output, truth, metrics=METRICS, device=str(group.device), cache=False)
        except PairingError as error:
            warn(f"validation sample {index} was skipped: {error}")
        else:
            scores.append({name: result.metrics[name].value for name in METRICS})
    model.train()
    scores = [score for rank_scores in group.gather_values(scores) for score in rank_scores]
    finite_values = {
        name: [value for score in scores if (value := score[name]) is not None and isfinite(value)] for name in METRICS
    }
    return {name: fmean(values) if values else None for name, values in finite_values.items()}
