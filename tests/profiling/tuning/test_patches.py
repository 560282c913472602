"""From a script's text, through the rewrites, to a patched text that is run again. No search is timed."""

import contextlib
import itertools
import re
import runpy
import sys
import textwrap

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dsource.inputs import open_inputs
from dsource.pipeline.construction import keeping_loaders
from dsource.pipeline.tfdata.hooks import watch_call_sites
from dsource.profiling.tuning.patcher import Patcher, Script
from dsource.profiling.tuning.reader import Reader, differing_components
from dsource.profiling.tuning.settings import Settings
from dsource.profiling.tuning.tfdata.plan import deliverable
from dsource.profiling.tuning.tfdata.rewrites import REWRITES
from dsource.profiling.tuning.tfdata.search import DatasetSearch
from dsource.profiling.tuning.tfdata.verify import differs_in_structure
from dsource.usercode import Line

HEAD = """\
import numpy as np
import tensorflow as tf

ROWS = np.random.default_rng(0).uniform(size=(13, 3, 3)).astype("float32")


def source():
    return tf.data.Dataset.from_tensor_slices((ROWS, np.arange(13)))


def scale(x, y):  # kept
    return x * 2, y


def noisy(x, y):
    return x + tf.random.uniform(()), y


def in_python(x, y):
    return tf.ensure_shape(tf.numpy_function(np.negative, [x], tf.float32), (3, 3)), y


def copies(x, y):
    return tf.data.Dataset.range(y % 3).map(lambda i: (x + tf.cast(i, tf.float32), y))


"""
STAGES = [
    ".map(scale)",
    ".map(lambda a, b: (tf.transpose(a) - tf.reduce_max(a), b))",
    ".map(lambda c, d: (c + 1, d * 5 % 13), num_parallel_calls=1)",
    ".map(in_python)",
    ".filter(lambda image, label: label % 4 > 0)",
    ".shuffle(5, seed=1)",
    ".interleave(copies, cycle_length=3)",
    ".flat_map(copies)",
    ".repeat(2)",
    ".skip(2)",
]


def as_chain(stages):
    return f"def build():\n    return source(){''.join(stages)}  # note 0\n"


def as_vertical_chain(stages):
    lines = "".join(f"        {stage}  # note {index}\n" for index, stage in enumerate(stages))
    return f"def build():\n    return (\n        source()\n{lines}    )\n"


def as_reassignments(stages):
    lines = "".join(f"    # note {index}\n    ds = ds{stage}\n" for index, stage in enumerate(stages))
    return f"def build():\n    ds = source()\n{lines}    return ds\n"


def as_new_names(stages):
    lines = "".join(f"    d{index + 1} = d{index}{stage}  # note {index}\n" for index, stage in enumerate(stages))
    return f"def build():\n    d0 = source()\n{lines}    return d{len(stages)}\n"


def as_helpers(stages):
    first, rest = "".join(stages[:2]), "".join(stages[2:])
    return f"def rows():\n    return source(){first}\n\n\ndef build():\n    ds = rows()\n    return ds{rest}\n"


def as_method(stages):
    lines = "".join(f"        self.ds = self.ds{stage}\n" for stage in stages)
    build = "def build():\n    return Data().ds\n"
    return f"class Data:\n    def __init__(self):\n        self.ds = source()\n{lines}\n\n{build}"


STYLES = [as_chain, as_vertical_chain, as_reassignments, as_new_names, as_helpers, as_method]
LAYOUTS = [lambda text: text, lambda text: text.replace("\n", "\r\n").replace("    ", "\t")]
numbers = itertools.count()


def load(folder, content):
    path = folder / f"script{next(numbers)}.py"
    path.write_bytes(content)
    with watch_call_sites():
        return runpy.run_path(str(path))


@contextlib.contextmanager
def searching(folder, text, name="build", training=None, **options):
    with keeping_loaders() as made, open_inputs(load(folder, text.encode())[name], timeout=600) as inputs:
        script = Script(texts={}, made=made, folder=folder, load_seconds=0, load_bytes=0, start=None)
        reader = Reader(inputs)
        patcher = Patcher(script, training)
        yield (
            DatasetSearch(
                reader, Settings(**{"epochs": 3, "memory_budget": 1e9} | options), None, patcher.surroundings, patcher
            ),
            patcher,
        )


def proposals(search, rewrite, plan):
    variants = (each for _, variants in REWRITES[rewrite](plan, search.situation) for each in variants)
    return (each for each in variants if not differs_in_structure(plan, each))


