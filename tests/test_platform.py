"""Unusual environments: read-only directories, cgroups, Windows and the caller's torch settings."""

import os
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path, PureWindowsPath
from urllib.parse import unquote, urlsplit

import pytest
import typer.core
import typer.main

import footage
from flickerlab import storage
from flickerlab.cli.app import app
from flickerlab.opinion.study.store import make_database_uri
from flickerlab.pipeline.memory import get_memory_limit
from video.encoding import write_images


def test_successful_command_prints_nothing_on_standard_error(tmp_path):
    frames = write_images(tmp_path, footage.make_scene(3))
    command = [sys.executable, "-W", "error", "-m", "flickerlab", "measure", frames, "--metrics", "flicker@vbench"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (0, "")


def list_commands(command, prefix=()):
    yield prefix
    for name, child in getattr(command, "commands", {}).items():
        yield from list_commands(child, (*prefix, name))


def test_help_shows_flags_without_a_value(command):
    pages = [command(*words, "--help")[1] for words in list_commands(typer.main.get_command(app))]
    assert len(pages) > 20
    assert all("--help" in page and "<bool>" not in page for page in pages)


@pytest.mark.parametrize(
    "assignment",
    [
        "pass",
        "backends.fp32_precision = 'tf32'",
        "backends.fp32_precision = 'ieee'",
        "cudnn.conv.fp32_precision = 'ieee'",
        "cudnn.conv.fp32_precision = matmul.fp32_precision = 'tf32'; cudnn.benchmark = True",
    ],
)
def test_caller_precision_settings_are_overridden_and_restored(assignment):
    """Runs in a subprocess, since torch cannot reset these settings."""
    script = f"""
import torch
from torch import backends
from flickerlab.networks.device import lock_device
cudnn, matmul = backends.cudnn, backends.cuda.matmul
{assignment}
def get_settings():
    precisions = [backend.fp32_precision for backend in (cudnn.conv, matmul, cudnn, backends)]
    return [*precisions, cudnn.benchmark, cudnn.deterministic]
before = get_settings()
with lock_device(torch.device("meta")):
    assert get_settings()[:2] + get_settings()[4:] == ["ieee", "ieee", False, True]
assert get_settings() == before
if before[:4] == ["tf32"] * 4:
    backends.fp32_precision = "ieee"
    assert get_settings()[:4] == ["ieee"] * 4, "inheritance was lost"
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.fixture
def unwritable_home(tmp_path, monkeypatch):
    """Set HOME to a path below a regular file, which even root cannot create, and return the fallback cache path."""
    (tmp_path / "file").touch()
    (tmp_path / "temporary").mkdir()
    monkeypatch.delenv("FLICKERLAB_CACHE")
    monkeypatch.setenv("HOME", str(tmp_path / "file" / "home"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file" / "cache"))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    monkeypatch.setattr(tempfile, "tempdir", None)
    return tmp_path / "temporary" / f"flickerlab-cache-{os.getuid()}"


def test_kernels_are_cached_with_no_writable_home_or_installation(tmp_path, unwritable_home):
    (tmp_path / "__pycache__").touch()
    (tmp_path / "kernel.py").write_text(
        "from flickerlab.kernels.jit import compile_kernel\n"
        "@compile_kernel()\ndef double(value):\n    return 2 * value\n"
        "print(double(21), sum(double.stats.cache_hits.values()))\n"
    )
    outputs = [subprocess.check_output([sys.executable, tmp_path / "kernel.py"], text=True) for _ in range(2)]
    assert outputs == ["42 0\n", "42 1\n"]
    assert any(unwritable_home.glob("numba/*/*.nbi"))


def test_world_writable_temporary_cache_is_not_used(unwritable_home):
    assert storage.get_cache_directory() == unwritable_home
    unwritable_home.chmod(0o777)
    assert storage.get_cache_directory() != unwritable_home


@pytest.mark.parametrize(
    ("memberships", "limits"),
    [
        ("0::/slurm/job/step", {"slurm/job/step/memory.max": "max", "slurm/job/memory.max": 2000, "memory.max": 3000}),
        ("5:cpu:/other\n4:memory:/slurm/job", {"memory/slurm/job/memory.limit_in_bytes": 2000, "other/memory.max": 1}),
        ("4:memory:/docker/unmounted", {"memory/memory.limit_in_bytes": 2000}),
    ],
    ids=["v2", "v1", "container"],
)
def test_effective_cgroup_limit_is_read(tmp_path, memberships, limits):
    files = {"proc/self/cgroup": memberships} | {f"sys/fs/cgroup/{name}": value for name, value in limits.items()}
    for name, value in files.items():
        storage.write_file(tmp_path / name, f"{value}\n")
    assert get_memory_limit(tmp_path) == 2000


def test_frame_pattern_is_not_expanded_on_windows(command, tmp_path, monkeypatch):
    class WindowsModule:
        name = "nt"

        def __getattr__(self, attribute):
            return getattr(os, attribute)

    monkeypatch.setattr(typer.core, "os", WindowsModule())
    write_images(tmp_path, footage.make_scene(3), [f"out_{index}.png" for index in range(3)])
    assert command("measure", tmp_path / "out_*.png", "--metrics", "flicker@vbench")[0] == 0


def test_database_uri_has_no_host(tmp_path):
    unc_path = PureWindowsPath(r"\\server\share\study\study.sqlite")
    parts = urlsplit(make_database_uri(unc_path))
    assert (parts.netloc, unquote(parts.path)) == ("", str(unc_path))
    path = Path(f"/{tmp_path}") / "a?b#c%20.sqlite"  # The POSIX spelling with two leading slashes.
    with pytest.raises(sqlite3.OperationalError):
        sqlite3.connect(make_database_uri(path), uri=True)
    path.touch()
    with closing(sqlite3.connect(make_database_uri(path), uri=True)) as database:
        database.execute("CREATE TABLE votes (value)")
    assert path.stat().st_size > 0
