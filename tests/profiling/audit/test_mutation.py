"""Reading that changes the stored data, beside data sets that only keep a cache, a buffer or a count."""

import numpy as np
import pytest

from dsource.profiling import check

torch = pytest.importorskip("torch")
COUNT = 96


class Stored(torch.utils.data.Dataset):
    def __init__(self, read):
        rng = np.random.default_rng(0)
        self.read, self.rng = read, rng
        self.x, self.y = rng.uniform(1, 2, (COUNT, 6)), rng.integers(1, 4, COUNT)
        self.tensors, self.records = torch.tensor(self.x), [{"x": row.tolist()} for row in self.x]
        self.cache, self.blank = {}, np.zeros_like(self.x)
        self.visits, self.calls = np.zeros(COUNT, int), 0

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return self.read(self, index), self.y[index]


def divided(data, index):
    row = data.x[index]
    row /= 2  # fault
    return row


def noised_tensor(data, index):
    return data.tensors[index].add_(torch.randn(6))  # fault


def flipped_at_random(data, index):
    if data.rng.random() < 0.5:
        data.x[index] = data.x[index, ::-1]  # fault
    return data.x[index]


def record_overwritten(data, index):
    record = data.records[index]
    record["x"] = doubled(record["x"])  # fault
    return np.array(record["x"])


def doubled(values):
    return [2 * value for value in values]


def cached_then_changed(data, index):
    row = data.cache.setdefault(index, data.x[index].copy())
    row *= 2  # fault
    return row


def label_counted_down(data, index):
    data.y[index] -= 1  # fault
    return data.x[index]


def noised_without_a_seed(data, index):
    data.x[index] += np.random.default_rng().normal(size=6)  # fault
    return data.x[index]


def cached(data, index):
    return data.cache.setdefault(index, data.x[index] / 2) + np.random.default_rng().normal(size=6)


def filled_in(data, index):
    if not data.blank[index].any():
        data.blank[index] = data.x[index] / 2
    return data.blank[index] + data.rng.normal(size=6)


def clipped(data, index):
    return np.clip(data.x[index], 0, 1.5, out=data.x[index])


def seeded_by_visits(data, index):
    data.visits[index] += 1
    return data.x[index] + np.random.default_rng([index, data.visits[index]]).normal(size=6)


def seeded_by_calls(data, index):
    data.calls += 1
    return data.x[index] + np.random.default_rng(data.calls).normal(size=6)


def run(data, **options):
    return check(torch.utils.data.DataLoader(data, 8, shuffle=True, **options), duration=3600, timeout=3600)


@pytest.mark.parametrize(
    "read", [divided, noised_tensor, flipped_at_random, record_overwritten, cached_then_changed, label_counted_down]
)
def test_a_change_is_proved_with_its_line(read):
    audit = run(Stored(read))
    (finding,) = audit.findings + audit.suspicions
    assert (finding.code, finding.source.endswith("# fault"), audit.failed) == ("source-mutated", True, True)


def test_a_change_that_cannot_be_repeated_is_suspected():
    audit = run(Stored(noised_without_a_seed))
    assert ([each.code for each in audit.suspicions], audit.findings) == (["source-mutated"], ())


@pytest.mark.parametrize("read", [cached, filled_in, clipped, seeded_by_visits, seeded_by_calls])
def test_other_state_is_sound(read):
    audit = run(Stored(read))
    assert (audit.findings + audit.suspicions, "source-mutated" in audit.passed) == ((), True)


def test_a_change_in_workers_that_start_anew_is_only_noted_and_is_undone():
    data = Stored(divided)
    before = data.x.copy()
    audit = run(data, num_workers=1)
    assert (audit.findings + audit.suspicions, np.array_equal(data.x, before)) == ((), True)
    assert "`Stored.x`" in audit.notes[0]


@pytest.mark.parametrize("wrap", ["generator", "tf.data"])
def test_a_generator_that_changes_its_arrays_is_suspected(kit, wrap):
    import tensorflow as tf

    def batches():
        for start in np.random.permutation(np.arange(0, 400, 20)):
            images = kit.x[start : start + 20]
            images /= 2
            yield images, kit.y[start : start + 20]

    data = batches
    if wrap == "tf.data":
        specs = tf.TensorSpec((None, 8, 8, 1)), tf.TensorSpec((None,), tf.int64)
        data = tf.data.Dataset.from_generator(batches, output_signature=specs).unbatch().shuffle(400).batch(20)
    audit = check(data, duration=3600, ignore="frozen-batches")
    assert [each.code for each in audit.findings + audit.suspicions] == ["source-mutated"]
    assert "kit.x" in audit.suspicions[0].message
