"""The checks that ask a loader's workers, or compare the data with the arguments of `fit`."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from dsource.inputs import as_source
from dsource.profiling import check
from dsource.profiling.audit.checker import Loop, Options, audit
from dsource.profiling.audit.evidence import Training

X = np.random.default_rng(0).random((96, 16)).astype("float32")
Y = np.random.default_rng(0).integers(4, size=96)


def alarms(result):
    """Return the codes, those of suspicions with a question mark."""
    return [finding.code for finding in result.findings] + [f"{doubt.code}?" for doubt in result.suspicions]


def flipped(row, rng):
    return row[::-1].copy() if rng.random() < 0.5 else row


def reseed(_worker):
    import torch

    torch.utils.data.get_worker_info().dataset.rng = np.random.default_rng(torch.initial_seed())


def reseed_by_number(worker):
    import torch

    torch.utils.data.get_worker_info().dataset.rng = np.random.default_rng(worker)


class Flips:
    def __init__(self):
        self.rng = np.random.default_rng(3)

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return flipped(X[index], self.rng), Y[index]


@pytest.mark.parametrize(
    ("start", "expected"), [(None, ["frozen-augmentation"]), (reseed_by_number, ["frozen-augmentation?"]), (reseed, [])]
)
def test_workers_that_copy_one_generator(start, expected):
    torch = pytest.importorskip("torch")
    loader = torch.utils.data.DataLoader(Flips(), 16, shuffle=True, num_workers=2, worker_init_fn=start)
    assert alarms(check(loader, duration=3600)) == expected


def stream_alarms(choose_rows, noise=0):
    torch = pytest.importorskip("torch")

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            for row in choose_rows(range(len(X))):
                yield X[row] + noise * np.random.default_rng().random(16), Y[row]

    loader = torch.utils.data.DataLoader(Stream(), 8, num_workers=2)
    return alarms(check(loader, duration=3600, ignore=["frozen-order", "frozen-batches"]))


@pytest.mark.parametrize(("noise", "expected"), [(0, ["repeated-examples"]), (1, ["repeated-examples?"])])
def test_workers_that_each_yield_the_whole_stream(noise, expected):
    assert stream_alarms(list, noise) == expected


def test_workers_that_divide_the_stream_are_sound():
    torch = pytest.importorskip("torch")
    assert stream_alarms(lambda rows: rows[torch.utils.data.get_worker_info().id :: 2]) == []


class Jittered(keras.utils.PyDataset):
    def __init__(self, reseeds, **options):
        super().__init__(**options)
        self.reseeds, self.rng, self.rows = reseeds, np.random.default_rng(0), np.arange(len(X))

    def on_epoch_end(self):
        if self.reseeds:
            self.rng = np.random.default_rng(0)
        self.rng.shuffle(self.rows)

    def __len__(self):
        return 6

    def __getitem__(self, index):
        rows = self.rows[index * 16 : index * 16 + 16]
        return X[rows] * self.rng.uniform(0.8, 1.2, (16, 1)), Y[rows]


@pytest.mark.parametrize(
    ("reseeds", "options", "expected"),
    [
        (True, {}, ["frozen-augmentation?"]),
        (False, {"workers": 2, "use_multiprocessing": True}, ["frozen-augmentation?"]),
        (False, {"workers": 2}, []),
    ],
)
def test_a_py_dataset_that_starts_from_one_state(reseeds, options, expected):
    assert alarms(check(Jittered(reseeds, **options), duration=3600)) == expected


def test_shards_that_are_not_cut_and_a_repeat_that_is_meant(kit):
    whole = kit.train()
    result = kit.check(tf.data.Dataset.range(2).interleave(lambda _: whole).shuffle(800).batch(20))
    assert "repeated-examples?" in alarms(result)
    assert "repeated-examples" in kit.check(whole.repeat(2).shuffle(800).batch(20)).passed


@pytest.mark.parametrize(
    ("passes", "finish", "expected"),
    [
        (10**9, lambda rows: rows.cache(), True),
        (10**9, lambda rows: rows.cache().repeat(), True),
        (10**9, lambda rows: rows.take(6).cache().repeat(), False),
        (1, lambda rows: rows.cache().repeat(), False),
    ],
)
def test_a_cache_over_a_generator(kit, passes, finish, expected):
    def batches():
        for _ in range(passes):
            yield from X.reshape(6, 16, 16)

    rows = tf.data.Dataset.from_generator(batches, output_signature=tf.TensorSpec((None, 16)))
    # `memory` would count the endless generator for a share of the duration.
    result = check(finish(rows), max_examples=1000, duration=3600, ignore="memory")
    assert ("cache-never-fills?" in alarms(result)) == expected


@pytest.mark.parametrize(
    ("endless", "options", "expected"),
    [
        (False, {"steps_per_epoch": 10, "validation_steps": 4, "epochs": 3}, []),
        (False, {"steps_per_epoch": 5, "epochs": 4}, []),
        (False, {"steps_per_epoch": 9, "epochs": 1}, []),
        (False, {"steps_per_epoch": 9, "epochs": 2}, ["steps-mismatch"]),
        (False, {"steps_per_epoch": 11}, ["steps-mismatch"]),
        (False, {"validation_steps": 5}, ["steps-mismatch"]),
        (False, {"steps_per_epoch": 2, "epochs": 2}, ["steps-mismatch?"]),
        (False, {"validation_steps": 3}, ["steps-mismatch?"]),
        (True, {"steps_per_epoch": 9, "validation_steps": 4, "epochs": 2}, []),
        (True, {"steps_per_epoch": 9, "validation_steps": 4, "epochs": 1}, []),
        (True, {"steps_per_epoch": 66, "validation_steps": 4}, ["steps-mismatch?"]),
        (True, {"steps_per_epoch": 10, "validation_steps": 2}, ["steps-mismatch?"]),
    ],
)
def test_steps_against_ten_training_batches_and_four_of_eval(kit, endless, options, expected):
    train = tf.data.Dataset.from_tensor_slices((X[:66], Y[:66])).shuffle(66)
    held_out = tf.data.Dataset.from_tensor_slices((X[66:], Y[66:]))
    if endless:
        train, held_out = train.repeat(), held_out.repeat()
    source = as_source(train.batch(7), validation_data=held_out.batch(8))
    settings = Options((), 300, 3600, 3600, progress=False, strict=False)
    assert alarms(audit([Loop(source, Training(options=options), None)], "script", settings)) == expected


def test_folders_that_number_their_classes_differently(tmp_path):
    for split, names in {"train": "abc", "val": "ac"}.items():
        for number, name in enumerate(names * 4):
            (tmp_path / split / name).mkdir(parents=True, exist_ok=True)
            keras.utils.save_img(tmp_path / split / name / f"{number}.png", np.random.default_rng().random((8, 8, 3)))

    def build(mode):
        folder = tmp_path / ("train" if mode == "train" else "val")
        return keras.utils.image_dataset_from_directory(folder, image_size=(8, 8), verbose=False)

    (finding,) = check(build, duration=3600).findings
    assert "c is 2 in train but 1 in eval" in finding.message
    assert "image_dataset_from_directory" in finding.source


@pytest.mark.parametrize(("method", "expected"), [("bilinear", ["mask-interpolated?"]), ("nearest", [])])
def test_a_binary_mask_is_judged_by_the_line_that_resizes_it(kit, method, expected):
    def bilinear(image, mask):
        return tf.image.resize(image, (40, 40)), tf.image.resize(mask, (40, 40))

    corners = np.random.default_rng(0).integers(3, 12, (2, 60, 1, 1, 1))
    rows, columns = np.indices((20, 20, 1))[:2]
    masks = np.float32((rows > corners[0]) & (columns > corners[1]))
    data = tf.data.Dataset.from_tensor_slices((masks + 0.1 * np.random.default_rng(0).random(masks.shape), masks))
    if method == "nearest":
        data = data.map(lambda image, mask: (image, tf.image.resize(mask, (40, 40), "nearest")))
    assert alarms(check(data.shuffle(60).map(bilinear).batch(20), duration=3600)) == expected


def test_fixes_for_a_data_loader_are_in_its_terms():
    data = pytest.importorskip("torch.utils.data")

    def build(mode):
        rows = list(zip(X, Y, strict=True))
        return data.DataLoader(rows[:64] if mode == "train" else rows[64:], 10, drop_last=True)

    fixes = {finding.code: finding.fix for finding in check(build).findings}
    assert "DataLoader shuffle=True" in fixes["frozen-order"]
    assert "drop_last=False" in fixes["eval-unstable"]
