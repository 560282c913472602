import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from dsource.profiling.tuning.tfdata.augmentation import find_move
from dsource.profiling.tuning.tfdata.plan import deliverable
from dsource.profiling.tuning.tfdata.rewrites import REWRITES

Dataset = tf.data.Dataset
IMAGES = np.random.default_rng(0).uniform(size=(14, 4, 4, 1)).astype("float32")


def examples():
    return Dataset.from_tensor_slices((IMAGES, np.arange(14)))


def double(image, label):
    return image * 2, label


def noisy(image, label):
    return image + tf.random.normal(()), label


def in_python(index):
    return tf.ensure_shape(tf.numpy_function(lambda value: value + 1, [index], tf.int64), ())


def codes(proposal):
    return [edit.code for edit in proposal.edits]


def test_filter_passes_maps_that_rename_what_it_tests(bench):
    def build():
        named = examples().map(lambda x, y: {"image": x * 2, "class": y}).map(lambda e: (e["class"], e["image"] + 1))
        return named.filter(lambda label, image: label % 3 == 0)

    (proposal,) = bench.sound("filter-first", build)
    assert bench.kinds(proposal.plan) == ["from_tensor_slices", "filter", "map", "map"]
    assert "element[1] for element[0]" in proposal.edits[0].instruction
    assert "named.filter" in proposal.edits[0].source


def test_filter_recomputes_only_what_it_tests(bench):
    (proposal,) = bench.sound(
        "filter-first", lambda: examples().map(lambda x, y: (x * 2, y % 3)).filter(lambda x, y: y == 0)
    )
    assert codes(proposal) == [".filter(lambda *element: keep(*f(*element)))"]


def test_filter_stays_behind_what_it_needs_and_behind_counters(bench):
    counter = tf.Variable(0)
    assert not bench.proposals("filter-first", lambda: examples().map(noisy).filter(lambda x, y: x[0, 0, 0] > 0))
    counted = examples().map(lambda x, y: (counter.assign_add(1), y))
    assert not bench.proposals("filter-first", lambda: counted.filter(lambda x, y: y > 3))


def test_filter_stays_behind_seed_variables_and_counters_beside_noise(bench):
    counter, flip = tf.Variable(0), keras.layers.RandomFlip(seed=1)
    for function in (lambda x, y: (flip(x), y), lambda x, y: ((counter.assign_add(1), noisy(x, y)), y)):
        assert not bench.proposals("filter-first", lambda f=function: examples().map(f).filter(lambda x, y: y > 3))


@pytest.mark.parametrize("step", [0, 1])
def test_filter_passes_python_code_only_if_it_has_no_memory(bench, step):
    numbers = [0]

    def next_number():
        numbers[0] += 1
        return numbers[0]

    def build():
        numbered = Dataset.range(9).map(
            lambda i: (tf.numpy_function(next_number if step else lambda: 0, [], tf.int64), i)
        )
        return numbered.filter(lambda number, i: i > 3)

    with bench.search(build) as search:
        ((_, variants),) = REWRITES["filter-first"](search.original, search.situation)
        (proposal,) = variants
        assert bool(search.hazard(search.original, proposal)) == bool(step)


def parsed():
    return Dataset.from_tensor_slices(["0", "1", "2", "broken", "4", "5"]).map(tf.strings.to_number)


def test_no_cache_that_would_shift_labels_past_a_skipped_error(bench):
    def build():
        with_noise = parsed().map(lambda x: (x, tf.random.uniform(())))
        return Dataset.zip(with_noise, Dataset.range(6)).ignore_errors()

    assert not bench.proposals("cache", build)


def test_nothing_changes_which_batch_a_skipped_error_costs(bench):
    def build():
        kept = Dataset.zip(parsed(), Dataset.range(6)).map(lambda x, i: (x * 2, i)).filter(lambda x, i: i > 0)
        return kept.batch(2).ignore_errors()

    assert not bench.proposals("filter-first", build)
    assert [proposal.title for proposal in bench.proposals("prefetch", build)] == ["Prefetch at the end"]


def test_stages_before_ignore_errors_can_be_sized_and_verified(bench):
    def build():
        return parsed().filter(lambda x: x > 0).map(lambda x: x + tf.random.uniform(())).ignore_errors()

    with bench.search(build) as search:
        assert search.situation.sizes.length(search.original).likely == 4
        ((_, variants),) = REWRITES["cache"](search.original, search.situation)
        (proposal,) = variants
        assert search.verifier.fault(search.original, proposal) is None


