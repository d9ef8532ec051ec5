"""Training of the head on frozen features, and optionally of the head and the deformable-window blocks end to end."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, inf, isnan
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint as run_with_recomputation

from flickerlab.errors import UsageError
from flickerlab.networks.device import lock_device
from flickerlab.opinion.agreement import compute_agreement
from flickerlab.opinion.tig.checkpoint import Checkpoint
from flickerlab.opinion.tig.coarse import TOKEN_SHAPE, CoarseBranch
from flickerlab.opinion.tig.features import Features
from flickerlab.opinion.tig.frames import FEATURE_WIDTHS
from flickerlab.opinion.tig.model import BestEpoch, Model, ModelCard
from flickerlab.ops.image import Pixels
from flickerlab.pipeline.cache import make_key
from flickerlab.progress import ProgressCallback, StageProgress

_WEIGHT_DECAY = 1e-6
_LR_DECAY_FACTOR, _LR_DECAY_EPOCHS = 0.8, 10
_FRAMES_PER_CHUNK = 4
_TARGET_STDS = {"fine": 0.1, "coarse": 0.1, "magnitudes": 10.0}
"""Standard deviation per group after scaling. At equal scale, 5,632 content features would dominate 6 magnitudes."""


@dataclass(frozen=True)
class TrainingExample:
    features: Features
    mos: float


def initialize_model(card: ModelCard, training: Sequence[TrainingExample]) -> Model:
    """Return a model with seeded weights, whose input standardisation is fitted to `training`."""
    with torch.random.fork_rng(devices=[]):
        _seed_generator(card.schedule.seed)
        model = Model(card)
    count, total, squares = 0, torch.tensor(0.0), torch.tensor(0.0)
    for example in training:
        frames = model.concatenate_features(example.features).double()
        count, total, squares = count + len(frames), total + frames.sum(dim=0), squares + frames.square().sum(dim=0)
    variance = (squares / count - (total / count).square()).clamp(min=0)
    model.head.centre.copy_(total / count)
    scales = []
    for group, group_variance in zip(
        model.inputs, variance.split([FEATURE_WIDTHS[group] for group in model.inputs]), strict=True
    ):
        # The variance floor bounds the gain of channels that are rarely active in the training set.
        scales.append((group_variance + 0.1 * group_variance.mean() + 1e-4).sqrt() / _TARGET_STDS[group])
    model.head.spread.copy_(torch.cat(scales))
    return model


@dataclass
class Trainer:
    model: Model
    training: Sequence[TrainingExample]
    validation: Sequence[TrainingExample]
    swin: CoarseBranch | None = None
    """The coarse branch for end-to-end training; None trains only the head."""

    def fit_model(self, checkpoint_path: Path, progress: ProgressCallback | None) -> BestEpoch:
        """Train, then restore the best epoch. Each step is seeded, so resuming from `checkpoint_path` is exact."""
        schedule, end_to_end = self.model.card.schedule, self.swin is not None
        trainable = self.model if end_to_end else self.model.head
        optimiser = torch.optim.Adam(
            trainable.parameters(), weight_decay=_WEIGHT_DECAY, fused=self._is_on_cpu() or None
        )
        state = Checkpoint(checkpoint_path, trainable, optimiser)
        state.restore_state()
        batch_count = ceil(len(self.training) / schedule.batch)
        total_steps = batch_count * (schedule.end_to_end if end_to_end else schedule.epochs)
        name = "Training end to end" if end_to_end else "Training"
        stage = StageProgress(progress, f"{name}, resumed" if state.steps else name, total_steps - state.steps)
        while state.steps < total_steps:
            epoch, batch = divmod(state.steps, batch_count)
            order = np.random.default_rng([schedule.seed, end_to_end, epoch]).permutation(len(self.training))
            optimiser.param_groups[0]["lr"] = schedule.learning_rate * _LR_DECAY_FACTOR ** (epoch // _LR_DECAY_EPOCHS)
            optimiser.zero_grad()
            with torch.random.fork_rng(devices=[]), torch.enable_grad():
                _seed_generator(schedule.seed, end_to_end, state.steps)
                self.compute_loss(
                    [self.training[index] for index in np.array_split(order, batch_count)[batch]]
                ).backward()
            optimiser.step()
            state.steps += 1
            if batch == batch_count - 1 and _get_selection_key(
                choice := self._validate_epoch(epoch + 1)
            ) > _get_selection_key(state.choice):
                state.choice, state.best = (
                    choice,
                    {key: tensor.clone() for key, tensor in trainable.state_dict().items()},
                )
            state.save_if_due()
            stage.advance()
        if schedule.end_to_end and not end_to_end:
            state.save()
        trainable.load_state_dict(state.best)
        assert state.choice
        return state.choice

    def compute_loss(self, batch: Sequence[TrainingExample]) -> Tensor:
        card = self.model.train().card
        scores = self._predict_batch(batch)
        targets = torch.tensor([(example.mos - card.mos_mean) / card.mos_deviation for example in batch])
        plcc = functional.cosine_similarity(scores - scores.mean(), targets - targets.mean(), dim=0, eps=1e-4)
        return functional.l1_loss(scores, targets) + card.schedule.correlation * (1 - plcc)

    def _is_on_cpu(self) -> bool:
        return self.swin is None or self.swin.device.type == "cpu"

    def _predict_batch(self, batch: Sequence[TrainingExample]) -> Tensor:
        frames = [
            self.model.concatenate_features(example.features, self._compute_coarse_features(example.features))
            for example in batch
        ]
        scores = self.model.head(frames, [self.model.assign_segments(example.features) for example in batch])
        if not scores.isfinite().all():
            raise UsageError("Training diverged: the scores are not finite. Reduce `learning_rate=`.")
        return scores

    def _compute_coarse_features(self, features: Features) -> Tensor | None:
        """Return (T, 1536) coarse features, or None when training only the head.

        Gradient checkpointing in chunks of `_FRAMES_PER_CHUNK` keeps activation memory independent of the frame count.
        """
        if not (swin := self.swin) or not (blocks := self.model.deformable):
            return None

        def compute_chunk(tokens: Pixels) -> Tensor:
            with lock_device(swin.device):
                return swin.compute_deformable_features(
                    blocks, torch.tensor(tokens, device=swin.device).view(-1, *TOKEN_SHAPE)
                ).cpu()

        chunks = np.array_split(features["tokens"], ceil(len(features["tokens"]) / _FRAMES_PER_CHUNK))
        return torch.cat([run_with_recomputation(compute_chunk, chunk, use_reentrant=False) for chunk in chunks])

    @torch.no_grad()
    def _validate_epoch(self, epoch: int) -> BestEpoch:
        card = self.model.eval().card
        size = card.schedule.batch
        scores = torch.cat(
            [
                self._predict_batch(self.validation[start : start + size])
                for start in range(0, len(self.validation), size)
            ]
        )
        statistics = compute_agreement(
            [example.mos for example in self.validation], card.mos_mean + card.mos_deviation * scores.numpy()
        )
        return BestEpoch(epoch=epoch, srcc=None if isnan(statistics.srcc) else statistics.srcc, rmse=statistics.rmse)


def _get_selection_key(choice: BestEpoch | None) -> tuple[float, float]:
    """Return the sort key (SRCC, -RMSE). RMSE breaks the SRCC ties that are common in small validation sets."""
    return (-inf if choice.srcc is None else choice.srcc, -choice.rmse) if choice else (-inf, -inf)


def _seed_generator(*parts: int) -> None:
    torch.default_generator.manual_seed(int.from_bytes(make_key(*parts)[:7]))
