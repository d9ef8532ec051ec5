import functools
import os
import sys

import pytest
import torch

import footage

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # Idle torch threads busy-wait and would starve the other xdist workers.


def pytest_addoption(parser):
    parser.addoption("--fail-on-skip", action="store_true", help="Fail every skipped test that is not marked gpu.")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("fail_on_skip") and not item.get_closest_marker("gpu"):
        report.outcome, report.longrepr = "failed", f"--fail-on-skip: {report.longrepr[2]}"
    return report


@pytest.fixture(scope="session")
def data():
    """The directory of third-party footage and weights, outside the repository. Skips the test if it is missing."""
    if not footage.DATA_DIRECTORY.is_dir():
        pytest.skip("needs real footage: set FLICKERLAB_TEST_DATA (see docs/development.md)")
    return footage.DATA_DIRECTORY


@pytest.fixture(autouse=True)
def cache_directory(tmp_path_factory, monkeypatch):
    directory = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("FLICKERLAB_CACHE", str(directory))
    monkeypatch.setenv("FLICKERLAB_WEIGHTS", str(footage.DATA_DIRECTORY / "weights"))
    return directory


@pytest.fixture(scope="session")
def lpips_package():
    """The `lpips` package with flickerlab's VGG16 weights: maps two (T, 3, H, W) tensors in [0, 1] to T distances."""
    from benchmarks import stock

    model = stock.load_lpips_vgg()
    distance = functools.partial(model, normalize=True)
    distance.layers = model.lins
    return distance


@pytest.fixture
def command(monkeypatch, capsys):
    """A function that runs the CLI in this process and returns `(exit_code, stdout, stderr)`."""
    from flickerlab.cli.app import run

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["flickerlab", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            run()
        return exit_info.value.code or 0, *capsys.readouterr()

    return run_command
