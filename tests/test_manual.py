"""Every name, option and link in the manual exists, and the generated API reference is current."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
import typer.main

import flickerlab
from flickerlab.cli.app import app
from flickerlab.metrics.registry import METRICS
from flickerlab.opinion import mos

ROOT = Path(__file__).parents[1]
API_PATH = ROOT / "docs/api.md"
PAGES = {
    path: path.read_text(encoding="utf-8")
    for path in (ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.md"))
}
MANUAL = "\n".join(PAGES.values())


def test_every_metric_is_listed_and_documented(command):
    listing = command("metrics")[1]
    # The generated page lists every metric by construction, so it does not count.
    prose = "\n".join(text for path, text in PAGES.items() if path != API_PATH)
    assert [name for name in METRICS if name not in listing or f"`{name}`" not in prose] == []


@pytest.mark.parametrize("module", [flickerlab, flickerlab.restore, mos])
def test_documented_names_are_exported(module):
    documented_names = set(re.findall(rf"(?<![\w/]){module.__name__.split('.')[-1]}\.(\w+)", MANUAL))
    assert documented_names - {"opinion", "mos", "csv", "md"} <= set(module.__all__)
    assert all(getattr(module, name) for name in module.__all__)


def test_documented_commands_accept_their_options():
    code_blocks = "\n".join(re.findall(r"```.*?```", MANUAL, re.DOTALL))
    command_lines = re.findall(r"^\s*flickerlab (.*)", code_blocks, re.MULTILINE)
    assert len(command_lines) > 20
    for line in command_lines:
        command = typer.main.get_command(app)
        arguments = shlex.split(line.replace("[", "").replace("]", ""), comments=True)
        while hasattr(command, "commands"):
            command = command.commands[arguments.pop(0)]
        option_names = {name for parameter in command.params for name in parameter.opts}
        assert {argument for argument in arguments if re.match(r"--?\w", argument)} <= option_names, line


def test_relative_links_resolve():
    for page_path, text in PAGES.items():
        for target, fragment in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
            target_path = page_path.parent / target if target else page_path
            assert target_path.exists(), (page_path, target)
            if fragment:
                headings = re.findall(r"^#+ (.*)", target_path.read_text(encoding="utf-8"), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
                assert fragment in slugs, (page_path, target, fragment)


def test_api_reference_is_current():
    expected_text = runpy.run_path(str(ROOT / "docs/generate_api.py"))["render_page"]()
    assert PAGES[API_PATH] == expected_text, "docs/api.md is stale. Run: python docs/generate_api.py"
