"""Shares of an epoch from recorded samples, the projection of compiling, and telling padding from other blanks."""

import random

import numpy as np
import pytest

from dsource.profiling.measure.analysis import Block, Samples
from dsource.profiling.measure.compiling import Compiling, has_many_shapes, seconds_per_compile
from dsource.profiling.measure.padding import find_padding
from dsource.profiling.measure.waste import Epoch, Saving, Training, input_remedy, sure_saving, waste_at
from dsource.profiling.probes.base import Remedy
from dsource.profiling.reports.profile import Choke, Part
from dsource.usercode import Line

NO_REMEDY = Remedy(None, "")


def recorded(real, dummy, alone, **options):
    def blocks(mean, wait=0.0):
        return [Block([mean], [wait], mean, 0.0, 1)] * 4

    return Samples({"real": blocks(real, real - dummy), "dummy": blocks(dummy), "input": blocks(alone)}, [1], **options)


def large(shares):
    return {kind: round(share, 2) for kind, share in shares.items() if share >= 0.1}


def test_a_well_fed_epoch_wastes_nothing():
    assert large(Epoch(recorded(0.0102, 0.010, 0.004), 100).shares()) == {}


def test_a_pause_and_a_stall_divide_the_epoch():
    shares = Epoch(recorded(0.020, 0.010, 0.020), 100, pause=2.0).shares()
    assert large(shares) == {"input": 0.25, "epoch-start": 0.5}


@pytest.mark.parametrize(
    ("pause", "expected"),
    [(2.0, {"epoch-start": 0.4}), (6.0, {"epoch-start": 0.33, "input": 0.33}), (37.0, {"input": 0.85})],
)
def test_moving_a_buffers_work_saves_only_what_the_steps_can_hide(pause, expected):
    assert large(Epoch(recorded(0.030, 0.030, 1e-5), 100, pause, is_early_work=True).shares()) == expected


def test_a_buffer_that_a_slow_input_fills_is_the_inputs_waste():
    # 30 of the 90 batches are made in the pause, and the epoch takes 0.75 + 60 × 0.025 + 30 × 0.005 seconds.
    epoch = Epoch(recorded(0.025, 0.005, 0.025, reached_end=False), 90, 0.75, is_early_work=True)
    assert large(epoch.shares()) == {"input": 0.75}


@pytest.mark.parametrize(("real", "alone", "share"), [(0.010, 0.001, 0.8), (0.010, 0.006, 0.4), (0.030, 0.030, 0)])
def test_a_quicker_step_saves_only_until_it_waits_for_the_input(real, alone, share):
    shares = Epoch(recorded(real, 0.010, alone), 100).shares([Saving("padding", 0.8, NO_REMEDY)])
    assert shares["padding"] == pytest.approx(share)


def test_a_saving_that_noise_explains_is_none():
    assert sure_saving([(10, 8), (10, 11), (10, 7), (10, 10), (10, 8), (10, 8), (10, 8)]) == 0
    assert sure_saving([(10, 5), (10, 11), (10, 5), (10, 4), (10, 5), (10, 6), (10, 5)]) == 0.5


def drawn(lengths, count, rows=16):
    draw = random.Random(0)
    return [((rows, draw.choice(lengths), 8), (rows,)) for _ in range(count)]


@pytest.mark.parametrize(("possible", "sample"), [(380, 200), (380, 1000), (30, 100), (5000, 1000)])
def test_the_shapes_of_a_training_are_projected_from_a_sample(possible, sample):
    truth = possible * (1 - (1 - 1 / possible) ** 900)
    assert Compiling(1.0, drawn(range(possible), sample)).expected_shapes(900) == pytest.approx(truth, rel=0.15)


def test_compiling_is_spread_over_the_scripts_epochs_and_steps():
    def share(**training):
        compiling = Compiling(0.5, drawn(range(20, 64), 1000))  # 44 shapes, so 20 s past the four that stay
        return Epoch(recorded(0.1, 0.1, 0.001), 400, compiling=compiling, training=Training(**training)).shares()

    assert share()["recompile"] == pytest.approx(20 / 62)
    assert share(epochs=100)["recompile"] == pytest.approx(20 / 4022)
    assert share(epochs=100, steps_per_epoch=10)["recompile"] == pytest.approx(20 / 122)
    assert Training.of_fit({"epochs": 9, "initial_epoch": 2, "steps_per_epoch": -1}, None) == Training(7)


