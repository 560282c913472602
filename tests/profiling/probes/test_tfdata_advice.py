"""Advice for tf.data follows what is already set, and lines are the user's."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from dsource.inputs import open_inputs
from dsource.profiling.probes import probe_for
from dsource.profiling.probes.tfdata.advice import advise, advise_prefetch
from dsource.profiling.probes.tfdata.costs import Cost
from dsource.profiling.probes.tfdata.report import report_stages
from dsource.sources import ArraySource

Dataset = tf.data.Dataset


def advice_on(build, called, cause):
    cost = Cost(9.0, 9.0, 8, None, parallelism=1, overlap=1, cause=cause, calls_python=False, parts=())
    with open_inputs(build) as inputs:
        node = next(stage for stage in inputs.root.walk() if stage.called == called)
        return " ".join(advise(inputs.root, node, cost, called=called))


def records(**options):
    return tf.data.TFRecordDataset(["a", "b"], **options)


@pytest.mark.parametrize(
    ("without", "with_it", "called", "cause", "word"),
    [
        (records, lambda: records(num_parallel_reads=-1), "TFRecordDataset", "cpu", "num_parallel_reads"),
        (records, lambda: records(buffer_size=2**24), "TFRecordDataset", "io", "buffer_size"),
        (records, lambda: records().cache(), "TFRecordDataset", "io", "cache"),
        (lambda: records().map(tf.identity), lambda: records().map(tf.identity, -1), "map", "cpu", "parallel_calls"),
        (lambda: records().map(tf.identity), lambda: records().map(tf.identity, 64), "map", "io", "parallel_calls"),
        (lambda: records().map(tf.identity), lambda: records().map(tf.identity).cache(), "map", "gil", "cache"),
    ],
)
def test_what_is_set_is_not_advised(without, with_it, called, cause, word, monkeypatch):
    monkeypatch.setattr("dsource.profiling.probes.tfdata.advice.usable_cores", lambda: 2)
    assert word in advice_on(without, called, cause)
    assert word not in advice_on(with_it, called, cause)


def test_advice_on_keras_loader_names_only_arguments_that_must_change(tmp_path):
    (tmp_path / "a").mkdir()
    Image.new("RGB", (4, 4)).save(tmp_path / "a" / "0.png")

    def build():
        return keras.utils.image_dataset_from_directory(tmp_path, shuffle=False, batch_size=5)

    advice = advice_on(build, "image_dataset_from_directory", "cpu")
    assert "Pass batch_size=None, then add .cache().shuffle(10_000).batch(5)." in advice


def test_advice_on_make_csv_dataset_is_in_its_terms(tmp_path):
    (tmp_path / "rows.csv").write_text("a,b\n1,2\n")

    def build(**options):
        return lambda: tf.data.experimental.make_csv_dataset(str(tmp_path / "rows.csv"), 2, **options)

    assert "select_columns" in advice_on(build(), "make_csv_dataset", "cpu")
    assert "select_columns" not in advice_on(build(select_columns=["a"]), "make_csv_dataset", "cpu")


def test_the_advice_on_time_series_gives_the_same_batches():
    data, targets = np.arange(60.0).reshape(30, 2), np.arange(30.0)

    def build():
        return keras.utils.timeseries_dataset_from_array(data, targets, 4, 3, sampling_rate=2, batch_size=5)

    code = re.search("`(.*)`", advice_on(build, "timeseries_dataset_from_array", "cpu"))[1]
    advised = eval(code, {"tf": tf, "data": data, "targets": targets})
    np.testing.assert_equal(list(advised.as_numpy_iterator()), list(build().as_numpy_iterator()))


def test_a_prefetch_that_is_there_is_made_deeper():
    with open_inputs(Dataset.range(4)) as plain, open_inputs(Dataset.range(4).prefetch(8)) as ahead:
        assert advise_prefetch(plain.root).endswith(".prefetch(tf.data.AUTOTUNE).")
        assert advise_prefetch(ahead.root).endswith(".prefetch(32).")


def test_a_ready_made_source_has_the_line_that_made_it_and_never_one_of_dsources():
    def lines(source):
        with open_inputs(source, batched=True) as inputs:
            return {stage.source for stage in report_stages(inputs.root, {})[0]}

    source = ArraySource(np.ones((4, 2)))
    assert lines(source) == {"source = ArraySource(np.ones((4, 2)))"}
    assert lines((np.ones((4, 2)), np.ones(4))) == {None}


def test_the_first_advice_says_what_to_do_where_the_step_competes_for_cores():
    with open_inputs(tf.data.Dataset.range(4).batch(2)) as inputs:
        first, second = probe_for(inputs).advise_overlap(["Add .cache().", "Decode less."], competes=True)
    assert "share the cores" in first and first.endswith("Add .cache().")
    assert second == "Decode less."
