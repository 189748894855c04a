"""How a run of the command claims its folder, and how it ends when told to."""

import os
import signal
import threading
from contextlib import suppress
from pathlib import Path

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities import rank_zero_only


class RunLogger(CSVLogger):
    """A ``CSVLogger`` whose folder is its own, even when two runs start at the same moment."""

    @property
    def version(self) -> int | str:
        """The number of the first new folder that this process managed to create."""
        if self._version is None and "://" not in self.root_dir:
            self._version = self._claim()
        return super().version

    @rank_zero_only
    def _claim(self) -> int:
        Path(self.root_dir).mkdir(parents=True, exist_ok=True)
        number = self._get_next_version()
        while True:
            with suppress(FileExistsError):
                Path(self.root_dir, f"version_{number}").mkdir()
                return number
            number += 1


class ExitOnSigterm(Callback):
    """Makes SIGTERM end the run at once, with status 143.

    Lightning's handler exits with 0, which a scheduler takes for success. Under DDP it also
    broadcasts from within the handler, which the other ranks can mistake for another message.
    """

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Replace that handler. Lightning restores the process's own when the run ends."""
        owner = os.getpid()

        def stop(number: int, _: object) -> None:
            if os.getpid() == owner and trainer.strategy.launcher:  # Not in a loader's worker.
                trainer.strategy.launcher.kill(number)
            raise SystemExit(128 + number)

        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, stop)

    on_sanity_check_start = on_validation_start = on_test_start = on_train_start
