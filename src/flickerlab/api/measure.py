"""Metrics with no verdict."""

from collections.abc import Iterable
from typing import Any

from flickerlab.config import Config, parse_metric_names
from flickerlab.errors import UsageError
from flickerlab.pipeline.run import Run, find_metrics, open_inputs
from flickerlab.results.result import Result
from flickerlab.video.read import ClipSource


def measure(
    output: ClipSource,
    reference: ClipSource | None = None,
    source: ClipSource | None = None,
    *,
    metrics: str | Iterable[str],
    **options: Any,
) -> Result:
    """Compute metrics, with no verdict.

    Args:
        output: A clip, as for `check`; so are `reference`, `source` and `options`.
        metrics: Names, such as `["wlpips", "lpips@vgg"]` or `"psnr,ssim"`.

    Returns:
        The result, whose `metrics` has each name as it was spelled.

    Raises:
        FlickerlabError: An argument is invalid, a clip cannot be read or aligned, or weights are missing.

    >>> round(flickerlab.measure(clip ^ 1, reference=clip, metrics="psnr").metrics["psnr"].value, 2)
    48.13
    """
    config = Config(**options)
    inputs = open_inputs(output, reference, source, config)
    if not (requested := find_metrics(parse_metric_names(metrics), inputs)):
        raise UsageError("`metrics=` must name at least one metric. `flickerlab metrics` lists them.")
    with Run(inputs, requested, config) as run:
        evaluator = run.make_evaluator(requested)
        return run.build_result(evaluator, requested, evaluator.measure_clip(), evaluator.measure_shots())
