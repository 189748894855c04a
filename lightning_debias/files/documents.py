"""JSON and YAML files, within a limit on their nesting."""

import itertools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from lightning_debias.errors import InputError
from lightning_debias.files.text import read_text
from lightning_debias.runtime.progress import progress_bar

MAX_NESTING = 100
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_STEP = np.zeros(256, np.int8)
_STEP[list(b"[{")], _STEP[list(b"]}")] = 1, -1
_CHUNK, _SLOW_BYTES = 1 << 22, 20 << 20


def load_json(file: Path, slim: Callable[[dict[str, Any]], Any] = dict) -> Any:
    """Parse a JSON file. ``slim`` replaces each object as soon as it is read, to save memory."""
    text = read_text(file)
    check_json_nesting(text, file)
    with progress_bar(f"Reading {file.name}", shown=len(text) > _SLOW_BYTES) as bar:
        counter, total = itertools.count(), text.count("{")

        def hook(record: dict[str, Any]) -> Any:
            if not (done := next(counter)) % 10_000:
                bar.update(bar.task_ids[0], completed=done, total=total)
            return slim(record)

        try:
            return json.loads(text, object_hook=hook)
        except ValueError as error:
            raise InputError(f"{file}: the JSON is damaged or cut short ({error}).") from error


def check_json_nesting(text: str, file: Path) -> None:
    """Raise if JSON nests too deeply, before a parser recurses into it."""
    if "\\" in text:
        text = text.replace("\\\\", "").replace('\\"', "")
    depth = quotes = 0
    for start in range(0, len(text), _CHUNK):
        chunk = text[start : start + _CHUNK].encode().translate(None, _NOT_STRUCTURE)
        if len(marks := np.frombuffer(chunk, np.uint8)):
            opened = quotes + np.cumsum(marks == ord('"'))
            depths = depth + np.cumsum(_STEP[marks] * (opened % 2 == 0))
            check_depth(int(depths.max()), file)
            depth, quotes = depths[-1], opened[-1]


def load_yaml(file: Path, loader: Any = yaml.BaseLoader) -> Any:
    """Parse a YAML file.

    The default loader keeps every value as text, so that classes named no or 007 stay so. A
    config wants ``yaml.SafeLoader``.
    """
    return parse_yaml(read_text(file), file, loader)


def parse_yaml(text: str, source: Path | str, loader: Any = yaml.SafeLoader) -> Any:
    """Parse YAML. ``source`` is the file or the option that an error names."""
    depth = 0
    try:
        for event in yaml.parse(text, yaml.BaseLoader):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            check_depth(depth, source)
        return yaml.load(text, loader)
    except yaml.YAMLError as error:
        raise InputError(f"{source} is not valid YAML: {error}") from error


def check_depth(depth: int, source: Path | str) -> None:
    """Raise if a document nests past the limit."""
    if depth > MAX_NESTING:
        raise InputError(f"{source} nests past the limit of {MAX_NESTING} levels.")
