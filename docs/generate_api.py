"""Generate docs/api.md from the public signatures and docstrings. Run: python docs/generate_api.py"""

import inspect
import re
from annotationlib import Format
from pathlib import Path

import flickerlab
from flickerlab.metrics.registry import METRICS
from flickerlab.opinion import mos

OUTPUT_PATH = Path(__file__).with_name("api.md")
MAX_LINE_LENGTH = 120
INTERNAL_METHODS = {
    "assign_segments",
    "clamp_output",
    "concatenate_features",
    "create_noise_rng",
    "is_saved_in",
    "iter_frame_parameters",
    "iter_timing",
    "make_output",
    "predict_taps",
    "run_forward_hook",
    "sample_encoding",
}
HEADER = "# Python API\n\nGenerated from the docstrings by `python docs/generate_api.py`. Do not edit."


def is_internal(value):
    return getattr(value, "__module__", "").startswith("flickerlab")


def format_signature(name, function, *, is_method=False):
    signature = inspect.signature(function, annotation_format=Format.STRING)
    if is_method:
        signature = signature.replace(parameters=list(signature.parameters.values())[1:])
    if inspect.isclass(function):
        signature = signature.replace(return_annotation=inspect.Signature.empty)
    text = signature.format(max_width=MAX_LINE_LENGTH - len(name), quote_annotation_strings=False)
    text = re.sub(r"<factory>|<function \S*<lambda> at 0x\w+>", "...", text)
    text = re.sub(r"<(?:built-in )?(?:function|class) '?([\w.]+)'?(?: at 0x\w+)?>", r"\1", text)
    text = re.sub(r"\b(?:flickerlab|typing|collections|torch\.nn)(?:\.\w+)*\.(\w+)", r"\1", text)
    return f"```text\n{name}{text}\n```"


def format_docstring(value):
    """Convert a Google-style docstring to Markdown. Inherited docstrings are ignored."""
    text = inspect.cleandoc(value.__doc__ or "")
    if inspect.isclass(value) and text.startswith(f"{value.__name__}("):
        return ""  # The docstring that `dataclass` generates repeats the signature.

    def format_section(match):
        title, body = match[1], inspect.cleandoc("\n" + match[2])
        if title.startswith("Example") and "```" not in body:
            body = f"```python\n{body}\n```"
        elif title in ("Args", "Attributes", "Raises"):
            body = re.sub(r"^(\S[^:\n]*):", r"- `\1`:", body, flags=re.MULTILINE)
        return f"**{title}**\n\n{body}\n\n"

    text = re.sub(r"^(\w+)::?\n(?:\s*::\n)?((?:(?: {4}.*)?\n)+)", format_section, text + "\n", flags=re.MULTILINE)
    return text.strip()


def format_members(cls):
    """Yield the public methods and properties that `cls` defines or inherits from flickerlab's classes."""
    members = {name: member for base in cls.__mro__[::-1] if is_internal(base) for name, member in vars(base).items()}
    for name, member in members.items():
        if name.startswith(("_", "model_")) or name in INTERNAL_METHODS:
            continue
        title = f"{cls.__name__}.{name}"
        if isinstance(member, property):
            yield from (f"#### `{title}` (property)", format_docstring(member))
        elif inspect.isfunction(member) or isinstance(member, classmethod | staticmethod):
            function = getattr(cls, name)
            signature = format_signature(name, function, is_method=inspect.isfunction(member))
            yield from (f"#### `{title}`", signature, format_docstring(function))


def format_export(name, value):
    yield f"### `{name}`"
    if inspect.isclass(value) and issubclass(value, Exception):
        yield f"Subclass of {' and '.join(f'`{base.__name__}`' for base in value.__bases__)}."
    elif hasattr(value, "model_fields"):
        yield f"Fields: {', '.join(f'`{field.alias or key}`' for key, field in value.model_fields.items())}."
    else:
        yield format_signature(name, value)
    yield format_docstring(value)
    if inspect.isclass(value):
        yield from format_members(value)


def render_page():
    blocks = [HEADER]
    for module in (flickerlab, flickerlab.restore, mos):
        blocks.append(f"## `{module.__name__}`")
        for name in sorted(module.__all__, key=lambda name: (name[0].isupper(), name)):
            if not inspect.ismodule(value := getattr(module, name)):
                blocks += format_export(name, value)
    rows = [
        f"| `{name}` | {'higher' if metric.higher_is_better else 'lower'} | {metric.needs} | {metric.summary} |"
        for name, metric in METRICS.items()
    ]
    blocks += ["## Metrics", "\n".join(["| Name | Better | Needs | Summary |", "|---|---|---|---|", *rows])]
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    OUTPUT_PATH.write_text(render_page(), encoding="utf-8")
