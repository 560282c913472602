"""Labels that have parted from their examples, so that nothing predicts them."""

import numpy as np
import scipy

from dsource.profiling.audit import pixels
from dsource.profiling.audit.evidence import Evidence, ModeData
from dsource.profiling.audit.lines import line_like
from dsource.profiling.audit.predictors import Components, Target, distinct_rows, feature_table, one_hot, targets_of
from dsource.profiling.audit.registry import APPLIED, CannotTell, Outcomes, Suspicion, check
from dsource.profiling.reports.record import Picture

_LEAST_EXAMPLES = 250
_LEAST_UNUSUAL = {"train": 100, "eval": 30}  # examples without the commonest value
_WIDEST_TABLE, _MOST_CODES, _MOST_CLASSES = 64, 128, 256
_NEIGHBOURS = 10
# In standard deviations. Unrelated labels pass it in about 2 runs of 100, and weakly related ones nearly always.
_RELATED = 2.75


@check("labels-unrelated", follows_from=("source-mutated", "encoding-differs", "class-numbering", "boxes-misaligned"))
def labels_unrelated(evidence: Evidence) -> Outcomes:
    if evidence.train.unread:
        yield CannotTell(evidence.train.unread)
        return
    per_example: dict[str, float] = {}  # how strongly each label is related in train
    for data in evidence.labelled:
        rows, obstacle = distinct_rows(data.first), _obstacle(data)
        for target in targets_of(data.first):
            name = target.column.name
            # Eval is judged only where train's relation would show plainly in so many examples.
            if data is not evidence.train and per_example.get(name, 0) * len(rows) < 4 * _RELATED:
                continue
            if data is evidence.train and (len(rows) < _LEAST_EXAMPLES or not _is_varied(data, target, rows)):
                yield CannotTell(f"there are too few examples, or too few of each value of {name}")
            elif not data.sample.inputs or np.size(target.values[0]) > _WIDEST_TABLE:
                yield CannotTell(obstacle or f"{name} has too many values for each example")
            else:
                strength = _strength(data, target, rows)
                if strength > _RELATED:
                    yield APPLIED
                    per_example.setdefault(name, (strength - _RELATED) / len(rows))
                elif obstacle:
                    yield CannotTell(obstacle)
                elif _is_varied(data, target, rows):
                    yield _suspicion(data, target, len(rows))


def _is_varied(data: ModeData, target: Target, rows: np.ndarray) -> bool:
    counts = np.unique(target.values[rows], return_counts=True, axis=0)[1]
    return len(rows) - counts.max() >= _LEAST_UNUSUAL[data.mode]


def _obstacle(data: ModeData) -> str | None:
    """Return why simple models may fail on these features, however right the labels are."""
    sample = data.sample
    is_hard = not sample.inputs or any(path[0] == "features" for path in sample.left_out - set(sample.target_paths))
    for path, values in sample.inputs.items():
        if path in sample.pictures:
            continue
        is_whole = np.array_equal(values, np.round(values))
        is_hard |= values[0].size > _WIDEST_TABLE or values.ndim > 2
        is_hard |= is_whole and (values[0].size > 1 or len(np.unique(values)) > _MOST_CODES)
    if is_hard:
        return "simple models cannot be expected to predict labels from text, ids, bits or long sequences"
    return None


def _strength(data: ModeData, target: Target, rows: np.ndarray) -> float:
    """Return by how many standard deviations the best of a few simple models beats chance."""
    table = feature_table(data.first, list(data.sample.inputs))[rows]
    answers = _answers(target, rows)
    if not data.sample.input_pictures:  # Ranks, so that outliers hide nothing.
        table = scipy.stats.rankdata(table, axis=0)
    components = Components(table, _WIDEST_TABLE)(table)
    if not components.shape[1] or not answers.shape[1]:
        return np.inf
    strengths = [_by_regression(components[:, :size], answers) for size in (6, _WIDEST_TABLE)]
    strengths.append(_by_neighbours(components[:, :8], answers))
    if not data.sample.input_pictures:
        strengths.append(_by_products(table[:, :_WIDEST_TABLE], answers))
    return max(strengths)


