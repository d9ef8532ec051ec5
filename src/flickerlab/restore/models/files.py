"""Loads and saves flickerlab models, and loads upscalers that spandrel supports. No code in a file is executed."""

import json
import os
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from flickerlab.errors import UsageError, WeightsError
from flickerlab.networks.checkpoint import read_checkpoint
from flickerlab.outputs import OutputFile, match_safetensors_key, write_output
from flickerlab.restore.models.network import TemporalRestorer
from flickerlab.restore.models.restorer import PerFrame, Restorer
from flickerlab.restore.models.retrofit import Retrofit

FORMAT_VERSION = 1
_METADATA_KEY = "flickerlab"
is_flickerlab_model = match_safetensors_key(_METADATA_KEY)


def load_model(path: str | os.PathLike[str]) -> Restorer:
    """Load a model written by `save_model` or `train`, or an upscaler that spandrel supports.

    Args:
        path: A safetensors file or a torch state dict. The format is detected from the content.

    Returns:
        The model on the CPU, in float32 and in evaluation mode.

    Raises:
        WeightsError: The file is missing, unreadable or corrupt, its architecture is unsupported, or a weight is
            not finite.
        UsageError: The model requires spandrel, which is not installed.

    Example:
        >>> save_model(TemporalRestorer(scale=2, channels=4, blocks=0), "model.safetensors")
        >>> load_model("model.safetensors").scale
        2
    """
    path = Path(path)
    if not path.is_file():
        raise WeightsError(f"The model {path} {'is not a file' if path.exists() else 'does not exist'}.")
    try:
        with torch.random.fork_rng([]):
            state, header = _read_model_file(path)
            model = PerFrame(state) if header is None else _rebuild_model(state, json.loads(header))
        if not all(tensor.isfinite().all() for tensor in model.parameters()):
            raise WeightsError("its weights contain NaN or infinity")
    except WeightsError as error:
        raise WeightsError(f"Cannot use {path} as a model: {error}.") from error
    except PermissionError as error:
        raise WeightsError(f"Cannot read {path}: {error.strerror}.") from error
    except Exception as error:  # Each parser and each architecture raises different exception types.
        if isinstance(error, MemoryError) or isinstance(error.__cause__, ImportError):
            raise
        raise WeightsError(
            f"Cannot use {path} as a model: it is damaged or does not contain model weights "
            f"({type(error).__name__}: {error!s:.120}). "
            "Use a file from `flickerlab train`, or an upscaler's .pth or .safetensors file."
        ) from error
    return model.float().eval()


def save_model(model: Restorer, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    """Write `model` as one self-contained safetensors file, including any pretrained base model.

    Args:
        model: A `TemporalRestorer`, a `Retrofit` or a model returned by `load_model`.
        path: The file to write.
        overwrite: Replace an existing file that flickerlab did not write.

    Raises:
        UsageError: `model` has no `architecture` attribute, so `load_model` could not rebuild it.
        WriteError: `path` cannot be written.

    Example:
        >>> save_model(TemporalRestorer(channels=4, blocks=0), "model.safetensors")
    """
    if not hasattr(model, "architecture"):
        raise UsageError(f"model must have an `architecture` attribute, got a {type(model).__name__}. Use torch.save.")
    tensors = {name: tensor.cpu().contiguous().clone() for name, tensor in model.state_dict().items()}
    header = json.dumps({"format": FORMAT_VERSION, "architecture": model.architecture})
    write_output(
        OutputFile(Path(path), is_flickerlab_model),
        safetensors.torch.save(tensors, {_METADATA_KEY: header}),
        overwrite=overwrite,
    )


def _read_model_file(path: Path) -> tuple[dict[str, Any], str | None]:
    """Return the state dict and flickerlab's header, if any. spandrel's reader would run a .pt file as TorchScript."""
    with path.open("rb") as file:
        if file.read(9)[8:] == b"{":
            with safetensors.safe_open(path, "pt") as tensors:
                names = tensors.keys()
                return {name: tensors.get_tensor(name) for name in names}, (tensors.metadata() or {}).get(_METADATA_KEY)
        return read_checkpoint(file), None


def _rebuild_model(state: dict[str, Tensor], header: dict[str, Any]) -> Restorer:
    if header["format"] != FORMAT_VERSION:
        raise WeightsError(
            f"it has format {header['format']}, and this release reads {FORMAT_VERSION}. Upgrade flickerlab"
        )
    model = _build_architecture(state, **header["architecture"])
    model.load_state_dict(state)
    return model


def _build_architecture(state: dict[str, Tensor], kind: str, **options: Any) -> Restorer:
    def strip_prefix(prefix: str) -> dict[str, Tensor]:
        return {name.removeprefix(prefix): tensor for name, tensor in state.items() if name.startswith(prefix)}

    if kind == "retrofit":
        return Retrofit(_build_architecture(strip_prefix("base."), **options["base"]), options["layers"])
    return PerFrame(strip_prefix("network.")) if kind == "spandrel" else TemporalRestorer(**options)