def test_no_chunk_reaches_past_what_is_read(bench):
    assert not bench.proposals("batch-first", lambda: parsed().take(3))
    assert not bench.proposals("batch-first", lambda: Dataset.zip(Dataset.range(3), parsed()))


def test_no_draws_are_prefetched_and_thrown_away(bench):
    flip = keras.layers.RandomFlip(seed=1)
    proposals = bench.proposals("prefetch", lambda: examples().map(lambda x, y: (flip(x), y)).take(3))
    assert [proposal.title for proposal in proposals] == ["Prefetch at the end"]


def test_hidden_randomness_is_not_cached(bench):
    shuffled = Dataset.range(5).shuffle(5)
    for build in (
        lambda: Dataset.from_tensor_slices([Dataset.range(5), shuffled]).flat_map(lambda part: part),
        lambda: Dataset.range(2).flat_map(lambda _: shuffled),
        lambda: Dataset.range(9).group_by_window(lambda _: tf.random.uniform((), 0, 2, tf.int64), lambda _, w: w, 2),
    ):
        assert not bench.proposals("cache", build)
        assert not bench.proposals("parallel-interleave", build)


def test_reading_a_copy_leaves_seeded_sampling_at_its_first_epoch(bench):
    def build():
        parts = [Dataset.range(20), Dataset.range(20, 40)]
        return Dataset.sample_from_datasets(parts, seed=1, rerandomize_each_iteration=True)

    with bench.search(build) as search:
        bench.epoch(search.copy.whole(search.original))
        bench.assert_same(build(), deliverable(search.original))
        bench.assert_same(build(), search.original.dataset)


def test_cache_goes_before_randomness(bench):
    flip = keras.layers.RandomFlip()
    for augment in (noisy, lambda x, y: (flip(x), y)):
        (proposal,) = bench.proposals("cache", lambda augment=augment: examples().map(double).map(augment).batch(4))
        assert bench.kinds(proposal.plan) == ["from_tensor_slices", "map", "cache", "map", "batch"]


def test_cache_takes_a_map_ahead_of_a_seeded_shuffle(bench):
    (proposal,) = bench.sound("cache", lambda: examples().shuffle(5, seed=3).map(double).batch(4))
    assert bench.kinds(proposal.plan) == ["from_tensor_slices", "map", "cache", "shuffle", "batch"]


def test_cache_is_smaller_or_absent_within_a_budget(bench):
    def build():
        return examples().map(double).map(lambda x, y: (tf.tile(x, [50, 50, 1]), y))

    (proposal,) = bench.proposals("cache", build, memory_budget=100_000)
    assert bench.kinds(proposal.plan) == ["from_tensor_slices", "map", "cache", "map"]
    assert not bench.proposals("cache", build, memory_budget=1000)


@pytest.mark.parametrize(
    ("build", "epochs"),
    [
        (lambda: examples().map(double), 1),
        (lambda: examples().map(double).cache().batch(2).shuffle(2).unbatch().take(3), 3),
        (lambda: examples().shuffle(4).map(double).take(3), 3),
        (lambda: Dataset.counter().map(lambda i: i * 2).map(lambda i: i + tf.random.uniform((), 0, 9, tf.int64)), 3),
        (lambda: Dataset.range(5).map(in_python), 3),
    ],
)
def test_no_cache_that_is_useless_or_never_fills(bench, build, epochs):
    assert not bench.proposals("cache", build, epochs=epochs)


def test_cache_of_python_needs_its_switch(bench):
    (proposal,) = bench.sound("cache", lambda: Dataset.range(5).map(in_python), cache_python=True)
    assert proposal.needs == {"cache_python"}
    assert "map(in_python)" in proposal.caveat


def test_keras_loader_is_edited_by_its_arguments(bench, tmp_path):
    for index in range(6):
        (tmp_path / str(index % 2)).mkdir(exist_ok=True)
        Image.new("RGB", (4, 4), (index, 0, 0)).save(tmp_path / str(index % 2) / f"{index}.png")

    def build():
        return keras.utils.image_dataset_from_directory(tmp_path, image_size=(2, 2), batch_size=4, verbose=False)

    assert not bench.proposals("cache", build)
    assert not bench.proposals("cache-then-shuffle", build)
    (proposal,) = bench.proposals("cache-then-shuffle", build, reorder=True)
    assert "batch_size=None" in proposal.edits[0].instruction
    assert codes(proposal) == [".cache().shuffle(tf.data.UNKNOWN_CARDINALITY).batch(4).prefetch(tf.data.AUTOTUNE)"]
    assert sorted(red for x, _ in deliverable(proposal.plan) for red in x[:, 0, 0, 0].numpy()) == list(range(6))


