"""The target among the features: as a column, at a place in a window, or as ids that the model can copy."""

import itertools
import re
from collections.abc import Iterator

import numpy as np

from dsource.nest import KeyPath
from dsource.profiling.audit import pixels
from dsource.profiling.audit.epoch import path_name
from dsource.profiling.audit.evidence import Evidence
from dsource.profiling.audit.lines import line_like
from dsource.profiling.audit.predictors import Target, one_hot, targets_of
from dsource.profiling.audit.registry import APPLIED, CannotTell, Outcomes, Suspicion, check
from dsource.profiling.audit.sample import Sample
from dsource.profiling.audit.tokens import TokenTargets, keras_can_copy, shift_between
from dsource.usercode import Line

_LEAST_EXAMPLES, _LEAST_UNUSUAL, _MOST_EXAMPLES, _MOST_TARGETS = 30, 8, 1024, 256
# Of 1 − correlation. It allows for rounding, and is far below what the last step of a smooth series reaches.
_SAME = 1e-9
_NAMES_LABELS = r"(label|target)s?'?\]?(:| =) .*(clone|copy)\("


@check("target-leak")
def target_leak(evidence: Evidence) -> Outcomes:
    train = evidence.train
    if train.unread:
        yield CannotTell(train.unread)
        return
    yield from _in_tokens(evidence)
    sample = train.sample
    paths = [path for path in sample.inputs if _is_taken(evidence, path) and _is_table(sample, path)]
    for target in targets_of(train.first):
        if not paths or np.size(target.values[0]) > _MOST_TARGETS:
            continue
        counts = np.unique(target.values[:_MOST_EXAMPLES], return_counts=True, axis=0)[1]
        if counts.sum() < _LEAST_EXAMPLES or counts.sum() - counts.max() < _LEAST_UNUSUAL:
            yield CannotTell(f"{target.column.name} varies in too few examples")
            continue
        yield APPLIED
        matches = {path: _matches(sample.as_they_came(path)[:_MOST_EXAMPLES], target) for path in paths}
        copies = sum(int(found.any(axis=1).sum()) for found in matches.values())
        # If most features give the target away, it is a reconstruction, or the series is a straight line.
        if copies > sum(map(len, matches.values())) / 2:
            continue
        for path, found in matches.items():
            values = sample.as_they_came(path)
            if found.any() and not _is_shifted_sequence(values, target, found):
                index = np.unravel_index(np.flatnonzero(found.any(axis=1))[0], values.shape[1:])
                place = path_name(path)
                if values[0].size > 1:
                    place += f"[{', '.join(map(str, index))}]"
                yield Suspicion(
                    f"{place} gives {target.column.name} away in all {counts.sum():,} examples that were compared: "
                    "it holds the same values, or only rescaled or renumbered ones.",
                    "Take the target out of the features, as with `features.pop(name)`, or end each window before the "
                    "step that it predicts. If the model is meant to see it, pass --ignore target-leak.",
                    train.root.trunk()[0],
                    line=line_like(train, rf"\['{re.escape(str(path[-1]))}'\]"),
                )
                break


def _in_tokens(evidence: Evidence) -> Outcomes:
    """Judge sequences of ids by what reaches the loss, since many models shift their labels themselves."""
    for tokens in evidence.training.watched.losses.tokens[:1] or _tokens_by_shapes(evidence):
        if isinstance(tokens, CannotTell):
            yield tokens
        else:
            yield from copied_tokens(tokens, line_like(evidence.train, _NAMES_LABELS))


def copied_tokens(tokens: TokenTargets, where_labelled: Line | None = None) -> Outcomes:
    yield APPLIED
    if tokens.shift == 0 and tokens.can_copy is not False:
        yield Suspicion(
            "The targets that reach the loss are the model's own input ids, place by place, so it learns to copy.",
            "Shift the targets by one, in the data or in the loss: compare `logits[:, :-1]` with `ids[:, 1:]`.",
            line=where_labelled or tokens.line,
        )
    elif tokens.can_copy:
        yield Suspicion(
            "Each target is the next input id, and the prediction depends on that id, so the model can copy it.",
            "Let each place see only those before it: use a causal mask, and no bidirectional layer.",
            line=tokens.line,
        )


