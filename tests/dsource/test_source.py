import json
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

from dsource import DataSource, DsourceError, MissingModeError, Mode, Spec
from dsource.inputs import as_source, open_inputs
from dsource.inputs.sources import declared_spec

X = np.random.default_rng(0).random((10, 3), np.float32)
Y = np.eye(4, dtype=np.float32)[np.arange(10) % 4]


class Minimal(DataSource):
    def get_inputs(self, mode, batch_size=None):
        dataset = tf.data.Dataset.from_tensor_slices(({"x": X}, Y))
        return dataset.batch(batch_size) if batch_size else dataset


class Plain(DataSource):
    def get_inputs(self, mode, batch_size=None):
        if batch_size is None:
            return list(zip(X, Y, strict=True))
        return [(X[i : i + batch_size], Y[i : i + batch_size]) for i in range(0, 10, batch_size)]


class Batches(keras.utils.PyDataset):
    epochs = 0

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return np.full((2, 1), index), np.zeros(2)

    def on_epoch_end(self):
        self.epochs += 1


def test_get_inputs_alone_gives_the_rest():
    source = Minimal()
    assert source.get_input_spec("train") == ({"x": Spec((3,))}, Spec((4,)))
    assert source.get_input_spec(Mode.EVAL, 4) == ({"x": Spec((None, 3))}, Spec((None, 4)))
    assert (source.get_epoch_length("train"), source.get_example_ids("train")) == (10, None)
    assert declared_spec(source, "train") is None
    with pytest.raises(DsourceError, match="by index"):
        source.get_examples("train", [0])


@pytest.mark.parametrize("source", [Minimal(), Plain()])
@pytest.mark.parametrize("batch_size", [None, 4, 32])
def test_inferred_dummies_stay_one_hot(source, batch_size):
    _, labels = source.get_dummy_inputs("train", batch_size)
    assert labels.shape == ((batch_size, 4) if batch_size else (4,))
    assert (np.sort(labels) == [0, 0, 0, 1]).all()


def test_numpy_source():
    assert Plain().get_input_spec("train", 5) == (Spec((None, 3)), Spec((None, 4)))
    assert Plain().get_epoch_length("train") == 10


def test_declared_specs_need_no_data():
    class Declared(DataSource):
        def get_inputs(self, mode, batch_size=None):
            pytest.fail("read the data")

        def get_input_spec(self, mode, batch_size=None):
            return tf.TensorSpec((5,), tf.float32), Spec((), "int32", value_range=(3, 4))

    features, labels = Declared().get_dummy_inputs("train", 30)
    assert (features.shape, set(labels)) == ((30, 5), {3, 4})


def test_unknown_sizes_come_from_the_data():
    class Sentences(DataSource):
        example_spec = Spec((None,), "int32")

        def get_inputs(self, mode, batch_size=None):
            return tf.data.Dataset.from_tensors(tf.range(7)).repeat().batch(batch_size)

    assert Sentences().get_dummy_inputs("train", 2).shape == (2, 7)


def test_batches_are_never_counted_as_examples():
    class Stubborn(Minimal):
        def get_inputs(self, mode, batch_size=None):
            return super().get_inputs(mode, 4)

    assert Stubborn().get_epoch_length("train") is None
    for source in Minimal(), Plain():
        with open_inputs(source.get_inputs("train", 4)) as inputs:
            assert inputs.counted_length() == 10


def test_empty_data():
    with pytest.raises(DsourceError, match="empty"), open_inputs(tf.data.Dataset.range(0)) as inputs:
        inputs.dummy_element()


def test_create_profile_of_a_short_data_set(tmp_path):
    Minimal().create_profile(tmp_path / "trace.json", "train", 4)
    names = [event["name"] for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]]
    assert "next element" in names
    assert any(name.startswith("Iterator::") for name in names)


def test_create_profile_of_numpy_batches(tmp_path):
    Plain().create_profile(tmp_path / "trace.json", "train", 4, skip_runs=0)
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"][0]["name"] == "next element"


def test_bare_data_is_the_train_mode_as_it_is():
    train, held_out = tf.data.Dataset.range(8).batch(4), tf.data.Dataset.range(2)
    assert as_source(train).get_inputs("train", 3) is train
    assert as_source(train, validation_data=held_out).get_inputs("eval") is held_out
    for data in train, lambda: train:
        with pytest.raises(MissingModeError):
            as_source(data).get_inputs("eval")


def test_functions_are_called_once_with_what_they_take():
    calls = []

    def build(mode, batch_size=7):
        calls.append((mode, batch_size))
        return [X]

    source = as_source(build)
    for arguments in ("train",), ("train",), ("eval", 2):
        source.get_inputs(*arguments)
    assert calls == [("train", 7), ("eval", 2)]
    with open_inputs(lambda: Minimal(), "eval") as inputs:
        assert inputs.counted_length() == 10


def test_generators():
    def generate():
        yield from ([np.full(2, number), [0, 1]] for number in range(30))

    once = as_source(generate())
    with open_inputs(once) as inputs:
        inputs.inferred_spec()
        inputs.dummy_element()
    next(iter(once.get_inputs("train")))
    assert [x[0] for x, _ in once.get_inputs("train")] == list(range(30))
    again = as_source(generate).get_inputs("train")
    assert len(list(again)) == len(list(again)) == 30


@pytest.mark.parametrize("workers", [1, 3])
def test_py_dataset_is_read_as_fit_reads_it(workers):
    batches = Batches(workers=workers)
    data = as_source(batches).get_inputs("train")
    next(iter(data))
    first, second = ([int(x[0, 0]) for x, _ in data] for _ in range(2))
    assert first != second
    assert (sorted(first), sorted(second), batches.epochs) == (list(range(12)), list(range(12)), 2)


@pytest.mark.parametrize("data", [None, 3, "folder", (Minimal(), Minimal())])
def test_what_is_not_data(data):
    with pytest.raises(DsourceError):
        as_source(data)


def test_numpy_data_needs_no_tensorflow():
    program = """
import sys
sys.modules["tensorflow"] = sys.modules["keras"] = None
import numpy as np
from dsource.inputs import open_inputs
x, y = np.zeros((6, 2)), np.arange(6)
for data in [(x[:3], y[:3]), (x[3:], y[3:])], (x, y):
    with open_inputs(data, "train", 3, timeout=60) as inputs:
        print(inputs.inferred_spec(batched=True)[0].shape, inputs.dummy_element()[1].shape)
        print(sorted(int(label) for _, labels in inputs.batches for label in labels))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "(None, 2) (3,)\n[0, 1, 2, 3, 4, 5]\n" * 2, done.stderr
