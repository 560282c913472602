"""Splits that give one class different numbers."""

from collections.abc import Mapping

import numpy as np
import scipy

from dsource.profiling.audit import pixels
from dsource.profiling.audit.evidence import Evidence, ModeData
from dsource.profiling.audit.lines import line_like
from dsource.profiling.audit.predictors import Components, Target, distinct_rows, feature_table, targets_of
from dsource.profiling.audit.registry import APPLIED, CannotTell, Fault, Outcomes, Suspicion, check, listed
from dsource.profiling.reports.record import Picture

_FIX = (
    "Number the classes once, from one sorted list, and use it for every split: pass `class_names`, or reuse the "
    "training encoder. A folder that one split lacks shifts all later numbers."
)
_NUMBERS = r"from_directory|ImageFolder|fit_transform|factorize|return_inverse|cat\.codes|enumerate\(|\.index\("
_LEAST_TRAINED, _LEAST_TESTED, _MOST_CLASSES = 100, 30, 500


@check("class-numbering", follows_from=("source-mutated", "encoding-differs"))
def class_numbering(evidence: Evidence) -> Outcomes:
    train, held_out = evidence.train, evidence.eval
    if train.epochs and not any(target.is_class for target in targets_of(train.first)):
        return
    if evidence.incomparable or not held_out:
        yield CannotTell(str(evidence.incomparable))
        return
    tested = {target.column.path: target for target in targets_of(held_out.first)}
    ours, theirs = _numbers_by_name(train), _numbers_by_name(held_out)
    moved = [name for name in theirs if ours.get(name, theirs[name]) != theirs[name]]
    for target in targets_of(train.first):
        other = tested.get(target.column.path)
        if not (other and target.is_class and other.values.dtype.kind == target.values.dtype.kind == "i"):
            continue
        yield APPLIED
        if moved:
            changes = listed(f"{name} is {ours[name]} in train but {theirs[name]} in eval" for name in moved[:3])
            yield Fault(
                f"{len(moved):,} of the {len(theirs):,} classes of eval have other numbers in train: {changes}.",
                _FIX,
                held_out.root.trunk()[0],
                "eval",
                picture=_picture(train, held_out, target, other, [theirs[name] for name in moved]),
            )
            return
        outcomes = list(_by_prediction(train, held_out, target, other))
        if any(isinstance(outcome, Fault) for outcome in outcomes):
            yield from outcomes
        else:
            yield from list(_by_relations(evidence, held_out, target)) or outcomes


def _by_relations(evidence: Evidence, held_out: ModeData, target: Target) -> Outcomes:
    """Go by each word or category alone, from which a model over the raw numbers learns nothing."""
    for comparison in evidence.comparisons:
        if comparison.label != target.column.name or not comparison.relations:
            continue
        yield APPLIED
        if comparison.blames_the_classes:
            yield Suspicion(
                f"The features are related to {comparison.label} in train and in eval, but in the same way only once "
                "eval's classes are renumbered.",
                _FIX,
                held_out.root.trunk()[0],
                "eval",
                line_like(held_out, _NUMBERS),
            )


def _numbers_by_name(data: ModeData) -> dict[str, int]:
    """Return the numbering that Keras' readers of folders leave on the data set that they return."""
    numbers = getattr(data.users_object, "class_indices", None)
    if isinstance(numbers, Mapping):
        return dict(numbers)
    if data.pipeline.shows_stages and data.root.called.endswith("_from_directory"):
        names = getattr(data.users_object, "class_names", None) or ()
        return {name: number for number, name in enumerate(names)}
    return {}


