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


class Tally(NamedTuple):
    """Metrics that take each chunk as it comes, so that a whole batch's outputs need not fit in memory."""

    start: Element
    add: Callable[[Element, Batch, Report, jax.Array], Element]
    """Returns the next state, given the last, a chunk, its report and how many of its rows count."""


class Groups(NamedTuple):
    members: Element
    """The rows of each group, padded to one length."""
    present: Element
    """Which entries of `members` are no padding."""
    of_rows: Element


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
        def dense(_: None, chunk: Batch, counted: jax.Array) -> tuple[None, list[jax.Array]]:
            pairs = zip(self._forms(values, chunk, jnp.float32(1))[0], self.network.variables, strict=True)
            return None, [form.dense().astype(variable.dtype) for form, variable in pairs]

        return self._in_chunks(dense, None, batch, row_count(batch))[1]

    def report(self, values: Values, batch: Batch) -> Report:
        def measure(_: None, chunk: Batch, counted: jax.Array) -> tuple[None, Report]:
            forms, outcome = self._forms(values, chunk, jnp.float32(1))
            return None, Report(jnp.sqrt(_squared_norms(forms, len(counted), at_least=False)), outcome)

        return self._in_chunks(measure, None, batch, row_count(batch))[1]

    def clipped_sum(
        self,
        values: Values,
        batch: Batch,
        examples: jax.Array,
        clipping: Clipping,
        scale: jax.Array,
        tally: Tally,
        groups: Groups | None = None,
    ) -> tuple[Sums, Element]:
        """Return the sum of the first `examples` rows' clipped gradients, and the tally's state after them.

        Any further rows are fillers. The sum is made of the very arrays whose norms are taken, so it keeps the bound
        whatever the backward pass did. `scale` is the loss scale; it is divided out again. A batch with `groups` must
        fit in one chunk.
        """

        def measured(forms: list[Form], counted: jax.Array) -> tuple[list[Form], jax.Array]:
            squares = _squared_norms(forms, len(counted), at_least=clipping.is_strict)
            if clipping.is_strict:
                counted &= jnp.isfinite(squares)
            # A weight of zero would not do: 0 × NaN would spread to the whole sum.
            return [form.zeroed(counted) for form in forms], jnp.sqrt(jnp.where(counted, squares, 0)) / scale

        def clip_and_sum(carry: tuple[Sums, Element], chunk: Batch, counted: jax.Array) -> tuple[Element, None]:
            forms, outcome = self._forms(values, chunk, scale)
            forms, norms = measured(forms, counted)
            weights = clipping.factors(norms)
            if groups is not None:
                sizes = jnp.maximum(groups.present.sum(1), 1).astype(norms.dtype)
                forms, norms = measured([form.pooled(*groups[:2]) for form in forms], groups.present[:, 0])
                norms, weights = (norms / sizes)[groups.of_rows], clipping.microbatch_factors(norms / sizes, sizes)
            totals = [total + form.weighted_sum(weights / scale) for total, form in zip(carry[0], forms, strict=True)]
            return (totals, tally.add(carry[1], chunk, Report(norms, outcome), counted.sum())), None

        return self._in_chunks(clip_and_sum, (self.zero_sums(), tally.start), batch, examples)[0]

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
        compute: Callable[[Element, Batch, jax.Array], tuple[Element, Element]],
        start: Element,
        batch: Batch,
        examples: jax.Array | int,
    ) -> tuple[Element, Element]:
        """Hand a state from chunk to chunk, and join the rows that `compute` gives. It is told which of them count."""
        rows = row_count(batch)
        chunks = math.ceil(rows / self.chunk_size(batch))
        if chunks <= 1:
            return compute(start, batch, jnp.arange(rows) < examples)

        def add_chunk(state: Element, chunk: tuple[Batch, jax.Array]) -> tuple[Element, Element]:
            return compute(state, chunk[0], chunk[1] < examples)

        def in_order(results: jax.Array) -> jax.Array:
            return results.swapaxes(0, 1).reshape(places.size, *results.shape[2:])[:rows]

        # The chunks take turns, so that each has rows from every device's share of the batch.
        places = jnp.arange(math.ceil(rows / chunks) * chunks).reshape(-1, chunks).T
        state, results = jax.lax.scan(add_chunk, start, (take_rows(batch, jnp.minimum(places, rows - 1)), places))
        return state, jax.tree.map(in_order, results)

    def chunk_size(self, batch: Batch) -> int:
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
