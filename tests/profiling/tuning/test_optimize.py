"""The search, on made-up timings."""

import threading

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.data.experimental.ops import testing

from dsource import DsourceError
from dsource.profiling import check, optimize
from dsource.profiling.tuning.loaders.knobs import Knobs
from dsource.profiling.tuning.speeds import Timing
from dsource.profiling.tuning.tfdata.plan import deliverable
from dsource.profiling.tuning.tfdata.proposal import Proposal, Situation
from dsource.profiling.tuning.tfdata.rewrites import REWRITES

Dataset = tf.data.Dataset
PATIENT = {"duration": "30m", "timeout": "10m"}


def square(value):
    return value * value


def caching_wins(plan):
    return 1.0 if any(stage.kind == "cache" and stage.added for stage in plan.stages()) else 5.0


def values(dataset):
    return np.concatenate([np.ravel(batch) for batch in dataset]).tolist()


def test_original_comes_back_if_nothing_wins(fake_times):
    fake_times(lambda plan: 1.0)
    dataset = Dataset.range(8).map(square).batch(4)
    assert optimize(dataset, epochs=3, **PATIENT) is dataset


def test_result_is_fresh_and_the_original_untouched(fake_times, tmp_path):
    fake_times(caching_wins)
    calls = []

    def build():
        logged = Dataset.range(8).map(lambda i: tf.numpy_function(lambda v: calls.append(v) or v, [i], tf.int64))
        return logged.cache(str(tmp_path / "own")).map(square).shuffle(8, seed=1).batch(4)

    dataset = build()
    dataset.class_names = ["a"]
    tuned = optimize(dataset, epochs=3, cache_python=True, **PATIENT)
    assert tuned is not dataset
    assert tuned.class_names == ["a"]
    assert not list(tmp_path.iterdir())
    first = values(tuned)
    assert len(calls) == 8
    assert first == values(dataset) == values(build())


def test_unseeded_split_is_kept(fake_times):
    fake_times(caching_wins)
    shuffled = Dataset.range(40).map(square).shuffle(40, reshuffle_each_iteration=False)
    train = shuffled.take(20).map(square).batch(4)
    tuned = optimize(train, epochs=3, **PATIENT)
    assert tuned is not train
    assert values(tuned) == values(train)


def test_data_that_a_copy_would_change_comes_back_untuned(fake_times):
    fake_times(caching_wins)
    spec, rest = tf.TensorSpec((), tf.int64), iter(range(8))
    split = Dataset.from_generator(lambda: np.random.permutation(8), output_signature=spec).cache().skip(2).map(square)
    one_shot = Dataset.from_generator(lambda: rest, output_signature=spec).map(square).batch(2)
    for dataset in (split.batch(2), one_shot):
        assert optimize(dataset, epochs=3, cache_python=True, **PATIENT) is dataset
    assert len(values(one_shot)) == 8


def test_generators_are_put_back(fake_times):
    fake_times(lambda plan: 1.0)
    own = np.random.default_rng(0)
    dataset = Dataset.range(4).map(lambda _: tf.numpy_function(lambda: own.random() + np.random.rand(), [], tf.float64))
    np.random.seed(1)
    tuned = optimize(dataset.batch(2), **PATIENT)
    assert values(tuned) == list(np.random.default_rng(0).random(4) + np.random.RandomState(1).rand(4))


def test_changes_that_pay_only_together_are_found_without_idle_ones(bench, fake_times):
    def cost(plan):
        """The branches overlap, so the slower sets the pace."""
        branches = next(stage for stage in plan.stages() if stage.kind == "zip").inputs
        return max(caching_wins(branch) for branch in branches)

    def build():
        left, right = (Dataset.range(6).map(square).shuffle(2) for _ in range(2))
        return Dataset.zip(left, right)

    fake_times(cost)
    with bench.search(build) as search:
        search.run()
    (win,) = search.wins
    assert (win.rewrite, [edit.code for edit in win.fix.edits]) == ("together", [".cache()", ".cache()"])


