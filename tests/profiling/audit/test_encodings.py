"""Values that mean one thing in train and another in eval, beside splits that only differ."""

import numpy as np
import pytest


def reviews(seed, count, topics=1.0):
    rng = np.random.default_rng(seed)
    labels, common = rng.integers(2, size=count), np.arange(1, 201.0) ** -topics
    telling = 201 + 20 * labels[:, None] + rng.integers(20, size=(count, 3))
    return rng.permuted(np.c_[1 + rng.choice(200, (count, 13), p=common / common.sum()), telling], axis=1), labels


def by_frequency(tokens, labels):
    return np.argsort(np.argsort(-np.bincount(tokens.ravel())))[tokens], labels


def shops(seed, count, towns=range(8)):
    rng = np.random.default_rng(seed)
    town, size = rng.choice(towns, count), rng.normal(size=(count, 2))
    return np.c_[size, town], 3 * size[:, 0] + np.array([2, -1, 0, 3, -2, 1, -3, 0.5])[town] + rng.normal(size=count)


def renumbered(table, labels):
    return np.c_[table[:, :2], np.unique(table[:, 2], return_inverse=True)[1]], labels


def patients(seed, count):
    """Each has 25 rows, one age and one outcome, so ages seem to matter otherwise in each split."""
    rng = np.random.default_rng(seed)
    ages, outcomes = rng.integers(8, size=count // 25).repeat(25), rng.integers(2, size=count // 25).repeat(25)
    return np.c_[rng.normal(size=count) + outcomes, ages], outcomes


def text(seed, count, alphabet=range(30)):
    followers, tokens = np.random.default_rng(0).integers(30, size=(30, 3)), [0]
    for pick in np.random.default_rng(seed).integers(3, size=count * 17 - 1):
        tokens.append(followers[tokens[-1], pick])
    rows = np.array(alphabet)[tokens].reshape(count, 17)
    return rows[:, :-1], rows[:, 1:]


def series():
    noise = np.random.default_rng(0).normal(size=(1560, 2))
    values = 50 + np.stack([np.convolve(column, 0.8 ** np.arange(61), "valid") for column in noise.T], axis=1)
    return values[:1000], values[1000:]


def windows(part):
    return part[np.arange(len(part) - 12)[:, None] + np.arange(12)], part[12:]


def standardized(values, by):
    return (values - by.mean(axis=0)) / by.std(axis=0)


def in_range(values, by):
    return (values - by.min(axis=0)) / np.ptp(by, axis=0)


def tables(scale):
    train, held_out = shops(0, 1200), shops(1, 500)
    return [(scale(table[:, :2], train[0][:, :2]), labels) for table, labels in (train, held_out)]


def each_window_alone(part):
    inputs, labels = windows(part)
    return standardized(inputs.swapaxes(0, 1), inputs.swapaxes(0, 1)).swapaxes(0, 1), labels - inputs.mean(axis=1)


def changed(arrays, features=lambda x: x, labels=lambda y: y):
    return features(arrays[0]), labels(arrays[1])


FAULTS = {
    "encoding-differs: vocabulary": lambda: (by_frequency(*reviews(0, 1200)), by_frequency(*reviews(1, 500))),
    "encoding-differs: a town is missing": lambda: (shops(0, 1200), renumbered(*shops(1, 500, [0, 1, 3, 4, 5, 6, 7]))),
    "encoding-differs: columns swapped": lambda: (shops(0, 1200), changed(shops(1, 500), lambda x: x[:, [1, 0, 2]])),
    "encoding-differs: alphabet": lambda: (text(0, 300), text(1, 100, np.r_[0:9, 29, 9:29])),
    "class-numbering: text": lambda: (reviews(0, 1200), changed(reviews(1, 500), labels=lambda y: 1 - y)),
    "scale-mismatch: standardized": lambda: tables(lambda values, _: standardized(values, values)),
    "scale-mismatch: range": lambda: tables(lambda values, _: in_range(values, values)),
    "scale-mismatch: windows": lambda: [windows(standardized(part, part)) for part in series()],
    "scale-mismatch: one series": lambda: [windows(in_range(part, part)[:, 0]) for part in series()],
    "scale-mismatch: other units": lambda: [
        (np.c_[table * 50, table[:, 0] ** 2 * unit], labels)
        for (table, labels), unit in ((shops(0, 1200), 1), (shops(1, 500), 20))
    ],
}
SOUND = {
    "other topics": lambda: (reviews(0, 1200), reviews(1, 500, topics=0.3)),
    "a town is missing": lambda: (shops(0, 1200), shops(1, 500, [0, 1, 3, 4, 5, 6, 7])),
    "split by patient": lambda: (patients(0, 1200), patients(1, 500)),
    "one alphabet": lambda: (text(0, 300), text(1, 100)),
    "standardized by train": lambda: tables(standardized),
    "train's range, clipped": lambda: tables(lambda values, by: np.clip(1.2 * in_range(values, by) - 0.1, 0, 1)),
    "windows scaled by train": lambda: [windows(standardized(part, series()[0])) for part in series()],
    "each window scaled alone": lambda: [each_window_alone(part) for part in series()],
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_reported_once(alarms_of, name):
    assert [alarm.code for alarm in alarms_of(*FAULTS[name]())] == [name.partition(":")[0]]


@pytest.mark.parametrize("name", SOUND)
def test_sound_splits_raise_no_alarm(alarms_of, name):
    assert alarms_of(*SOUND[name]()) == ()


def test_the_column_is_named(alarms_of):
    (alarm,) = alarms_of(*FAULTS["encoding-differs: a town is missing"]())
    assert alarm.message.startswith("The codes of features[2] are related to labels")


def test_rows_that_are_padded_to_each_batch_are_compared(kit):
    def batches(tokens, labels):
        return [
            (tokens[start : start + 20, : 14 + start % 3], labels[start : start + 20]) for start in range(0, 500, 20)
        ]

    audit = kit.check(batches(*by_frequency(*reviews(0, 500))), batches(*by_frequency(*reviews(1, 500))))
    assert [suspicion.code for suspicion in audit.suspicions] == ["encoding-differs"]