def patched(folder, text, *rewrites, name="build", **options):
    """Return the text with the first writable proposal of each rewrite, and the obstacles on the way."""
    obstacles = []
    with searching(folder, text, name, **options) as (search, patcher):
        plan = search.original
        for rewrite in rewrites:
            for proposal in proposals(search, rewrite, plan):
                if not search.obstacle(proposal):
                    plan = proposal.plan
                    search._written += proposal.operations
                    break
                obstacles.append(search.obstacle(proposal))
        changes = patcher.patch(search._written).changes
    return changes[0].after.decode() if changes else text, obstacles


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("scripts")


def assert_same_data(bench, folder, old, new, name="build"):
    bench.assert_same(*(load(folder, text.encode())[name]() for text in (old, new)))


@settings(max_examples=10)
@given(
    st.lists(st.sampled_from(STAGES), min_size=2, max_size=4, unique=True),
    st.sampled_from(STYLES),
    st.sampled_from(LAYOUTS),
    st.permutations(["filter-first", "cache", "parallel-interleave", "batch-first", "parallel-map"]),
)
def test_a_patch_parses_keeps_the_data_and_leaves_other_lines_alone(bench, folder, stages, style, layout, rewrites):
    tail = "\n\nOTHER = [1,2 ,  3]  # badly laid out\n"
    old = layout(HEAD + style([*stages, ".batch(3)"]) + tail)
    new, _ = patched(folder, old, *rewrites, "prefetch")
    assert new != old
    assert_same_data(bench, folder, old, new)
    assert new.startswith(layout(HEAD))
    assert new.endswith(layout(tail))
    assert sorted(re.findall(r"# note \d", new)) == sorted(re.findall(r"# note \d", old))
    assert new.count("\r\n") in (0, new.count("\n"))
    assert "dsource" not in new


SHARED = """
def make(training):
    ds = source()
    if training:
        ds = ds.shuffle(13)
    ds = ds.map(scale)
    if training:
        ds = ds.map(noisy)
    return ds.batch(4)


def train():
    return make(True)


def held_out():
    flag = False
    return make(flag)


train(), held_out()
"""


def test_a_shared_function_is_edited_where_that_suits_both(bench, folder):
    new, _ = patched(folder, HEAD + SHARED, "cache", name="train")
    assert "    ds = ds.map(scale).cache()\n    if training:\n        ds = ds.shuffle(13)\n" in new
    assert_same_data(bench, folder, HEAD + SHARED, new, "held_out")


def test_tuning_the_eval_set_does_not_freeze_training(folder):
    new, obstacles = patched(folder, HEAD + SHARED, "cache", name="held_out")
    assert new == HEAD + SHARED
    assert "a cache would freeze shuffle" in obstacles[0]


@pytest.mark.parametrize(
    ("other", "rewrite", "reason"),
    [
        ("def other():\n    return make(source().shuffle(9), scale)\nother()", "cache", "would freeze shuffle"),
        ("def other():\n    return make(source().repeat(10**9), scale)\nother()", "cache", "would freeze repeat"),
        ("def other():\n    return make(source(), noisy)\nother()", "batch-first", "does other work"),
        ("def other():\n    return make(source(), scale).ignore_errors()\nother()", "batch-first", "skips errors"),
        ("def other():\n    return make(source(), scale)", "cache", "which did not run"),
        ("def run(m, x):\n    m.fit(make(x, scale))\nif not ROWS.size:\n    run(1, 2)", "cache", "cannot see"),
    ],
)
def test_another_caller_can_forbid_an_edit(folder, other, rewrite, reason):
    text = HEAD + "def make(ds, f):\n    return ds.map(f).batch(4)\ndef build():\n    return make(source(), scale)\n"
    assert patched(folder, text, rewrite)[0] != text
    new, obstacles = patched(folder, text + other, rewrite)
    assert new == text + other
    assert reason in obstacles[0]


@pytest.mark.parametrize(
    "caller",
    [
        "import shared_rows as r\nr.make(x)",
        "from shared_rows import make as m\nm(x)",
        "from shared_rows import *\nmake(x)",
    ],
)
def test_a_caller_in_a_file_that_never_ran_counts_and_is_not_run(tmp_path, monkeypatch, caller):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "shared_rows.py").write_text(HEAD + "def make(ds):\n    return ds.map(scale).batch(4)\n")
    (tmp_path / "other.py").write_text(f"x = open({str(tmp_path / 'written')!r}, 'w')\n{caller}\n")
    text = "from shared_rows import *\ndef build():\n    return make(source())\n"
    assert "other.py:3, which did not run" in patched(tmp_path, text, "cache")[1][0]
    assert not (tmp_path / "written").exists()
    del sys.modules["shared_rows"]


