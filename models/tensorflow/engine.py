"""Gradients, norms and clipped sums for one network, loss and input signature."""

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from typing import TypeAlias, TypeVar

import tensorflow as tf

from dsource.keras_compat import CompiledLoss, check_seed_states
from dsource.models.methods import MEMORY_LIMIT
from dsource.models.step import batch_losses, independence
from dsource.models.step.clipping import Clipping
from dsource.models.tensorflow import batches
from dsource.models.tensorflow.batches import Batch, Size, leaves, map_leaves, row_count
from dsource.models.tensorflow.chunks import Observed, Result, cond, dense_sum, in_chunks, in_groups, whole_or_in_pieces
from dsource.models.tensorflow.clipping import (
    Microbatches,
    Report,
    clip_and_sum,
    clip_in_turn,
    pieces_of_whole_groups,
    squared_norms,
)
from dsource.models.tensorflow.graphs import SCALAR, Traced, in_isolation, trace
from dsource.models.tensorflow.network import Network, Prediction, given_gradients, keras_objective
from dsource.models.tensorflow.passes import MappedPass, PassResult, TracedPass
from dsource.models.tensorflow.planning import Pass, Progress, describe_failure, make_plan, plan_with_rewrites
from dsource.models.tensorflow.precision import full_float32
from dsource.models.tensorflow.probe import Probe, make_probes
from dsource.models.tensorflow.rewrites.layers import needs_batch_rewrites
from dsource.models.tensorflow.rows import Unproved
from dsource.models.tensorflow.rules.forms import cheapest
from dsource.models.tensorflow.traits import read_traits
from dsource.nest import Element, Specs

_MICROBATCHES_SPEC = Microbatches(
    tf.TensorSpec([None], tf.int32), tf.TensorSpec([None, None], tf.int32), tf.TensorSpec([None, None], tf.bool)
)
_LARGEST_CHUNK = 2**24
Scale: TypeAlias = tf.Tensor | float
_Graph = TypeVar("_Graph", Traced, TracedPass)


