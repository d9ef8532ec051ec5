"""The stored design of a study: its methods, clips and videos."""

import random
from typing import Literal

from flickerlab.results.result import Record

Mode = Literal["acr", "pairs"]
VALID_CHOICES: dict[str, tuple[int, ...]] = {"acr": (1, 2, 3, 4, 5), "pairs": (0, 1)}
"""Valid votes per mode: an opinion score, or the index of the selected side."""
REFERENCE_METHOD = "Ground truth"


class Scene(Record):
    """Presentation parameters of one clip, shared by every method's version of it."""

    outputs: dict[str, str]
    """Absolute paths of the original clips, by method."""
    reference: str | None
    width: int
    height: int
    frame_rate: float
    frames_used: int
    frames_shown: int
    """Exceeds `frames_used` if a short clip is extended by ping-pong looping."""
    is_cut: bool


class Video(Record):
    file: str
    clip: str
    methods: list[str]
    """One method, or the left and right methods of a side-by-side video."""


class StudyDesign(Record):
    mode: Mode
    question: str
    methods: list[str]
    scenes: dict[str, Scene]
    videos: list[Video]
    notes: list[str]

    def generate_playlist(self, rng: random.Random) -> list[tuple[int, bool]]:
        """Return a random permutation of the videos as (video index, sides swapped) tuples.

        Consecutive entries use different clips, unless the study has only one clip.
        """
        videos_by_clip: dict[str, list[int]] = {}
        for index in rng.sample(range(len(self.videos)), len(self.videos)):
            videos_by_clip.setdefault(self.videos[index].clip, []).append(index)
        order: list[int] = []
        for round_videos in zip(*videos_by_clip.values(), strict=True):
            shuffled = rng.sample(round_videos, len(round_videos))
            repeats_clip = order and self.videos[order[-1]].clip == self.videos[shuffled[0]].clip
            order += shuffled[::-1] if repeats_clip else shuffled
        return [(index, self.mode == "pairs" and rng.random() < 0.5) for index in order]
