"""What only JAX has: its rules, its compiled shapes, and its refusals."""

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers

from dsource import DsourceError
from dsource.models import PrivateModel, per_example_norms
from dsource.models.jax import rules, sites
from dsource.models.jax.batches import padded_size
from dsource.models.jax.forms import Outer, add_forms

LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
size = st.integers(1, 4)
step = st.integers(1, 2)
few = settings(max_examples=4)


def check(function, x_shape, weight_shape, indices=None):
    """Hold every use of the form that the rules give against the plain gradients of `function(x, weight)`."""
    rng = np.random.default_rng(0)
    weight = rng.normal(size=weight_shape).astype("float32")
    x = rng.integers(*indices, (3, *x_shape), "int32") if indices else rng.normal(size=(3, *x_shape)).astype("float32")
    factors = np.array([0.5, -2, 3], "float32")

    def loss(weight, x):
        output = function(x, weight)
        return jnp.sin(output.ravel() + jnp.arange(output.size)).sum()

    traced = jax.make_jaxpr(loss)(weight, x[0])
    uses = sites.Uses(traced.jaxpr, [0], rules.has_rule)
    assert not uses.obstacles
    tapped = {site.path: site for site in uses.sites[0]}

    def form_of(x):
        def run(taps):
            (value,), operands = sites.run_with_taps(traced, [weight, x], tapped, taps)
            return value, operands

        at_taps, operands = jax.grad(run, has_aux=True)({path: site.zero_tap() for path, site in tapped.items()})
        forms = [rules.form_at(site, operands[path], at_taps[path], jnp.float32) for path, site in tapped.items()]
        return jax.tree.map(lambda array: array[0], add_forms(forms).cheapest())

    @jax.jit
    def results(x):
        form = jax.vmap(form_of)(x)
        expected = jax.lax.map(lambda x: jax.grad(loss)(weight, x), x)
        return expected, form.dense(), form.squared_norms(at_least=True) ** 0.5, form.weighted_sum(factors)

    expected, dense, norms, total = map(np.asarray, results(x))
    close = {"rtol": 1e-4, "atol": 1e-4 * np.abs(expected).max()}
    np.testing.assert_allclose(dense, expected, **close)
    np.testing.assert_allclose(norms, [np.linalg.norm(gradient) for gradient in expected], **close)
    np.testing.assert_allclose(total, np.tensordot(factors, expected, 1), **close)


@pytest.mark.parametrize("equation", ["td,dhe->the", "the,edh->td", "htd,edh->et", "d,de->e", "td,d->t"])
@pytest.mark.parametrize("weight_first", [False, True])
def test_products(equation, weight_first):
    sizes, (operands, result) = {"t": 2, "d": 3, "h": 4, "e": 5}, equation.split("->")
    x_axes, weight_axes = operands.split(",")

    def function(x, weight):
        if weight_first:
            return jnp.einsum(f"{weight_axes},{x_axes}->{result}", weight, x)
        return jnp.einsum(equation, x, weight)

    check(function, [sizes[axis] for axis in x_axes], [sizes[axis] for axis in weight_axes])


@settings(max_examples=8)
@given(st.lists(st.tuples(st.integers(1, 3), step, step, st.integers(-1, 2)), min_size=1, max_size=3), st.booleans())
def test_convolutions(axes, channels_first):
    window, strides, dilations, margins = zip(*axes, strict=True)
    space = "XYZ"[: len(axes)]
    layouts, shapes = (f"N{space}C", f"{space}IO", f"N{space}C"), ((2, *[6] * len(axes), 2), (*window, 2, 3))
    if channels_first:
        layouts, shapes = (f"NC{space}", f"OI{space}", f"C{space}N"), ((2, 2, *[6] * len(axes)), (3, 2, *window))
    padding = [(margin, 1) for margin in margins]
    check(lambda x, w: jax.lax.conv_general_dilated(x, w, strides, padding, None, dilations, layouts), *shapes)


@few
@given(st.lists(size, max_size=2), st.integers(2, 9), st.lists(size, max_size=2), st.sampled_from(["clip", "fill"]))
def test_lookups_of_repeated_and_missing_rows(indices, rows, row_shape, mode):
    check(lambda x, w: jnp.take(w, x, 0, mode=mode, fill_value=0), indices, (rows, *row_shape), (-2, rows + 2))


@pytest.mark.parametrize("reverse", [False, True])
def test_a_weight_that_is_used_in_nested_loops_and_outside_them(reverse):
    def function(x, weight):
        def inner(state, row):
            return jnp.tanh(state @ weight + row), state

        def outer(state, rows):
            return jax.lax.scan(inner, state, rows)

        state, states = jax.lax.scan(outer, x[0, 0] @ weight, x, reverse=reverse)
        return states + weight @ state

    check(function, (2, 3, 4), (4, 4))


