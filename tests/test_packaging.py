import os
import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]


def test_constraints_pin_every_dependency_within_its_range():
    lines = [line for line in (ROOT / "constraints.txt").read_text().splitlines() if not line.startswith("#")]
    pins = {canonicalize_name(name): version for name, version in (line.split("==") for line in lines)}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = (
        line for name, lines in project["optional-dependencies"].items() if name != "benchmarks" for line in lines
    )
    for requirement in map(Requirement, [*project["dependencies"], *extras]):
        assert requirement.name == "flickerlab" or pins[requirement.name] in requirement.specifier


def test_fail_on_skip_fails_when_test_data_is_missing(tmp_path):
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "tests/video/test_real_files.py"]
    environment = os.environ | {"FLICKERLAB_TEST_DATA": str(tmp_path / "absent"), "PYTEST_ADDOPTS": ""}
    runs = [
        subprocess.run(command + flags, cwd=ROOT, env=environment, capture_output=True)
        for flags in ([], ["--fail-on-skip"])
    ]
    assert [run.returncode for run in runs] == [0, 1]
