import json
import sys
from copy import deepcopy
from fractions import Fraction

import pytest
import safetensors.torch
import spandrel
import torch
from spandrel.architectures.Compact import Compact
from spandrel.architectures.SCUNet import SCUNet
from spandrel.architectures.SPAN import SPAN

import footage
from flickerlab import UsageError, WeightsError
from flickerlab.restore.models.files import load_model, save_model
from flickerlab.restore.models.network import TemporalRestorer
from flickerlab.restore.models.restorer import PerFrame
from flickerlab.restore.models.retrofit import Retrofit

CLIP = footage.to_tensor(footage.make_scene(7, (40, 32)))[None, ..., :19, :21]


def make_compact_state(channels=3):
    return Compact(num_in_ch=channels, num_out_ch=channels, num_feat=8, num_conv=2, upscale=2).state_dict()


def add_weight_noise(model):
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    return model.eval()


def test_upscaler_output_matches_spandrel(data):
    path = data / "weights" / "realesr-animevideov3.pth"
    model = load_model(path)
    assert (model.scale, model.context, model.multiple, model.training) == (4, (0, 0), 1, False)
    expected = spandrel.ModelLoader().load_from_file(path)(CLIP[0, :2])
    torch.testing.assert_close(model(CLIP[:, :2])[0], expected)


@pytest.mark.parametrize("name", ["model.pth", "MODEL.PT", "model.safetensors", "model", "pickled.safetensors"])
def test_file_format_is_detected_from_content(tmp_path, name):
    state = make_compact_state()
    if name == "model.safetensors":
        safetensors.torch.save_file(state, tmp_path / name)
    else:
        with (tmp_path / name).open("wb") as file:
            torch.save({"params_ema": state}, file)
    assert torch.equal(load_model(tmp_path / name)(CLIP), PerFrame(state).eval()(CLIP))


def test_greyscale_model_is_applied_per_channel():
    model = PerFrame(make_compact_state(1))
    torch.testing.assert_close(model(CLIP)[0, :, 1:2], model.network(CLIP[0, :, 1:2]))


@pytest.mark.parametrize(
    "build",
    [
        lambda: PerFrame(make_compact_state()),
        lambda: Retrofit(PerFrame(make_compact_state())),
        lambda: Retrofit(PerFrame(SPAN(num_in_ch=3, num_out_ch=3, feature_channels=8, upscale=2).state_dict()), 1),
        lambda: TemporalRestorer(scale=2, alignment="attention", propagation="window", channels=4, blocks=1, window=7),
    ],
)
def test_saved_model_is_self_contained(tmp_path, build):
    model = add_weight_noise(build())
    save_model(model, tmp_path / "model.safetensors")
    loaded = load_model(tmp_path / "model.safetensors")
    assert (loaded.scale, loaded.context) == (2, model.context)
    torch.testing.assert_close(loaded(CLIP), model(CLIP))


def test_retrofit_preserves_initial_output_and_receptive_field_equals_context():
    base = PerFrame(make_compact_state()).eval()
    model = Retrofit(deepcopy(base), 2)
    assert torch.equal(model(CLIP), base(CLIP))

    model, changed = deepcopy(add_weight_noise(model)), CLIP.clone()
    changed[:, 3] = 0.5
    baseline, other = model(torch.cat([CLIP, changed]))
    assert model.context == (2, 2)
    assert ((baseline - other).abs().amax((1, 2, 3)) > 1e-6).tolist() == [False, *[True] * 5, False]
    torch.testing.assert_close(model(CLIP)[0], baseline)
    assert model(CLIP[:, :1]).shape == (1, 1, 3, 38, 42)
    with pytest.raises(UsageError, match="Only a per-frame model"):
        Retrofit(model)
    with pytest.raises(UsageError, match="from 1 to 4 for this model"):
        Retrofit(base, 9)


def write_model_header(path, **header):
    safetensors.torch.save_file({"a": torch.zeros(1)}, path, {"flickerlab": json.dumps(header)})


def write_truncated_checkpoint(path):
    torch.save(make_compact_state(), path)
    path.write_bytes(path.read_bytes()[:-200])


@pytest.mark.parametrize(
    ("write_file", "expected_message"),
    [
        (lambda path: None, "does not exist"),
        (lambda path: path.mkdir(), "not a file"),
        (lambda path: path.touch(), "damaged"),
        (lambda path: path.write_text("<html>Sign in to download</html>"), "damaged"),
        (write_truncated_checkpoint, "damaged"),
        (
            lambda path: torch.save({"params": make_compact_state(), "other": Fraction(1, 2)}, path),
            "contains fractions.Fraction",
        ),
        (footage.write_torchscript_archive, "TorchScript"),
        (lambda path: torch.save({"weight": torch.zeros(3)}, path), "does not support its architecture"),
        (lambda path: torch.save(make_compact_state(4), path), "4 channels"),
        (lambda path: torch.save({name: value / 0 for name, value in make_compact_state().items()}, path), "NaN"),
        (lambda path: write_model_header(path, format=2), "Upgrade"),
        (
            lambda path: write_model_header(path, format=1, architecture={"kind": "temporal", "channels": 10**6}),
            "damaged",
        ),
    ],
)
def test_invalid_model_file_error_names_path_and_cause(tmp_path, write_file, expected_message):
    write_file(tmp_path / "model.pt")
    with pytest.raises(WeightsError, match=expected_message) as error:
        load_model(tmp_path / "model.pt")
    assert "model.pt" in str(error.value)


def test_missing_spandrel_error_names_extra(tmp_path, monkeypatch):
    torch.save(make_compact_state(), tmp_path / "model.pth")
    monkeypatch.setitem(sys.modules, "spandrel", None)
    with pytest.raises(UsageError, match=r"\[restore\] extra"):
        load_model(tmp_path / "model.pth")


def test_supports_tiling_follows_spandrel_descriptor():
    model = PerFrame(SCUNet(config=[1] * 7, dim=64).state_dict())
    assert (model.supports_tiling, PerFrame(make_compact_state()).supports_tiling) == (False, True)


def test_loads_legacy_torch_format(tmp_path):
    state = make_compact_state()
    torch.save({"params": state}, tmp_path / "old.pth", _use_new_zipfile_serialization=False)
    assert torch.equal(load_model(tmp_path / "old.pth")(CLIP), PerFrame(state).eval()(CLIP))
