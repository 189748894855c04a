"""Compare CCD with the linear head at the size of examples/small.yaml.

Both heads search the same grid of rates, on a quarter of train that is held out. Each is then
trained on all of train with its best rates, and scored on val after its last epoch, so val chooses
nothing. Finished runs are kept in --out and are not repeated.

    python benchmarks/ccd_heads.py --root PATH
"""

import argparse
import itertools
import statistics
import subprocess
import sys
from pathlib import Path

from lightning_debias.checkpoints.checkpoint import Checkpoint

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
GRID = list(itertools.product([1e-3, 3e-3], [1, 3, 10]))  # (lr, head_lr_factor)
TUNED = {"linear": [f"--config={EXAMPLES}/ablations/baseline.yaml"], "ccd": []}
WINNERS = {"linear": (3e-3, 1), "ccd": (3e-3, 3)}  # Of the search in docs/methods/ccd.md.
# These run with CCD's rates and the first seed.
VARIANTS = {
    "intervention only": [f"--config={EXAMPLES}/ablations/intervention.yaml"],
    "eq. 7 as printed": [
        "--model.head.tau=32",
        "--model.head.bias=false",
        "--model.head.keep_mean_logits=false",
        "--model.head.init_scale=1",
    ],
    "authors' variant": [
        f"--config={EXAMPLES}/ccd_authors.yaml",
        "--trainer.callbacks=[{class_path: ConfounderSnapshot, "
        "init_args: {start_epoch: 2, restart: true}}, EMA]",
    ],
}


def run(folder: Path, root: str, options: list[str], rates: tuple[float, int]) -> dict[str, float]:
    """Train, unless that is done, and return the last epoch's scores in percent."""
    finished = folder / "finished"
    if not finished.exists():
        folder.mkdir(parents=True, exist_ok=True)
        command = [
            *(sys.executable, "-m", "lightning_debias", "fit", f"--data.root={root}"),
            *(f"--config={EXAMPLES}/{name}.yaml" for name in ("ccd_coco", "small")),
            *options,
            f"--model.lr={rates[0]}",
            f"--model.head_lr_factor={rates[1]}",
            "--trainer.check_val_every_n_epoch=8",
            f"--trainer.default_root_dir={folder}",
        ]
        with (folder / "output.txt").open("w") as output:
            subprocess.run(command, stdout=output, stderr=subprocess.STDOUT, check=True)
        finished.touch()
    last = max(folder.rglob("last.ckpt"), key=lambda path: path.stat().st_mtime)
    scores = Checkpoint.read(last).record.scores
    figures = {name: 100 * scores[name] for name in ("mAP", "CF1", "OF1")}
    print(folder.name, *(f"{name} {value:.1f}" for name, value in figures.items()), flush=True)
    return figures


def main() -> None:
    """Tune, train and print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", required=True, help="A COCO folder.")
    parser.add_argument("--out", type=Path, default=Path("lightning_logs/ccd_heads"))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--no-search", action="store_true", help="Use the documented rates.")
    args = parser.parse_args()

    best = dict(WINNERS)
    for head, options in ({} if args.no_search else TUNED).items():
        held_out = [*options, "--data.val_fraction=0.25"]
        scores = {
            rates: run(args.out / f"tune {head} {rates}", args.root, held_out, rates)["mAP"]
            for rates in GRID
        }
        best[head] = max(scores, key=scores.__getitem__)

    rows = []
    for name, options in (TUNED | VARIANTS).items():
        rates = best.get(name, best["ccd"])
        runs = [
            run(
                args.out / f"{name} {seed}",
                args.root,
                [*options, f"--seed_everything={seed}"],
                rates,
            )
            for seed in range(args.seeds if name in TUNED else 1)
        ]
        means = [f"{statistics.mean(r[key] for r in runs):.1f}" for key in runs[0]]
        by_seed = ", ".join(f"{r['mAP']:.1f}" for r in runs)
        rows.append([name, *map(str, rates), *means, by_seed])
    header = ["Head", "lr", "head_lr_factor", "mAP", "CF1", "OF1", "mAP by seed"]
    for row in [header, ["---"] * len(header), *rows]:
        print("|", " | ".join(row), "|")


if __name__ == "__main__":
    main()
