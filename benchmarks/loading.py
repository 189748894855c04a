"""The training loader's images a second on one core, against the usual Pillow pipeline."""

import tempfile
from functools import partial
from pathlib import Path

import torch
from PIL import Image
from timing import interleaved, print_ratio, stopwatch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from lightning_debias import MultiLabelDataModule
from lightning_debias.data import LabelTable
from lightning_debias.data.photos.decoding import find_photos


class Usual(Dataset[tuple[Tensor, Tensor]]):
    """Pillow, RandomResizedCrop, flip, ToTensor and Normalize."""

    def __init__(self, table: LabelTable) -> None:
        self.table = table
        self.transform = transforms.Compose(
            [
                transforms.RandomResizedCrop(224),
                transforms.RandomHorizontalFlip(),
                transforms.ToTensor(),
                transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
            ]
        )

    def __len__(self) -> int:
        """Return the number of photos."""
        return len(self.table)

    def __getitem__(self, row: int) -> tuple[Tensor, Tensor]:
        """Return a photo and its labels."""
        photo = Image.open(self.table.paths[row]).convert("RGB")
        return self.transform(photo), self.table.targets[row].float()


def loader_ratios(folder: Path, rounds: int) -> None:
    """Print the speed with and without the cache, and that of decoding alone, which bounds it."""
    paths, threads = find_photos(folder)[:100], torch.get_num_threads()
    table = LabelTable(paths, ["class"], torch.ones(len(paths), 1))
    data = partial(MultiLabelDataModule, {"train": table, "val": table}, num_workers=0)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as cache:
        loaders = {
            "usual": DataLoader(Usual(table), 32, shuffle=True),
            "ours": data(augment="random_resized_crop").train_dataloader(),
            "cached": data(augment="random_resized_crop", cache_photos=cache).train_dataloader(),
        }
        jobs = {name: stopwatch(partial(all, loader)) for name, loader in loaders.items()}
        jobs["decoding"] = stopwatch(lambda: all(Image.open(path).load() for path in paths))
        seconds = interleaved(jobs, rounds)
    torch.set_num_threads(threads)
    usual = seconds["usual"]
    print_ratio("Loader's images a second, against Pillow's", usual, seconds["ours"], "≥ 1.5")
    print_ratio("The same, with `cache_photos`", usual, seconds["cached"], "≥ 6")
    print_ratio("The same, decoding and nothing else", usual, seconds["decoding"], "")
