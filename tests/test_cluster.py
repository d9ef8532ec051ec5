"""Results from a local Dask cluster must equal those from a single process."""

import http.client
import os
import signal
from contextlib import closing

import distributed
import numpy as np
import psutil
import pytest

import flickerlab
import footage
from flickerlab.metrics.registry import EXTRACTORS, METRICS
from flickerlab.pipeline.cluster import open_cluster


@pytest.fixture(scope="module")
def client():
    with open_cluster(2, None) as cluster:
        yield cluster._client


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    """Output and reference paths. A patch flickers in frames 6-17, which span several workers' frame ranges."""
    directory, truth = tmp_path_factory.mktemp("clips"), footage.make_scene(24, (128, 96))
    output = truth.astype(int)
    output[6:18, 8:28, 8:28] += 20 * (-1) ** np.arange(12)[:, None, None, None]
    return footage.save_clip(directory / "out.mkv", footage.quantize_to_uint8(output / 255)), footage.save_clip(
        directory / "gt.mp4", truth, 4
    )


@pytest.fixture(scope="module")
def single_process_result(clips):
    return flickerlab.check(*clips, metrics="tof@tecogan,flicker_index", cache=False)


def test_local_cluster_binds_loopback_and_requires_tls(client):
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    listening = [socket for process in processes for socket in process.net_connections() if socket.status == "LISTEN"]
    assert {socket.laddr.ip for socket in listening} == {"127.0.0.1"}
    port = client.cluster.scheduler.http_server.port
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/info/main/workers.html")
        assert connection.getresponse().status == 404
    with pytest.raises((OSError, TypeError)):
        distributed.Client(client.scheduler.address.replace("tls", "tcp"), timeout=1, set_as_default=False)


def test_two_workers_match_single_process(client, clips, single_process_result, monkeypatch):
    assert any(event.first_frame <= 7 and event.last_frame >= 16 for event in single_process_result.events)
    monkeypatch.setattr("flickerlab.pipeline.executor.run_job", pytest.fail)
    assert (
        flickerlab.check(*clips, metrics="tof@tecogan,flicker_index", cache=False, scheduler=client)
        == single_process_result
    )


@pytest.mark.parametrize("clip_names", ["a", "ab"])
def test_comparison_is_distributed_by_clip_or_frame_range(client, tmp_path, monkeypatch, clip_names):
    for seed, name in enumerate(clip_names):
        truth = footage.make_scene(3, (64, 48), seed=seed)
        footage.save_clip(tmp_path / "gt" / f"{name}.mkv", truth)
        footage.save_clip(tmp_path / "ours" / f"{name}.mkv", footage.add_noise(truth, 0.005))
    monkeypatch.chdir(tmp_path)
    arguments = {"candidates": {"ours": "ours"}, "reference": "gt", "metrics": "psnr", "scale": 2, "cache": False}
    expected = flickerlab.compare(**arguments)
    monkeypatch.setattr("flickerlab.pipeline.executor.run_job", pytest.fail)
    actual = flickerlab.compare(**arguments, scheduler=client)
    assert [method.metrics for method in actual.methods] == [method.metrics for method in expected.methods]


def test_content_mismatch_on_worker_raises_input_error(client, clips, tmp_path):
    output = footage.save_clip(tmp_path / "out.mkv", footage.make_scene(24, (128, 96)))

    def overwrite_output(stage, done, total):
        if stage == "Measuring" and not done:
            output.write_bytes(clips[0].read_bytes())

    with pytest.raises(flickerlab.InputError, match="other content"):
        flickerlab.measure(output, clips[1], metrics="psnr", scheduler=client, progress=overwrite_output)


def test_killed_worker_does_not_change_result(client, clips, single_process_result):
    worker_pids = list(client.run(os.getpid).values())[:1]

    def kill_worker(stage, done, total):
        if stage == "Measuring" and 0 < done < total / 2 and worker_pids:
            os.kill(worker_pids.pop(), signal.SIGKILL)

    options = {"metrics": "tof@tecogan,flicker_index", "cache": False, "scheduler": client, "progress": kill_worker}
    assert flickerlab.check(*clips, **options) == single_process_result
    assert not worker_pids


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [(["--workers", "0"], "from 1 to"), (["--workers", "2", "--scheduler", "tcp://127.0.0.1:1"], "only one")],
)
def test_invalid_cluster_options_are_reported(command, clips, options, expected_message):
    exit_code, _, stderr = command("check", clips[0], *options)
    assert (exit_code, expected_message in stderr) == (2, True)


def test_feature_extractors_are_registered_by_name():
    assert all(
        EXTRACTORS[extractor.name] is extractor for metric in METRICS.values() for extractor in metric.extractors
    )
