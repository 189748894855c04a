"""Score a folder of photos from a saved model alone."""

import csv
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from lightning_debias.data.photos.decoding import find_photos, load_photo
from lightning_debias.data.photos.transforms import Transform
from lightning_debias.errors import InputError, check_at_least
from lightning_debias.files.outputs import Outputs
from lightning_debias.files.writing import write_csv
from lightning_debias.network.loaders import ModelOptions
from lightning_debias.network.network import Network
from lightning_debias.runtime.progress import tracked
from lightning_debias.workflows.opening import open_network


def predict(
    ckpt_path: str | Path,
    images: str | Path,
    out: str | Path,
    batch_size: int = 32,
    device: str | None = None,
    num_workers: int = 0,
    labels: bool = False,
    overwrite: bool = False,
    **options: Any,
) -> int:
    """Score a folder of photos: a CSV row an image, with a probability for each class.

    Photos that cannot be read are named in an error, after all the others have been written.

    Args:
        ckpt_path: One of our checkpoints, a timm or transformers folder or hub name, a file of
            weights, or an ONNX file.
        images: The folder, which is searched at every depth.
        out: The CSV file to write.
        batch_size: Photos scored at once.
        device: Such as "cpu" or "cuda:1". By default, the first GPU if there is one.
        num_workers: Processes that decode photos.
        labels: Add a column with the names of the classes that reach the model's thresholds,
            or under a softmax with the likeliest.
        overwrite: Replace a file at out that this command did not write.
        **options: Those of ``ModelOptions``, for a model that was trained elsewhere.

    Returns:
        The number of photos scored.
    """
    folder, described = Path(images).expanduser(), ModelOptions(**options)
    paths, network = find_photos(folder), open_network(ckpt_path, device, described)
    if labels and "labels" in network.classes:
        raise InputError("A class is named 'labels', so no other column can be.")
    header, failures = ["image", *["labels"] * labels, *network.classes], list[str]()
    outputs = Outputs.file(
        "predict",
        out,
        overwrite,
        inputs=[ckpt_path, *paths, *described.given().values()],
        predates_receipts=partial(_has_scores, header),
    )
    cuts = list(zip(network.classes, network.thresholds, strict=True))

    def rows() -> Iterator[Sequence[str | float]]:
        yield header
        for path, logits in score_photos(network, paths, batch_size, num_workers, failures.append):
            # In fp32 the sigmoid reaches 1 at a logit of 17, and the ranking would be lost.
            scores = logits.double().sigmoid().tolist()
            names = [name for (name, cut), p in zip(cuts, scores, strict=True) if p >= cut]
            if network.task == "multiclass":
                names = [network.classes[int(logits.argmax())]]
            yield [path.relative_to(folder).as_posix(), *["|".join(names)] * labels, *scores]

    with outputs.drafting() as draft:
        write_csv(draft / outputs.names[0], rows())
        if len(failures) == len(paths):
            raise InputError(
                "\n  ".join(["No photo can be read, so nothing is written:", *failures])
            )
    scored = len(paths) - len(failures)
    if failures:
        summary = f"Wrote {scored:,} photos to {out}, but left out {len(failures):,}:"
        raise InputError("\n  ".join([summary, *failures]))
    return scored


def score_photos(
    network: Network,
    paths: list[Path],
    batch_size: int,
    num_workers: int,
    on_failure: Callable[[str], None],
) -> Iterator[tuple[Path, Tensor]]:
    """Yield each readable photo's path and logits. ``on_failure`` is told of the others."""
    check_at_least("batch_size", batch_size, 1)
    check_at_least("num_workers", num_workers, 0)
    photos = _Photos(paths, network.prepare)
    loader = DataLoader(photos, batch_size, num_workers=num_workers, collate_fn=list)

    def batches() -> Iterator[tuple[Tensor, list[Path]]]:
        for batch in tracked(loader, len(loader), "Scoring", slow=len(paths) > 100):
            for reason in (photo for _, photo in batch if isinstance(photo, str)):
                on_failure(reason)
            if read := [item for item in batch if isinstance(item[1], Tensor)]:
                yield torch.stack([photo for _, photo in read]), [path for path, _ in read]

    for output in network.run(batches()):
        yield from zip(output.batch[1], output.logits.cpu(), strict=True)


def _has_scores(header: list[str], file: Path) -> bool:
    """Whether a file has this header, and our unrounded probabilities below it."""
    with file.open(encoding="utf-8", newline="") as lines:
        is_ours = lines.readline() == ",".join(header) + "\r\n"
        cells = [row[-1] for row in csv.reader(lines)] if is_ours else []
    return any(len(cell) > 16 for cell in cells) and all(repr(float(c)) == c for c in cells)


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
