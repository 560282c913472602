"""Nests of tensors whose first axis counts examples. A leaf may be None."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from dsource.errors import DsourceError
from dsource.models.engine.graphs import CUSTOM_GRADIENT, EAGER_PYTHON, contains
from dsource.models.rules.forms import Size, dims


class Batch(NamedTuple):
    x: Any
    y: Any = None
    weight: Any = None
    seeds: Any = None
    """Shape (examples, 2), if the network draws random numbers."""


def each(function: Callable[..., Any], *nests: Any) -> Any:
    return tf.nest.map_structure(lambda *items: None if items[0] is None else function(*items), *nests)


def leaves(nest: Any) -> list[Any]:
    return [leaf for leaf in tf.nest.flatten(nest) if leaf is not None]


def with_leaves(nest: Any, new: Any) -> Any:
    remaining = iter(new)
    return each(lambda _: next(remaining), nest)


def count(nest: Any) -> Size:
    return dims(leaves(nest)[0])[0]


def take(nest: Any, start: Size, stop: Size) -> Any:
    return each(lambda tensor: tensor[start:stop], nest)


def with_blanks(nest: Any, examples: Size) -> Any:
    return each(lambda t: tf.concat([t, tf.zeros([examples, *dims(t)[1:]], t.dtype)], 0), nest)


def specs(nest: Any, examples: int | None = None) -> Any:
    return each(lambda tensor: tf.TensorSpec([examples, *tensor.shape[1:]], tensor.dtype), nest)


def as_batch(x: Any, y: Any, sample_weight: Any) -> Batch:
    """Converts arrays, lists of numbers and sparse tensors, and checks that they agree on the number of examples."""
    x, y, weight = _as_tensors(x), _as_tensors(y), _as_tensors(sample_weight)
    if not leaves(x) or not all(tensor.shape.rank for tensor in leaves((x, y))):
        raise DsourceError("x and y need a known rank and a first axis that counts examples. Pass a batch.")
    weight = each(lambda tensor: tensor if tensor.shape.rank else tf.fill([count(x)], tensor), weight)
    batch = Batch(x, y, weight)
    if len(sizes := {tensor.shape[0] for tensor in leaves(batch)} - {None}) > 1:
        raise DsourceError(f"x, y and sample_weight must hold the same number of examples, but hold {sorted(sizes)}.")
    return batch


def _as_tensors(data: Any) -> Any:
    if data is None:
        return None
    if isinstance(data, dict):
        return {key: _as_tensors(value) for key, value in data.items()}
    if isinstance(data, list | tuple) and any(getattr(leaf, "shape", ()) != () for leaf in tf.nest.flatten(data)):
        items = [_as_tensors(item) for item in data]
        return type(data)(*items) if hasattr(data, "_fields") else type(data)(items)
    if isinstance(data, tf.RaggedTensor):
        raise DsourceError("Per-example gradients need dense inputs. Pad ragged ones with `.to_tensor()` and a mask.")
    if isinstance(data, tf.SparseTensor):
        return tf.sparse.to_dense(tf.sparse.reorder(data))
    return tf.convert_to_tensor(data)


def map_examples(function: Callable[[Any], Any], batch: Any) -> Any:
    """Calls `function`, traced once, on a batch of each example alone. The joined results can be differentiated."""
    traced = trace(function, specs(batch, 1))
    # vectorized_map drops custom gradients without a word.
    return map_traced(traced, traced, batch, vectorize=not contains(traced.graph, CUSTOM_GRADIENT))


def map_traced(call: Callable[[Any], Any], traced: Any, batch: Any, *, vectorize: bool) -> Any:
    """`map_examples` for a `call` to a function that is `traced` already. Each result's first axis has size 1."""

    @tf.autograph.experimental.do_not_convert
    def one(example: list[tf.Tensor]) -> list[tf.Tensor]:
        results = call(with_leaves(batch, [tensor[None] for tensor in example]))
        return [tf.squeeze(tensor, 0) for tensor in leaves(results)]

    results = leaves(traced.structured_outputs)
    if vectorize:
        with _without_logs():
            joined = tf.vectorized_map(one, leaves(batch), warn=False)
    else:
        signature = [tf.TensorSpec(tensor.shape[1:], tensor.dtype) for tensor in results]
        at_once = 1 if contains(traced.graph, EAGER_PYTHON) else None
        joined = tf.map_fn(one, leaves(batch), fn_output_signature=signature, parallel_iterations=at_once)
    for tensor, result in zip(joined, results, strict=True):
        tensor.set_shape([None, *result.shape[1:]])
    return with_leaves(traced.structured_outputs, joined)


@contextlib.contextmanager
def _without_logs() -> Iterator[None]:
    """vectorized_map logs pages about an op that it cannot convert, before it raises. The plan reports that."""

    def silent(record: object) -> bool:
        return False

    tf.get_logger().addFilter(silent)
    try:
        yield
    finally:
        tf.get_logger().removeFilter(silent)


def trace(function: Callable[..., Any], *signature: Any, jit_compile: bool = False) -> Any:
    """A graph of its own for `function`."""
    traced = tf.function(lambda *nests: function(*nests), autograph=False, jit_compile=jit_compile or None)
    return traced.get_concrete_function(*signature)
