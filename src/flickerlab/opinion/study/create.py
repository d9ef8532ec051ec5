"""Study creation from the same inputs as `compare`."""

import os
import random
import secrets
import shutil
from collections.abc import Iterable
from itertools import combinations
from math import comb
from pathlib import Path

from flickerlab.comparison.manifest import Candidates, resolve_dataset
from flickerlab.errors import InputError, UsageError, WriteError
from flickerlab.opinion.study.design import REFERENCE_METHOD, Mode, Scene, StudyDesign, Video
from flickerlab.opinion.study.prepare import (
    MAX_DURATION_SECONDS,
    MAX_FRAME_RATE,
    MIN_FRAME_RATE,
    encode_study_video,
    pad_to_equal_size,
    plan_scene,
)
from flickerlab.opinion.study.store import DATABASE_NAME, VIDEO_DIRECTORY, Study
from flickerlab.ops.image import Size
from flickerlab.outputs import OutputFile, validate_outputs
from flickerlab.progress import ProgressCallback, StageProgress
from flickerlab.tables import normalize_name
from flickerlab.video.clip import Clip, translate_read_errors
from flickerlab.video.limits import MIN_SIDE
from flickerlab.video.read import open_clip

_DEFAULT_QUESTIONS = {"acr": "How good does this video look?", "pairs": "Which video looks better?"}
_MAX_VIDEOS = 2000
type PathLike = str | os.PathLike[str]


def create_study(
    folder: PathLike,
    candidates: Candidates = (),
    reference: PathLike | None = None,
    source: PathLike | None = None,
    *,
    manifest: PathLike | None = None,
    clips: str | Iterable[str] = (),
    mode: Mode = "acr",
    question: str | None = None,
    with_reference: bool = True,
    frame_rate: float | None = None,
    crop: Size | None = None,
    progress: ProgressCallback | None = None,
) -> Study:
    """Encode the videos of a viewing study and create its database.

    Args:
        folder: The study directory, which must be new or empty.
        candidates: Paths of the methods' outputs, optionally keyed by method name, as for `compare`.
        reference: Path of the ground truth. It is rated as the additional method "Ground truth".
        source: Path of the restoration input, if there is no ground truth. It is not displayed.
        manifest: Path of a table that lists the clips, as for `compare`.
        clips: Names of the clips to include. By default, all.
        mode: "acr" for absolute category rating from 1 to 5, or "pairs" for pairwise comparison.
        question: The prompt displayed to raters. The default depends on `mode`.
        with_reference: Include the reference among the rated methods.
        frame_rate: Playback rate from 1 to 240 fps. By default the clips' rate, or 24 if they have none.
        crop: (width, height) of a centre crop, in pixels.
        progress: Callback that receives (stage name, completed count, total count).

    Returns:
        The new study.

    Raises:
        UsageError: An option is invalid, `folder` is not empty, or the study would have 0 or over 2,000 videos.
        InputError: A clip is missing, unreadable or outside the limits.
        PairingError: The versions of a clip differ in size, frame rate or number of frames.
        WriteError: `folder` cannot be written.

    Example::

        flickerlab.create_study("study", {"Ours": "results/ours", "BasicVSR": "results/basicvsr"}, "Vid4/GT")
    """
    directory = Path(folder)
    _check_options(mode, frame_rate, crop)
    _require_empty(directory)
    resolved_dataset = resolve_dataset(candidates, reference, source, manifest, clips)
    if gaps := resolved_dataset.describe_missing_clips():
        raise InputError(f"Every method must have every clip, but {'; '.join(gaps)}.")
    references = resolved_dataset.anchors.get("reference", {})
    if not all(
        isinstance(clip, str | os.PathLike)
        for clip_paths in (references, *resolved_dataset.outputs.values())
        for clip in clip_paths.values()
    ):
        raise UsageError("Study clips must be paths, got an in-memory clip. Save it as a video or frames first.")
    if REFERENCE_METHOD.casefold() in map(normalize_name, resolved_dataset.outputs):
        raise UsageError(f"The method name {REFERENCE_METHOD!r} is reserved for the reference. Rename the candidate.")
    methods = resolved_dataset.outputs | ({REFERENCE_METHOD: references} if references and with_reference else {})
    methods_per_video = 2 if mode == "pairs" else 1
    if not 0 < (video_count := comb(len(methods), methods_per_video) * len(resolved_dataset.clips)) <= _MAX_VIDEOS:
        remedy = f"at most {_MAX_VIDEOS}. Select fewer methods or `clips=`" if video_count else "two methods to compare"
        raise UsageError(f"The study would have {video_count} videos per rater, but requires {remedy}.")

    opened_clips, scenes = {}, {}
    validation_stage = StageProgress(progress, "Checking the clips", len(resolved_dataset.clips))
    for clip in resolved_dataset.clips:
        opened_clips[clip] = {method: open_clip(clip_paths[clip]) for method, clip_paths in methods.items()}
        reference_name = open_clip(references[clip]).info.name if references else None
        scenes[clip] = plan_scene(clip, opened_clips[clip], reference_name, frame_rate, crop)
        validation_stage.advance()
    videos = [
        Video(
            file=f"{secrets.token_hex(8)}.mp4",
            clip=clip,
            methods=random.SystemRandom().sample(video_methods, methods_per_video),
        )
        for clip in resolved_dataset.clips
        for video_methods in combinations(methods, methods_per_video)
    ]
    notes = _build_notes(scenes, opened_clips, frame_rate)
    question = question or _DEFAULT_QUESTIONS[mode]
    design = StudyDesign(mode=mode, question=question, methods=list(methods), scenes=scenes, videos=videos, notes=notes)
    return _write_study(directory, design, opened_clips, progress)


