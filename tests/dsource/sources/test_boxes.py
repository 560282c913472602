"""Boxes in each form. A box is painted on its picture in its class's colour, so what is read shows if it fits."""

import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from dsource import DsourceError, elements
from dsource.sources import ImageFolderSource, from_path
from dsource.sources.summary import ReadingWarning

CLASSES = ["cat", "dog", "no"]


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str):
        path.write_text(content)
    else:
        content.save(path)


def painted(size, boxes):
    pixels = np.zeros((size[1], size[0], 3), np.uint8)
    for label, (left, top, right, bottom) in boxes.items():
        pixels[top:bottom, left:right, label] = 255
    return Image.fromarray(pixels)


def coco(root, split, pictures):
    images, boxes = [], []
    for name, (size, found) in pictures.items():
        write(root / f"{split}2017/{name}.png", painted(size, found))
        images.append({"id": name, "file_name": f"{name}.png", "width": size[0], "height": size[1]})
        for label, (x, y, right, bottom) in found.items():
            boxes.append({"image_id": name, "category_id": 5 * label + 1, "bbox": [x, y, right - x, bottom - y]})
    categories = [{"id": 5 * label + 1, "name": name} for label, name in enumerate(CLASSES)][::-1]
    content = {"images": images, "annotations": boxes, "categories": categories}
    write(root / f"annotations/instances_{split}2017.json", json.dumps(content))
    write(root / f"annotations/captions_{split}2017.json", json.dumps(content | {"annotations": []}))


def voc(root, split, pictures):
    for name, (size, found) in pictures.items():
        write(root / f"JPEGImages/{split[0]}{name}.png", painted(size, found))
        box = "<object><name>{}</name><bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
        objects = "".join(box.format(CLASSES[label], *corners) + "</object>" for label, corners in found.items())
        sides = "<size><width>{}</width><height>{}</height></size>".format(*size)
        write(root / f"Annotations/{split[0]}{name}.xml", f"<annotation>{sides}{objects}</annotation>")
    write(root / f"ImageSets/Main/{split}.txt", "\n".join(f"{split[0]}{name}" for name in pictures))
    write(root / f"ImageSets/Main/cat_{split}.txt", "\n".join(f"{split[0]}{name} -1" for name in pictures))


def yolo(root, split, pictures):
    for name, ((width, height), found) in pictures.items():
        write(root / f"images/{split}/{name}.png", painted((width, height), found))
        lines = [
            f"{label} {(x + x2) / 2 / width} {(y + y2) / 2 / height} {(x2 - x) / width} {(y2 - y) / height}"
            for label, (x, y, x2, y2) in found.items()
        ]
        if lines:
            write(root / f"labels/{split}/{name}.txt", "\n".join(lines))
    write(root / "data.yaml", "names:\n  0: cat\n  1: dog\n  2: no\n")


@st.composite
def pictures(draw, least_boxes):
    size = draw(st.integers(12, 40)), draw(st.integers(12, 40))
    boxes = {}
    for label in draw(st.sets(st.integers(0, 2), min_size=least_boxes)):
        x, y = (draw(st.integers(0, side - 6)) for side in size)
        boxes[label] = x, y, draw(st.integers(x + 6, size[0])), draw(st.integers(y + 6, size[1]))
    return size, boxes


def assert_boxes_fit(image, label):
    drawn = {}
    for channel in np.flatnonzero((image > 0.5).any(axis=(0, 1))):
        rows, columns = np.nonzero(image[..., channel] > 0.5)
        drawn[channel] = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
    count = len(drawn)
    assert sorted(label["labels"][:count]) == sorted(drawn)
    assert (label["labels"][count:] == -1).all() and (label["boxes"][count:] == -1).all()
    for channel, box in zip(label["labels"][:count], label["boxes"], strict=False):
        np.testing.assert_allclose(box, drawn[channel], atol=1)


@pytest.mark.filterwarnings("error::dsource.sources.summary.ReadingWarning")
@pytest.mark.parametrize("form", [coco, voc, yolo])
@settings(max_examples=10)
@given(data=st.data(), size=st.tuples(st.integers(16, 70), st.integers(16, 70)))
def test_boxes_follow_their_pictures_through_resizing(tmp_path, form, data, size):
    root = Path(tempfile.mkdtemp(dir=tmp_path))
    for split in "train", "val":
        form(root, split, {number: data.draw(pictures(least)) for number, least in enumerate([3, 0, 0])})
    source = from_path(root, image_size=size)
    assert source.layout == ImageFolderSource(root, image_size=size).layout
    assert source.layout.splits == {"train": 3, "val": 3}
    assert source.get_input_spec("train")[1]["labels"].class_names == tuple(CLASSES)
    for mode in "train", "eval":
        for example in elements.examples_in(source.get_examples(mode, range(3))):
            assert_boxes_fit(*example)


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_boxes_drawn_on_a_picture_that_is_stored_on_its_side_turn_with_it(tmp_path, orientation):
    picture = (30, 20), {0: (2, 3, 12, 9)}
    coco(tmp_path, "train", {0: picture})
    exif = Image.Exif()
    exif[0x0112] = orientation
    painted(*picture).save(tmp_path / "train2017/0.png", exif=exif)
    assert_boxes_fit(*elements.peek(from_path(tmp_path, image_size=40, max_boxes=3).get_inputs("train"))[0])


def test_what_is_no_box_is_refused_or_named(tmp_path):
    yolo(tmp_path, "train", {0: ((20, 20), {0: (0, 0, 9, 9), 1: (1, 1, 8, 8)})})
    with pytest.raises(DsourceError, match="has 2 boxes, and max_boxes is 1"):
        from_path(tmp_path, max_boxes=1)
    write(tmp_path / "labels/train/0.txt", "0 0.5 0.5 0.1 0.1\n0 10 10 5 5")
    with pytest.raises(DsourceError, match=r"0\.txt line 2 is no YOLO box"):
        from_path(tmp_path)
    write(tmp_path / "labels/train/0.txt", "3 0.5 0.5 0.1 0.1")
    with pytest.raises(DsourceError, match="class 3, which has no name"):
        from_path(tmp_path)
    coco(tmp_path / "c", "train", {number: ((20, 20), {0: (0, 0, 9, 9)}) for number in range(2)})
    (tmp_path / "c/train2017/1.png").unlink()
    with pytest.warns(ReadingWarning, match=r"boxes of 1\.png, for which there is no picture"):
        from_path(tmp_path / "c")
