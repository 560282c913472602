import itertools
import types

import keras
import numpy as np
import pytest
import tensorflow as tf

from dsource import DsourceError, Spec
from dsource.cli import model_option
from dsource.inputs import as_source, open_inputs
from dsource.models import data_sample, networks
from dsource.models.task import infer_task
from dsource.sources import ArraySource

RNG = np.random.default_rng(0)
IDS = np.arange(6) % 3
VECTORS = RNG.normal(size=(6, 4)).astype("float32")


def pixels(*shape, dtype="uint8"):
    return RNG.integers(0, 256, (6, *shape)).astype(dtype)


def load_model(name, data, **options):
    with open_inputs(data, batched=True) as inputs:
        return model_option.load_model(name, inputs, **options)


def batches(x, y):
    return as_source([(x, y)])


def test_lenet5_is_the_classic_network():
    model = networks.lenet5(Spec((32, 32, 1)), 10)
    convolutions = [(5, 5, 1, 6), (5, 5, 6, 16)]
    dense = [(400, 120), (120,), (120, 84), (84,), (84, 10), (10,)]
    assert [tuple(weight.shape) for weight in model.weights] == convolutions + dense
    kinds = "InputLayer Conv2D MaxPooling2D Conv2D MaxPooling2D Flatten Dense Dense Dense"
    assert [type(layer).__name__ for layer in model.layers] == kinds.split()
    assert [layer.activation.__name__ for layer in model.layers if layer.weights] == ["relu"] * 4 + ["linear"]


@pytest.mark.parametrize(
    "x",
    [
        pixels(28, 28),
        pixels(40, 20, 3, dtype="float32"),
        pixels(3, 16, 16),
        pixels(784),
        {"image": pixels(8, 8, 1), "file": np.array(list("abcdef"), object), "index": IDS},
    ],
)
@pytest.mark.parametrize("name", ["mlp", "lenet5"])
def test_reference_networks_fit_images_in_any_form(name, x):
    model = load_model(name, batches(x, IDS))
    logits = model(x).numpy()
    assert logits.shape == (6, 3)
    assert np.abs(logits).max() < 10, "pixels are scaled"
    assert model.loss.get_config()["from_logits"]


def test_mlp_takes_widths_activation_and_columns_and_survives_a_file(tmp_path):
    x = {"age in years": VECTORS[:, 0], "member": IDS > 0, "more": VECTORS}
    model = load_model("mlp", batches(x, IDS), widths=(7,), activation="tanh")
    assert [tuple(weight.shape) for weight in model.weights[::2]] == [(6, 7), (7, 3)]
    assert model.layers[-2].activation is keras.activations.tanh
    model.save(tmp_path / "mlp.keras")
    np.testing.assert_array_equal(load_model(str(tmp_path / "mlp.keras"), batches(x, IDS))(x), model(x))