def test_terms_that_cancel_or_vanish_do_not_hide_a_norm():
    rng = np.random.default_rng(0)
    left, right = rng.normal(size=(2, 4, 1, 64)).astype("float32") * 1000
    nudge = rng.normal(size=(4, 1, 64)).astype("float32")
    lefts, rights = np.concatenate([left, left + nudge], 1), np.concatenate([right, -right], 1)
    exact = (np.einsum("bti,bto->bio", lefts.astype("float64"), rights.astype("float64")) ** 2).sum((1, 2))
    np.testing.assert_allclose(Outer(lefts, rights, (64, 64), (0, 1)).squared_norms(at_least=False), exact, rtol=1e-3)
    tiny = Outer(jnp.full((1, 1, 2), 1e19), jnp.full((1, 1, 100), 1e-19), (2, 100), (0, 1))
    assert tiny.squared_norms(at_least=True) >= 200


def test_a_masked_recurrent_network_gets_rules_and_the_private_step_of_one_at_a_time():
    keras.utils.set_random_seed(0)
    body = [layers.Embedding(30, 4, mask_zero=True), layers.Bidirectional(layers.LSTM(3)), layers.Dense(3)]
    network = keras.Sequential([keras.Input((5,), dtype="int32"), *body])
    x = np.random.default_rng(0).integers(1, 5, (6, 5)) * (np.arange(5) <= np.arange(6)[:, None] % 5)
    y, before = np.arange(6) % 3, [variable.value for variable in network.trainable_variables]
    state = [variable.value for variable in network.non_trainable_variables]
    gradient = jax.jit(jax.grad(lambda weights, x, y: LOSS(y, network.stateless_call(weights, state, x)[0])))
    rows = np.stack([np.concatenate(list(map(np.ravel, gradient(before, x[[i]], y[[i]])))) for i in range(6)])
    norms = np.linalg.norm(rows, axis=1)
    np.testing.assert_allclose(per_example_norms(network, LOSS, x, y), norms, rtol=1e-4)

    clip_norm = float(np.median(norms))
    model = PrivateModel(network, clip_norm=clip_norm, noise_multiplier=0)
    model.compile(keras.optimizers.SGD(6.0), LOSS)
    model.fit(x, y, batch_size=6, verbose=0)
    found = np.concatenate([np.ravel(old - new) for old, new in zip(before, model.get_weights(), strict=True)])
    np.testing.assert_allclose(found, np.minimum(1, clip_norm / norms) @ rows, atol=1e-5)
    assert {choice.method for choice in model.gradient_plan()} == {"rules"}


def test_a_custom_gradient_may_read_a_weight_that_it_is_not_passed():
    class Reversing(layers.Dense):
        def call(self, x):
            @keras.ops.custom_gradient
            def flipped(y):
                return y + self.offset, lambda upstream: -upstream

            return flipped(super().call(x))

    layer = Reversing(2)
    layer.offset = layer.add_weight(shape=(2,), initializer="zeros", trainable=False)
    network, x = keras.Sequential([keras.Input((3,)), layer]), np.ones((2, 3), "float32")
    for offset in (0, 5):
        layer.offset.assign(np.full(2, offset))
        expected = 2 * np.linalg.norm(network(x), axis=1)
        np.testing.assert_allclose(per_example_norms(network, "mse", x, np.zeros((2, 2))), expected, rtol=1e-4)


def shrunk_if_huge(x):
    return x * 500 / (x + 500).max()


def in_numpy(vmap_method):
    def call(x):
        return jax.pure_callback(shrunk_if_huge, jax.ShapeDtypeStruct(x.shape, x.dtype), x, vmap_method=vmap_method)

    return call


def with_own_vmap(x):
    call = jax.custom_batching.custom_vmap(shrunk_if_huge)
    call.def_vmap(lambda size, mapped, x: (shrunk_if_huge(x), True))
    return call(x)


@pytest.mark.parametrize("backward", [in_numpy("expand_dims"), in_numpy(None), with_own_vmap])
def test_code_that_vmap_would_hand_the_whole_batch_gets_one_example_at_a_time(backward):
    @jax.custom_vjp
    def identity(x):
        return x

    identity.defvjp(lambda x: (x, None), lambda _, upstream: (backward(upstream),))
    network = keras.Sequential([keras.Input((1,)), layers.Dense(1, None, False, "zeros"), layers.Lambda(identity)])
    with pytest.warns(UserWarning, match="falls back to 'loop'.*could read other examples"):
        norms = per_example_norms(network, "mse", np.ones((2, 1)), np.array([[-250], [-750]]), method="rules")
    np.testing.assert_allclose(norms, [250, 375])


