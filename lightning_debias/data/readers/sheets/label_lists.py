"""Labels kept as one column of lists, such as ``dog|sofa`` or ``['dog', 'sofa']``."""

import json
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from itertools import pairwise
from typing import Literal

import numpy as np

from lightning_debias.data.cache import Targets
from lightning_debias.data.readers.base import blank_targets, tick
from lightning_debias.data.readers.options import ReadOptions
from lightning_debias.errors import InputError, some
from lightning_debias.files.documents import MAX_NESTING
from lightning_debias.files.writing import unescape
from lightning_debias.runtime.notes import announce

_NO_LABEL = (
    *("no finding", "no findings", "none", "no label", "no labels", "-"),
    *("nan", "na", "n/a", "#n/a", "<na>", "null", "set()", "character(0)"),
)
_QUOTED = re.compile(r"""'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)\"""")
_LIST = re.compile(r"""\[.*\]$|[\[({]\s*['"]|\[\d+[, ]|\(\)$|c\(".*\)$""", re.DOTALL)
_BETWEEN = re.compile(r"(?:[\s,()]|np\.str_)*")
_NUMBER = re.compile(r"-?\d{1,18}")
_OPTION = "Give --data.separator: a character, space, or none."

Lists = dict[str, list[str]]
Hint = Literal["one label", "singular header", "objects", "none"]


def read_lists(
    cells: list[str], where: Callable[[int], str], options: ReadOptions, hint: Hint
) -> tuple[list[str], Targets]:
    """Return the classes, in alphabetical order, and the labels.

    Args:
        cells: The column.
        where: Gives a row's file and line.
        options: ``separator`` and ``no_label`` apply.
        hint: What the rest of the table says of the cells.
    """
    distinct = list(dict.fromkeys(cells))
    nothing = {word.casefold() for word in _NO_LABEL} if options.no_label is None else set()
    given = {word.casefold() for word in options.no_label or ()}
    lists: Lists = {}
    for cell in distinct:
        if _LIST.match(cell):
            if (items := _bracketed(cell)) is None:
                raise InputError(f"{where(cells.index(cell))}: {cell[:60]!r} is no list of labels.")
            lists[cell] = items
        elif not cell or cell.casefold() in nothing | given:
            lists[cell] = [cell]
    bare = [cell for cell in distinct if cell not in lists]
    separator = options.separator or _separator(bare, hint)
    lists |= {cell: _split(unescape(cell), separator) for cell in bare}
    place = {cell: row for row, cell in enumerate(lists)}
    rows = [place[cell] for cell in cells]
    if hint != "objects" and (vectors := _as_vectors(lists.values())) is not None:
        return [str(column) for column in range(vectors.shape[1])], vectors[rows]

    name_of = _spellings(lists, given | _always_alone(lists, nothing))
    labels = [[name_of[item] for item in items if item in name_of] for items in lists.values()]
    classes = sorted(set(name_of.values()))
    if all(map(_NUMBER.fullmatch, classes)):
        classes.sort(key=int)
    blank_targets(len(cells), len(classes))  # Checks the size.
    return classes, tick(labels, classes)[rows]


def _bracketed(cell: str) -> list[str] | None:
    """Return the items of a list as JSON, Python or NumPy writes it, or None if it is not one."""
    cell = re.sub(r'^c(?=\()|^\{\s*"choices":\s*|(?<=\])\s*\}$', "", cell)  # R; Label Studio.
    if cell[-1] not in "])}" or cell.count("[") > MAX_NESTING:
        return None
    try:
        items = json.loads(cell) if cell[0] == "[" else None
    except ValueError:
        items = None
    if items is not None:
        nested = any(isinstance(item, list | dict) for item in items)
        return None if nested else [_text(item) for item in items if item is not None]
    inside = cell[1:-1]
    if _BETWEEN.fullmatch(_QUOTED.sub("", inside)):
        return [re.sub(r"\\(.)", r"\1", a or b) for a, b in _QUOTED.findall(inside)]
    if re.search(r"""[\[\]]|(^|,)\s*['"]""", inside):
        return None
    words = inside.replace(",", " ").split()
    numbers = all(re.fullmatch(r"-?\d+(\.0*)?", word) for word in words)
    return [word.partition(".")[0] for word in words] if numbers else inside.split(",")


def _text(item: object) -> str:
    whole = isinstance(item, bool) or (isinstance(item, float) and item.is_integer())
    return str(int(item) if whole else item)  # type: ignore[call-overload]


