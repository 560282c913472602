"""Finds the ops that use a variable, and applies their rules."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import tensorflow as tf

from dsource.models.engine.graphs import SHAPE_ONLY, downstream, is_random, upstream
from dsource.models.rules.forms import Form, Size, add_forms, dims
from dsource.models.rules.registry import RULES, VIEWS, NoRule, Use

NO_GRADIENT = SHAPE_ONLY | {"StopGradient"}
HIDDEN = {"While": "a loop, as in a recurrent layer", "If": "a branch", "PartitionedCall": "a nested function"}


@dataclass(frozen=True, eq=False)
class Site:
    op: tf.Operation
    slot: int
    shared: tuple[bool, ...]
    """For each of the op's inputs, whether it is the same whatever the data."""
    onward: tuple["Site", ...] | None
    """Where the op's output is used, if that is a weight too. None where the weight has met the examples."""

    def walk(self) -> Iterator["Site"]:
        yield self
        for site in self.onward or ():
            yield from site.walk()

    def operands(self) -> dict[int, tf.Tensor]:
        """The inputs that a rule may ask for."""
        if self.onward is not None and self.op.type in VIEWS:
            return {}
        return {slot: tensor for slot, tensor in enumerate(self.op.inputs) if slot != self.slot}


def ends(sites: Sequence[Site]) -> list[Site]:
    return [site for root in sites for site in root.walk() if site.onward is None]


class SiteFinder:
    """For the graph being traced, which computes `loss` from `data`."""

    def __init__(self, data: Sequence[tf.Tensor], loss: tf.Tensor) -> None:
        self.graph = loss.graph
        self.live = upstream([loss], stop_at=NO_GRADIENT)
        draws = [op.outputs[0] for op in self.live if is_random(op) and op.outputs]
        self.varying = downstream([*data, *draws], stop_at=SHAPE_ONLY)

    def find(self, variable: tf.Variable) -> tuple[Site, ...]:
        """Raises NoRule unless every use of the variable has a rule."""
        return self._uses(self.graph.capture(variable.handle))

    def _uses(self, weight: tf.Tensor) -> tuple[Site, ...]:
        users = (op for op in dict.fromkeys(weight.consumers()) if op in self.live and _carries_gradient(op))
        ordered = sorted(users, key=lambda op: op._id)
        return tuple(
            self._site(op, slot) for op in ordered for slot, tensor in enumerate(op.inputs) if tensor is weight
        )

    def _site(self, op: tf.Operation, slot: int) -> Site:
        shared = tuple(tensor.op not in self.varying for tensor in op.inputs)
        if op.type in VIEWS:
            return Site(op, slot, shared, self._uses(op.outputs[0]))
        if (op.type, slot) not in RULES:
            hidden = next((place for ending, place in HIDDEN.items() if op.type.endswith(ending)), None)
            raise NoRule(f"it is used inside {hidden}" if hidden else f"there is no rule for its use in {op.type}")
        if any(tensor.shape.rank is None for tensor in (*op.inputs, *op.outputs)):
            raise NoRule(f"its {op.type} has a tensor of unknown rank")
        if all(shared) and _stays_a_weight(op):
            try:
                return Site(op, slot, shared, self._uses(op.outputs[0]))
            except NoRule:
                pass  # The rule still holds here for an example alone.
        return Site(op, slot, shared, None)


def _carries_gradient(op: tf.Operation) -> bool:
    return not all(tensor.dtype.is_integer or tensor.dtype.is_bool for tensor in op.outputs)


def _stays_a_weight(op: tf.Operation) -> bool:
    """Whether an output that ignores the data's values also seems to ignore its batch size. The probe checks."""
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
    """Applies the rules, given each end's output gradient and each site's operands, both stacked by example."""

    def at(site: Site) -> Form | None:
        if site.onward is None:
            output_gradient = gradient(site)
        elif (later := form_of(site.onward, dtype, gradient, operand)) is None:
            return None
        elif site.op.type in VIEWS:
            return VIEWS[site.op.type](site.op, later)
        else:
            output_gradient = later.dense()
        if output_gradient is None:
            return None

        def stacked_input(slot: int) -> tf.Tensor:
            tensor = operand(site, slot)
            return tf.cast(tensor, dtype) if tensor.dtype.is_floating else tensor

        use = Use(site.op, site.slot, tf.cast(output_gradient, dtype), stacked_input, site.shared.__getitem__)
        return RULES[site.op.type, site.slot](use)

    forms = [form for form in map(at, sites) if form is not None]
    return add_forms(forms) if forms else None


def repeated(tensor: tf.Tensor, examples: Size) -> tf.Tensor:
    """A tensor that all examples share, stacked."""
    return tf.broadcast_to(tensor, [examples, *dims(tensor)])
