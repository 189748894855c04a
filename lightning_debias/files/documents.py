"""JSON, YAML and XML files, within a limit on their nesting."""

import itertools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar
from xml.etree import ElementTree

import yaml

from lightning_debias.errors import InputError
from lightning_debias.files.text import read_text
from lightning_debias.runtime.progress import progress_bar

T = TypeVar("T")

MAX_NESTING = 100
_CONTAINERS = (dict, list, ElementTree.Element)
_SLOW_BYTES = 20 << 20


def load_json(file: Path, slim: Callable[[dict[str, Any]], Any] = dict) -> Any:
    """Parse a JSON file. ``slim`` replaces each object as soon as it is read, to save memory."""
    text = read_text(file)
    with progress_bar(f"Reading {file.name}", shown=len(text) > _SLOW_BYTES) as bar:
        counter, total = itertools.count(), text.count("{")

        def hook(record: dict[str, Any]) -> Any:
            if not (done := next(counter)) % 10_000:
                bar.update(bar.task_ids[0], completed=done, total=total)
            return slim(record)

        return parse_json(text, file, hook)


def parse_json(text: str, source: Path | str, hook: Callable[..., Any] | None = None) -> Any:
    """Parse JSON. ``source`` is the file, line or option that an error names."""
    damaged = f"{source}: the JSON is damaged or cut short"
    return _parsed(lambda: json.loads(text, object_hook=hook), source, damaged)


def load_yaml(file: Path, loader: Any = yaml.BaseLoader) -> Any:
    """Parse a YAML file.

    The default loader keeps every value as text, so that classes named no or 007 stay so. A
    config wants ``yaml.SafeLoader``.
    """
    return parse_yaml(read_text(file), file, loader)


def parse_yaml(text: str, source: Path | str, loader: Any = yaml.SafeLoader) -> Any:
    """Parse YAML. ``source`` is the file or the option that an error names."""
    return _parsed(lambda: yaml.load(text, loader), source, f"{source} is not valid YAML")


def load_xml(file: Path) -> ElementTree.Element:
    """Parse an XML file, unless it declares entities, which can expand without bound."""
    text = read_text(file).lstrip()
    if "<!ENTITY" in text:
        raise InputError(f"{file} declares XML entities, which label files never do.")
    damaged = f"{file}: the XML is damaged or cut short"
    return _parsed(lambda: ElementTree.fromstring(text), file, damaged)


def _parsed(parse: Callable[[], T], source: Path | str, damaged: str) -> T:
    too_deep = f"{source} nests past the limit of {MAX_NESTING} levels."
    try:
        document = parse()
    except RecursionError:
        raise InputError(too_deep) from None
    except (ValueError, yaml.YAMLError, ElementTree.ParseError) as error:
        raise InputError(f"{damaged} ({error}).") from error
    level: Any = [[document]]
    for _ in range(MAX_NESTING + 1):
        # By identity, because YAML's aliases can repeat one part any number of times.
        level = {
            id(child): child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, _CONTAINERS)
        }.values()
        if not level:
            return document
    raise InputError(too_deep)
