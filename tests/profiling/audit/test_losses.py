"""What reaches the loss: shapes that broadcast, and ids that the model can copy."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from dsource.inputs import as_source
from dsource.profiling import check
from dsource.profiling.audit.checker import Loop, Options, audit
from dsource.profiling.audit.evidence import Training
from dsource.profiling.audit.watch import Watched

torch = pytest.importorskip("torch")
functional = torch.nn.functional
X = np.random.default_rng(0).normal(size=(24, 3)).astype("float32")
IDS = np.random.default_rng(0).integers(1, 40, (24, 12))


def alarms(step, data=(X,)):
    """Return the codes that watching `step` gives, those of suspicions with a question mark."""
    watched = Watched()
    with watched.training():
        step()
    options = Options((), 1000, 3600, 3600, progress=False, strict=False)
    result = audit([Loop(as_source(data), Training(watched=watched), None)], "script", options)
    assert all(each.file == __file__ for each in result.findings + result.suspicions)
    return [each.code for each in result.findings] + [f"{each.code}?" for each in result.suspicions]


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (lambda out, y: functional.mse_loss(out, y), ["target-shape"]),
        (lambda out, y: torch.nn.L1Loss()(out.flatten(), y.view(-1, 1)), ["target-shape"]),
        (lambda out, y: (y - out).abs().mean(), ["target-shape?"]),
        (lambda out, y: functional.mse_loss(out.repeat(1, 2), y.view(-1, 1)), ["target-shape?"]),
        (lambda out, y: functional.binary_cross_entropy_with_logits(out[:, 0], 255.0 * (y > 0)), ["target-shape?"]),
        (lambda out, y: functional.mse_loss(out[:, 0], y), []),
        (lambda out, y: (out[:, 0, None] - y).abs().mean(), []),
        (lambda out, y: (out - out.flatten()).abs().mean(), []),
        (lambda out, y: functional.cross_entropy(out.repeat(1, 24), (y > 0).long()), []),
    ],
)
def test_shapes_in_pytorch(loss, expected):
    x = torch.tensor(X)
    assert alarms(lambda: loss(torch.nn.Linear(3, 1)(x), x[:, 0]).backward()) == expected


def test_arithmetic_in_tensorflow_and_jax():
    jax = pytest.importorskip("jax")

    def loss(out, y):
        return (out - y) ** 2

    assert alarms(lambda: loss(tf.constant(X[:, :1]), tf.constant(X[:, 0]))) == ["target-shape?"]
    assert alarms(lambda: tf.function(loss)(tf.constant(X[:, :1]), tf.constant(X[:, 0]))) == ["target-shape?"]
    assert alarms(lambda: jax.jit(loss)(X[:, :1], X[:, 0])) == ["target-shape?"]
    assert alarms(lambda: jax.jit(loss)(X[:, 0], X[:, 0])) == []


def test_the_frameworks_are_left_as_they_were():
    before = functional.mse_loss, torch.Tensor.__sub__, keras.losses.Loss.__call__
    with Watched().training():
        assert functional.mse_loss is not before[0]
    assert all(
        map(lambda a, b: a is b, before, (functional.mse_loss, torch.Tensor.__sub__, keras.losses.Loss.__call__))
    )


@pytest.mark.parametrize(
    ("shift", "is_bidirectional", "is_time_first", "expected"),
    [
        (0, False, False, ["target-leak?"]),
        (0, False, True, ["target-leak?"]),
        (1, False, False, []),
        (1, False, True, []),
        (1, True, False, ["target-leak?"]),
        (2, False, False, ["target-shape?"]),
    ],
)
def test_language_models_in_pytorch(shift, is_bidirectional, is_time_first, expected):
    torch.manual_seed(0)
    embed, recurrent = torch.nn.Embedding(40, 8), torch.nn.GRU(8, 40, bidirectional=is_bidirectional)

    def step():
        ids = torch.tensor(IDS)
        vectors = embed(ids.T) if is_time_first else embed(ids).transpose(0, 1)
        logits, targets = recurrent(vectors)[0][: 12 - shift], ids.T[shift:]
        if not is_time_first:
            logits, targets = logits.transpose(0, 1), targets.T
        functional.cross_entropy(logits.flatten(0, 1), targets.flatten())

    assert alarms(step, (IDS, IDS)) == expected
    assert embed.weight.grad is None


def test_a_model_that_shifts_inside_or_masks_its_input_is_sound():
    embed, ids = torch.nn.Embedding(41, 40), torch.tensor(IDS)
    is_masked = torch.tensor(IDS % 3 == 0)

    def shifted_inside():
        functional.cross_entropy(functional.pad(embed(ids), (0, 0, 1, -1)).transpose(1, 2), ids)

    def masked():
        functional.cross_entropy(
            embed(ids.masked_fill(is_masked, 40)).transpose(1, 2), ids.masked_fill(~is_masked, -100)
        )

    assert alarms(shifted_inside, (IDS, IDS)) == alarms(masked) == []


def codes(model, loss, *arrays):
    model.compile(loss=loss)
    result = check(arrays, model=model, duration=3600)
    return [each.code for each in result.findings + result.suspicions]


def test_a_keras_model_is_held_against_its_labels():
    def dense(shape, units):
        return keras.Sequential([keras.Input(shape), keras.layers.Dense(units)])

    assert codes(dense((3,), 1), "mse", X, X.sum(axis=1)) == []
    assert codes(dense((3, 1), 1), "mse", X[..., None], X.sum(axis=1, keepdims=True)) == ["target-shape"]
    assert codes(dense((3,), 1), "binary_crossentropy", X, 1 + (X.sum(axis=1) > 0)) == ["target-shape"]
    assert codes(dense((3,), 1), "categorical_crossentropy", X, X.sum(axis=1) > 0) == ["target-shape"]


@pytest.mark.parametrize(
    ("shift", "padding", "expected"), [(0, "causal", ["target-leak"]), (1, "causal", []), (1, "same", ["target-leak"])]
)
def test_language_models_in_keras(shift, padding, expected):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Embedding(40, 8), keras.layers.Conv1D(40, 3, padding=padding)]
    model = keras.Sequential([keras.Input((11,), dtype="int32"), *layers])
    assert codes(model, "sparse_categorical_crossentropy", IDS[:, :11], IDS[:, shift : 11 + shift]) == expected
    tf.random.set_seed(None)
