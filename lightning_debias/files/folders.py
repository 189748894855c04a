"""Walk folders through their links."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path

from lightning_debias.runtime.notes import announce


def walk_files(root: Path) -> Iterator[Path]:
    """Yield the files below a folder, in no set order, without hidden files and folders.

    Linked folders are entered. Each folder is entered once, by its real name if that is below
    ``root``, and a link back to a folder that holds it is passed over.
    """
    pending, seen = deque([root] if root.is_dir() else []), set[str]()
    while pending:
        if (real := os.path.realpath(folder := pending.popleft())) in seen:
            continue
        seen.add(real)
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError as error:
            announce(f"{folder} is not read: {error.strerror}.")
            continue
        for entry in (entry for entry in entries if not entry.name.startswith(".")):
            path = folder / entry.name
            if not is_folder(entry):
                if entry.is_symlink() and not (path.suffix or os.path.exists(path)):
                    announce(f"{path} is not read: it links to nothing.")
                yield path
            elif not entry.is_symlink():
                pending.appendleft(path)
            elif not any(f.resolve().is_relative_to(path.resolve()) for f in (root, folder)):
                pending.append(path)


def is_folder(entry: os.DirEntry[str]) -> bool:
    """Whether an entry is a folder or links to one. ``is_dir`` raises on a link to itself."""
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()


def distinct_folders(folders: Iterable[Path]) -> list[Path]:
    """Return each folder once, under the shortest path that links give it, in the order given."""
    folders = list(folders)
    by_depth = sorted(folders, key=lambda folder: (len(folder.parts), folder.is_symlink()))
    kept = set({os.path.realpath(folder): folder for folder in reversed(by_depth)}.values())
    return [folder for folder in folders if folder in kept]