class Engine:
    """Plans when it is made. Its methods add ops to the graph being traced, and take `seeded` batches of any size.

    Where `loss_first` is true, a Python loss has already run on the whole batch, and `y` holds the outputs' gradients.
    """

    def __init__(
        self,
        network: Network,
        loss: CompiledLoss,
        spec: Batch,
        sample: Batch,
        *,
        method: str = "auto",
        memory_limit: int = MEMORY_LIMIT,
        jit_compile: bool = False,
    ) -> None:
        self.network, self._memory_limit, self._jit_compile = network, memory_limit, jit_compile
        self._loss, self._objective = loss, keras_objective(loss)
        self._has_python_loss = independence.runs_in_python(loss.loss)
        self._graphs: dict[Hashable, Traced] = {}
        with full_float32(), Progress(network) as self._progress:
            in_isolation(lambda: self._plan(spec, batches.specs_of(sample.x), method))

    def _plan(self, spec: Batch, sample_x: Element, method: str) -> None:
        independence.refuse_stateful(self.network.model)
        check_seed_states(self.network.model)
        as_written, setback = self.network, None
        if method in ("auto", "rules") and needs_batch_rewrites(as_written.model, spec.x):
            try:
                probes = self._study(replace(as_written, for_batch=True), spec, sample_x)
                self.plan = plan_with_rewrites(self.network, self.traits, probes, self._adopt)
                return
            except batch_losses.BatchLossError:
                raise
            except Exception as error:  # The network as it is written raises real faults again.
                setback = describe_failure(error)
        probes = self._study(as_written, spec, sample_x)
        self.plan = make_plan(self.network, self.traits, method, probes, self._adopt, setback)

    def _study(self, network: Network, spec: Batch, sample_x: Element) -> Iterator[Probe]:
        """Take on the network and read its traits. Return its probes."""
        self.network = network
        self._progress.begin("reading the graph")
        self.spec = spec._replace(seeds=tf.TensorSpec([None, 2], tf.int64))
        self.traits = read_traits(self.network, self._objective, self.spec)
        independence.refuse_batch_statistics(self.network.model, self.traits.data_updated_layers)
        if self.traits.has_loop:
            self._jit_compile = False  # XLA cannot size a recurrent layer's gradient inside the loop over examples.
        if not self.traits.random:
            self.spec = spec
        self._progress.begin("checking on made-up examples")
        return map(self._refuse_batch_losses, make_probes(self.network, self.spec, sample_x))

    def _refuse_batch_losses(self, probe: Probe) -> Probe:
        """Return the probe, unless it shows that a term of the loss needs the batch."""
        x, other_x, seeds = probe.batch.x, probe.other_x, probe.batch.seeds
        outputs = (prediction.values for prediction in probe.predictions)
        batch_losses.refuse_batch_losses(self._loss, self.spec.y, *outputs)
        if self.traits.penalized:
            network = replace(probe.network, for_batch=False)
            batch_losses.refuse_batch_penalties(
                trace(lambda x: network.run(x, seeds).penalties, probe.spec.x), x, other_x
            )
        return probe

    def _adopt(self, backward: Pass) -> None:
        """Take on a pass, and trace it with the real loss, which the probe leaves out."""
        loss_is_compiled = self._jit_compile and not self._has_python_loss
        if loss_is_compiled and self.traits.loss_has_custom_gradient and not isinstance(backward, MappedPass):
            raise Unproved("XLA cannot compile the loop that the loss's custom gradient needs")
        self._progress.begin("tracing the pass")
        self._graphs.clear()
        self._backward = backward
        self._pass(self._runs_loss_first(chunked=False))

    def seeded(self, batch: Batch, draw_seeds: Callable[[Size], tf.Tensor] | None = None) -> Batch:
        """Return the batch with a seed for each example, if the network draws random numbers."""
        if not self.traits.random:
            return batch
        return batch._replace(seeds=(draw_seeds or self.network.draw_seeds)(row_count(batch)))

    def gradients(self, batch: Batch) -> list[tf.Tensor]:
        def dense(result: PassResult) -> list[tf.Tensor]:
            gradients = []
            for form, variable in zip(result.forms, self.network.variables, strict=True):
                if form is None:
                    gradients.append(tf.zeros([row_count(result.losses), *variable.shape], variable.dtype))
                else:
                    gradients.append(tf.cast(form.dense(), variable.dtype))
            return gradients

        return self._rows("gradients", dense, batch)

    def norms(self, batch: Batch) -> tf.Tensor:
        def norms(result: PassResult) -> tf.Tensor:
            return tf.sqrt(squared_norms(cheapest(result.forms), row_count(result.losses)))

        return self._rows("norms", norms, batch)

    def clipped_sum(
        self,
        batch: Batch,
        clipping: Clipping,
        ids: tf.Tensor | None = None,
        scale: Scale = 1.0,
        factor: Scale = 1.0,
        *,
        at_most: int | None = None,
        measure: Callable[[Batch, Prediction], object] | None = None,
    ) -> Result:
        """Return `factor` × the sum of clipped gradients, and a `Report`.

        Examples with the same entry in `ids` form a microbatch. `scale` is the loss scale; it is divided out again.
        `at_most` promises a batch that is neither empty nor larger, which spares the graph a branch on its size.
        `measure` gets each chunk's examples and outputs. The report then has none, so they need not all fit in memory.
        """
        scale, factor, size = tf.cast(scale, tf.float32), tf.cast(factor, tf.float32), self._chunk_size(batch)
        groups = map_leaves(Microbatches.of, ids)

        def measured(chunk: Batch, result: Result) -> Result:
            assert measure
            rows = chunk._replace(counted=None), result.rows.prediction
            if chunk.counted is not None:  # Fillers come last.
                rows = batches.slice_rows(rows, 0, tf.math.count_nonzero(chunk.counted, dtype=tf.int32))
            measure(*rows)
            return _without_prediction(result)

        def summing(clipping: Clipping, loss_first: bool, *, grouped: bool = False) -> Traced | Observed:
            traced = self._summing(clipping, loss_first, batch, grouped=grouped)
            if measure is None or loss_first:  # Such a pass has no labels, and the loss has had all outputs anyway.
                return traced
            return Observed(traced, measured, _without_prediction(traced.structured_outputs))

        def whole(batch: Batch, loss_first: bool) -> Result:
            return summing(clipping, loss_first, grouped=groups is not None)(batch, scale, factor, groups)

        def by_chunk(batch: Batch, loss_first: bool) -> Result:
            return in_chunks(summing(clipping, loss_first), size, batch, scale, factor, None)

        def by_microbatch(batch: Batch, loss_first: bool) -> Result:
            unclipped = summing(replace(clipping, norm=None), loss_first)
            like = unclipped.structured_outputs
            batch_ids = tf.pad(ids, [[0, row_count(batch) - tf.size(ids)]])  # For the blank in place of an empty batch.

            def in_turn(rows: Batch, own_ids: tf.Tensor) -> Result:
                def plain_sum(members: Batch) -> Result:
                    return in_chunks(unclipped, size, members, scale, tf.constant(1.0), None)

                return clip_in_turn(plain_sum, like, rows, own_ids, clipping, factor, self.network.variables)

            def of_piece(piece: Batch) -> Result:
                rows, pooling = piece._replace(groups=None), summing(clipping, loss_first, grouped=True)
                return cond(
                    row_count(rows) <= size,
                    lambda: pooling(rows, scale, factor, Microbatches.of(piece.groups)),
                    lambda: in_turn(rows, piece.groups),
                )

            if batch.sizes is not None or not clipping.is_strict:
                return in_turn(batch, batch_ids)
            return in_groups(of_piece, batch._replace(groups=batch_ids), pieces_of_whole_groups(batch_ids, size), like)

        after_loss = measured if measure else None
        if groups is None and at_most and batch.sizes is None and not tf.is_tensor(size):
            return self._within_memory(batch, at_most <= size, whole, by_chunk, after_loss, may_be_empty=False)
        if groups is None:
            return self._within_memory(batch, row_count(batch) <= size, whole, by_chunk, after_loss)
        fits = tf.size(groups.members) <= size
        return self._within_memory(batch, fits, whole, by_microbatch, after_loss, regroups=True)

    def _summing(self, clipping: Clipping, loss_first: bool, batch: Batch, *, grouped: bool = False) -> Traced:
        def clipped_sum(chunk: Batch, scale: tf.Tensor, factor: tf.Tensor, groups: Microbatches | None) -> Result:
            result = self._pass(loss_first)(chunk._replace(counted=None), scale)
            if chunk.counted is not None:
                # A sample weight of zero would not do: a custom gradient can turn zero into anything.
                factor *= tf.cast(chunk.counted, factor.dtype)
            totals, report = clip_and_sum(result, clipping, scale, factor, groups)
            totals = map_leaves(lambda total, variable: tf.cast(total, variable.dtype), totals, self.network.variables)
            if clipping.is_strict and (grouped or clipping.norm is None):  # As `clip_in_turn` measures them.
                totals = map_leaves(dense_sum, totals, self.network.variables)
            return Result(totals, report)

        groups_spec = _MICROBATCHES_SPEC if grouped else None
        spec = self._spec(loss_first)._replace(counted=batches.specs_of(batch.counted))
        key = clipping, grouped, batch.counted is None
        return self._compiled(key, loss_first, clipped_sum, spec, SCALAR, SCALAR, groups_spec)

    def _rows(self, name: str, rows_of: Callable[[PassResult], Element], batch: Batch) -> Element:
        size = self._chunk_size(batch)

        def graph(loss_first: bool) -> Traced:
            def rows(chunk: Batch) -> Result:
                return Result([], rows_of(self._pass(loss_first)(chunk, tf.constant(1.0))))

            return self._compiled(name, loss_first, rows, self._spec(loss_first))

        return self._within_memory(
            batch,
            row_count(batch) <= size,
            lambda batch, loss_first: graph(loss_first)(batch),
            lambda batch, loss_first: in_chunks(graph(loss_first), size, batch),
        ).rows

    def _within_memory(
        self,
        batch: Batch,
        fits: bool | tf.Tensor,
        whole: Callable[[Batch, bool], Result],
        in_pieces: Callable[[Batch, bool], Result],
        after_loss: Callable[[Batch, Result], Result] | None = None,
        *,
        regroups: bool = False,
        may_be_empty: bool = True,
    ) -> Result:
        """Call one of the two functions with a batch and `loss_first`. With `regroups`, pieces are microbatches.

        `after_loss` gets the batch and the result of a pass whose loss ran first.
        """

        def run(compute: Callable[[Batch, bool], Result], batch: Batch, chunked: bool) -> Result:
            is_padded = batch.sizes is not None  # A loss that runs first would see the padding.
            if is_padded or not self._runs_loss_first(chunked=chunked, regroups=chunked and regroups):
                return compute(batch, False)
            losses, gradients = self._losses_and_output_gradients(batch._replace(counted=None), chunked)
            totals, rows = compute(batch._replace(y=gradients, weight=None), True)
            if isinstance(rows, Report):
                penalties = tf.cast(rows.losses[0], losses[0].dtype)
                rows = rows._replace(losses=[losses[0] + penalties, *losses[1:]])
            return after_loss(batch, Result(totals, rows)) if after_loss else Result(totals, rows)

        if batch.sizes is not None:
            fits = False
        if not may_be_empty and fits:
            return run(whole, batch, False)
        is_large = isinstance(self._backward, MappedPass) or self.network.is_large
        if tf.is_tensor(fits) and is_large and not regroups:
            fits = False  # Skipping the loop would gain little here, and doubles a graph that is slow to optimize.
        return whole_or_in_pieces(batch, fits, lambda: run(whole, batch, False), lambda b: run(in_pieces, b, True))

    def _runs_loss_first(self, *, chunked: bool, regroups: bool = False) -> bool:
        """Return whether a Python loss gets a forward pass of its own, and so one call a batch."""
        if not self._has_python_loss or not self.traits.replayable or self.traits.writes_directly:
            return False
        if self.traits.loss_reads_weights or self.traits.calls_eager_python:
            return False  # The outputs' gradients would not tell the whole story, or could not be had for a batch.
        if isinstance(self._backward, MappedPass):
            return True
        # In a batched pass, an example's draws depend on its place in its chunk.
        return (chunked or self._jit_compile) and not (regroups and self.traits.random)

    def _losses_and_output_gradients(self, batch: Batch, chunked: bool) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        forward = self._forward()
        result = in_chunks(forward, self._chunk_size(batch), batch) if chunked else forward(batch)
        prediction = map_leaves(lambda tensor: tf.cast(tensor, _at_least_32_bits(tensor.dtype)), result.rows)
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(prediction.floats())
            losses = self._objective(batch, prediction)
        gradients = tape.gradient(losses[0], prediction.floats(), unconnected_gradients="zero")
        return losses, map_leaves(tf.convert_to_tensor, gradients)

    def _forward(self) -> Traced:
        def make() -> Traced:
            forward = self._backward.build_forward(self.network, self.spec)
            return trace(lambda batch: Result([], forward(batch)), self.spec, jit_compile=self._jit_compile)

        return self._cached("forward", make)

    def _spec(self, loss_first: bool) -> Batch:
        if not loss_first:
            return self.spec
        outputs = self._forward().structured_outputs.rows.floats()
        gradients = [tf.TensorSpec([None, *output.shape[1:]], _at_least_32_bits(output.dtype)) for output in outputs]
        return Batch(self.spec.x, gradients, None, self.spec.seeds)

    def _pass(self, loss_first: bool) -> TracedPass:
        objective = given_gradients if loss_first else self._objective
        key = "pass", loss_first
        return self._cached(key, lambda: self._backward.build(self.network, objective, self._spec(loss_first)))

    def _compiled(self, key: Hashable, loss_first: bool, function: Callable[..., Result], *specs: Specs) -> Traced:
        xla = self._jit_compile and (loss_first or not self._has_python_loss)
        return self._cached((key, loss_first), lambda: trace(function, *specs, jit_compile=xla))

    def _cached(self, key: Hashable, make: Callable[[], _Graph]) -> _Graph:
        # Each replica has variables, and so graphs, of its own.
        key = (key, *(id(self.network.source(variable)) for variable in self.network.variables[:1]))
        if key not in self._graphs:
            self._graphs[key] = make()
        return self._graphs[key]

    def _chunk_size(self, batch: Batch) -> Size:
        # Twice each: activations and their gradients; the forms, and the copies made to square and to scale them.
        activations, forms = 2 * self.traits.activation_bytes, 2 * self.plan.gradient_bytes
        if batches.has_fixed_examples(self.spec.x):
            return min(max(1, int(self._memory_limit // max(1, activations + forms))), _LARGEST_CHUNK)
        # Activations were counted with each open axis as 1.
        counted = sum(math.prod(size or 1 for size in spec.shape[1:]) for spec in leaves(self.spec.x))
        actual = sum(math.prod(batches.dims(tensor)[1:]) for tensor in leaves(batch.x))
        examples = self._memory_limit / (activations * (tf.cast(actual, tf.float32) / counted) + forms)
        return tf.cast(tf.clip_by_value(examples, 1, _LARGEST_CHUNK), tf.int32)


def _without_prediction(result: Result) -> Result:
    return result._replace(rows=result.rows._replace(prediction=None))


def _at_least_32_bits(dtype: tf.DType) -> tf.DType:
    return tf.float32 if dtype in (tf.float16, tf.bfloat16) else dtype
