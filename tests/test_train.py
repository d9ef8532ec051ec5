import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from spandrel.architectures.Compact import Compact

import flickerlab
import footage
from flickerlab.restore.degradation.parameters import Degradation
from flickerlab.restore.degradation.samples import DegradedClips
from flickerlab.restore.models.files import load_model
from flickerlab.restore.training.plan import Plan
from flickerlab.restore.training.run import train
from flickerlab.restore.training.run_directory import TrainingLog

SMALL_PLAN_FIELDS = {"channels": 4, "blocks": 0, "steps": 4, "batch": 2, "frames": 3, "crop": 32, "learning_rate": 0.01}
SMALL_PLAN_FIELDS["temporal_loss"] = "pixels"
PLAN = Plan(**SMALL_PLAN_FIELDS, degradation=Degradation(scale=2))
OPTIONS = [f"--{name.replace('_', '-')}={value}" for name, value in (SMALL_PLAN_FIELDS | {"scale": 2}).items()]


@pytest.fixture(autouse=True)
def clips(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(("clean/a", "clean/b", "other/c")):
        footage.save_clip(f"{name}.mkv", footage.make_scene(5, (64, 48), seed=seed))


def load_weights(run_directory):
    return torch.cat(
        [parameter.detach().ravel() for parameter in load_model(f"{run_directory}/model.safetensors").parameters()]
    )


def test_interrupted_run_resumes_bit_exactly(command, tmp_path):
    def raise_interrupt(stage, done, total):
        if (stage, done) == ("Training", 3):
            raise KeyboardInterrupt

    before = torch.get_rng_state()
    train("clean", "whole", PLAN)
    assert torch.equal(torch.get_rng_state(), before)
    with pytest.raises(KeyboardInterrupt):
        train("clean", "broken", PLAN, save_every=2, progress=raise_interrupt)
    assert not torch.equal(load_weights("broken"), load_weights("whole"))

    (tmp_path / "clean").rename("moved")
    status, output, _ = command("train", "moved", "-o", "broken", *OPTIONS)
    assert (status, output.count("\n"), output.startswith("Saved step 4 of 4, spatial loss")) == (0, 1, True)
    assert torch.equal(load_weights("broken"), load_weights("whole"))
    assert [entry.step for entry in TrainingLog.load("broken/log.json").entries] == [0, 2, 4]

    (tmp_path / "broken/model.safetensors").unlink()
    with pytest.warns(UserWarning, match="at step 4 of 4"):
        train("moved", "broken", PLAN)
    assert torch.equal(load_weights("broken"), load_weights("whole"))


def test_resume_rejects_changed_settings_or_data(command, tmp_path):
    def raise_memory_error(entry):
        raise MemoryError

    with pytest.raises(MemoryError):
        train(
            "clean", "run", replace(PLAN, batch=64), report=raise_memory_error
        )  # No step completed, so the settings may change.
    train("clean", "run", PLAN, stop_after=1)
    saved = (tmp_path / "run/checkpoint.pt").read_bytes()
    for data, changed, expected_message in [
        ("clean", ["--temporal-weight", "0"], "temporal_weight was 0.12, got 0"),
        ("clean", ["--noise", "0.1"], "noise was [0.005, 0.05], got [0.1, 0.1]"),
        ("clean", ["--alignment", "Attention"], "architecture was"),
        ("other", [], "data was"),
    ]:
        status, _, message = command("train", data, "-o", "run", *OPTIONS, *changed)
        assert (status, expected_message in message) == (2, True), message
    assert (tmp_path / "run/checkpoint.pt").read_bytes() == saved
    (tmp_path / "run/checkpoint.pt").write_bytes(saved[:-100])
    assert "corrupt" in command("train", "clean", "-o", "run", *OPTIONS)[2]


def test_retrofit_fine_tuning_logs_validation_metrics(tmp_path):
    torch.manual_seed(0)
    torch.save(Compact(num_feat=8, num_conv=1, upscale=2).state_dict(), "start.pth")
    degradation = Degradation(scale=2, blur=None, codecs=())
    options = {"steps": 8, "batch": 1, "frames": 2, "crop": 48, "learning_rate": 0.005}
    plan = Plan("start.pth", retrofit=1, degradation=degradation, vgg_blocks=1, perceptual_weight=0.1, **options)
    first, last = train("clean", "run", plan, validation="other", validation_samples=1).entries
    assert last.metrics["psnr"] > first.metrics["psnr"] + 1
    assert set(last.losses) == {"spatial", "perceptual", "temporal"}

    (tmp_path / "start.pth").unlink()
    model, (degraded, truth, _) = (
        load_model("run/model.safetensors"),
        DegradedClips("other", degradation, frames=2, crop=48)[0],
    )
    measured = flickerlab.measure(model(degraded[None])[0], truth, metrics=list(last.metrics)).metrics
    assert last.metrics == pytest.approx({name: measured[name].value for name in last.metrics}, abs=1e-4)
    assert model.blocks[0].convolution.weight.any()


def test_divergence_preserves_last_checkpoint(monkeypatch):
    train("clean", "run", PLAN, stop_after=1)
    expected_weights = load_weights("run")
    monkeypatch.setattr("flickerlab.restore.training.objective.charbonnier", lambda difference: difference / 0)
    with pytest.raises(flickerlab.UsageError, match="diverged at step 2"):
        train("clean", "run", PLAN, save_every=1, warn=print)
    assert torch.equal(load_weights("run"), expected_weights)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("-o clean/a.mkv/run", "Cannot write"),
        ("-o taken", "no checkpoint to resume from"),
        ("-o taken --model taken/model.safetensors", "over the input"),
        ("-o run --model clean/a.mkv", "Cannot use clean/a.mkv as a model"),
        ("-o run --model x2.pth", "Pass --scale 2"),
        ("-o run --model x2.pth --channels 8", "Omit --channels"),
        ("-o run --propagation window --window 4", "odd number"),
        ("-o run --retrofit 1", "Only a per-frame model"),
        ("-o run --alignment optical", "flow, deformable, attention"),
        ("-o run --temporal-weight nan", "--temporal-weight must be"),
        ("-o run --save-every 0", "must be at least 1"),
    ],
)
def test_invalid_arguments_are_rejected_before_reading_data(command, tmp_path, arguments, expected_message):
    torch.save(Compact(num_feat=4, num_conv=1, upscale=2).state_dict(), "x2.pth")
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken/model.safetensors").write_text("kept")
    status, _, message = command("train", "absent", *arguments.split())
    assert (status, expected_message in message) == (2, True), message
    assert not (tmp_path / "run").exists()
    assert (tmp_path / "taken/model.safetensors").read_text() == "kept"


