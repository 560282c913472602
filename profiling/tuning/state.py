"""State that reading a pipeline changes: its variables, and the seeds and options that fix its order."""

import contextlib
from dataclasses import dataclass
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import op_def_registry

from dsource.pipeline.tfdata.stage import Stage
from dsource.profiling.tfdata.randomness import stateful_draws


@dataclass(frozen=True, eq=False)
class SavedVariable:
    handle: tf.Tensor
    value: tf.Tensor

    def restore(self) -> None:
        tf.raw_ops.AssignVariableOp(resource=self.handle, value=self.value)


def resources(stage: Stage) -> list[Any]:
    """The handles of the variables and tables that its function uses."""
    captured = stage.function.concrete.captured_inputs if stage.function else []
    return [tensor for tensor in captured if tensor.dtype == tf.resource]


def save_variables(stage: Stage) -> list[SavedVariable]:
    saved = []
    for handle in resources(stage):
        described = getattr(handle._handle_data, "shape_and_type", [])
        if len(described) == 1:
            with contextlib.suppress(tf.errors.OpError):  # Another kind of resource.
                value = tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.as_dtype(described[0].dtype))
                saved.append(SavedVariable(handle, value))
    return saved


def has_stateful_ops(stage: Stage) -> bool:
    """As TensorFlow marks them. tf.data itself makes a map parallel only if it has none."""
    definitions = map(op_def_registry.get, stage.function.op_types if stage.function else ())
    return any(definition is not None and definition.is_stateful for definition in definitions)


def is_seeded_shuffle(stage: Stage) -> bool:
    """By its own seed or the global one."""
    return stage.kind == "shuffle" and bool(stage.dataset._seed != 0 or stage.dataset._seed2 != 0)


def has_seeded_draws(stage: Stage) -> bool:
    """Whether its stateful random ops are seeded, so that the order of the calls decides who gets which draw."""
    drawing = stateful_draws(stage)
    nodes = [node for node in stage.function.nodes if node.op in drawing] if stage.function else []
    return any("seed" not in node.attr or node.attr["seed"].i or node.attr["seed2"].i for node in nodes)


def cycle_length(stage: Stage) -> int:
    """The inputs that an interleave has open. Left to AUTOTUNE, it depends on the cores and on the parallelism."""
    if stage.arguments["cycle_length"] != tf.data.AUTOTUNE:
        return stage.arguments["cycle_length"]
    probe = tf.data.Dataset.range(1 << 16).interleave(
        lambda index: tf.data.Dataset.from_tensors(index).repeat(2),
        num_parallel_calls=stage.arguments.get("num_parallel_calls"),
    )
    return next(position for position, index in enumerate(probe.as_numpy_iterator()) if position and index == 0)
