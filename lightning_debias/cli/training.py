"""``lightning fit``, ``validate`` and ``test``, on LightningCLI."""

import os
import warnings
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.plugins import CheckpointIO
from lightning.pytorch.utilities import rank_zero_info

from lightning_debias.bias.pairs import PairSource
from lightning_debias.callbacks import AtomicCheckpointIO
from lightning_debias.checkpoints.checkpoint import Checkpoint, Record
from lightning_debias.cli.checkpoints import default_checkpoints
from lightning_debias.cli.pairs import with_monitor
from lightning_debias.cli.parser import Parser
from lightning_debias.cli.preflight import (
    check_global_batch,
    check_pairs,
    check_run_folder,
    check_stages,
    warn_of_slurm_checkpoints,
)
from lightning_debias.cli.progress import EpochLine
from lightning_debias.cli.refitting import check_refit, refit_run
from lightning_debias.cli.resuming import with_latest_checkpoint
from lightning_debias.cli.runs import ExitOnSigterm, RunLogger
from lightning_debias.cli.settings import (
    find_ckpt_path,
    flags_last,
    with_checkpoint_settings,
    with_run_config,
)
from lightning_debias.data import MultiLabelDataModule, ReadOptions
from lightning_debias.data.readers import unrel
from lightning_debias.errors import InputError
from lightning_debias.report.tables import print_scores
from lightning_debias.runtime.hardware import check_device
from lightning_debias.training.classifier import MultiLabelClassifier
from lightning_debias.training.loading import model_class_of
from lightning_debias.training.saving import restoring
from lightning_debias.workflows.comparing.commands import resolved
from lightning_debias.workflows.refitting import RefitOptions

# Lightning's warnings about things that are done here on purpose, or that a user cannot change.
_NEEDLESS_WARNINGS = (
    "LightningCLI's args parameter",
    r"Found \d+ module\(s\) in eval mode",
    "The '.*dataloader' does not have many workers",
    r"Using `DistributedSampler` with the dataloaders",
    r".*LeafSpec",
)


def run_training_command(
    command: str, args: list[str], model_class: type[MultiLabelClassifier] | None
) -> None:
    """Run one of the three commands."""
    record = None
    if command == "fit":
        args = with_latest_checkpoint(args, partial(fit_settings, model_class))
    if found := find_ckpt_path(args):
        path = Path(found).expanduser()
        checkpoint = Checkpoint.read(path)
        record, model_class = checkpoint.record, model_class or model_class_of(checkpoint)
        args = with_run_config(args, path) if command == "fit" else args
        args = with_checkpoint_settings(args, checkpoint, str(path))
        del checkpoint
    with warnings.catch_warnings():
        for message in _NEEDLESS_WARNINGS:
            warnings.filterwarnings("ignore", message)
        DebiasCLI(
            model_class or MultiLabelClassifier,
            MultiLabelDataModule,
            record=record,
            args=[command, *flags_last(args)],
            seed_everything_default=0,
            parser_class=Parser,
            parser_kwargs={"prog": "lightning"},
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )


def fit_settings(model_class: type[MultiLabelClassifier] | None, args: list[str]) -> dict[str, Any]:
    """Return every setting of a ``fit``, without running it."""
    return resolved(lambda own: run_training_command("fit", own, model_class), args)