def test_a_few_lengths_and_their_short_batches_are_not_many_shapes():
    buckets = drawn([64, 128, 192, 256, 320, 384], 200)
    short = [((rows, 64 * rows, 8), (rows,)) for rows in range(1, 7)]
    assert not has_many_shapes(buckets + short)
    assert has_many_shapes(drawn(range(380), 20))
    assert has_many_shapes([((rows, 8),) for rows in range(5, 25)])


def test_the_advised_lengths_cover_the_longest_batch():
    assert Compiling(1.0, drawn(range(20, 400), 1000)).lengths() == [104, 208, 312, 416]
    assert Compiling(1.0, [((rows, 8),) for rows in range(5, 25)]).lengths() == []


def test_tracing_the_first_shapes_is_not_compiling_for_each():
    assert seconds_per_compile([2.0, 0.9, 0.8, 0.001, -0.002, 0.03], 0.01, is_jit=False) is None
    assert seconds_per_compile([2.0, 0.9, 0.8, 0.3, 0.4, 0.5], 0.01, is_jit=False) == 0.4
    assert seconds_per_compile([2.0, 0.9], 0.01, is_jit=True) == 0.9


def tokens(filler=0, size=64):
    values = np.random.default_rng(0).integers(2, 99, (8, size))
    return np.where(np.arange(size) < np.arange(5, 13)[:, None], values, filler)


@pytest.mark.parametrize("filler", [0, 1, -1])
def test_padding_is_cut_from_features_masks_and_labels(filler):
    ids = tokens(filler)
    features, labels = find_padding([({"ids": ids, "mask": ids != filler, "age": np.ones((8, 3))}, ids)]).trimmed()
    np.testing.assert_equal([features["ids"], labels], [ids[:, :12]] * 2)
    assert (features["mask"].shape, features["age"].shape) == ((8, 12), (8, 3))


def test_padding_in_front_and_along_a_later_axis_is_found():
    np.testing.assert_equal(find_padding([(tokens()[:, ::-1],)]).trimmed()[0], tokens()[:, 11::-1])
    spectrograms = tokens()[:, None, :] * np.ones((1, 20, 1), "float32")
    assert find_padding([(spectrograms,)]).trimmed()[0].shape == (8, 20, 12)


def bordered():
    images = np.zeros((8, 64, 64, 1))
    for index, image in enumerate(images):
        image[20 - index : 30 + index, 20 - index : 30 + index] = 1
    return images


def counts_of_common_words():
    counts = np.random.default_rng(0).random((8, 500)) < 0.1 * (np.arange(500) < 100)
    counts[:, 0] = True
    return counts.astype("float32")


@pytest.mark.parametrize(
    "features",
    [
        bordered(),
        counts_of_common_words(),
        np.eye(100)[:8],
        np.pad(np.random.default_rng(0).random((8, 10)), ((0, 0), (0, 90))),
        tokens(size=12),
        np.zeros((8, 50)),
        np.array([["a", ""]] * 8),
    ],
    ids=["dark border", "sparse", "one-hot", "unused columns", "padded to the longest", "blank", "text"],
)
def test_other_blanks_are_not_padding(features):
    assert find_padding([(features, np.arange(8))]) is None


def test_the_line_is_the_hot_one_but_never_a_librarys():
    def line(file, share):
        part = Part(kind="line", name="", share=share, file=file, line=2)
        choke = Choke(stage="map", function=None, file=__file__, line=1, cause="cpu", parts=(part,))
        return input_remedy(choke).line.number

    assert [line(__file__, 0.9), line(__file__, 0.1), line(np.__file__, 0.9)] == [2, 1, 1]
    waste = waste_at("input", 0.5, Remedy(Line(np.__file__, 1), "fix"), Line(__file__, 3))
    assert (waste.file, waste.source) == (__file__, "import random")
