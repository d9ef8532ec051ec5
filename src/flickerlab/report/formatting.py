"""Text formatting shared by the terminal summary and the report files."""

from math import ceil

from flickerlab.results.result import ASSUMED_FRAME_RATE, Check, Event, InputInfo, Measurement, Result

# Video editors start a timeline at timecode 01:00:00:00.
_TIMECODE_START_SECONDS = 3600
_MAX_TIMECODE_RATE, _HIGH_FRAME_RATE_BASE = 100, 60


def to_printable(text: str) -> str:
    """Escape non-printable characters other than newlines, since a file name may contain terminal escape sequences."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def to_printable_line(text: str) -> str:
    """Escape all non-printable characters, including newlines. The result has only characters that XML allows."""
    return to_printable(text).replace("\n", "\\n")


def format_headline(result: Result) -> str:
    anchor = result.protocol["anchor"]
    if result.review:
        return f"{result.review.decision.capitalize()}ed by a person, whose decision outranks the gate"
    return {
        None: "Metrics only, with no verdict",
        "pass": "Steady: no more flicker than the limits allow" + (f", compared with the {anchor}" if anchor else ""),
        "fail": "The output has a fault",
        "inconclusive": "No fault was found, but not everything could be judged",
    }[result.verdict]


def list_summary_checks(result: Result) -> list[Check]:
    """Return the review check, if any, then the failed checks, then the inconclusive checks."""
    checks = [
        check for check in result.checks or [] if check.name == "review" or check.status in ("fail", "inconclusive")
    ]
    return sorted(checks, key=lambda check: (check.name != "review", check.status != "fail"))


def format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def format_event_kind(kind: str) -> str:
    return kind.replace("_", " ").capitalize()


def format_event_box(event: Event) -> str:
    return "{2}x{3} at {0}, {1}".format(*event.box)


def get_output_frame_rate(result: Result) -> float:
    return result.inputs["output"].frame_rate or ASSUMED_FRAME_RATE


def get_event_seconds(event: Event, rate: float) -> tuple[float, float]:
    """Return the start and end, from time stamps where the result has them."""
    if event.start_seconds is None or event.end_seconds is None:
        return event.first_frame / rate, (event.last_frame + 1) / rate
    return event.start_seconds, event.end_seconds


def to_timecode_frame(seconds: float, rate: float) -> int:
    return round(seconds * _get_timecode_rate(rate))


def format_timecode(timecode_frame: int, rate: float) -> str:
    """Non-drop-frame: 23.976 counts 24 frames to the second, and 29.97 counts 30. Hours wrap at 24."""
    seconds, frames = divmod(timecode_frame, max(1, round(_get_timecode_rate(rate))))
    minutes, seconds = divmod(seconds + _TIMECODE_START_SECONDS, 60)
    return f"{minutes // 60 % 24:02}:{minutes % 60:02}:{seconds:02}:{frames:02}"


def format_event_timecode(event: Event, rate: float) -> str:
    return format_timecode(to_timecode_frame(get_event_seconds(event, rate)[0], rate), rate)


def _get_timecode_rate(rate: float) -> float:
    """The frames field has two digits, so a higher rate is divided by an integer: 120 counts as 60."""
    return rate if round(rate) <= _MAX_TIMECODE_RATE else rate / ceil(round(rate) / _HIGH_FRAME_RATE_BASE)


def format_measurement(measurement: Measurement) -> str:
    if measurement.value is None or not measurement.interval or not measurement.standard_error:
        return format_number(measurement.value)
    return f"{format_number(measurement.value)} ±{measurement.interval[1] - measurement.value:.3f}"


def format_number(value: float | None) -> str:
    if value is None:
        return "n/a"
    return f"{value:z.5f}" if 0 < abs(value) < 0.005 else f"{value:z.3f}"


def format_input_info(info: InputInfo) -> str:
    color = info.color
    details = [
        f"{info.width}x{info.height}",
        f"{info.frames} frames" if info.frames else "",
        f"{info.frame_rate:.4g} fps" if info.frame_rate else "",
        info.format,
        f"{info.bit_depth}-bit {color.matrix}, {color.range} range",
        f"{color.transfer} through {color.transform}" if color.transform else "",
    ]
    remarks = [*info.notes, *(f"guessed: {guess}" for guess in info.guessed)]
    return "\n".join([info.name, ", ".join(filter(None, details)), *remarks])
