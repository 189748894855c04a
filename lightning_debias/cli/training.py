"""``lightning fit``, ``validate`` and ``test``, on LightningCLI."""

import warnings
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities import rank_zero_info

import lightning_debias.callbacks  # noqa: F401  (A config can then name them without a path.)
from lightning_debias.cli.parser import Parser
from lightning_debias.cli.progress import EpochLine
from lightning_debias.cli.settings import find_ckpt_path, flags_last, with_checkpoint_settings
from lightning_debias.data import MultiLabelDataModule
from lightning_debias.errors import InputError
from lightning_debias.hardware import check_device
from lightning_debias.models.checkpoint import Record, read_checkpoint
from lightning_debias.models.classifier import MultiLabelClassifier
from lightning_debias.models.loading import model_class_of
from lightning_debias.report.tables import print_scores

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
    if path := find_ckpt_path(args):
        checkpoint = read_checkpoint(path)
        model_class = model_class or model_class_of(checkpoint)
        args = with_checkpoint_settings(args, checkpoint, str(Path(path).expanduser()))
        del checkpoint
    else:
        args = flags_last(args)
    with warnings.catch_warnings():
        for message in _NEEDLESS_WARNINGS:
            warnings.filterwarnings("ignore", message)
        DebiasCLI(
            model_class or MultiLabelClassifier,
            MultiLabelDataModule,
            args=[command, *args],
            seed_everything_default=0,
            parser_class=Parser,
            parser_kwargs={"prog": "lightning"},
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )


class DebiasCLI(LightningCLI):
    """LightningCLI with the data linked to the model, sound defaults, and a table at the end."""

    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        """Return the commands, each with the arguments of the Trainer's method that it hides."""
        evaluation = {"model", "dataloaders", "datamodule", "verbose"}
        return {
            "fit": LightningCLI.subcommands()["fit"],
            "validate": evaluation,
            "test": evaluation,
        }

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        """Let the data state the classes and the image size."""
        parser.link_arguments("data.classes", "model.classes", apply_on="instantiate")
        parser.link_arguments("data.image_size", "model.image_size", apply_on="instantiate")
        parser.add_argument(
            "--recipe_batch_size",
            type=int | None,
            help="The global batch that the recipe is meant for. A run says when its own differs.",
        )

    def _parse_ckpt_path(self) -> None:
        """Do nothing: the checkpoint's settings are among the arguments already."""

    def before_instantiate_classes(self) -> None:
        """Refuse to score a model that was never trained."""
        if self.subcommand != "fit" and not self._get(self.config, "ckpt_path"):
            raise InputError(f"`lightning {self.subcommand}` needs --ckpt_path.")

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        """Build the Trainer, filling in what the config leaves open."""
        config = self._get(self.config_init, "trainer")
        if config.logger in (None, True):
            kwargs["logger"] = CSVLogger(config.default_root_dir or ".")
        if config.precision in ("16-mixed", "16", 16) and _runs_on_cpu(config.accelerator):
            rank_zero_info("Running on the CPU, so in fp32 rather than fp16.")
            kwargs["precision"] = "32-true"
        callbacks = config.callbacks or []
        callbacks = callbacks if isinstance(callbacks, list) else [callbacks]
        has_own = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
        if config.enable_checkpointing is not False and not has_own:
            # Two, because a monitored callback's last.ckpt only moves when its best one does.
            best = ModelCheckpoint(filename="best", monitor="val/mAP", mode="max")
            if config.limit_val_batches != 0:
                callbacks = [*callbacks, best]
            callbacks = [*callbacks, ModelCheckpoint(filename="last")]
        kwargs["callbacks"] = [*callbacks, EpochLine()]
        try:
            trainer = super().instantiate_trainer(**kwargs)
        except (MisconfigurationException, ValueError) as error:
            raise InputError(str(error)) from error
        check_device(trainer.strategy.root_device)
        return trainer

    def before_fit(self) -> None:
        """Say when the global batch is not the recipe's."""
        intended = self._get(self.config, "recipe_batch_size")
        per_step = self.datamodule.batch_size * self.trainer.world_size
        actual = per_step * self.trainer.accumulate_grad_batches
        if intended and actual != intended:
            steps = max(1, round(intended / per_step))
            advice = f" The nearest is with --trainer.accumulate_grad_batches {steps}."
            rank_zero_info(
                f"The global batch is {actual}, but this recipe is meant for {intended}."
                + (advice if per_step * steps != actual else "")
            )

    def after_fit(self) -> None:
        """Print the scores that the kept checkpoint earned."""
        path = getattr(self.trainer.checkpoint_callback, "best_model_path", None)
        if not path:
            self._print_logged("val", "Validation, last epoch")
        elif self.trainer.is_global_zero:
            checkpoint = read_checkpoint(path)
            if "mAP" in (scores := Record.of(checkpoint).scores):
                print_scores(scores, f"Validation, epoch {checkpoint['epoch']}")
            print(f"\nCheckpoint: {path}")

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
