import sqlite3
import subprocess
import sys

import pytest

import flickerlab
import footage
from flickerlab.flow.dis import Dis
from flickerlab.networks.lpips import Lpips
from flickerlab.pipeline.cache import Cache, make_key

TRUTH = footage.make_scene(16, (64, 48))
OUTPUT = footage.add_noise(TRUTH, 0.004)


@pytest.fixture
def calls(monkeypatch):
    """The names of the LPIPS and optical flow calls, in call order."""
    call_names = []
    for owner, name, method in ((Lpips, "compute_maps", Lpips.compute_maps), (Dis, "estimate_flow", Dis.estimate_flow)):

        def record_call(*arguments, original=method, name=name):
            call_names.append(name)
            return original(*arguments)

        monkeypatch.setattr(owner, name, record_call)
    return call_names


def test_second_candidate_reuses_cached_reference_features(calls):
    flickerlab.check(OUTPUT, TRUTH)
    calls.clear()
    second_output = footage.add_noise(TRUTH, 0.004, seed=1)
    cached = flickerlab.check(second_output, TRUTH)
    assert calls == ["compute_maps"] * 15
    assert cached == flickerlab.check(second_output, TRUTH, cache=False)


def test_cache_key_includes_content_and_role(tmp_path):
    path = tmp_path / "out.mkv"
    for clip, role in ((OUTPUT, "reference"), (footage.add_noise(TRUTH, 0.05), "reference"), (OUTPUT, "source")):
        footage.save_clip(path, clip[:5])
        anchor = {role: footage.add_noise(TRUTH[:5], 0.01)}
        assert flickerlab.check(path, **anchor) == flickerlab.check(path, **anchor, cache=False)


def test_interrupted_run_resumes_with_identical_result(calls):
    def raise_interrupt(stage, done, total):
        if stage == "Measuring" and done > total / 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        flickerlab.check(OUTPUT, TRUTH, progress=raise_interrupt)
    resumed = flickerlab.check(OUTPUT, TRUTH)
    assert calls.count("compute_maps") == 2 * 15
    assert resumed == flickerlab.check(OUTPUT, TRUTH, cache=False)


def test_corrupt_entries_are_recomputed(cache_directory):
    expected = flickerlab.check(OUTPUT[:4], TRUTH[:4])
    with sqlite3.connect(next(cache_directory.glob("*.sqlite"))) as database:
        for table in ("readings", "flows"):
            database.execute(f"UPDATE {table} SET value = zeroblob(length(value))")
    assert flickerlab.check(OUTPUT[:4], TRUTH[:4]) == expected


def test_corrupt_database_does_not_change_metrics(cache_directory):
    (cache_directory / "work-1.sqlite").write_bytes(b"not a database" * 100)
    result = flickerlab.check(OUTPUT[:4], TRUTH[:4])
    assert result.metrics == flickerlab.check(OUTPUT[:4], TRUTH[:4], cache=False).metrics
    assert "cache" in result.notes[-1]


def test_full_disk_rolls_back_write_and_preserves_entries(tmp_path):
    cache = Cache(tmp_path / "work.sqlite", 10**9)
    cache.put("readings", {b"first": b"kept"})
    cache._database.execute("PRAGMA max_page_count = 10")
    cache.put("readings", {b"small": b"x", b"large": bytes(10**6)})
    assert "full" in cache.error_message
    reopened = Cache(tmp_path / "work.sqlite", 10**9)
    assert [reopened.get("readings", key) for key in (b"first", b"small", b"large")] == [b"kept", None, None]


WRITER_SCRIPT = """
import sys, pathlib
from flickerlab.pipeline.cache import Cache, make_key
cache = Cache(pathlib.Path(sys.argv[1]), 300_000)
for index in range(100):
    cache.put("flows", {make_key(sys.argv[2], index): bytes([index]) * 20_000})
    cache.put("readings", {make_key(sys.argv[2], index): bytes([index])})
sys.exit(cache.error_message)
"""


def test_concurrent_writers_respect_size_limit(tmp_path):
    path = tmp_path / "work.sqlite"
    writers = [subprocess.Popen([sys.executable, "-c", WRITER_SCRIPT, path, name]) for name in "ab"]
    assert [writer.wait(60) for writer in writers] == [0, 0]
    assert path.stat().st_size < 350_000
    cache = Cache(path, 300_000)
    assert all(cache.get("readings", make_key(name, index)) == bytes([index]) for name in "ab" for index in range(100))
    assert cache.get("flows", make_key("a", 0)) is None
