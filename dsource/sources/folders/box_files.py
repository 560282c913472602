"""Files of boxes in the COCO, Pascal VOC and YOLO forms, each read into the same `Annotations`."""

import dataclasses
import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np

from dsource.errors import DsourceError
from dsource.sources import names
from dsource.sources.folders.label_tables import FileIndex
from dsource.sources.labels import MAX_CLASSES
from dsource.sources.listing import Listing, folder_of, stem_of, suffix_of
from dsource.sources.preparation import check_memory
from dsource.sources.summary import Summary
from dsource.sources.tables.delimited import read_text

_LOOKED_AT, _LOOKED_AT_BYTES = 50, 2**16
_YOLO_LINE = re.compile(rb"\s*\d+(\.0)?([ \t]+-?[\d.]+(e-?\d+)?){4,}[ \t]*(\r?\n|$)")
_CORNERS = ("xmin", "ymin", "xmax", "ymax")
# YOLO's numbers are shares of the picture's sides.
UNIT_SIZE = (1.0, 1.0)


class Marked(NamedTuple):
    """One picture's boxes as left, top, right and bottom, in a frame of `size` (width, height) if that is stated."""

    corners: list[list[float]]
    classes: list[str]
    size: tuple[float, float] | None
    split: str | None = None


@dataclasses.dataclass(frozen=True)
class Annotations:
    """The boxes of each picture. `classes` are those that the files list, in their order, if they list them."""

    pictures: dict[str, Marked]
    classes: list[str] | None = None


class Found(NamedTuple):
    form: str
    files: list[str]
    read: Callable[[Listing, Sequence[str], Sequence[str], Summary], Annotations]


def find(listing: Listing, pictures: Sequence[str]) -> Found:
    """Return the first form of which there are files. Only the start and the end of a few are read."""
    coco = [file for file in listing.ending_in(["json"])[:_LOOKED_AT] if _is_coco(_ends(listing.root / file))]
    if coco:  # COCO's own `person_keypoints` files have some of the same boxes again.
        return Found("COCO", [file for file in coco if "instances" in file] or coco, _read_coco)
    voc = listing.ending_in(["xml"])
    if any(b"<bndbox" in _ends(listing.root / file) for file in voc[:_LOOKED_AT]):
        return Found("Pascal VOC", voc, _read_voc)
    stems = set(map(stem_of, pictures)) if listing.ending_in(["txt"]) else set()
    yolo = [file for file in listing.ending_in(["txt"]) if stem_of(file) in stems]
    is_yolo = any(_YOLO_LINE.match(_ends(listing.root / file)) for file in yolo[:_LOOKED_AT])
    return Found("YOLO", yolo if is_yolo else [], _read_yolo)


