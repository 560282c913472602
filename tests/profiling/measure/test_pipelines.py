"""Profiling real tf.data pipelines. Planted delays are far larger than anything that load could add."""

import gc
import itertools
import json
import time

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from dsource import DataSource, DsourceError
from dsource.profiling import profile

Dataset = tf.data.Dataset


def nap(value):
    time.sleep(0.01)
    return value


def slow(value):
    return tf.ensure_shape(tf.numpy_function(nap, [value], tf.int64), ())


def quick(value):
    return value + 1


def fused():
    numbers = Dataset.range(10_000).map(quick).shuffle(2).repeat()
    return numbers.map(slow, num_parallel_calls=2).batch(4).prefetch(1)


def zipped():
    return Dataset.zip(Dataset.range(10_000).map(quick), Dataset.range(10_000).map(slow).prefetch(2)).batch(4)


def interleaved():
    def shard(_):
        return Dataset.range(3).map(quick).map(slow)

    return Dataset.range(10_000).interleave(shard, cycle_length=2, num_parallel_calls=2).batch(4)


def flattened():
    return Dataset.range(10_000).flat_map(lambda _: Dataset.range(2).map(slow)).map(quick).batch(4)


def buffered():
    return Dataset.range(40).map(slow).shuffle(40).map(quick).batch(4)


@pytest.mark.parametrize("build", [fused, zipped, interleaved, flattened, buffered])
def test_the_slow_map_is_named_with_its_line_and_its_time(build):
    result = profile(build, duration=1.5)
    choke = result.choke
    assert (choke.stage, choke.function, choke.cause, choke.file) == ("map", "slow", "io", __file__)
    assert "map(slow" in choke.source
    assert choke.parts[0].name == "time.sleep(0.01)"
    stage = result.stages[choke.stage_id]
    assert stage.own_ms >= 4 * 10
    # An interleave also starts on the shards that come next, in further threads.
    calls_at_once = {fused: [2], interleaved: range(2, 9)}.get(build, [1])
    assert round(stage.own_ms / stage.load_ms, 2) in calls_at_once
    assert (stage.elements, stage.bytes) == pytest.approx((4, 32))
    assert stage.inner == (build in (interleaved, flattened))
    assert [each.feeds for each in result.stages].count(None) == 1


def test_no_iterator_is_left_to_hang_the_exit():
    def iterators():
        return sum(type(each).__name__ == "OwnedIterator" for each in gc.get_objects())

    gc.disable()
    try:
        before = iterators()
        profile(fused, step_time="1ms", duration=0.2)
        assert iterators() <= before
    finally:
        gc.enable()


def test_stages_are_listed_as_written():
    result = profile(fused, duration=0.3)
    assert [stage.stage for stage in result.stages] == ["range", "map", "shuffle", "repeat", "map", "batch", "prefetch"]
    assert [stage.feeds for stage in result.stages] == [1, 2, 3, 4, 5, 6, None]
    assert result.stages[4].parallelism == 2
    assert result.epoch_length is None


def test_a_dataset_built_beforehand_has_stages_but_no_lines():
    choke = profile(interleaved(), duration=1).choke
    assert (choke.function, choke.cause) == ("slow", "io")


def test_keras_loader_is_one_stage_with_advice_on_its_arguments(tmp_path):
    (tmp_path / "a").mkdir()
    for index in range(16):
        Image.effect_noise((400, 400), 50).save(tmp_path / "a" / f"{index}.png")
    result = profile(lambda: keras.utils.image_dataset_from_directory(tmp_path, batch_size=4), duration=0.5)
    assert [stage.stage for stage in result.stages] == ["image_dataset_from_directory"]
    assert "shuffle=False" in result.choke.advice[0]
    assert result.epoch_length == 16


def test_a_map_is_broken_down_by_keras_layer():
    augment = keras.Sequential([keras.layers.RandomRotation(0.2, name="turn")])
    images = np.zeros((64, 96, 96, 3), "float32")
    choke = profile(lambda: Dataset.from_tensors(images).repeat().map(augment), duration=0.5).choke
    assert (choke.parts[0].kind, choke.parts[0].name) == ("layer", "turn")


