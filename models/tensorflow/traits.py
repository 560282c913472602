"""What the graph of one example's pass says about a network, before anything is run."""

import math
from dataclasses import dataclass

import keras
import tensorflow as tf

from dsource.errors import DsourceError
from dsource.keras_compat import all_layers
from dsource.models.tensorflow import graphs
from dsource.models.tensorflow.batches import Batch, leaves, specs_of
from dsource.models.tensorflow.draws import follows_known_seed
from dsource.models.tensorflow.graphs import downstream, is_random, unvouched, upstream, with_nested
from dsource.models.tensorflow.network import Network, Objective
from dsource.models.tensorflow.passes import Recording, one_example_form
from dsource.models.tensorflow.rules.registry import NoRule
from dsource.models.tensorflow.sites import ends

# The inputs that set the size of an op's output.
_SIZE_SLOTS = {"Range": (0, 1, 2), "Slice": (1, 2), "StridedSlice": (1, 2, 3), "Fill": (0,), "TopKV2": (1,)}
_WRITES = (
    *("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp", "RngReadAndSkip"),
    *("ResourceScatter", "ResourceApply", "ResourceStridedSliceAssign", "LookupTableInsert", "QueueEnqueue"),
)
_NO_NEW_MEMORY = ("Reshape", "Identity", "ExpandDims", "Squeeze", "Cast", "Placeholder", "ReadVariableOp")


@dataclass(frozen=True)
class Traits:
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
    has_loop: bool
    updates_state: bool
    data_updated_layers: tuple[str, ...]
    rule_ops: dict[int, str]
    """By a variable's number, the ops whose rules give its gradients."""
    obstacles: dict[int, str]
    """By a variable's number, why it has no rule. A variable that is in neither has no effect on the loss."""
    activation_bytes: int
    op_types: frozenset[str]


def read_traits(network: Network, objective: Objective, spec: Batch) -> Traits:
    found = []
    graphs.trace(lambda example: found.append(_read_graph(network, objective, example)), specs_of(spec, 1))
    return found[0]


def _read_graph(network: Network, objective: Objective, example: Batch) -> Traits:
    recording = Recording(network, objective, example)
    run, graph = recording.run, recording.finder.graph
    if any(not tensor.shape.rank or tensor.shape[0] not in (1, None) for tensor in leaves(run.prediction)):
        shapes = [tuple(tensor.shape) for tensor in leaves(run.prediction.values)]
        raise DsourceError(
            f"For one example, {network.model.name!r} returns shapes {shapes}. "
            "The first axis of every output must count the examples."
        )
    forward = upstream(leaves((run.prediction, run.penalties)))
    nested = list(with_nested(forward))
    in_loss = upstream(recording.losses) - forward
    from_data = downstream(leaves(example.x))
    writes = [op.name for op in with_nested(graph.get_operations()) if op.type.startswith(_WRITES)]
    seeded = [op.name for op in with_nested(forward | in_loss) if follows_known_seed(op)]
    if seeded and network.is_private:
        raise DsourceError(
            f"{seeded[0]} draws from a seed that was fixed when its tf.function was traced, so one example would "
            "change the draws of the others. Draw with keras.random and a keras.random.SeedGenerator."
        )
    updated = [variable for variable, value in run.updates if getattr(value, "op", None) in from_data]
    handles = {graph.capture(source.handle).op for source in recording.sources}
    sized_by_data = _is_sized_by_data(unvouched(forward | in_loss), example)
    rule_ops, obstacles = _try_rules(recording, sized_by_data)
    return Traits(
        random=any(map(is_random, nested)),
        replayable=not any(is_random(op) and not op.type.startswith("Stateless") for op in nested),
        writes_directly=bool(writes),
        calls_eager_python=graphs.contains(graph, graphs.EAGER_PYTHON),
        loss_reads_weights=any(tensor.op in handles for op in in_loss for tensor in op.inputs),
        loss_has_custom_gradient=any(op.type == graphs.CUSTOM_GRADIENT for op in with_nested(in_loss)),
        penalized=bool(run.penalties),
        sized_by_data=sized_by_data,
        has_loop=any(op.type.endswith("While") for op in nested),
        updates_state=bool(run.updates),
        data_updated_layers=tuple(dict.fromkeys([_owner(network.model, variable) for variable in updated] + writes)),
        rule_ops=rule_ops,
        obstacles=obstacles,
        activation_bytes=sum(map(_output_bytes, forward & from_data)),
        op_types=frozenset(op.type for op in nested),
    )


def _try_rules(recording: Recording, sized_by_data: bool) -> tuple[dict[int, str], dict[int, str]]:
    """Return `Traits.rule_ops` and `Traits.obstacles`."""
    sites, rule_ops, obstacles = {}, {}, {}
    for number, source in enumerate(recording.sources):
        try:
            if sized_by_data:
                raise NoRule("the size of a tensor in the network or the loss depends on the data")
            sites[number] = recording.finder.find(source)
        except NoRule as reason:
            obstacles[number] = str(reason)
    at_sites, at_variables = recording.backward(*sites.values())
    for number, gradient in enumerate(at_variables):
        if gradient is None:
            obstacles.pop(number, None)
        elif number in sites:
            try:
                one_example_form(recording.sources[number], sites[number], at_sites)
                rule_ops[number] = ", ".join(sorted({end.op.type for end in ends(sites[number])}))
            except NoRule as reason:
                obstacles[number] = str(reason)
            except Exception as error:  # The other methods need no rule, so its failure is no reason to stop.
                obstacles[number] = f"its rule fails with {type(error).__name__}"
    return rule_ops, obstacles


def _is_sized_by_data(ops: list[tf.Operation], example: Batch) -> bool:
    from_data = downstream(leaves((example.x, example.y, example.weight)), stop_at=graphs.SHAPE_ONLY)
    for op in ops:
        reads_sizes_from_data = any(op.inputs[slot].op in from_data for slot in _SIZE_SLOTS.get(op.type, ()))
        if reads_sizes_from_data and not op.outputs[0].shape.is_fully_defined():
            return True
    return any(op.type in graphs.SIZED_BY_DATA for op in with_nested(ops))


def _owner(model: keras.Model, variable: keras.Variable) -> str:
    """Return the name of the innermost layer that holds the variable."""
    owners = [layer for layer in all_layers(model) if id(variable) in map(id, layer.variables)]
    if not owners:
        return variable.path
    return min(owners, key=lambda layer: len(all_layers(layer))).name


def _output_bytes(op: tf.Operation) -> int:
    """Return what the op leaves behind for the backward pass, including at each step of a loop."""
    if op.type in _NO_NEW_MEMORY:
        return 0
    total = sum(map(_output_bytes, graphs.called_ops(op)))
    if op.type.endswith("While"):
        total *= max(1, int(tf.get_static_value(op.inputs[1]) or 1))
    for tensor in op.outputs:
        if tensor.shape.rank:
            total += math.prod(size or 1 for size in tensor.shape) * max(tensor.dtype.size, 4)
    return total
