"""No command replaces a file that it did not write itself."""

import errno
import shutil
from pathlib import Path

import pytest

from lightning_debias import InputError
from lightning_debias.files.outputs import RECEIPTS, Outputs
from lightning_debias.files.writing import write_text
from tests.helpers import make_model, run_cli, save
from tests.test_cli import refusal

PAIRS = "--pairs [[ring,square]]"
COMMANDS = {
    "predict --images {scenes}/val2017 --out out/scores.csv": "scores.csv",
    f"audit --labels {{scenes}} {PAIRS} --examples 0 --resamples 5 --out out": "pairs.csv",
    "thresholds --thresholds 0.3 --out out/new.ckpt": "new.ckpt",
    f"refit --data.root {{scenes}} {PAIRS} --out out/new.ckpt": "new.ckpt",
}


def write(command, text, **options):
    with Outputs(command, Path("out"), ["a.txt"], **options).drafting() as draft:
        write_text(draft / "a.txt", text)


@pytest.mark.slow
@pytest.mark.parametrize(("command", "name"), COMMANDS.items(), ids=lambda text: text.split()[0])
def test_a_command_replaces_its_result_until_that_is_edited(command, name, scenes, capsys):
    command = f"{command.format(scenes=scenes)} --ckpt_path {save(make_model(image_size=32))}"
    run_cli(command)
    run_cli(command)
    Path("out", name).write_text("biased,context\nmine,too\n")
    assert "--overwrite true" in refusal(capsys, command)
    assert Path("out", name).read_text().endswith("mine,too\n")
    run_cli(command, "--overwrite true")
    assert not Path("out", name).read_bytes().endswith(b"mine,too\n")


def test_another_commands_file_is_kept():
    write("compare", "table")
    with pytest.raises(InputError, match="not as `lightning audit` wrote it"):
        write("audit", "verdict")


def test_an_input_is_kept_even_when_the_user_insists():
    write("refit", "weights")
    Path("link.txt").symlink_to("out/a.txt")
    with pytest.raises(InputError, match="would destroy an input"):
        write("refit", "other", overwrite=True, inputs=["link.txt"])


def test_a_killed_run_does_not_block_the_next():
    Path("out", RECEIPTS, "a.txt.draft/half").mkdir(parents=True)
    write("export", "whole")
    assert sorted(path.name for path in Path("out").rglob("*")) == [
        RECEIPTS,
        "a.txt",
        "a.txt.sha256",
    ]


@pytest.mark.parametrize(
    "error", [OSError(errno.ENOSPC, "No space"), RuntimeError("I/O error: (os error 28)")]
)
def test_a_full_disk_has_one_message_and_keeps_the_earlier_result(error):
    write("export", "earlier")
    outputs = Outputs("export", Path("out"), ["a.txt"])
    with (
        pytest.raises(InputError, match=r"^Cannot write out/a.txt: the disk is full"),
        outputs.drafting(),
    ):
        raise error
    assert Path("out/a.txt").read_text() == "earlier"


def test_unreadable_photos_leave_the_earlier_scores(scenes, capsys):
    shutil.copytree(scenes / "val2017", "photos")
    command = f"predict --ckpt_path {save(make_model(image_size=32))} --images photos --out s.csv"
    run_cli(command)
    earlier = Path("s.csv").read_bytes()
    shutil.rmtree(RECEIPTS)  # As release 0.2 left it.
    for photo in Path("photos").iterdir():
        photo.write_bytes(b"")
    assert "No photo can be read" in refusal(capsys, command)
    assert Path("s.csv").read_bytes() == earlier


@pytest.mark.usefixtures("release_0_2")
def test_an_earlier_releases_files_are_told_apart(capsys):
    command = "audit --ckpt_path refitted.ckpt --labels scenes --out"
    assert "compared/report.html is not as" in refusal(capsys, command, "compared")
    with open("audit/pairs.csv", "a") as pairs:
        pairs.write("disc,cross\n")
    assert "audit/pairs.csv is not as" in refusal(capsys, command, "audit")