def test_elementwise_map_is_only_moved(bench):
    (proposal,) = bench.sound("batch-first", lambda: examples().map(double).batch(4))
    assert bench.kinds(proposal.plan) == ["from_tensor_slices", "batch", "map"]
    assert codes(proposal) == [None]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: (x - tf.reduce_mean(x), y),
        lambda x, y: (tf.transpose(x, [1, 0, 2])[::-1], y),
        lambda x, y: (x * tf.cast(y, tf.float32), tf.size(x)),
        lambda x, y: (tf.cond(y > 5, lambda: x, lambda: -x), y),
    ],
)
def test_function_of_one_example_is_vectorized(bench, function):
    # Batches as long as the images are wide, so that a wrong broadcast would raise no error.
    (proposal,) = bench.sound("batch-first", lambda: examples().map(function).batch(4, drop_remainder=True))
    assert "tf.vectorized_map" in codes(proposal)[-1]


def test_maps_with_no_batch_after_them_keep_their_length(bench):
    with bench.search(lambda: Dataset.range(1000).map(lambda i: i * 2)) as search:
        ((_, variants),) = REWRITES["batch-first"](search.original, search.situation)
        (proposal,) = variants
        assert search.verifier.fault(search.original, proposal) is None
        assert len(deliverable(proposal.plan)) == 1000


def test_parser_is_edited_at_its_own_lines(bench):
    def parse(record):
        example = tf.io.parse_single_example(record, {"raw": tf.io.FixedLenFeature([], tf.string)})
        return tf.reshape(tf.io.decode_raw(example["raw"], tf.uint8), [2, 3])

    features = [{"raw": {"bytes_list": {"value": [bytes(range(i, i + 6))]}}} for i in range(7)]
    records = [tf.train.Example(features={"feature": feature}).SerializeToString() for feature in features]
    (proposal,) = bench.sound("batch-first", lambda: Dataset.from_tensor_slices(records).map(parse).batch(3))
    assert codes(proposal) == [None, "tf.io.parse_example", "[-1, 2, 3]"]


@pytest.mark.parametrize(
    ("function", "is_wrapped"), [(noisy, True), (lambda x, y: (x + tf.random.normal(tf.shape(x)), y), False)]
)
def test_noise_is_still_drawn_for_each_example(bench, function, is_wrapped):
    (proposal,) = bench.proposals("batch-first", lambda: examples().map(function).batch(14))
    assert any(codes(proposal)) == is_wrapped
    ((images, _),) = deliverable(proposal.plan)
    assert len(np.unique((images - IMAGES).numpy()[:, 0, 0, 0].round(4))) > 10


@pytest.mark.parametrize(
    "build",
    [
        lambda: Dataset.range(9).map(lambda n: tf.range(n)).padded_batch(3),
        lambda: Dataset.range(9).map(lambda n: tf.reduce_sum(tf.range(n))).batch(3),
        lambda: examples().map(lambda x, y: (tf.debugging.check_numerics(x, ""), y)).ignore_errors().batch(3),
    ],
)
def test_no_batching_of_varying_shapes_or_skipped_errors(bench, build):
    assert not bench.proposals("batch-first", build)


def test_python_map_gets_many_calls(bench):
    proposals = bench.sound("parallel-map", lambda: Dataset.range(50).map(in_python))
    assert "num_parallel_calls=32, use_unbounded_threadpool=True" in [codes(proposal)[0] for proposal in proposals]
    assert not bench.proposals("parallel-map", lambda: Dataset.range(50).map(in_python), parallel_python=False)


def test_a_map_that_collects_a_window_has_no_state(bench):
    def build():
        return Dataset.range(9).window(3, 1, drop_remainder=True).map(lambda w: w.batch(3).get_single_element())

    assert bench.sound("parallel-map", build)


def test_maps_that_would_race_stay_serial(bench):
    counter, flip = tf.Variable(0), keras.layers.RandomFlip()
    for function in (
        lambda x, y: (x, counter.assign_add(1)),
        lambda x, y: (flip(x), y),
        lambda x, y: (x + tf.random.normal((), seed=1), y),
    ):
        assert not bench.proposals("parallel-map", lambda function=function: examples().map(function))


