"""The checks that go by what the values mean. Each fault stands beside sound data that resembles it."""

import base64
import io
import json

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from dsource.errors import DsourceError
from dsource.profiling import Audit, assert_sound, check
from dsource.profiling.audit.epoch import Epoch
from dsource.profiling.audit.sample import MOST_EXAMPLES, OPENING
from dsource.profiling.render.audit import audit_text
from dsource.sources import ArraySource

COUNT, CUT = 400, 300


def fields(seed, count=COUNT, blur=2.0):
    values = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(count, 28, 28, 1)), (0, blur, blur, 0))
    return (values / values.std()).astype("float32")


def noise(shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


LABELS = np.random.default_rng(0).integers(5, size=COUNT)
PICTURES = np.clip(0.5 + 0.12 * (fields(1, 5)[LABELS] + fields(2)), 0, 1)
COLOURED = PICTURES * np.float32([1, 0.8, 0.6]) * (1 + 0.05 * noise((COUNT, 1, 1, 3)))
MASKS = ((fields(3, blur=3) > 0.5) * (LABELS + 2)[:, None, None, None]).astype("uint8")
SCENES = 0.5 * (MASKS > 0) + 0.3 * PICTURES
TABLE = noise((COUNT, 6))
SERIES = np.convolve(noise(COUNT + 80), 0.9 ** np.arange(40), "valid")
WINDOWS = SERIES[np.arange(COUNT)[:, None] + np.arange(24)]


class Batches:
    def __init__(self, arrays, rows, shuffle, pack):
        self.arrays, self.rows, self.pack = arrays, np.array(rows), pack
        self.rng = np.random.default_rng(0) if shuffle else None

    def __iter__(self):
        rows = self.rng.permutation(self.rows) if self.rng else self.rows
        for start in range(0, len(rows), 20):
            yield self.pack(*(array[rows[start : start + 20]] for array in self.arrays))


def audit(x, y, *, pack=lambda x, y: (x, y), rows=range(CUT), **options):
    held_out = Batches((x, y), range(CUT, COUNT), False, pack)
    return check(Batches((x, y), rows, True, pack), validation_data=held_out, duration=3600, timeout=3600, **options)


def in_eval(values, replacement):
    return np.concatenate([values[:CUT], replacement[-(COUNT - CUT) :]])


def leaking(alter):
    return in_eval(PICTURES, alter(PICTURES[:100])), in_eval(LABELS, LABELS[:100])


def as_jpeg(pictures):
    def encode(picture):
        file = io.BytesIO()
        Image.fromarray(np.uint8(255 * picture[..., 0])).resize((56, 56)).save(file, "JPEG", quality=50)
        return np.float32(Image.open(file).resize((28, 28)))[..., None] / 255

    return np.stack([encode(picture) for picture in pictures])


def every_third(change):
    masks = MASKS.copy()
    masks[::3] = change(masks[::3])
    return SCENES, masks


def enlarged(masks, order, dtype):
    return SCENES.repeat(2, 1).repeat(2, 2), np.stack([ndimage.zoom(mask[..., 0], 2, dtype, order) for mask in masks])


def shrunk(order):
    """From 280 pixels a side to 120, which blends only a part of each border."""
    places = np.meshgrid(*[(np.arange(120) + 0.5) * 280 / 120 - 0.5] * 2, indexing="ij")
    large = (mask[..., 0].repeat(10, 0).repeat(10, 1) for mask in MASKS[:40])
    masks = np.stack([ndimage.map_coordinates(mask, places, "float32", order) for mask in large])
    return masks / 10 + PICTURES[:40].repeat(5, 1).repeat(5, 2)[:, :120, :120, 0] / 4, masks


def small_objects():
    scenes = np.zeros((COUNT, 84, 84, 1), "float32")
    for scene, picture, top in zip(scenes, PICTURES, np.random.default_rng(0).integers(20, 30, COUNT), strict=True):
        scene[top : top + 14, 30:44] = picture[::2, ::2]
    return scenes


def channels_first(pictures):
    return np.moveaxis(pictures, -1, 1)


def boxes():
    corners = np.random.default_rng(0).integers(4, 12, (4, COUNT, 1, 1))
    rows, columns = np.indices((28, 28))
    inside = (rows > corners[0]) & (rows < 28 - corners[1]) & (columns > corners[2]) & (columns < 28 - corners[3])
    return inside[..., None] + 0.05 * noise(PICTURES.shape), inside[..., None]


ORDER = np.random.default_rng(1).permutation(COUNT)
TOKENS = np.random.default_rng(0).integers(1, 50, (COUNT, 33))
FAULTS = {
    "split-leak: noise": lambda: leaking(lambda x: 0.9 * x + 0.02 * noise(x.shape)),
    "split-leak: shift and flip": lambda: leaking(lambda x: np.roll(x, 2, axis=1)[:, :, ::-1]),
    "split-leak: resized JPEG": lambda: leaking(as_jpeg),
    "split-leak: flat rows": lambda: (leaking(lambda x: 0.9 * x)[0].reshape(COUNT, -1), in_eval(LABELS, LABELS[:100])),
    "split-leak: windows": lambda: (WINDOWS[ORDER], SERIES[24:][ORDER]),
    "labels-unrelated: pictures": lambda: (PICTURES, LABELS[ORDER]),
    "labels-unrelated: only in eval": lambda: (PICTURES, in_eval(LABELS, LABELS[ORDER])),
    "labels-unrelated: quantity": lambda: (TABLE, TABLE.sum(axis=1)[ORDER]),
    "class-numbering: one-hot": lambda: (PICTURES, np.eye(5)[in_eval(LABELS, np.array([0, 2, 1, 3, 4])[LABELS])]),
    "target-leak: rescaled column": lambda: (np.c_[TABLE, 3 * TABLE.sum(axis=1) + 1], TABLE.sum(axis=1)),
    "target-leak: renumbered class": lambda: (np.c_[TABLE, (LABELS * 2) % 5], LABELS),
    "target-leak: dummy columns": lambda: (np.c_[TABLE, np.eye(5)[LABELS]], LABELS),
    "target-leak: end of a window": lambda: (WINDOWS[..., None], WINDOWS[:, -1]),
    "target-leak: start of a horizon": lambda: (WINDOWS[:, :20], WINDOWS[:, 19:]),
    "mask-misaligned: flipped": lambda: every_third(lambda masks: masks[:, ::-1]),
    "mask-misaligned: turned": lambda: every_third(lambda m: ndimage.rotate(m, 28, (1, 2), reshape=False, order=0)),
    "mask-misaligned: cropped": lambda: map(channels_first, every_third(lambda masks: np.roll(masks, 4, axis=2))),
    "mask-interpolated: fractions": lambda: enlarged(MASKS, 1, "float32"),
    "mask-interpolated: classes": lambda: enlarged(MASKS, 1, "uint8"),
    "rescaled-twice: by 255": lambda: (PICTURES / 255, LABELS),
    "rescaled-twice: then normalized": lambda: (channels_first((COLOURED / 255 - 0.45) / 0.22), LABELS),
    "channel-order: channels first": lambda: (channels_first(in_eval(COLOURED, COLOURED[..., ::-1])), LABELS),
}
SOUND = {
    "noisy labels": lambda: (PICTURES, np.where(np.arange(COUNT) % 2, LABELS, LABELS[ORDER])),
    "one pattern a class": lambda: (fields(1, 5)[LABELS] + 0.1 * noise(PICTURES.shape), LABELS),
    "drawn boxes": boxes,
    "autoencoder": lambda: (TABLE, TABLE),
    "strong feature": lambda: (TABLE, TABLE[:, 0] > 0),
    "two features together": lambda: (TABLE, TABLE[:, 0] * TABLE[:, 1] > 0),
    "forecast": lambda: (WINDOWS, SERIES[24:]),
    "next steps": lambda: (WINDOWS[:, :-1, None], WINDOWS[:, 1:, None]),
    "next tokens": lambda: (TOKENS[:, :-1], TOKENS[:, 1:]),
    "tokens with a hard label": lambda: (TOKENS, TOKENS.sum(axis=1) % 2),
    "nearest masks": lambda: enlarged(MASKS, 0, "uint8"),
    "small objects on a plain background": lambda: (small_objects(), LABELS),
    "soft masks": lambda: (SCENES, ndimage.gaussian_filter(np.float32(MASKS > 0), (0, 0.5, 0.5, 0))),
    "loose masks": lambda: (SCENES, ndimage.maximum_filter(MASKS, (1, 5, 5, 1))),
    "masks with a drawn border": lambda: (SCENES, (MASKS > 0) + 1 * (ndimage.maximum_filter(MASKS, (1, 3, 3, 1)) > 0)),
    "normalized BGR everywhere": lambda: ((COLOURED[..., ::-1] - 0.45) / 0.22, LABELS),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_suspected(name):
    result = audit(*FAULTS[name]())
    assert [suspicion.code for suspicion in result.suspicions] == [name.partition(":")[0]]
    assert (result.findings, result.failed) == ((), False)


@pytest.mark.parametrize("name", SOUND)
def test_sound_data_raises_no_alarm(name):
    result = audit(*SOUND[name]())
    assert result.findings + result.suspicions == ()


@pytest.mark.parametrize(
    ("name", "target"), [("labels-unrelated: pictures", "label"), ("mask-misaligned: flipped", "mask")]
)
def test_an_element_may_be_one_dict(name, target):
    result = audit(*FAULTS[name](), pack=lambda x, y: {"image": x, target: y})
    assert [suspicion.code for suspicion in result.suspicions] == [name.partition(":")[0]]


def test_copies_are_named_by_the_indices_of_the_source_and_drawn():
    held_out, labels = PICTURES[CUT:].copy(), LABELS[CUT:].copy()
    held_out[[7, 40]], labels[[7, 40]] = 0.8 * PICTURES[[211, 3], :, ::-1] + 0.1, LABELS[[211, 3]]
    held_out[90], labels[90] = PICTURES[150], LABELS[150]
    result = check(ArraySource(PICTURES[:CUT], LABELS[:CUT], validation_data=(held_out, labels)), duration=3600)
    assert [suspicion.code for suspicion in result.suspicions] == ["split-leak"]
    assert str(result.copies[0]) == "eval 90 equals train 150"
    assert sorted((copy.eval, copy.train) for copy in result.copies[1:]) == [(7, 211), (40, 3)]
    assert result.exhibits[0].png in result.to_html()
    assert json.loads(result.to_json())["copies"][0]["eval"] == 90


def test_one_copy_is_listed_but_no_suspicion():
    result = audit(in_eval(PICTURES, np.concatenate([PICTURES[CUT:-1], 0.9 * PICTURES[:1]])), LABELS)
    assert ([copy.eval for copy in result.copies], result.suspicions) == ([99], ())
    assert audit_text(result).startswith("No findings, but 1 pair of copies")
    assert "train indices are only places" in result.notes[0]
    assert result.exhibits[0].png in result.to_html()


def test_masks_that_are_shrunk_by_blending_are_suspected(alarms_of):
    assert [alarm.code for alarm in alarms_of(shrunk(order=1))] == ["mask-interpolated"]
    assert alarms_of(shrunk(order=0)) == ()


def test_too_little_data_cannot_tell():
    result = audit(PICTURES, LABELS[ORDER], rows=range(60))
    assert result.suspicions == ()
    assert {"labels-unrelated", "class-numbering", "split-leak"} <= {skipped.code for skipped in result.skipped}


def test_a_class_that_train_lacks_is_not_a_renumbering():
    result = audit(PICTURES, in_eval(LABELS, np.where(LABELS == 4, 5, LABELS)))
    assert ([finding.code for finding in result.findings], result.suspicions) == (["class-coverage"], ())


def test_even_repeats_are_suspected_but_oversampling_is_not():
    (suspicion,) = audit(PICTURES, LABELS, rows=[*range(CUT)] * 3).suspicions
    assert (suspicion.code, "3 times" in suspicion.message) == ("repeated-examples", True)
    assert audit(PICTURES, LABELS, rows=np.arange(CUT).repeat(1 + 3 * (LABELS[:CUT] == 0))).suspicions == ()


def test_noise_from_one_seed_is_suspected_with_its_line():
    def seeded_each_time(x, y):
        rng = np.random.default_rng(7)
        return x + rng.normal(0, 0.05, x.shape), y

    def batches():
        return (seeded_each_time(x, y) for x, y in shuffled)

    shuffled = Batches((PICTURES, LABELS), range(CUT), True, lambda x, y: (x, y))
    (suspicion,) = check(batches, duration=3600).suspicions
    assert (suspicion.code, suspicion.source) == ("frozen-augmentation", "rng = np.random.default_rng(7)")


def test_a_suspicion_fails_only_when_strict_and_brings_its_picture():
    data = Batches((PICTURES, LABELS[ORDER]), range(CUT), True, lambda x, y: (x, y))
    result = assert_sound(data, duration=3600)
    assert audit_text(result).startswith("No findings, but 1 suspicion")
    (exhibit,) = result.exhibits
    assert Image.open(io.BytesIO(base64.b64decode(exhibit.png))).size == (700, 260)
    assert exhibit.png in result.to_html()
    assert Audit.from_dict(json.loads(result.to_json())) == result
    with pytest.raises(AssertionError, match=r"labels-unrelated \(suspected\)"):
        assert_sound(data, duration=3600, strict=True)


def test_scaling_in_the_model_counts():
    import keras
    from keras import layers

    def network(*front):
        return keras.Sequential([keras.Input((28, 28, 1)), *front, layers.Flatten(), layers.Dense(5)])

    def codes(pixels, model):
        return [finding.code for finding in audit(pixels, LABELS, model=model, ignore="split-leak").findings]

    scaling = network(layers.RandomFlip(), layers.Rescaling(1 / 255))
    weights = [variable.numpy() for variable in scaling.variables]
    assert codes(PICTURES, scaling) == ["rescaled-twice"]
    assert all(map(np.array_equal, weights, (variable.numpy() for variable in scaling.variables)))
    assert codes(PICTURES * 255, scaling) == []
    assert codes(PICTURES, network(layers.Rescaling(255.0), scaling)) == []
    inputs = keras.Input((28, 28, 1))
    assert codes(PICTURES * 255, keras.Model(inputs, scaling(inputs / 127.5 - 1))) == ["rescaled-twice"]
    with pytest.raises(DsourceError, match="must be a Keras model"):
        audit(PICTURES, LABELS, model=len)


def test_the_sample_is_bounded_and_spans_the_epoch():
    epoch = Epoch(batched=True, keeping="sample")
    for rows in np.arange(20_000).reshape(-1, 100):
        epoch.add((rows[:, None] * 1.0, rows))
    epoch.flush()
    positions = epoch.sample.positions
    assert len(positions) == MOST_EXAMPLES
    assert positions[:OPENING].tolist() == list(range(OPENING))
    assert 9_000 < np.median(positions[OPENING:]) < 11_500
    assert np.array_equal(epoch.sample.arrays["labels",], positions)


def test_pictures_of_many_sizes_and_broken_values_are_no_error():
    sizes = [(40, 30), (200, 90), (13, 300)] * 4
    batches = [(np.full((2, *size, 3), [1.0, np.nan, np.inf][n % 3]), np.arange(2)) for n, size in enumerate(sizes)]
    assert [finding.code for finding in check(batches, duration=3600).findings] == ["non-finite"]
