"""A shape, dtype, range or label outside the declared spec, or an epoch length other than declared."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from dsource.profiling.audit import tree
from dsource.profiling.audit.epoch import path_name
from dsource.profiling.audit.registry import CannotTell, Fault, Outcomes, check, listed, out_of
from dsource.spec import Spec, as_dtype

if TYPE_CHECKING:
    from dsource.profiling.audit.epoch import Column, Epoch
    from dsource.profiling.audit.evidence import Evidence
    from dsource.profiling.audit.mode_data import ModeData

# Of the range's width: resizing and rescaling in float32 overshoot by rounding.
_ROUNDING = 1e-5


@check("spec-mismatch")
def spec_mismatch(evidence: Evidence) -> Outcomes:
    reported = set()
    for data in evidence.read:
        for subject, message in (*_spec_problems(data), *_length_problems(data)):
            # The same mistake in a later mode is no news.
            if subject not in reported and not (subject == "length" and data.mode == "infer"):
                reported.add(subject if subject != "length" else (subject, data.mode))
                declaration = "get_epoch_length" if subject == "length" else "the spec"
                maps = list(tree.stages(data.root, "map")) if data.root and subject != "length" else []
                stage = maps[-1] if maps else None
                yield Fault(message, f"Correct the data, or {declaration} if the data is right.", stage, data.mode)
    unread = [data.unread for data in evidence.modes.values() if data.unread]
    if unread or not any(data.declared or data.declared_length is not None for data in evidence.read):
        yield CannotTell(unread[0] if unread else "the source declares no spec and no epoch length")


def outside_range(column: Column, spec: Spec | None) -> np.ndarray:
    """The examples with a finite value outside the declared range or classes."""
    if spec is None or not column["low"].size:
        return np.empty(0, int)
    least, greatest = spec.value_range or (-np.inf, np.inf)
    slack = _ROUNDING * (greatest - least) if np.isfinite(greatest - least) and spec.dtype.kind == "f" else 0
    if spec.class_names:
        least, greatest = max(least, 0), min(greatest, 1 if spec.one_hot else len(spec.class_names) - 1)
    low, high = column["low"].astype(float), column["high"].astype(float)
    return np.flatnonzero(((low < least - slack) & np.isfinite(low)) | ((high > greatest + slack) & np.isfinite(high)))


def _spec_problems(data: ModeData) -> Iterator[tuple[object, str]]:
    if not data.declared:
        return
    for epoch in data.epochs:
        declared, found = set(data.declared), set(epoch.columns)
        if data.mode == "infer":  # Labels that come along, or do not, are harmless here.
            declared, found = ({path for path in paths if path[0] == "features"} for paths in (declared, found))
        if epoch.count and declared != found:
            names = (listed(sorted(map(path_name, paths))) for paths in (found, declared))
            yield "structure", "The {} data has {}, but the spec declares {}.".format(data.mode, *names)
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
        allowed = f"the {len(spec.class_names)} classes" if spec.class_names else f"range {spec.value_range}"
        low, high = column["low"][outside], column["high"][outside]
        yield (
            "range",
            f"is outside the declared {allowed.removeprefix('the ')} in {out_of(outside.size, epoch.count)} examples, "
            f"first in example {outside[0]:,}; they run from {np.nanmin(low):.4g} to {np.nanmax(high):.4g}",
        )
    # tf.one_hot turns a label that is out of range into zeros. Rows of several labels may well be empty.
    if spec.one_hot and column["sum"].size and column["sum"].max() == 1 and (empty := np.sum(column["high"] == 0)):
        yield "range", f"is declared one-hot, but is all zeros in {out_of(empty, epoch.count)} examples"


def _length_problems(data: ModeData) -> Iterator[tuple[str, str]]:
    declared = data.declared_length
    if declared is None or data.endless:
        return
    for number, epoch in enumerate(data.epochs, 1):
        count = epoch.count if epoch.complete else data.root and tree.pass_length(data.root)
        size = max(epoch.batch_sizes, default=1)
        # Dropping a last short batch is usual in training, and in eval it is the business of eval-unstable.
        if count is not None and count not in (declared, declared - declared % size):
            yield "length", f"Epoch {number} of {data.mode} has {count:,} examples, but {declared:,} are declared."
            return