def test_rejects_validation_clips_in_training_data():
    with pytest.raises(flickerlab.UsageError, match="both have: b"):
        train("clean", "run", PLAN, validation="clean/b.mkv")


# torchrun's store listens on every interface, unless the process already has one on that port. This one is on loopback.
_LAUNCHER = """
import socket, sys
from torch.distributed import TCPStore, run
listener = socket.create_server(("127.0.0.1", 0))
port = listener.getsockname()[1]
store = TCPStore("127.0.0.1", port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())
run.main(["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}", *sys.argv[1:]])
"""
# One launch runs three commands, because startup dominates the run time. The last uses torchrun's process group.
_WORKER = """
import os, sys, psutil
from torch import distributed
from flickerlab.cli.app import app

def run_training(*arguments):
    app(["train", "clean", "--device=cpu", *sys.argv[1:], *arguments], standalone_mode=False)

distributed.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=int(os.environ["RANK"]), world_size=2)
run_training("-o", "whole")
run_training("-o", "parts", "--stop-after=2")
sockets = psutil.Process().net_connections() + psutil.Process().parent().net_connections()
assert {connection.laddr.ip.removeprefix("::ffff:") for connection in sockets} == {"127.0.0.1"}, sockets
distributed.barrier()
distributed.destroy_process_group()
run_training("-o", "parts")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_two_processes_under_torchrun_train_and_resume(tmp_path):
    (tmp_path / "worker.py").write_text(_WORKER)
    process = subprocess.run(
        [sys.executable, "-c", _LAUNCHER, "worker.py", *OPTIONS, "--batch=1", "--temporal-weight=0"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert process.returncode == 0, process.stderr
    assert [line.split()[2] for line in process.stdout.splitlines()] == ["0", "4", "0", "2", "4"]
    assert torch.equal(load_weights("parts"), load_weights("whole"))

    single_process_plan = replace(PLAN, temporal_weight=0)
    train("clean", "alone", single_process_plan)
    torch.testing.assert_close(load_weights("alone"), load_weights("whole"), atol=1e-4, rtol=0)
    with pytest.raises(flickerlab.UsageError, match="processes was 2, got 1"):
        train("clean", "parts", replace(single_process_plan, batch=1))