def _answers(target: Target, rows: np.ndarray) -> np.ndarray:
    """Return the target as orthonormal, centred columns."""
    values = target.values[rows]
    if not target.is_class:
        return _orthonormal(scipy.stats.rankdata(values, axis=0))
    numbers = np.unique(values, return_inverse=True)[1]
    # Neighbouring numbers are joined where there are very many, which keeps the order of a count or a rating.
    return _orthonormal(one_hot(numbers * _MOST_CLASSES // max(numbers.max() + 1, _MOST_CLASSES)))


def _orthonormal(columns: np.ndarray) -> np.ndarray:
    centred = columns - columns.mean(axis=0, dtype=float)
    variances, axes = np.linalg.eigh(centred.T @ centred)
    kept = variances > 1e-9 * max(variances.max(), 1e-9)
    return centred @ (axes[:, kept] / np.sqrt(variances[kept]))


def _by_regression(columns: np.ndarray, answers: np.ndarray) -> float:
    """Test a linear model by Pillai's trace."""
    columns = _orthonormal(columns)
    trace = np.sum((columns.T @ answers) ** 2)
    return _deviations(len(answers) * trace, columns.shape[1] * answers.shape[1])


def _deviations(chi_square: float, freedom: int) -> float:
    """Return a chi-square statistic as normal deviations while it is small, and in proportion once it is large."""
    excess = (chi_square - freedom) / np.sqrt(2 * freedom)
    if excess > 8:
        return float(excess)
    return float(scipy.stats.norm.isf(scipy.stats.chi2.sf(chi_square, freedom)))


def _by_products(table: np.ndarray, answers: np.ndarray) -> float:
    """Test each column, square and product of two alone: one of many may matter, or two only together."""
    centred = np.column_stack([np.ones(len(table)), table - table.mean(axis=0)])
    best = 0.0
    for index in range(centred.shape[1]):
        products = pixels.unit_rows((centred[:, index:] * centred[:, index, None]).T)
        best = max(best, len(table) * float(np.sum((products @ answers) ** 2, axis=1).max()))
    tests = centred.shape[1] * (centred.shape[1] + 1) / 2
    return min(float(scipy.stats.norm.isf(min(0.5, tests * scipy.stats.chi2.sf(best, answers.shape[1])))), 8)


def _by_neighbours(points: np.ndarray, answers: np.ndarray) -> float:
    """Test whether examples that are near each other have like answers, by Moran's statistic."""
    count = len(points)
    near = scipy.spatial.KDTree(points).query(points, k=min(_NEIGHBOURS + 1, count), eps=1)[1]
    own = np.repeat(np.arange(count), near.shape[1])
    links = scipy.sparse.csr_array(((own != near.ravel()).astype(float), (own, near.ravel())), shape=(count, count))
    links = links + links.T
    agreement = np.sum(answers * (links @ answers)) + links.sum() * answers.shape[1] / (count * (count - 1))
    return float(agreement * count / np.sqrt(2 * answers.shape[1] * links.power(2).sum()))


def _suspicion(data: ModeData, target: Target, count: int) -> Suspicion:
    picture = None
    if target.is_class and data.sample.input_pictures:
        pictures = next(iter(data.sample.input_pictures.values()))
        classes, counts = np.unique(target.values, return_counts=True)
        shown = classes[np.argsort(-counts)[:3]]
        picture = Picture(
            caption=f"Each row has pictures with one label: {', '.join(map(str, shown))}.",
            png=pixels.contact_sheet([pictures[target.values == label][:8] for label in shown]),
        )
    return Suspicion(
        f"In {count:,} {data.mode} examples, the features predict {target.column.name} no better than chance, by a "
        "linear model or by the nearest neighbours.",
        "Keep each example with its label when listing, sorting or shuffling them. File names sort as 0, 1, 10, 2, "
        "and two separate shuffles give two orders.",
        data.root.trunk()[0],
        data.mode,
        line_like(data, r"\bzip\(.*shuffle|shuffle\((self\.)?(label|target|y\b)", r"^(self\.)?(label|target)s? = "),
        picture,
    )
