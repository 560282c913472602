"""A shape, dtype, range or label outside the declared spec, or an epoch length other than declared."""

from collections.abc import Iterator

import numpy as np

from dsource.profiling.audit.epoch import Column, Epoch, path_name
from dsource.profiling.audit.evidence import Evidence, ModeData
from dsource.profiling.audit.registry import APPLIED, CannotTell, Fault, Outcomes, check, listed, out_of
from dsource.spec import Spec, as_dtype

# Of the range's width: resizing and rescaling in float32 overshoot by rounding.
_ROUNDING = 1e-5


@check("spec-mismatch", follows_from=("source-mutated",))
def spec_mismatch(evidence: Evidence) -> Outcomes:
    reported = set()
    for data in evidence.read:
        last_map = next(reversed(list(data.root.data_stages("map"))), None)
        for subject, message in _spec_problems(data):
            if subject not in reported:  # The same mistake in a later mode is no news.
                reported.add(subject)
                yield Fault(message, "Correct the data, or the spec if the data is right.", last_map, data.mode)
        if data.mode != "infer" and (problem := _length_problem(data)):
            yield Fault(problem, "Correct the data, or get_epoch_length if the data is right.", mode=data.mode)
    unread = [data.unread for data in evidence.modes.values() if data.unread]
    if unread:
        yield CannotTell(unread[0])
    # Arrays have their length by definition.
    if any(data.declared or (data.declared_length and not data.inputs.is_bare) for data in evidence.read):
        yield APPLIED


def outside_range(column: Column, spec: Spec | None) -> np.ndarray:
    """Return the examples with a finite value outside the declared range or classes."""
    if spec is None or not column["low"].size:
        return np.empty(0, int)
    least, greatest = spec.value_range or (-np.inf, np.inf)
    slack = 0.0
    if np.isfinite(greatest - least) and spec.dtype.kind == "f":
        slack = _ROUNDING * (greatest - least)
    if spec.class_names:
        is_row_of_flags = spec.one_hot or spec.multi_hot
        least = max(least, -1 if spec.is_padded else 0)
        greatest = min(greatest, 1 if is_row_of_flags else len(spec.class_names) - 1)
    low, high = column["low"].astype(float), column["high"].astype(float)
    return np.flatnonzero(((low < least - slack) & np.isfinite(low)) | ((high > greatest + slack) & np.isfinite(high)))


def _spec_problems(data: ModeData) -> Iterator[tuple[object, str]]:
    if not data.declared:
        return
    for epoch in data.epochs:
        declared, found = set(data.declared), set(epoch.columns)
        if data.mode == "infer":  # Labels that come along, or do not, are harmless here.
            declared = {path for path in declared if path[0] == "features"}
            found = {path for path in found if path[0] == "features"}
        if epoch.count and declared != found:
            has, promised = (listed(sorted(map(path_name, paths))) for paths in (found, declared))
            yield "structure", f"The {data.mode} data has {has}, but the spec declares {promised}."
        for path in sorted(declared & found, key=str):
            for aspect, problem in _column_problems(epoch, epoch.columns[path], data.declared[path]):
                yield (path, aspect), f"In {data.mode}, {path_name(path)} {problem}."


def _column_problems(epoch: Epoch, column: Column, spec: Spec) -> Iterator[tuple[str, str]]:
    wanted = spec.shape[1:]
    for (shape, dtype), index in column.forms.items():
        sizes = zip(shape, wanted, strict=False)
        if len(shape) != len(wanted) or any(None not in pair and pair[0] != pair[1] for pair in sizes):
            yield "shape", f"has the shape {shape} in example {index:,}, but is declared as {wanted}"
        if as_dtype(dtype) != spec.dtype:
            yield "dtype", f"is {as_dtype(dtype).name} in example {index:,}, but is declared as {spec.dtype.name}"
    outside = outside_range(column, spec)
    if outside.size:
        allowed = f"{len(spec.class_names)} classes" if spec.class_names else f"range {spec.value_range}"
        low, high = column["low"][outside], column["high"][outside]
        yield (
            "range",
            f"is outside the declared {allowed} in {out_of(outside.size, epoch.count)} examples, "
            f"first in example {outside[0]:,}; they run from {np.nanmin(low):.4g} to {np.nanmax(high):.4g}",
        )
    # tf.one_hot turns a label that is out of range into zeros. Rows of several labels may well be empty.
    if spec.one_hot and column["sum"].size and column["sum"].max() == 1 and (empty := np.sum(column["high"] == 0)):
        yield "range", f"is declared one-hot, but is all zeros in {out_of(empty, epoch.count)} examples"


def _length_problem(data: ModeData) -> str | None:
    declared = data.declared_length
    if declared is None or data.endless:
        return None
    for number, epoch in enumerate(data.epochs, 1):
        count = epoch.count if epoch.complete else data.length_by_graph
        size = max(epoch.batch_sizes, default=1)
        # Dropping a last short batch is usual in training, and in eval it is the business of eval-unstable.
        if count is not None and count not in (declared, declared - declared % size):
            return f"Epoch {number} of {data.mode} has {count:,} examples, but {declared:,} are declared."
    return None
