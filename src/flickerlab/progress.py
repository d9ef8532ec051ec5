"""Progress reporting."""

from collections.abc import Callable
from dataclasses import dataclass

ProgressCallback = Callable[[str, float, float | None], None]
"""Called with `(stage_name, completed, total)`. `total` is None if unknown."""


@dataclass
class StageProgress:
    """Counts the completed work of one stage. Calls `callback` on creation and after each `advance`."""

    callback: ProgressCallback | None
    name: str
    total: float | None
    done: float = 0

    def __post_init__(self) -> None:
        self.advance(0)

    def advance(self, amount: float = 1) -> None:
        self.done += amount
        if self.callback:
            self.callback(self.name, self.done, self.total)
