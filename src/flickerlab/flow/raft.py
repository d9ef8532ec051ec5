"""RAFT as a flow estimator: slow on a CPU, but it follows large motion."""

import threading
from typing import Any

import torch
from torch import Tensor

from flickerlab.flow.estimator import Estimator
from flickerlab.networks.device import lock_device, run_and_download
from flickerlab.networks.raft import DEFAULT_UPDATE_COUNT, MODELS, Raft, RaftEncoding
from flickerlab.ops.image import Image, Size, resize_image


class RaftFlow:
    def __init__(
        self, name: str, device: torch.device, max_pixels: float = 2_400_000, updates: int = DEFAULT_UPDATE_COUNT
    ) -> None:
        weights = MODELS[name][1].load()
        self._raft = Raft.from_weights(name, weights, device)
        self._device, self._updates = device, updates
        # The encoder is where memory peaks.
        self._encoder_lock = threading.Lock()
        self.max_pixels = max_pixels
        self.protocol: dict[str, Any] = {
            "name": name,
            "updates": updates,
            "most_pixels": max_pixels,
            "weights": weights.sha256,
        }

    def get_fallback(self, size: Size) -> Estimator | None:
        return None

    def prepare_frame(self, image: Image, size: Size) -> RaftEncoding:
        with self._encoder_lock:
            rgb = torch.from_numpy(resize_image(image.read_rgb(), size)).permute(2, 0, 1)
            with lock_device(self._device):
                return self._raft.encode_frame(rgb)

    def estimate_flow(self, first: RaftEncoding, second: RaftEncoding) -> Tensor:
        return run_and_download(
            self._device, lambda: self._raft.estimate_flow(first, second, self._updates).contiguous()
        )
