"""Every metric, by name."""

import difflib

from flickerlab.detectors.registry import DETECTORS
from flickerlab.errors import UsageError
from flickerlab.metrics import (
    black,
    classic,
    coverage,
    detail,
    ewarp,
    fidelity,
    flicker_index,
    fvd,
    invented,
    lpips,
    motion,
    tint,
    tlp,
    tof,
    vbench,
    vmaf,
    wlpips,
)
from flickerlab.metrics.base import Metric
from flickerlab.metrics.events import make_event_metric
from flickerlab.rules import Role

METRICS = {
    metric.name: metric
    for metric in (
        wlpips.WLPIPS_ADDED,
        wlpips.WLPIPS,
        wlpips.WLPIPS_FLOOR,
        wlpips.WLPIPS_ADDED_RAW,
        coverage.COVERAGE,
        detail.DETAIL,
        motion.MOTION,
        black.BLACK,
        motion.INBETWEEN,
        invented.INVENTED,
        tint.TINT,
        fidelity.PSNR,
        fidelity.PSNR_Y,
        fidelity.SSIM,
        fidelity.SSIM_Y,
        lpips.LPIPS_VGG,
        lpips.LPIPS_ALEX,
        tof.TOF,
        tof.TOF_TECOGAN,
        tof.TOF_STABLEVSR,
        tof.INCONSISTENCY,
        tlp.TLP,
        tlp.TLP_TECOGAN,
        tlp.TLP_STABLEVSR,
        ewarp.EWARP,
        ewarp.EWARP_LAI,
        ewarp.EWARP_EVALCRAFTER,
        flicker_index.FLICKER_INDEX,
        vbench.FLICKER_VBENCH,
        vmaf.VMAF,
        vmaf.VMAF_4K,
        vmaf.VMAF_NEG,
        vmaf.VMAF_TEMPORAL,
        fvd.FVD_PATCH,
        classic.WLPIPS_CLASSIC,
        *map(make_event_metric, DETECTORS),
    )
}
EXTRACTORS = {extractor.name: extractor for metric in METRICS.values() for extractor in metric.extractors}


def get_default_limits(role: Role, is_interpolated: bool) -> dict[str, float]:
    """Sanity checks come first, since their failure explains the others."""
    metrics = sorted(METRICS.values(), key=lambda metric: metric.rule.sanity_check is None)
    return {
        metric.name: metric.rule.default_limits[role]
        for metric in metrics
        if role in metric.rule.default_limits and (is_interpolated or not metric.rule.requires_interpolation)
    }


def list_default_metrics(role: Role) -> list[str]:
    """Return the names that `check` reports for any clip with this anchor."""
    limits = get_default_limits(role, is_interpolated=False)
    return [name for name, metric in METRICS.items() if name in limits or role in metric.rule.reported_with]


def find_metric(name: str) -> Metric:
    if metric := METRICS.get(name.lower()):
        return metric
    if name.lower() == "fvd":
        raise UsageError(fvd.NEEDS_SETS_MESSAGE)
    close = difflib.get_close_matches(name.lower(), METRICS, n=2)
    hint = f" Did you mean {' or '.join(close)}?" if close else ""
    raise UsageError(f"There is no metric named {name!r}.{hint} `flickerlab metrics` lists them.")
