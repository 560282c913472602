"""Finding the numbers that NumPy or `random` drew while a function was traced, which the graph holds as constants."""

import contextlib
import functools
import gc
import inspect
import pickle
import random
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy as np
import tensorflow as tf
from tensorflow.python.data.ops import structured_function

from dsource.pipeline.tfdata.functions import TracedFunction
from dsource.usercode import is_framework, library_of

# A branch that is taken one time in ten shows within this many traces, 96 times in 100.
_MAX_TRACES = 32
_GENERATORS = {np.random.Generator, np.random.RandomState, random.Random}


@dataclass(frozen=True)
class BakedDraws:
    traces: int
    differ: bool  # whether two traces gave different graphs; if not, the function seeds its own generator


def baked_draws(functions: Iterable[TracedFunction]) -> dict[TracedFunction, BakedDraws]:
    """Trace the user's functions again and watch the generators, which are then put back as they were."""
    own = [function for function in functions if _is_users(function.python)]
    generators = [found for found in gc.get_objects() if type(found) in _GENERATORS] if own else []
    # The global ones by name too, as gc.freeze hides what was made before it.
    generators += [random.random.__self__, np.random.get_state.__self__]  # type: ignore[attr-defined]
    return {function: draws for function in own if (draws := _draws(function, generators))}


def _draws(function: TracedFunction, generators: list[Any]) -> BakedDraws | None:
    try:
        with _watching(generators) as drew:
            first = _retraced(function)
            if first == fingerprint(function) and not drew():
                return None
            for traces in range(2, _MAX_TRACES + 1 if drew() else 5):
                if _retraced(function) != first:
                    return BakedDraws(traces, differ=True)
            return BakedDraws(_MAX_TRACES, differ=False) if drew() else None
    except Exception:  # The user's function may raise anything on a second trace, and then shows nothing.
        return None


def fingerprint(function: TracedFunction) -> list[tuple[str, int]]:
    """Equal for graphs with the same ops and the same numeric constants. The seeds of stateful ops do not count."""

    def constant(node: Any) -> int:
        numeric = node.op == "Const" and node.attr["dtype"].type != tf.string.as_datatype_enum
        return hash(node.attr["value"].tensor.SerializeToString()) if numeric else 0

    return sorted((node.op, constant(node)) for node in function.nodes)


def _retraced(function: TracedFunction) -> list[tuple[str, int]]:
    # A nested tf.function would answer from its cache, without running any Python.
    was_eager = tf.config.functions_run_eagerly()
    python = getattr(function.python, "python_function", function.python)
    tf.config.run_functions_eagerly(was_eager or any("PartitionedCall" in op for op in function.op_types))
    try:
        with warnings.catch_warnings(action="ignore"):
            wrapper = structured_function.StructuredFunctionWrapper(
                python, "dsource", input_structure=function.wrapper._input_structure
            )
    finally:
        tf.config.run_functions_eagerly(was_eager)
    return fingerprint(TracedFunction(wrapper))


def _is_users(function: Any) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    function = getattr(function, "python_function", function)
    code = getattr(inspect.unwrap(function), "__code__", None)
    file = code.co_filename if code else getattr(inspect.getmodule(type(function)), "__file__", "")
    return not is_framework(file) and library_of(file) != "dsource"


@contextlib.contextmanager
def _watching(generators: list[Any]) -> Iterator[Callable[[], bool]]:
    """Yields a function that says whether any generator has been used or made."""
    before = [_state(generator) for generator in generators]

    def moved() -> list[tuple[Any, Any]]:
        pairs = zip(generators, before, strict=True)
        return [(one, state) for one, state in pairs if pickle.dumps(_state(one)) != pickle.dumps(state)]

    with mock.patch.object(np.random, "default_rng", wraps=np.random.default_rng) as made:
        try:
            yield lambda: made.called or bool(moved())
        finally:
            for generator, state in moved():
                _restore(generator, state)


def _state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    return generator.bit_generator.state if isinstance(generator, np.random.Generator) else generator.get_state(False)


def _restore(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)
