"""Whether ids, categories and numbers relate to the label in the same way in train and in eval.

Each split is cut in two halves, and each term's effect on the label is measured in all four. The product of two
halves' effects shows a real relation and no noise, so the relations can be compared however weak or many they are.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import scipy

from dsource.nest import KeyPath
from dsource.profiling.audit import pixels
from dsource.profiling.audit.epoch import Epoch, path_name
from dsource.profiling.audit.labels import EXAMPLES_PER_CLASS, class_values

LEAST_EXAMPLES = 60
_MOST_EXAMPLES, _MOST_STEPS, _MOST_PLACES = 10_000, 256, 200_000
_MOST_CLASSES, _MOST_CODES, _WIDEST_TABLE = 32, 1000, 128
_RELATED, _DIFFERENT = 4.0, 5.0  # in standard deviations
# Of the correlation between the splits' effects. Those of quantities drift more by themselves than those of codes.
_CODES_ALIKE, _QUANTITIES_ALIKE = 0.8, 0.5

Pair = tuple[np.ndarray, np.ndarray]  # train, then eval


@dataclass(frozen=True)
class Relation:
    """The effects of some terms, such as the ids of a column, on the label."""

    name: str
    kind: str  # "ids", "codes", or "columns" for several taken together
    terms: np.ndarray
    effects: np.ndarray  # (4, terms, answers): in the two halves of train, then in those of eval
    noise: np.ndarray  # (4, terms): the variance of each
    alike: float

    @property
    def is_clear(self) -> bool:
        """Whether both splits show a relation, and about as strong a one, as they do however they are numbered."""
        effects, noise = self.effects, self.noise
        in_train, in_eval = self._product(effects[0], effects[1]), self._product(effects[2], effects[3])
        if in_train < _RELATED * self._deviation(noise[0] * noise[1]):
            return False
        return in_eval > _RELATED * self._deviation(noise[2] * noise[3]) and 1 / 4 < in_eval / in_train < 4

    @property
    def correlation(self) -> float:
        """1 if the terms have the same effects in both splits, and 0 if the one's say nothing of the other's."""
        effects = self.effects
        shared = self._product(effects[:2].mean(axis=0), effects[2:].mean(axis=0))
        strengths = self._product(effects[0], effects[1]) * self._product(effects[2], effects[3])
        return float(np.clip(shared / np.sqrt(strengths), -1, 1))

    @property
    def differs(self) -> bool:
        effects, noise = self.effects, self.noise
        gap = self._product(effects[0] - effects[2], effects[1] - effects[3])
        by_chance = self._deviation((noise[0] + noise[2]) * (noise[1] + noise[3]))
        return self.correlation < self.alike and gap > _DIFFERENT * by_chance

    @property
    def between_answers(self) -> np.ndarray:
        """How alike the effects on each answer in train are to those on each answer in eval."""
        return (self.effects[:2].mean(axis=0) * self._weights[:, None]).T @ self.effects[2:].mean(axis=0)

    def with_answers_of_eval(self, order: np.ndarray) -> "Relation":
        return replace(self, effects=np.concatenate([self.effects[:2], self.effects[2:, :, order]]))

    def most_different(self) -> np.ndarray:
        """Return the terms, with the one whose effect differs most first."""
        gaps = np.sum((self.effects[0] - self.effects[2]) * (self.effects[1] - self.effects[3]), axis=1)
        return self.terms[np.argsort(-gaps * self._weights)]

    @property
    def _weights(self) -> np.ndarray:
        return 1 / self.noise.sum(axis=0)

    def _product(self, one: np.ndarray, other: np.ndarray) -> float:
        return float(self._weights @ np.sum(one * other, axis=1))

    def _deviation(self, variances: np.ndarray) -> float:
        answers = self.effects.shape[2]
        # The answers of two classes are one and the same, and so vary together.
        return float(np.sqrt((4 if answers == 2 else answers) * (self._weights**2 @ variances)))


@dataclass(frozen=True)
class Comparison:
    label: str
    is_class: bool
    relations: list[Relation]  # those that are clear

    @property
    def different(self) -> list[Relation]:
        return [relation for relation in self.relations if relation.differs]

    @property
    def blames_the_classes(self) -> bool:
        """Whether renumbering eval's classes makes all agree. One column alone is as likely the renumbered one."""
        different = self.different
        if not self.is_class or not different:
            return False
        is_one_column = sum(each.kind == "codes" for each in different) == 1
        if is_one_column and all(each.alike == _CODES_ALIKE for each in different):
            return False
        order = scipy.optimize.linear_sum_assignment(sum(each.between_answers for each in different), maximize=True)[1]
        renumbered = [relation.with_answers_of_eval(order) for relation in self.relations]
        return all(relation.correlation > _CODES_ALIKE for relation in renumbered)


