"""The objects in one of PASCAL VOC's XML files."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from xml.etree import ElementTree

from lightning_debias.data.photos.decoding import photo_stem
from lightning_debias.data.readers.base import Box
from lightning_debias.data.readers.options import ReadOptions
from lightning_debias.data.readers.shapes import in_fractions
from lightning_debias.errors import InputError
from lightning_debias.files.documents import load_xml

_EDGES = ("xmin", "ymin", "xmax", "ymax")


def object_names(file: Path) -> tuple[str, set[str], set[str]]:
    """Return the photo's name, and the classes of its plain and its difficult objects."""
    root, plain, difficult = _load(file), set[str](), set[str]()
    for element in root.findall("object"):  # Not deeper: a person's parts have names too.
        if not (name := element.findtext("name", "").strip()):
            raise InputError(f"{file} has an object with no name.")
        (difficult if _is_difficult(element) else plain).add(name)
    # <filename> goes stale when photos are renamed, so only its ending is trusted.
    stated = root.findtext("filename", "").strip()
    return file.stem + (stated[len(photo_stem(stated)) :] or ".jpg"), plain, difficult


def voc_boxes(
    files: list[Path], options: ReadOptions, photos: Sequence[Path]
) -> Iterator[list[Box]]:
    """Yield the boxes in each photo, given its XML file, which need not exist."""
    for file, photo in zip(files, photos, strict=True):
        root = _load(file) if file.is_file() else ElementTree.Element("annotation")
        try:
            width, height = (_number(root.findtext(f"size/{side}")) for side in ("width", "height"))
            boxes: list[Box] = []
            for element in root.findall("object[bndbox]"):
                if options.difficult != "absent" or not _is_difficult(element):
                    a, b, c, d = (_number(element.findtext(f"bndbox/{edge}")) for edge in _EDGES)
                    boxes.append((element.findtext("name", "").strip(), a, b, c, d))
        except ValueError as error:
            raise InputError(f"{file} has a damaged box or size ({error}).") from error
        yield in_fractions(boxes, (width, height), photo)


def _number(text: str | None) -> float:
    return float((text or "0").replace(",", "."))


def _is_difficult(element: ElementTree.Element) -> bool:
    return element.findtext("difficult", "").strip().casefold() in ("1", "1.0", "true", "yes")


def _load(file: Path) -> ElementTree.Element:
    if (root := load_xml(file)).tag != "annotation":
        raise InputError(f"{file} is not a VOC annotation: it begins with <{root.tag}>.")
    return root