@pytest.mark.parametrize("length", [12, 1_000_000])
def test_a_filling_cache_is_not_the_steady_state(length, tmp_path):
    def build():
        return Dataset.range(length).map(slow).cache(str(tmp_path / "cache")).batch(1)

    result = profile(build, duration=1)
    assert result.filling_ms >= 10
    assert [stage.stage for stage in result.stages] == ["range", "map", "cache", "batch"]
    assert result.stages[1].own_ms is None
    assert result.epoch_length == length
    assert not list(tmp_path.iterdir())


def test_a_cache_that_never_fills_is_timed_as_it_runs():
    result = profile(lambda: Dataset.range(1000).map(slow).cache().take(500).batch(2), duration=1)
    assert result.choke.function == "slow"
    assert "cache-never-fills" in [finding.code for finding in result.findings]


def test_a_cache_that_cannot_be_replaced_gives_no_verdict_while_it_fills():
    def build():
        return Dataset.range(100_000).map(slow).cache().batch(1).sparse_batch(2, [1])

    result = profile(build, step_time="1ms", duration=0.4)
    assert result.verdict == "inconclusive"
    assert any("still filling" in note for note in result.notes)


def sequence_model():
    model = keras.Sequential([keras.layers.Embedding(9, 2), keras.layers.GlobalMaxPool1D(), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model


def sequences(count):
    return Dataset.range(count).map(lambda n: (tf.range(n % 7 + 1), 1.0))


@pytest.mark.parametrize(
    ("build", "batch_size", "length"),
    [
        (lambda: sequences(1).batch(1), 1, 1),
        (lambda: sequences(50).padded_batch(3), 3, 50),
        (lambda: sequences(9).repeat().padded_batch(2), 2, None),
        (lambda: Dataset.from_tensor_slices((np.ones((70, 3), int), np.ones(70))), 32, 70),
    ],
    ids=["one batch", "variable shapes", "endless", "unbatched"],
)
def test_awkward_data_profiles_with_a_model(build, batch_size, length, monkeypatch):
    # On a busy machine, tracing takes so long that the step would not be split.
    monkeypatch.setattr("dsource.profiling.measure.timing._SPLIT_IF_COMPILED_WITHIN", 600)
    model = sequence_model()
    result = profile(build, model, duration=0.3)
    assert (result.batch_size, result.epoch_length) == (batch_size, length)
    assert result.step_ms.real > 0 < result.step_ms.dummy
    parts = result.step_parts
    assert parts.forward + parts.backward + parts.update == pytest.approx(result.step_ms.dummy)
    assert not model.built


def test_ragged_sparse_and_text_elements_profile():
    element = {"r": tf.ragged.constant([[1], [2, 3]]), "s": tf.sparse.eye(2), "t": ["a", "b"]}
    assert (
        profile(Dataset.from_tensor_slices(element).repeat(50).batch(2), step_time=0.001, duration=0.2).batch_size == 2
    )


def test_a_second_device_adds_the_copy():
    with tf.device("CPU:1"):
        model = keras.Sequential([keras.Input((1000,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
    data = Dataset.from_tensors((tf.ones((64, 1000)), tf.ones((64, 1)))).repeat()
    result = profile(data, model, device="cpu:1", duration=0.4)
    assert result.machine.device == "cpu:1"
    assert result.copy.bytes == 64 * 1001 * 4
    assert result.step_ms.host > 0 < result.copy.gigabytes_per_second


def test_a_mirrored_model_profiles():
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"], tf.distribute.ReductionToOneDevice()).scope():
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
    before = model.get_weights()
    assert profile(Dataset.from_tensors((tf.ones((4, 3)), tf.ones((4, 1)))).repeat(), model, duration=0.2).step_ms.real
    np.testing.assert_equal(model.get_weights(), before)


def test_the_trace_has_pipeline_and_op_events(tmp_path):
    model = sequence_model()
    model.jit_compile = False  # XLA would fuse the ops.
    profile(lambda: sequences(500).padded_batch(2), model, duration=0.2, trace=tmp_path / "trace.json")
    names = {event["name"] for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]}
    assert any(name.startswith("Iterator::") for name in names)
    assert any("MatMul" in name for name in names)


def test_a_stuck_callback_names_its_stage_and_line(release):
    def block(value):
        release.wait()
        return value

    def build():
        return Dataset.range(9).map(quick).map(lambda x: tf.numpy_function(block, [x], tf.int64))

    with pytest.raises(DsourceError, match=r"(?s)`map` stage is stuck.*numpy_function\(block.*release\.wait"):
        profile(build, timeout=0.5)


def test_a_filter_that_passes_nothing_is_named():
    passes = tf.Variable(False)
    try:
        with pytest.raises(DsourceError, match="`filter` stage reads elements but passes none on"):
            profile(lambda: Dataset.counter().filter(lambda _: passes.read_value()).batch(2), timeout=1)
    finally:
        passes.assign(True)


def broken(value):
    return 1 // int(value - 3)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Dataset.range(9).map(lambda x: tf.numpy_function(broken, [x], tf.int64)), r"ZeroDiv.*return 1 //"),
        (lambda: Dataset.from_tensors("no.jpg").map(lambda name: tf.io.read_file(name)), r"no\.jpg.*tf\.io\.read_file"),
        (lambda: sequences(9).batch(2), r"Cannot add tensor.*sequences\(9\)\.batch"),
        (lambda: tf.data.TFRecordDataset(["no.tfrecord"]), r"no\.tfrecord.*TFRecordDataset\("),
        (lambda: Dataset.range(0), "empty"),
        (lambda: Dataset.range(0).cache().repeat().batch(2), "empty"),
    ],
)
def test_a_failing_pipeline_shows_the_users_line(build, message):
    with pytest.raises(DsourceError, match=f"(?s){message}") as failure:
        profile(build, duration=0.5)
    assert len(str(failure.value)) < 700


def test_a_stall_while_a_cache_fills_times_out(release):
    passes = []

    def block_on_second_pass(value):
        passes.extend([value] if value == 0 else [])
        if len(passes) > 1:
            release.wait()
        return value

    def build():
        return Dataset.range(3).map(lambda x: tf.numpy_function(block_on_second_pass, [x], tf.int64)).cache()

    with pytest.raises(DsourceError, match=r"(?s)`map` stage is stuck.*release\.wait"):
        profile(build, timeout=0.5)


def test_a_late_label_beyond_the_classes_is_not_the_pipelines_failure():
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(3)])
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True), jit_compile=False)
    labels = itertools.chain([0] * 3, itertools.repeat(7))  # A generator's survey reads two batches.
    with pytest.raises(DsourceError, match=r"^The model does not fit the data.*label value of 7"):
        profile(((np.ones((1, 2), "float32"), np.array([label])) for label in labels), model, duration=0.3)


