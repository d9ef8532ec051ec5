"""Tests of the report's images, and of the page in a browser."""

import shutil

import cv2
import numpy as np
import pytest
from playwright.sync_api import sync_playwright

import flickerlab
import footage
from flickerlab.api.evidence.extract import render_visualizations
from flickerlab.report.chart import Chart
from flickerlab.results.result import Check, Diagnosis, Event, Shot, Timeline
from flickerlab.video.read import open_clip

MARKUP = "\"'><img src=x onerror=document.title='ran'><script>document.title='ran'<\\script>{{7*7}}" + "x" * 80
BOX = (120, 40, 16, 16)


@pytest.fixture(scope="module")
def clips():
    truth = footage.make_scene(10, (160, 96))
    output = truth.astype(int)
    output[3:7, 40:56, 120:136] += np.array([30, -30, 30, -30])[:, None, None, None]
    return output.clip(0, 255).astype(np.uint8), truth


def measure_with_event(output, **options):
    result = flickerlab.measure(output, metrics="coverage", cache=False, **options)
    fields = {"box": BOX, "severity": 3, "origin": "added", "description": MARKUP}
    result.events = [Event(kind="local_flicker", first_frame=3, last_frame=6, anchor_frame=3, **fields)]
    return result


def decode_strip(strip, visualization):
    image = cv2.imdecode(np.frombuffer(strip, np.uint8), cv2.IMREAD_COLOR_RGB)
    return image.reshape(len(visualization.frames), *visualization.size[::-1], 3)


def test_strips_are_lossless_and_heatmap_peaks_at_defect(clips):
    output, truth = clips
    result = measure_with_event(output, reference=truth)
    # Simulate --align with a reference that starts one frame earlier.
    result.events[0].anchor_frame += 1
    result.inputs["reference"].frames += 1
    (visualization,) = render_visualizations(
        result, open_clip(output), open_clip(np.concatenate([truth[:1], truth])), None
    )
    assert visualization.frames == range(1, 9)
    for role, clip in (("output", output), ("reference", truth)):
        assert np.array_equal(
            decode_strip(visualization.strips[role], visualization), clip[1:9, *visualization.crop.slices]
        )
    heatmaps = decode_strip(visualization.heatmap, visualization).mean(axis=3)
    rows, columns = np.nonzero(heatmaps[visualization.peak_index] > 100)
    assert (columns.mean() + visualization.crop.x, rows.mean() + visualization.crop.y) == pytest.approx(
        (128, 48), abs=3
    )
    assert heatmaps[0].max() < 5
    assert 40 <= visualization.slice_row < 56


def test_inconsistency_map_peaks_where_flow_differs_from_reference(clips):
    truth, output = clips[1], clips[1].copy()
    output[3:7:2, 36:60, 116:140] = truth[3:7:2, 36:60, 119:143]
    (visualization,) = render_visualizations(
        measure_with_event(output, reference=truth), open_clip(output), open_clip(truth), None
    )
    image, peak = visualization.inconsistency
    rows, columns = np.nonzero(cv2.imdecode(np.frombuffer(image, np.uint8), cv2.IMREAD_GRAYSCALE) > 128)
    assert (columns.mean() + visualization.crop.x, rows.mean() + visualization.crop.y) == pytest.approx(
        (128, 48), abs=4
    )
    assert peak == pytest.approx(3, abs=0.7)
    assert (
        render_visualizations(measure_with_event(output, source=truth), open_clip(output), open_clip(truth), None)[
            0
        ].inconsistency
        is None
    )


def test_source_is_resampled_to_output_size_and_frame_rate(clips):
    output, source = clips[1][:9], footage.scale_clip(clips[1][:9:2], 0.5)
    result = measure_with_event(output, source=source)
    result.events = []
    (visualization,) = render_visualizations(result, open_clip(output), open_clip(source), None)
    source_frames = decode_strip(visualization.strips["source"], visualization).astype(int)
    assert np.abs(source_frames - output[::2].repeat(2, axis=0)[:9, *visualization.crop.slices]).mean() < 6
    assert not visualization.excludes_anchor_change


def test_chart_and_strip_sizes_are_bounded_for_long_4k_clip(clips):
    result = measure_with_event(clips[0])
    result.protocol["area"], length = [0, 0, 3840, 2160], 200_000
    result.shots = [Shot(first_frame=0, last_frame=length - 1, metrics={})]
    full_extent = {"first_frame": 0, "last_frame": length - 1, "box": (0, 0, 3840, 2160), "kind": "shimmer"}
    result.events = [result.events[0].model_copy(update=full_extent)] * 5000
    series = [9.0 * (frame == 777) for frame in range(length)]
    result.timeline = Timeline(first_frame=0, frames_per_point=1, series={"shimmer": series})
    (lane,) = Chart(result).build_lanes()
    assert lane.worst == 9
    assert len(lane.line) < 10_000
    assert len(lane.events) < 500
    long_clip = open_clip(np.broadcast_to(cv2.resize(clips[0][0], (3840, 2160)), (length, 2160, 3840, 3)))
    result.events = result.events[:1]
    (visualization,) = render_visualizations(result, long_clip, None, None)
    assert (len(visualization.frames), visualization.size, visualization.crop.size) == (16, (256, 160), (256, 160))


def test_page_escapes_markup_and_plays_offline_in_browser(clips, tmp_path):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    result = measure_with_event(footage.save_clip(tmp_path / f"{MARKUP}.mkv", clips[0]), reference=clips[1])
    result.verdict, result.notes = "fail", [f"</dd></script>{MARKUP}"]
    result.checks = [Check(name="local_flicker", status="fail", value=3, limit=1, reason=MARKUP)]
    result.diagnosis = [Diagnosis(name="ringing", finding=MARKUP, advice=MARKUP)]
    page_url = flickerlab.write_report(result, tmp_path / "out", reference=clips[1]).page.as_uri()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])
        page, requests, browser_messages = browser.new_page(viewport={"width": 390, "height": 800}), [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", browser_messages.append)
        page.on("pageerror", browser_messages.append)
        page.clock.install()
        page.goto(page_url)
        assert page.locator("h1").text_content() == result.inputs["output"].name
        assert page.title().startswith("FAIL")
        assert (page.locator("script").count(), page.locator("img").count()) == (1, 0)
        page.get_by_text("Protocol and versions").click()
        assert page.evaluate("document.documentElement.scrollWidth") <= 390

        loop = page.get_by_role("img", name="Output", exact=True)
        page.clock.pause_at(page.evaluate("Date.now() / 1000 + 5"))

        def is_animating():
            before = loop.screenshot()
            page.clock.run_for(50)
            return loop.screenshot() != before

        assert not is_animating()
        page.get_by_role("button", name="Play").click()
        assert is_animating()
        page.get_by_role("button", name="Pause").click()
        assert not is_animating()
        page.get_by_role("slider").fill("0")
        assert page.locator("output").text_content() == "frame 1"
    assert [url for url in requests if not url.startswith("data:")] == [page_url]
    assert browser_messages == []
