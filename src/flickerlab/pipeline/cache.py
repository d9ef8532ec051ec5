"""A bounded store of feature rows and flows, which any number of processes can share.

Every row is stored as it is extracted, so an interrupted run resumes from here.
"""

import hashlib
import os
import sqlite3
import threading
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from flickerlab.errors import UsageError
from flickerlab.storage import get_cache_directory

SIZE_VARIABLE = "FLICKERLAB_CACHE_GB"
Table = Literal["flows", "readings"]
_EVICTION_ORDER: tuple[tuple[Table, int], ...] = (("flows", 1), ("readings", 256))
_BYTES_USED = """SELECT (page_count - freelist_count) * page_size
    FROM pragma_page_count, pragma_freelist_count, pragma_page_size"""


def make_key(*parts: object) -> bytes:
    return hashlib.blake2b(repr(parts).encode(), digest_size=20).digest()


class Cache:
    """A cache that fails is closed and the run goes on, since no score depends on it."""

    def __init__(self, path: Path | None, max_bytes: int = 0) -> None:
        self.max_bytes = max_bytes
        self.error_message: str | None = None
        self._path = path
        self._lock = threading.Lock()
        self._database: sqlite3.Connection | None = None
        if path is None:
            return
        with self._suppress_errors():
            path.parent.mkdir(parents=True, exist_ok=True)
            self._database = sqlite3.connect(path, timeout=60, check_same_thread=False)
            self._database.executescript("PRAGMA synchronous = OFF; PRAGMA journal_mode = TRUNCATE;")
            for table, _ in _EVICTION_ORDER:
                self._database.execute(f"CREATE TABLE IF NOT EXISTS {table} (key BLOB UNIQUE, checksum, value)")

    @classmethod
    def open(cls) -> Cache:
        size_text = os.environ.get(SIZE_VARIABLE) or "2"
        try:
            max_bytes = int(float(size_text) * 1e9)
        except ValueError, OverflowError:
            raise UsageError(f"{SIZE_VARIABLE} must be a number of gigabytes, got {size_text!r}.") from None
        return cls(get_cache_directory() / "work-1.sqlite" if max_bytes > 0 else None, max_bytes)

    def get(self, table: Table, key: bytes) -> bytes | None:
        with self._suppress_errors():
            if self._database:
                query = f"SELECT checksum, value FROM {table} WHERE key = ?"
                for checksum, value in self._database.execute(query, (key,)).fetchall():
                    if isinstance(value, bytes) and checksum == _compute_checksum(key, value):
                        return value
        return None

    def put(self, table: Table, entries: Mapping[bytes, bytes]) -> None:
        with self._suppress_errors():
            if self._database:
                with self._database:
                    rows = [(key, _compute_checksum(key, value), value) for key, value in entries.items()]
                    self._database.executemany(f"INSERT OR REPLACE INTO {table} VALUES (?, ?, ?)", rows)
                    self._evict_oldest(self._database)

    def close(self) -> None:
        if self._database:
            self._database.close()
            self._database = None

    def _evict_oldest(self, database: sqlite3.Connection) -> None:
        """Oldest first, and flows before feature rows, which cost far more for their size."""
        for table, batch in _EVICTION_ORDER:
            oldest = f"DELETE FROM {table} WHERE rowid IN (SELECT rowid FROM {table} ORDER BY rowid LIMIT {batch})"
            while database.execute(_BYTES_USED).fetchone()[0] > self.max_bytes and database.execute(oldest).rowcount:
                pass

    @contextmanager
    def _suppress_errors(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except (sqlite3.Error, OSError) as error:
                self.error_message = f"the cache {self._path} could not be used ({error}); it is safe to delete"
                self.close()


def _compute_checksum(key: bytes, value: bytes) -> int:
    return zlib.crc32(value, zlib.crc32(key))
