"""Classes in eval that training never sees."""

import math

import numpy as np

from dsource.profiling.audit.evidence import Evidence
from dsource.profiling.audit.labels import class_values, classes_in
from dsource.profiling.audit.registry import APPLIED, CannotTell, Fault, Outcomes, Remark, check, listed, out_of


@check("class-coverage", follows_from=("source-mutated",))
def class_coverage(evidence: Evidence) -> Outcomes:
    train, held_out = evidence.train, evidence.eval
    if train.epochs and not classes_in(train.first, train.declared):
        return
    if evidence.incomparable or not held_out:
        yield CannotTell(str(evidence.incomparable))
        return
    for path, classes in classes_in(train.first, train.declared).items():
        if path not in held_out.first.columns:
            continue
        tested = class_values(held_out.first.columns[path])
        if tested is None or tested.dtype.kind != classes.values.dtype.kind:
            continue
        yield APPLIED
        later = [class_values(epoch.columns[path]) for epoch in train.epochs[1:] if path in epoch.columns]
        seen = np.concatenate([classes.values, *(values for values in later if values is not None)])
        unseen = tested[~np.isin(tested, seen)]
        if classes.names and unseen.dtype.kind == "i":  # The others are spec-mismatch's.
            unseen = unseen[(unseen >= 0) & (unseen < len(classes.names))]
        if not unseen.size:
            continue
        message = (
            f"{out_of(len(unseen), len(tested))} eval examples have a class of {classes.column.name} that none of "
            f"{len(classes.values):,} training examples has: {listed(map(classes.name_of, np.unique(unseen)))}."
        )
        if not train.seen_all:
            yield CannotTell(f"only {train.first.count:,} training examples were read, without some classes of eval")
        elif len(unseen) <= _by_chance(classes.values, len(tested)):
            yield Remark(f"{message} Classes that rare can miss a random split by chance.")
        else:
            choosers = [stage for stage in train.root.data_stages() if stage.traits.splits or stage.kind == "filter"]
            yield Fault(
                message,
                "Shuffle or stratify before splitting, and filter and number the classes alike in both modes.",
                next(reversed(choosers), train.root.trunk()[0]),
            )


def _by_chance(trained: np.ndarray, tested: int) -> float:
    """Return the most examples of unseen classes that a random split would plausibly put in eval (Good and Turing)."""
    counts = np.unique(trained, return_counts=True)[1]
    expected = tested * (np.sum(counts == 1) + 1) / len(trained)
    return 1 + 2 * expected + 4 * math.sqrt(expected)