def _split(cell: str, separator: str) -> list[str]:
    if separator == "none":
        return [cell]
    return cell.split(None if separator in ("space", " ") else separator)


def _separator(cells: list[str], hint: Hint) -> str:
    marks = [mark for mark in "|;,\n" if any(mark in cell for cell in cells)]
    if len(marks) > 1:
        labels = {label.strip() for cell in cells for label in cell.split(marks[0])}
        for label in sorted(labels):
            parts = [part.strip() for mark in marks[1:] for part in label.split(mark)]
            if any(part != label and part in labels for part in parts):
                raise InputError(
                    f"The lists mix the separators {some(marks)}: {label!r}. {_OPTION}"
                )
    if marks:
        announce(f"The labels in a cell are separated by {marks[0]!r}.")
        return marks[0]
    return _spaces(cells, hint) if any(" " in cell for cell in cells) else "none"


def _spaces(cells: list[str], hint: Hint) -> str:
    """Tell "haze primary" from "dining table": separate labels meet in many combinations."""
    phrases = list({tuple(cell.split()) for cell in cells})
    uses = Counter(word for phrase in phrases for word in phrase)
    pairs = Counter(pair for phrase in phrases for pair in pairwise(phrase))
    partners = Counter(word for pair in pairs for word in pair)
    long = [phrase for phrase in phrases if len(phrase) > 1]
    inseparable = sorted(
        pair
        for pair, count in pairs.items()
        if count == uses[pair[0]] == uses[pair[1]] and (count > 1 or pair in long)
    )
    mixing = sum(any(uses[word] > 1 and partners[word] > 1 for word in p) for p in long)
    # Names such as "red traffic light" recombine too, but into few phrases.
    varied = len({len(phrase) for phrase in phrases}) > 1
    varied &= hint != "singular header" or len(phrases) > 2 * len(uses)
    several = varied and hint != "one label" and not inseparable and 2 * mixing > len(long)
    if several or all(map(_NUMBER.fullmatch, uses)):
        announce("The labels in a cell are separated by spaces. --data.separator changes that.")
        return "space"
    example = " ".join(min(inseparable or long))
    if hint == "one label" or (hint == "singular header" and 2 * mixing <= len(long)):
        announce(f"A cell such as {example!r} is one label. --data.separator changes that.")
        return "none"
    raise InputError(f"Is {example!r} one label or several? The file does not show. {_OPTION}")


def _as_vectors(lists: Collection[list[str]]) -> Targets | None:
    """Return the labels if each list has a 0 or 1 for every class, rather than class ids."""
    lengths = {len(items) for items in lists}
    values = {item for items in lists for item in items}
    if len(lengths) > 1 or max(lengths, default=0) < 2 or not values <= {"0", "1", "-1"}:
        return None
    announce("Each list is read as a mark for every class, and the classes are named by position.")
    if "-1" in values:
        announce(f"-1 is read as {'unknown' if '0' in values else 'absent'}.")
    vectors = np.array([list(map(int, items)) for items in lists], np.int8)
    return vectors if "0" in values else vectors.clip(min=0)


def _always_alone(lists: Lists, words: set[str]) -> set[str]:
    """Return those of the words for "no label" that never stand beside a label."""
    alone = words & {items[0].strip().casefold() for items in lists.values() if len(items) == 1}
    beside = {item for items in lists.values() if len(items) > 1 for item in items}
    alone -= {item.strip().casefold() for item in beside}
    if alone:
        announce(f"{some(sorted(alone))} is read as no label. --data.no_label changes that.")
    return alone


def _spellings(lists: Lists, dropped: Iterable[str]) -> dict[str, str]:
    """Return the class of each item. Those that differ in case alone share the commonest's."""
    counts = Counter(item for items in lists.values() for item in items)
    alike = defaultdict(list)
    for item, _ in counts.most_common():
        alike[_tidy(item).casefold()].append(item)
    for key in ("", *dropped):
        alike.pop(key, None)
    if mixed := [_tidy(items[0]) for items in alike.values() if len(set(map(_tidy, items))) > 1]:
        announce(f"Labels that differ only in case are one class: {some(mixed)}.")
    return {item: _tidy(items[0]) for items in alike.values() for item in items}


def _tidy(item: str) -> str:
    return re.sub(r"^(\d+)\.0$", r"\1", unicodedata.normalize("NFC", item.strip()))
