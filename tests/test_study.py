"""Study creation, the HTTP server, and scripted rating in a browser. All votes are synthetic."""

import csv
import json
import re
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

import flickerlab
import footage
from flickerlab.opinion.study import prepare
from flickerlab.opinion.study.server import make_app
from flickerlab.opinion.study.store import Study
from flickerlab.video.read import open_clip

MARKUP = "=<img src=x onerror=document.title='ran'>[bold]\x1b[2J"
# Marker colour that identifies each method, ordered from worst to best.
COLORS = {MARKUP: (200, 40, 40), "secret": (40, 180, 60), "Ground truth": (30, 60, 210)}
VOTE_PAYLOAD = {"choice": 4, "scale": 1, "drawn": 1}


@pytest.fixture(scope="module")
def method_directories(tmp_path_factory):
    root = tmp_path_factory.mktemp("clips")
    for number, color in enumerate(COLORS.values()):
        clip = footage.add_noise(footage.make_scene(5, (240, 48)), number / 50)
        clip[:, :24, :24] = color
        footage.save_clip(root / str(number) / "walk.mkv", clip, frame_rate=4)
    return {name: root / str(number) for number, name in enumerate(COLORS)}


def create_test_study(directory, method_directories, **options):
    *candidates, (_, reference) = method_directories.items()
    return flickerlab.create_study(directory, dict(candidates), reference, **options)


@pytest.fixture
def study(method_directories, tmp_path):
    return create_test_study(tmp_path / "study", method_directories)


def decode_luma(path):
    return np.stack([frame.read_luma() for frame in open_clip(path).iter_frames()]) * 255


def test_encoding_preserves_one_level_flicker_adds_none_and_ping_pongs(data, tmp_path, monkeypatch):
    monkeypatch.setattr(prepare, "_MAX_BUFFERED_PIXELS", 0)
    steady = footage.load_excerpt("blackswan", frame_count=12, crop=(128, 96)).clip(8, 240)
    flickering = steady.copy()
    flickering[::2, 32:48, 32:48] += 1
    paths = {
        name: footage.save_clip(tmp_path / f"{name}.mkv", clip, frame_rate=6)
        for name, clip in (("a", steady), ("b", flickering))
    }
    pair_study = flickerlab.create_study(tmp_path / "s", [paths["b"]], paths["a"], mode="pairs")
    order = [*range(12), *range(10, 0, -1), *range(8)]
    halves = dict(
        zip(
            pair_study.design.videos[0].methods,
            np.split(decode_luma(pair_study.get_video_path(0)), 2, axis=2),
            strict=True,
        )
    )
    error = halves["Ground truth"] - decode_luma(paths["a"])[order]
    assert np.sqrt(np.mean(error**2)) < 0.7
    assert np.ptp(error.mean(axis=(1, 2))) < 0.1
    patch = (halves["b"] - halves["Ground truth"])[:, 32:48, 32:48].mean(axis=(1, 2))
    # Limited-range luma has 220 levels and RGB has 256, so some 1-level steps are quantised away before encoding.
    before, after = (np.rint(clip @ (0.2126, 0.7152, 0.0722) * 219 / 255) * 255 / 219 for clip in (steady, flickering))
    assert patch == pytest.approx((after - before)[order, 32:48, 32:48].mean(axis=(1, 2)), abs=0.12)
    assert patch[::2].min() > 0.7
    assert not open_clip(pair_study.get_video_path(0)).info.guessed


def test_long_clip_is_truncated_and_crop_is_centred(command, tmp_path):
    clip = footage.make_scene(25, (65, 49))
    path = footage.save_clip(tmp_path / "a.mkv", clip, frame_rate=2)
    status, out, _ = command("study", "create", tmp_path / "s", f"x={path}", "--source", path, "--crop", "33x99")
    assert (status, "first 10 seconds" in out, "centre" in out) == (0, True, True)
    assert np.abs(decode_luma(Study(tmp_path / "s").get_video_path(0)) - decode_luma(path)[:20, :48, 16:48]).mean() < 1


@pytest.mark.parametrize(
    ("count", "size", "rate", "message"),
    [(4, 240, 4, "number of frames"), (5, 64, 4, "size"), (5, 240, 8, "frame rate")],
)
def test_mismatched_length_size_or_frame_rate_is_rejected(count, size, rate, message, method_directories, tmp_path):
    mismatched = footage.save_clip(tmp_path / "walk.mkv", footage.make_scene(count, (size, 48)), frame_rate=rate)
    with pytest.raises(flickerlab.PairingError, match=message):
        flickerlab.create_study(tmp_path / "s", [mismatched], method_directories["secret"])
    assert not (tmp_path / "s").exists()


