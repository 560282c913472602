"""Holds a pass against plain gradients of one example at a time, on the probe."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from dsource.models.engine.batches import Batch, each, leaves, specs, take, trace
from dsource.models.engine.facts import Facts
from dsource.models.engine.graphs import SHAPE_ONLY, downstream, is_random, upstream
from dsource.models.engine.layouts import OUTPUT, Layout, numbered
from dsource.models.engine.objective import given_gradients
from dsource.models.engine.passes import BatchedPass, MappedPass, Recording, batch_forms, outline
from dsource.models.engine.probe import Probe
from dsource.models.engine.sites import Site, ends
from dsource.models.rules.forms import Form, along_examples, sum_of_squares


class Unconfirmed(Exception):
    """The probe contradicts a pass, or cannot tell. The message says which."""


class _Taps(NamedTuple):
    """From one batched pass, by site number."""

    operands: list[dict[int, tf.Tensor]]
    gradients: list[tf.Tensor | None]
    of_variables: list[Any]


def confirm_mapped(candidate: MappedPass, probe: Probe, facts: Facts) -> list[Form | None]:
    forms = candidate.build(probe.network, given_gradients, probe.spec)(probe.batch, tf.constant(1.0)).forms
    if facts.replayable:

        def alone(example: Batch) -> list[Any]:
            return Recording(probe.network, given_gradients, example, tf.constant(1.0)).backward([])[1]

        traced = trace(alone, specs(probe.spec, 1))
        _compare(probe, forms, lambda i: traced(take(probe.batch, i, i + 1)))
    return forms


def confirm_batched(probe: Probe, facts: Facts) -> tuple[BatchedPass, list[Form | None]]:
    """Finds where the examples lie at every site, and checks the result."""
    sites: list[tuple[Site, ...]] = []

    def tapped(batch: Batch) -> _Taps:
        recording = Recording(probe.network, given_gradients, batch, tf.constant(1.0))
        sites[:] = [recording.finder.find(source) for source in recording.sources]
        gradients, of_variables = recording.backward([end for roots in sites for end in ends(roots)])
        _check_for_batch_wide_values(leaves([recording.run.prediction, list(gradients.values())]), batch)
        every = numbered(sites)
        return _Taps([site.operands() for site in every], [gradients.get(site) for site in every], of_variables)

    run, batch = trace(tapped, probe.spec), probe.batch

    def only(example: int) -> _Taps:
        """The whole batch goes forward, with the same draws, but only one example's gradient comes back."""
        mine = tf.one_hot(example, probe.size)
        return run(batch._replace(y=[gradient * along_examples(mine, gradient) for gradient in batch.y]))

    whole, every = run(batch), numbered(sites)
    reached = [each(lambda gradient: gradient != 0, only(example).gradients) for example in range(probe.size)]
    fixed = all(spec.shape[1:].is_fully_defined() for spec in leaves(probe.spec.x))
    layouts = _layouts(every, whole, run(take(batch, 0, 1)), reached, fixed=fixed)
    gradients, operands = (dict(zip(every, taps, strict=True)) for taps in (whole.gradients, whole.operands))
    forms = batch_forms(probe.network, sites, gradients, operands, layouts, probe.size)
    _compare(probe, forms, lambda i: (only(i) if facts.random else run(take(batch, i, i + 1))).of_variables)
    return BatchedPass(layouts, outline(sites)), forms


def _check_for_batch_wide_values(results: Sequence[tf.Tensor], batch: Batch) -> None:
    """The batch's size is open in this graph, so a tensor of fixed size has no row for each example.

    `results` include gradients, since a custom gradient can mix examples that the forward pass keeps apart.
    """
    from_data = downstream(leaves((batch.x, batch.y)), stop_at=SHAPE_ONLY)
    for op in upstream(results):
        if op.outputs[0].shape.is_fully_defined():
            if is_random(op) and not op.type.startswith("StatelessRandomGet"):
                raise Unconfirmed("the whole batch would share a random draw")
            if op in from_data:
                raise Unconfirmed(f"{op.name} is computed from the whole batch")


def _layouts(
    sites: Sequence[Site], whole: _Taps, single: _Taps, reached: list[list[Any]], *, fixed: bool
) -> dict[tuple[int, int], Layout]:
    examples, layouts = len(reached), {}

    def layout(many: tf.Tensor, one: tf.Tensor, interleaved: bool) -> Layout | None:
        """The batch axis is the one that grows with the batch, whatever its size happens to be."""
        grown = [axis for axis, size in enumerate(one.shape) if many.shape[axis] != size]
        if not grown:
            return None
        if len(grown) > 1 or many.shape[grown[0]] != examples * one.shape[grown[0]]:
            raise Unconfirmed("a tensor does not grow in step with the batch")
        rows = one.shape[grown[0]]
        return Layout(grown[0], rows if fixed or rows == 1 else None, interleaved)

    for number, site in enumerate(sites):
        if (gradient := whole.gradients[number]) is None:
            continue
        for interleaved in (False, True):
            found = layout(gradient, single.gradients[number], interleaved)
            if found and _separates(found, [nonzero[number] for nonzero in reached]):
                break
        else:
            raise Unconfirmed(f"the rows of {site.op.name} could not be matched to the examples")
        layouts[number, OUTPUT] = found
        for slot, operand in whole.operands[number].items():
            if found := layout(operand, single.operands[number][slot], interleaved):
                layouts[number, slot] = found
    return layouts


def _separates(layout: Layout, reached: list[tf.Tensor]) -> bool:
    """Whether each example's gradient reaches its own rows only. Dead units prove nothing, so most must be live."""
    examples = len(reached)
    hits = np.array([layout.stack(nonzero, examples).numpy().reshape(examples, -1).any(1) for nonzero in reached])
    return hits.sum() == hits.trace() > examples // 2


def _compare(probe: Probe, forms: Sequence[Form | None], reference: Callable[[int], list[Any]]) -> None:
    """Compares each variable's norms, and its sum under weights that tell the examples apart."""
    weights = np.linspace(1, 2, probe.size, dtype=np.float32) * (-1) ** np.arange(probe.size, dtype=np.float32)
    cheapest = [form and form.cheapest() for form in forms]
    errors = [0.0 if form is None else _float32(form.weighted_sum(tf.constant(weights))) for form in cheapest]
    expected = np.zeros((len(forms), probe.size))
    for example, weight in enumerate(weights):
        for number, gradient in enumerate(reference(example)):
            if gradient is not None:
                gradient = _float32(gradient)
                expected[number, example] = np.sqrt(sum_of_squares(gradient[None])[0])
                errors[number] -= weight * gradient
    # A gradient that cancels to zero, as that of an attention key's bias does, leaves only rounding to compare.
    floor = probe.tolerance * 1e-3 * expected.max(initial=0)
    for variable, form, error, norms in zip(probe.network.variables, cheapest, errors, expected, strict=True):
        found = 0 if form is None else np.sqrt(form.squared_norms())
        worst = np.max([np.abs(found - norms).max(), tf.norm(tf.reshape(error, [-1]))])
        if not worst <= probe.tolerance * norms.sum() + floor:
            raise Unconfirmed(f"the probe found another gradient for {variable.path} than the loop does")


def _float32(gradient: Any) -> tf.Tensor:
    return tf.cast(tf.convert_to_tensor(gradient), tf.float32)
