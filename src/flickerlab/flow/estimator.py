"""The interface of an optical flow estimator."""

from typing import TYPE_CHECKING, Any, Protocol

from flickerlab.ops.image import Image, Size

if TYPE_CHECKING:
    from torch import Tensor


class Estimator(Protocol):
    max_pixels: float
    """Larger frames are halved until they fit, and the flow is solved at that size."""
    protocol: dict[str, Any]

    def get_fallback(self, size: Size) -> Estimator | None:
        """Return an estimator for pairs where this one's flow is mostly invalid. It takes the same prepared frames."""

    def prepare_frame(self, image: Image, size: Size) -> Any:
        """Return the per-frame input, which both pairs of the frame share."""

    def estimate_flow(self, first: Any, second: Any) -> Tensor:
        """Return (2, h, w) on the CPU, from the first prepared frame to the second."""