@pytest.mark.parametrize("method", ["fit", "predict"])
def test_an_interruption_outside_a_train_step_leaves_the_weights_and_the_guarantee(method):
    model = PrivateModel(keras.Sequential([keras.Input((1,)), layers.Dense(1)]), clip_norm=1, noise_multiplier=1)
    model.compile("sgd", "mse")
    model.accountant, x = "rdp", np.ones((4, 1), "float32")
    model.fit(x, x, validation_data=(x, x), validation_batch_size=2, verbose=0)
    model.make_predict_function()

    def interrupted(function):
        calls = []

        def call(*arguments):
            calls.append(function(*arguments))
            if len(calls) == 2:
                raise KeyboardInterrupt
            return calls[0]

        return call

    model.test_function, model.predict_function = map(interrupted, (model.test_function, model.predict_function))
    with pytest.raises(KeyboardInterrupt):
        if method == "fit":
            model.fit(x, x, validation_data=(x, x), validation_batch_size=2, verbose=0)
        else:
            model.predict(x, batch_size=2, verbose=0)
    assert np.isfinite(model.get_weights()[0]).all()
    assert 0 < model.epsilon() < np.inf


@given(st.integers(1, 5000), st.integers(0, 10_000))
def test_padding_never_cuts_a_batch_short(expected, examples):
    assert padded_size(examples, expected) >= examples


def test_a_run_compiles_few_steps_and_traces_every_product_in_full_precision(monkeypatch):
    network = keras.Sequential([keras.Input((6, 2)), layers.Conv1D(3, 2), layers.Flatten(), layers.Dense(3)])
    model = PrivateModel(network, clip_norm=1, noise_multiplier=1, seed=0)
    model.compile("sgd", LOSS)
    programs, jit = [], jax.jit

    def noting(function):
        def compiled(*arguments):
            if getattr(getattr(function, "func", None), "__name__", "") == "_stateless":
                programs.append(jax.make_jaxpr(function)(*arguments))
            return function(*arguments)

        return jit(compiled)

    monkeypatch.setattr(jax, "jit", noting)
    with jax.default_matmul_precision("bfloat16"):
        model.fit(np.ones((5000, 6, 2), "float32"), np.zeros(5000, "int32"), batch_size=50, verbose=0)
    assert 2 <= len(programs) <= 3
    options = [equation.params for equation, _ in sites.all_equations(programs[0].jaxpr)]
    assert {own["precision"] for own in options if "precision" in own} == {(jax.lax.Precision.HIGHEST,) * 2}


def test_a_metric_that_ignores_weights_counts_no_filler():
    class Rows(keras.metrics.Sum):
        def update_state(self, labels, outputs, sample_weight=None):
            super().update_state(keras.ops.ones(len(outputs)))

    model = PrivateModel(keras.Sequential([keras.Input((1,)), layers.Dense(1)]), clip_norm=1, noise_multiplier=1)
    model.compile("sgd", "mse", metrics=[Rows(name="rows")])
    assert model.fit(np.ones((23, 1)), np.ones((23, 1)), batch_size=23, verbose=0).history["rows"] == [23]


def test_what_jax_cannot_trace_is_refused():
    class Choosing(layers.Layer):
        def call(self, x):
            return x if x.sum() > 0 else -x

        def compute_output_shape(self, shape):
            return shape

    network = keras.Sequential([keras.Input((2,)), layers.Dense(2), Choosing()])
    with pytest.raises(DsourceError, match="cond or where"):
        per_example_norms(network, "mse", np.ones((4, 2)), np.ones((4, 2)))
    with pytest.raises(DsourceError, match="only numbers"):
        per_example_norms(network, "mse", np.array(["a", "b"]), np.ones((2, 2)))


def test_only_data_parallelism_in_one_process_is_private(monkeypatch):
    def private():
        return PrivateModel(keras.Sequential([layers.Dense(1)]), clip_norm=1, noise_multiplier=1)

    mesh = keras.distribution.DeviceMesh((1, 2), ["batch", "model"], ["cpu:0", "cpu:1"])
    by_model = keras.distribution.ModelParallel(layout_map=keras.distribution.LayoutMap(mesh))
    with by_model.scope(), pytest.raises(DsourceError, match="ModelParallel"):
        private()
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    with pytest.raises(DsourceError, match="several JAX processes"):
        private()
