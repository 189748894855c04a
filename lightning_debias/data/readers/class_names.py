"""Names that are no class, and names that may be one class spelt twice."""

from collections import defaultdict
from collections.abc import Collection, Iterable

from lightning_debias.data.readers.options import ReadOptions
from lightning_debias.errors import some
from lightning_debias.files.names import name_key
from lightning_debias.runtime.notes import announce

SPELLING = "case, width, spacing or a final full stop"
_NO_LABEL = frozenset(
    (
        *("no finding", "no findings", "none", "no label", "no labels", "-", "no object"),
        *("no objects", "none of the above", "nan", "na", "n/a", "#n/a", "<na>", "null", "\\n"),
        *("set()", "character(0)"),
    )
)


def means_nothing(name: str, options: ReadOptions) -> bool:
    """Whether a name is in ``no_label``, or by default among the usual words for no label."""
    if options.no_label is None:
        return name_key(name).replace("_", " ") in _NO_LABEL
    return name_key(name) in map(name_key, options.no_label)


def announce_no_label(names: Collection[str]) -> None:
    """Say that these names, if there are any, are read as no label."""
    if names:
        announce(f"{some(sorted(names))} is read as no label. --data.no_label changes that.")


def spelling_groups(names: Iterable[str]) -> list[list[str]]:
    """Gather the different names that share a ``name_key``, in the order given."""
    groups = defaultdict(list)
    for name in dict.fromkeys(names):
        groups[name_key(name)].append(name)
    return list(groups.values())


def announce_lookalikes(classes: Iterable[str]) -> None:
    """Say which of the classes that a file declares may be one."""
    if alike := [name for names in spelling_groups(classes) if len(names) > 1 for name in names]:
        announce(f"{some(alike, 8)} differ only in {SPELLING}, but are read as separate classes.")
