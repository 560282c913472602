"""Train and eval features on clearly different scales, or each scaled by statistics of its own."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dsource.nest import KeyPath
from dsource.pipeline.stage import Stage
from dsource.profiling.audit import pixels
from dsource.profiling.audit.checks.spec_mismatch import outside_range
from dsource.profiling.audit.epoch import Column, Epoch, path_name
from dsource.profiling.audit.evidence import Evidence, ModeData
from dsource.profiling.audit.fitted_scales import fitted_to_eval
from dsource.profiling.audit.lines import line_like
from dsource.profiling.audit.pipeline import named
from dsource.profiling.audit.registry import APPLIED, CannotTell, Fault, Outcomes, Suspicion, check

# 0 to 1 against −1 to 1 is a factor of 2; strong noise, or another mix of classes, stays under about 1.6.
_CLEAR, _GROSS = 1.8, 8.0
_MIN_VALUES, _MANY_EXAMPLES, _PROBED_EXAMPLES = 20, 50, 512
_IMAGE_LIKE = 64
_FITS = (r"fit_transform|\.adapt\(|minmax_scale|zscore\(", r"[-/] ?\(?[\w.\[\]']*\.(mean|std|min|max|ptp)\(", r"scaler")


@dataclass(frozen=True)
class Scale:
    mean: float
    deviation: float
    low: float  # the 1st and 99th percentiles, which a few outliers do not move
    high: float

    def __str__(self) -> str:
        return f"{self.low:.3g} to {self.high:.3g} (mean {self.mean:.3g}, deviation {self.deviation:.3g})"

    def differs_grossly(self, other: "Scale") -> bool:
        sizes = [(np.hypot(one.mean, one.deviation), max(abs(one.low), abs(one.high))) for one in (self, other)]
        return all(_factor(*pair) >= _GROSS for pair in zip(*sizes, strict=True))

    def differs(self, other: "Scale") -> bool:
        spans = (self.high - self.low, other.high - other.low)
        stretched = min(_factor(self.deviation, other.deviation), _factor(*spans)) >= _CLEAR
        moves = np.array([self.low - other.low, self.high - other.high]) * np.sign(self.mean - other.mean)
        far = abs(self.mean - other.mean) > 1.2 * max(self.deviation, other.deviation)
        return stretched or (far and min(spans) > 0 and moves.min() > max(spans) / 4) or self.differs_grossly(other)


@check("scale-mismatch", follows_from=("source-mutated",))
def scale_mismatch(evidence: Evidence) -> Outcomes:
    train, held_out = evidence.train, evidence.eval
    if train.epochs and not any(_is_quantity(column, column) for column in train.first.of_role("features")):
        return
    if evidence.incomparable or not held_out:
        yield CannotTell(str(evidence.incomparable))
        return
    pairs = [(column, held_out.first.columns.get(column.path)) for column in train.first.of_role("features")]
    numeric = [(one, other) for one, other in pairs if other and _is_quantity(one, other)]
    yield APPLIED
    if not numeric:
        yield CannotTell("train and eval share no features that are floats or pixels")
    fitted = fitted_to_eval(train.first, held_out.first)
    faults = list(_in_spread(train, held_out, numeric))
    if fitted:
        kind = Fault if faults else Suspicion
        message = f"{faults[0].message} {fitted}" if faults else fitted
        fix = "Fit the scaler once, on train, and scale every split with it: `transform`, not `fit_transform`."
        yield kind(message, fix, held_out.root.trunk()[0], "eval", line_like(held_out, *_FITS))
    else:
        yield from faults or _in_one_column(train, held_out)


def _in_one_column(train: ModeData, held_out: ModeData) -> Iterator[Fault]:
    """Find a column of a table in other units, which the spread of all columns together hides."""
    for path, ours in train.sample.inputs.items():
        theirs = held_out.sample.arrays.get(path)
        if theirs is None or ours.ndim != 2 or theirs.shape[1:] != ours.shape[1:] or ours.dtype.kind != "f":
            continue
        if ours.shape[1] >= _IMAGE_LIKE or min(len(ours), len(theirs)) < _MANY_EXAMPLES:
            continue
        quartiles = [np.quantile(pixels.finite(values), [0.25, 0.75], axis=0) for values in (ours, theirs)]
        for column, (one, other) in enumerate(zip(quartiles[0].T, quartiles[1].T, strict=True)):
            # A flag that is seldom set has its quartiles on either side of a jump.
            is_quantity = min(len(np.unique(values[:, column])) for values in (ours, theirs)) >= _MIN_VALUES
            factors = _factor(np.ptp(one), np.ptp(other)), _factor(np.abs(one).max(), np.abs(other).max())
            if is_quantity and min(factors) >= _GROSS:
                yield Suspicion(
                    f"Half the values of {path_name(path)}[{column}] lie from {one[0]:.3g} to {one[1]:.3g} in train, "
                    f"but from {other[0]:.3g} to {other[1]:.3g} in eval.",
                    "Give both modes the same columns, in the same order and the same units.",
                    held_out.root.trunk()[0],
                    "eval",
                )


def _in_spread(train: ModeData, held_out: ModeData, numeric: list[tuple[Column, Column]]) -> Iterator[Fault]:
    for one, other in numeric:
        ours, theirs = _scale(one), _scale(other)
        if not (ours and theirs and ours.differs(theirs)) or _explained(train, one) or _explained(held_out, other):
            continue
        culprit = _parting(train, held_out, one.path)
        # One column may drift for real, as a date does. Many values at once, or a stage that did it, do not.
        is_wide = np.prod([size or _IMAGE_LIKE for size in one.shape]) >= _IMAGE_LIKE
        many = min(train.first.count, held_out.first.count) >= _MANY_EXAMPLES
        if ours.differs_grossly(theirs) or (many and (culprit or is_wide)):
            data, stage = culprit or (held_out, held_out.root.trunk()[0])
            where = "They differ as loaded."
            if culprit:
                where = f"They part at {named(stage)} in {data.mode}."
            yield Fault(
                f"{one.name} runs from {ours} in train, but from {theirs} in eval. {where}",
                "Apply the same scaling in both modes. Keras' random layers assume 0 to 255 unless given value_range.",
                stage,
                data.mode,
            )


def _is_quantity(one: Column, other: Column) -> bool:
    """Other integers are usually ids, whose size means nothing."""
    is_numeric = one["sample"].size and other["sample"].size
    return bool(is_numeric) and any(column.dtype.kind in "fV" or len(column.shape) > 1 for column in (one, other))


def _explained(data: ModeData, column: Column) -> bool:
    """Return whether non-finite or spec-mismatch already reports these values."""
    mostly_bad = column.non_finite().size > data.first.count / 2
    return mostly_bad or outside_range(column, data.declared.get(column.path)).size > 0


def _scale(column: Column | None) -> Scale | None:
    if column is None:
        return None
    values = column["sample"].astype(float)
    values = values[np.isfinite(values)]
    if len(values) < _MIN_VALUES:
        return None
    low, high = np.quantile(values, [0.01, 0.99])
    if low == high:  # Sparse features have their scale in the few values that are set.
        low, high = values.min(), values.max()
    values = values.clip(low, high)
    return Scale(float(values.mean()), float(values.std()), float(low), float(high))


def _factor(one: float, other: float) -> float:
    """Return the larger over the smaller, or 1 if either is zero, since a constant has no scale."""
    if min(one, other) <= 0:
        return 1.0
    return max(one, other) / min(one, other)


def _parting(train: ModeData, held_out: ModeData, path: KeyPath) -> tuple[ModeData, Stage] | None:
    """Return the first stage, after the last point where the two agree, that leaves the scale they shared."""
    ours, theirs = _scales_by_stage(train, path), _scales_by_stage(held_out, path)
    places = itertools.product(range(len(ours)), range(len(theirs)))
    agreeing = [(here + there, here, there) for here, there in places if not ours[here][1].differs(theirs[there][1])]
    if not agreeing:
        return None
    _, here, there = max(agreeing)
    for data, rest in ((train, ours[here + 1 :]), (held_out, theirs[there + 1 :])):
        if rest:
            return data, rest[0][0]
    return None


def _scales_by_stage(data: ModeData, path: KeyPath) -> list[tuple[Stage, Scale]]:
    """Return the scale after each stage that computes. It is read as late as possible, where it is best shuffled."""
    found = []
    chain = data.root.trunk()
    maker = chain[0]
    for stage, reader in itertools.zip_longest(chain, chain[1:]):
        if stage.function:
            maker = stage
        epoch = None
        if reader is None:
            epoch = data.first
        elif reader.function:
            epoch = data.pipeline.read_at(stage, _PROBED_EXAMPLES)
        if epoch and (scale := _scale(_counterpart(epoch, path))):
            found.append((maker, scale))
    return found


def _counterpart(epoch: Epoch, path: KeyPath) -> Column | None:
    """Return the same feature at an earlier stage: by its path, or else the largest array that is not an index."""
    numeric = [column for column in epoch.of_role("features") if column["sample"].size]
    numeric = [column for column in numeric if column.shape or column.dtype.kind == "f"]
    same = [column for column in numeric if column.path == path]
    return max(same or numeric, key=lambda column: np.prod([size or 1 for size in column.shape]), default=None)
