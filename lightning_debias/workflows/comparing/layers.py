"""Layers of ``lightning fit`` settings: config files, inline mappings and flags."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from lightning_debias.errors import InputError
from lightning_debias.files.examples import locate_example
from lightning_debias.files.text import read_text

Layer = dict[str, Any]

_OPTIONS = ("--data.", "--model.", "--trainer.", "--test_data.root")


def read_mapping(path: Path) -> Layer:
    """Return the mapping in a YAML file."""
    try:
        content = yaml.load(read_text(path), _StrictLoader)
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold keys and values.")
    return content


def read_layers(given: object, folder: Path, owner: str) -> list[Layer]:
    """Return the settings of a file's name, a mapping, or a list of both.

    A name is looked for beside the config that gives it, then in the working folder.
    """
    layers = []
    for item in given if isinstance(given, list) else [given] * (given is not None):
        if isinstance(item, str):
            beside = folder / Path(item).expanduser()
            item = read_mapping(beside if beside.is_file() else Path(locate_example(item)))
        if not isinstance(item, dict):
            raise InputError(f"{owner} must be config files or their settings, but has {item!r}.")
        layers.append(dict(item))
    return layers


def flags_as_settings(flags: Sequence[str]) -> dict[str, str]:
    """Return the ``--name value`` and ``--name=value`` options of a command line."""
    settings, words = {}, iter(flags)
    for word in words:
        name, joined, value = word.partition("=")
        given = value if joined else next(words, None)
        if not name.startswith(_OPTIONS) or given is None:
            raise InputError(
                f"Cannot use {word!r}. Beyond its own options, compare takes those of fit that "
                "begin with --data., --model. or --trainer., each with a value."
            )
        settings[name[2:]] = given
    return settings


def dotted_keys(layer: Mapping[str, Any]) -> set[str]:
    """Return the names that a layer sets, two levels deep, such as ``model.head``."""
    names = {
        f"{key}.{inner}" if inner else str(key)
        for key, value in layer.items()
        for inner in (value if isinstance(value, dict) else [""])
    }
    return {".".join(name.split(".")[:2]) for name in names}


class _StrictLoader(yaml.SafeLoader):
    """Refuses a repeated key, by which a method would silently replace another."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        if twice := [key for key in keys if keys.count(key) > 1]:
            raise yaml.YAMLError(f"the key {twice[0]!r} is given twice")
        return super().construct_mapping(node, deep)


# PyYAML alone takes 1e-3 for text.
_StrictLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
)
