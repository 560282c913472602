"""How the gradients of examples of one shape are computed, as read from the trace of a single example."""

import contextlib
import re
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import keras
from jax.extend import core

from dsource.errors import DsourceError
from dsource.keras_compat import all_layers
from dsource.models.jax import python_calls, rules, sites
from dsource.models.jax.batches import Batch, specs_of
from dsource.models.jax.forms import Dense, Form, add_forms
from dsource.models.jax.network import Network, Outcome, Values, full_float32
from dsource.models.jax.sites import Site, Taps
from dsource.models.methods import Choice
from dsource.nest import Specs

_NEEDS_VALUES = re.compile(r"Tracer\w+ConversionError|ConcretizationTypeError|NonConcreteBooleanIndexError")
_NO_NEW_MEMORY = ("reshape", "squeeze", "broadcast_in_dim", "convert_element_type", "jit", "pjit", "scan")


class Plan:
    def __init__(self, network: Network, batch: Batch, method: str) -> None:
        self._network = network
        values = [jax.ShapeDtypeStruct(weight.shape, weight.dtype) for weight in network.weights]
        example = specs_of(batch, 1)._replace(seeds=jax.ShapeDtypeStruct((1, 2), jnp.uint32))
        with full_float32(), _explaining_python_control():
            self._traced, (outcome, _) = jax.make_jaxpr(self._run_and_note, return_shape=True)(values, example)
        self._outcome, self._outcome_arrays = outcome, len(jax.tree.leaves(outcome))
        jaxpr = self._traced.jaxpr

        # The seeds are the last argument.
        from_data = sites.downstream(jaxpr, jaxpr.invars[len(values) : -1])
        updates = zip(self._updated, jaxpr.outvars[self._outcome_arrays :], strict=True)
        updated = [variable for variable, new in updates if isinstance(new, core.Var) and new in from_data]
        self.data_updated_layers = tuple(dict.fromkeys(_owner(network.model, variable) for variable in updated))
        self.updates_state = bool(self._updated)

        self._sites: dict[int, list[Site]] = {}
        self.choices = self._choose(method)
        # Compiling for another number of examples then needs no new trace of the layers.
        self.on_one_example = jax.jit(self._on_one_example)
        scale = jax.ShapeDtypeStruct((), jnp.float32)
        with full_float32():
            both_passes, (forms, _) = jax.make_jaxpr(self.on_one_example, return_shape=True)(values, example, scale)
        # Twice each: activations and their gradients; the forms, and the copies made to square and to scale them.
        self.example_bytes = 2 * (_activation_bytes(jaxpr, from_data) + sum(map(_bytes, jax.tree.leaves(forms))))

        equations = [equation for equation, _ in sites.all_equations(both_passes.jaxpr)]
        self.calls_python = any(equation.primitive.name.endswith("callback") for equation in equations)
        self.needs_loop = method == "loop"
        for equation in filter(_leaves_mapping_to_its_author, equations):
            self._fall_back_to_loop(f"under vmap, {equation.primitive.name} could read other examples")

    def _fall_back_to_loop(self, reason: str) -> None:
        self.needs_loop = True
        for number, choice in enumerate(self.choices):
            if choice.method not in ("none", "loop"):
                self.choices[number] = Choice(choice.variable, "loop", reason)

    def _run_and_note(self, values: Values, example: Batch) -> tuple[Outcome, list[jax.Array]]:
        outcome, scope = self._network.run(values, example)
        self.is_random, self.is_penalized = bool(scope.draws), bool(scope.losses)
        self._updated = [variable for variable, _ in scope.updates]
        return outcome, [value for _, value in scope.updates]

    def _choose(self, method: str) -> list[Choice]:
        jaxpr, network = self._traced.jaxpr, self._network
        uses = sites.Uses(jaxpr, network.places, rules.has_rule)
        if any(_closes_over_tensors(equation) for equation, _ in sites.all_equations(jaxpr)):
            uses.obstacles = dict.fromkeys(network.places, "a custom gradient reads tensors that it is not passed")
        in_loss = sites.upstream(jaxpr, jaxpr.outvars[0])
        choices = []
        for variable, place in zip(network.variables, network.places, strict=True):
            if jaxpr.invars[place] not in in_loss:
                choice = "none", "the loss does not depend on it"
            elif method in ("vectorized", "loop"):
                choice = method, "it was asked for"
            elif place in uses.sites and place not in uses.obstacles:
                self._sites[place] = uses.sites[place]
                choice = "rules", ", ".join(sorted({site.equation.primitive.name for site in uses.sites[place]}))
            elif sum(size > 1 for size in variable.shape) <= 1:
                choice = "rules", "a vector's gradients have no smaller form"
            else:
                choice = "vectorized", uses.obstacles.get(place, "no operation reads it")
            choices.append(Choice(variable.path, *choice))
        return choices

    def _on_one_example(self, values: Values, example: Batch, scale: jax.Array) -> tuple[list[Form], Outcome]:
        """Return each variable's gradient of `scale` × the loss, and the outcome, for a batch of one."""
        network = self._network
        tapped = {site.path: site for own in self._sites.values() for site in own}

        def scaled_loss(plain: dict[int, jax.Array], taps: Taps) -> tuple[jax.Array, tuple[Outcome, Taps]]:
            current = [plain.get(place, value) for place, value in enumerate(values)]
            operands: Taps = {}
            if tapped:
                results, operands = sites.run_with_taps(self._traced, jax.tree.leaves((current, example)), tapped, taps)
                outcome = jax.tree.unflatten(jax.tree.structure(self._outcome), results[: self._outcome_arrays])
            else:
                outcome, _ = network.run(current, example)
            return outcome.losses[0][0] * scale, (outcome, operands)

        plain = {place: values[place] for place in network.places if place not in self._sites}
        taps = {path: site.zero_tap() for path, site in tapped.items()}
        (at_weights, at_taps), (outcome, operands) = jax.grad(scaled_loss, (0, 1), has_aux=True)(plain, taps)
        forms: list[Form] = []
        for place in network.places:
            dtype = jnp.promote_types(values[place].dtype, jnp.float32)  # Squares of 16-bit floats would overflow.
            if place in plain:
                forms.append(Dense(at_weights[place][None].astype(dtype)))
                continue
            parts = [rules.form_at(site, operands[site.path], at_taps[site.path], dtype) for site in self._sites[place]]
            forms.append(add_forms(parts).cheapest())
        return forms, outcome