def _by_prediction(train: ModeData, held_out: ModeData, target: Target, other: Target) -> Outcomes:
    """Learn the classes from train, and see whether eval fits far better under other numbers."""
    rows, tested = distinct_rows(train.first), distinct_rows(held_out.first)
    paths = [path for path in train.sample.inputs if path in held_out.sample.arrays]
    classes, numbers = np.unique(target.values[rows], return_inverse=True)
    given, given_numbers = np.unique(other.values[tested], return_inverse=True)
    if len(rows) < _LEAST_TRAINED or len(tested) < _LEAST_TESTED or max(len(classes), len(given)) > _MOST_CLASSES:
        yield CannotTell("there are too few examples of each class")
        return
    if not paths:
        yield CannotTell("train and eval share no features that are numbers of one shape")
        return
    table, eval_table = feature_table(train.first, paths)[rows], feature_table(held_out.first, paths)[tested]
    if table.shape[1] != eval_table.shape[1]:
        yield CannotTell("the features have other shapes in train than in eval")
        return
    components = Components(table, min(40, len(rows) // 8))
    points = components(table)
    is_kept_back = np.random.default_rng(0).random(len(rows)) < 0.3
    guesses = _classify(points[~is_kept_back], numbers[~is_kept_back], points[is_kept_back], len(classes))
    recalls = [np.mean(guesses[numbers[is_kept_back] == each] == each) for each in np.unique(numbers[is_kept_back])]
    skill, chance = float(np.mean(recalls)), 1 / len(classes)
    if skill < chance + 0.15:
        yield CannotTell("a simple model cannot tell the classes apart")
        return
    guesses = _classify(points, numbers, components(eval_table), len(classes))
    confusion = np.zeros((len(given), len(classes)))
    np.add.at(confusion, (given_numbers, guesses), 1)
    is_same = given[:, None] == classes
    here, there = scipy.optimize.linear_sum_assignment(confusion + 0.5 * is_same, maximize=True)
    # A class that train lacks has to look like some other. That is for class-coverage to report.
    moved = ~is_same[here, there] & is_same[here].any(axis=1)
    involved = confusion[here[moved]].sum()
    before, after = (confusion * is_same)[here[moved]].sum(), confusion[here, there][moved].sum()
    # On shifted data a model confuses classes too, but no renumbering then brings its skill back.
    is_restored = np.mean(confusion[here, there] / confusion[here].sum(axis=1)) > chance + 0.7 * (skill - chance)
    if is_restored and after - before > max(4 * np.sqrt(after + before), 0.25 * involved) and before < after / 2.5:
        pairs = list(zip(given[here[moved]], classes[there[moved]], strict=True))
        yield Suspicion(
            f"Eval's classes of {target.column.name} look like other classes of train: "
            f"{listed(f'{mine} like {match}' for mine, match in pairs)}. A simple model that learned from train gets "
            f"{before / involved:.0%} of those examples right, and {after / involved:.0%} once they are renumbered.",
            _FIX,
            held_out.root.trunk()[0],
            "eval",
            line_like(held_out, _NUMBERS),
            _picture(train, held_out, target, other, given[here[moved]].tolist()),
        )


def _classify(points: np.ndarray, numbers: np.ndarray, asked: np.ndarray, classes: int) -> np.ndarray:
    """Return the class of each asked point, by linear discriminants with all classes equally likely."""
    counts = np.bincount(numbers, minlength=classes)
    means = np.zeros((classes, points.shape[1]))
    np.add.at(means, numbers, points)
    means /= np.maximum(counts, 1)[:, None]
    within = points - means[numbers]
    weights = np.linalg.solve(within.T @ within / len(points) + 0.01 * np.eye(points.shape[1]), means.T)
    scores = asked @ weights - np.sum(means * weights.T, axis=1) / 2
    scores[:, counts == 0] = -np.inf
    return scores.argmax(axis=1)


def _picture(train: ModeData, held_out: ModeData, target: Target, other: Target, moved: list[int]) -> Picture | None:
    path = next((path for path in train.sample.input_pictures if path in held_out.sample.pictures), None)
    shared = [number for number in moved if number in target.values and number in other.values][:2]
    if path is None or not shared:
        return None
    rows = []
    for number in shared:
        rows.append(train.sample.pictures[path][target.values == number][:8])
        rows.append(held_out.sample.pictures[path][other.values == number][:8])
    caption = ", then ".join(f"class {number} in train and in eval" for number in shared)
    return Picture(caption=f"Row by row: {caption}.", png=pixels.contact_sheet(rows))