@dataclass(frozen=True)
class _Answers:
    """A label as standardized columns, with each row's half. Rows that are not independent count as fewer."""

    values: np.ndarray
    halves: np.ndarray
    rows_per_observation: float

    def __getitem__(self, rows: np.ndarray) -> "_Answers":
        return replace(self, values=self.values[rows], halves=self.halves[rows])


class _Split:
    """The first examples of an epoch, without those that oversampling or a further pass brings again."""

    def __init__(self, epoch: Epoch) -> None:
        self.epoch = epoch
        count = min(epoch.originals.count, _MOST_EXAMPLES)
        self.rows = np.sort(np.unique(epoch.whole_keys[:count], return_index=True)[1])
        if len(self.rows) > 1.02 * len(np.unique(epoch.keys[:count])):
            self.rows = np.arange(count)  # Equal features come with several labels, so they are different cases.

    def ids(self, path: KeyPath, filler: int) -> np.ndarray:
        return self.epoch.originals.rows(path).padded(_MOST_EXAMPLES, _MOST_STEPS, filler)[self.rows]


def compare(train: Epoch, held_out: Epoch) -> Iterator[Comparison]:
    """Yield a comparison for each label that is a class, a few numbers or a sequence of ids."""
    splits = [_Split(train), _Split(held_out)]
    targets = train.sample.target_paths
    shared = [path for path in train.originals.paths if path in held_out.originals.paths]
    features = [path for path in shared if path[0] == "features" and path not in targets]
    features = [path for path in features if path not in train.sample.pictures]
    for target in targets if features else ():
        if target not in held_out.columns or target in train.sample.pictures:
            continue
        classes = _classes(splits, target)
        if classes:
            relations = _by_example(splits, features, _class_answers(classes))
        elif target in shared and _are_ids(splits, target):
            relations = _by_place(splits, features, target)
        elif target in shared and (numbers := _tables(splits, target)) and numbers[0].shape[1] <= _MOST_CLASSES:
            relations = _by_example(splits, features, [_answers(values, np.zeros(len(values))) for values in numbers])
        else:
            continue
        yield Comparison(path_name(target), bool(classes), [each for each in relations if each and each.is_clear])


def _classes(splits: list[_Split], path: KeyPath) -> Pair | None:
    ours, theirs = (class_values(split.epoch.columns[path]) for split in splits)
    if ours is None or theirs is None or [len(ours), len(theirs)] != [split.epoch.count for split in splits]:
        return None
    if ours.dtype.kind != theirs.dtype.kind or len(np.unique(ours)) > len(ours) / EXAMPLES_PER_CLASS:
        return None
    return ours[splits[0].rows], theirs[splits[1].rows]


def _class_answers(classes: Pair) -> list[_Answers]:
    names, counts = np.unique(classes[0], return_counts=True)
    commonest = names[np.argsort(-counts)[:_MOST_CLASSES]]
    kept = commonest[np.isin(commonest, classes[1])]
    return [_answers((values[:, None] == kept).astype(float), values) for values in classes]


