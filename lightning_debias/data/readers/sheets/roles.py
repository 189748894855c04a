"""Settle which of a table's columns hold the photos, the labels, the split and the group."""

from collections.abc import Iterable
from dataclasses import dataclass

from lightning_debias.data.photos.decoding import photo_stem
from lightning_debias.data.readers.options import ReadOptions
from lightning_debias.data.readers.sheets import headers
from lightning_debias.data.readers.sheets.flags import flag_share
from lightning_debias.data.readers.sheets.headers import is_bookkeeping, plain
from lightning_debias.data.readers.split_names import SPLIT_NAMES
from lightning_debias.errors import InputError, some, suggest
from lightning_debias.runtime.notes import announce

Columns = dict[str, list[str]]


@dataclass(frozen=True)
class Roles:
    """The headers of the columns that are read.

    Attributes:
        image: The photos' names.
        labels: Columns of lists, or a column for each class.
        is_list: Which of the two.
        split: The split, if a column states it.
        group: What must stay on one side of a held-out split, if a column states it.
    """

    image: str
    labels: list[str]
    is_list: bool
    split: str | None
    group: str | None


def assign(columns: Columns, options: ReadOptions) -> Roles:
    """Return the roles that the options give, and settle the others from the cells."""
    wanted = options.label_columns or []
    wanted = [wanted] if isinstance(wanted, str) else wanted
    labels = [_named(columns, name, "label_columns") for name in wanted]
    free = {name: cells for name, cells in columns.items() if name not in labels}
    image = image_column(free, options)
    del free[image]
    split = _named(free, options.split_column, "split_column") if options.split_column else None
    group = _named(free, options.group_column, "group_column") if options.group_column else None
    split = split or next((name for name in free if _is_split(name, free[name])), None)
    if not (group or options.group_pattern):
        ids = [name for name in _matching(free, headers.GROUP) if not _is_flags(name, free[name])]
        group = next(iter(ids), None)
    free = {name: cells for name, cells in free.items() if name not in (split, group)}
    if labels:
        shares = [flag_share(columns[name]) for name in labels]
        is_list = shares[0] != 1 if len(labels) == 1 else not any(shares)
        return Roles(image, labels, is_list, split, group)
    labels, is_list = _labels(free)
    source = some(labels) if is_list else f"{len(labels)} columns, one a class"
    unused = [name for name in free if name not in labels]
    rest = f" Not labels: {some(unused, 12)}. --data.label_columns changes that." if unused else ""
    announce(f"Photos are named in {image!r}, and labels are in {source}.{rest}")
    return Roles(image, labels, is_list, split, group)


def image_column(columns: Columns, options: ReadOptions) -> str:
    """Return the header of the photos' names."""
    if options.image_column:
        return _named(columns, options.image_column, "image_column")
    files = [
        name
        for name, cells in columns.items()
        if 2 * sum(photo_stem(cell) != cell for cell in cells[:50]) > len(cells[:50])
    ]
    known = _matching(files or columns, headers.IMAGE)
    if not known and len(files) != 1:
        raise InputError(
            f"Which of the columns {some(files or list(columns), 12)} names the photos? Give "
            "--data.image_column."
        )
    return (known or files)[0]


def _named(columns: Columns, name: str, option: str) -> str:
    found = [name] if name in columns else [own for own in columns if plain(own) == plain(name)]
    if len(found) != 1:
        raise InputError(
            f"{option} is {name!r}, but the columns are {some(list(columns), 12)}."
            + suggest(name, columns)
        )
    return found[0]


def _matching(names: Iterable[str], known: tuple[str, ...]) -> list[str]:
    """Return the headers that are among ``known``, in its order."""
    return sorted((n for n in names if plain(n) in known), key=lambda n: known.index(plain(n)))


def _is_split(name: str, cells: list[str]) -> bool:
    if plain(name) in (*headers.SPLIT, *headers.SPLIT_FLAGS):
        return True
    words = {cell.casefold() for cell in set(cells)} - {""}
    return bool(words) and words <= SPLIT_NAMES.keys() and plain(name) not in headers.LABELS


def _is_flags(name: str, cells: list[str]) -> bool:
    return not plain(name).endswith("id") and flag_share(cells) == 1


def _labels(columns: Columns) -> tuple[list[str], bool]:
    """Return the label columns, and whether they are one column of lists."""
    shares = {n: flag_share(cells) for n, cells in columns.items() if not is_bookkeeping(n)}
    # A column with a few other values is kept, so that they are reported and not passed over.
    flags = [name for name, share in shares.items() if share is not None and share >= 0.5]
    if len(flags) < len(shares) and all(len(set(columns[n])) == 1 < len(columns[n]) for n in flags):
        flags = []  # Counters: a class would differ from photo to photo.
    lists = [
        name
        for name, share in shares.items()
        if share is not None
        and (name not in flags or len(flags) == 1)
        and plain(name.rpartition(".")[2]) in headers.LABELS
    ]
    flags = [name for name in flags if name not in lists]
    plural = [name for name in lists if plain(name.rpartition(".")[2]) in headers.LABEL_LISTS]
    numbered = [n for n in columns if plain(n).rstrip("0123456789") in headers.SINGLE_LABEL]
    stems = {plain(name).rstrip("0123456789") for name in numbered}
    if len(numbered) > 1 and len(stems) == 1 and not set(numbered) & set(flags):
        return numbered, True  # As in label1, label2 and label3.
    if len(plural) == 1 or (len(lists) == 1 and len(flags) < 2):
        return plural or lists, True
    if flags and not lists:
        # Where only the present classes are marked, a class can have no mark at all.
        sparse = any("" in columns[name] for name in flags)
        return [n for n, share in shares.items() if n in flags or (sparse and share is None)], False
    rest = [name for name, share in shares.items() if share is not None] or list(columns)
    if len(rest) == 1 and any(columns[rest[0]]):
        return rest, flag_share(columns[rest[0]]) != 1
    if not any(map(any, columns.values())):
        raise InputError("There is no column of labels beside the photos' names.")
    raise InputError(
        f"Which of the columns {some(lists + flags or rest, 12)} hold the labels? Give "
        "--data.label_columns: one column of lists, or a column for each class."
    )