def test_lenet5_resizes_unbatched_images_whose_size_is_open():
    dataset = tf.data.Dataset.range(2).map(lambda i: (tf.zeros((tf.cast(i // 5 + 9, "int32"), 9, 3)), i))
    assert load_model("lenet5", as_source(dataset))(np.zeros((1, 50, 60, 3))).shape == (1, 2)


@pytest.mark.parametrize(
    ("y", "loss", "outputs"),
    [
        (IDS[:, None], "SparseCategoricalCrossentropy", 3),
        (IDS.astype("float32"), "SparseCategoricalCrossentropy", 3),
        (IDS > 0, "SparseCategoricalCrossentropy", 2),
        (np.eye(3)[IDS], "CategoricalCrossentropy", 3),
        ((VECTORS > 0).astype("float32"), "BinaryCrossentropy", 4),
        (VECTORS[:, 0], "MeanSquaredError", 1),
        (IDS * 50_000.0, "MeanSquaredError", 1),
    ],
)
def test_the_loss_suits_the_labels(y, loss, outputs):
    model = load_model("mlp", batches(VECTORS, y), widths=())
    assert (type(model.loss).__name__, model.output_shape[1]) == (loss, outputs)


@pytest.mark.parametrize(
    ("name", "x", "y", "message"),
    [
        ("lenet5", VECTORS, IDS, r"one image per example, but the features are float32 \(4,\)"),
        ("mlp", np.array(list("abcdef"), object), IDS, "features are text"),
        ("mlp", VECTORS, None, "needs labels"),
        ("mlp", VECTORS, IDS - 1, "one is -1"),
        ("mlp", VECTORS, IDS * 10**6, "past the limit"),
        ("mlp", VECTORS, np.tile(IDS, (6, 1)), "one class or vector per example"),
        ("mlp", VECTORS, {"a": IDS, "b": IDS}, "one class or vector per example"),
        ("resnet", VECTORS, IDS, "Unknown model 'resnet'"),
        ("missing.keras", VECTORS, IDS, "does not exist"),
    ],
)
def test_what_cannot_fit_is_explained(name, x, y, message):
    with pytest.raises(DsourceError, match=message):
        load_model(name, batches(x, y))


def test_declared_classes_outrank_the_labels_that_occur():
    assert load_model("mlp", ArraySource(VECTORS, IDS, class_names=["a", "b", "c", "d", "e"])).output_shape == (None, 5)


def test_a_short_read_of_sorted_labels_leaves_room_for_more():
    spec, labels = Spec((), "int64"), np.arange(60)[:, None]
    assert infer_task(spec, labels % 3, is_whole_epoch=False).outputs == 3
    assert infer_task(spec, labels // 20, is_whole_epoch=True).outputs == 3
    assert infer_task(spec, labels // 20, is_whole_epoch=False).has_spare_outputs


def test_reading_endless_data_is_bounded_and_loses_nothing_of_a_generator(monkeypatch):
    monkeypatch.setattr(data_sample, "time", types.SimpleNamespace(monotonic=itertools.count(step=0.25).__next__))
    source = as_source((VECTORS + index, IDS) for index in itertools.count())
    with open_inputs(source) as inputs:
        sample = data_sample.read_sample(inputs, seconds=1)
    assert (len(sample.labels[0]), sample.is_whole_epoch) == (24, False)
    np.testing.assert_array_equal(next(iter(source.get_inputs("train")))[0], VECTORS)


def test_the_sample_fills_no_file_cache(tmp_path):
    dataset = tf.data.Dataset.from_tensor_slices((VECTORS, IDS)).cache(str(tmp_path / "cache")).batch(2)
    assert load_model("mlp", dataset).output_shape == (None, 3)
    assert not list(tmp_path.iterdir())


@pytest.fixture
def own(tmp_path_factory, guard):
    path = tmp_path_factory.mktemp("models") / "own_models.py"
    path.write_text("""
import keras
from keras.layers import Dense

def softmax(): return keras.Sequential([Dense(3, "softmax")])
def sigmoid(): return keras.Sequential([Dense(1, "sigmoid")])
def small_logit(): return keras.Sequential([Dense(1, kernel_initializer="zeros")])
def narrow(): return keras.Sequential([Dense(2)])
def other_input(): return keras.Sequential([keras.Input((9,)), Dense(3)])

class Logits(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = Dense(5)
    def call(self, x):
        return self.dense(x)

compiled = keras.Sequential([Dense(3)])
compiled.compile("adam", "categorical_hinge")
number = 3
""")
    return lambda name, y: load_model(f"{path}:{name}", batches(VECTORS, y))


@pytest.mark.parametrize(
    ("name", "y", "loss", "from_logits"),
    [
        ("softmax", IDS, "SparseCategoricalCrossentropy", False),
        ("Logits", IDS, "SparseCategoricalCrossentropy", True),
        ("sigmoid", IDS % 2, "BinaryCrossentropy", False),
        ("small_logit", IDS % 2, "BinaryCrossentropy", True),
    ],
)
def test_a_users_model_is_built_and_gets_a_loss_for_its_outputs(own, name, y, loss, from_logits):
    model = own(name, y)
    assert model.built
    assert (type(model.loss).__name__, model.loss.get_config()["from_logits"]) == (loss, from_logits)


def test_a_users_compile_settings_are_kept(own):
    model = own("compiled", np.eye(3, dtype="float32")[IDS])
    assert (model.built, model.loss, type(model.optimizer)) == (True, "categorical_hinge", keras.optimizers.Adam)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("narrow", "has 2 outputs, but the labels .* need 3"),
        ("other_input", "does not fit the data's features"),
        ("compiled", "do not fit the data's labels"),
        ("number", "not a keras.Model"),
    ],
)
def test_a_users_model_that_does_not_fit_is_explained(own, name, message):
    with pytest.raises(DsourceError, match=message):
        own(name, IDS)
