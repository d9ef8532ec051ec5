"""Writes a result as a report, with images from the measured clips."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from flickerlab.api.evidence.extract import render_visualizations
from flickerlab.errors import InputError, UsageError, translate_to_flags
from flickerlab.metrics.registry import METRICS
from flickerlab.outputs import validate_outputs
from flickerlab.progress import ProgressCallback
from flickerlab.report.files import PAGE_FILE_NAME, RESULT_FILE_NAME, list_report_outputs, write_exports, write_page
from flickerlab.report.visualization import VisualizationSet
from flickerlab.results.result import InputInfo, Result
from flickerlab.video.clip import Clip
from flickerlab.video.color import MATRIX_KEYWORDS, RANGE_KEYWORDS, TRANSFER_KEYWORDS
from flickerlab.video.read import STANDARD_INPUT, ClipSource, open_clip


@dataclass(frozen=True)
class WrittenReport:
    page: Path
    missing_images_reason: str | None


def write_report(
    result: Result | str | os.PathLike[str],
    folder: str | os.PathLike[str],
    output: ClipSource | None = None,
    reference: ClipSource | None = None,
    source: ClipSource | None = None,
    *,
    streams: Mapping[str, int | None] | None = None,
    overwrite: bool = False,
    progress: ProgressCallback | None = None,
) -> WrittenReport:
    """Write index.html, result.json, events.csv, markers.edl, junit.xml and summary.md.

    Clips are reopened by the names recorded in `result`. If one is missing or has changed, all files are still written,
    and the page states why it has no images.

    Args:
        result: A `Result`, or the path of a saved one.
        folder: The output directory, which is created if necessary.
        output: The measured output, if it has moved or was an array: a path, (T, H, W, 3) array or (T, 3, H, W) tensor.
        reference: Likewise, the reference.
        source: Likewise, the source.
        streams: The video stream index by role, for each role whose stream was selected in the measurement.
        overwrite: Replace files that flickerlab did not write. Inputs are never replaced.
        progress: Called with `(stage_name, completed, total)`.

    Returns:
        An object with `page`, the path of index.html, and `missing_images_reason`, None if the page has images.

    Raises:
        UsageError: `result` has no input with the role of a passed clip, or an output file cannot be replaced.
        InputError: The saved result is unreadable.
        WriteError: A write failed.

    Example:
        >>> result = flickerlab.measure(clip, reference=clip, metrics="psnr")
        >>> flickerlab.write_report(result, "report", output=clip, reference=clip).page.as_posix()
        'report/index.html'
    """
    folder = Path(folder)
    clips = {"output": output, "reference": reference, "source": source}
    files = list_report_outputs(folder)
    input_paths = [Path(clip) for clip in clips.values() if isinstance(clip, str | os.PathLike)]
    if not isinstance(result, Result):
        result_path, result = Path(result), Result.load(result)
        files = [
            file
            for file in files
            if not (file.path.name == RESULT_FILE_NAME and file.path.resolve() == result_path.resolve())
        ]
        input_paths.append(result_path)
    if unexpected_roles := [role for role, clip in clips.items() if clip is not None and role not in result.inputs]:
        raise UsageError(
            f"`{unexpected_roles[0]}=` was passed, but the result was measured with no {unexpected_roles[0]}. "
            "Omit it, or check the clip again."
        )
    input_paths += [Path(info.name) for info in result.inputs.values() if info.kind != "array"]
    validate_outputs(files, input_paths, overwrite=overwrite)
    write_exports(result, files)

    def open_role(role: str) -> Clip:
        return _reopen_clip(role, result.inputs[role], clips[role], (streams or {}).get(role))

    anchor = result.protocol["anchor"]
    try:
        visualization_set = VisualizationSet(
            render_visualizations(result, open_role("output"), open_role(anchor) if anchor else None, progress)
        )
    except InputError as error:
        visualization_set = VisualizationSet(missing_reason=translate_to_flags(str(error)))
    descriptions = {name: METRICS[name.lower()].summary for name in result.metrics if name.lower() in METRICS}
    write_page(result, folder, descriptions, visualization_set)
    return WrittenReport(folder / PAGE_FILE_NAME, visualization_set.missing_reason)


def _reopen_clip(role: str, recorded: InputInfo, replacement: ClipSource | None, stream: int | None) -> Clip:
    if replacement is None and recorded.kind == "array":
        raise InputError(f"The {role} was an array. Pass it to write_report as `{role}`.")
    remedy = f"Specify the path of the measured {role} with `flickerlab report --{role} CLIP`."
    if replacement is None and recorded.name == STANDARD_INPUT:
        raise InputError(f"The {role} was read from standard input. {remedy}")
    words = recorded.color.matrix, recorded.color.range, recorded.color.transfer
    color = ",".join(word for word in words if word in {*MATRIX_KEYWORDS, *RANGE_KEYWORDS, *TRANSFER_KEYWORDS})
    try:
        clip = open_clip(recorded.name if replacement is None else replacement, name=role, color=color, stream=stream)
    except InputError as error:
        raise InputError(f"{error} {remedy}") from error
    if clip.compute_fingerprint() != recorded.fingerprint:
        raise InputError(f"{clip.info.name} differs from the {role} that was measured. {remedy}")
    return clip
