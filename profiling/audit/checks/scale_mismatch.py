"""Train and eval features on clearly different scales, with the stage where they part."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from dsource.profiling.audit import tree
from dsource.profiling.audit.checks.spec_mismatch import outside_range
from dsource.profiling.audit.registry import CannotTell, Fault, Outcomes, check, named

if TYPE_CHECKING:
    from dsource.pipeline.tfdata.stage import Stage
    from dsource.profiling.audit.epoch import Column, Epoch, Path
    from dsource.profiling.audit.evidence import Evidence
    from dsource.profiling.audit.mode_data import ModeData

# 0 to 1 against −1 to 1 is a factor of 2; strong noise, or another mix of classes, stays under about 1.6.
_CLEAR, _GROSS = 1.8, 8.0
_MIN_VALUES, _MANY_EXAMPLES, _PROBED_EXAMPLES = 20, 50, 512
_IMAGE_LIKE = 64


@dataclass(frozen=True)
class Scale:
    mean: float
    deviation: float
    low: float  # the 1st and 99th percentiles, which a few outliers do not move
    high: float

    def __str__(self) -> str:
        return f"{self.low:.3g} to {self.high:.3g} (mean {self.mean:.3g}, deviation {self.deviation:.3g})"

    def differs_grossly(self, other: Scale) -> bool:
        sizes = [(np.hypot(s.mean, s.deviation), max(abs(s.low), abs(s.high))) for s in (self, other)]
        return all(_factor(*pair) >= _GROSS for pair in zip(*sizes, strict=True))

    def differs(self, other: Scale) -> bool:
        spans = (self.high - self.low, other.high - other.low)
        stretched = min(_factor(self.deviation, other.deviation), _factor(*spans)) >= _CLEAR
        moves = np.array([self.low - other.low, self.high - other.high]) * np.sign(self.mean - other.mean)
        far = abs(self.mean - other.mean) > 1.2 * max(self.deviation, other.deviation)
        return stretched or (far and min(spans) > 0 and moves.min() > max(spans) / 4) or self.differs_grossly(other)


@check("scale-mismatch")
def scale_mismatch(evidence: Evidence) -> Outcomes:
    train, held_out = evidence.train, evidence.eval
    if evidence.incomparable or not held_out:
        yield CannotTell(str(evidence.incomparable))
        return
    pairs = [(column, held_out.first.columns.get(column.path)) for column in train.first.of_role("features")]
    numeric = [(one, other) for one, other in pairs if other and _is_quantity(one, other)]
    if not numeric:
        yield CannotTell("train and eval share no features that are floats or pixels")
    for one, other in numeric:
        ours, theirs = _scale(one), _scale(other)
        if not (ours and theirs and ours.differs(theirs)) or _explained(train, one) or _explained(held_out, other):
            continue
        culprit = _parting(train, held_out, one.path)
        # One column may drift for real, as a date does. Many values at once, or a stage that did it, do not.
        is_wide = np.prod([size or _IMAGE_LIKE for size in one.shape]) >= _IMAGE_LIKE
        many = min(train.first.count, held_out.first.count) >= _MANY_EXAMPLES
        if ours.differs_grossly(theirs) or (many and (culprit or is_wide)):
            data, stage = culprit or (held_out, held_out.root and tree.trunk(held_out.root)[0])
            where = f"They part at {named(stage)} in {data.mode}." if culprit and stage else "They differ as loaded."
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
    """Whether non-finite or spec-mismatch already reports these values."""
    mostly_bad = column.non_finite().size > data.first.count / 2
    return mostly_bad or outside_range(column, data.declared.get(column.path)).size > 0


def _scale(column: Column | None) -> Scale | None:
    values = column["sample"].astype(float) if column else np.empty(0)
    values = values[np.isfinite(values)]
    if len(values) < _MIN_VALUES:
        return None
    low, high = np.quantile(values, [0.01, 0.99])
    if low == high:  # Sparse features have their scale in the few values that are set.
        low, high = values.min(), values.max()
    values = values.clip(low, high)
    return Scale(float(values.mean()), float(values.std()), float(low), float(high))


def _factor(one: float, other: float) -> float:
    """1 if either is zero, since a constant has no scale."""
    return max(one, other) / min(one, other) if min(one, other) > 0 else 1.0


def _parting(train: ModeData, held_out: ModeData, path: Path) -> tuple[ModeData, Stage] | None:
    """The first stage, after the last point where the two agree, that leaves the scale they shared."""
    ours, theirs = _scales_by_stage(train, path), _scales_by_stage(held_out, path)
    agreeing = [
        (i + j, i, j)
        for i, (_, one) in enumerate(ours)
        for j, (_, other) in enumerate(theirs)
        if not one.differs(other)
    ]
    if not agreeing:
        return None
    _, i, j = max(agreeing)
    rests = ((train, ours[i + 1 :]), (held_out, theirs[j + 1 :]))
    return next(((data, stage) for data, rest in rests for stage, _ in rest[:1] if stage), None)


def _scales_by_stage(data: ModeData, path: Path) -> list[tuple[Stage | None, Scale]]:
    if not (data.pipeline and data.root):
        return [(None, scale)] if (scale := _scale(data.first.columns[path])) else []
    # Each stage that computes is read as late as possible, where it is best shuffled.
    found: list[tuple[Stage | None, Scale]] = []
    chain = tree.trunk(data.root)
    maker = chain[0]
    for stage, reader in zip(chain, [*chain[1:], None], strict=True):
        maker = stage if stage.function else maker
        if reader is None or reader.function:
            epoch = data.pipeline.read_at(stage, _PROBED_EXAMPLES) if reader else data.first
            if epoch and (scale := _scale(_counterpart(epoch, path))):
                found.append((maker, scale))
    return found


def _counterpart(epoch: Epoch, path: Path) -> Column | None:
    """The same feature at an earlier stage: by its path, or else the largest array that is not an index."""
    numeric = [column for column in epoch.of_role("features") if column["sample"].size]
    numeric = [column for column in numeric if column.shape or column.dtype.kind == "f"]
    same = [column for column in numeric if column.path == path]
    return max(same or numeric, key=lambda column: np.prod([size or 1 for size in column.shape]), default=None)
