"""Score `refit` on the plain models of skewed_voc.py, and time it against inference.

    python benchmarks/skewed_voc.py --root PATH --only weighted_loss
    python benchmarks/refit_voc.py

Each half of val chooses the setting by which the other half is scored, and the halves are pooled.
"""

import argparse
import copy
import statistics
import time
from pathlib import Path

import torch
from torch import nn

from lightning_debias import MultiLabelClassifier, refit
from lightning_debias.bias import index_pairs
from lightning_debias.metrics import context_average_precision
from lightning_debias.models.checkpoint import data_settings, read_checkpoint
from lightning_debias.workflows.saved_data import data_of


@torch.no_grad()
def measure(path: Path, timed: bool) -> list[float]:
    """Return the change in exclusive and co-occur mAP, in points."""
    checkpoint = read_checkpoint(path)
    model = MultiLabelClassifier.load_from_checkpoint(path, "cpu", weights_only=True).eval()
    data = data_of(checkpoint, {"skew": data_settings(checkpoint)["skew"]})
    train, val = (data.table_dataloader(data.table(role)) for role in ("train", "val"))
    start = time.perf_counter()
    seen, held = ([(model.backbone(x)[0], y) for x, y in loader] for loader in (train, val))
    inference = time.perf_counter() - start
    if timed:
        start = time.perf_counter()
        refit(copy.deepcopy(model), train, pairs=model.pairs, held_out=val)
        ratio = (time.perf_counter() - start) / inference
        print(f"refit takes {ratio:.2f}x the {inference:.0f} s of one pass over the same images")

    features, targets = map(torch.cat, zip(*held, strict=True))
    before, half = model.head(features), data.table("val").held_out(0.5, seed=0)
    after = before.clone()
    for rows in (half, ~half):
        head = nn.Sequential(copy.deepcopy(model.head))
        others = [(features[~rows], targets[~rows])]
        print(refit(head, seen, model.classes, "0", model.pairs, held_out=others).setting)
        after[rows] = head(features[rows])
    pairs = index_pairs(model.pairs, model.classes)
    old, new = (context_average_precision(logits, targets, pairs) for logits in (before, after))
    print(
        f"{len(data.table('train'))} images;", *(f"{100 * own.mean():.1f}" for own in (*old, *new))
    )
    return [100 * float((b - a).mean()) for a, b in zip(old, new, strict=True)]


def main() -> None:
    """Print the gains of each seed, and their means."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=Path, default=Path("lightning_logs/skewed_voc"))
    folders = sorted(parser.parse_args().runs.glob("plain *"))
    paths = [max(folder.rglob("last.ckpt"), key=lambda p: p.stat().st_mtime) for folder in folders]
    gains = [measure(path, timed=path == paths[0]) for path in paths]
    for name, own in zip(("exclusive", "co-occur"), zip(*gains, strict=True), strict=True):
        print(f"{name} mAP {statistics.mean(own):+.1f} ({', '.join(f'{g:+.1f}' for g in own)})")


if __name__ == "__main__":
    main()
