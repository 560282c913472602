"""Versions newer than those tested, played by hiding private parts."""

import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras.src.trainers.compile_utils import CompileLoss
from tensorflow.python.data.ops import dataset_ops

from dsource import DsourceError, keras_compat
from dsource.inputs import open_inputs
from dsource.models import PrivateModel, per_example_norms
from dsource.pipeline.tfdata import copies, stage, untested
from dsource.profiling import StallMonitor, check, profile

Dataset = tf.data.Dataset
X = np.ones((8, 2), "float32")
CHANGES = {
    "a method is gone": lambda patch: patch.delattr(dataset_ops.UnaryDataset, "_inputs"),
    "a class is renamed": lambda patch: patch.setitem(stage._KIND_OF_CLASS, "Cache", "store"),
    "an op is renamed": lambda patch: patch.delitem(copies.WRITING_OPS, "CacheDatasetV2"),
    "a module is gone": lambda patch: patch.setitem(sys.modules, "dsource.pipeline.tfdata.stalls", None),
}


@pytest.fixture
def newer_tensorflow(monkeypatch):
    monkeypatch.setattr(tf, "__version__", "2.99.0")
    untested.why_stages_are_hidden.cache_clear()
    yield
    untested.why_stages_are_hidden.cache_clear()


def test_a_newer_tensorflow_with_the_same_parts_loses_nothing(newer_tensorflow, tmp_path):
    with open_inputs(Dataset.range(3).cache(str(tmp_path / "store"))) as inputs:
        assert (inputs.root.kind, inputs.peek(5)) == ("cache", [0, 1, 2])
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("change", CHANGES)
def test_without_its_stages_a_pipeline_is_read_whole_unless_it_writes(change, newer_tensorflow, monkeypatch, tmp_path):
    path = str(tmp_path / "store")
    sound = Dataset.range(9).cache().shuffle(9)
    cached = Dataset.range(3).cache(path)
    writers = [
        cached.batch(2),
        Dataset.range(3).snapshot(path),
        Dataset.range(1).flat_map(lambda _: Dataset.range(3).cache(path)),
        Dataset.from_generator(lambda: iter(cached), output_signature=cached.element_spec),
    ]
    with monkeypatch.context() as patch:
        CHANGES[change](patch)
        assert untested.why_stages_are_hidden()
    with pytest.warns(UserWarning, match="cannot see into the pipelines of 2.99.0"), open_inputs(sound) as inputs:
        assert sorted(inputs.peek(20)) == list(range(9))
    for writer in writers:
        with pytest.raises(Exception, match="risk of writing a cache"), open_inputs(writer) as inputs:
            inputs.peek(20)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.filterwarnings("ignore:dsource is tested up to")
def test_without_its_stages_a_pipeline_is_still_timed_and_its_values_checked(newer_tensorflow, monkeypatch):
    CHANGES["a class is renamed"](monkeypatch)
    data = Dataset.from_tensor_slices((X * np.nan, X)).cache().batch(2)
    audit = check(data)
    assert [finding.code for finding in audit.findings] == ["non-finite"]
    assert {"cache-never-fills", "memory"} <= {skipped.code for skipped in audit.skipped}
    assert profile(data, step_time="1ms", duration=0.2).step_ms.input > 0


def dropping_network():
    return keras.Sequential([keras.Input((2,)), keras.layers.Dropout(0.5), keras.layers.Dense(2)])


def test_a_missing_part_of_keras_is_named(monkeypatch):
    monkeypatch.delattr("keras.src.trainers.data_adapters.array_data_adapter.can_convert_arrays")
    with pytest.raises(DsourceError, match=r"lacks .*can_convert_arrays.* tested with Keras 3\.10"):
        keras_compat.are_arrays(X)


def test_a_loss_that_is_no_longer_split_by_example_gives_no_gradient(monkeypatch):
    monkeypatch.setattr(CompileLoss, "call", lambda self, y, outputs, weights: keras.ops.mean(outputs)[None])
    with pytest.raises(DsourceError, match="private part of Keras"):
        per_example_norms(dropping_network(), "mse", X, X)


def test_seeds_that_cannot_be_made_secret_stop_private_training():
    network = dropping_network()
    network.layers[0].seed_generator.state._name = "renamed"
    model = PrivateModel(network, clip_norm=1.0, noise_multiplier=1.0)
    model.compile("sgd", "mse")
    with pytest.raises(DsourceError, match="seed generator"):
        model.fit(X, X, verbose=0)
    assert model.ledger == ()


def test_training_goes_on_when_the_monitor_lacks_a_part(monkeypatch):
    model = dropping_network()
    model.compile("sgd", "mse")
    monkeypatch.setattr(keras_compat, "own_strategy", lambda model: keras_compat.all_layers(object()))
    with pytest.warns(UserWarning, match="cannot measure .* private part of Keras"):
        assert list(model.fit(X, X, verbose=0, callbacks=[StallMonitor()]).history) == ["loss"]