class DebiasCLI(LightningCLI):
    """LightningCLI with the data linked to the model, sound defaults, and a table at the end."""

    def __init__(self, *args: Any, record: Record | None, **kwargs: Any) -> None:
        self._record, self._command = record, kwargs["args"][0]
        super().__init__(*args, **kwargs)

    def subcommands(self) -> dict[str, set[str]]:  # type: ignore[override]
        """Return the one command, with the arguments of the Trainer's method that it hides."""
        evaluation = {"model", "dataloaders", "datamodule", "verbose"}
        fits = self._command == "fit"
        return {self._command: LightningCLI.subcommands()["fit"] if fits else evaluation}

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        """Let the data state the classes and the image size."""
        options = {action.dest for action in parser._actions}
        for name in ("classes", "image_size"):
            if f"model.{name}" in options:  # A subclass may not take it.
                parser.link_arguments(f"data.{name}", f"model.{name}", apply_on="instantiate")
        parser.add_argument(
            "--recipe_batch_size",
            type=int | None,
            help="The global batch that the recipe is meant for. A run says when its own differs.",
        )
        parser.add_argument(
            "--pairs",
            type=PairSource | None,
            help="The (biased, context) pairs to score and debias, in place of BiasDiscovery: a "
            "CSV file, a preset or a list.",
        )
        parser.add_argument(
            "--refit",
            type=RefitOptions | bool | None,
            help="Run `lightning refit` after training, into refitted.ckpt: true, or its options.",
        )
        parser.add_argument(
            "--resume",
            type=bool,
            default=False,
            help="Continue the newest run under --trainer.default_root_dir, if there is one.",
        )
        parser.add_argument(
            "--match_classes",
            type=bool,
            default=False,
            help="Score a checkpoint on data with other classes, by the names that they share.",
        )

    def _parse_ckpt_path(self) -> None:
        """Do nothing: the checkpoint's settings are among the arguments already."""

    def before_instantiate_classes(self) -> None:
        """Refuse to score a model that was never trained, and pass on its classes if asked."""
        if self.subcommand == "fit":
            return
        if self._record is None:
            raise InputError(f"`lightning {self.subcommand}` needs --ckpt_path.")
        data = self._get(self.config, "data")
        # UnRel has no training set, so its classes are never a checkpoint's.
        is_unrel = unrel.find(Path(data.root).expanduser(), ReadOptions()) is not None
        if is_unrel or self._get(self.config, "match_classes"):
            data.classes = self._record.classes

    def instantiate_classes(self) -> None:
        """Build the data, the model and the Trainer, and check them against the checkpoint."""
        try:
            with restoring() if self._record else nullcontext():
                super().instantiate_classes()
        except ValueError as error:  # As jsonargparse and the Trainer report a wrong setting.
            raise InputError(str(error)) from error
        check_device(self.trainer.strategy.root_device)
        if record := self._record:
            record.check_classes(self.datamodule.classes)
            if record.loss and self._get(self.config, "model.loss") is None:
                self.model.restore_loss(record.loss)

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        """Build the Trainer, filling in what the config leaves open."""
        config = self._get(self.config_init, "trainer")
        root = os.path.expanduser(config.default_root_dir or ".")
        if config.default_root_dir:
            kwargs["default_root_dir"] = root
        if config.logger in (None, True):
            kwargs["logger"] = RunLogger(root)
        if config.logger is False:
            self.save_config_callback = None  # There is no run folder to save it in.
        if config.precision in ("16-mixed", "16", 16) and _runs_on_cpu(config.accelerator):
            rank_zero_info("Running on the CPU, so in fp32 rather than fp16.")
            kwargs["precision"] = "32-true"
        callbacks = config.callbacks or []
        callbacks = callbacks if isinstance(callbacks, list) else [callbacks]
        has_own = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
        if config.enable_checkpointing is not False and not has_own:
            callbacks = [*callbacks, *default_checkpoints(config.limit_val_batches != 0)]
        plugins = config.plugins if isinstance(config.plugins, list) else [config.plugins]
        has_writer = any(isinstance(plugin, CheckpointIO) for plugin in plugins)
        if not has_writer and str(config.strategy).startswith(("auto", "ddp")):
            kwargs["plugins"] = [*filter(None, plugins), AtomicCheckpointIO()]
        saved = self._record.pairs if self._record else []
        callbacks = with_monitor(callbacks, self._get(self.config, "pairs"), saved)
        kwargs["callbacks"] = [ExitOnSigterm(), *callbacks, EpochLine()]
        return super().instantiate_trainer(**kwargs)

    def before_fit(self) -> None:
        """Check the plan while there is still only one process to complain."""
        check_stages(self.trainer, self.model)
        check_pairs(self.trainer, self.model.classes)
        if options := self._refit_options():
            check_refit(self.trainer, self.model, options)
        intended = self._get(self.config, "recipe_batch_size")
        check_global_batch(self.trainer, self.datamodule.batch_size, intended)
        if not self._get(self.config, "ckpt_path"):
            warn_of_slurm_checkpoints(self.trainer)
        check_run_folder(self.trainer)

    def after_fit(self) -> None:
        """Print the scores that the kept checkpoint earned."""
        keeper = self.trainer.checkpoint_callback
        path = own = getattr(keeper, "best_model_path", None)
        if keeper and not own:  # A resumed run may have had no epoch left.
            path = getattr(keeper, "earlier", None) or self.trainer.ckpt_path
        if not path:
            self._print_logged("val", "Validation, last epoch")
        elif self.trainer.is_global_zero:
            checkpoint = Checkpoint.read(path)
            if "mAP" in (scores := checkpoint.record.scores):
                print_scores(scores, f"Validation, epoch {checkpoint.epoch}")
            print(f"\nCheckpoint: {path}")
            if options := self._refit_options():
                refit_run(self.trainer, self.datamodule, Path(path), options, trained=bool(own))

    def _refit_options(self) -> RefitOptions | None:
        given = self._get(self.config_init, "refit")
        return RefitOptions() if given is True else given or None

    def validate(self, **kwargs: Any) -> None:
        """Validate, and print our table instead of Lightning's."""
        self.trainer.validate(**kwargs, verbose=False)
        self._print_logged("val", "Validation")

    def test(self, **kwargs: Any) -> None:
        """Test, and print our table instead of Lightning's."""
        self.trainer.test(**kwargs, verbose=False)
        self._print_logged("test", "Test")

    def _print_logged(self, prefix: str, title: str) -> None:
        logged = self.trainer.callback_metrics
        if self.trainer.is_global_zero and f"{prefix}/mAP" in logged:
            print_scores({k.removeprefix(f"{prefix}/"): float(v) for k, v in logged.items()}, title)


def _runs_on_cpu(accelerator: object) -> bool:
    has_gpu = torch.cuda.device_count() > 0 or torch.backends.mps.is_available()
    return accelerator == "cpu" or (accelerator == "auto" and not has_gpu)
