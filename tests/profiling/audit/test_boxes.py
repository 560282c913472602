"""Boxes against their pictures, in each form that people keep them in."""

import numpy as np
import pytest
from scipy import ndimage

from dsource.profiling import check

COUNT, HEIGHT, WIDTH = 150, 48, 64


def scenes(clutter=0.0):
    rng = np.random.default_rng(0)
    starts = rng.integers(0, [WIDTH - 18, HEIGHT - 18], (COUNT, 2))
    boxes = np.c_[starts, starts + rng.integers(10, 18, (COUNT, 2))]
    background = ndimage.gaussian_filter(rng.normal(size=(COUNT, HEIGHT, WIDTH, 1)), (0, 3, 3, 0))
    images = clutter * background / background.std() + 0.03 * rng.normal(size=background.shape)
    for image, (left, top, right, bottom) in zip(images, boxes, strict=True):
        image[top:bottom, left:right] += rng.uniform(0.6, 1, (bottom - top, right - left, 1))
    return images.astype("float32"), boxes.astype("float32")


def every_second(change, clutter=0.0):
    images, boxes = scenes(clutter)
    boxes[::2] = change(boxes[::2])
    return images, boxes


def mirrored(boxes):
    return boxes[:, [2, 1, 0, 3]] * [-1, 1, -1, 1] + [WIDTH, 0, WIDTH, 0]


def detection(images, boxes):
    padded = np.stack([boxes, np.full_like(boxes, -1)], axis=1)
    return images, {"boxes": padded, "labels": np.tile([0, -1], (COUNT, 1))}


def centred(images, boxes):
    return images, np.c_[(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]] / [
        WIDTH,
        HEIGHT,
        WIDTH,
        HEIGHT,
    ]


IMAGES, BOXES = scenes()
FAULTS = {
    "would cover them": lambda: every_second(mirrored),
    "would cover them if": lambda: centred(
        *every_second(lambda boxes: boxes + np.array([0, 9, 0, 9]) * (boxes[:, 3:] < 39))
    ),
    "once mirrored": lambda: every_second(mirrored, clutter=0.35),
    "out of order": lambda: detection(*every_second(lambda boxes: boxes[:, [2, 1, 0, 3]])),
    "far outside": lambda: detection(IMAGES, 2 * BOXES),
    "or scaled": lambda: detection(IMAGES, BOXES / 2),
}
SOUND = {
    "corners": lambda: detection(IMAGES, BOXES),
    "rows first": lambda: (IMAGES, BOXES[:, [1, 0, 3, 2]] / [HEIGHT, WIDTH, HEIGHT, WIDTH]),
    "centres": lambda: centred(IMAGES, BOXES),
    "with sizes and a class": lambda: (IMAGES, np.c_[np.arange(COUNT) % 3, BOXES[:, :2], BOXES[:, 2:] - BOXES[:, :2]]),
    "loose": lambda: detection(IMAGES, BOXES + np.array([-3, -3, 3, 3])),
    "cluttered": lambda: detection(*scenes(clutter=0.35)),
    "four measurements": lambda: (IMAGES, np.random.default_rng(0).uniform(0, 500, (COUNT, 4))),
}


@pytest.mark.parametrize("evidence", FAULTS)
def test_wrong_boxes_are_reported(alarms_of, evidence):
    (alarm,) = alarms_of(FAULTS[evidence]())
    assert (alarm.code, evidence in alarm.message) == ("boxes-misaligned", True)


@pytest.mark.parametrize("name", SOUND)
def test_sound_boxes_raise_no_alarm(alarms_of, name):
    assert alarms_of(SOUND[name]()) == ()


def test_eval_must_have_the_form_that_train_has(alarms_of):
    sized = np.c_[BOXES[:, :2], BOXES[:, 2:] - BOXES[:, :2]]
    (alarm,) = alarms_of((IMAGES[:100], sized[:100]), (IMAGES[100:], BOXES[100:]))
    assert (alarm.code, "eval boxes" in alarm.message) == ("boxes-misaligned", True)


def test_batches_may_list_pictures_of_several_sizes():
    torch = pytest.importorskip("torch")
    images, boxes = every_second(mirrored)
    examples = []
    for index in range(COUNT):
        image = torch.tensor(np.pad(images[index, ..., 0], [(0, index % 5), (0, 0)]))[None]
        count = 1 + index % 2
        examples.append(
            (image, {"boxes": torch.tensor(boxes[[index] * count]), "labels": torch.ones(count, dtype=int)})
        )
    loader = torch.utils.data.DataLoader(
        examples, 4, shuffle=True, collate_fn=lambda rows: tuple(zip(*rows, strict=True))
    )
    audit = check(loader, duration=3600)
    assert ([each.code for each in audit.findings + audit.suspicions], audit.readings[0].examples) == (
        ["boxes-misaligned"],
        (COUNT, COUNT),
    )
    assert audit.exhibits[0].png
