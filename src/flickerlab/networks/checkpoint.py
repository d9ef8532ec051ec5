"""Reads torch checkpoints of the zip and the pre-1.6 format without running pickled code."""

import os
import pickle
import zipfile
from collections import OrderedDict
from typing import IO, Any

import torch
from torch import Tensor

from flickerlab.errors import WeightsError

_ZIP_SIGNATURE = b"PK\x03\x04"
_LEGACY_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_DTYPES = {
    "Double": torch.float64,
    "Float": torch.float32,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Bool": torch.bool,
}


def read_checkpoint(file: IO[bytes]) -> Any:
    """Return the tensors and plain containers in a seekable `file`, on the CPU.

    Raises:
        WeightsError: With the cause as a clause, for the caller to prefix with the path.
    """
    file.seek(0)
    is_zip = file.read(len(_ZIP_SIGNATURE)) == _ZIP_SIGNATURE
    try:
        return _read_zip(file) if is_zip else _read_legacy(file)
    except WeightsError, MemoryError, PermissionError:
        raise
    except Exception as error:  # Unpickling arbitrary bytes can raise any exception type.
        detail = f"{type(error).__name__}: {str(error).partition('\n')[0]:.120}"
        raise WeightsError(f"it is truncated, damaged or not a torch checkpoint ({detail})") from error


def _read_zip(file: IO[bytes]) -> Any:
    if any(name.endswith("/constants.pkl") for name in zipfile.ZipFile(file).namelist()):
        raise WeightsError("it is a TorchScript program, which is never run. Use the model's plain weights")
    file.seek(0)
    if forbidden := torch.serialization.get_unsafe_globals_in_checkpoint(file):
        raise _make_forbidden_error(min(forbidden))
    file.seek(0)
    return torch.load(file, map_location="cpu", weights_only=True)


def _read_legacy(file: IO[bytes]) -> Any:
    """Five pickles (magic number, version, system, contents, storage keys), then each storage's length and bytes."""
    file_size, storages = file.seek(0, os.SEEK_END), dict[str, Tensor]()
    file.seek(0)

    def read_pickle() -> Any:
        return _LegacyUnpickler(file, storages, file_size).load()

    if read_pickle() != _LEGACY_MAGIC_NUMBER:
        raise ValueError("no magic number")
    _, _, contents, keys = (read_pickle() for _ in range(4))
    if sorted(keys) != sorted(storages):
        raise ValueError("the storage keys do not match the tensors")
    for key in keys:
        element_count, buffer = int.from_bytes(file.read(8), "little"), storages[key].view(torch.uint8).numpy()
        if element_count != storages[key].numel() or file.readinto(buffer) != len(buffer):  # type: ignore[attr-defined]
            raise EOFError(f"storage {key} is incomplete")
    return _resolve_tensors(contents, {})


class _PendingTensor:
    """A tensor or parameter of torch 0.3 or earlier, whose pickle sets its data after construction."""

    data: Any = None

    def __init__(self, data: Any = None, *_: Any) -> None:
        self.data = data

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.data = _make_storage_view(*state) if isinstance(state[1], int) else state[0]


class _LegacyUnpickler(pickle.Unpickler):
    """Maps the globals of a state dict to local substitutes, and imports nothing."""

    def __init__(self, file: IO[bytes], storages: dict[str, Tensor], file_size: int) -> None:
        super().__init__(file, encoding="latin1")
        self._storages, self._unclaimed_bytes = storages, file_size

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module == "torch._utils" and name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
            return lambda storage, offset, shape, strides, *_: _make_storage_view(storage, offset, shape, strides)
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *_: tensor
        is_torch = module in ("torch", "torch.cuda")
        if is_torch and name.endswith("Storage") and name.removesuffix("Storage") in _DTYPES:
            return _DTYPES[name.removesuffix("Storage")]
        if (
            is_torch and name.removesuffix("Tensor") in _DTYPES
        ) or f"{module}.{name}" == "torch.nn.parameter.Parameter":
            return type(name, (_PendingTensor,), {})  # A new class, since a pickle can set attributes on it.
        raise _make_forbidden_error(f"{module}.{name}")

    def persistent_load(self, identifier: Any) -> Tensor:
        if identifier[0] != "storage":
            raise _make_forbidden_error("a torch.nn.Module")
        _, dtype, key, _, element_count, view = identifier
        if key not in self._storages:
            self._unclaimed_bytes -= element_count * dtype.itemsize
            if self._unclaimed_bytes < 0:
                raise EOFError("the storages are larger than the file")
            self._storages[key] = torch.empty(element_count, dtype=dtype)
        return self._storages[key][slice(None) if view is None else slice(view[1], view[1] + view[2])]


def _make_storage_view(storage: Tensor, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
    return storage.as_strided(shape, strides, storage.storage_offset() + offset)


def _resolve_tensors(value: Any, resolved: dict[int, Any]) -> Any:
    """Replace pending tensors in nested dicts. `resolved` memoises, since a pickle can repeat a dict by reference."""
    if isinstance(value, _PendingTensor):
        return _resolve_tensors(value.data, resolved)
    if isinstance(value, dict) and id(value) not in resolved:
        resolved[id(value)] = {key: _resolve_tensors(item, resolved) for key, item in value.items()}
    return resolved.get(id(value), value)


def _make_forbidden_error(name: str) -> WeightsError:
    return WeightsError(f"it contains {name:.100}, which requires running pickled code. Save only the state dict")
