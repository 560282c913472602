"""The analysis on graphs that no framework built."""

import math

import pytest

from dsource.pipeline.lengths import Filling, Length, examples_per_epoch, filling_of, is_endless, length_of
from dsource.pipeline.python.stage import PythonFunction
from dsource.pipeline.randomness import Order, holds_a_draw, order_of
from dsource.pipeline.stage import Stage


def chain(length, *steps):
    """Each step is a kind, or a kind with its arguments."""
    stage = Stage(kind="range", dataset=None, stated_length=length)
    for step in steps:
        kind, arguments = (step, {}) if isinstance(step, str) else step
        stage = Stage(kind=kind, dataset=None, inputs=(stage,), arguments=arguments)
    return stage


def take(count):
    return "take", {"count": count}


BATCH = ("batch", {"batch_size": 4})
FOREVER = ("repeat", {"count": -1})
SHUFFLE = ("shuffle", {"buffer_size": 5})
SHUFFLE_ONCE = ("shuffle", {"buffer_size": 5, "reshuffle_each_iteration": False})


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        (["map", BATCH], Length.exactly(3)),
        ([("batch", {"batch_size": 4, "drop_remainder": True})], Length.exactly(2)),
        ([("skip", {"count": 3}), ("shard", {"num_shards": 3, "index": 1})], Length.exactly(2)),
        ([("repeat", {"count": 3}), take(25)], Length.exactly(25)),
        (["filter", BATCH], Length(0, 3)),
        ([FOREVER, "filter"], Length.exactly(math.inf)),
        ([FOREVER, "take_while"], Length()),
        (["flat_map", take(7)], Length(0, 7, 7)),
        (["from_the_future"], Length()),
    ],
)
def test_lengths_follow_from_the_table(steps, expected):
    assert length_of(chain(10, *steps)) == expected


def test_one_pass_of_an_endless_pipeline():
    root = chain(10, FOREVER, BATCH)
    assert is_endless(root)
    assert length_of(root, once=root.inputs).exact == 3
    assert examples_per_epoch(root) is None
    assert examples_per_epoch(chain(10, BATCH, "prefetch")) == 10


@pytest.mark.parametrize(
    ("length", "steps", "expected"),
    [
        (100, ["cache", SHUFFLE, BATCH], Filling.SURE),
        (100, ["cache", BATCH, take(3)], Filling.NEVER),
        (100, ["cache", BATCH, take(26)], Filling.SURE),
        (100, ["cache", take(10), FOREVER], Filling.NEVER),
        (100, ["cache", FOREVER, take(250)], Filling.SURE),
        (100, ["cache", ("shuffle", {"buffer_size": 500}), take(3)], Filling.SURE),
        (100, [FOREVER, "cache"], Filling.NEVER),
        (100, ["cache", "filter", take(3)], Filling.DOUBTFUL),
        (None, ["cache", take(3)], Filling.DOUBTFUL),
        (None, ["cache", "from_the_future"], Filling.SURE),
    ],
)
def test_whether_a_cache_fills(length, steps, expected):
    root = chain(length, *steps)
    assert filling_of(root, next(root.data_stages("cache"))) is expected


@pytest.mark.parametrize(("other", "expected"), [(10, Filling.NEVER), (None, Filling.LIKELY), (100, Filling.SURE)])
def test_a_zip_stops_at_its_shortest_branch(other, expected):
    cache = chain(100, "cache")
    assert filling_of(Stage(kind="zip", dataset=None, inputs=(cache, chain(other))), cache) is expected


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([SHUFFLE, BATCH], Order.FRESH),
        ([SHUFFLE_ONCE], Order.FIXED),
        ([SHUFFLE, "cache"], Order.FIXED),
        ([SHUFFLE, "snapshot"], Order.FIXED),
        ([SHUFFLE, "cache", take(3)], Order.FRESH),
        (["from_the_future"], Order.UNKNOWN),
    ],
)
def test_whether_the_order_is_frozen(steps, expected):
    root = chain(100, *steps)
    assert order_of(root, root) is expected


def test_python_code_may_choose_any_order():
    root = Stage(kind="PyDataset", dataset=None, functions=(PythonFunction("Photos"),))
    assert order_of(root, root) is Order.UNKNOWN


def test_stages_that_fix_a_split():
    assert holds_a_draw(chain(100, SHUFFLE_ONCE))
    assert holds_a_draw(chain(100, SHUFFLE, "cache"))
    assert not holds_a_draw(chain(100, "cache", SHUFFLE))