def test_variables_are_put_back(fake_times):
    fake_times(caching_wins)
    counter = tf.Variable(7, dtype=tf.int64)
    dataset = Dataset.range(4).map(square).map(lambda value: value + counter.assign_add(1))
    tuned = optimize(dataset, epochs=3, **PATIENT)
    assert tuned is not dataset
    assert values(tuned) == [8, 10, 14, 20]


def test_tuned_training_data_gains_no_finding(fake_times):
    fake_times(caching_wins)
    images = np.random.default_rng(0).uniform(size=(64, 4, 4, 1)).astype("float32")
    flip = keras.layers.RandomFlip()

    def build():
        shuffled = Dataset.from_tensor_slices((images, np.arange(64) % 2)).shuffle(64)
        return shuffled.map(lambda x, y: (x * 2, y)).batch(8).map(lambda x, y: (flip(x), y))

    tuned = optimize(build, epochs=3, **PATIENT)
    assert not check(tuned).findings


@pytest.mark.parametrize(
    ("wrong", "reason"),
    [
        (lambda ds: ds.map(lambda x, y: (x, y + 1)), "changes the data"),
        (lambda ds: ds.take(5), "number of elements"),
        (lambda ds: ds.map(lambda x, y: (tf.zeros_like(x), y)), "repeats what was random"),
    ],
)
def test_sample_check_catches_a_wrong_rewrite(bench, wrong, reason):
    def build():
        return Dataset.range(9).map(lambda i: (tf.random.uniform(()), i))

    with bench.search(build) as search:
        proposal = Proposal(plan=search.original.then(wrong), title="", operations=(), swaps={})
        assert reason in search.verifier.fault(search.original, proposal)


def test_python_that_proves_random_is_not_cached(fake_times):
    fake_times(caching_wins)
    dataset = Dataset.range(8).map(lambda i: tf.numpy_function(lambda: np.random.rand(), [], tf.float64))
    assert optimize(dataset, epochs=3, cache_python=True, **PATIENT) is dataset


def test_stuck_data_ends_the_search_or_is_named():
    release = threading.Event()
    dataset = Dataset.range(3).map(lambda i: tf.numpy_function(lambda: release.wait(), [], tf.bool))
    try:
        assert optimize(dataset, duration=0.2) is dataset
        with pytest.raises(DsourceError, match="No batch arrived"):
            optimize(dataset, duration="30m", timeout=0.2)
    finally:
        release.set()


def test_py_dataset_gets_workers(monkeypatch):
    class Numbers(keras.utils.PyDataset):
        def __len__(self):
            return 6

        def __getitem__(self, index):
            return np.full(2, index), np.zeros(2)

    monkeypatch.setattr(Knobs, "time", lambda self, _, __, values: Timing(1 / min(values.get("workers", 1), 8)))
    data = Numbers()
    assert optimize(data, **PATIENT).workers == 8
    assert data.workers == 1
    assert optimize(data, parallel_python=False) is data


@pytest.mark.parametrize(
    ("options", "message"),
    [({"epochs": 0}, "epochs must be"), ({"memory_budget": "lots"}, "amount of memory"), (PATIENT, "is empty")],
)
def test_bad_input(options, message):
    with pytest.raises(DsourceError, match=message):
        optimize(Dataset.range(0), **options)


@pytest.mark.parametrize("store", ["cache", "snapshot", "hidden cache"])
def test_stores_are_measured_in_scratch_and_keep_their_files(bench, tmp_path, store):
    def build():
        squares, path = Dataset.range(8).map(square), str(tmp_path / "own")
        if store == "snapshot":
            return squares.snapshot(path).map(square).batch(4)
        if store == "cache":
            return squares.cache(path).map(square).batch(4)
        return squares.cache(path).apply(testing.sleep(1)).map(square).batch(4)

    with bench.search(build) as search:
        assert search.timing(search.original).ms > 0
        search.measure_stages()
        *_, (_, variants) = REWRITES["batch-first"](search.original, Situation(search.situation.settings, search.sizes))
        (proposal,) = variants
        assert search.verifier.fault(search.original, proposal) is None
        tuned = deliverable(proposal.plan)
    assert not list(tmp_path.iterdir())
    assert sorted(values(tuned)) == [value**4 for value in range(8)]
    assert list(tmp_path.glob("own*"))
