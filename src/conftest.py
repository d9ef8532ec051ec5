"""The namespace and working directory of the doctests."""

from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch

import flickerlab
import footage


@pytest.fixture(autouse=True)
def doctest_environment(doctest_namespace: dict[str, Any], tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    doctest_namespace.update(np=np, torch=torch, flickerlab=flickerlab, clip=footage.make_scene(10))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FLICKERLAB_CACHE", str(tmp_path / ".cache"))
