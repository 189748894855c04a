"""Lists in brackets, as JSON, Python, NumPy, R and databases write them in a cell."""

import json
import re
from collections.abc import Collection
from contextlib import suppress

_QUOTED = r"""'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)\""""
_BETWEEN = re.compile(r"(?:[\s,()]|np\.str_)*")
_ITEM = re.compile(rf"""\s*(?:(?:{_QUOTED})\s*|(?!\s|['"])([^,\[\]{{}}]*))(?:,|\Z)""")
_LIST = re.compile(r"""\[.*\]$|\{.*\}$|[\[({]\s*['"]|\[\d+[, ]|\(\)$|\{[^}]*$""", re.DOTALL)
# R; SQL; Spark; Label Studio.
_WRAPPER = re.compile(
    r"""c(\(".*\))|(?:ARRAY|array|WrappedArray|List)([\[(].*[\])])|\{\s*"choices":\s*(\[.*\])\s*\}""",
    re.DOTALL,
)


def bracketed_cells(cells: Collection[str]) -> list[str]:
    """Return the cells that are meant as lists, whether or not they are well formed."""
    # "(blurred)" is a name, unless every cell is in parentheses.
    tuples = all(re.fullmatch(r"(\([^()]*\))?", cell) for cell in cells)
    return [c for c in cells if c and (tuples or _LIST.match(c) or _WRAPPER.fullmatch(c))]


def list_items(cell: str) -> tuple[list[str], bool] | None:
    """Return a list's items and whether any is quoted, or None if it is no flat list."""
    if wrapped := _WRAPPER.fullmatch(cell):
        cell = wrapped[wrapped.lastindex or 0]
    if cell[-1] not in "])}":
        return None
    with suppress(ValueError, RecursionError):
        if isinstance(items := json.loads(cell), list):
            nested = any(isinstance(item, list | dict) for item in items)
            return None if nested else ([_text(item) for item in items if item is not None], True)
    inside = cell[1:-1]
    if _BETWEEN.fullmatch(re.sub(_QUOTED, "", inside)):  # NumPy writes no commas.
        return [_unescaped(a or b) for a, b in re.findall(_QUOTED, inside)], True
    words = inside.replace(",", " ").split()
    if all(re.fullmatch(r"-?\d+(\.0*)?", word) for word in words):
        return [word.partition(".")[0] for word in words], True
    items, place, quoted = [], 0, False
    while place < len(inside):
        if not (match := _ITEM.match(inside, place)):
            return None
        place, quoted = match.end(), quoted or match[3] is None
        if match[3] != "NULL":
            items.append(match[3] or _unescaped(match[1] or match[2] or ""))
    return items, quoted


def _unescaped(text: str) -> str:
    return re.sub(r"\\(.)", r"\1", text)


def _text(item: object) -> str:
    whole = isinstance(item, bool) or (isinstance(item, float) and item.is_integer())
    return str(int(item) if whole else item)  # type: ignore[call-overload]
