"""The one rule for a command's results: it replaces only what it wrote itself, unedited."""

import hashlib
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_debias.errors import InputError
from lightning_debias.files.writing import write_text, writing_to

RECEIPTS = ".lightning_debias"
"""The hidden folder, beside the results, that says which command wrote each and what it held."""


@dataclass(frozen=True)
class Outputs:
    """The files that a command is going to write. Creating it refuses at once if it may not.

    Attributes:
        command: The command's name.
        folder: Where the files go.
        names: All that it may write there.
        overwrite: The user insists, whoever wrote what is there.
        inputs: What the command reads, which not even that replaces. Only paths count.
        predates_receipts: Recognises a file that release 0.2 of the same command wrote.
    """

    command: str
    folder: Path
    names: Sequence[str]
    overwrite: bool = False
    inputs: Iterable[object] = ()
    predates_receipts: Callable[[Path], bool] = lambda _: False

    @classmethod
    def file(cls, command: str, path: str | Path, overwrite: bool, **options: Any) -> "Outputs":
        """Return the outputs of a command that writes one file."""
        path = Path(path).expanduser()
        return cls(command, path.parent, [path.name], overwrite, **options)

    def __post_init__(self) -> None:
        """Refuse before the work is done."""
        if self.folder.exists() and not self.folder.is_dir():
            raise InputError(f"Cannot write into {self.folder}: it is a file, not a folder.")
        for path in filter(Path.exists, self.paths):
            if not path.is_file():
                raise InputError(f"{path} is a folder or a device. Give the name of a file.")
            for given in (Path(i).expanduser() for i in self.inputs if isinstance(i, str | Path)):
                if given.exists() and given.samefile(path):
                    raise InputError(f"Writing {path} would destroy an input. Give another --out.")
            if not (self.overwrite or self._wrote(path)):
                raise InputError(
                    f"{path} is not as `lightning {self.command}` wrote it, so it is left alone. "
                    "Give another --out, or replace it with --overwrite true."
                )

    @property
    def paths(self) -> list[Path]:
        """Where the files go."""
        return [self.folder / name for name in self.names]

    @contextmanager
    def drafting(self) -> Iterator[Path]:
        """Yield an empty folder, whose files replace the earlier ones once all are written."""
        receipts = self.folder / RECEIPTS
        draft = receipts / f"{Path(self.names[0]).name}.draft"
        shutil.rmtree(draft, ignore_errors=True)  # A killed run's.
        try:
            with writing_to(self.paths[0] if len(self.names) == 1 else self.folder):
                draft.mkdir(parents=True)
                yield draft
                self.__post_init__()  # The work may have taken hours.
                for name, path in zip(self.names, self.paths, strict=True):
                    self._place(draft / name, path)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
            with suppress(OSError):
                receipts.rmdir()

    def _place(self, new: Path, path: Path) -> None:
        if not new.exists():
            return path.unlink(missing_ok=True)  # It belongs to an earlier result.
        # The old file is vouched for too, so that a kill between the two steps blocks nothing.
        marks = [self._mark(file) for file in (new, path) if file.exists()]
        write_text(self._receipt(path), "\n".join(marks))
        path.parent.mkdir(parents=True, exist_ok=True)
        new.replace(path)
        write_text(self._receipt(path), marks[0])

    def _wrote(self, path: Path) -> bool:
        if (receipt := self._receipt(path)).is_file():
            return self._mark(path).encode() in receipt.read_bytes().splitlines()
        with suppress(ValueError, LookupError, TypeError, OSError):  # It may hold anything.
            return self.predates_receipts(path)
        return False

    def _receipt(self, path: Path) -> Path:
        return self.folder / RECEIPTS / f"{path.name}.sha256"

    def _mark(self, file: Path) -> str:
        digest = hashlib.sha256()
        with file.open("rb") as stream:
            while block := stream.read(1 << 20):
                digest.update(block)
        return f"{digest.hexdigest()} {self.command}"
