"""The headers under which people keep photos, labels, splits and other things."""

import re

# Each name is as ``plain`` gives it. Where order matters, the likelier comes first.
IMAGE = (
    *("image", "filename", "imagepath", "filepath", "path", "imagename", "imagefile", "file"),
    *("fname", "img", "imgpath", "imgname", "imageindex", "imageid", "imgid", "photo", "picture"),
    *("images", "photoid", "imageurl", "url", "id", "name"),
)
SINGLE_LABEL = (
    "label",
    "class",
    "category",
    "tag",
    "choice",
    "classname",
    "labelname",
    "categoryname",
)
LABEL_LISTS = (
    *("labels", "tags", "classes", "categories", "findinglabels", "findings", "attributes"),
    *("attributeids", "labelnames", "classnames", "targets", "objects", "genres"),
)
LABELS = (*LABEL_LISTS, *SINGLE_LABEL, "target", "categoryid", "classid")
SPLIT = ("split", "splitname", "subset", "partition", "evaluationstatus")
SPLIT_FLAGS = {
    "isvalid": ("train", "val"),
    "isval": ("train", "val"),
    "isvalidation": ("train", "val"),
    "valid": ("train", "val"),
    "istrainingimage": ("test", "train"),
    "istest": ("train", "test"),
    "istrain": ("val", "train"),
}
"""Columns of true and false, with the split that false and true stand for."""
MARK = ("present", "presence", "confidence", "value", "positive", "mark")
"""Beside a row's one label, these say whether the photo has it."""
GROUP = (
    *("patientid", "patient", "subjectid", "videoid", "video", "groupid", "sequenceid"),
    *("studyid", "caseid", "lesionid"),
)
_OTHER = (
    *("id", "index", "idx", "row", "fold", "kfold", "width", "height", "age", "sex", "gender"),
    *("note", "notes", "comment", "comments", "iscrowd", "weight", "followup", "total", "count"),
    *("annotator", "annotationid", "leadtime", "project", "xmin", "ymin", "xmax", "ymax"),
)


def plain(header: str) -> str:
    """Return a header without case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", header.casefold())


def is_bookkeeping(header: str) -> bool:
    """Whether a column is known not to be a class, even if it holds only 0 and 1."""
    return plain(header) in _OTHER or bool(re.fullmatch(r"(column|Unnamed:) \d+", header))
