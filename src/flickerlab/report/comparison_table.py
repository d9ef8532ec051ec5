"""The headings, cells and captions that all formats of a comparison share."""

from dataclasses import dataclass
from math import floor, inf, isfinite, log10

from flickerlab.report.formatting import format_count
from flickerlab.results.comparison import Column, Comparison, Method

INFINITY = "∞"
_MAX_DECIMALS = 6
_LABELS = {"tof": "tOF", "tlp": "tLP", "ewarp": "Ewarp", "wlpips_added": "Added wLPIPS", "wlpips": "wLPIPS"}
_LABELS |= {name.lower(): name for name in ("PSNR", "SSIM", "LPIPS", "FVD", "VMAF", "Detail")}
_MARKS = {"blurrier": ("†", "steadier only because it is blurrier"), "faulty": ("‡", "failed a sanity check")}


@dataclass(frozen=True)
class Cell:
    value: str
    margin: str
    """The half-width of the 95% interval, or empty."""
    best: bool


@dataclass(frozen=True)
class TableRow:
    method: Method
    standing: str
    mark: str
    cells: list[Cell]


def format_label(column: Column) -> str:
    name, _, protocol = column.name.lower().partition("@")
    return _LABELS.get(name, name) + (f" ({protocol})" if protocol else "")


def format_heading(column: Column) -> str:
    return f"{format_label(column)} {'↑' if column.higher_is_better else '↓'}"


def build_rows(comparison: Comparison, clip: str | None = None) -> list[TableRow]:
    """Return one row per method: its scores on `clip`, or its means if `clip` is None."""
    columns = [_build_cells(comparison, column, clip) for column in comparison.columns]
    standings = (comparison.outcome.standings.get(method.name, "baseline") for method in comparison.methods)
    return [
        TableRow(method, standing, _MARKS[standing][0] if standing in _MARKS else "", list(cells))
        for method, standing, *cells in zip(comparison.methods, standings, *columns, strict=True)
    ]


def _build_cells(comparison: Comparison, column: Column, clip: str | None) -> list[Cell]:
    measurements = {m.name: (m.clips[clip] if clip else m).metrics.get(column.name) for m in comparison.methods}
    values = {
        name: measurement.value
        for name, measurement in measurements.items()
        if measurement and measurement.value is not None
    }
    standings = comparison.outcome.standings
    max_magnitude = max(
        (abs(value) for name, value in values.items() if name in standings and isfinite(value)), default=0
    )
    digits = 3 if max_magnitude < 0.1 else 4  # Significant digits.
    decimals = min(max(digits - 1 - floor(log10(max_magnitude or 1)), 0), _MAX_DECIMALS)
    rounded = {name: round(value, decimals) for name, value in values.items()}
    eligible = {name: value for name, value in rounded.items() if standings.get(name, "faulty") != "faulty"}
    best = (max if column.higher_is_better else min)(eligible.values()) if len(eligible) > 1 else None

    def format_value(value: float | None) -> str:
        return "n/a" if value is None else INFINITY if value == inf else f"{value:z.{decimals}f}"

    cells = []
    for name, measurement in measurements.items():
        half_width = (
            (measurement.interval[1] - measurement.interval[0]) / 2
            if measurement and measurement.interval and not clip
            else 0
        )
        cells.append(
            Cell(
                format_value(values.get(name)),
                format_value(half_width) if half_width else "",
                name in eligible and eligible[name] == best,
            )
        )
    return cells


def format_caption(comparison: Comparison) -> str:
    clips = comparison.clips
    if len(clips) == 1:
        sentences = [f"Scores on one clip, {clips[0]}, so there is no interval over clips."]
    else:
        sentences = [f"Means over {format_count(len(clips), 'clip')}, with 95% t intervals over clips."]
    if any(column.name.lower() == "fvd" for column in comparison.columns):
        sentences.append("FVD is one distance between the two sets, with its own interval.")
    if any(cell.best for row in build_rows(comparison) for cell in row.cells):
        sentences.append("The best candidate in each column is in bold.")
    present = comparison.outcome.standings.values()
    sentences += [f"{mark} Cannot win: {reason}." for standing, (mark, reason) in _MARKS.items() if standing in present]
    return " ".join(sentences)


def format_methods_paragraph(comparison: Comparison) -> str:
    protocol, noise_floor = comparison.protocol, comparison.outcome.noise_floor
    anchor = "ground truth" if protocol["anchor"] == "reference" else "low-quality input"
    sampling = protocol["sampling"]
    sample = (
        "on every pixel" if sampling == "exhaustive" else f"on a stratified sample of tiles (seed {sampling['seed']})"
    )
    frames = sum(stop - start for start, stop in (s.protocol["frames"] for s in comparison.methods[-1].clips.values()))
    descriptions = (
        f"{format_label(column)}, {column.summary.replace('anchor', anchor)}" for column in comparison.columns
    )
    sentences = [
        f"We evaluated every method with flickerlab {comparison.provenance['flickerlab']} on "
        f"{format_count(len(comparison.clips), 'clip')} ({format_count(frames, 'frame')}), against the {anchor}.",
        f"We report {'; '.join(descriptions)}.",
        f"PSNR and SSIM leave out {protocol['crop_border']} pixels at each edge." if protocol["crop_border"] else "",
        "Only the frames that match were scored." if protocol["align"] else "",
        f"wLPIPS is the LPIPS-VGG distance between neighbouring frames, aligned by {protocol['flow']['name'].upper()} "
        f"flow from the {anchor} and measured {sample}, leaving out occlusions and cuts. Added wLPIPS subtracts the "
        f"same distance on the {'denoised input' if protocol['anchor'] == 'source' else anchor}.",
        "Every clip counts equally, and intervals are 95% t intervals over clips." * (len(comparison.clips) > 1),
        _describe_bicubic(protocol["bicubic"]["scale"]) if "bicubic" in protocol else "",
        "Methods are ranked by added wLPIPS. Those within "
        + ("the sampling uncertainty" if noise_floor is None else f"the noise floor ({noise_floor:g})")
        + f" of the steadiest tie{', and PSNR decides' * (protocol['anchor'] == 'reference')}.",
        "A method cannot win if it is frozen, blank or badly blurred, or if a sharper method, blurred to the same "
        "detail, is about as steady.",
    ]
    return " ".join(filter(None, sentences))


def _describe_bicubic(scale: float | None) -> str:
    subject = "the input" if scale is None else f"the ground truth, first shrunk {scale:g} times with antialiasing,"
    return f"The bicubic baseline enlarges {subject} with Keys' kernel (a = -0.5), rounded to 8 bits."
