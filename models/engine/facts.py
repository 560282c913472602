"""What the graph of one example's pass says about a network, before anything is run."""

import math
from dataclasses import dataclass

import keras
import tensorflow as tf

from dsource.errors import DsourceError
from dsource.models.engine.batches import Batch, leaves, specs, trace
from dsource.models.engine.graphs import (
    CUSTOM_GRADIENT,
    EAGER_PYTHON,
    SHAPE_ONLY,
    called_graphs,
    contains,
    downstream,
    is_random,
    upstream,
    with_nested,
)
from dsource.models.engine.network import Network
from dsource.models.engine.objective import Objective
from dsource.models.engine.passes import Recording, rule_form, wide
from dsource.models.engine.sites import Site, ends
from dsource.models.rules.registry import NoRule

# A probe can miss what these do on other data.
SIZED_BY_DATA = (
    *("Where", "Unique", "UniqueV2", "UniqueWithCounts", "DynamicPartition", "RaggedRange"),
    *("StringSplit", "StringSplitV2", "StringNGrams", "UnicodeDecode", "UnicodeDecodeWithOffsets"),
)
STEERED_BY_DATA = ("While", "If", "Case", "TopKV2", "PyFunc", "PyFuncStateless")
# The inputs that set the size of an op's output.
SIZE_SLOTS = {"Range": (0, 1, 2), "Slice": (1, 2), "StridedSlice": (1, 2, 3), "Fill": (0,), "TopKV2": (1,)}
WRITES = ("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp", "ResourceScatter", "RngReadAndSkip")
NO_NEW_MEMORY = ("Reshape", "Identity", "ExpandDims", "Squeeze", "Cast", "Placeholder", "ReadVariableOp")


@dataclass(frozen=True)
class Facts:
    random: bool
    replayable: bool
    """Whether the same seeds give the same draws. They do not with TensorFlow's own stateful random ops."""
    writes_directly: bool
    """Whether it assigns to variables that Keras does not know of."""
    calls_eager_python: bool
    loss_reads_weights: bool
    """Whether the loss uses a variable itself, as it would a learned temperature."""
    loss_has_custom_gradient: bool
    penalized: bool
    sized_by_data: bool
    steered_by: str | None
    updates_state: bool
    data_updated_layers: tuple[str, ...]
    unused: frozenset[int]
    obstacles: dict[int, str]
    """Why a variable has no rule, by its number."""
    ops: dict[int, str]
    """The ops whose rules give each of the other variables' gradients."""
    activation_bytes: int


def study(network: Network, objective: Objective, spec: Batch) -> Facts:
    found = []

    def look(example: Batch) -> None:
        found.append(_read(network, Recording(network, objective, example, tf.constant(1.0)), example))

    trace(look, specs(spec, 1))
    return found[0]


def _read(network: Network, recording: Recording, example: Batch) -> Facts:
    run = recording.run
    if any(not tensor.shape.rank or tensor.shape[0] not in (1, None) for tensor in leaves(run.prediction)):
        shapes = [tuple(tensor.shape) for tensor in leaves(run.prediction.values)]
        raise DsourceError(
            f"For one example, {network.model.name!r} returns shapes {shapes}. "
            "The first axis of every output must count the examples."
        )
    forward = upstream(leaves((run.prediction, run.penalties)))
    nested = list(with_nested(forward))
    from_data = downstream(leaves(example.x))
    writes = [op for op in with_nested(recording.finder.graph.get_operations()) if op.type.startswith(WRITES)]
    updated = [variable for variable, value in run.updates if getattr(value, "op", None) in from_data]
    with_loss = forward | upstream(recording.losses)
    sized_by_data = _is_sized_by_data(with_loss, example)
    in_loss = with_loss - forward
    handles = {recording.finder.graph.capture(source.handle).op for source in recording.sources}

    sites: dict[int, tuple[Site, ...]] = {}
    obstacles: dict[int, str] = {}
    for number, source in enumerate(recording.sources):
        try:
            if sized_by_data:
                raise NoRule("the size of a tensor in the network or the loss depends on the data")
            sites[number] = recording.finder.find(source)
        except NoRule as reason:
            obstacles[number] = str(reason)
    at_sites, at_variables = recording.backward([end for roots in sites.values() for end in ends(roots)])
    for number, roots in sites.items():
        try:
            rule_form(roots, wide(recording.sources[number]), at_sites)
        except NoRule as reason:
            obstacles[number] = str(reason)
        except Exception as error:  # The other methods need nothing of a rule, so its failure is no reason to stop.
            obstacles[number] = f"its rule fails with {type(error).__name__}"
    unused = frozenset(number for number, gradient in enumerate(at_variables) if gradient is None)

    return Facts(
        random=any(map(is_random, nested)),
        replayable=not any(is_random(op) and not op.type.startswith("Stateless") for op in nested),
        writes_directly=bool(writes),
        calls_eager_python=contains(recording.finder.graph, EAGER_PYTHON),
        loss_reads_weights=any(tensor.op in handles for op in in_loss for tensor in op.inputs),
        loss_has_custom_gradient=any(op.type == CUSTOM_GRADIENT for op in with_nested(in_loss)),
        penalized=bool(run.penalties),
        sized_by_data=sized_by_data,
        steered_by=min((op.type for op in nested if op.type.endswith(STEERED_BY_DATA)), default=None),
        updates_state=bool(run.updates),
        data_updated_layers=tuple(
            dict.fromkeys([_owner(network.model, variable) for variable in updated] + [op.name for op in writes])
        ),
        unused=unused,
        obstacles={number: reason for number, reason in obstacles.items() if number not in unused},
        ops={
            number: ", ".join(sorted({end.op.type for end in ends(roots)}))
            for number, roots in sites.items()
            if number not in obstacles and number not in unused
        },
        activation_bytes=sum(map(_output_bytes, forward & from_data)),
    )


def _is_sized_by_data(ops: set[tf.Operation], example: Batch) -> bool:
    from_data = downstream(leaves((example.x, example.y, example.weight)), stop_at=SHAPE_ONLY)
    return any(op.type in SIZED_BY_DATA for op in with_nested(ops)) or any(
        op.inputs[slot].op in from_data and not op.outputs[0].shape.is_fully_defined()
        for op in ops
        for slot in SIZE_SLOTS.get(op.type, ())
    )


def _owner(model: keras.Model, variable: keras.Variable) -> str:
    """The innermost layer that holds the variable."""
    owners = [layer for layer in model._flatten_layers() if any(own is variable for own in layer.variables)]
    return min(owners, key=lambda layer: len(layer._flatten_layers())).name if owners else variable.path


def _output_bytes(op: tf.Operation) -> int:
    """What the op leaves behind for the backward pass, including at each step of a loop."""
    if op.type in NO_NEW_MEMORY:
        return 0
    inner = sum(_output_bytes(inner) for graph in called_graphs(op) for inner in graph.get_operations())
    steps = max(1, int(tf.get_static_value(op.inputs[1]) or 1)) if op.type.endswith("While") else 1
    own = sum(math.prod(size or 1 for size in t.shape) * max(t.dtype.size, 4) for t in op.outputs if t.shape.rank)
    return own + inner * steps
