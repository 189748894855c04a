"""Score a folder of photos from a checkpoint alone."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from lightning_debias.data.photos.decoding import find_photos, load_photo
from lightning_debias.data.photos.transforms import Transform, build_transform
from lightning_debias.errors import InputError, check_at_least
from lightning_debias.files.writing import write_csv
from lightning_debias.runtime.hardware import choose_device
from lightning_debias.runtime.progress import tracked
from lightning_debias.training.classifier import MultiLabelClassifier
from lightning_debias.training.loading import load_model


def predict(
    ckpt_path: str | Path,
    images: str | Path,
    out: str | Path,
    batch_size: int = 32,
    device: str | None = None,
    num_workers: int = 0,
    labels: bool = False,
) -> int:
    """Score a folder of photos: a CSV row an image, with a probability for each class.

    Photos that cannot be read are named in an error, after all the others have been written.

    Args:
        ckpt_path: A checkpoint. It holds the classes and the preprocessing.
        images: The folder, which is searched at every depth.
        out: The CSV file to write.
        batch_size: Photos scored at once.
        device: Such as "cpu" or "cuda:1". By default, the first GPU if there is one.
        num_workers: Processes that decode photos.
        labels: Add a column with the names of the classes that reach the checkpoint's thresholds.

    Returns:
        The number of photos scored.
    """
    folder, out = Path(images).expanduser(), Path(out).expanduser()
    paths = find_photos(folder)
    model = load_model(ckpt_path).to(choose_device(device))
    if out.exists() and any(out.samefile(Path(p).expanduser()) for p in [ckpt_path, *paths]):
        raise InputError(f"Writing to {out} would destroy one of the inputs.")
    if labels and "labels" in model.classes:
        raise InputError("A class is named 'labels', so no other column can be.")
    failures: list[str] = []
    cuts = list(zip(model.classes, model.thresholds, strict=True))

    def rows() -> Iterator[Sequence[str | float]]:
        yield ["image", *["labels"] * labels, *model.classes]
        for path, result in score_photos(model, paths, batch_size, num_workers):
            if isinstance(result, str):
                failures.append(result)
                continue
            # In fp32 the sigmoid reaches 1 at a logit of 17, and the ranking would be lost.
            scores = result.double().sigmoid().tolist()
            names = [name for (name, cut), p in zip(cuts, scores, strict=True) if p >= cut]
            yield [path.relative_to(folder).as_posix(), *["|".join(names)] * labels, *scores]

    write_csv(out, rows())
    scored = len(paths) - len(failures)
    if failures:
        summary = f"Wrote {scored:,} photos to {out}, but left out {len(failures):,}:"
        raise InputError("\n  ".join([summary, *failures]))
    return scored


def score_photos(
    model: MultiLabelClassifier, paths: list[Path], batch_size: int, num_workers: int
) -> Iterator[tuple[Path, Tensor | str]]:
    """Yield each photo's path, with its logits or with the reason why it cannot be read."""
    check_at_least("batch_size", batch_size, 1)
    check_at_least("num_workers", num_workers, 0)
    photos = _Photos(paths, build_transform(model.preprocessing))
    loader = DataLoader(photos, batch_size, num_workers=num_workers, collate_fn=list)
    for batch in tracked(loader, len(loader), "Scoring", slow=len(paths) > 100):
        images = [photo for _, photo in batch if isinstance(photo, Tensor)]
        with torch.inference_mode():
            logits = iter(model(torch.stack(images).to(model.device)).cpu() if images else ())
        for path, photo in batch:
            yield path, photo if isinstance(photo, str) else next(logits)


class _Photos(Dataset[tuple[Path, Tensor | str]]):
    """Each photo's path, with its tensor or with the reason why it has none."""

    def __init__(self, paths: list[Path], transform: Transform) -> None:
        self.paths = paths
        self.transform = transform

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Path, Tensor | str]:
        path = self.paths[index]
        try:
            return path, self.transform(load_photo(path))
        except InputError as error:
            return path, str(error)
