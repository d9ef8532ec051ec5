import io
import pickle
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch

from flickerlab.errors import WeightsError
from flickerlab.networks.checkpoint import read_checkpoint


def serialize_checkpoint(contents, is_zip=False):
    file = io.BytesIO()
    torch.save(contents, file, _use_new_zipfile_serialization=is_zip)
    return file


def make_state():
    generator = torch.Generator().manual_seed(0)
    matrix = torch.randn(6, 8, generator=generator)
    dtypes = torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.uint8, torch.bool
    state = torch.nn.BatchNorm2d(3).state_dict()
    state |= {"matrix": matrix, "view": matrix[1:, ::2].T, "empty": torch.empty(0), "scalar": torch.tensor(2.0)}
    state |= {"parameter": torch.nn.Parameter(matrix * 2)}
    return state | {str(dtype): (matrix.abs() * 9).to(dtype) for dtype in dtypes}


@pytest.mark.parametrize("is_zip", [False, True])
def test_checkpoint_round_trips(is_zip):
    expected = {"params_ema": make_state(), "iteration": 7}
    torch.testing.assert_close(read_checkpoint(serialize_checkpoint(expected, is_zip)), expected, rtol=0, atol=0)


def test_reads_torch_0_1_tensors_and_parameters():
    """torch 0.1 pickled them as a constructor call followed by their state."""
    values = torch.arange(6.0)

    class OldTensor:
        def __reduce__(self):
            return torch.FloatTensor, (), (..., 0, (2, 3), (3, 1))

    class OldParameter:
        def __reduce__(self):
            return torch.nn.Parameter, (), (OldTensor(), None, None, True, False)

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            return ("storage", torch.FloatStorage, "key", "cpu", 6, None) if value is ... else None

    file = io.BytesIO()
    for part in (0x1950A86A20F9469CFC6C, 1001, {}, OrderedDict(a=OldTensor(), b=OldParameter()), ["key"]):
        Pickler(file, 2).dump(part)
    file.write((6).to_bytes(8, "little") + values.numpy().tobytes())
    torch.testing.assert_close(read_checkpoint(file), dict.fromkeys("ab", values.reshape(2, 3)))


@pytest.mark.parametrize("is_zip", [False, True])
def test_pickled_code_is_reported_and_not_executed(tmp_path, is_zip):
    class CreatesFile:
        def __reduce__(self):
            return Path.touch, (tmp_path / "marker",)

    with pytest.raises(WeightsError, match="requires running pickled code"):
        read_checkpoint(serialize_checkpoint({"weight": torch.ones(2), "extra": CreatesFile()}, is_zip))
    with pytest.raises(WeightsError, match=r"torch\.nn"):
        read_checkpoint(serialize_checkpoint(torch.nn.Linear(2, 2), is_zip))
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize("is_zip", [False, True])
def test_truncated_checkpoint_raises(is_zip):
    content = serialize_checkpoint(make_state(), is_zip).getvalue()
    for length in [0, len(content) - 1, *np.random.default_rng(0).integers(len(content), size=40)]:
        with pytest.raises(WeightsError):
            read_checkpoint(io.BytesIO(content[:length]))
