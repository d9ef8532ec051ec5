"""Numba compilation with an on-disk cache that also works in a read-only installation."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba

from flickerlab.storage import get_cache_directory


def compile_kernel(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Return `numba.njit(nogil=True, **options)`, cached in Numba's default location or else in flickerlab's."""

    def compile_function(function: Callable[..., Any]) -> Any:
        kernel = numba.njit(nogil=True, **options)(function)
        try:
            kernel.enable_caching()
        except RuntimeError:  # Neither __pycache__ nor the home directory is writable.
            config: Any = numba.config
            configured_directory, config.CACHE_DIR = config.CACHE_DIR, str(get_cache_directory() / "numba")
            with suppress(RuntimeError):  # The kernel is then compiled in every run.
                kernel.enable_caching()
            config.CACHE_DIR = configured_directory
        return kernel

    return compile_function