def test_a_parser_with_other_users_is_wrapped_and_not_edited(bench, folder):
    text = HEAD + textwrap.dedent("""
        SHAPE = [9]
        def flat(x, y):
            return tf.reshape(x, SHAPE), y
        def build():
            return source().map(flat).batch(4)
    """)
    shared = f"\n{text}single = source().map(flat)\n"  # On other lines, or AutoGraph would take it for the first.
    for old, expected in ((text, "[-1, *SHAPE]"), (shared, "tf.vectorized_map")):
        new, _ = patched(folder, old, "batch-first")
        assert expected in new
        assert_same_data(bench, folder, old, new)


@pytest.mark.parametrize("stages", [[".map(scale)", ".map(scale)"], [f".map(scale, name='{'long' * 15}')"]])
def test_a_length_is_written_as_an_expression(bench, folder, stages):
    old = HEAD + as_reassignments(stages)
    new, _ = patched(folder, old, "batch-first")
    assert "13" not in new.removeprefix(HEAD)
    assert len(load(folder, new.encode())["build"]()) == 13
    assert_same_data(bench, folder, old, new)


@pytest.mark.parametrize(
    "stages",
    [
        [".map(lambda x, y: {'a': x * 2, 'n': y})", ".filter(lambda e: e['n'] > 3)"],
        [".map(lambda x, y: (x * 2, y % 3))", ".filter(lambda x, y: y > 0)"],
        [".map(lambda x, y: (y, x * 2))", ".filter(functools.partial(lambda y, x, n: y > n, n=2))"],
    ],
)
def test_a_moved_filter_tests_the_element_as_it_is_there(bench, folder, stages):
    old = "import functools\n" + HEAD + as_reassignments(stages)
    new, _ = patched(folder, old, "filter-first")
    assert new.index(".filter(") < new.rindex(".map(")
    assert_same_data(bench, folder, old, new)


@pytest.mark.parametrize(
    "arguments",
    [
        "SERIES[:-5], SERIES[5:, 0], sequence_length=5, batch_size=4",
        "SERIES, None, 4, 3, 2, start_index=2",
        "SERIES, SERIES[3:], 3, sequence_stride=2, batch_size=2, shuffle=True, seed=5, start_index=1, end_index=38",
    ],
)
def test_the_windows_helper_gives_what_keras_does(bench, folder, arguments):
    old = (
        "import keras\nimport numpy as np\nSERIES = np.arange(120.0).reshape(40, 3)\n"
        f"def build():\n    return keras.utils.timeseries_dataset_from_array({arguments})\n"
    )
    new, _ = patched(folder, old, "whole-windows")
    assert f"return window_batches({arguments})" in new
    with searching(folder, old) as (search, _):
        in_memory = deliverable(next(proposals(search, "whole-windows", search.original)).plan)
    original, edited = (load(folder, text.encode())["build"]() for text in (old, new))
    for _ in range(2):
        expected = bench.epoch(original)
        assert not differing_components(expected, bench.epoch(edited))
        assert not differing_components(expected, bench.epoch(in_memory))


def test_the_windows_helper_serves_a_caller_without_targets(bench, folder):
    old = textwrap.dedent("""
        import keras
        import numpy as np
        def windows(targets):
            return keras.utils.timeseries_dataset_from_array(np.arange(20.0), targets, 4)
        def build():
            return windows(np.arange(20))
        def unlabelled():
            return windows(None)
        unlabelled()
    """)
    new, _ = patched(folder, old, "whole-windows")
    assert "window_batches(" in new
    expected, found = (bench.epoch(load(folder, text.encode())["unlabelled"]()) for text in (old, new))
    assert not differing_components(expected, found)


def test_no_cache_where_the_loop_over_epochs_builds_the_data(tmp_path):
    text = HEAD + "def make():\n    return source().map(scale).batch(4)\n"
    loop, steps = "    for epoch in range(3):\n", "        for batch in ds:\n            return ds\n"
    for body, is_cached in (
        (f"    ds = make()\n{loop}{steps}", True),
        (f"{loop}        ds = make()\n{steps}", False),
    ):
        old = f"{text}def build():\n{body}"
        file = tmp_path / f"script{next(numbers) + 1}.py"
        new, obstacles = patched(tmp_path, old, "cache", training=Line(str(file), old.count("\n") - 1))
        assert (".cache()" in new) == is_cached
        assert is_cached or "built anew in each epoch" in obstacles[0]


def test_fixes_that_reorder_keep_the_examples(folder):
    old = HEAD + as_chain([".map(scale)", ".batch(4)", ".shuffle(3)"])
    assert patched(folder, old, "shuffle-first")[0] == old
    new, _ = patched(folder, old, "shuffle-first", reorder=True)
    assert "source().shuffle(tf.data.UNKNOWN_CARDINALITY).map(scale).batch(4)" in new
    assert sorted(np.concatenate([y for _, y in load(folder, new.encode())["build"]()])) == list(range(13))
