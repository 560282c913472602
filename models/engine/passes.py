"""The two kinds of backward pass: one over the whole batch, or one for each example."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import tensorflow as tf

from dsource.models.engine.batches import Batch, count, each, leaves, map_traced, specs, trace
from dsource.models.engine.graphs import SHAPE_ONLY, downstream
from dsource.models.engine.layouts import OUTPUT, Layouts, numbered, stacked
from dsource.models.engine.network import Network, Prediction, Run
from dsource.models.engine.objective import Objective
from dsource.models.engine.sites import Site, SiteFinder, ends, form_of
from dsource.models.rules.forms import Dense, Form
from dsource.models.rules.gather import Rows, Table


class Passed(NamedTuple):
    forms: list[Form | None]
    """For each variable; None if the loss does not depend on it. Still multiplied by the loss scale."""
    prediction: Prediction
    losses: list[tf.Tensor]


Pass = Callable[[Batch, tf.Tensor], Passed]
"""Takes a batch of any size above zero, and the loss scale."""


def wide(variable: Any) -> tf.DType:
    """The dtype of a variable's forms. Squares of 16-bit floats would overflow."""
    return tf.float64 if variable.dtype == "float64" else tf.float32


class Recording:
    """A forward pass under a tape, in the graph being traced."""

    def __init__(self, network: Network, objective: Objective, batch: Batch, scale: tf.Tensor) -> None:
        self.sources = network.sources()
        with tf.GradientTape(watch_accessed_variables=False) as self._tape:
            self._tape.watch(self.sources)
            self.run: Run = network.run(batch.x, batch.seeds)
            total, *parts = objective(batch, self.run.prediction)
            for penalty in self.run.penalties:
                total += tf.cast(tf.reduce_sum(penalty), total.dtype)
        self.losses = [total, *parts]
        self._scale = scale
        self.finder = SiteFinder(leaves(batch), total)

    def backward(self, sites: Sequence[Site]) -> tuple[dict[Site, tf.Tensor | None], list[Any]]:
        """The gradients of the sites' outputs and of the variables. Those that nothing reads are never run."""
        total, outputs = self.losses[0], [site.op.outputs[0] for site in sites]
        seed = tf.fill(tf.shape(total), tf.cast(self._scale, total.dtype))
        at_sites, at_variables = self._tape.gradient(total, (outputs, self.sources), seed)
        return dict(zip(sites, each(tf.convert_to_tensor, at_sites), strict=True)), at_variables


def example_forms(recording: Recording, batch: Batch, ruled: Collection[int], *, sparse: bool) -> list[Form | None]:
    """For a recording of one example: rules for the variables numbered in `ruled`, plain gradients for the rest."""
    sites = {number: recording.finder.find(recording.sources[number]) for number in ruled}
    at_sites, at_variables = recording.backward([end for roots in sites.values() for end in ends(roots)])
    forms: list[Form | None] = []
    for number, (variable, gradient) in enumerate(zip(recording.sources, at_variables, strict=True)):
        dtype = wide(variable)
        if gradient is None:
            forms.append(None)
        elif number in sites:
            forms.append(rule_form(sites[number], dtype, at_sites))
        elif sparse and isinstance(gradient, tf.IndexedSlices):
            shared = gradient.indices.op not in downstream(leaves(batch), stop_at=SHAPE_ONLY)
            values = tf.reshape(tf.cast(gradient.values, dtype), [1, -1, *variable.shape[1:]])
            forms.append(Rows.of(gradient.indices[None], values, Table(tuple(variable.shape), shared)))
        else:
            forms.append(Dense.of(tf.reshape(tf.cast(tf.convert_to_tensor(gradient), dtype), [1, *variable.shape])))
    return forms


def rule_form(sites: Sequence[Site], dtype: tf.DType, gradients: dict[Site, tf.Tensor | None]) -> Form | None:
    """In a batch of one example, every tensor belongs to that example, wherever the batch axis has gone."""
    return form_of(
        sites, dtype, lambda site: each(lambda t: t[None], gradients[site]), lambda site, i: site.op.inputs[i][None]
    )