def _check_options(mode: str, frame_rate: float | None, crop: Size | None) -> None:
    if mode not in _DEFAULT_QUESTIONS:
        raise UsageError(f"`mode=` must be 'acr' or 'pairs', got {mode!r}.")
    if frame_rate is not None and not MIN_FRAME_RATE <= frame_rate <= MAX_FRAME_RATE:
        raise UsageError(f"`frame_rate=` must be from {MIN_FRAME_RATE} to {MAX_FRAME_RATE} fps, got {frame_rate}.")
    if crop is not None and (len(crop) != 2 or min(crop) < MIN_SIDE):
        raise UsageError(f"`crop=` must be a width and a height of at least {MIN_SIDE} px, got {crop}.")


def _require_empty(directory: Path) -> None:
    # overwrite=True because an existing database is rejected below with a more specific message.
    validate_outputs([OutputFile(directory / DATABASE_NAME, lambda _: False)], [], overwrite=True)
    with translate_read_errors(directory):
        if directory.exists() and any(directory.iterdir()):
            reason = (
                "already contains a study and its votes" if (directory / DATABASE_NAME).exists() else "is not empty"
            )
            raise UsageError(f"{directory} {reason}. Specify a new or empty directory.")


def _write_study(
    directory: Path, design: StudyDesign, opened_clips: dict[str, dict[str, Clip]], progress: ProgressCallback | None
) -> Study:
    """Encode the videos, then write the database last, so that an interrupted run leaves no partial study."""
    video_directory = directory / VIDEO_DIRECTORY
    try:
        video_directory.mkdir(parents=True)  # Acts as a lock: only one of two concurrent runs succeeds.
    except OSError as error:
        raise WriteError(f"Cannot create {video_directory}: {error.strerror}.") from error
    try:
        stage = StageProgress(
            progress, "Preparing", sum(design.scenes[video.clip].frames_shown for video in design.videos)
        )
        for clip, scene in design.scenes.items():
            files = {video_directory / video.file: video.methods for video in design.videos if video.clip == clip}
            # Encode in order of the random file names, so that modification times do not reveal the methods.
            for path in sorted(files):
                encode_study_video(path, [opened_clips[clip][method] for method in files[path]], scene, stage.advance)
            pad_to_equal_size(sorted(files))
        return Study.create_database(directory, design)
    except BaseException:
        shutil.rmtree(video_directory, ignore_errors=True)
        raise


def _build_notes(
    scenes: dict[str, Scene], opened_clips: dict[str, dict[str, Clip]], frame_rate: float | None
) -> list[str]:
    clips_by_note: dict[str, list[str]] = {}
    for name, scene in scenes.items():
        infos = [clip.info for clip in opened_clips[name].values()]
        note_conditions = {
            f"Only the first {MAX_DURATION_SECONDS} seconds are rated": scene.is_cut,
            "Only the centre is rated": max(infos[0].width - scene.width, infos[0].height - scene.height) > 1,
            "Too short, so played forwards and backwards in turn": scene.frames_shown > scene.frames_used,
            f"Played at an assumed {scene.frame_rate:g} fps (see --frame-rate)": not frame_rate
            and not any(info.frame_rate for info in infos),
            "Shown as 8-bit SDR": any(info.bit_depth > 8 for info in infos),
        }
        for note in filter(note_conditions.get, note_conditions):
            clips_by_note.setdefault(note, []).append(name)
    return [f"{note}: {', '.join(names):.300}." for note, names in clips_by_note.items()]
