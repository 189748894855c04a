"""DeepFashion's Category and Attribute Prediction benchmark, cut as Singh et al. cut it."""

from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np

from lightning_debias.data.cache import Parsed, cached
from lightning_debias.data.readers.base import Found, as_table, blank_targets, find_files
from lightning_debias.data.readers.locate import locate
from lightning_debias.data.readers.options import ReadOptions
from lightning_debias.data.table import LabelTable
from lightning_debias.errors import InputError, some
from lightning_debias.files.text import read_lines
from lightning_debias.runtime.notes import announce
from lightning_debias.runtime.progress import tracked

_KEPT = 250
_LABEL = np.full(256, 2, np.int8)
_LABEL[list(b"1n0")] = 1, 0, -1  # "n" stands for -1, which is absent. 0 is unknown.


def find(path: Path, options: ReadOptions) -> Found | None:
    """Recognise the folder that holds Anno_coarse (once Anno) and Eval, or the one above it."""
    for place in ("Anno_coarse", "Anno", "*/Anno_coarse", "*/Anno", "."):
        if labels := find_files(path, f"{place}/list_attr_img.txt"):
            break
    else:
        return None
    root = labels[0].parent.parent if labels[0].parent.name.startswith("Anno") else path
    partitions = find_files(root, "Eval/list_eval_partition.txt", "list_eval_partition.txt")
    if not partitions:
        raise InputError(f"{root} lacks DeepFashion's Eval/list_eval_partition.txt.")
    files = [labels[0], labels[0].with_name("list_attr_cloth.txt"), partitions[0]]
    parsed = cached("deepfashion", files, partial(_parse, *files))

    def read() -> LabelTable:
        usual = [root / "Img", root / "Img" / "img"]
        return as_table(parsed, locate(parsed.names, usual, root, options))

    def rows(split: str) -> list[int]:
        return [row for row, stated in enumerate(parsed.ids) if stated == split]

    return Found.of_rows(read, {split: partial(rows, split) for split in dict.fromkeys(parsed.ids)})


def _parse(labels: Path, attributes: Path, partition: Path) -> Parsed:
    """Return the labels, with each photo's split in place of an id."""
    named = _two_columns(attributes)
    uses = Counter(name for name, _ in named)
    classes = [name if uses[name] == 1 else f"{name} ({kind})" for name, kind in named]
    split_of, lines = dict(_two_columns(partition)), _rows(labels)
    names, targets = [], blank_targets(len(lines), len(classes))
    for row, (number, line) in enumerate(tracked(lines, len(lines), "Reading DeepFashion")):
        name, *values = line.split(maxsplit=1)
        marks = "".join(values).replace("-1", "n").encode().translate(None, b" \t")
        flags = _LABEL[np.frombuffer(marks, np.uint8)]
        if len(flags) != len(classes) or flags.max() > 1:
            raise InputError(
                f"{labels}, line {number}: expected a photo and {len(classes):,} values of 1 or -1."
            )
        names.append(name)
        targets[row] = flags
    if odd := sorted(split_of.keys() ^ set(names)):
        raise InputError(f"Only one of {labels.name} and {partition.name} lists {some(odd)}.")
    splits = [split_of[name] for name in names]
    counts = (targets[np.array(splits) == "train"] == 1).sum(axis=0)
    kept = np.sort(np.argsort(-counts, kind="stable")[:_KEPT])
    if len(kept) < len(classes):
        announce(f"Of {len(classes):,} attributes, the {_KEPT} commonest in train are kept.")
    return Parsed(names, [classes[c] for c in kept], np.ascontiguousarray(targets[:, kept]), splits)


def _rows(file: Path) -> list[tuple[int, str]]:
    """Return the lines below the count and the header."""
    lines = read_lines(file)
    if len(lines) < 3 or not lines[0][1].isdigit():
        raise InputError(
            f"{file} should hold a count, a header and then rows, as DeepFashion's do."
        )
    return lines[2:]


def _two_columns(file: Path) -> list[tuple[str, str]]:
    rows = []
    for number, line in _rows(file):
        if len(cells := line.rsplit(maxsplit=1)) != 2:
            raise InputError(f"{file}, line {number}: expected two columns, but found {line!r}.")
        rows.append((cells[0], cells[1]))
    return rows
