import inspect
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from dsource.pipeline.lengths import length_of
from dsource.pipeline.tfdata.copies import Copier
from dsource.pipeline.tfdata.hooks import watch_call_sites
from dsource.pipeline.tfdata.rebuild import OpaqueStageError
from dsource.pipeline.tfdata.sizes import Sizes
from dsource.pipeline.tfdata.stage import read_pipeline

Dataset = tf.data.Dataset


def watched(build):
    with watch_call_sites():
        return read_pipeline(build())


def offsets(root, function):
    first = inspect.getsourcelines(function)[1]
    return [(stage.kind, stage.site.called, stage.site.line - first) for stage in root.walk(inner=True)]


def test_stages_carry_their_lines_also_inside_traced_functions():
    def build():
        def one_file(index):
            rows = Dataset.range(index)
            return rows.map(lambda row: row * 2)

        files = Dataset.range(5)
        return files.interleave(one_file, num_parallel_calls=2).batch(4)

    assert offsets(watched(build), build) == [
        ("range", "range", 5),
        ("range", "range", 2),
        ("map", "map", 3),
        ("interleave", "interleave", 6),
        ("batch", "batch", 6),
    ]


def test_two_calls_on_one_line_are_two_sites_and_one_call_is_one():
    spec = tf.TensorSpec((), tf.int64)
    root = watched(lambda: Dataset.from_generator(lambda: range(3), output_signature=spec).map(abs).map(abs))
    sites = list(dict.fromkeys(stage.site for stage in root.walk(inner=True)))
    assert [site.called for site in sites] == ["from_generator", "map", "map"]


def test_a_librarys_stages_belong_to_the_users_call(tmp_path):
    (tmp_path / "a").mkdir()
    Image.new("RGB", (4, 4)).save(tmp_path / "a" / "0.png")
    root = watched(lambda: keras.utils.image_dataset_from_directory(tmp_path, verbose=False))
    [site] = {stage.site for stage in root.walk()}
    assert (site.called, site.library, site.file) == ("image_dataset_from_directory", "keras", __file__)


def test_a_dataset_built_before_watching_has_no_lines_but_shows_its_inner_stages():
    root = read_pipeline(Dataset.range(3).flat_map(lambda n: Dataset.range(n).repeat(2)).shuffle(7))
    assert [stage.kind for stage in root.walk(inner=True)] == ["range", "range", "repeat", "flat_map", "shuffle"]
    assert root.site is None
    assert root.arguments["buffer_size"] == 7


def test_watching_leaves_tensorflow_as_it_was():
    before = Dataset.__init__
    with watch_call_sites(), watch_call_sites():
        assert Dataset.__init__ is not before
    assert Dataset.__init__ is before


STEPS = {
    "map": lambda ds: ds.map(lambda x: x + np.random.randint(1000)),
    "parallel map": lambda ds: ds.map(lambda x: x * 2, num_parallel_calls=2, deterministic=True),
    "filter": lambda ds: ds.filter(lambda x: x % 3 > 0),
    "flat_map": lambda ds: ds.flat_map(lambda x: Dataset.from_tensors(x).repeat(2)),
    "interleave": lambda ds: ds.interleave(lambda x: Dataset.range(x, x + 2), 2, num_parallel_calls=2),
    "batch": lambda ds: ds.batch(3, drop_remainder=True).rebatch(2).unbatch().map(lambda x: x),
    "padded": lambda ds: ds.map(lambda x: tf.fill([x % 2 + 1], x)).padded_batch(2).map(tf.reduce_sum),
    "ragged": lambda ds: ds.map(lambda x: tf.range(x % 3)).ragged_batch(2).batch(2).unbatch().map(tf.reduce_sum),
    "shuffle": lambda ds: ds.shuffle(5, seed=3, reshuffle_each_iteration=False),
    "slices": lambda ds: ds.skip(1).take(20).shard(2, 1).repeat(2).take_while(lambda x: x >= 0),
    "buffers": lambda ds: ds.cache().prefetch(2).ignore_errors().with_options(tf.data.Options()),
    "zip": lambda ds: Dataset.zip({"a": ds, "b": Dataset.range(99)}).map(lambda pair: pair["a"] - pair["b"]),
    "concatenate": lambda ds: ds.concatenate(Dataset.range(2)).unique(),
    "sample": lambda ds: Dataset.sample_from_datasets([ds, Dataset.range(3)], seed=1),
    "scan": lambda ds: ds.scan(np.int64(0), lambda total, x: (total + x, total)),
    "window": lambda ds: ds.window(2).flat_map(lambda window: window),
    "group": lambda ds: ds.group_by_window(lambda x: x % 2, lambda _, group: group, window_size=2),
}


def assert_rebuilds(names):
    dataset = Dataset.range(12)
    for name in names:
        dataset = STEPS[name](dataset)
    root = read_pipeline(dataset)
    source = next(stage for stage in root.walk() if stage.kind == "range")
    rebuilt = Copier(Path("unused")).copy(root, lambda stage, _: Dataset.range(12) if stage is source else None)
    assert rebuilt is not dataset
    assert list(rebuilt.as_numpy_iterator()) == list(dataset.as_numpy_iterator())


@pytest.mark.parametrize("name", STEPS)
def test_each_known_stage_rebuilds_to_the_same_elements(name):
    assert_rebuilds([name])


@given(st.lists(st.sampled_from(sorted(set(STEPS) - {"sample"})), min_size=2, max_size=4))
def test_generated_pipelines_rebuild_to_the_same_elements(names):
    assert_rebuilds(names)


def test_an_unknown_stage_is_read_but_never_rebuilt():
    root = read_pipeline(Dataset.range(4).batch(2).sparse_batch(2, [2]))
    assert root.kind == "dense_to_sparse_batch"
    with pytest.raises(OpaqueStageError):
        Copier(Path("unused")).copy(root, lambda stage, _: Dataset.range(4) if stage.kind == "range" else None)


@given(st.lists(st.sampled_from(sorted(STEPS)), min_size=1, max_size=4))
def test_the_true_length_lies_within_the_bounds_and_counting_finds_it(names):
    dataset = Dataset.range(12)
    for name in names:
        dataset = STEPS[name](dataset)
    root, count = read_pipeline(dataset), len(list(dataset))
    assert length_of(root).least <= count <= length_of(root).most
    if "shuffle" not in names:
        assert Sizes(Copier(Path("unused")), seconds=60).length(root).exact == count


def test_a_long_stage_is_estimated_from_its_first_inputs():
    files = Dataset.range(10**7).flat_map(lambda _: Dataset.range(5))
    length = Sizes(Copier(Path("unused")), seconds=0.05).length(read_pipeline(files.batch(10)))
    assert (length.likely, length.exact) == (5 * 10**6, None)


def test_effects_cover_every_function_of_a_stage():
    def random_key(_):
        return tf.random.uniform((), 0, 2, tf.int64)

    grouped = Dataset.range(9).group_by_window(random_key, lambda _, group: group, window_size=2)
    assert read_pipeline(grouped).effects.draws
    assert not read_pipeline(STEPS["group"](Dataset.range(9))).effects.draws
