"""The headers under which people keep photos, labels, splits and other things."""

import re

# Each name is as ``plain`` gives it. Where order matters, the likelier comes first.
IMAGE = (
    *("image", "filename", "imagepath", "filepath", "path", "imagename", "imagefile", "file"),
    *("fname", "img", "imgpath", "imgname", "imageindex", "imageid", "imgid", "photo", "picture"),
    *("images", "photoid", "id", "name"),
)
SINGLE_LABEL = ("label", "class", "category", "tag", "classname", "labelname", "categoryname")
LABEL_LISTS = (
    *("labels", "tags", "classes", "categories", "findinglabels", "findings", "attributes"),
    *("attributeids", "labelnames", "classnames", "targets", "objects", "genres", "keywords"),
)
LABELS = (*LABEL_LISTS, *SINGLE_LABEL, "target", "categoryid", "classid")
SPLIT = ("split", "splitname", "subset", "partition", "evaluationstatus")
SPLIT_FLAGS = {
    "isvalid": ("train", "val"),
    "isval": ("train", "val"),
    "isvalidation": ("train", "val"),
    "istest": ("train", "test"),
    "istrain": ("val", "train"),
}
"""Columns of true and false, with the split that false and true stand for."""
GROUP = (
    *("patientid", "patient", "subjectid", "videoid", "video", "groupid", "sequenceid"),
    *("studyid", "caseid", "lesionid"),
)
_OTHER = (
    *("id", "index", "idx", "row", "fold", "kfold", "width", "height", "age", "sex", "gender"),
    *("note", "notes", "comment", "comments", "iscrowd", "weight", "followup", "total", "count"),
)


def plain(header: str) -> str:
    """Return a header without case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", header.casefold())


def is_bookkeeping(header: str) -> bool:
    """Whether a column is known not to be a class, even if it holds only 0 and 1."""
    return plain(header) in _OTHER or bool(re.fullmatch(r"(column|Unnamed:) \d+", header))