def test_a_careless_source_still_profiles():
    class Careless(DataSource):
        def get_inputs(self, mode, batch_size=None):
            return Dataset.from_tensor_slices((np.ones((40, 3), int), np.ones(40)))

        def get_epoch_length(self, mode):
            raise NotImplementedError

    result = profile(Careless(), duration=0.1)
    assert (result.batch_size, result.epoch_length) == (None, 40)
    notes = " ".join(result.notes)
    assert "single elements" in notes
    assert "get_epoch_length failed" in notes


def test_the_part_of_a_concatenate_that_was_not_reached_is_noted():
    result = profile(lambda: Dataset.range(10_000).map(slow).concatenate(Dataset.range(9)).batch(2), duration=0.3)
    assert any("concatenate" in note for note in result.notes)


def test_a_snapshot_is_filled_in_part_and_not_in_the_users_folder(tmp_path):
    result = profile(lambda: Dataset.range(100_000).map(slow).snapshot(str(tmp_path)).batch(1), duration=1)
    assert result.filling_ms >= 10
    assert [stage.stage for stage in result.stages] == ["range", "map", "snapshot", "batch"]
    assert result.stages[1].own_ms is None
    assert not list(tmp_path.iterdir())


def test_a_file_cache_that_cannot_be_replaced_is_not_written(tmp_path):
    profile(lambda: Dataset.range(9).cache(str(tmp_path / "cache")).batch(1).sparse_batch(2, [1]), duration=0.2)
    assert not list(tmp_path.iterdir())


def test_a_looped_cache_keeps_a_length_that_is_asserted_after_it():
    def build():
        cached = Dataset.range(200).map(slow).filter(lambda _: True).cache()
        return cached.apply(tf.data.experimental.assert_cardinality(200)).batch(10)

    assert profile(build, duration=0.3).epoch_length == 200
