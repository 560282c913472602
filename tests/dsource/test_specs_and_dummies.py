import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from dsource import DsourceError, Spec, dummy_inputs, nest
from dsource.dummy import dummy_like
from dsource.spec import as_specs

DTYPES = "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64 complex64 string"
shapes = st.lists(st.none() | st.integers(1, 4), max_size=3)


@pytest.mark.parametrize("dtype", DTYPES.split())
@given(shape=shapes)
def test_dummy_fits_a_tensor_spec(dtype, shape):
    kinds = [tf.TensorSpec] + [tf.SparseTensorSpec] * bool(shape) + [tf.RaggedTensorSpec] * (None in shape[1:])
    for kind in kinds:
        dummy = dummy_inputs(kind(shape, dtype))
        assert isinstance(dummy, np.ndarray) == (kind is tf.TensorSpec)
        assert tf.as_dtype(dummy.dtype) == tf.as_dtype(dtype)
        assert tf.TensorShape(shape).is_compatible_with(dummy.shape)


@given(low=st.integers(-100, 100), span=st.integers(0, 20), dtype=st.sampled_from(["int8", "float16", "float32"]))
def test_dummy_keeps_to_a_range(low, span, dtype):
    values = dummy_inputs(Spec((50,), dtype, value_range=(low, low + span)))
    assert low <= values.min() <= values.max() <= low + span


def test_wide_ranges_give_tame_floats():
    assert np.abs(dummy_inputs(Spec((50,), value_range=(-np.inf, np.inf)))).max() <= 1


def test_classes_and_a_shared_batch_size():
    names = ["a", "b", "c"]
    ids, hot = dummy_inputs((Spec((40,), "int64", class_names=names), Spec((None, 3), class_names=names)))
    assert set(ids) == {0, 1, 2}
    np.testing.assert_array_equal(np.sort(hot), [[0, 0, 1]] * 40)


def test_foreign_specs():
    specs = as_specs({"a": keras.InputSpec(ndim=2, axes={-1: 5}), "b": [tf.TensorSpec((None,), tf.string), None]})
    assert specs == {"a": Spec((None, 5), "float32"), "b": [Spec((None,), str), None]}


@pytest.mark.parametrize(
    "attempt",
    [
        lambda: Spec(3),
        lambda: Spec((-1, 2)),
        lambda: Spec((), "floaty"),
        lambda: Spec((), value_range=(1, 0)),
        lambda: Spec((), class_names="abc"),
        lambda: dummy_inputs(tf.TensorSpec(None)),
        lambda: dummy_inputs(keras.InputSpec()),
        lambda: dummy_inputs(3),
    ],
)
def test_bad_specs(attempt):
    with pytest.raises(DsourceError):
        attempt()


def test_dummy_like_keeps_what_a_model_relies_on():
    rng = np.random.default_rng(0)
    mask = np.arange(9) < rng.integers(1, 9, (16, 1))
    real = {
        "tokens": rng.integers(5, 50, (16, 9), np.int32) * mask,
        "mask": mask.astype("float32"),
        "hot": np.eye(4)[rng.integers(4, size=16)],
        "soft": rng.dirichlet(np.ones(3), 16),
        "columns": rng.integers([1, 100], [3, 200], (16, 2)),
        "broken": np.where(mask, rng.random((16, 9)), np.nan).astype("float16"),
        "text": np.array([b"1.5"] * 16, object),
        "ragged": tf.ragged.constant([[3, 4], [], [5]]),
        "sparse": tf.sparse.from_dense([[0.0, 2.0]]),
    }
    dummy = dummy_like(real)
    for ours, theirs in zip(nest.flatten(dummy), nest.flatten(real), strict=True):
        assert (type(ours), ours.dtype, ours.shape) == (type(theirs), theirs.dtype, theirs.shape)
    assert not np.array_equal(dummy["tokens"], real["tokens"])
    assert set(dummy["tokens"].flat) <= set(real["tokens"].flat)
    np.testing.assert_equal((dummy["tokens"] > 0, dummy["mask"]), (mask, mask))
    np.testing.assert_array_equal(np.sort(dummy["hot"]), [[0, 0, 0, 1]] * 16)
    np.testing.assert_allclose(dummy["soft"].sum(1), 1)
    assert dummy["columns"][:, 0].max() < 3
    assert np.isfinite(dummy["broken"]).all()
    assert dummy["ragged"].row_lengths().numpy().tolist() == [2, 0, 1]