def test_interrupted_creation_can_be_retried(method_directories, tmp_path):
    def raise_interrupt(stage, done, total):
        if done > 30:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        create_test_study(tmp_path, method_directories, progress=raise_interrupt)
    assert len(create_test_study(tmp_path, method_directories).design.videos) == 3


def test_study_files_are_never_overwritten(study, method_directories, command):
    study.record_vote(study.register_rater("a"), 0, 4, 1, 1)
    with pytest.raises(flickerlab.UsageError, match="already contains a study"):
        create_test_study(study.directory, method_directories)
    for target in (study.database, study.get_video_path(0), method_directories["secret"] / "walk.mkv"):
        assert "write over" in command("study", "analyse", study.directory, "--export", target)[2]
    assert len(study.read_votes()) == 1
    with closing(sqlite3.connect(study.database)) as database:
        database.execute("PRAGMA user_version = 2")
    assert "format 2" in command("study", "analyse", study.directory)[2]


def test_responses_do_not_identify_methods(study):
    client, distinct_responses = make_app(study, set()).test_client(), set()
    state = client.post("/raters", json={"name": "a"}).json
    while state["trial"]:
        address = f"/raters/{state['rater']}/{state['done']}"
        with (
            client.get(address) as full_response,
            client.get(address, headers={"Range": "bytes=10-19"}) as range_response,
        ):
            assert (range_response.status_code, range_response.data) == (206, full_response.data[10:20])
            assert b"secret" not in full_response.data
            distinct_responses.add(
                json.dumps([state["trial"], [pair for pair in full_response.headers if pair[0] != "Date"]])
            )
        state = client.post(address, json=VOTE_PAYLOAD).json
    assert (state["done"], len(distinct_responses)) == (3, 1)


def test_server_rejects_invalid_and_cross_origin_requests(study, tmp_path):
    client = make_app(study, {"127.0.0.1"}).test_client()
    rater = client.post("/raters", json={"name": "Ann"}).json["rater"]
    first = f"/raters/{rater}/0"
    for path in (
        "/study.sqlite",
        "/page/../server.py",
        "/page/%2e%2e/server.py",
        f"/videos/{study.get_video_path(0).name}",
        "/raters/x/0",
    ):
        assert client.get(path).status_code == 404
    for headers in (
        {"Origin": "http://other.example"},
        {"Origin": "null"},
        {"Origin": "http://localhost:1"},
        {"Host": "other.example"},
    ):
        assert client.post(first, json=VOTE_PAYLOAD, headers=headers).status_code == 403
    assert client.get("/study", headers={"Host": "other.example"}).status_code == 403
    assert client.post(first, data=json.dumps(VOTE_PAYLOAD), content_type="text/plain").status_code == 403
    for invalid_fields in ({"choice": 0}, {"choice": "4"}, {"choice": True}, {"scale": float("nan")}):
        assert client.post(first, json=VOTE_PAYLOAD | invalid_fields).status_code == 400
    assert client.post("/raters", json={"name": " "}).status_code == 400
    assert client.post(f"/raters/{rater}/1", json=VOTE_PAYLOAD).status_code == 409
    assert study.read_votes() == []

    assert [client.post(first, json=VOTE_PAYLOAD | {"choice": n}).status_code for n in (4, 4, 2)] == [200, 200, 409]
    assert [vote.value for vote in study.read_votes()] == [4]
    assert client.post("/raters", json={"name": " ANN"}).json["done"] == 1
    video_path = study.get_video_path(study.get_next_trial(rater).video)
    video_path.symlink_to(video_path.rename(tmp_path / "outside.mp4"))
    assert client.get(f"/raters/{rater}/1").status_code == 503


@contextmanager
def run_server(directory, port=0):
    """Run `study serve` in a subprocess, yield the regex match of its URL, and stop it with SIGKILL."""
    with subprocess.Popen(
        [sys.executable, "-m", "flickerlab", "study", "serve", directory, f"--port={port}"], stdout=subprocess.PIPE
    ) as server:
        try:
            yield re.search(r"http://127\.0\.0\.1:(\d+)/", server.stdout.readline().decode())
        finally:
            server.kill()


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])


def register_rater(page, address):
    page.goto(address)
    expect(page.get_by_text("may flash or flicker")).to_be_visible()
    expect(page.locator("#start")).to_be_enabled()
    assert page.evaluate("document.querySelector('video').currentSrc") == ""
    page.get_by_label("Your name").fill(MARKUP)
    page.keyboard.press("Enter")


