"""Whether a stage draws random numbers, runs Python or touches state, read from its traced function."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dsource.profiling.tfdata.stage import Stage

_RANDOM_NAME = re.compile(
    r"Random|^Rng|Multinomial|TruncatedNormal|DistortedBoundingBox|CandidateSampler|^Stateful(?!Partitioned)|Shuffle"
)
_WRITES_VARIABLE = re.compile(r"^Assign\w*VariableOp$|^ResourceScatter|^ResourceStridedSliceAssign$")
# TensorFlow marks these stateful, yet the same input gives the same output. A call is judged by its body.
_REPEATABLE = re.compile(
    r"^(Assert|ReadFile|MatchingFiles|StatefulPartitionedCall|If|While|Case|LookupTable(Find|Size)V2|CheckNumerics\w*)$"
    r"|Dataset(V\d)?$|^Dummy|^TensorArray"
)


def is_random(stage: Stage) -> bool:
    """Whether this stage, or a dataset built inside it, can give another result for the same input.

    Shuffles count. Python callbacks cannot be seen into, so ask `runs_python` too.
    """
    return stage.kind in ("shuffle", "shuffle_and_repeat", "random") or draws_values(stage) or shuffles_inside(stage)


def draws_values(stage: Stage) -> bool:
    """Whether its function draws fresh numbers: by stateful ops, or by advancing a seed variable as Keras does."""
    return bool(stateful_draws(stage)) or (draws_from_seed(stage) and writes_variables(stage))


def stateful_draws(stage: Stage) -> frozenset[str]:
    """The types of its random ops that keep their own state."""
    return frozenset(op for op in _ops(stage) if _RANDOM_NAME.search(op) and _is_stateful(op) and "Dataset" not in op)


def restarts_draws(stage: Stage) -> bool:
    """Whether it has stateful random ops with a seed, their own or the global one. Each iterator starts them anew."""
    draws = stateful_draws(stage)
    nodes = [node for node in stage.function.nodes if node.op in draws] if stage.function else []
    return any(node.attr[name].i for node in nodes for name in ("seed", "seed2") if name in node.attr)


def is_random_op(op_type: str) -> bool:
    return bool(_RANDOM_NAME.search(op_type))


def draws_from_seed(stage: Stage) -> bool:
    """Whether it has stateless random ops, which are as fresh as the seed that they are given."""
    return any(op.startswith("Stateless") and _RANDOM_NAME.search(op) for op in _ops(stage))


def shuffles_inside(stage: Stage) -> bool:
    return any(_RANDOM_NAME.search(op) and "Dataset" in op for op in _ops(stage))


def runs_python(stage: Stage) -> bool:
    """Whether it calls back into Python: numpy_function, py_function or a generator."""
    return stage.kind == "generator" or bool(stage.function and stage.function.python_tokens)


def writes_variables(stage: Stage) -> bool:
    return any(_WRITES_VARIABLE.search(op) for op in _ops(stage))


def uses_state(stage: Stage) -> bool:
    """Whether it reads or writes something that can change between calls: variables, the clock, output, Python.

    Reading files and looking up tables do not count.
    """
    return runs_python(stage) or bool(state_ops(stage))


def state_ops(stage: Stage) -> frozenset[str]:
    """The types of the ops behind `uses_state`, Python's callbacks aside."""
    return frozenset(op for op in _ops(stage) if _is_stateful(op) and not _REPEATABLE.search(op) and "PyFunc" not in op)


def _ops(stage: Stage) -> frozenset[str]:
    return stage.function.op_types if stage.function else frozenset()


def _is_stateful(op_type: str) -> bool:
    from tensorflow.python.framework import op_def_registry

    definition = op_def_registry.get(op_type)
    return definition is not None and definition.is_stateful
