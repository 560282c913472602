"""The two kinds of backward pass: one over the whole batch, or one for each example."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import tensorflow as tf

from dsource.models.tensorflow.batches import Batch, Size, dims, leaves, map_leaves, row_count, specs_of
from dsource.models.tensorflow.draws import secret_op_seeds
from dsource.models.tensorflow.graphs import SCALAR, SHAPE_ONLY, Traced, downstream, map_examples, trace
from dsource.models.tensorflow.network import Network, Objective, Prediction
from dsource.models.tensorflow.rows import prove_apart
from dsource.models.tensorflow.rules.forms import Dense, Form, Forms, tensors_of, with_tensors
from dsource.models.tensorflow.rules.gather import Rows, Table
from dsource.models.tensorflow.sites import Site, SiteFinder, all_sites, ends, form_of

Sites: TypeAlias = Sequence[Sequence[Site]]
"""For each variable, the sites that read it."""
SiteGradients: TypeAlias = dict[Site, tf.Tensor | None]
OUTPUT = -1


class PassResult(NamedTuple):
    forms: Forms
    """Still multiplied by the loss scale."""
    prediction: Prediction
    losses: list[tf.Tensor]


class TracedPass:
    """A pass as a graph. Only tensors can leave a graph, so the rest of each form is kept aside."""

    def __init__(self, function: Callable[[Batch, tf.Tensor], PassResult], spec: Batch) -> None:
        def as_tensors(batch: Batch, scale: tf.Tensor) -> PassResult:
            result = function(batch, scale)
            self._templates: Forms = result.forms
            return result._replace(forms=tensors_of(result.forms))

        self._traced = trace(as_tensors, spec, SCALAR)

    def __call__(self, batch: Batch, scale: tf.Tensor) -> PassResult:
        """Run on a batch of any size above zero, with the loss multiplied by `scale`."""
        return self._with_forms(self._traced(batch, scale))

    def on_each_example(self, batch: Batch, scale: tf.Tensor, *, vectorize: bool) -> PassResult:
        return self._with_forms(map_examples(self._traced, batch, scale, vectorize=vectorize))

    def _with_forms(self, result: PassResult) -> PassResult:
        return result._replace(forms=with_tensors(self._templates, result.forms))


class Recording:
    """A forward pass under a tape, in the graph being traced."""

    def __init__(self, network: Network, objective: Objective, batch: Batch, scale: tf.Tensor | float = 1.0) -> None:
        self.sources = [network.source(variable) for variable in network.variables]
        seeding = secret_op_seeds() if network.is_private else contextlib.nullcontext()
        with seeding, tf.GradientTape(watch_accessed_variables=False) as self._tape:
            self._tape.watch(self.sources)
            self.run = network.run(batch.x, batch.seeds)
            total, *parts = objective(batch, self.run.prediction)
            for penalty in self.run.penalties:
                total += tf.cast(tf.reduce_sum(penalty), total.dtype)
        self.losses = [total, *parts]
        self._scale = scale
        self.finder = SiteFinder(leaves(batch), total)

    def backward(self, *roots: Sequence[Site]) -> tuple[SiteGradients, list[tf.Tensor | tf.IndexedSlices | None]]:
        """Return the gradients at the sites' ends, and the variables'. Those that nothing reads are never run."""
        total, sites = self.losses[0], ends(*roots)
        seed = tf.fill(tf.shape(total), tf.cast(self._scale, total.dtype))
        outputs = [site.op.outputs[0] for site in sites]
        at_sites, at_variables = self._tape.gradient(total, (outputs, self.sources), seed)
        return dict(zip(sites, map_leaves(tf.convert_to_tensor, at_sites), strict=True)), at_variables


@dataclass(frozen=True)
class MappedPass:
    """Each example goes through the network alone, so that none can touch another's gradient."""

    vectorize: bool
    ruled: frozenset[int]
    """The numbers of the variables that get rules. The others get plain gradients."""
    sparse: bool
    """Whether all examples look up equally many rows, so that the rows can be stacked."""

    def build(self, network: Network, objective: Objective, spec: Batch) -> TracedPass:
        def run_one(example: Batch, scale: tf.Tensor) -> PassResult:
            recording = Recording(network, objective, example, scale)
            return PassResult(self._forms(recording, example), recording.run.prediction, recording.losses)

        one = TracedPass(run_one, specs_of(spec, 1))
        return TracedPass(lambda batch, scale: one.on_each_example(batch, scale, vectorize=self.vectorize), spec)

    def build_forward(self, network: Network, spec: Batch) -> Traced:
        one = trace(lambda example: network.run(example.x, example.seeds).prediction, specs_of(spec, 1))
        return trace(lambda batch: map_examples(one, batch, vectorize=self.vectorize), spec)

    def _forms(self, recording: Recording, example: Batch) -> Forms:
        sites = {number: recording.finder.find(recording.sources[number]) for number in self.ruled}
        at_sites, at_variables = recording.backward(*sites.values())
        forms: Forms = []
        for number, (variable, gradient) in enumerate(zip(recording.sources, at_variables, strict=True)):
            dtype, shape = _form_dtype(variable), tuple(variable.shape)
            if gradient is None:
                forms.append(None)
            elif number in sites:
                forms.append(one_example_form(variable, sites[number], at_sites))
            elif self.sparse and isinstance(gradient, tf.IndexedSlices):
                shared = gradient.indices.op not in downstream(leaves(example), stop_at=SHAPE_ONLY)
                values = tf.reshape(tf.cast(gradient.values, dtype), [1, -1, *shape[1:]])
                forms.append(Rows.of(gradient.indices[None], values, Table(shape, shared)))
            else:
                forms.append(Dense.of(tf.reshape(tf.cast(tf.convert_to_tensor(gradient), dtype), [1, *shape])))
        return forms


