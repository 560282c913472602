"""Checks a pass on the probe, against plain gradients of one example at a time."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from dsource.models.tensorflow import batches
from dsource.models.tensorflow.batches import Batch, leaves, map_leaves, slice_rows
from dsource.models.tensorflow.graphs import trace
from dsource.models.tensorflow.network import given_gradients
from dsource.models.tensorflow.passes import OUTPUT, BatchedPass, Layout, MappedPass, Recording, outline
from dsource.models.tensorflow.probe import Probe
from dsource.models.tensorflow.rewrites.fronts import harmless_padder
from dsource.models.tensorflow.rows import Unproved, prove_apart
from dsource.models.tensorflow.rules.forms import Forms, cheapest
from dsource.models.tensorflow.sites import Site, all_sites
from dsource.models.tensorflow.traits import Traits


class _SiteValues(NamedTuple):
    """The tensors of one batched pass: operands and gradients by site number, and the variables' plain gradients."""

    operands: list[dict[int, tf.Tensor]]
    gradients: list[tf.Tensor | None]
    of_variables: list[tf.Tensor | None]


def confirm_mapped(candidate: MappedPass, probe: Probe, traits: Traits) -> Forms:
    """Return the forms that the pass gives on the probe, once they are checked."""
    forms = candidate.build(probe.network, given_gradients, probe.spec)(probe.batch, tf.constant(1.0)).forms
    if traits.replayable:
        spec = batches.specs_of(probe.spec, 1)
        plain = trace(lambda example: Recording(probe.network, given_gradients, example).backward()[1], spec)
        _compare(probe, forms, lambda example: plain(slice_rows(probe.batch, example, example + 1)))
    return forms


def confirm_batched(probe: Probe, traits: Traits) -> tuple[BatchedPass, Forms]:
    """Find where the examples lie at every site. Return that pass and its forms, once they are checked."""
    roots: list[tuple[Site, ...]] = []

    def site_values(batch: Batch) -> _SiteValues:
        recording = Recording(probe.network, given_gradients, batch)
        if not probe.network.is_large:  # The real pass is proved in any case. This only spares a hopeless probe.
            prove_apart(leaves(recording.run.prediction), batch)
        roots[:] = [recording.finder.find(source) for source in recording.sources]
        gradients, of_variables = recording.backward(*roots)
        sites = list(all_sites(*roots))
        return _SiteValues([site.operands() for site in sites], [gradients.get(site) for site in sites], of_variables)

    run, batch = trace(site_values, probe.spec), probe.batch
    sites = list(all_sites(*roots))

    def only_for(example: int) -> Batch:
        """Return the whole batch, to go forward with the same draws, but with only one example's gradient."""
        is_mine = tf.one_hot(example, probe.size)
        return batch._replace(y=[gradient * batches.along_examples(is_mine, gradient) for gradient in batch.y])

    plain = None
    if probe.network.for_batch:
        # The rewritten layers are on trial too.
        as_written = replace(probe.network, for_batch=False)
        plain = trace(lambda batch: Recording(as_written, given_gradients, batch).backward()[1], probe.spec)

    def plain_gradients(example: int) -> list[tf.Tensor | None]:
        own = only_for(example) if traits.random else slice_rows(batch, example, example + 1)
        if plain is None:
            return run(own).of_variables
        return plain(own)

    whole, single = run(batch), run(slice_rows(batch, 0, 1))
    reached = [map_leaves(lambda own: own.numpy() != 0, run(only_for(row)).gradients) for row in range(probe.size)]
    layouts = {}
    for number, site in enumerate(sites):
        if whole.gradients[number] is None:
            continue
        for interleaved in (False, True):
            layout = _layout(probe, whole.gradients[number], single.gradients[number], interleaved)
            if layout and _separates(layout, [nonzero[number] for nonzero in reached]):
                break
        else:
            raise Unproved(f"the rows of {site.op.name} could not be matched to the examples")
        layouts[number, OUTPUT] = layout
        for slot, operand in whole.operands[number].items():
            layout = _layout(probe, operand, single.operands[number][slot], interleaved)
            if layout:
                layouts[number, slot] = layout
    batched = BatchedPass(layouts, outline(roots))
    gradients = dict(zip(sites, whole.gradients, strict=True))
    forms = batched.forms(probe.network, roots, gradients, whole.operands, probe.size)
    _compare(probe, forms, plain_gradients)
    return batched, forms


def _layout(probe: Probe, of_all: tf.Tensor, of_one: tf.Tensor, interleaved: bool) -> Layout | None:
    """Return the layout along the axis that grows with the batch, or None if no axis does."""
    grown = [axis for axis, size in enumerate(of_one.shape) if of_all.shape[axis] != size]
    if not grown:
        return None
    axis, rows = grown[0], of_one.shape[grown[0]]
    if len(grown) > 1 or of_all.shape[axis] != probe.size * rows:
        raise Unproved("a tensor does not grow in step with the batch")
    is_fixed = batches.has_fixed_examples(probe.spec.x) and not harmless_padder(probe.network.model)
    if rows != 1 and not is_fixed:
        rows = None
    return Layout(axis, rows, interleaved, always_one_row=is_fixed and rows == 1)


def _separates(layout: Layout, reached: list[np.ndarray]) -> bool:
    """Return whether each example's gradient reaches its own rows only. Dead units prove nothing, so most must live."""
    examples = len(reached)
    others = tuple(axis for axis in range(reached[0].ndim) if axis != layout.axis)
    rows = np.array([nonzero.any(others) for nonzero in reached])
    if layout.interleaved:
        hits = rows.reshape(examples, -1, examples).any(1)
    else:
        hits = rows.reshape(examples, examples, -1).any(2)
    return hits.sum() == np.trace(hits) > examples // 2


def _compare(probe: Probe, forms: Forms, plain_gradients: Callable[[int], list[tf.Tensor | None]]) -> None:
    """Compare each variable's norms, and its sum under weights that tell the examples apart."""
    weights = np.linspace(1, 2, probe.size, dtype=np.float32) * (-1) ** np.arange(probe.size, dtype=np.float32)
    norms, expected = np.zeros((2, len(forms), probe.size))
    sum_errors = [np.zeros((), np.float32)] * len(forms)
    for number, form in enumerate(cheapest(forms)):
        if form is not None:
            norms[number] = np.sqrt(form.squared_norms())
            sum_errors[number] = _float32(form.weighted_sum(tf.constant(weights)))
    for example, weight in enumerate(weights):
        for number, gradient in enumerate(map_leaves(_float32, plain_gradients(example))):
            if gradient is not None:
                expected[number, example] = _length(gradient)
                sum_errors[number] = sum_errors[number] - weight * gradient
    # A gradient that cancels to zero, as that of an attention key's bias does, leaves only rounding to compare.
    floor = probe.tolerance * 1e-3 * expected.max(initial=0)
    for number, variable in enumerate(probe.network.variables):
        worst = np.max([np.abs(norms[number] - expected[number]).max(), _length(sum_errors[number])])
        if not worst <= probe.tolerance * expected[number].sum() + floor:
            raise Unproved(f"the probe found another gradient for {variable.path} than the loop does")


def _float32(gradient: tf.Tensor | tf.IndexedSlices) -> np.ndarray:
    return tf.convert_to_tensor(gradient).numpy().astype(np.float32, copy=False)


def _length(gradient: np.ndarray) -> float:
    return float(np.sqrt(np.square(gradient).sum()))
