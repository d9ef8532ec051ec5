import dataclasses
import functools
import hashlib
import http.server
import threading
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
import torch

import flickerlab
import footage
from flickerlab.networks import catalog
from flickerlab.networks.weights import Hub, Url, Weights

# Stored limits files identify the weights by these hashes.
PUBLISHED_TENSOR_HASHES = {
    "lpips-vgg": "9153a2043dccf3b525d4f13db916e93ef040548ea923b6f2100de5ebac141a78",
    "lpips-alex": "718a8b40b0d22f96192d34ab93c0db5c7943558ff6c2407f44812dce2f29b5f4",
    "raft-small": "e996c3b7d4b3862b29b318c7e5858697fb483d36be67094346325f81dd7a6643",
}


@pytest.fixture
def weights_directory(tmp_path, monkeypatch):
    (directory := tmp_path / "weights").mkdir()
    monkeypatch.setenv("FLICKERLAB_WEIGHTS", str(directory))
    return directory


def test_download_is_verified_and_cached(data, weights_directory, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=data / "weights")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        valid, mismatched, absent = (
            dataclasses.replace(catalog.RAFT_SMALL, origin=Url(f"http://127.0.0.1:{server.server_port}/{name}.pth"))
            for name in ("raft-small", "realesr-animevideov3", "absent")
        )
        try:
            assert len(valid.load().tensors) == 106
            with pytest.raises(flickerlab.WeightsError, match="does not match the pinned hash"):
                mismatched.load()
            with pytest.raises(flickerlab.WeightsError, match=r"(?s)404.*FLICKERLAB_WEIGHTS"):
                absent.load()
        finally:
            server.shutdown()
    assert valid.load().sha256 == PUBLISHED_TENSOR_HASHES["raft-small"]
    assert absent.find_local_copy() is None


def test_missing_weights_exit_with_status_2(command, weights_directory, monkeypatch, tmp_path):
    def raise_connection_error(*_, **__):
        raise ConnectionError("no network")

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_, **__: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", raise_connection_error)
    status, output, errors = command("check", footage.save_clip(tmp_path / "a.mkv", footage.make_scene(2)))
    assert (status, output) == (2, "")
    assert "timm/vgg16.tv_in1k" in errors
    assert "FLICKERLAB_WEIGHTS" in errors


@pytest.mark.parametrize("content", [b"", b"<html>", None])
def test_verify_rejects_mismatched_weights(command, weights_directory, content):
    path = weights_directory / "raft-small.pth"
    torch.save({"weight": torch.ones(3)}, path) if content is None else path.write_bytes(content)
    status, _, errors = command("weights", "verify", "raft-small")
    assert status == 2
    assert str(path) in errors


def test_weights_command_fetches_lists_and_verifies(command):
    assert command("weights", "fetch")[0] == 0
    assert "vgg16: matches" in command("weights", "verify")[1]
    assert all(name in command("weights")[1] for name in catalog.CATALOG)


@pytest.mark.parametrize("name", PUBLISHED_TENSOR_HASHES)
def test_legacy_checkpoints_load_with_their_released_hashes(request, name):
    if name == "raft-small":
        request.getfixturevalue("data")
    weights = catalog.CATALOG[name]
    loaded, expected = weights.load(), footage.load_trusted_checkpoint(weights.find_local_copy())
    assert loaded.sha256 == PUBLISHED_TENSOR_HASHES[name]
    assert list(loaded.tensors) == list(expected)
    assert all(np.array_equal(loaded.tensors[key], tensor) for key, tensor in expected.items())


def test_pickle_is_not_parsed_on_hash_mismatch(weights_directory, monkeypatch):
    (weights_directory / "vgg.pth").write_bytes(catalog.LPIPS_VGG.find_local_copy().read_bytes() + b"\0")
    monkeypatch.setattr("flickerlab.networks.checkpoint.read_checkpoint", lambda _: pytest.fail("The file was parsed"))
    with pytest.raises(flickerlab.WeightsError, match=r"SHA-256 \w+\.\.\. does not match the pinned hash"):
        catalog.LPIPS_VGG.load(repair=True)


@pytest.fixture
def hub_weights(tmp_path, monkeypatch, weights_directory):
    """Catalog entry `tiny`, served by a local mock of the Hub with one revision."""
    values, revision = np.arange(64, dtype=np.float32), "ab" * 20
    content = safetensors.numpy.save({"weight": values})

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200 if self.path == f"/owner/tiny/resolve/{revision}/model.safetensors" else 404)
            self.send_header("X-Repo-Commit", revision)
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(content)

        def log_message(self, *_):
            pass

    digest = hashlib.sha256(values.tobytes()).hexdigest()
    weights = Weights("tiny", "", Hub("owner/tiny", revision), ("tiny.safetensors",), tensors_sha256=digest)
    monkeypatch.setitem(catalog.CATALOG, "tiny", weights)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        endpoint, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub" / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield weights
        server.shutdown()


@pytest.mark.parametrize("is_hub_cache_writable", [True, False])
def test_fetch_repairs_a_damaged_download(command, hub_weights, tmp_path, is_hub_cache_writable):
    if not is_hub_cache_writable:
        (tmp_path / "hub").touch()
    assert command("weights", "fetch", "tiny")[0] == 0
    blob = Path(hub_weights.find_local_copy()).resolve()
    assert blob.is_relative_to(tmp_path / "hub") == is_hub_cache_writable
    blob.chmod(0o644)
    blob.write_bytes(blob.read_bytes()[:-1] + b"\1")
    status, _, errors = command("weights", "verify", "tiny")
    assert (status, "flickerlab weights fetch tiny" in errors) == (2, True)
    assert command("weights", "fetch", "tiny")[0] == 0
    assert command("weights", "verify", "tiny")[0] == 0


def test_every_hub_file_has_a_pinned_revision():
    origins = [weights.origin for weights in catalog.CATALOG.values() if isinstance(weights.origin, Hub)]
    assert [len(bytes.fromhex(origin.revision)) for origin in origins] == [20] * 3
