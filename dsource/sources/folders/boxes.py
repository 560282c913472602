"""Boxes as labels: corners in the pixels of the resized picture, with a class for each, padded with -1."""

from collections.abc import Sequence

import numpy as np

from dsource.errors import DsourceError
from dsource.sources import names
from dsource.sources.folders import box_files
from dsource.sources.folders.box_files import UNIT_SIZE, Marked
from dsource.sources.folders.label_tables import Examples, listed_splits
from dsource.sources.images import opened, orientation_of, upright_size
from dsource.sources.labels import Labels, numbered_classes
from dsource.sources.layout import Label
from dsource.sources.listing import Listing, folder_of
from dsource.sources.summary import Summary
from dsource.spec import Spec

_NO_BOXES = Marked([], [], UNIT_SIZE)


def find_examples(
    listing: Listing,
    pictures: Sequence[str],
    size: tuple[int, int],
    class_names: Sequence[str] | None,
    max_boxes: int | None,
    summary: Summary,
) -> Examples:
    found = box_files.find(listing, pictures)
    if not found.files:
        raise DsourceError(f"{listing} has no boxes in the COCO, Pascal VOC or YOLO form. Leave task out.")
    summary.files.update(found.files)
    read = found.read(listing, found.files, pictures, summary)
    splits = listed_splits(listing, pictures, summary, preferred_folder="Main")
    if splits is None:
        stated = {file: marked.split for file, marked in read.pictures.items()}
        splits = {file: stated.get(file) or names.split_of_path(folder_of(file)) or "train" for file in pictures}
    files = list(splits)
    marks = [read.pictures.get(file, _NO_BOXES) for file in files]

    origin = f"{found.form} boxes"
    texts = read.classes or sorted({name for marked in marks for name in marked.classes})
    classes, numbers = numbered_classes(texts, origin, class_names, summary)
    number_of = dict(zip(texts, numbers.tolist(), strict=False))
    count = _padded_count(files, marks, max_boxes, summary)
    corners = [_checked_corners(file, marked) for file, marked in zip(files, marks, strict=True)]

    def read_boxes(rows: np.ndarray) -> dict[str, np.ndarray]:
        boxes, labels = np.full((len(rows), count, 4), -1, np.float32), np.full((len(rows), count), -1, np.int64)
        for place, row in enumerate(rows):
            shares = _as_shares(corners[row], marks[row].size, listing.path_of(files[row]))
            boxes[place, : len(shares)] = np.clip(shares, 0, 1) * np.tile(size[::-1], 2)
            labels[place, : len(shares)] = [number_of[name] for name in marks[row].classes]
        return {"boxes": boxes, "labels": labels}

    spec = {
        "boxes": Spec((count, 4), "float32", value_range=(-1, max(size))),
        "labels": Spec((count,), "int64", class_names=classes, value_range=(-1, len(classes) - 1)),
    }
    is_known = np.array([file in read.pictures for file in files])
    return Examples.of(files, splits.values(), Labels(Label(origin, "boxes", spec), is_known, read_boxes), summary)


def _padded_count(files: Sequence[str], marks: Sequence[Marked], max_boxes: int | None, summary: Summary) -> int:
    summary.chose_unless_given(max_boxes=max_boxes)
    most, file = max(zip((len(marked.corners) for marked in marks), files, strict=True))
    if max_boxes is not None and not (isinstance(max_boxes, int) and max_boxes >= max(1, most)):
        raise DsourceError(f"{file} has {most} boxes, and max_boxes is {max_boxes!r}. Raise it, or leave it out.")
    return max_boxes or max(1, most)


def _checked_corners(file: str, marked: Marked) -> np.ndarray:
    for left, top, right, bottom in marked.corners:
        if not (left <= right and top <= bottom):
            raise DsourceError(
                f"A box of {file} runs from ({left:g}, {top:g}) back to ({right:g}, {bottom:g}). Correct it, or leave "
                "its file out with --set exclude=FILE."
            )
    return np.array(marked.corners).reshape(-1, 4)


def _as_shares(corners: np.ndarray, stated: tuple[float, float] | None, path: str) -> np.ndarray:
    """Return the corners as shares of the upright picture's sides.

    A camera may store a picture on its side. The stated size then tells whether the boxes were drawn on it like that.
    """
    if stated == UNIT_SIZE or not len(corners):
        return corners
    with opened(path, path) as image:
        orientation, (height, width) = orientation_of(image), upright_size(image)
    shares = corners / np.tile(stated or (width, height), 2)
    if orientation < 5 or stated != (height, width) or height == width:
        return shares
    x, y = shares[:, 1::2], shares[:, ::2]
    if orientation in (6, 7):
        x = 1 - x[:, ::-1]
    if orientation in (7, 8):
        y = 1 - y[:, ::-1]
    return np.stack([x, y], axis=2).reshape(-1, 4)
