"""Finding the numbers that NumPy or `random` drew while a function was traced, which the graph holds as constants."""

import contextlib
import functools
import inspect
import pickle
import random
import warnings
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import tensorflow as tf

from dsource.patches import patched
from dsource.pipeline.randomness import BakedDraws
from dsource.pipeline.tfdata.functions import TracedFunction
from dsource.reading import pulse
from dsource.usercode import is_framework_or_own
from dsource.variables import reachable

Generator = np.random.Generator | np.random.RandomState | random.Random
Fingerprint = list[tuple[str, int]]

# A branch that is taken one time in ten shows within this many traces, 96 times in 100.
_MOST_TRACES = 32
_TRACES_WITHOUT_A_DRAW = 4
_GENERATOR_TYPES = {np.random.Generator, np.random.RandomState, random.Random}


def baked_draws(functions: Iterable[TracedFunction]) -> dict[TracedFunction, BakedDraws]:
    """Return the user's functions that draw when they are traced again. The generators are put back as they were."""
    own = [function for function in functions if _is_users(function.python)]
    if not own:
        return {}
    generators = [held for held in reachable(function.python for function in own) if type(held) in _GENERATOR_TYPES]
    generators += [random.random.__self__, np.random.get_state.__self__]  # type: ignore[attr-defined]
    found = {}
    for function in own:
        # The user's function may raise anything on a second trace, and then shows nothing.
        with contextlib.suppress(Exception), _watching(generators) as has_drawn:
            if draws := _draws(function, has_drawn):
                found[function] = draws
    return found


def fingerprint(function: TracedFunction) -> Fingerprint:
    """Return what is equal for graphs with the same ops and numeric constants. Seeds of stateful ops do not count."""
    found = []
    for node in function.nodes:
        constant = 0
        if node.op == "Const" and node.attr["dtype"].type != tf.string.as_datatype_enum:
            constant = hash(node.attr["value"].tensor.SerializeToString())
        found.append((node.op, constant))
    return sorted(found)


def _draws(function: TracedFunction, has_drawn: Callable[[], bool]) -> BakedDraws | None:
    first = _fingerprint_of_new_trace(function)
    most = _MOST_TRACES
    if not has_drawn():
        if first == fingerprint(function):
            return None
        most = _TRACES_WITHOUT_A_DRAW
    for traces in range(2, most + 1):
        if _fingerprint_of_new_trace(function) != first:
            return BakedDraws(traces, differ=True)
    if has_drawn():
        return BakedDraws(most, differ=False)
    return None


def _fingerprint_of_new_trace(function: TracedFunction) -> Fingerprint:
    pulse()
    # A nested tf.function would answer from its cache, without running any Python.
    was_eager = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(was_eager or any("PartitionedCall" in op for op in function.op_types))
    try:
        with warnings.catch_warnings(action="ignore"):
            return fingerprint(function.traced_again(getattr(function.python, "python_function", None)))
    finally:
        tf.config.run_functions_eagerly(was_eager)


def _is_users(function: Callable[..., object]) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    function = getattr(function, "python_function", function)
    file = getattr(inspect.getmodule(type(function)), "__file__", "")
    if code := getattr(inspect.unwrap(function), "__code__", None):
        file = code.co_filename
    return not is_framework_or_own(file)


@contextlib.contextmanager
def _watching(generators: list[Generator]) -> Iterator[Callable[[], bool]]:
    """Yield a function that says whether any generator has been used or made, and restore them afterwards."""
    before = {generator: _state(generator) for generator in generators}
    make_generator = np.random.default_rng
    made = []

    @tf.autograph.experimental.do_not_convert
    def default_rng(seed: int | None = None) -> np.random.Generator:
        made.append(seed)
        return make_generator(seed)

    def used() -> list[Generator]:
        return [generator for generator, state in before.items() if _state(generator) != state]

    with patched(np.random, "default_rng", default_rng):
        try:
            yield lambda: bool(made or used())
        finally:
            for generator in used():
                _restore(generator, before[generator])


def _state(generator: Generator) -> bytes:
    if isinstance(generator, random.Random):
        return pickle.dumps(generator.getstate())
    if isinstance(generator, np.random.Generator):
        return pickle.dumps(generator.bit_generator.state)
    return pickle.dumps(generator.get_state(legacy=False))


def _restore(generator: Generator, state: bytes) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(pickle.loads(state))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = pickle.loads(state)
    else:
        generator.set_state(pickle.loads(state))
