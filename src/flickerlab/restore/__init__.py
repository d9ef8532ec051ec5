"""Removing flicker: losses, degradation, temporal restorers and deflickering."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from flickerlab.restore.deflickering import deflicker
    from flickerlab.restore.upscaling import upscale

__all__ = ["deflicker", "upscale"]

_HOMES = {"deflicker": "deflickering", "upscale": "upscaling"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'flickerlab.restore' has no attribute {name!r}")
    return getattr(import_module(f"flickerlab.restore.{_HOMES[name]}"), name)
