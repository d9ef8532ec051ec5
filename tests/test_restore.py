import re
import signal
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import flickerlab
import footage
from benchmarks.deflicker import read_frames
from benchmarks.restore import compute_psnr, restore_in_one_pass
from flickerlab.errors import InputError, UsageError, WeightsError
from flickerlab.restore import upscale
from flickerlab.restore.models.files import save_model
from flickerlab.restore.models.network import TemporalRestorer
from flickerlab.restore.models.restorer import Restorer
from flickerlab.restore.upscaling import run as upscaling
from flickerlab.restore.upscaling.tiling import Tiling
from flickerlab.restore.upscaling.winograd import patch_winograd_convolutions
from flickerlab.video.read import open_clip
from video.encoding import encode_video


class NeighborBlendModel(Restorer):
    """Upscales by 2 and blends each frame with one previous and two following frames."""

    scale, context = 2, (1, 2)

    def restore(self, frames):
        padded = frames[:, torch.arange(-2, frames.shape[1] + 2).clamp(0, frames.shape[1] - 1)]
        mixed = 0.4 * frames + 0.2 * (padded[:, 1:-3] + padded[:, 3:-1] + padded[:, 4:])
        return functional.interpolate(mixed[0], scale_factor=2, mode="bicubic")[None]


def test_tiles_match_whole_frames_with_a_real_upscaler(data, tmp_path, command):
    small = footage.add_noise(footage.load_excerpt("blackswan", 0, 2, width=160))[:, :53, :131].copy()
    source, weights = footage.save_clip(tmp_path / "in.mkv", small), data / "weights/realesr-animevideov3.pth"
    status, stdout, _ = command("restore", source, "--model", weights, "-o", tmp_path / "out.mkv", "--tile", 96)
    assert status == 0
    assert re.search(r"2 frame\(s\) of 524x212.*median \d+\.\d ms", stdout, re.DOTALL)
    assert compute_psnr(read_frames(tmp_path / "out.mkv"), footage.run_real_esrgan(small)) > 60


