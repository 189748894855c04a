"""Kill a real `lightning fit`, resume it, and compare it with one that nothing stopped."""

import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
import yaml

from lightning_debias import load_model
from lightning_debias.cli.runs import RunLogger
from lightning_debias.models.checkpoint import latest_checkpoint
from tests.helpers import REPOSITORY, python, run_cli
from tests.killed_runs import run
from tests.test_cli import refusal

CCD = ("CCDHead", [{"class_path": "ConfounderSnapshot", "init_args": {"start_epoch": 2}}, "EMA"])
FINDER = {"start_epoch": 3, "fraction": 0.5, "min_exclusive": 1}
SINGH = ("LinearHead", [{"class_path": "BiasDiscovery", "init_args": FINDER}, "FeatureSplit"])
MOMENTS = {"epoch": SINGH, "snapshot": CCD, "discovery": SINGH, "write": CCD}


def command(scenes, head, callbacks, devices=1):
    config = {
        "data": {"root": str(scenes), "image_size": 32, "batch_size": 8},
        "model": {"backbone": "test_resnet", "pretrained": False, "head": head, "lr": 0.01},
        "trainer": {"max_epochs": 4, "accelerator": "cpu", "enable_progress_bar": False},
        "resume": True,
    }
    config["model"]["backbone_args"] = {"drop_rate": 0.2}
    config["trainer"] |= {"devices": devices, "callbacks": [*callbacks, "tests.killed_runs.Signal"]}
    Path("run.yaml").write_text(yaml.safe_dump(config))
    return "fit --config run.yaml"


def weights(folder="."):
    checkpoint = torch.load(latest_checkpoint(Path(folder)))
    return checkpoint["epoch"], checkpoint["state_dict"]


def in_a_process(arguments, **environment):
    context = multiprocessing.get_context("forkserver")  # It imports torch only once.
    context.set_forkserver_preload(["tests.killed_runs"])
    process = context.Process(target=run, args=(os.getcwd(), arguments.split(), environment))
    process.start()
    process.join(200)
    return process.exitcode


@pytest.fixture
def other_file_system():
    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.path.isdir("/dev/shm") else None) as name:
        yield name


@pytest.mark.parametrize("moment", MOMENTS)
def test_one_process(moment, scenes, other_file_system):
    fit = command(scenes, *MOMENTS[moment])
    assert in_a_process(f"{fit} --trainer.default_root_dir unbroken") == 0
    for name, status in (("SIGKILL", -signal.SIGKILL), ("SIGTERM", 143)):
        there = f"{fit} --trainer.default_root_dir {name}"
        stop = {"STOP": f"{moment} {name}", "STOP_RANK": "0", "TMPDIR": other_file_system}
        assert in_a_process(there, **stop) == status
        load_model(latest_checkpoint(Path(name)))
        assert weights(name)[0] == 1
        assert in_a_process(there) == 0
        torch.testing.assert_close(weights(name), weights("unbroken"), atol=0, rtol=0)


def test_under_ddp(scenes, tmp_path):
    fit = f"-m lightning_debias {command(scenes, *CCD, devices=2)}"
    python(tmp_path, f"{fit} --trainer.default_root_dir unbroken")
    environment = os.environ | {"PYTHONPATH": str(REPOSITORY), "OMP_NUM_THREADS": "1"}
    for stop, rank, status in (("epoch SIGTERM", "0", 143), ("write SIGKILL", "0", -9)):
        # The pipe stays open until both ranks are gone, so one that hangs fails the test.
        done = subprocess.run(
            [sys.executable, *fit.split()],
            env=environment | {"STOP": stop, "STOP_RANK": rank},
            capture_output=True,
            timeout=200,
        )
        assert (done.returncode, weights()[0]) == (status, 1)
    python(tmp_path, fit)
    torch.testing.assert_close(weights(), weights("unbroken"), atol=0, rtol=0)


def test_a_finished_run_that_is_queued_again_changes_nothing(scenes, capsys):
    run_cli(fit := command(scenes, *CCD))
    run_cli(fit)
    assert latest_checkpoint(Path()).parts[1] == "version_0"
    assert capsys.readouterr().out.count("Checkpoint: ") == 2


def test_runs_that_start_together_get_their_own_folders():
    assert [RunLogger(".").version for _ in range(3)] == [0, 1, 2]


def test_a_fixed_folder_is_not_overwritten(scenes, capsys):
    logger = '{"class_path":"CSVLogger","init_args":{"save_dir":"mine","version":0}}'
    run_cli(fit := f"{command(scenes, *CCD)} --trainer.logger {logger}")
    before = {path: path.read_bytes() for path in Path("mine").rglob("*.*")}
    assert "earlier run" in refusal(capsys, fit)
    assert {path: path.read_bytes() for path in Path("mine").rglob("*.*")} == before


@pytest.mark.parametrize(
    "name", ["fit --config examples/quickstart.yaml", "test", "export --out x"]
)
def test_a_truncated_or_foreign_checkpoint(name, trained, capsys):
    Path("cut.ckpt").write_bytes((trained / "checkpoints/last.ckpt").read_bytes()[:5000])
    torch.save({"state_dict": {}}, "foreign.ckpt")
    assert "it is damaged" in refusal(capsys, name, "--ckpt_path cut.ckpt")
    assert "not saved by a MultiLabelClassifier" in refusal(
        capsys, name, "--ckpt_path foreign.ckpt"
    )
