"""The parts of an epoch, built as a worker builds them but read in this process."""

import collections

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsource import DsourceError

tf = pytest.importorskip("tensorflow")

from dsource.pipeline.tfdata.hooks import watch_call_sites  # noqa: E402
from dsource.pipeline.tfdata.stage import read_pipeline  # noqa: E402
from dsource.profiling.service.division import Division  # noqa: E402

Dataset = tf.data.Dataset
plain = tf.autograph.experimental.do_not_convert
double = plain(lambda x: x * 2)
triple_each = plain(lambda i: Dataset.range(3 * i, 3 * i + 3))


def divided(dataset, count=3):
    division = Division(read_pipeline(dataset), count)
    return division.finish(Dataset.range(count).interleave(plain(lambda i: division.part(i)), cycle_length=count))


def examples(batches):
    rows = [zip(*(leaf.numpy().tolist() for leaf in tf.nest.flatten(batch)), strict=True) for batch in batches]
    return [str(row) for batch in rows for row in batch]


def sizes(batches):
    return sorted(tf.nest.flatten(batch)[0].shape[0] for batch in batches)


def fixed_split():
    return Dataset.range(30).shuffle(30, seed=1, reshuffle_each_iteration=False)


def counted(dataset, length):
    return dataset.apply(tf.data.experimental.assert_cardinality(length))


def lengths_differ(dataset):
    return dataset.map(plain(lambda i: tf.fill([i % 3 + 1], i)))


