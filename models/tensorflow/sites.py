"""Finds the ops that use a variable, and applies their rules."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import tensorflow as tf

from dsource.models.tensorflow.graphs import SHAPE_ONLY, downstream, is_random, upstream
from dsource.models.tensorflow.rules.forms import Cut, Form, Pieces, add_forms
from dsource.models.tensorflow.rules.rearranging import cuts_of
from dsource.models.tensorflow.rules.registry import REARRANGEMENTS, RULES, NoRule, Use

_NO_GRADIENT = SHAPE_ONLY | {"StopGradient"}
_HIDING_PLACES = {"While": "a loop, as in a recurrent layer", "If": "a branch", "PartitionedCall": "a nested function"}


@dataclass(frozen=True, eq=False)
class Site:
    """An op that takes a weight as its input number `slot`."""

    op: tf.Operation
    slot: int
    shared: tuple[bool, ...]
    """For each of the op's inputs, whether it is the same whatever the data."""
    onward: tuple["Site", ...] | None
    """Where the op's output is used, if that is a weight too. None at an end, where the weight meets the examples."""
    cut: Cut | None = None
    """The part of the weight that goes onward, if the op splits or slices it."""

    def operands(self) -> dict[int, tf.Tensor]:
        """Return the inputs that a rule may ask for, by slot."""
        if self.cut or self.op.type in REARRANGEMENTS:
            return {}
        return {slot: tensor for slot, tensor in enumerate(self.op.inputs) if slot != self.slot}


def all_sites(*roots_of_variables: Iterable[Site]) -> Iterator[Site]:
    """Yield the sites and all that they lead to, in an order that is the same for each trace."""
    for roots in roots_of_variables:
        for site in roots:
            yield site
            yield from all_sites(site.onward or ())


def ends(*roots_of_variables: Iterable[Site]) -> list[Site]:
    return [site for site in all_sites(*roots_of_variables) if site.onward is None]


class SiteFinder:
    """Finds sites in the graph being traced, which computes `loss` from `data`."""

    def __init__(self, data: Sequence[tf.Tensor], loss: tf.Tensor) -> None:
        self.graph = loss.graph
        self._live = upstream([loss], stop_at=_NO_GRADIENT)
        draws = [op.outputs[0] for op in self._live if is_random(op) and op.outputs]
        self._varying = downstream([*data, *draws], stop_at=SHAPE_ONLY)

    def find(self, variable: tf.Variable) -> tuple[Site, ...]:
        """Return the sites that read the variable. Raise NoRule unless every use of it has a rule."""
        return self._uses(self.graph.capture(variable.handle))

    def _uses(self, weight: tf.Tensor) -> tuple[Site, ...]:
        sites = []
        for op in sorted(set(weight.consumers()) & self._live, key=lambda op: op._id):
            if not all(tensor.dtype.is_integer or tensor.dtype.is_bool for tensor in op.outputs):
                for slot, tensor in enumerate(op.inputs):
                    if tensor is weight:
                        sites += self._cut_sites(op, slot) or [self._site(op, slot)]
        return tuple(sites)

    def _cut_sites(self, op: tf.Operation, slot: int) -> list[Site]:
        """Return a site for each part that the op cuts out of the weight, if the parts keep to the rules."""
        sites = []
        for cut, output in zip(cuts_of(op, slot) or (), op.outputs, strict=False):
            try:
                sites.append(Site(op, slot, (), self._uses(output), cut))
            except NoRule:
                if (op.type, slot) not in RULES:
                    raise
                return []
        return sites

    def _site(self, op: tf.Operation, slot: int) -> Site:
        shared = tuple(tensor.op not in self._varying for tensor in op.inputs)
        if op.type in REARRANGEMENTS:
            return Site(op, slot, shared, self._uses(op.outputs[0]))
        if (op.type, slot) not in RULES:
            for ending, place in _HIDING_PLACES.items():
                if op.type.endswith(ending):
                    raise NoRule(f"it is used inside {place}")
            raise NoRule(f"there is no rule for its use in {op.type}")
        if any(tensor.shape.rank is None for tensor in (*op.inputs, *op.outputs)):
            raise NoRule(f"its {op.type} has a tensor of unknown rank")
        if all(shared) and _stays_a_weight(op):
            try:
                return Site(op, slot, shared, self._uses(op.outputs[0]))
            except NoRule:
                pass  # The rule still holds here for an example alone.
        return Site(op, slot, shared, None)


def _stays_a_weight(op: tf.Operation) -> bool:
    """Return whether an output that ignores the data's values seems to ignore its batch size too. The probe checks."""
    if op.type in ("GatherV2", "ResourceGather"):
        indices = op.inputs[1].shape
        return indices.rank < 2 or indices[0] is not None
    return op.type in ("Slice", "StridedSlice") or op.outputs[0].shape.is_fully_defined()


def form_of(
    sites: Sequence[Site],
    dtype: tf.DType,
    gradient: Callable[[Site], tf.Tensor | None],
    operand: Callable[[Site, int], tf.Tensor],
) -> Form | None:
    """Apply the rules, given each end's output gradient and each site's operands, both stacked by example."""

    def form_at(site: Site) -> Form | None:
        if site.onward is None:
            output_gradient = gradient(site)
            if output_gradient is None:
                return None
        else:
            later = form_of(site.onward, dtype, gradient, operand)
            if later is None:
                return None
            if site.cut:
                return Pieces.of({site.cut: later})
            if site.op.type in REARRANGEMENTS:
                return REARRANGEMENTS[site.op.type](site.op, later)
            output_gradient = later.dense()

        def stacked_input(slot: int) -> tf.Tensor:
            tensor = operand(site, slot)
            return tf.cast(tensor, dtype) if tensor.dtype.is_floating else tensor

        use = Use(site.op, site.slot, tf.cast(output_gradient, dtype), stacked_input, site.shared)
        return RULES[site.op.type, site.slot](use)

    return add_forms([form for form in map(form_at, sites) if form is not None])