@contextlib.contextmanager
def _explaining_python_control() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # Keras raises an error of its own, in which JAX's is only text.
        if not _NEEDS_VALUES.search(f"{type(error).__name__} {error}"):
            raise
        raise DsourceError(
            "The network or the loss needs a tensor's value in Python, as for an `if`, a shape, NumPy or TensorFlow, "
            "so JAX cannot trace it. Use keras.ops, with cond or where for a choice."
        ) from error


def _closes_over_tensors(equation: core.JaxprEqn) -> bool:
    """Return whether it is a custom gradient that JAX could not trace again once its first trace has ended."""
    return equation.primitive.name.startswith("custom_") and bool(equation.params.get("num_consts"))


def _leaves_mapping_to_its_author(equation: core.JaxprEqn) -> bool:
    """Return whether `vmap` would refuse it, or hand several examples at once to code that is not JAX's or ours."""
    if equation.primitive.name == "custom_vmap_call":
        return True
    if python_calls.is_own_call(equation):
        return False
    return equation.params.get("vmap_method", "sequential") not in ("sequential", "sequential_unrolled")


def _owner(model: keras.Model, variable: keras.Variable) -> str:
    """Return the name of the innermost layer that holds the variable."""
    owners = [layer for layer in all_layers(model) if id(variable) in map(id, layer.variables)]
    if not owners:
        return variable.path
    return min(owners, key=lambda layer: len(all_layers(layer))).name


def _activation_bytes(jaxpr: core.Jaxpr, from_data: set[core.Var]) -> int:
    """Return what one example's forward pass leaves behind for the backward pass, including at each step of a loop."""
    own = jaxpr.replace(eqns=[equation for equation in jaxpr.eqns if from_data.intersection(equation.outvars)])
    total = 0
    for equation, repeats in sites.all_equations(own):
        if equation.primitive.name not in _NO_NEW_MEMORY:
            total += repeats * sum(_bytes(result.aval) for result in equation.outvars)
    return total


def _bytes(spec: Specs) -> int:
    return getattr(spec, "size", 0) * 4
