"""Gradients, norms and clipped sums for one network, loss and input signature."""

import math
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import tensorflow as tf

from dsource.models.engine import mixing
from dsource.models.engine.batches import Batch, count, each, leaves, specs, trace
from dsource.models.engine.chunks import Result, in_chunks, whole_or_in_pieces
from dsource.models.engine.clipping import (
    Clipping,
    Microbatches,
    Report,
    clip_and_sum,
    microbatch_by_microbatch,
    squared_norms,
)
from dsource.models.engine.confirm import Unconfirmed
from dsource.models.engine.facts import study
from dsource.models.engine.isolation import in_isolation
from dsource.models.engine.network import Network, Prediction, draw_seeds
from dsource.models.engine.objective import Objective, given_gradients
from dsource.models.engine.passes import MappedPass, Pass, Passed
from dsource.models.engine.planning import AnyPass, make_plan
from dsource.models.engine.sums import Sum
from dsource.models.rules.forms import Size, dims

SCALAR = tf.TensorSpec([], tf.float32)
GROUPS = Microbatches(tf.TensorSpec([None], tf.int32), *(tf.TensorSpec([None, None], t) for t in (tf.int32, tf.bool)))


class Engine:
    """Plans when it is made. Its methods add ops to the graph being traced, and take batches of any size."""

    def __init__(
        self,
        network: Network,
        objective: Objective,
        spec: Batch,
        sample_shapes: Any,
        *,
        method: str,
        memory_limit: int,
        python_loss: bool,
        jit_compile: bool = False,
    ) -> None:
        self.network, self.objective, self.memory_limit = network, objective, memory_limit
        self.python_loss, self.jit_compile = python_loss, jit_compile
        self._traces: dict[Hashable, Any] = {}
        in_isolation(lambda: self._plan(spec, sample_shapes, method))

    def _plan(self, spec: Batch, sample_shapes: Any, method: str) -> None:
        mixing.refuse_stateful(self.network.model)
        self.spec = spec._replace(seeds=tf.TensorSpec([None, 2], tf.int64))
        self.facts = study(self.network, self.objective, self.spec)
        mixing.refuse_batch_statistics(self.network.model, self.facts.data_updated_layers)
        if not self.facts.random:
            self.spec = spec

        def rehearse(backward: AnyPass) -> None:
            loss_is_compiled = self.jit_compile and not self.python_loss
            if loss_is_compiled and self.facts.loss_has_custom_gradient and not isinstance(backward, MappedPass):
                raise Unconfirmed("XLA cannot compile the loop that the loss's custom gradient needs")
            self._traces.clear()
            self._backward = backward
            self._pass(apart=self._loss_runs_apart(chunked=False))

        self.plan = make_plan(self.network, self.facts, method, self.spec, sample_shapes, rehearse)

    def seeded(self, batch: Batch) -> Batch:
        """The other methods take batches from here."""
        return batch._replace(seeds=draw_seeds(self.network.model, count(batch))) if self.facts.random else batch

    def gradients(self, batch: Batch) -> list[tf.Tensor]:
        def dense(passed: Passed) -> list[tf.Tensor]:
            zeros = (tf.zeros([count(passed.losses), *v.shape], v.dtype) for v in self.network.variables)
            return [z if f is None else tf.cast(f.dense(), z.dtype) for f, z in zip(passed.forms, zeros, strict=True)]

        return self._rows("gradients", dense, batch)

    def norms(self, batch: Batch) -> tf.Tensor:
        return self.report(batch).norms

    def report(self, batch: Batch) -> Report:
        """Each example's gradient norm, prediction and loss, from one draw."""

        def report(passed: Passed) -> Report:
            squares = squared_norms([form and form.cheapest() for form in passed.forms], count(passed.losses))
            return Report(tf.sqrt(squares), passed.prediction, passed.losses)

        return self._rows("report", report, batch)

    def clipped_sum(
        self, batch: Batch, clipping: Clipping, *, ids: tf.Tensor | None = None, scale: Any = 1.0, factor: Any = 1.0
    ) -> Result:
        """`factor` × the sum of clipped gradients, and a `Report`.

        Examples with the same entry in `ids` form a microbatch. `scale` is the loss scale; it is divided out again.
        """
        scale, factor, size = tf.cast(scale, tf.float32), tf.cast(factor, tf.float32), self._chunk_size(batch)
        groups = None if ids is None else Microbatches.of(ids)

        def summing(apart: bool, clipping: Clipping, grouped: bool) -> Any:
            def function(chunk: Batch, scale: tf.Tensor, factor: tf.Tensor, groups: Microbatches | None) -> Result:
                totals, report = clip_and_sum(self._pass(apart)(chunk, scale), clipping, scale, factor, groups)
                return Result([_cast(*pair) for pair in zip(totals, self.network.variables, strict=True)], report)

            return self._compiled((clipping, grouped), apart, function, SCALAR, SCALAR, GROUPS if grouped else None)

        def whole(batch: Batch, apart: bool) -> Result:
            return summing(apart, clipping, groups is not None)(batch, scale, factor, groups)

        def by_chunk(batch: Batch, apart: bool) -> Result:
            function = summing(apart, clipping, False)
            return in_chunks(
                lambda chunk: function(chunk, scale, factor, None), function.structured_outputs, batch, size
            )

        def by_microbatch(batch: Batch, apart: bool) -> Result:
            function = summing(apart, replace(clipping, norm=None), False)
            like, one = function.structured_outputs, tf.constant(1.0)

            def plain_sum(members: Batch) -> Result:
                return in_chunks(lambda chunk: function(chunk, scale, one, None), like, members, size)

            padded_ids = tf.pad(ids, [[0, count(batch) - tf.size(ids)]])
            return microbatch_by_microbatch(
                plain_sum, like, batch, padded_ids, clipping, factor, self.network.variables
            )

        fits = (count(batch) if groups is None else tf.size(groups.members)) <= size
        return self._bounded(batch, fits, whole, by_chunk if groups is None else by_microbatch, groups is not None)

    def _rows(self, name: str, reduce: Callable[[Passed], Any], batch: Batch) -> Any:
        size = self._chunk_size(batch)

        def function(apart: bool) -> Any:
            return self._compiled(name, apart, lambda b: Result([], reduce(self._pass(apart)(b, tf.constant(1.0)))))

        def by_chunk(batch: Batch, apart: bool) -> Result:
            return in_chunks(function(apart), function(apart).structured_outputs, batch, size)

        return self._bounded(batch, count(batch) <= size, lambda b, apart: function(apart)(b), by_chunk, False).rows

    def _bounded(
        self,
        batch: Batch,
        fits: bool | tf.Tensor,
        whole: Callable[[Batch, bool], Result],
        in_pieces: Callable[[Batch, bool], Result],
        regroups: bool,
    ) -> Result:
        def run(compute: Callable[[Batch, bool], Result], batch: Batch, chunked: bool) -> Result:
            if not self._loss_runs_apart(chunked=chunked, regroups=chunked and regroups):
                return compute(batch, False)
            losses, gradients = self._loss_and_gradients(batch, chunked)
            totals, rows = compute(Batch(batch.x, gradients, None, batch.seeds), True)
            if isinstance(rows, Report):
                rows = rows._replace(losses=[losses[0] + tf.cast(rows.losses[0], losses[0].dtype), *losses[1:]])
            return Result(totals, rows)

        if tf.is_tensor(fits) and isinstance(self._backward, MappedPass) and not regroups:
            fits = False  # Skipping the loop would gain little here, and doubles a graph that is slow to optimize.
        return whole_or_in_pieces(batch, fits, lambda: run(whole, batch, False), lambda b: run(in_pieces, b, True))

    def _loss_runs_apart(self, *, chunked: bool, regroups: bool = False) -> bool:
        """A Python loss gets a forward pass of its own, and so one call a batch, if the draws can be repeated."""
        if not self.python_loss or not self.facts.replayable or self.facts.writes_directly:
            return False
        if self.facts.loss_reads_weights or self.facts.calls_eager_python:
            return False  # The outputs' gradients would not tell the whole story, or could not be had for a batch.
        if isinstance(self._backward, MappedPass):
            return True
        # In a batched pass, an example's draws depend on its place in its chunk.
        return (chunked or self.jit_compile) and not (regroups and self.facts.random)

    def _loss_and_gradients(self, batch: Batch, chunked: bool) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        forward, size = self._forward(), self._chunk_size(batch)
        found = in_chunks(forward, forward.structured_outputs, batch, size) if chunked else forward(batch)
        prediction: Prediction = each(_widened, found.rows)
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(prediction.floats())
            losses = self.objective(batch, prediction)
        gradients = tape.gradient(losses[0], prediction.floats(), unconnected_gradients="zero")
        return losses, each(tf.convert_to_tensor, gradients)

    def _forward(self) -> Any:
        def make() -> Any:
            forward = self._backward.build_forward(self.network, self.spec)
            return trace(lambda batch: Result([], forward(batch)), self.spec, jit_compile=self.jit_compile)

        return self._cached("forward", make)

    def _spec(self, apart: bool) -> Batch:
        if not apart:
            return self.spec
        outputs = specs(self._forward().structured_outputs.rows.floats())
        return Batch(self.spec.x, [tf.TensorSpec(o.shape, _wide(o.dtype)) for o in outputs], None, self.spec.seeds)

    def _pass(self, apart: bool) -> Pass:
        objective = given_gradients if apart else self.objective
        return self._cached(("pass", apart), lambda: self._backward.build(self.network, objective, self._spec(apart)))

    def _compiled(self, key: Hashable, apart: bool, function: Callable[..., Result], *more: Any) -> Any:
        jit_compile = self.jit_compile and (apart or not self.python_loss)
        return self._cached((key, apart), lambda: trace(function, self._spec(apart), *more, jit_compile=jit_compile))

    def _cached(self, key: Hashable, make: Callable[[], Any]) -> Any:
        key = (key, *map(id, self.network.sources()[:1]))  # Each replica has variables, and so graphs, of its own.
        if key not in self._traces:
            self._traces[key] = make()
        return self._traces[key]

    def _chunk_size(self, batch: Batch) -> Size:
        # Activations and their gradients; the forms, and the copies made to square and to scale them.
        per_example = max(1, 2 * self.facts.activation_bytes + 2 * self.plan.gradient_bytes)
        if all(spec.shape[1:].is_fully_defined() for spec in leaves(self.spec.x)):
            return min(max(1, int(self.memory_limit // per_example)), 2**24)
        # Activations were counted with each open axis as 1.
        counted = sum(math.prod(size or 1 for size in spec.shape[1:]) for spec in leaves(self.spec.x))
        growth = tf.cast(sum(math.prod(dims(tensor)[1:]) for tensor in leaves(batch.x)), tf.float32) / counted
        examples = self.memory_limit / (2 * self.facts.activation_bytes * growth + 2 * self.plan.gradient_bytes)
        return tf.cast(tf.clip_by_value(examples, 1, 2**24), tf.int32)


def _wide(dtype: tf.DType) -> tf.DType:
    return tf.float32 if dtype in (tf.float16, tf.bfloat16) else dtype


def _widened(tensor: tf.Tensor) -> tf.Tensor:
    return tf.cast(tensor, _wide(tensor.dtype))


def _cast(total: Sum, variable: Any) -> Sum:
    return None if total is None else tf.cast(total, variable.dtype)
