"""Write the files that the PASCAL VOC evaluation server takes."""

import tarfile
from pathlib import Path
from typing import Literal

from lightning_debias.data.readers import voc
from lightning_debias.data.readers.options import ReadOptions
from lightning_debias.errors import InputError, describe_class_mismatch, some
from lightning_debias.runtime.hardware import choose_device
from lightning_debias.training.loading import load_model
from lightning_debias.workflows.prediction import score_photos


def write_voc_submission(
    ckpt_path: str | Path,
    root: str | Path,
    out: str | Path,
    split: str = "test",
    year: int = 2012,
    competition: Literal["comp1", "comp2"] = "comp2",
    batch_size: int = 32,
    device: str | None = None,
    num_workers: int = 0,
) -> Path:
    """Score a VOC split, and write a file for each class and the archive of them all.

    Args:
        ckpt_path: A checkpoint with VOC's classes.
        root: The VOC folder. The split needs its list of ids and its photos, but no labels.
        out: The folder for results/ and results.tar.gz.
        split: The list in ImageSets/Main.
        year: The release.
        competition: "comp2" is for models that have seen other data, such as ImageNet or COCO.
        batch_size: Photos scored at once.
        device: Such as "cpu" or "cuda:1". By default, the first GPU if there is one.
        num_workers: Processes that decode photos.

    Returns:
        The archive.
    """
    root, out, options = Path(root).expanduser(), Path(out).expanduser(), ReadOptions(year=year)
    release = voc.find_release(root, options)
    if release is None:
        raise InputError(f"Found no VOC{year}/{voc.LISTS} in {root}.")
    ids = voc.read_ids(release / voc.LISTS / f"{split}.txt")
    paths = voc.photo_paths(release, ids, options)
    if not ids:
        raise InputError(f"{split}.txt lists no photos.")
    if missing := [path for path in paths if not path.is_file()]:
        raise InputError(f"{len(missing):,} {split} photos are missing: {some(missing, 3)}.")
    model = load_model(ckpt_path).to(choose_device(device))
    classes = list(next(iter(voc.class_lists(release).values()), voc.CLASSES))
    if set(classes) - set(model.classes):
        raise InputError(describe_class_mismatch("VOC", classes, "the checkpoint", model.classes))
    folder = out / "results" / f"VOC{year}" / "Main"
    folder.mkdir(parents=True, exist_ok=True)

    logits = []
    for _, result in score_photos(model, paths, batch_size, num_workers):
        if isinstance(result, str):  # The server needs a line for every photo.
            raise InputError(result)
        logits.append(result.tolist())
    archive = out / "results.tar.gz"
    with tarfile.open(archive, "w:gz") as tar:
        for name in classes:
            file, column = (
                folder / f"{competition}_cls_{split}_{name}.txt",
                model.classes.index(name),
            )
            # Logits, because six decimals of a probability would tie the confident photos.
            lines = (f"{key} {row[column]:f}\n" for key, row in zip(ids, logits, strict=True))
            file.write_text("".join(lines), encoding="utf-8", newline="\n")
            tar.add(file, file.relative_to(out))
    return archive