def _tokens_by_shapes(evidence: Evidence) -> Iterator[TokenTargets | CannotTell]:
    """Where the loss shows no values, go by the batches, and by whether it takes their labels at full length."""
    train, training = evidence.train, evidence.training
    originals, targets = train.first.originals, train.sample.target_paths
    columns = {path: originals.dense(path) for path in originals.paths}
    rows = {path: each[:256] for path, each in columns.items() if each is not None and each.dtype.kind in "iu"}
    rows = {path: each.reshape(len(each), -1) for path, each in rows.items() if each.squeeze().ndim == 2}
    for target, path in itertools.product(targets, rows):
        if path in targets or target not in rows or rows[path].shape != rows[target].shape:
            continue
        ids, labels = rows[path], rows[target]
        shift = shift_between(ids, labels, labels > 0)
        if shift not in (0, 1):
            continue
        calls = [call for call in evidence.loss_calls if "entropy" in call.name or "nll" in call.name]
        if training.model is not None:  # Other fits have other losses.
            calls = [call for call in calls if call.line == training.call]
        is_whole = any(call.target[1:2] == ids.shape[1:] for call in calls)
        if is_whole and training.model is not None:
            yield TokenTargets(shift, keras_can_copy(training.model, ids, shift), training.call)
        elif shift == 0 and is_whole and not line_like(train, r"roll\(|shift|\b1:|:-1"):
            yield TokenTargets(shift, None, calls[0].line)
        elif shift == 0:
            yield CannotTell("the labels are the input ids, and no loss was seen to show whether they are shifted")


def _is_table(sample: Sample, path: KeyPath) -> bool:
    return len(sample.shapes[path]) < 3 or path not in sample.pictures


def _is_taken(evidence: Evidence, path: KeyPath) -> bool:
    """Return False for an entry of a dict that the model has no input for."""
    inputs = getattr(evidence.training.model, "input", None)
    return not isinstance(inputs, dict) or len(path) < 2 or path[1] in inputs


def _matches(values: np.ndarray, target: Target) -> np.ndarray:
    """Return (feature columns, target columns): whether the one is the other in another scale or code."""
    columns = pixels.finite(values.reshape(len(values), -1)).astype(float)
    answers = target.values[: len(values)]
    if not target.is_class:
        return np.abs(_unit_columns(columns).T @ _unit_columns(answers.astype(float))) > 1 - _SAME
    firsts, numbers = np.unique(answers, return_index=True, return_inverse=True)[1:]
    is_fixed_by_class = np.all(columns == columns[firsts][numbers], axis=0)
    codes = np.sort(columns[firsts], axis=0)
    found = is_fixed_by_class & np.all(np.diff(codes, axis=0) > 0, axis=0)
    if not found.any() and 2 < len(firsts) <= min(_MOST_TARGETS, is_fixed_by_class.sum()):
        is_indicator = _unit_columns(columns).T @ _unit_columns(one_hot(answers).astype(float)) > 1 - _SAME
        if is_indicator.any(axis=0).all():  # The classes are there as dummy columns. They count as one feature.
            found[is_indicator[:, 0].argmax()] = True
    return found[:, None]


def _unit_columns(columns: np.ndarray) -> np.ndarray:
    centred = columns - columns.mean(axis=0)
    return centred / np.maximum(np.linalg.norm(centred, axis=0), 1e-30)


def _is_shifted_sequence(values: np.ndarray, target: Target, found: np.ndarray) -> bool:
    """Return whether the target is a sequence of its own, as next tokens are, which shares steps with the input."""
    size = np.size(target.values[0])
    if target.is_class or size == 1:
        return False
    if size >= values[0].size or np.array_equal(target.values, np.round(target.values)):
        return True
    is_as_long = values.ndim > 2 and target.column.shape[0] in values.shape[1:]
    return (is_as_long or size > values[0].size / 2) and not found.any(axis=0).all()