def one_example_form(variable: tf.Variable, sites: Sequence[Site], gradients: SiteGradients) -> Form | None:
    """Apply the rules in a batch of one, where every tensor is that example's, wherever the batch axis has gone."""

    def gradient(site: Site) -> tf.Tensor | None:
        return map_leaves(lambda tensor: tf.expand_dims(tensor, 0), gradients[site])

    return form_of(sites, _form_dtype(variable), gradient, lambda site, slot: tf.expand_dims(site.op.inputs[slot], 0))


@dataclass(frozen=True)
class Layout:
    """Where the examples lie in a tensor of a batched pass."""

    axis: int
    rows: int | None
    """Each example's share of that axis, if it is fixed."""
    interleaved: bool
    """Whether the examples take turns along the axis, as in a time-major fold, or each has its rows together."""
    always_one_row: bool = False

    def stack(self, tensor: tf.Tensor, examples: Size) -> tf.Tensor:
        """Return the tensor with a new first axis that counts the examples."""
        if self.always_one_row and self.axis == 0:
            return tf.expand_dims(tensor, 1)  # The usual case, in the fewest ops.
        sizes = tensor.shape.as_list()
        if not self.rows or None in sizes[: self.axis] + sizes[self.axis + 1 :]:
            sizes = dims(tensor)
        position = self.axis + self.interleaved
        sizes[self.axis] = self.rows or sizes[self.axis] // examples
        sizes.insert(position, examples)
        split = tf.reshape(tensor, sizes)  # Naming the count makes a tensor of any other size an error.
        if position == 0:
            return split
        return tf.transpose(split, [position, *(axis for axis in range(len(sizes)) if axis != position)])


@dataclass(frozen=True)
class BatchedPass:
    """One ordinary backward pass, through ops that are proved to keep examples apart."""

    layouts: Mapping[tuple[int, int], Layout]
    """By a site's number and the slot of an operand, or OUTPUT. Tensors that the examples share have none."""
    probed_outline: tuple[object, ...]

    def build(self, network: Network, objective: Objective, spec: Batch) -> TracedPass:
        def run(batch: Batch, scale: tf.Tensor) -> PassResult:
            recording = Recording(network, objective, batch, scale)
            prove_apart(leaves(recording.run.prediction), batch)
            sites = [recording.finder.find(source) for source in recording.sources]
            if outline(sites) != self.probed_outline:
                raise RuntimeError("the network's graph differs from the one that was probed")
            gradients, _ = recording.backward(*sites)
            operands = [site.operands() for site in all_sites(*sites)]
            forms = self.forms(network, sites, gradients, operands, row_count(batch))
            return PassResult(forms, recording.run.prediction, recording.losses)

        return TracedPass(run, spec)

    def build_forward(self, network: Network, spec: Batch) -> Traced:
        return trace(lambda batch: network.run(batch.x, batch.seeds).prediction, spec)

    def forms(
        self, network: Network, sites: Sites, gradients: SiteGradients, operands: list[dict[int, tf.Tensor]], size: Size
    ) -> Forms:
        """Split the tensors of a batch of `size` into examples, and apply the rules. `operands` go by site number."""
        numbers = {site: number for number, site in enumerate(all_sites(*sites))}

        def gradient(site: Site) -> tf.Tensor | None:
            return map_leaves(lambda tensor: self.layouts[numbers[site], OUTPUT].stack(tensor, size), gradients[site])

        def operand(site: Site, slot: int) -> tf.Tensor:
            tensor, layout = operands[numbers[site]][slot], self.layouts.get((numbers[site], slot))
            if layout is None:
                return tf.broadcast_to(tensor, [size, *dims(tensor)])
            return layout.stack(tensor, size)

        pairs = zip(sites, network.variables, strict=True)
        return [form_of(roots, _form_dtype(variable), gradient, operand) for roots, variable in pairs]


def outline(sites: Sites) -> tuple[object, ...]:
    return tuple((site.op.type, site.slot, site.op.outputs[0].shape) for site in all_sites(*sites))


def _form_dtype(variable: tf.Variable) -> tf.DType:
    """Return at least float32, since squares of 16-bit floats would overflow."""
    return tf.float64 if variable.dtype == "float64" else tf.float32
