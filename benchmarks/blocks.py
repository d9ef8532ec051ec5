"""Train the alignment and propagation blocks on small tasks and report their errors: python -m benchmarks.blocks"""

from functools import cache
from itertools import count

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from flickerlab.restore.flow import Flows, flows_of
from flickerlab.restore.models.network import ALIGNMENTS, TemporalRestorer
from tests import footage

SHIFT_PIXELS = (2, -1)
NOISE_SIGMA = 0.1


def train_model(model, compute_loss, steps, learning_rate):
    optimizer = torch.optim.Adam(model.parameters(), learning_rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for step in range(steps):
        optimizer.zero_grad()
        compute_loss(step).backward()
        optimizer.step()
        schedule.step()


def measure_shift_errors(name, steps=60):
    """Train alignment `name`, between two 1x1 convolutions, to undo a translation by SHIFT_PIXELS.

    Returns its RMS error on held-out textures before and after training, as fractions of the unaligned error.
    "flow" receives the estimated flow, "deformable" half of it (it must learn the residual), and "attention" none.
    """
    torch.manual_seed(0)
    encode, align, decode = model = nn.ModuleList([nn.Conv2d(3, 8, 1), ALIGNMENTS[name](8), nn.Conv2d(8, 3, 1)])
    textures = torch.cat([footage.to_tensor(footage.make_scene(1, (48, 48), seed=seed)) for seed in range(10)])
    x, y = SHIFT_PIXELS
    pairs = torch.stack([textures[..., 8:32, 8:32], textures[..., 8 - y : 32 - y, 8 - x : 32 - x]], dim=1)
    flows = flows_of(pairs).forward[:, 0] * {"flow": 1, "deformable": 0.5, "attention": 0}[name]
    target, shifted = (8 * (pairs - 0.5)).unbind(1)

    def compute_error(indices, aligned=True):
        prediction = (
            decode(align(encode(shifted[indices]), encode(target[indices]), flows[indices]))
            if aligned
            else shifted[indices]
        )
        return (prediction - target[indices])[..., 3:-3, 3:-3].square().mean()

    def compute_relative_error():
        return (compute_error([8, 9]) / compute_error([8, 9], aligned=False)).sqrt().item()

    before = compute_relative_error()
    train_model(model, lambda step: compute_error([step % 8]), steps, 0.03)
    return before, compute_relative_error()


def _make_pan_clip(seed, side):
    """Pan over texture as fine as the noise, because a smooth image can be denoised from a single frame."""
    rng = np.random.default_rng(seed)
    (texture,) = footage.add_noise(footage.make_scene(1, (2 * side, 2 * side), seed=seed), NOISE_SIGMA, seed)
    corners = side // 2 + np.arange(5)[:, None] * rng.integers(-2, 3, 2)
    return np.stack([texture[y : y + side, x : x + side] for y, x in corners])


@cache
def make_noisy_clips(names, side):
    """Return `(clean, noisy, flows of noisy)` for 5-frame clips. `names` is a range of seeds, or real clip names."""
    if isinstance(names, range):
        clips = [_make_pan_clip(seed, side) for seed in names]
    else:
        excerpts = [footage.load_excerpt(name, frame_count=5, width=320) for name in names]
        corners = [(y, x) for y in range(0, 176 - side, side) for x in range(0, 320 - side, side)]
        clips = [clip[:, y : y + side, x : x + side] for y, x in corners for clip in excerpts]
    clean = torch.stack([footage.to_tensor(clip) for clip in clips])
    noisy = (clean + NOISE_SIGMA * torch.randn(clean.shape, generator=torch.Generator().manual_seed(len(clips)))).clamp(
        0, 1
    )
    return clean, noisy, flows_of(noisy)


def count_parameters(model):
    return sum(parameter.numel() for parameter in model.parameters())


def make_denoiser(propagation, alignment="flow", channels=8, seed=0):
    torch.manual_seed(seed)
    return TemporalRestorer(scale=1, propagation=propagation, alignment=alignment, channels=channels, blocks=1)


def make_per_frame_baseline(model, seed=0):
    """Return the per-frame model with the fewest channels that has at least as many parameters as `model`."""
    baselines = (make_denoiser("none", channels=channels, seed=seed) for channels in count(1))
    return next(baseline for baseline in baselines if count_parameters(baseline) >= count_parameters(model))


def measure_denoising_psnr(model, steps, training_clips=range(8), test_clips=range(100, 103), side=32):
    clean, noisy, flows = make_noisy_clips(training_clips, side)

    def compute_loss(step):
        clip = [step % len(clean)]
        return functional.mse_loss(model.restore(noisy[clip], Flows(*(flow[clip] for flow in flows))), clean[clip])

    train_model(model, compute_loss, steps, 0.005)
    truth, test_input, _ = make_noisy_clips(test_clips, side)
    with torch.no_grad():
        return -10 * functional.mse_loss(model.eval()(test_input), truth).log10().item()


def main():
    torch.set_num_threads(1)
    for name in ALIGNMENTS:
        print(
            "{}: relative shift error {:.2f} before training, {:.2f} after".format(
                name, *measure_shift_errors(name, 150)
            )
        )
    task = {"steps": 600, "training_clips": ("dog", "street"), "test_clips": ("blackswan", "walk")}
    for propagation in ("window", "recurrent", "bidirectional"):
        model = make_denoiser(propagation)
        for candidate in (model, make_per_frame_baseline(model)):
            name = propagation if candidate is model else "  per frame"
            print(
                f"{name}, {count_parameters(candidate)} parameters: {measure_denoising_psnr(candidate, **task):.2f} dB",
                flush=True,
            )


if __name__ == "__main__":
    main()
