"""Looking at data leaves its files and its state alone, and always ends."""

import itertools
import threading
import time

import keras
import numpy as np
import pytest
import tensorflow as tf

from dsource import DataSource, DsourceError, reading
from dsource.errors import MissingModeError
from dsource.inputs import as_source, open_inputs

Dataset = tf.data.Dataset


def contents(folder):
    return {path: path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*")}


def from_a_generator(path):
    cached = Dataset.range(6).cache(path)
    return Dataset.from_generator(lambda: iter(cached), output_signature=tf.TensorSpec((), tf.int64))


def in_a_closure(path):
    cached = Dataset.range(6).cache(path)
    return Dataset.range(1).flat_map(lambda _: cached)


def through_a_file(path):
    def save_and_load(number):
        text = tf.strings.as_string(number)
        with tf.control_dependencies([tf.io.write_file(path + text, text)]):
            return tf.strings.to_number(tf.io.read_file(path + text), tf.int64)

    return Dataset.range(6).map(save_and_load)


def named_at_run_time(path):
    def part(index):
        return Dataset.range(3 * index, 3 * index + 3).cache(path + tf.strings.as_string(index))

    return Dataset.range(2).interleave(part, cycle_length=1)


STORES = {
    "cache": lambda path: Dataset.range(6).cache(path).prefetch(2),
    "snapshot": lambda path: Dataset.range(6).snapshot(path),
    "branch": lambda path: Dataset.range(3).concatenate(Dataset.range(3, 6).cache(path)),
    "inside a function": lambda path: Dataset.range(1).flat_map(lambda _: Dataset.range(6).cache(path)),
    "snapshot inside": lambda path: Dataset.range(1).flat_map(lambda _: Dataset.range(6).snapshot(path)),
    "named at run time": named_at_run_time,
    "closure": in_a_closure,
    "elements": lambda path: Dataset.from_tensor_slices([Dataset.range(6).cache(path)]).flat_map(lambda part: part),
    "unknown stage": lambda path: (
        Dataset.range(6).cache(path).batch(1).sparse_batch(1, [1]).map(lambda row: tf.sparse.reduce_sum(row))
    ),
    "generator": from_a_generator,
    "write_file": through_a_file,
}


@pytest.mark.parametrize("name", STORES)
def test_a_copy_gives_the_same_elements_and_writes_nothing(name, tmp_path):
    # As a live training run leaves them.
    for file in "store_0.lockfile", "store_0.data-00000-of-00001.tempstate1":
        (tmp_path / file).write_text("busy")
    dataset, before = STORES[name](str(tmp_path / "store")), contents(tmp_path)
    with open_inputs(dataset, timeout=30) as inputs:
        inputs.peek()
        epochs = inputs.run(lambda: [list(inputs.batches.as_numpy_iterator()) for _ in range(2)])
    assert epochs == [list(range(6))] * 2
    assert contents(tmp_path) == before


@pytest.mark.parametrize("from_function", [False, True])
def test_a_distributed_data_set_is_read_as_the_one_inside(from_function, tmp_path):
    dataset = Dataset.range(6).cache(str(tmp_path / "store")).batch(2)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    distributed = strategy.experimental_distribute_dataset(dataset)
    if from_function:
        distributed = strategy.distribute_datasets_from_function(lambda _: dataset)
    with open_inputs(distributed) as inputs:
        assert np.concatenate(inputs.peek(9)).tolist() == list(range(6))
    assert not contents(tmp_path)


def test_files_that_a_source_prepares_with_a_pipeline_are_really_written(tmp_path):
    def build():
        list(Dataset.from_tensors(str(tmp_path / "prepared")).map(lambda path: [tf.io.write_file(path, "1"), path][1]))
        return Dataset.range(3)

    with open_inputs(build) as inputs:
        inputs.peek()
    assert (tmp_path / "prepared").read_text() == "1"


def test_a_finished_cache_is_read_as_it_is(tmp_path):
    path = str(tmp_path / "store")
    list(Dataset.range(3).cache(path))
    before = contents(tmp_path)
    for dataset in Dataset.range(9).cache(path), Dataset.range(1).flat_map(lambda _: Dataset.range(9).cache(path)):
        with open_inputs(dataset) as inputs:
            assert inputs.peek(20) == [0, 1, 2]
    assert contents(tmp_path) == before


def test_a_sources_own_methods_fill_no_cache_and_training_still_does(tmp_path):
    class Cached(DataSource):
        def get_inputs(self, mode, batch_size=None):
            dataset = Dataset.from_tensor_slices(np.ones((4, 3))).cache(str(tmp_path / "store"))
            return dataset.batch(batch_size) if batch_size else dataset

    source = Cached()
    source.get_dummy_inputs("train", 8)
    source.vis_inputs(path=tmp_path / "grid.png")
    source.create_profile(tmp_path / "trace.json", "train", 2)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["grid.png", "trace.json"]
    list(source.get_inputs("train"))
    assert (tmp_path / "store.index").exists()


def test_a_thread_that_was_already_training_keeps_its_cache(tmp_path):
    is_open = threading.Event()
    dataset = Dataset.range(3).cache(str(tmp_path / "store"))
    training = threading.Thread(target=lambda: is_open.wait() and list(dataset))
    training.start()
    with open_inputs(Dataset.range(3)):
        is_open.set()
        training.join()
    assert (tmp_path / "store.index").exists()


def test_seeds_and_caches_in_memory_stay_as_they_were():
    def build():
        noise = keras.layers.GaussianNoise(1.0, seed=1)
        rows = Dataset.range(20).map(lambda n: noise(tf.cast([n], "float32"), training=True)).cache()
        return rows.shuffle(20, seed=2)

    looked_at = build()
    with open_inputs(looked_at) as inputs:
        inputs.peek(50)
    np.testing.assert_array_equal(list(looked_at), list(build()))


def test_modes_that_split_one_shuffle_still_share_it():
    rows = Dataset.range(50).cache().shuffle(50, reshuffle_each_iteration=False)
    source = as_source(rows.take(30), validation_data=rows.skip(30))
    with open_inputs(source) as train, open_inputs(source, "eval") as held_out:
        assert sorted(train.peek(50) + held_out.peek(50)) == list(range(50))


@pytest.mark.parametrize("in_dataset", [False, True])
def test_a_stuck_pipeline_names_the_users_line(release, in_dataset):
    def stuck():
        yield from range(2)
        release.wait()

    def dataset():
        return Dataset.from_generator(stuck, output_signature=tf.TensorSpec((), tf.int64))

    with (
        pytest.raises(DsourceError, match=r"(?s)No batch.*test_inputs.py:\d+\s+release.wait"),
        open_inputs(dataset if in_dataset else stuck, timeout=0.5) as inputs,
    ):
        inputs.peek(5)


def test_a_slow_diagnosis_is_not_cut_off_by_a_supervisor_further_out(release, hold_timeouts):
    is_diagnosing = threading.Event()
    # The outer supervisor is this thread, whose timeout is to run only during the diagnosis.
    outer = threading.current_thread()
    hold_timeouts(lambda: threading.current_thread() is not outer or is_diagnosing.is_set())

    def diagnose():
        is_diagnosing.set()
        time.sleep(0.6)
        is_diagnosing.clear()
        return "The diagnosis."

    with pytest.raises(DsourceError, match="The diagnosis"):
        reading.supervised(lambda: reading.supervised(release.wait, timeout=0.1, diagnose=diagnose), timeout=0.3)


def test_reading_stops_at_a_deadline_and_before_the_memory_is_gone(monkeypatch):
    def endless():
        for _ in reading.pulsing(itertools.count()):
            time.sleep(0.01)

    with pytest.raises(reading.OutOfTimeError):
        reading.supervised(endless, timeout=60, deadline=time.monotonic() + 0.2)
    in_use = itertools.count(0, 2**30)
    monkeypatch.setattr(reading, "memory_in_use", lambda: next(in_use))
    monkeypatch.setattr(reading, "memory_limit", lambda: (2**30, "machine"))
    with pytest.raises(DsourceError, match="nearly all the memory"):
        reading.supervised(endless, timeout=60)


def test_a_pass_that_ends_at_its_limit_is_whole():
    for length, limit in (3, None), (4, "count"):
        limited = reading.LimitedPass(range(length), count=3)
        assert (list(limited), limited.limit) == ([0, 1, 2], limit)


def test_a_mode_for_which_a_source_returns_nothing_is_missing():
    class TrainOnly(DataSource):
        def get_inputs(self, mode, batch_size=None):
            return {"train": [np.zeros(3)]}.get(mode)

    with open_inputs(TrainOnly(), "eval") as inputs, pytest.raises(MissingModeError, match="eval mode"):
        inputs.peek()