def run_trial(page, number, corners=((0, 0),)):
    """Play trial `number` and return the rank of the method at each of `corners`, identified by marker colour.

    Also asserts that voting is disabled until playback ends.
    """
    expect(page.locator("#progress")).to_contain_text(f"Video {number} of")
    colors = page.evaluate(
        """corners => new Promise(resolve => {
            const video = document.querySelector("video"), context = document.querySelector("canvas").getContext("2d");
            video.requestVideoFrameCallback(() => requestAnimationFrame(function pollCanvas() {
                const colors = corners.map(([x, y]) => [...context.getImageData(x + 8, y + 8, 1, 1).data]);
                colors[0][3] ? resolve(colors) : requestAnimationFrame(pollCanvas);
            }));
        })""",
        corners,
    )
    page.keyboard.press("1")
    expect(page.locator("#choices button").first).to_be_disabled()
    page.evaluate("document.querySelector('video').playbackRate = 16")
    expect(page.locator("#choices button").first).to_be_enabled(timeout=20_000)
    color_errors = np.abs(np.array(colors)[:, None, :3] - list(COLORS.values()))
    # Without a GPU, Chromium's error in saturated blue matches a blue coefficient of 2.0 instead of BT.709's 2.11.
    (sides, ranks) = np.nonzero((color_errors <= (3, 3, 9)).all(axis=2))
    assert len(sides) == len(corners)
    return ranks


def test_browser_acr_votes_persist_after_server_sigkill(browser, study, method_directories, command, tmp_path):
    page, errors = browser.new_page(device_scale_factor=2), []
    page.on("pageerror", errors.append)
    with run_server(study.directory) as address:
        register_rater(page, address[0])
        for number in (1, 2):
            page.keyboard.press("135"[run_trial(page, number)[0]])
        run_trial(page, 3)
        assert page.locator("canvas").bounding_box()["width"] == 240 / 2
    assert len(study.read_votes()) == 2
    page.keyboard.press("2")
    expect(page.get_by_role("alert")).to_contain_text("not confirmed")
    with run_server(study.directory, address[1]):
        register_rater(page, address[0])
        expect(page.locator("#summary")).to_have_text(f"{MARKUP} has answered 2 of 3.")
        page.keyboard.press("Enter")
        page.keyboard.press("135"[run_trial(page, 3)[0]])
        expect(page.get_by_text("Thank you")).to_be_visible()
    assert (page.title(), page.locator("img").count(), errors) == ("Viewing study", 0, [])

    status, out, err = command("study", "analyse", study.directory, "--export", tmp_path / "mos.csv", "--json", "-")
    assert (status, "[bold]\\x1b[2J" in err) == (0, True)
    assert [json.loads(out)["methods"][name]["value"] for name in COLORS] == [1, 3, 5]
    bad, good = csv.DictReader((tmp_path / "mos.csv").read_text().splitlines())
    originals = [str(method_directories[name] / "walk.mkv") for name in ("secret", "Ground truth")]
    assert [good[column] for column in ("output", "reference", "mos", "source")] == [*originals, "3.0", "walk"]
    assert bad["method"].startswith("'=")


def test_browser_pair_votes_map_to_selected_method(browser, method_directories, tmp_path):
    study = create_test_study(tmp_path, method_directories, mode="pairs", question=MARKUP)
    study.register_rater(MARKUP)
    with closing(sqlite3.connect(study.database)) as database, database:
        database.execute("UPDATE trials SET swapped = position % 2")
    page = browser.new_page()
    with run_server(study.directory) as address:
        register_rater(page, address[0])
        for number in (1, 2):
            better = run_trial(page, number, [(0, 0), (256, 0)]).argmax()
            if number == 2:
                page.keyboard.press("Escape")
                expect(page.locator("canvas")).to_be_hidden()
                page.keyboard.press("Enter")
                better = run_trial(page, number, [(0, 0), (256, 0)]).argmax()
            page.keyboard.press(["ArrowLeft", "ArrowRight"][better])
        expect(page.locator("#progress")).to_contain_text("Video 3")
        page.set_viewport_size({"width": 220, "height": 600})
        expect(page.locator("#scaled")).to_contain_text("Shrunk to 91%")
        better = run_trial(page, 3, [(0, 0), (0, 64)]).argmax()
        assert page.locator("#question").text_content() == MARKUP
        page.get_by_role("button", name=["Top", "Bottom"][better]).click()
        expect(page.get_by_text("Thank you")).to_be_visible()
    analysis = flickerlab.analyse_study(study.directory)
    assert np.diff([analysis.methods[name].value for name in COLORS]).min() > 0.5
    assert any(note.startswith("1 of the votes were cast on a downscaled") for note in analysis.notes)
