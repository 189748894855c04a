"""Labels, photos and the DataModule."""

from lightning_debias.data.datamodule import MultiLabelDataModule
from lightning_debias.data.readers import read_labels
from lightning_debias.data.readers.options import ReadOptions
from lightning_debias.data.scenes import write_scenes
from lightning_debias.data.skew import Skew
from lightning_debias.data.table import LabelTable

__all__ = [
    "LabelTable",
    "MultiLabelDataModule",
    "ReadOptions",
    "Skew",
    "read_labels",
    "write_scenes",
]
