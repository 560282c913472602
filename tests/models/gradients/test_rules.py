"""Each rule against plain gradients of one example at a time, on generated shapes."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import example, given, settings
from hypothesis import strategies as st

from dsource.models.tensorflow.graphs import trace
from dsource.models.tensorflow.rules import convolution, timing
from dsource.models.tensorflow.rules.forms import Outer
from dsource.models.tensorflow.sites import SiteFinder, ends, form_of

EXAMPLES = 3
size = st.integers(1, 4)
step = st.integers(1, 2)
few = settings(max_examples=8)


def check(function, x_shape, weight_shape, highest_index=None, reference=None):
    """`function` maps a batch of one and a weight to anything. Checks every use of the form that its rule gives.

    `reference` is the same function written another way, for ops that TensorFlow cannot differentiate everywhere.
    """
    rng = np.random.default_rng(0)
    weight = tf.Variable(rng.normal(size=weight_shape), dtype=tf.float32)
    shape = (EXAMPLES, 1, *x_shape)
    x = tf.constant(
        rng.integers(0, highest_index, shape) if highest_index else rng.normal(size=shape).astype("float32")
    )
    sites, templates = [], []

    def taped_loss(function, example):
        with tf.GradientTape() as tape:
            output = function(example, weight)
            offsets = tf.reshape(tf.range(tf.size(output), dtype=tf.float32), tf.shape(output))
            return tape, tf.reduce_sum(tf.sin(output + offsets))

    def one(example):
        tape, loss = taped_loss(function, example)
        sites[:] = SiteFinder([example], loss).find(weight)
        taps = tape.gradient(loss, [end.op.outputs[0] for end in ends(sites)])
        taps = dict(zip(ends(sites), taps, strict=True))
        templates[:] = [
            form_of(sites, tf.float32, lambda site: taps[site][None], lambda site, i: site.op.inputs[i][None])
        ]
        tape, loss = taped_loss(reference or function, example)
        return templates[0].tensors, tf.convert_to_tensor(tape.gradient(loss, weight))

    tensors, expected = zip(*map(trace(one, tf.TensorSpec(x.shape[1:], x.dtype)), x), strict=True)
    joined = (tf.concat(parts, 0) for parts in zip(*tensors, strict=True))
    form, expected = templates[0].map(lambda _: next(joined)), np.stack(expected)
    weights = np.array([0.5, -2, 3], "float32")
    close = {"rtol": 1e-4, "atol": 1e-4 * np.abs(expected).max()}
    for candidate in (form, form.cheapest()):
        np.testing.assert_allclose(candidate.dense(), expected, **close)
        np.testing.assert_allclose(np.sqrt(candidate.squared_norms()), [np.linalg.norm(g) for g in expected], **close)
        total = tf.convert_to_tensor(candidate.weighted_sum(tf.constant(weights)))
        np.testing.assert_allclose(total, np.tensordot(weights, expected, 1), **close)
    pooled = form.cheapest().pooled(tf.constant([[0, 2], [1, 0]]), tf.constant([[True, True], [True, False]]))
    wanted = [np.linalg.norm(expected[0] + expected[2]), np.linalg.norm(expected[1])]
    np.testing.assert_allclose(np.sqrt(pooled.squared_norms()), wanted, **close)


@few
@given(st.lists(st.integers(1, 9), max_size=2), size, size, st.booleans(), st.booleans())
def test_matmul(steps, inner, outer, flipped, on_the_left):
    shape = (outer, inner) if flipped != on_the_left else (inner, outer)
    if on_the_left:
        check(lambda x, w: tf.matmul(w, x, transpose_a=flipped, transpose_b=True), (*steps, inner), shape)
    else:
        check(lambda x, w: tf.matmul(x, w, transpose_b=flipped), (*steps, inner), shape)


@pytest.mark.parametrize("equation", ["atd,dhe->athe", "athe,edh->atd", "athd,hde->ahte", "...d,de->...e", "atd,d->at"])
@settings(max_examples=2)
@given(st.fixed_dictionaries(dict.fromkeys("tdhe", st.integers(2, 4))))
def test_einsum(equation, sizes):
    operand, weight = equation.replace("...", "at").split("->")[0].split(",")
    check(lambda x, w: tf.einsum(equation, x, w), [sizes[a] for a in operand[1:]], [sizes[a] for a in weight])


@pytest.mark.parametrize(
    "function",
    [
        tf.add,
        tf.subtract,
        lambda x, w: x * -w,
        lambda x, w: w / (2 + x * x),
        lambda x, w: x * tf.broadcast_to(w, tf.shape(x)),
    ],
    ids=["add", "subtract", "multiply", "divide", "broadcast_to"],
)
@settings(max_examples=4)
@given(st.lists(st.tuples(size, st.booleans()), min_size=1, max_size=3), st.integers(0, 3))
def test_broadcasts(function, axes, dropped):
    check(function, [n for n, _ in axes], [n if kept else 1 for n, kept in axes][dropped:])


@settings(max_examples=5)
@given(st.lists(size, min_size=2, max_size=3), st.sampled_from(["NHWC", "NCHW"]))
def test_bias(shape, layout):
    check(lambda x, w: tf.nn.bias_add(x, w, layout), shape, [shape[0 if layout == "NCHW" else -1]])


@settings(max_examples=12)
@given(
    st.tuples(size, size), size, size, step, st.sampled_from(["stride", "dilate"]), st.sampled_from(["SAME", "VALID"])
)
@example((2, 3), 2, 3, 1, "stride", [[0, 0], [1, 2], [0, 1], [0, 0]])
@example((3, 2), 3, 2, 2, "stride", "SAME")
@example((3, 2), 1, 2, 2, "dilate", "SAME")
def test_convolution(kernel, channels, filters, amount, kind, padding):
    strides, dilations = (amount, 1) if kind == "stride" else (1, amount)
    function = lambda x, w: tf.nn.conv2d(x, w, strides, padding, dilations=dilations)  # noqa: E731
    # Without oneDNN, a CPU has no gradient for a dilated Conv2D. `atrous_conv2d` rearranges the image instead.
    reference = (lambda x, w: tf.nn.atrous_conv2d(x, w, dilations, padding)) if dilations > 1 else None
    check(function, (8, 9, channels), (*kernel, channels, filters), reference=reference)


@settings(max_examples=4)
@given(size, size, step, st.sampled_from(["SAME", "VALID"]))
def test_dilated_1d_convolution(width, channels, dilation, padding):
    check(lambda x, w: tf.nn.convolution(x, w, 1, padding, dilations=dilation), (9, channels), (width, channels, 2))


@settings(max_examples=5)
@given(st.tuples(step, size, size), size, st.tuples(step, step, step), st.sampled_from(["SAME", "VALID"]))
def test_3d_convolution(kernel, channels, strides, padding):
    check(lambda x, w: tf.nn.conv3d(x, w, (1, *strides, 1), padding), (4, 6, 5, channels), (*kernel, channels, 2))


@pytest.mark.parametrize("way", range(3))
def test_every_way_that_timing_may_choose(way, monkeypatch):
    monkeypatch.setattr(convolution, "fastest", lambda ways, *_: ways[way])
    check(lambda x, w: tf.nn.conv2d(x, w, 1, "SAME"), (9, 12, 2), (3, 4, 2, 3))
    if way < 2:
        check(lambda x, w: tf.nn.conv3d(x, w, [1] * 5, "VALID"), (6, 6, 8, 1), (2, 3, 3, 1, 2))


def test_the_quicker_way_is_chosen_once(monkeypatch):
    seconds = iter([3.0, 1.0, 2.0])
    monkeypatch.setattr(timing, "_least_time", lambda *_: next(seconds))
    monkeypatch.setattr(timing, "is_deterministic", lambda: False)
    ways = [lambda x, _, power=power: x**power for power in range(3)]
    assert [timing.fastest(ways, [tf.ones((size, 2))], None) for size in (1, 5)] == [ways[1]] * 2
    monkeypatch.setattr(timing, "is_deterministic", lambda: True)
    assert timing.fastest(ways, [tf.ones((1, 2))], None) is ways[0]


def test_transposed_3d_convolution():
    check(lambda x, w: tf.nn.conv3d_transpose(x, w, (1, 4, 6, 4, 2), 2), (2, 3, 2, 3), (3, 2, 1, 2, 3))


def test_grouped_convolution():
    def in_parts(x, w):
        parts = zip(tf.split(x, 3, -1), tf.split(w, 3, -1), strict=True)
        return tf.concat([tf.nn.conv2d(images, kernel, 2, "SAME") for images, kernel in parts], -1)

    check(lambda x, w: tf.nn.conv2d(x, w, 2, "SAME"), (5, 6, 9), (3, 2, 3, 6), reference=in_parts)


@pytest.mark.parametrize(
    "parts",
    [
        lambda w: tf.split(w, 3, 1),
        lambda w: tf.split(w, [1, 3, 2], -1)[1:],
        lambda w: [w[:, 4:], w[..., :1], w[:, -4:-3], w[:, 4:]],
        lambda w: [w[:, :3], w[:, 2:5]],
        lambda w: [tf.slice(w, [0, 1], [-1, 2]), tf.tile(w[2:], [2, 1])],
        lambda w: [w[:, ::2], w[::-1, :2], w[:, 1:][:, 1:3], w],
    ],
    ids=["split", "uneven split", "gaps and repeats", "overlapping", "two axes", "strided and nested"],
)
def test_parts_of_a_weight(parts):
    check(lambda x, w: tf.concat([x @ part for part in parts(w)], -1), (2, 4), (4, 6))


@settings(max_examples=4)
@given(st.tuples(size, size), size, step)
def test_transposed_convolution(kernel, channels, stride):
    output = (1, 3 * stride, 4 * stride, 2)
    check(lambda x, w: tf.nn.conv2d_transpose(x, w, output, stride), (3, 4, channels), (*kernel, 2, channels))


@settings(max_examples=6)
@given(st.tuples(size, size), size, step, step, st.booleans(), st.sampled_from(["SAME", "VALID"]))
@example((3, 2), 2, 2, 1, False, "SAME")
@example((3, 2), 2, 2, 2, False, "SAME")
def test_depthwise_convolution(kernel, channels, multiplier, amount, dilate, padding):
    strides, dilations = ([1] * 4, [amount] * 2) if dilate else ([1, amount, amount, 1], None)
    function = lambda x, w: tf.nn.depthwise_conv2d(x, w, strides, padding, dilations=dilations)  # noqa: E731
    check(function, (8, 9, channels), (*kernel, channels, multiplier))


@few
@given(st.lists(size, max_size=2), st.integers(2, 5), st.lists(size, max_size=2), st.booleans())
def test_gather_with_repeated_rows(indices, rows, row_shape, read_first):
    check(lambda x, w: tf.gather(tf.identity(w) if read_first else w, x), indices, (rows, *row_shape), rows)


@settings(max_examples=4)
@given(st.integers(0, 2), step)
def test_slices_and_tiles(start, stride):
    check(lambda x, w: x * w[None, start : start + 2 * stride : stride, -1], (2,), (6, 3))
    check(lambda x, w: x * tf.tile(tf.slice(w, [start, 1], [2, -1]), [stride, 2]), (2 * stride, 4), (6, 3))


@settings(max_examples=4)
@given(st.permutations(range(3)))
def test_rearranged_and_reused_weights(order):
    def function(x, w):
        matrix = tf.reshape(tf.transpose(w, order), (4, 6))
        return tf.matmul(tf.tanh(x @ matrix), matrix, transpose_b=True) @ matrix

    check(function, (4,), (2, 3, 4))


def test_terms_that_cancel_do_not_hide_a_norm():
    rng = np.random.default_rng(0)
    left, right = rng.normal(size=(2, 4, 1, 64)).astype("float32") * 1000
    nudge = rng.normal(size=(4, 1, 64)).astype("float32") * 1e-2
    lefts, rights = np.concatenate([left, left + nudge], 1), np.concatenate([right, -right], 1)
    exact = (np.einsum("bti,bto->bio", lefts.astype("float64"), rights.astype("float64")) ** 2).sum((1, 2))
    np.testing.assert_allclose(Outer((tf.constant(lefts), tf.constant(rights))).squared_norms(), exact, rtol=1e-3)


def test_a_vanishing_square_is_accounted_for():
    form = Outer((tf.fill([1, 1, 2], 1e19), tf.fill([1, 1, 100], 1e-19)))
    assert form.squared_bounds() >= 200
