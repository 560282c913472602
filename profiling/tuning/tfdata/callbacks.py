"""The Python code that a pipeline calls back, and reading a pipeline with that under contention and its draws fixed."""

import collections
import contextlib
import inspect
import random
import warnings
import zlib
from collections.abc import Iterable, Iterator

import numpy as np
import tensorflow as tf
from tensorflow.python.ops import gen_random_ops, gen_stateless_random_ops_v2, script_ops

from dsource.patches import patched
from dsource.pipeline.tfdata.stage import TfStage
from dsource.profiling.tuning.safety.draws import contention
from dsource.profiling.tuning.safety.reach import Reach, is_generated

# What stands for a draw: from [0, 1), and from a normal distribution. Neither makes a usual use of it a no-op.
_UNIFORM, _NORMAL = 0.37, 0.61


def roots_of(stages: Iterable[TfStage]) -> tuple[object, ...]:
    """Return the functions whose variables the stages may read while they run.

    A traced function has no other effect than its graph, unless that calls back or holds a variable or a table.
    """
    roots: list[object] = []
    for function in (function for stage in stages for function in stage.functions):
        callbacks = list(filter(None, map(script_ops._py_funcs._funcs.get, function.python_tokens)))
        roots += callbacks
        # AutoGraph rewrites a callback that is defined inside the function, which alone still knows its source.
        is_rewritten = any(is_generated(each.__code__.co_filename) for each in Reach(callbacks).functions)
        if is_rewritten or function.captured(tf.resource):
            roots.append(function.python)
    return tuple(roots)


@contextlib.contextmanager
def contended(end: TfStage, *, fixes_draws: bool) -> Iterator[None]:
    """Run the pipeline's callbacks under contention. With `fixes_draws`, what is traced meanwhile draws constants."""
    calls: collections.Counter[object] = collections.Counter()

    def example_of(registry: script_ops.FuncRegistry, token: str, _device: object, arguments: list[object]) -> object:
        key = [_checksum(argument) for argument in arguments]
        if not _is_of_a_generator(registry._funcs.get(token)):
            return key
        calls[token, *key] += 1  # It is only given the number of its iterator.
        return calls[token, *key]

    own = Reach(roots_of(end.walk())).own_generators() if fixes_draws else []
    with contextlib.ExitStack() as stack:
        running = stack.enter_context(contention(own, fixes_draws=fixes_draws))
        stack.enter_context(running.around(script_ops.FuncRegistry, "__call__", example_of))
        if fixes_draws:
            stack.enter_context(_drawing_constants())
        yield


@contextlib.contextmanager
def tracing_afresh() -> Iterator[None]:
    """Have each trace run all of the user's Python, with the same draws there. Use it inside `contended`."""
    was_eager = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)  # A nested tf.function would answer from its cache.
    random.seed(0)
    np.random.set_state(np.random.RandomState(0).get_state())
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        tf.config.run_functions_eagerly(was_eager)


def _checksum(argument: object) -> int:
    array = np.asarray(argument)
    return zlib.crc32(repr(array.tolist()).encode() if array.dtype == object else array.tobytes())


def _is_of_a_generator(callback: object) -> bool:
    function = getattr(callback, "_func", callback)
    return callable(function) and "_from_generator" in getattr(inspect.unwrap(function), "__qualname__", "")


@contextlib.contextmanager
def _drawing_constants() -> Iterator[None]:
    """A constant is the same for each example, however the examples are batched, ordered or spread over threads."""

    def uniform(shape: tf.Tensor, dtype: tf.DType = tf.float32, **_: object) -> tf.Tensor:
        return tf.fill(shape, tf.constant(_UNIFORM, dtype))

    def normal(shape: tf.Tensor, dtype: tf.DType = tf.float32, **_: object) -> tf.Tensor:
        return tf.fill(shape, tf.constant(_NORMAL, dtype))

    def whole(shape: tf.Tensor, minval: tf.Tensor, maxval: tf.Tensor, **_: object) -> tf.Tensor:
        return tf.fill(shape, minval + tf.cast(_UNIFORM * tf.cast(maxval - minval, tf.float64), minval.dtype))

    stand_ins = [
        (gen_random_ops, "random_uniform", uniform),
        (gen_random_ops, "random_uniform_int", whole),
        (gen_random_ops, "random_standard_normal", normal),
        (gen_random_ops, "truncated_normal", normal),
        (gen_random_ops, "random_shuffle", lambda value, **_: tf.reverse(value, [0])),
        (gen_stateless_random_ops_v2, "stateless_random_uniform_v2", uniform),
        (gen_stateless_random_ops_v2, "stateless_random_uniform_int_v2", whole),
        (gen_stateless_random_ops_v2, "stateless_random_normal_v2", normal),
        (gen_stateless_random_ops_v2, "stateless_truncated_normal_v2", normal),
    ]
    with contextlib.ExitStack() as stack:
        for module, name, stand_in in stand_ins:
            stack.enter_context(patched(module, name, tf.autograph.experimental.do_not_convert(stand_in)))
        yield
