"""A direct torchvision implementation of TIG-SVQA's features: the speed baseline and the test oracle."""

import functools

import cv2
import numpy as np
import torch
from torch.nn import functional
from torchvision.transforms.functional import normalize

from flickerlab.opinion.tig.backbones import load_resnet, load_swin


@functools.cache
def load_networks():
    resnet, swin = load_resnet(), load_swin()
    return torch.nn.Sequential(*list(resnet.children())[:-2]), torch.nn.Sequential(swin.features, swin.norm)


def estimate_flow(first, second):
    greys = [cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) for image in (first, second)]
    return torch.from_numpy(cv2.calcOpticalFlowFarneback(*greys, None, 0.5, 3, 15, 3, 5, 1.2, 0))


def apply_low_pass(image, margin=16):
    padded = functional.pad(image[None], [margin] * 4, mode="reflect")[0]
    squared = torch.fft.fftfreq(padded.shape[0])[:, None] ** 2 + torch.fft.rfftfreq(padded.shape[1]) ** 2
    filtered = torch.fft.irfft2(torch.fft.rfft2(padded) * torch.exp(-squared / (2 * 0.05**2)), padded.shape)
    return filtered[margin:-margin, margin:-margin]


def apply_highlight(frame, component):
    return frame * (1 + (component - component.min()) / max(component.max() - component.min(), 0.1))[..., None]


def make_batch(images):
    return normalize(torch.stack(images).permute(0, 3, 1, 2), [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]).contiguous()


def extract_crops(image):
    height, width = image.shape[:2]
    if height * width <= 5 * 224**2:
        return [image]
    centres = [(height * y // 4, width * x // 4) for y, x in ((2, 2), (1, 1), (1, 3), (3, 1), (3, 3))]
    return [image[y - 112 : y + 112, x - 112 : x + 112] for y, x in centres]


def pool_mean_and_std(positions):
    return torch.cat([positions.mean(0), positions.std(0, correction=0)])


@torch.no_grad()
def extract_features(output, reference, highlight=True):
    """Return T - 1 rows per feature group from two (T, H, W, 3) clips in [0, 255]."""
    resnet, swin = load_networks()
    unrounded_output, (output, reference) = output, (np.rint(clip).astype(np.uint8) for clip in (output, reference))
    feature_rows = {"fine": [], "coarse": [], "complexity": [], "magnitudes": []}
    for t in range(1, len(output)):
        difference = estimate_flow(output[t - 1], output[t]) - estimate_flow(reference[t - 1], reference[t])
        lengths = difference.norm(dim=-1)
        angles = torch.atan2(difference[..., 1], difference[..., 0])[lengths > 0.001] % (2 * np.pi)
        fractions = torch.histc(angles, 30, 0, 2 * np.pi) / max(1, len(angles))
        feature_rows["complexity"].append((lengths.std(correction=0) + fractions.std(correction=0))[None] / 2)
        smooth = apply_low_pass(lengths)
        sizes = [np.log(part.abs().mean().item() + 0.001) for part in (lengths - smooth, smooth)]
        output_change, reference_change = (clip[t].astype(np.float32) - clip[t - 1] for clip in (output, reference))
        for change in (output_change - reference_change, reference_change):
            blurred = cv2.GaussianBlur(change, (0, 0), 10 / np.pi)
            sizes += [np.log(np.abs(part).mean() + 0.1) for part in (change - blurred, blurred)]
        feature_rows["magnitudes"].append(torch.tensor(sizes))
        fine = coarse = frame = torch.tensor(unrounded_output[t]) / 255
        if highlight:
            fine, coarse = apply_highlight(frame, (lengths - smooth).abs()), apply_highlight(frame, smooth)
        feature_rows["fine"].append(
            pool_mean_and_std(resnet(make_batch(extract_crops(fine))).permute(0, 2, 3, 1).flatten(0, 2))
        )
        interpolation = cv2.INTER_AREA if lengths.numel() > 224**2 else cv2.INTER_CUBIC
        small = torch.from_numpy(cv2.resize(coarse.numpy(), (224, 224), interpolation=interpolation))
        feature_rows["coarse"].append(pool_mean_and_std(swin(make_batch([small])).flatten(0, 2)))
    return {part: torch.stack(rows).numpy() for part, rows in feature_rows.items()}
