"""Gradients, norms and clipped sums for one network and loss."""

import functools
import math
from collections.abc import Callable, Hashable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from dsource.keras_compat import check_seed_states
from dsource.models.jax import probe
from dsource.models.jax.batches import Batch, row_count, signature_of, take_rows
from dsource.models.jax.forms import Form
from dsource.models.jax.network import Network, Outcome, Values
from dsource.models.jax.plan import Plan
from dsource.models.step import independence
from dsource.models.step.clipping import Clipping
from dsource.nest import Element

Sums: TypeAlias = list[jax.Array]
"""One for each variable that is differentiated."""
# On a CPU, chunks that are larger than this only miss the cache more often.
_CPU_CHUNK_BYTES = 2**26


class Report(NamedTuple):
    """A row per example."""

    norms: jax.Array
    """Before clipping."""
    outcome: Outcome


class Engine:
    """`plan` reads a batch's shapes. The other methods are to be traced, on batches that have been planned for."""

    def __init__(self, network: Network, *, method: str, memory_limit: int) -> None:
        independence.refuse_stateful(network.model)
        check_seed_states(network.model)
        self.network, self._method, self._memory_limit = network, method, memory_limit
        self._plans: dict[Hashable, Plan] = {}

    def plan(self, batch: Batch) -> Plan:
        key = signature_of(batch)
        if key not in self._plans:
            plan = Plan(self.network, batch, self._method)
            independence.refuse_batch_statistics(self.network.model, plan.data_updated_layers)
            # Inside a caller's own trace there is nothing to run the probe on.
            if not self._plans and not probe.is_traced((self.network.values(), batch)):
                probe.refuse_mixing(self.network, batch, is_penalized=plan.is_penalized)
            self._plans[key] = plan
        return self._plans[key]

    def gradients(self, values: Values, batch: Batch) -> list[jax.Array]:
        def dense(chunk: Batch, counted: jax.Array) -> tuple[Sums, list[jax.Array]]:
            forms, _ = self._forms(values, chunk, jnp.float32(1))
            pairs = zip(forms, self.network.variables, strict=True)
            return [], [form.dense().astype(variable.dtype) for form, variable in pairs]

        return self._in_chunks(dense, [], batch, row_count(batch))[1]

    def report(self, values: Values, batch: Batch) -> Report:
        def measure(chunk: Batch, counted: jax.Array) -> tuple[Sums, Report]:
            forms, outcome = self._forms(values, chunk, jnp.float32(1))
            return [], Report(jnp.sqrt(_squared_norms(forms, len(counted), at_least=False)), outcome)

        return self._in_chunks(measure, [], batch, row_count(batch))[1]

    def clipped_sum(
        self, values: Values, batch: Batch, examples: jax.Array | int, clipping: Clipping, scale: jax.Array
    ) -> tuple[Sums, Report]:
        """Return the sum of the first `examples` rows' clipped gradients. Any further rows are fillers.

        The sum is made of the very arrays whose norms are taken, so it keeps the bound whatever the backward pass did.
        `scale` is the loss scale; it is divided out again.
        """

        def clip_and_sum(chunk: Batch, counted: jax.Array) -> tuple[Sums, Report]:
            forms, outcome = self._forms(values, chunk, scale)
            squares = _squared_norms(forms, len(counted), at_least=clipping.is_strict)
            if clipping.is_strict:
                counted &= jnp.isfinite(squares)
            norms = jnp.sqrt(jnp.where(counted, squares, 0)) / scale
            weights = clipping.factors(norms) / scale
            # A weight of zero would not do: 0 × NaN would spread to the whole sum.
            return [form.zeroed(counted).weighted_sum(weights) for form in forms], Report(norms, outcome)

        return self._in_chunks(clip_and_sum, self.zero_sums(), batch, examples)

    def zero_sums(self) -> Sums:
        variables = self.network.variables
        return [jnp.zeros(variable.shape, jnp.promote_types(variable.dtype, jnp.float32)) for variable in variables]

    def _forms(self, values: Values, batch: Batch, scale: jax.Array) -> tuple[list[Form], Outcome]:
        if batch.seeds is None:
            batch = batch._replace(seeds=jnp.zeros((row_count(batch), 2), jnp.uint32))
        plan = self.plan(batch)
        if plan.needs_loop:  # Its chunks hold one example each.
            return plan.on_one_example(values, batch, scale)
        each_alone = jax.tree.map(lambda array: array[:, None], batch)
        results = jax.vmap(plan.on_one_example, (None, 0, None))(values, each_alone, scale)
        return jax.tree.map(lambda array: array[:, 0], results)

    def _in_chunks(
        self,
        compute: Callable[[Batch, jax.Array], tuple[Sums, Element]],
        zeros: Sums,
        batch: Batch,
        examples: jax.Array | int,
    ) -> tuple[Sums, Element]:
        """Add up the sums, and join the rows, that `compute` gives for a chunk and for which of its rows count."""
        rows = row_count(batch)
        chunks = math.ceil(rows / self._chunk_size(batch))
        if chunks <= 1:
            return compute(batch, jnp.arange(rows) < examples)

        def add_chunk(totals: Sums, chunk: tuple[Batch, jax.Array]) -> tuple[Sums, Element]:
            sums, results = compute(chunk[0], chunk[1] < examples)
            return jax.tree.map(jnp.add, totals, sums), results

        def in_order(results: jax.Array) -> jax.Array:
            return results.swapaxes(0, 1).reshape(places.size, *results.shape[2:])[:rows]

        # The chunks take turns, so that each has rows from every device's share of the batch.
        places = jnp.arange(math.ceil(rows / chunks) * chunks).reshape(-1, chunks).T
        totals, results = jax.lax.scan(add_chunk, zeros, (take_rows(batch, jnp.minimum(places, rows - 1)), places))
        return totals, jax.tree.map(in_order, results)

    def _chunk_size(self, batch: Batch) -> int:
        if self.plan(batch).needs_loop:
            return 1
        limit = self._memory_limit
        if jax.default_backend() == "cpu":
            # Each chunk is added to the sums, which must stay a small part of its work.
            sums_bytes = 4 * sum(math.prod(variable.shape) for variable in self.network.variables)
            limit = min(limit, max(_CPU_CHUNK_BYTES, 16 * sums_bytes))
        return max(1, int(limit // max(1, self.plan(batch).example_bytes)))


def _squared_norms(forms: list[Form], examples: int, *, at_least: bool) -> jax.Array:
    parts = [form.squared_norms(at_least=at_least) for form in forms]
    return functools.reduce(jnp.add, parts, jnp.zeros(examples, jnp.float32))