@pytest.mark.parametrize("seed", range(12))
def test_tile_weights_sum_to_one_and_origins_are_aligned(seed):
    rng = np.random.default_rng(seed)
    width, height, side = rng.integers(32, [150, 150, 70]).tolist()
    overlap, multiple = int(rng.integers(side // 3 + 1)) * (seed > 0), int(rng.choice([1, 4, 16]))
    coordinates = np.dstack([*np.mgrid[:height, :width], np.ones((height, width))]).astype(np.uint8)

    def upscale_tiles(tiles, box):
        assert not ((255 * tiles[0, :2, 0, 0]).round() % multiple).any()
        assert max(tiles.shape[2:]) <= side + 4 * (multiple - 1)
        return functional.interpolate(tiles, scale_factor=3)

    (tiled,) = Tiling(side, overlap, 3, multiple).run(
        upscale_tiles, list(open_clip(coordinates[None]).iter_frames()), slice(1)
    )
    np.testing.assert_allclose(255 * tiled, coordinates.repeat(3, 0).repeat(3, 1), atol=1e-3)


@pytest.mark.parametrize("chunk", [1, 4, None])
def test_chunks_match_whole_shots_and_context_stops_at_cut(tmp_path, chunk):
    shots = [footage.make_scene(9, (64, 48)), footage.make_scene(7, (64, 48), seed=5)[:, ::-1].copy()]
    result = upscale(np.concatenate(shots), tmp_path / "out", model=NeighborBlendModel(), tile=40, chunk=chunk)
    assert (result.frames, result.size) == (16, (128, 96))
    assert (
        compute_psnr(
            read_frames(tmp_path / "out"),
            np.concatenate([restore_in_one_pass(NeighborBlendModel(), shot) for shot in shots]),
        )
        > 70
    )


def test_recurrent_model_chunks_include_warm_up_frames(tmp_path):
    torch.manual_seed(0)
    model = TemporalRestorer(scale=2, propagation="recurrent", channels=8, blocks=0)
    torch.nn.init.normal_(model.decode[-2].weight, std=0.1)
    save_model(model, tmp_path / "model.safetensors")
    clip = footage.make_scene(18, (48, 32), speed=0.5)
    upscale(clip, tmp_path / "out", model=tmp_path / "model.safetensors", chunk=6)
    assert compute_psnr(read_frames(tmp_path / "out"), restore_in_one_pass(model, clip)) > 50


def test_temporal_model_tiles_use_full_frame_flow(tmp_path):
    torch.manual_seed(0)
    model = TemporalRestorer(scale=1, propagation="window", channels=8, blocks=0, window=3)
    torch.nn.init.normal_(model.decode[-2].weight, std=0.1)
    clip = footage.add_noise(footage.make_scene(4, (128, 96)), 0.05)
    upscale(clip, tmp_path / "out", model=model, tile=80, overlap=20)
    assert compute_psnr(read_frames(tmp_path / "out"), restore_in_one_pass(model, clip)) > 70


class ConvolutionModel(Restorer):
    scale = 1

    def __init__(self, middle):
        super().__init__()
        torch.manual_seed(0)
        self.middle, self.first, self.last = middle, nn.Conv2d(3, 32, 1), nn.Conv2d(32, 3, 1)
        self.padded, self.valid = nn.Conv2d(32, 32, 3, padding=1), nn.Conv2d(32, 32, 3, bias=False)
        self.leaky, self.learned = nn.LeakyReLU(0.2, inplace=True), nn.PReLU(32)
        nn.init.normal_(self.learned.weight)

    def restore(self, frames):
        return 0.5 + self.last(self.middle(self, self.first(frames[0])))[None]


@pytest.mark.parametrize(
    ("middle", "fused"),
    [
        (lambda net, x: net.leaky(net.valid(net.learned(net.padded(net.leaky(x))))), 2),
        (lambda net, x: net.learned(convolved := net.padded(x)) + convolved, 0),
        (lambda net, x: net.leaky(net.padded(x).add_(x)), 0),
        (lambda net, x: net.padded(net.leaky(net.padded(x))), 0),
        (lambda net, x: net.padded(x.contiguous()).view(-1, *x.shape[2:]).view(-1).view(x.shape), None),
    ],
    ids=["plain", "pre-activation reused", "modified in place", "used twice", "requires contiguous layout"],
)
def test_winograd_patch_preserves_output(middle, fused):
    model, clip = ConvolutionModel(middle).eval(), footage.to_tensor(footage.make_scene(1, (37, 33)))[None]
    with torch.no_grad():
        expected = model(clip)
        assert patch_winograd_convolutions(model) == (fused is not None)
        torch.testing.assert_close(model(clip), expected, atol=1e-5, rtol=0)
    assert sum(getattr(layer.forward, "_slopes", None) is not None for layer in model.modules()) == (fused or 0)


def test_upscale_leaves_model_argument_trainable(tmp_path):
    model = ConvolutionModel(lambda net, x: net.padded(x))
    upscale(clip := footage.make_scene(1), tmp_path / "out", model=model)
    model(footage.to_tensor(clip)[None]).sum().backward()
    assert model.padded.weight.grad.any()


def test_chunk_context_prevents_seams(tmp_path):
    class WarmUpModel(Restorer):
        scale, context = 1, (6, 0)

        def restore(self, frames):
            return frames * (0.94 + 0.01 * torch.arange(frames.shape[1]).clamp(max=6))[:, None, None, None]

    clip = footage.make_scene(32, (64, 48), speed=0.5)
    upscale(clip, tmp_path / "out", model=WarmUpModel(), chunk=8)
    plain = np.concatenate([restore_in_one_pass(WarmUpModel(), part) for part in np.split(clip, 4)])
    seams = [flickerlab.measure(output, source=clip, metrics="seam").events for output in (tmp_path / "out", plain)]
    assert [[event.period for event in events] for events in seams] == [[], [8]]


def test_processed_frames_are_released(tmp_path, monkeypatch):
    run, references, counts = Tiling.run, [], []

    def run_and_track_references(self, model, frames, output_slice):
        images = run(self, model, frames, output_slice)
        references.extend(weakref.ref(item) for item in (*frames[output_slice], *images))
        counts.append(sum(item() is not None for item in references))
        return images

    monkeypatch.setattr(Tiling, "run", run_and_track_references)
    source = footage.save_clip(tmp_path / "in.mkv", footage.make_scene(60, (48, 32), speed=0.5))
    upscale(source, tmp_path / "out.mkv", model=NeighborBlendModel(), chunk=5)
    assert max(counts) == max(counts[:3]) < 20


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("--model in.mkv -o out.mkv", "as a model"),
        ("--model none.pth -o out.mkv", "does not exist"),
        ("--model model -o in.mkv", "over the input"),
        ("--model model -o model", "over the input"),
        ("--model model -o in.mkv/frames", "Not a directory"),
        ("--model model -o out.mkv --tile 64 --overlap 40", "overlap must be"),
        ("--model model -o out.mkv --chunk 0", "at least 1 frame"),
    ],
)
def test_invalid_arguments_are_rejected_before_inference(tmp_path, command, monkeypatch, arguments, expected_message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(Tiling, "run")
    footage.save_clip("in.mkv", footage.make_scene(2))
    save_model(TemporalRestorer(channels=1, blocks=0), "model")
    status, _, message = command("restore", "in.mkv", *arguments.split())
    assert (status, expected_message in message) == (2, True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.mkv", "model"]


def test_invalid_clips_are_rejected_before_inference(tmp_path, monkeypatch):
    monkeypatch.delattr(Tiling, "run")
    with pytest.raises(InputError, match="At 2x, the output is 18000x64"):
        upscale(np.zeros((1, 32, 9000, 3), np.uint8), tmp_path / "out", model=NeighborBlendModel())
    source = encode_video(tmp_path / "in.y4m", footage.make_scene(8), "rawvideo")
    source.write_bytes(source.read_bytes()[:-100])
    with pytest.raises(InputError, match="partway"):
        upscale(source, tmp_path / "out.mkv", model=NeighborBlendModel())


@pytest.mark.parametrize(("fault", "expected_error"), [(torch.nan, WeightsError), (torch.OutOfMemoryError, UsageError)])
def test_model_failure_leaves_no_output_file(tmp_path, fault, expected_error):
    class FailingModel(NeighborBlendModel):
        def restore(self, frames):
            if fault is torch.OutOfMemoryError:
                raise fault
            return super().restore(frames) * fault

    with pytest.raises(expected_error):
        upscale(footage.make_scene(2), tmp_path / "out", model=FailingModel())
    assert list(tmp_path.iterdir()) == []


def test_sigterm_leaves_no_partial_file(tmp_path, command, monkeypatch):
    run, file_counts = Tiling.run, []

    def run_until_sigterm(*arguments):
        file_counts.append(len(list(tmp_path.iterdir())))
        if len(file_counts) == 30:
            signal.raise_signal(signal.SIGTERM)
        return run(*arguments)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Tiling, "run", run_until_sigterm)
    footage.save_clip("in.mkv", footage.make_scene(40, (48, 32), speed=0.5))
    save_model(TemporalRestorer(channels=1, blocks=0, propagation="none"), "model")
    assert command("restore", "in.mkv", "--model", "model", "-o", "out.mkv")[0] == 128 + signal.SIGTERM
    assert (file_counts[-1], sorted(path.name for path in tmp_path.iterdir())) == (3, ["in.mkv", "model"])


def test_float16_overflow_is_retried_in_float32():
    class OverflowingModel(Restorer):
        def restore(self, frames):
            return functional.conv2d(frames[0], 1e6 * torch.eye(3)[..., None, None])[None] / 1e6

    notes, frames = [], torch.rand(1, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    runner = upscaling._TileRunner(OverflowingModel(), torch.device("cpu"), True, notes.append)
    torch.testing.assert_close(runner(frames, None), frames)
    assert (runner.half, len(notes)) == (False, 1)


class MeanSubtractionModel(Restorer):
    scale, supports_tiling = 1, False

    def restore(self, frames):
        return frames - frames.mean() + 0.5


def test_untileable_model_gets_whole_frames_within_memory_limit(tmp_path, monkeypatch):
    clip, notes = (
        footage.quantize_to_uint8(footage.make_scene(1, (640, 64)) / 255 * np.linspace(0.3, 1, 640)[:, None]),
        [],
    )
    upscale(clip, tmp_path / "whole", model=MeanSubtractionModel(), warn=notes.append)
    assert np.abs(read_frames(tmp_path / "whole") - (clip - clip.mean() + 127.5).clip(0, 255)).max() < 0.51
    assert notes == []
    monkeypatch.setattr("flickerlab.restore.upscaling.tiling.get_memory_limit", lambda: 2_000_000)
    upscale(clip, tmp_path / "tiled", model=MeanSubtractionModel(), warn=notes.append)
    assert "memory allows only tiles of" in notes[0]
