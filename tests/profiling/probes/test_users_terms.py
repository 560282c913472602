"""Advice names only what the user has written or can type, and padding is blamed on the line that pads."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from dsource.explain import source_line
from dsource.inputs import open_inputs
from dsource.inputs.arrays import Arrays
from dsource.profiling import profile
from dsource.profiling.probes import probe_for
from dsource.profiling.probes.base import InputTime
from dsource.sources import ArraySource, from_path

Dataset = tf.data.Dataset
ROWS, LABELS = np.ones((64, 3), "float32"), np.arange(64) % 2


def remedy(build, lengths=()):
    with open_inputs(build) as inputs:
        found = probe_for(inputs).blame_shapes(lengths)
    return source_line(*found.line), found.fix


def choke_of(data, ms=5.0):
    with open_inputs(data, batched=True, timeout=30) as inputs:
        probe = probe_for(inputs)
        probe.run(lambda: probe.prepare(0.1, needs_batches=False))
        blame = probe.run(lambda: probe.blame(0.2, InputTime(ms=ms, cores_busy=1.0, includes_start=False)))
        functions = [str(each.function) for each in (blame.choke, *blame.stages)]
        advice = [*blame.choke.advice, *probe.advise_overlap(blame.choke.advice, competes=False)]
        return blame.choke, " ".join([*functions, *advice, probe.blame_shapes(()).fix, probe.in_the_loader])


def sequences():
    return Dataset.range(1, 9).map(tf.range)


def texts():
    return Dataset.from_tensor_slices(["a", "a b", "b a b"])


def pad(ids):
    ids = ids[:100]
    return tf.pad(ids, [[0, 100 - tf.shape(ids)[0]]])  # pads


def pad_and_cut(ids):
    ids = tf.pad(ids, [[0, 100]])  # pads
    return tf.ensure_shape(ids[:100], [100])


def append_zeros(ids):
    return tf.concat([ids, tf.zeros([100 - tf.size(ids)], tf.int64)], 0)  # pads


@pytest.mark.parametrize("padding", [pad, pad_and_cut, append_zeros])
def test_the_line_that_pads_is_found_behind_a_zip(padding):
    line, fix = remedy(lambda: Dataset.zip(sequences().map(padding), Dataset.range(8)).batch(4).prefetch(1))
    assert line.endswith("# pads")
    assert ".padded_batch(4)" in fix


def test_arrays_that_came_padded_are_found_behind_a_zip():
    def build():
        padded = Dataset.from_tensor_slices(np.zeros((8, 100)))
        return Dataset.zip(padded, Dataset.from_tensor_slices(np.zeros(8))).batch(4)

    assert remedy(build)[0].startswith("padded = ")


def test_a_border_for_cropping_is_not_the_padding():
    def build():
        pictures = Dataset.from_tensor_slices(np.zeros((8, 20, 20))).batch(4)
        return pictures.map(lambda batch: tf.pad(batch, [[0, 0], [0, 0], [2, 2]]))

    assert remedy(build)[0].startswith("pictures = ")


def test_padded_batch_is_not_advised_where_it_is_used():
    line, fix = remedy(lambda: sequences().map(pad).padded_batch(4))
    assert line.endswith("# pads")
    assert ".padded_batch(" not in fix


def test_texts_that_are_batched_before_they_are_split_get_no_padded_batch():
    def by_layer():
        layer = keras.layers.TextVectorization(vocabulary=["a", "b"], output_sequence_length=100)
        return texts().batch(2).map(lambda text: layer(text))

    def by_hand():
        return texts().batch(2).map(lambda text: tf.strings.split(text).to_tensor(shape=[None, 100]))

    line, fix = remedy(by_layer)
    assert line.startswith("layer = ")
    assert "output_sequence_length" in fix
    assert "padded_batch" not in fix + remedy(by_hand)[1]


def test_few_lengths_are_made_where_the_lengths_appear():
    def build():
        batches = texts().padded_batch(2)
        return batches.map(lambda text: tf.strings.split(text).to_tensor())

    line, fix = remedy(build, [8, 16])
    assert line.startswith("return batches.map")
    assert "bucket_by_sequence_length" not in fix


@pytest.mark.parametrize("backend", ["tensorflow", "jax"])
def test_the_arrays_of_a_fit_are_called_arrays(backend, monkeypatch):
    arrays = Arrays.of_fit((ROWS, LABELS, None), batch_size=8, steps=None, shuffle=True)
    monkeypatch.setattr(keras.backend, "backend", lambda: backend)
    choke, advice = choke_of(arrays)
    assert choke.stage == "arrays"
    assert "batch_size" in choke.advice[0]
    assert not any(
        word in advice for word in ("Arrays", "ArrayBatcher", "get_inputs", "PyDataset", "prefetch", "queue")
    )


@pytest.mark.parametrize("gives_dataset", [True, False])
def test_a_source_is_called_what_the_user_can_type(gives_dataset, tmp_path, monkeypatch):
    store = from_path(ArraySource(ROWS, LABELS).prepare(tmp_path / "store"))
    monkeypatch.setattr("dsource.inputs.indexed.Indexed._gives_dataset", lambda _: gives_dataset)
    choke, advice = choke_of(store)
    assert choke.stage == "from_path"
    assert not any(word in advice for word in ("StoredSource", "read_examples", "Batches", "PyDataset"))
    assert (".cache()" in advice) == gives_dataset
    assert profile(store, duration=0.1).target == "from_path"


def test_a_generator_that_reads_grain_gets_grains_advice(monkeypatch):
    grain = pytest.importorskip("grain")
    monkeypatch.setattr("dsource.profiling.probes.python.advice.usable_cores", lambda: 2)

    def batches():
        squares = grain.MapDataset.range(10**6).map(lambda _: sum(k * k for k in range(9000))).batch(4)
        for index in range(len(squares)):
            yield squares[index]

    advice = choke_of(batches)[1]
    assert "mp_prefetch" in advice
    assert not any(word in advice for word in ("PyDataset", "DataLoader", "tf.data"))


def test_workers_are_not_advised_for_batches_that_are_quicker_than_handing_them_over():
    torch = pytest.importorskip("torch")
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.ones(4000, 3)), 8)
    assert "Pass num_workers" in choke_of(loader, ms=5.0)[1]
    choke, advice = choke_of(loader, ms=0.09)
    assert choke.advice[0].startswith("Index whole batches at once")
    assert "Pass num_workers" not in advice
