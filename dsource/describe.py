"""What the default methods of DataSource work out from `get_inputs`."""

import dataclasses
import threading
from collections.abc import Callable, Iterator, Sized
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

import numpy as np

from dsource import elements, nest
from dsource.dummy import dummy_inputs, dummy_like
from dsource.infer import could_be_batch, infer_spec, looks_batched, with_batch_size
from dsource.modes import Mode
from dsource.spec import Spec

if TYPE_CHECKING:
    from dsource.source import DataSource

_SAMPLE = 8


def yields_batches(source: "DataSource", mode: Mode, data: Any) -> bool:
    """Whether `data`, which the source gave for `batch_size=None`, holds batches all the same."""
    specs = infer_spec(source.get_inputs(mode) if isinstance(data, Iterator) else data)
    if not could_be_batch(specs):
        return False
    if _ranks(specs) != _ranks(infer_spec(source.get_inputs(mode, 2))):
        return False
    return looks_batched(specs) or not elements.is_tf_dataset(data)


def examples(data: Any, *, batched: bool, count: int) -> Iterator[Any]:
    """The first `count` examples, as NumPy. Only what they need is read."""
    if hasattr(data, "look_ahead"):
        data = data.look_ahead(count)
    found = 0
    for element in map(elements.to_numpy, data):
        for example in elements.examples_in(element) if batched else [element]:
            yield example
            found += 1
            if found == count:
                return
    if not found:
        raise elements.empty_error()


def interruptibly(read: Callable[[], Any]) -> Any:
    """Call `read` on a daemon thread, because Ctrl-C cannot reach a main thread that is stuck inside tf.data."""
    outcome: Future[Any] = Future()

    def run() -> None:
        try:
            outcome.set_result(read())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome.result()


def count_elements(data: Any) -> int | None:
    """The length of a data set, if it can be had without reading it."""
    if elements.is_tf_dataset(data):
        count = int(data.cardinality())
        return count if count >= 0 else None
    return len(data) if isinstance(data, Sized) and not elements.is_py_dataset(data) else None


def dummy_element(source: "DataSource", mode: Mode, batch_size: int | None, declared: Any) -> Any:
    """From the declared specs if they say enough, and otherwise from a look at the data."""
    if declared is not None:
        sized = with_batch_size(declared, batch_size) if batch_size else declared
        if _says_enough(sized):
            return dummy_inputs(sized)
    data = source.get_inputs(mode, batch_size)
    if batch_size:
        first, *more = elements.peek(data, 2)
        dummy = dummy_like(first if more else _filled(first, batch_size))
    else:
        dummy = _dummy_example(elements.peek(data, _SAMPLE))
    return dummy if declared is None else nest.map_structure(_as_declared, declared, dummy)


def _ranks(specs: Any) -> list[int]:
    return [len(spec.shape) for spec in nest.flatten(specs)]


def _says_enough(specs: Any) -> bool:
    def may_be_one_hot(spec: Spec) -> bool:
        return spec.class_names is None and len(spec.shape) > 0 and spec.dtype.kind == "f"

    labels = nest.flatten(elements.unpack(specs)[1])
    return not any(map(may_be_one_hot, labels)) and all(
        None not in spec.shape and spec.layout == "dense" and spec.dtype.kind != "O" for spec in nest.flatten(specs)
    )


def _filled(batch: Any, batch_size: int) -> Any:
    """The only batch of a short data set, repeated up to the size that was asked for."""
    length = elements.batch_length(batch)
    if not length or length >= batch_size:
        return batch
    rows = np.arange(batch_size) % length

    def gather(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray):
            return leaf[rows]
        if elements.is_scipy_sparse(leaf):
            return leaf.tocsr()[rows]
        import tensorflow as tf

        if elements.is_ragged(leaf):
            return tf.gather(leaf, rows)
        repeated = tf.sparse.concat(0, [leaf] * -(-batch_size // length))
        return tf.sparse.slice(repeated, [0] * leaf.shape.rank, [batch_size, *elements.shape_of(leaf)[1:]])

    return nest.map_structure(gather, batch)


def _dummy_example(sample: list[Any]) -> Any:
    def remix(first: Any, *others: Any) -> Any:
        if not isinstance(first, np.ndarray):
            return dummy_like(first)
        alike = [leaf for leaf in (first, *others) if leaf.shape == first.shape]
        return dummy_like(np.stack(alike))[0, ...]

    return nest.map_structure(remix, *sample)


def _as_declared(spec: Spec, leaf: Any) -> Any:
    """A declared range outranks the sample."""
    if spec.layout != "dense" or spec.value_range is None:
        return leaf
    inside = np.all((leaf >= spec.value_range[0]) & (leaf <= spec.value_range[1]))
    return leaf if inside else dummy_inputs(dataclasses.replace(spec, shape=leaf.shape))
