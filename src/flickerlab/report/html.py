"""Renders a report as one self-contained HTML page."""

import hashlib
from base64 import b64encode
from collections.abc import Mapping
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from flickerlab.outputs import match_signature
from flickerlab.report import formatting
from flickerlab.report.chart import Chart
from flickerlab.report.formatting import format_input_info, format_measurement, format_number
from flickerlab.report.visualization import VisualizationSet
from flickerlab.results.result import Result

is_flickerlab_page = match_signature(
    rb'<!doctype html>.*?<title>[^<]* \xc2\xb7 flickerlab</title>\s*<link rel="icon" href="data:,">'
)


def render_report_page(result: Result, descriptions: Mapping[str, str], visualization_set: VisualizationSet) -> str:
    """`descriptions` maps metric names to one-line summaries."""
    template_globals = {"result": result, "rate": formatting.get_output_frame_rate(result)}
    return render_template(
        "page.html",
        template_globals,
        descriptions=descriptions,
        visualization_set=visualization_set,
        chart=Chart(result),
        layers=_get_layer_terms(result),
    )


def render_template(template: str, template_globals: Mapping[str, object], **values: object) -> str:
    """Render `template` with `values`. `template_globals` are also visible in imported templates."""
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: formatting.to_printable_line(value) if type(value) is str else value,
    )
    environment.filters |= {
        "format_number": format_number,
        "format_measurement": format_measurement,
        "format_input_info": format_input_info,
        "webp": make_data_uri,
    }
    environment.globals |= {"formatting": formatting, **template_globals}
    style, script = ((files(__package__) / "templates" / name).read_text("utf-8") for name in ("page.css", "loops.js"))
    return environment.get_template(template).render(
        values,
        style=Markup(style),
        script=Markup(script),
        policy=f"default-src 'none'; img-src data:; style-src {_compute_csp_hash(style)}; "
        f"script-src {_compute_csp_hash(script)}; base-uri 'none'; form-action 'none'",
    )


def _get_layer_terms(result: Result) -> dict[str, dict[str, float]]:
    """Return the per-layer terms of wlpips and wlpips_floor, for those that were measured."""
    measurements = ((name, result.metrics.get(name)) for name in ("wlpips", "wlpips_floor"))
    return {name: measurement.layers for name, measurement in measurements if measurement and measurement.layers}


def make_data_uri(image: bytes, subtype: str = "webp") -> str:
    return f"data:image/{subtype};base64,{b64encode(image).decode()}"


def _compute_csp_hash(source: str) -> str:
    return f"'sha256-{b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
