"""What users have stored stays whole. Never regenerate the files in tests/stored."""

import json
import resource
import signal
from pathlib import Path

import pytest
import torch

from lightning_debias import load_model
from tests.helpers import EXAMPLES, QUIET, logits_of, run_cli

STORED = Path(__file__).parent / "stored"


@pytest.mark.parametrize("head", ["linear", "interventional", "ccd", "split_biased"])
def test_format_1_gives_the_scores_that_it_gave(head):
    model = load_model(STORED / f"format_1_{head}.ckpt")
    images = torch.linspace(-300, 300, 2 * 3 * 32 * 32).sin().view(2, 3, 32, 32)
    expected = json.loads((STORED / "format_1_logits.json").read_text())[head]
    torch.testing.assert_close(logits_of(model, images), torch.tensor(expected), atol=1e-3, rtol=0)
    assert (model.pairs, model.thresholds[4]) == ([("ring", "square")], 0.25)


def test_a_full_disk_is_named_and_leaves_the_earlier_checkpoint(scenes, capsys):
    settings = '{"dirpath":"kept","filename":"a","enable_version_counter":false}'
    keep = f'--trainer.callbacks [{{"class_path":"ModelCheckpoint","init_args":{settings}}}]'
    command = f"fit --config {EXAMPLES}/singh_scenes.yaml --data.root {scenes} {keep} {QUIET}"
    run_cli(command)
    earlier, limits = Path("kept/a.ckpt").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(earlier) // 2, limits[1]))
    try:
        with pytest.raises(SystemExit):
            run_cli(command)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert "Cannot write" in capsys.readouterr().err
    assert [path.read_bytes() for path in Path("kept").iterdir()] == [earlier]
