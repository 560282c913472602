import numpy as np
import pytest
import tensorflow as tf

from dsource import DataSource, machine
from dsource.inputs import open_inputs
from dsource.pipeline.tfdata.sizes import Sizes
from dsource.profiling import assert_sound
from dsource.profiling.audit.epoch import Epoch, EpochReader
from dsource.profiling.audit.pipeline import Budget, UnreadableError
from dsource.profiling.audit.tfdata.buffers import forecast
from dsource.profiling.audit.tfdata.experiments import TfExperiments


@pytest.fixture
def small_container(monkeypatch):
    monkeypatch.setattr(machine, "cgroup_limits", lambda: [800_000_000])


def enlarge(image, label):
    return tf.image.resize(image, (256, 256)), label


@pytest.mark.parametrize(
    "build",
    [
        lambda kit: kit.shuffled().map(kit.jitter).repeat().cache().batch(20),
        lambda kit: kit.train().cache().take(300).shuffle(300).batch(20),
        lambda kit: kit.train().filter(lambda x, y: y >= 0).cache().shuffle(100).batch(20).take(10).repeat(),
    ],
    ids=["endless", "take", "unknown-length"],
)
def test_cache_never_fills(kit, build):
    kit.only("cache-never-fills", build(kit), max_examples=2000)


def test_caches_that_fill_are_sound(kit):
    kit.assert_sound(kit.train().take(300).cache().repeat().shuffle(300).batch(20))
    kit.assert_sound(kit.train().cache().shuffle(400).take(300).batch(20))
    kit.assert_sound(kit.train().cache().repeat().shuffle(100).batch(20).take(40))
    shared = kit.rows(slice(None)).cache()
    kit.assert_sound(shared.take(400).shuffle(400).batch(20), shared.skip(400).batch(20))


@pytest.mark.parametrize(
    ("build", "evidence"),
    [
        (lambda data: data.shuffle(400).repeat(10).map(enlarge).cache().shuffle(50), "4,000 elements of 262 kB"),
        (lambda data: data.repeat().map(enlarge).shuffle(5000), "5,000 elements of 262 kB, or 1.31 GB"),
        (lambda data: data.repeat(10).filter(lambda x, y: y >= 0).map(enlarge).shuffle(10**6), "4,000 elements"),
    ],
    ids=["cache", "shuffle", "unknown-length"],
)
def test_memory_is_forecast_against_the_container(kit, small_container, build, evidence):
    finding = kit.only("memory", build(kit.train()).batch(20), False, max_examples=100)
    assert evidence in finding.message
    assert finding.message.endswith("The container has 800 MB.")


def test_buffers_that_fit_are_sound(kit, small_container, tmp_path):
    kit.assert_sound(kit.train().filter(lambda x, y: y >= 0).shuffle(10**7).batch(20))
    on_disk = kit.train().repeat(10).map(enlarge).cache(str(tmp_path / "cache")).shuffle(50).batch(20)
    kit.assert_sound(on_disk, False, max_examples=100)
    assert list(tmp_path.iterdir()) == []


def prepared(dataset, budget=None):
    with open_inputs(dataset, timeout=3600) as inputs:
        pipeline = TfExperiments(inputs, EpochReader(1000, 3600, 50_000_000), budget or Budget(50_000_000))
        pipeline.fit_copy()
    return pipeline


def cut_stages(pipeline):
    return {stage.kind for stage in pipeline.root.walk() if not pipeline.was_held_whole(stage)}


def test_caches_and_batches_share_one_allowance(kit):
    budget = Budget(50_000_000)
    first, second = (prepared(kit.held_out().map(enlarge).cache().shuffle(100).batch(4), budget) for _ in range(2))
    assert (cut_stages(first), cut_stages(second)) == (set(), {"cache", "shuffle"})
    assert cut_stages(prepared(kit.held_out().map(enlarge).cache().batch(40))) == {"cache"}
    with pytest.raises(UnreadableError, match="smaller batch size"):
        prepared(kit.held_out().map(enlarge).batch(50))


def test_a_forecast_does_not_rest_on_what_a_filter_keeps_of_its_first_elements():
    rare = tf.data.Dataset.range(10**12).filter(lambda number: (number < 2000) | (number % 100 == 0))
    with open_inputs(rare.cache()) as inputs:
        sizes = Sizes(inputs.loader.copier, seconds=0.1)
        expected = forecast(inputs.root, sizes)
    assert not expected.exact
    assert 0 < expected.count < 10**10


def test_no_mode_writes_a_cache_or_a_snapshot(kit, tmp_path):
    class Stored(DataSource):
        def get_inputs(self, mode, batch_size=None):
            rows = kit.train() if mode == "train" else kit.held_out()
            inside = tf.data.Dataset.range(1).flat_map(lambda _: rows.cache(str(tmp_path / f"inside-{mode}")))
            stored = inside.cache(str(tmp_path / mode)).snapshot(str(tmp_path / f"snapshot-{mode}"))
            return stored.shuffle(400).batch(20)

    audit = assert_sound(Stored, duration=3600, timeout=3600)
    assert [reading.examples for reading in audit.readings] == [(400, 400), (100, 100)]
    assert list(tmp_path.iterdir()) == []


def test_a_snapshot_freezes_order_and_augmentation(kit, tmp_path):
    frozen = kit.shuffled().map(kit.jitter).snapshot(str(tmp_path)).batch(20)
    assert kit.codes(frozen) == ["frozen-augmentation", "frozen-order"]


def test_uncropped_pictures_are_not_put_into_a_buffer_meant_for_crops(kit):
    def crop(image, label):
        return tf.image.random_crop(image, (8, 8, 1)), label

    def variant_with(buffer):
        pipeline = prepared(kit.train().map(enlarge).map(crop).shuffle(buffer).batch(4))
        pipeline.varying = {pipeline.root.inputs[0].inputs[0]: None}
        return pipeline.without_augmentation(lambda dataset: [])

    assert variant_with(10) is not None
    assert variant_with(400) is None


def test_long_strings_are_not_held():
    epoch = Epoch(batched=False)
    epoch.add(bytes(5_000_000))
    assert epoch.feature_values == 5_000_000


def test_records_are_counted_from_the_sizes_of_their_files(kit, monkeypatch, tmp_path):
    monkeypatch.setattr("dsource.profiling.audit.tfdata.experiments._COUNTING_SHARE", 0)
    monkeypatch.setattr(machine, "cgroup_limits", lambda: [10**9])
    with tf.io.TFRecordWriter(str(tmp_path / "a.tfrecord")) as writer:
        for image in np.tile(kit.x, (10, 1, 1, 1)):
            writer.write(image.tobytes())
    records = tf.data.TFRecordDataset([str(tmp_path / "a.tfrecord")])
    images = records.map(lambda data: enlarge(tf.reshape(tf.io.decode_raw(data, tf.float32), (8, 8, 1)), 0))
    assert (
        "about 5,000 elements"
        in kit.only("memory", images.cache().shuffle(9).batch(20), False, max_examples=40).message
    )


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/pod/job\n", {"pod/job/memory.max": "max", "pod/memory.max": "123"}),
        ("5:cpu:/x\n4:memory:/docker/abc\n", {"memory/memory.limit_in_bytes": "123"}),
    ],
    ids=["v2", "v1"],
)
def test_cgroup_limits(tmp_path, membership, files):
    for name, text in {"cgroup": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert machine.cgroup_limits(tmp_path / "cgroup", tmp_path) == [123]
