"""Run every method on pairs on examples/skewed_voc.yaml, and print the table.

Each row is `lightning fit` with that recipe and the method's overlay. Two things make it cheaper
without changing its result: the methods of a seed resume from one plain first stage, and the
frozen layers run once for each photo. Finished runs are kept in --out and are not repeated.

    python benchmarks/skewed_voc.py --root PATH
"""

import argparse
import contextlib
import csv
import hashlib
import json
import statistics
from pathlib import Path
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from lightning_debias import MultiLabelClassifier, cli

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
# The four kinds of object by which the VOC challenge lists its classes.
GROUPS = [
    ["person"],
    ["bird", "cat", "cow", "dog", "horse", "sheep"],
    ["aeroplane", "bicycle", "boat", "bus", "car", "motorbike", "train"],
    ["bottle", "chair", "diningtable", "pottedplant", "sofa", "tvmonitor"],
]
METHODS = {
    "feature_split": [],
    "cam": [],
    "weighted_loss": [],
    "negative_penalty": [],
    "class_balancing": [],
    "remove_labels": [],
    "remove_images": [],
    "decorrelation": [f"--trainer.callbacks.groups={json.dumps(GROUPS)}"],
    "split_biased": [],
    "context_offset": [],
    "context_offset+weighted_loss": [],
}
FIGURES = ("exclusive_mAP", "cooccur_mAP", "mAP", "false_alarm")
KEEP = [
    "--trainer.callbacks+={class_path: ModelCheckpoint, init_args: "
    f"{{filename: {name}, every_n_epochs: {epochs}, save_on_train_epoch_end: true}}}}"
    for name, epochs in (("first_stage", 3), ("last", 5))
]

_trunk_outputs: dict[bytes, Tensor] = {}


class CachedTrunk(MultiLabelClassifier):
    """A ResNet that remembers what its frozen layers gave for each unaugmented photo."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        network = self.backbone.network
        network.forward_features = MethodType(_forward_features, network)


def _forward_features(net: Any, images: Tensor) -> Any:
    keys = [hashlib.sha1(image.cpu().numpy().tobytes()).digest() for image in images]
    if new := [row for row, key in enumerate(keys) if key not in _trunk_outputs]:
        stem = net.maxpool(net.act1(net.bn1(net.conv1(images[new]))))
        outputs = net.layer3(net.layer2(net.layer1(stem)))
        _trunk_outputs.update({keys[row]: output for row, output in zip(new, outputs, strict=True)})
    maps = torch.stack([_trunk_outputs[key] for key in keys])
    return net.layer4(maps.to(memory_format=torch.channels_last))


def run(folder: Path, root: str, seed: int, options: list[str]) -> dict[str, float]:
    """Train, unless that is done, and return the last epoch's scores in percent."""
    result = folder / "scores.json"
    if not result.exists():
        folder.mkdir(parents=True, exist_ok=True)
        command = [
            *("fit", f"--config={EXAMPLES}/skewed_voc.yaml", *options, f"--data.root={root}"),
            *(f"--seed_everything={seed}", f"--data.seed={seed}"),
            *(f"--trainer.default_root_dir={folder}", "--trainer.enable_progress_bar=false"),
        ]
        with (folder / "output.txt").open("w") as output, contextlib.redirect_stdout(output):
            cli.main(command, CachedTrunk)
        with newest(folder, "metrics.csv").open(newline="") as file:
            *_, last = (row for row in csv.DictReader(file) if row["val/mAP"])
        result.write_text(json.dumps({name: 100 * float(last[f"val/{name}"]) for name in FIGURES}))
    scores: dict[str, float] = json.loads(result.read_text())
    print(folder.name, *(f"{name} {value:.1f}" for name, value in scores.items()), flush=True)
    return scores


def newest(folder: Path, name: str) -> Path:
    """Return the file of that name from a folder's latest run."""
    return max(folder.rglob(name), key=lambda path: path.stat().st_mtime)


def main() -> None:
    """Train and print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", required=True, help="A VOC2007 folder.")
    parser.add_argument("--out", type=Path, default=Path("lightning_logs/skewed_voc"))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=METHODS, default=list(METHODS))
    args = parser.parse_args()

    runs: dict[str, list[dict[str, float]]] = {name: [] for name in ["plain", *args.only]}
    for seed in range(args.seeds):
        plain = args.out / f"plain {seed}"
        runs["plain"].append(run(plain, args.root, seed, KEEP))
        for name in args.only:
            options = [f"--config={EXAMPLES}/methods/{own}.yaml" for own in name.split("+")]
            options += METHODS[name]
            if name != "split_biased":  # It trains from the start.
                options.append(f"--ckpt_path={newest(plain, 'first_stage.ckpt')}")
            runs[name].append(run(args.out / f"{name} {seed}", args.root, seed, options))

    header = ["Method", *FIGURES, "exclusive gain by seed", "co-occur gain by seed"]
    rows = [header, ["---"] * len(header)]
    for name, own in runs.items():
        means = [f"{statistics.mean(scores[key] for scores in own):.1f}" for key in FIGURES]
        paired = list(zip(own, runs["plain"], strict=True))
        gains = [", ".join(f"{a[key] - b[key]:+.1f}" for a, b in paired) for key in FIGURES[:2]]
        rows.append([name, *means, *gains])
    for row in rows:
        print("|", " | ".join(row), "|")


if __name__ == "__main__":
    main()