PIPELINES = {
    "shuffle": lambda: Dataset.range(23).shuffle(23, seed=1).map(double).batch(4).prefetch(1),
    "take after map": lambda: Dataset.range(30).map(double).take(17).batch(4),
    "skip of a fixed shuffle": lambda: fixed_split().skip(7).shuffle(9).batch(4),
    "zip": lambda: Dataset.zip(Dataset.range(21).map(double), Dataset.range(100, 130)).shuffle(8).batch(4),
    "enumerate": lambda: Dataset.range(50, 61).enumerate().batch(4),
    "concatenate": lambda: Dataset.range(7).concatenate(Dataset.range(50, 60)).batch(4),
    "shard": lambda: Dataset.range(30).shard(2, 1).batch(4),
    "from_tensors": lambda: Dataset.from_tensors(tf.range(11)).unbatch().batch(4),
    "one batch repeated": lambda: Dataset.from_tensors(tf.range(4)).repeat(5),
    "fewer examples than workers": lambda: Dataset.range(2).batch(4),
    "counted files": lambda: counted(Dataset.range(5).shuffle(5).interleave(triple_each), 15).batch(4).map(double),
    "drop_remainder": lambda: Dataset.range(4).flat_map(triple_each).batch(4, drop_remainder=True),
    "map that adds rows": lambda: (
        counted(Dataset.range(5).flat_map(triple_each), 15).batch(4).map(plain(lambda x: tf.concat([x, -x], 0)))
    ),
    "skip of a parallel read": lambda: (
        Dataset.range(5).interleave(triple_each, cycle_length=2, num_parallel_calls=2).cache().skip(3).batch(4, True)
    ),
    "one shuffled file": lambda: (
        Dataset.range(1).shuffle(1, reshuffle_each_iteration=None).flat_map(triple_each).skip(1).shuffle(2).batch(1)
    ),
    "cache": lambda: Dataset.range(11).map(double).cache().shuffle(11).batch(4),
    "ragged": lambda: lengths_differ(Dataset.range(11)).ragged_batch(4).map(plain(lambda x: tf.reduce_sum(x, 1))),
    "padded": lambda: counted(lengths_differ(Dataset.range(5).flat_map(triple_each)), 15).padded_batch(
        4, padded_shapes=[3]
    ),
    "unique": lambda: Dataset.range(20).map(plain(lambda i: i // 2)).unique().cache().batch(4),
    "two epochs": lambda: Dataset.range(7).repeat(2).batch(4),
    "steps of an endless one": lambda: Dataset.range(10).shuffle(10).repeat().map(double).batch(4).take(5),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_the_parts_make_the_same_epoch(name):
    dataset = PIPELINES[name]()
    together = divided(dataset)
    found, expected = list(together), list(dataset)
    assert collections.Counter(examples(found)) == collections.Counter(examples(expected))
    assert sizes(found) == sizes(expected)
    assert together.element_spec == dataset.element_spec
    assert together.cardinality() == dataset.cardinality()


@given(length=st.integers(1, 70), size=st.integers(1, 9), count=st.integers(1, 5), drop=st.booleans())
def test_any_sizes_give_the_same_batches(length, size, count, drop):
    dataset = Dataset.range(length).shuffle(length).batch(size, drop_remainder=drop)
    found = list(divided(dataset, count))
    assert sizes(found) == sizes(dataset)
    assert len(set(examples(found))) == len(examples(found))


def test_a_filter_may_leave_a_short_batch_in_each_part():
    dataset = Dataset.range(30).filter(plain(lambda i: i % 4 > 0)).batch(4)
    assert sorted(examples(divided(dataset))) == sorted(examples(dataset))


def test_an_endless_pipeline_goes_epoch_by_epoch():
    found = np.concatenate(list(divided(Dataset.range(10).shuffle(10).repeat().batch(4)).take(5)))
    assert sorted(found[:10]) == sorted(found[10:]) == list(range(10))


def test_each_part_has_every_class_of_sorted_data():
    division = Division(read_pipeline((Dataset.range(96).map(plain(lambda i: i // 32))).batch(32)), 3)
    assert all(set(next(iter(division.part(tf.constant(i, tf.int64)))).numpy()) == {0, 1, 2} for i in range(3))


@pytest.mark.parametrize("files", [1, 4])
@pytest.mark.parametrize("readers", [None, 2])
def test_records_are_spread_over_all_parts(tmp_path, files, readers):
    paths = [str(tmp_path / f"{number}.tfrecord") for number in range(files)]
    for path in paths:
        with tf.io.TFRecordWriter(path) as writer:
            for number in range(5):
                writer.write(f"{path}{number}".encode())
    dataset = tf.data.TFRecordDataset(paths, num_parallel_reads=readers)
    parts = [
        list(Division(read_pipeline(dataset), 3).part(tf.constant(i, tf.int64)).as_numpy_iterator()) for i in range(3)
    ]
    assert all(parts)
    assert sorted(record for part in parts for record in part) == sorted(dataset.as_numpy_iterator())


def count_calls():
    calls = tf.Variable(0, dtype=tf.int64)
    return Dataset.range(9).map(plain(lambda i: calls.assign_add(1)))


REFUSED = {
    "calls Python": lambda: Dataset.range(9).map(plain(lambda i: tf.numpy_function(abs, [i], tf.int64))),
    "generator": lambda: Dataset.from_generator(lambda: [1], output_signature=tf.TensorSpec((), tf.int32)),
    "Shuffle after the `take`": lambda: Dataset.range(9).shuffle(9, seed=1).take(5),
    "give the shuffle a seed": lambda: Dataset.range(9).shuffle(9, reshuffle_each_iteration=False).skip(5),
    "Shuffle after the `zip`": lambda: Dataset.zip(*[Dataset.range(9).shuffle(9, seed=1)] * 2),
    "random numbers after": lambda: Dataset.range(9).filter(plain(lambda i: tf.random.uniform([]) < 0.5)).take(5),
    "concatenate and shuffle": lambda: Dataset.sample_from_datasets([Dataset.range(9), Dataset.range(9)]),
    "Shuffle ahead of it": lambda: Dataset.range(9).map(plain(lambda i: tf.random.uniform([], seed=1))),
    "writes a variable": count_calls,
    "after the `concatenate`": lambda: Dataset.range(9).concatenate(Dataset.range(9).repeat()),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_promised_is_refused_with_its_line(message):
    tf.random.set_seed(None)
    with watch_call_sites():
        dataset = REFUSED[message]()
    with pytest.raises(DsourceError, match=message) as caught:
        divided(dataset)
    assert "test_division.py:" in str(caught.value)


def test_a_global_seed_neither_fails_nor_freezes_the_order():
    tf.random.set_seed(0)
    together = divided(Dataset.range(60).shuffle(60))
    first, second = ([int(number) for number in together] for _ in range(2))
    assert sorted(first) == sorted(second) == list(range(60))
    assert first != second
