"""Study storage: a directory of videos, and one SQLite database with the design and the votes."""

import json
import os
import random
import secrets
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path, PurePath
from typing import NamedTuple
from urllib.parse import quote

from flickerlab.errors import InputError, WriteError
from flickerlab.opinion.study.design import StudyDesign
from flickerlab.storage import open_atomic_output
from flickerlab.tables import normalize_name

DATABASE_NAME, VIDEO_DIRECTORY = "study.sqlite", "videos"
_SCHEMA_VERSION = 1
_SCHEMA = f"""
PRAGMA user_version = {_SCHEMA_VERSION};
CREATE TABLE design (json TEXT NOT NULL);
CREATE TABLE raters (token TEXT PRIMARY KEY, name TEXT NOT NULL, folded TEXT NOT NULL UNIQUE);
CREATE TABLE trials (
    rater TEXT NOT NULL REFERENCES raters, position INTEGER NOT NULL, video INTEGER NOT NULL, swapped INTEGER NOT NULL,
    choice INTEGER, scale REAL, drawn REAL, voted_at TEXT,
    PRIMARY KEY (rater, position)
);
"""


class RatingTrial(NamedTuple):
    position: int
    video: int
    swapped: bool


class Vote(NamedTuple):
    rater: str
    video: int
    value: int
    """An opinion score, or the index of the selected method in `Video.methods`."""
    scale: float
    """Device pixels per clip pixel."""
    rendered_fraction: float
    """Fraction of frames that the browser rendered."""


class Study:
    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self.directory = Path(directory).absolute()
        self.database = self.directory / DATABASE_NAME
        if not os.path.isfile(self.database):  # noqa: PTH113 (Path.is_file can raise PermissionError)
            raise InputError(f"{directory} contains no {DATABASE_NAME}. Create a study with `flickerlab study create`.")
        with self._open_transaction() as database:
            if (version := database.execute("PRAGMA user_version").fetchone()[0]) != _SCHEMA_VERSION:
                raise InputError(f"{self.database} has format {version}; this version reads format {_SCHEMA_VERSION}.")
            try:
                self.design = StudyDesign.model_validate(
                    json.loads(database.execute("SELECT * FROM design").fetchone()[0])
                )
            except (TypeError, ValueError) as error:
                raise InputError(f"The design in {self.database} is corrupt: {error}") from error

    @classmethod
    def create_database(cls, directory: Path, design: StudyDesign) -> Study:
        try:
            with (
                open_atomic_output(directory / DATABASE_NAME) as temporary_path,
                closing(sqlite3.connect(temporary_path)) as database,
                database,
            ):
                database.executescript(_SCHEMA)
                database.execute("INSERT INTO design VALUES (?)", [json.dumps(design.model_dump())])
        except sqlite3.Error as error:
            raise WriteError(f"Cannot write {directory / DATABASE_NAME}: {error}.") from error
        return cls(directory)

    def get_video_path(self, video_index: int) -> Path:
        """Return the path of video `video_index`, rejecting names and symlinks that escape the videos directory."""
        path = (self.directory / VIDEO_DIRECTORY / self.design.videos[video_index].file).resolve()
        if path.parent != self.directory.resolve() / VIDEO_DIRECTORY or not path.is_file():
            raise InputError(f"{path} is missing, or is outside the study. Restore {self.directory / VIDEO_DIRECTORY}.")
        return path

    def list_protected_files(self) -> list[Path]:
        """Return the database, the videos and the original clips, none of which an output may overwrite."""
        scenes = self.design.scenes.values()
        originals = [Path(clip) for scene in scenes for clip in (*scene.outputs.values(), scene.reference) if clip]
        return [self.database, *self.directory.glob(f"{VIDEO_DIRECTORY}/*"), *originals]

    def register_rater(self, name: str) -> str:
        """Return the token of rater `name`. A new rater is registered with a random playlist."""
        with self._open_transaction() as database:
            token = secrets.token_hex(16)
            if database.execute(
                "INSERT OR IGNORE INTO raters VALUES (?, ?, ?)", (token, name, normalize_name(name))
            ).rowcount:
                trials = (
                    (token, position, *trial)
                    for position, trial in enumerate(self.design.generate_playlist(random.SystemRandom()))
                )
                database.executemany("INSERT INTO trials (rater, position, video, swapped) VALUES (?, ?, ?, ?)", trials)
            return database.execute("SELECT token FROM raters WHERE folded = ?", [normalize_name(name)]).fetchone()[0]

    def get_next_trial(self, rater: str) -> RatingTrial | None:
        query = "SELECT position, video, swapped FROM trials WHERE rater = ? AND choice IS NULL ORDER BY position"
        with self._open_transaction() as database:
            row = database.execute(f"{query} LIMIT 1", [rater]).fetchone()
        return row and RatingTrial(row[0], row[1], bool(row[2]))

    def record_vote(self, rater: str, position: int, choice: int, scale: float, drawn: float) -> bool:
        """Record a vote, and return whether `choice` is now the committed vote at `position`.

        Only the rater's next trial accepts a vote, and an existing vote is never replaced.
        """
        with self._open_transaction() as database:
            database.execute(
                "UPDATE trials SET choice = ?, scale = ?, drawn = ?, voted_at = datetime('now') "
                "WHERE rater = ? AND position = ? "
                "AND position = (SELECT min(position) FROM trials WHERE rater = ? AND choice IS NULL)",
                (choice, scale, drawn, rater, position, rater),
            )
            query = "SELECT 1 FROM trials WHERE rater = ? AND position = ? AND choice = ?"
            return database.execute(query, (rater, position, choice)).fetchone() is not None

    def read_votes(self) -> list[Vote]:
        with self._open_transaction() as database:
            rows = database.execute(
                "SELECT name, video, CASE WHEN swapped THEN 1 - choice ELSE choice END, scale, drawn FROM trials "
                "JOIN raters ON rater = token WHERE choice IS NOT NULL ORDER BY raters.rowid, position"
            )
            return [Vote(*row) for row in rows]

    @contextmanager
    def _open_transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(make_database_uri(self.database), uri=True, timeout=30)) as database:
                # With the default, synchronous = FULL, a power failure just after a commit can still roll it back.
                database.executescript("PRAGMA synchronous = EXTRA; PRAGMA fullfsync = ON")
                with database:
                    yield database
        except sqlite3.Error as error:
            raise InputError(f"Cannot use {self.database}: {error}.") from error


def make_database_uri(path: PurePath) -> str:
    """Return a URI that opens `path` and never creates it. `as_uri` gives a UNC path a host, which SQLite rejects."""
    return f"file:{quote(os.fsencode(path), safe='')}?mode=rw"
