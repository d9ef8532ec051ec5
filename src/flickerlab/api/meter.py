"""Scores a clip that arrives a few frames at a time, as in a validation loop."""

import tempfile
from collections.abc import Iterable
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from flickerlab.api.check import check
from flickerlab.api.measure import measure
from flickerlab.config import Config, parse_metric_names
from flickerlab.errors import InputError, UsageError
from flickerlab.metrics.registry import find_metric
from flickerlab.results.result import Result
from flickerlab.storage import translate_spool_errors
from flickerlab.video.array_clip import ArrayClip, Tensor
from flickerlab.video.color import Tags

Chunk = NDArray[Any] | Tensor


class Meter:
    """Scores one clip that is given in chunks of any size. The result equals that of `measure` on the whole clip.

    Cuts and the sample depend on the whole clip, so frames are spooled to temporary files, not held in memory.

    Args:
        metrics: Names, as for `measure`; so are `options`. The cache is off by default.

    Raises:
        UsageError: A metric or option is invalid.

    >>> meter = flickerlab.Meter(["psnr"])
    >>> for chunk in np.split(clip, 2):
    ...     meter.update(chunk ^ 1, reference=chunk)
    >>> round(meter.compute().metrics["psnr"].value, 2)
    48.13
    """

    def __init__(self, metrics: str | Iterable[str] = (), **options: Any) -> None:
        self._metrics = parse_metric_names(metrics)
        for name in self._metrics:
            find_metric(name)
        Config(**options)
        self._options: dict[str, Any] = {"cache": False, **options}
        self._spools: dict[str, _Spool] = {}

    def update(self, output: Chunk, reference: Chunk | None = None, source: Chunk | None = None) -> None:
        """Add the next frames: (T, H, W, 3) arrays or (T, 3, H, W) tensors. A chunk that raises adds nothing."""
        arguments = {"output": output, "reference": reference, "source": source}
        chunks = {role: ArrayClip(chunk, role, Tags()) for role, chunk in arguments.items() if chunk is not None}
        if self._spools and chunks.keys() != self._spools.keys():
            raise UsageError(f"Each update needs the same clips as the first: {', '.join(self._spools)}.")
        spools = self._spools or {role: _Spool(role, chunk.get_pixels(0)) for role, chunk in chunks.items()}
        for role, chunk in chunks.items():
            spools[role].write(chunk)
        for role, chunk in chunks.items():
            spools[role].length += chunk.length
        self._spools = spools

    def compute(self) -> Result:
        """Return the metrics of all frames since the last reset."""
        output, reference, source = self._map_clips()
        return measure(output, reference, source=source, metrics=self._metrics, **self._options)

    def check(self, **gate: Any) -> Result:
        """Return a result with a verdict for the same frames. `gate` holds `check`'s own keywords, such as `limits`."""
        output, reference, source = self._map_clips()
        return check(output, reference, source=source, metrics=self._metrics, **gate, **self._options)

    def reset(self) -> None:
        """Start the next clip."""
        for spool in self._spools.values():
            spool.file.close()
        self._spools = {}

    def __del__(self) -> None:
        if hasattr(self, "_spools"):
            self.reset()

    def _map_clips(self) -> tuple[Any, Any, Any]:
        if not self._spools:
            raise UsageError("The meter has no frames. Call update first.")
        clips = {role: spool.map_frames() for role, spool in self._spools.items()}
        return clips["output"], clips.get("reference"), clips.get("source")


class _Spool:
    def __init__(self, role: str, first: NDArray[Any]) -> None:
        self.file: IO[bytes] = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 - it lasts until the meter is reset.
        self.length = 0
        self._role, self._shape, self._dtype, self._frame_bytes = role, first.shape, first.dtype, first.nbytes

    def write(self, chunk: ArrayClip) -> None:
        """Write after the committed frames, over whatever a failed update left."""
        first = chunk.get_pixels(0)
        if (first.shape, first.dtype) != (self._shape, self._dtype):
            raise InputError(
                f"These frames of the {self._role} are {first.shape} {first.dtype}, but earlier ones were "
                f"{self._shape} {self._dtype}. Call reset between clips."
            )
        with translate_spool_errors("the frames"):
            self.file.seek(self.length * self._frame_bytes)
            for index, _ in enumerate(chunk.iter_frames()):
                np.ascontiguousarray(chunk.get_pixels(index)).tofile(self.file)

    def map_frames(self) -> NDArray[Any]:
        return np.memmap(self.file, self._dtype, "r", shape=(self.length, *self._shape))