@dataclass(frozen=True)
class MappedPass:
    """Each example goes through the network alone, so that none can touch another's gradient."""

    vectorize: bool
    ruled: frozenset[int]
    sparse: bool
    """Whether all examples look up equally many rows, so that the rows can be stacked."""

    def build(self, network: Network, objective: Objective, spec: Batch) -> Pass:
        def one(example: Batch, scale: tf.Tensor) -> Passed:
            recording = Recording(network, objective, example, scale)
            forms = example_forms(recording, example, self.ruled, sparse=self.sparse)
            return Passed(forms, recording.run.prediction, recording.losses)

        traced, templates = _trace_pass(one, specs(spec, 1))

        def every(batch: Batch, scale: tf.Tensor) -> Passed:
            results = map_traced(lambda example: traced(example, scale), traced, batch, vectorize=self.vectorize)
            return _with_forms(results, templates)

        return _as_graph(every, spec)

    def build_forward(self, network: Network, spec: Batch) -> Callable[[Batch], Prediction]:
        one = trace(lambda example: network.run(example.x, example.seeds).prediction, specs(spec, 1))
        return trace(lambda batch: map_traced(one, one, batch, vectorize=self.vectorize), spec)


@dataclass(frozen=True)
class BatchedPass:
    """One ordinary backward pass, whose tensors the probe has shown to split into examples."""

    layouts: Layouts
    outline: tuple[Any, ...]

    def build(self, network: Network, objective: Objective, spec: Batch) -> Pass:
        def whole(batch: Batch, scale: tf.Tensor) -> Passed:
            recording = Recording(network, objective, batch, scale)
            sites = [recording.finder.find(source) for source in recording.sources]
            if outline(sites) != self.outline:
                raise RuntimeError("the network's graph differs from the one that was probed")
            gradients, _ = recording.backward([end for roots in sites for end in ends(roots)])
            operands = {site: site.operands() for site in numbered(sites)}
            forms = batch_forms(network, sites, gradients, operands, self.layouts, count(batch))
            return Passed(forms, recording.run.prediction, recording.losses)

        return _as_graph(whole, spec)

    def build_forward(self, network: Network, spec: Batch) -> Callable[[Batch], Prediction]:
        return trace(lambda batch: network.run(batch.x, batch.seeds).prediction, spec)


def outline(sites: Sequence[Sequence[Site]]) -> tuple[Any, ...]:
    return tuple((site.op.type, site.slot, site.op.outputs[0].shape) for site in numbered(sites))


def batch_forms(
    network: Network,
    sites: Sequence[Sequence[Site]],
    gradients: dict[Site, tf.Tensor | None],
    operands: dict[Site, dict[int, tf.Tensor]],
    layouts: Layouts,
    examples: int | tf.Tensor,
) -> list[Form | None]:
    numbers = {site: number for number, site in enumerate(numbered(sites))}

    def gradient(site: Site) -> tf.Tensor | None:
        return each(lambda tensor: layouts[numbers[site], OUTPUT].stack(tensor, examples), gradients[site])

    def operand(site: Site, slot: int) -> tf.Tensor:
        return stacked(operands[site][slot], layouts.get((numbers[site], slot)), examples)

    return [
        form_of(roots, wide(variable), gradient, operand)
        for roots, variable in zip(sites, network.variables, strict=True)
    ]


def _as_graph(function: Pass, spec: Batch) -> Pass:
    traced, templates = _trace_pass(function, spec)
    return lambda batch, scale: _with_forms(traced(batch, scale), templates)


def _trace_pass(function: Pass, spec: Batch) -> tuple[Any, list[Form | None]]:
    """Only tensors can leave a graph, so the rest of each form is kept aside as a template."""
    templates: list[Form | None] = []

    def as_tensors(batch: Batch, scale: tf.Tensor) -> Passed:
        passed = function(batch, scale)
        templates[:] = passed.forms
        tensors: list[Any] = [form and form.tensors for form in passed.forms]
        return passed._replace(forms=tensors)

    return trace(as_tensors, spec, tf.TensorSpec([], tf.float32)), templates


def _with_forms(results: Any, templates: list[Form | None]) -> Passed:
    pairs = zip(templates, results.forms, strict=True)
    return results._replace(forms=[template and replace(template, tensors=tensors) for template, tensors in pairs])
