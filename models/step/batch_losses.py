"""Refusing a loss that compares examples with each other. For one example it is a constant, with no gradient."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import keras
import numpy as np

from dsource import keras_compat, nest
from dsource.errors import DsourceError
from dsource.keras_compat import CompiledLoss
from dsource.models.step.independence import is_row_wise
from dsource.nest import Batch, Element, Specs

Terms = Callable[[Element], Sequence[Element]]
"""Returns some terms of the loss, for a nest of arrays with a row for each example."""


def refuse_batch_losses(compiled: CompiledLoss, label_specs: Specs, outputs: Element, other_outputs: Element) -> None:
    """Try each loss on the network's outputs for two batches of made-up examples."""
    if compiled.loss is None:
        return
    size = len(nest.flatten(outputs)[0])

    def check(loss: keras.Loss, labels: Element, pair: Element, _: Element) -> float:
        if not is_row_wise(loss, len(getattr(pair, "shape", ()))):
            one, other = _rows((labels, pair), slice(size)), _rows((labels, pair), slice(size, None))
            name = f"The loss {loss.name!r}"
            _refuse_if_constant_alone(lambda batch: [loss(*batch)], one, other, name)
        return 0.0

    def join(one: Element, other: Element) -> Element:
        return keras.ops.concatenate([one, other])

    both = nest.map_structure(join, outputs, other_outputs)
    with only_refusals(), keras.StatelessScope():
        labels = nest.map_structure(lambda spec: _two_classes(spec, size, nest.flatten(both)[0]), label_specs)
        keras_compat.pair_losses(compiled, check, contextlib.nullcontext)(labels, both, None)


def refuse_batch_penalties(penalties: Terms, x: Element, other_x: Element) -> None:
    """Try the terms that layers add with `add_loss`, on two batches of made-up examples."""
    with only_refusals():
        _refuse_if_constant_alone(penalties, x, other_x, "A term that a layer adds with add_loss")


class BatchLossError(DsourceError):
    def __init__(self, name: str) -> None:
        super().__init__(
            f"{name} needs the batch: for one example alone it is constant, so every per-example gradient would be "
            "zero. Put the pairs or negatives that it compares into each example, or use a loss on single examples."
        )


def _refuse_if_constant_alone(terms: Terms, one: Element, other: Element, name: str) -> None:
    def differ(rows: slice) -> np.ndarray:
        first, second = ([_total(term) for term in terms(_rows(batch, rows))] for batch in (one, other))
        return ~np.isclose(first, second, rtol=1e-5, atol=1e-7, equal_nan=True)

    is_constant = ~differ(slice(1))
    for row in range(1, len(nest.flatten(one)[0])):
        if not is_constant.any():
            return
        is_constant &= ~differ(slice(row, row + 1))
    if is_constant.any() and (is_constant & differ(slice(None))).any():
        raise BatchLossError(name)


def _total(term: Element) -> float:
    return float(np.asarray(keras.ops.convert_to_numpy(term), np.float64).sum())


def _rows(batch: Batch, rows: slice) -> Element:
    return nest.map_structure(lambda array: array[rows], batch)


def _two_classes(spec: Specs, size: int, output: Element) -> Element:
    """Return labels of 0 and 1, twice over. Open axes are as long as the output's."""
    shape = [length or output.shape[axis] for axis, length in enumerate(tuple(spec.shape)[1:], 1)]
    places = np.indices((size, *shape)).sum(axis=0) % 2
    return keras.ops.cast(np.concatenate([places, places]), keras.backend.standardize_dtype(spec.dtype))


@contextlib.contextmanager
def only_refusals() -> Iterator[None]:
    """Swallow any error but a `BatchLossError`. What fails on real examples too fails again in the step."""
    try:
        yield
    except BatchLossError:
        raise
    except Exception:
        return
