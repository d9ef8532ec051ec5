"""PSNR and SSIM as BasicSR computes them: on RGB or on BT.601 Y, with a peak of 255, averaged over frames."""

from collections.abc import Callable
from math import inf, log10

import cv2
import numpy as np

from flickerlab.errors import UsageError
from flickerlab.features.batch import AlignedFrame
from flickerlab.features.extractor import SCALAR, FeatureExtractor, map_frames
from flickerlab.metrics.base import Metric, make_mean_pool
from flickerlab.ops.box import Box
from flickerlab.ops.image import Pixels, get_bounds

_TO_Y = np.array([[65.481, 128.553, 24.966, 16]]) / 255
_RADIUS_PIXELS, _SIGMA_PIXELS = 5, 1.5
_C1, _C2 = 0.01**2, 0.03**2
_BAND_PIXELS = 1 << 16

RegionReader = Callable[[Box], list[Pixels]]
"""Returns a box of the output and of the reference."""


def _compute_psnr(read: RegionReader, area: Box) -> float:
    error = count = 0.0
    for band in area.split_bands(_BAND_PIXELS):
        output, reference = read(band)
        error += cv2.norm(output, reference, cv2.NORM_L2SQR)
        count += output.size
    return 10 * log10(count / error) if error else inf


def _compute_ssim(read: RegionReader, area: Box) -> float:
    total = count = 0.0
    for band in area.expand_by(-_RADIUS_PIXELS).split_bands(2 * _BAND_PIXELS):
        output, reference = read(band.expand_by(_RADIUS_PIXELS))
        # Sums and differences keep float32 exact enough where the two are similar, and take four blurs instead of five.
        sums, differences = output + reference - 1, output - reference
        mean_sum, mean_difference, square_sum, square_difference = map(
            _blur_window, (sums, differences, sums * sums, differences * differences)
        )
        level, offset = np.square(mean_sum + 1) + 2 * _C1, np.square(mean_difference)
        sum_variance, difference_variance = square_sum - np.square(mean_sum) + 2 * _C2, square_difference - offset
        similarity = (
            (level - offset)
            * (sum_variance - difference_variance)
            / ((level + offset) * (sum_variance + difference_variance))
        )
        total += sum(cv2.sumElems(similarity))
        count += similarity.size
    return total / count


def _blur_window(pixels: Pixels) -> Pixels:
    blurred = np.asarray(cv2.GaussianBlur(pixels, (2 * _RADIUS_PIXELS + 1,) * 2, _SIGMA_PIXELS), np.float32)
    return blurred[_RADIUS_PIXELS:-_RADIUS_PIXELS, _RADIUS_PIXELS:-_RADIUS_PIXELS]


def _make_metric(name: str, summary: str, score: Callable[[RegionReader, Box], float]) -> Metric:
    def score_frame(frame: AlignedFrame) -> float:
        bounds, border = get_bounds(frame.compared[0]), frame.models.crop_border
        if min((area := bounds.expand_by(-border)).size) <= 2 * _RADIUS_PIXELS:
            raise UsageError(
                f"`crop_border=` leaves too little of a {bounds.width}x{bounds.height} frame, got {border}."
            )

        def read_region(box: Box) -> list[Pixels]:
            regions = [view.read_rgb(box) for view in frame.compared]
            return [np.asarray(cv2.transform(rgb, _TO_Y)) for rgb in regions] if name.endswith("@y") else regions

        return score(read_region, area)

    extractor = FeatureExtractor(name, map_frames(score_frame), SCALAR, "frame", runs_on_host=True)
    return Metric(name, summary, True, (extractor,), make_mean_pool(extractor), needs="reference", crops_border=True)


PSNR = _make_metric("psnr", "peak signal-to-noise ratio in dB on RGB, as in BasicSR", _compute_psnr)
PSNR_Y = _make_metric("psnr@y", "peak signal-to-noise ratio in dB on luma, as in BasicSR", _compute_psnr)
SSIM = _make_metric("ssim", "structural similarity on RGB, as in BasicSR", _compute_ssim)
SSIM_Y = _make_metric("ssim@y", "structural similarity on luma, as in BasicSR", _compute_ssim)