def _answers(values: np.ndarray, groups: np.ndarray) -> _Answers:
    """Cut each group in two where it stands. Neighbours that are alike, as one patient's are, then share a half."""
    halves = np.zeros(len(values), bool)
    for group in np.unique(groups):
        rows = np.flatnonzero(groups == group)
        halves[rows[len(rows) // 2 :]] = True
    values = _standardized(values)
    is_sorted_by_class = 0 < np.sum(groups[1:] != groups[:-1]) < len(np.unique(groups))
    memory = 0.0
    if values.size and not is_sorted_by_class:
        memory = float(np.clip(np.mean(values[1:] * values[:-1]), 0, 0.99))
    return _Answers(values, halves, (1 + memory) / (1 - memory))


def _standardized(table: np.ndarray) -> np.ndarray:
    return (table - table.mean(axis=0)) / np.maximum(table.std(axis=0), 1e-12)


def _are_ids(splits: list[_Split], path: KeyPath) -> bool:
    """Return whether each example is a row of whole numbers, other than counts or flags."""
    rows = splits[0].epoch.originals.rows(path)
    is_row = sum(size != 1 for size in splits[0].epoch.columns[path].shape) == 1 and rows.sizes.max() >= 4
    values = rows.values[:100_000]
    return is_row and np.array_equal(values, np.round(values)) and len(np.unique(values)) > 4


def _tables(splits: list[_Split], path: KeyPath) -> Pair | None:
    """Return a column as (examples, numbers) in each split. A window gives its last step."""
    tables = []
    for split in splits:
        values = split.epoch.originals.dense(path)
        if values is None or values.ndim > 3 or not values.size:
            return None
        if values.ndim == 3:
            values = values[:, -1]
        tables.append(pixels.finite(values[split.rows].reshape(len(split.rows), -1)))
    return (tables[0], tables[1]) if tables[0].shape[1] == tables[1].shape[1] else None


def _by_example(splits: list[_Split], paths: list[KeyPath], answers: list[_Answers]) -> Iterator[Relation | None]:
    names: list[str] = []
    narrow: list[Pair] = []
    for path in paths:
        if _are_ids(splits, path):
            ours, theirs = (split.ids(path, 0) for split in splits)
            yield _of_ids(path_name(path), "ids", (ours, theirs), answers)
        tables = _tables(splits, path)
        if tables is None:
            continue
        width = tables[0].shape[1]
        if width <= _WIDEST_TABLE:
            names += [path_name(path) + f"[{column}]" * (width > 1) for column in range(width)]
            narrow.append(tables)
        elif np.mean(tables[0] == 0) > 0.8:  # A place for each word or category.
            present = [scipy.sparse.csr_array(table != 0, dtype=float) for table in tables]
            yield _relation(path_name(path), "columns", np.arange(width), present, answers, _CODES_ALIKE)
    if narrow:
        ours, theirs = (np.hstack(parts).astype(float) for parts in zip(*narrow, strict=True))
        yield from _of_table(np.array(names), (ours, theirs), answers)


def _of_table(names: np.ndarray, tables: Pair, answers: list[_Answers]) -> Iterator[Relation | None]:
    distinct = np.array([len(np.unique(column)) for column in tables[0].T])
    is_code = distinct <= min(_MOST_CODES, len(tables[0]) / 8)
    quantities = [_standardized(table[:, ~is_code]) for table in tables]
    if 0 < np.sum(~is_code) <= min(map(len, tables)) / 10:
        # What the quantities explain is only noise to the codes.
        rest = [_without(known, each) for known, each in zip(quantities, answers, strict=True)]
    else:
        rest = answers
    for column in np.flatnonzero(is_code):
        ours, theirs = (table[:, [column]] for table in tables)
        yield _of_ids(names[column], "codes", (ours, theirs), rest)
    for chosen in (distinct == 2, ~is_code):
        if chosen.any():
            columns = [_standardized(table[:, chosen]) for table in tables]
            # Columns that move together are one piece of evidence.
            overlap = np.sum(np.square(columns[0].T @ columns[0] / len(columns[0]))) / chosen.sum()
            fewer = [replace(each, rows_per_observation=each.rows_per_observation * overlap**0.5) for each in answers]
            alike = _CODES_ALIKE if is_code[chosen].all() else _QUANTITIES_ALIKE
            yield _relation("the features", "columns", names[chosen], columns, fewer, alike)


def _without(known: np.ndarray, answers: _Answers) -> _Answers:
    explained = known @ np.linalg.lstsq(known, answers.values, rcond=1e-6)[0]
    # A perfect fit leaves only rounding, which must not be blown up.
    rest = answers.values - explained
    return replace(answers, values=rest / np.maximum(rest.std(axis=0), 0.1))


def _by_place(splits: list[_Split], paths: list[KeyPath], target: KeyPath) -> Iterator[Relation | None]:
    """Relate each id to the label at its place, or to the next one if the labels are the ids themselves."""
    for path in paths:
        if not _are_ids(splits, path):
            continue
        rows = [(split.ids(path, -1), split.ids(target, -1)) for split in splits]
        if any(ids.shape != labels.shape for ids, labels in rows):
            continue
        places = [(ids.ravel()[:_MOST_PLACES], labels.ravel()[:_MOST_PLACES]) for ids, labels in rows]
        if np.mean(places[0][0] == places[0][1], where=places[0][1] >= 0) > 0.9:
            places = [(ids[:-1], labels[1:]) for ids, labels in places]
        (ours, our_labels), (theirs, their_labels) = ((ids[labels >= 0], labels[labels >= 0]) for ids, labels in places)
        if min(len(ours), len(theirs)) >= LEAST_EXAMPLES:
            answers = _class_answers((our_labels, their_labels))
            yield _of_ids(path_name(path), "ids", (ours[:, None], theirs[:, None]), answers)


def _of_ids(name: str, kind: str, tables: Pair, answers: list[_Answers]) -> Relation | None:
    """Give each id that both splits have a column, which says whether a row holds it."""
    terms = np.intersect1d(*tables)
    if len(terms) < 2:
        return None
    matrices, kept = [], []
    for table, each in zip(tables, answers, strict=True):
        rows, places = np.nonzero(np.isin(table, terms))
        entries = np.ones(len(rows)), (rows, np.searchsorted(terms, table[rows, places]))
        # Without the rows of other codes, a code is measured against the same ones in both splits.
        used = np.unique(rows)
        matrices.append(scipy.sparse.csr_array(entries, shape=(len(table), len(terms)))[used].sign())
        kept.append(each[used])
    return _relation(name, kind, terms, matrices, kept, _CODES_ALIKE)


def _relation(
    name: str, kind: str, terms: np.ndarray, matrices: list[np.ndarray], answers: list[_Answers], alike: float
) -> Relation | None:
    """Measure the slope of the answers on each column of the matrices, which are dense or sparse."""
    effects, noise = [], []
    for matrix, each in zip(matrices, answers, strict=True):
        for rows in (np.flatnonzero(~each.halves), np.flatnonzero(each.halves)):
            if len(rows) < LEAST_EXAMPLES / 4:
                return None
            part, values = matrix[rows], each.values[rows]
            spread = (part * part).sum(axis=0) - part.sum(axis=0) ** 2 / len(rows)
            spread[spread < 0.1] = np.nan
            effects.append(part.T @ (values - values.mean(axis=0)) / spread[:, None])
            noise.append(each.rows_per_observation / spread)
    varies = np.isfinite(noise).all(axis=0)
    if not varies.any() or not answers[0].values.shape[1]:
        return None
    return Relation(name, kind, terms[varies], np.array(effects)[:, varies], np.array(noise)[:, varies], alike)