def _ends(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        start = file.read(_LOOKED_AT_BYTES)
        file.seek(max(len(start), path.stat().st_size - 16 * _LOOKED_AT_BYTES))
        return (start + file.read()).removeprefix(b"\xef\xbb\xbf")


def _is_coco(ends: bytes) -> bool:
    return ends.lstrip().startswith(b"{") and all(key in ends for key in (b'"bbox"', b'"category_id"', b'"image_id"'))


class _Matcher:
    """Gives each picture the boxes that name it."""

    def __init__(self, pictures: Sequence[str]) -> None:
        self._index, self._owners = FileIndex(pictures), dict[str, str]()
        self.marked: dict[str, Marked] = {}
        self._lost: list[str] = []

    def add(self, name: str, file: str, marked: Marked) -> None:
        found = self._index.candidates(name, file)
        if len(found) > 1:
            raise DsourceError(
                f"{file} could be about {names.listed(found, 3)}. Leave one out, as in "
                f"--set exclude={folder_of(found[-1]) or found[-1]}."
            )
        if not found:
            self._lost.append(name)
        elif self._owners.setdefault(found[0], file) != file or found[0] in self.marked:
            raise DsourceError(
                f"{found[0]} has boxes in {self._owners[found[0]]}, and again in {file}. Keep one of them, as with "
                f"--set exclude={file}."
            )
        else:
            self.marked[found[0]] = marked

    def finished(self, summary: Summary, classes: list[str] | None = None) -> Annotations:
        if self._lost:
            summary.leave_out(f"the boxes of {names.listed(self._lost, 3)}, for which there is no picture")
        return Annotations(self.marked, classes)


def _read_coco(listing: Listing, files: Sequence[str], pictures: Sequence[str], summary: Summary) -> Annotations:
    matcher, classes, crowds = _Matcher(pictures), dict[str, None](), 0
    for file in files:
        check_memory(3 * (listing.root / file).stat().st_size, listing.root / file)
        try:
            # Outlines take most of the memory, and are not needed.
            coco = json.loads(read_text(listing.root / file, "utf-8"), object_hook=_without_outline)
            class_of = {one["id"]: str(one["name"]) for one in sorted(coco["categories"], key=lambda one: one["id"])}
            split = names.split_of_path(file)
            images = {
                one["id"]: Marked([], [], _size(one.get("width"), one.get("height")), split) for one in coco["images"]
            }
            for box in coco["annotations"]:
                if box.get("iscrowd"):
                    crowds += 1
                    continue
                left, top, width, height = map(float, box["bbox"])
                images[box["image_id"]].corners.append([left, top, left + width, top + height])
                images[box["image_id"]].classes.append(class_of[box["category_id"]])
            named = [(str(image["file_name"]), images[image["id"]]) for image in coco["images"]]
        except DsourceError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise DsourceError(f"{file} is not a sound COCO file ({error!r}). Export it again.") from None
        classes |= dict.fromkeys(class_of.values())
        for name, marked in named:
            matcher.add(name, file, marked)
    if crowds:
        summary.leave_out(f"{crowds:,} of the boxes (marked iscrowd)", warn=False)
    return matcher.finished(summary, list(classes))


def _without_outline(record: dict[str, object]) -> dict[str, object]:
    record.pop("segmentation", None)
    return record


def _read_voc(listing: Listing, files: Sequence[str], pictures: Sequence[str], summary: Summary) -> Annotations:
    matcher = _Matcher(pictures)
    for file in files:
        try:
            root = ElementTree.parse(listing.root / file).getroot()
            objects = [one for one in root.findall("object") if one.find("bndbox") is not None]
            corners = [[float(one.findtext(f"bndbox/{corner}", "")) for corner in _CORNERS] for one in objects]
            size = _size(root.findtext("size/width"), root.findtext("size/height"))
        except (ElementTree.ParseError, ValueError, OSError) as error:
            raise DsourceError(f"{file} is not a sound Pascal VOC file ({error}). Repair it, or set exclude.") from None
        # By the file's own name, since the <filename> inside is not kept up when pictures are renamed.
        classes = [one.findtext("name", "").strip() for one in objects]
        matcher.add(file[: -len(".xml")], file, Marked(corners, classes, size))
    return matcher.finished(summary)


def _read_yolo(listing: Listing, files: Sequence[str], pictures: Sequence[str], summary: Summary) -> Annotations:
    matcher, listed, most = _Matcher(pictures), _yolo_classes(listing, summary), 0
    for file in files:
        marked = Marked([], [], UNIT_SIZE)
        for number, line in enumerate(read_text(listing.root / file, "utf-8").splitlines(), 1):
            if line.strip():
                index, x, y, width, height = _yolo_numbers(line, f"{file} line {number}", listed)
                marked.corners.append([x - width / 2, y - height / 2, x + width / 2, y + height / 2])
                marked.classes.append(listed[int(index)] if listed else str(int(index)))
                most = max(most, int(index))
        matcher.add(_picture_of(file), file, marked)
    # A picture with nothing on it has no file, so it is unlabeled only if its whole folder is.
    folders = set(map(folder_of, matcher.marked))
    for picture in pictures:
        if folder_of(picture) in folders:
            matcher.marked.setdefault(picture, Marked([], [], UNIT_SIZE))
    return matcher.finished(summary, listed or list(map(str, range(most + 1))))


def _picture_of(yolo_file: str) -> str:
    """Return `images/val/7` for `labels/val/7.txt`."""
    folders = ["images" if name == "labels" else name for name in yolo_file.split("/")[:-1]]
    return "/".join([*folders, stem_of(yolo_file)])


def _yolo_numbers(line: str, where: str, classes: list[str] | None) -> np.ndarray:
    try:
        numbers = np.array(line.split(), float)
    except ValueError:
        numbers = np.zeros(0)
    if len(numbers) != 5 or not (np.abs(numbers[1:] - 0.5) <= 1).all():
        raise DsourceError(
            f"{where} is no YOLO box: {line[:60]!r}. Give a class, and the centre, width and height as shares of the "
            "picture. Outlines and key points are not read."
        )
    if not numbers[0].is_integer() or not 0 <= numbers[0] < len(classes or range(MAX_CLASSES)):
        raise DsourceError(
            f"{where} has the class {numbers[0]:g}, which has no name. Correct it, or the list of names."
        )
    return numbers


def _yolo_classes(listing: Listing, summary: Summary) -> list[str] | None:
    import yaml

    for file in listing.ending_in(["yaml", "yml", "names", "labels", "txt"]):
        path, found = listing.root / file, None
        if suffix_of(file) in ("yaml", "yml"):
            try:  # This loader builds only text, so that the class `no` stays a word.
                settings = yaml.load(read_text(path, "utf-8"), yaml.BaseLoader)
                found = settings.get("names") if isinstance(settings, dict) else None
                if isinstance(found, dict):
                    found = [found[str(number)] for number in range(len(found))]
            except (yaml.YAMLError, KeyError) as error:
                raise DsourceError(f"{file} has no sound list of names ({error}). Repair it, or set exclude.") from None
        elif suffix_of(file) != "txt" or names.is_class_list(stem_of(file)):
            found = [line.strip() for line in read_text(path, "utf-8").strip().splitlines()]
        if isinstance(found, list) and found:
            summary.files.add(file)
            return list(map(str, found))
    return None


def _size(width: str | float | None, height: str | float | None) -> tuple[float, float] | None:
    """Return None for a size that is absent or 0, as some labeling tools write it."""
    size = float(width or 0), float(height or 0)
    return size if all(size) else None