def shard(index):
    return Dataset.range(index * 10, index * 10 + in_python(index) % 4).map(in_python)


@pytest.mark.parametrize(
    "join",
    [lambda ds: ds.interleave(shard), lambda ds: ds.interleave(shard, 3, 2), lambda ds: ds.flat_map(shard)],
)
def test_inputs_are_read_in_parallel_and_in_order(bench, join):
    proposals = bench.sound("parallel-interleave", lambda: join(Dataset.range(9)))
    assert any(edit.source.endswith(".map(in_python)") for proposal in proposals for edit in proposal.edits)


def test_wider_interleave_keeps_the_examples(bench):
    def build():
        return Dataset.range(9).interleave(shard, cycle_length=2)

    (proposal,) = bench.proposals("wider-interleave", build, reorder=True)
    assert sorted(deliverable(proposal.plan).as_numpy_iterator()) == sorted(build().as_numpy_iterator())


def test_stages_inside_from_generator_are_left_alone(bench):
    def build():
        return Dataset.from_generator(lambda: range(5), output_signature=tf.TensorSpec((), tf.int64))

    for rewrite in ("parallel-map", "parallel-interleave", "batch-first"):
        assert not bench.proposals(rewrite, build)


def test_augmentation_moves_only_if_it_is_the_choke_point(bench):
    flip = keras.layers.RandomFlip()
    with bench.search(lambda: examples().map(double).map(lambda x, y: (flip(x), y)).batch(4)) as search:
        _, doubling, augmenting, _ = search.original.stages()
        search.situation.time_shares = {doubling.key: 0.8, augmenting.key: 0.2}
        assert find_move(search.original, search.situation) is None
        search.situation.time_shares = {doubling.key: 0.2, augmenting.key: 0.8}
        move = find_move(search.original, search.situation)
        assert bench.kinds(move.plan) == ["from_tensor_slices", "map", "batch"]
        assert "random_flip" in move.edit.instruction
        stepped = map(move.augment, deliverable(move.plan))
        assert [len(images) for images, _ in stepped] == [4, 4, 4, 2]


def test_no_layers_are_named_on_a_backend_that_opens_no_scopes(bench, monkeypatch):
    flip = keras.layers.RandomFlip()
    with bench.search(lambda: examples().map(lambda x, y: (flip(x), y)).batch(4)) as search:
        search.situation.time_shares = {search.original.inputs[0].key: 1.0}
        monkeypatch.setattr(keras.backend, "backend", lambda: "jax")
        assert find_move(search.original, search.situation).edit.instruction.endswith("with the same layers.")


def test_nothing_ahead_of_a_snapshot_is_rewritten_and_no_cache_follows_it(bench, tmp_path):
    def build():
        return examples().map(double).filter(lambda x, y: y > 2).snapshot(str(tmp_path)).map(double).batch(4)

    assert not bench.proposals("filter-first", build)
    assert not bench.proposals("cache", build)
    (proposal,) = bench.proposals("batch-first", build)
    assert bench.kinds(proposal.plan)[1:4] == ["from_tensor_slices", "map", "filter"]
    assert bench.kinds(proposal.plan)[-2:] == ["batch", "map"]
    assert not list(tmp_path.iterdir())


def test_budget_assumes_that_a_sampled_filter_keeps_everything(bench):
    def build():
        # Its first elements suggest that it keeps nearly nothing.
        return Dataset.range(10**9).filter(lambda i: (i == 0) | (i > 5000)).map(lambda i: i * 2)

    with bench.search(build) as search:
        assert search.sizes.most_elements(search.original) == 10**9
        assert not [
            proposal for _, variants in REWRITES["cache"](search.original, search.situation) for proposal in variants
        ]


def test_no_budget_rests_on_a_sample_of_a_filter_inside_an_interleave(bench):
    def build():
        return Dataset.range(10**7).flat_map(lambda part: Dataset.range(9).filter(lambda i: (i == 0) | (part > 3)))

    with bench.search(build) as search:
        assert search.sizes.length(search.original).likely == 10**7
        assert search.sizes.cache_memory(search.original) is None


def test_budget_counts_padding(bench):
    with bench.search(lambda: Dataset.range(8).map(lambda n: tf.range(n // 7 * 1000)).padded_batch(8)) as search:
        assert search.sizes.cache_memory(search.original) >= 8 * 1000 * 8
