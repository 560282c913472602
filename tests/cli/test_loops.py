"""A script that trains in a loop of its own is profiled unchanged, and harms nothing."""

import json
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from click.testing import CliRunner

from dsource.cli.main import main
from dsource.cli.target import load_target
from dsource.errors import DsourceError
from dsource.inputs import open_inputs

# Stands in for optax, so that a step needs no framework. Row 0 of a training batch holds 1, and of any other 0.
START = """\
import itertools, sys, time
import numpy as np, optax
from tqdm import tqdm
def batches(value=1, count=4, delay=0):
    for _ in range(count):
        time.sleep(delay)  # choke
        yield np.full((8, 2), value, "float32"), np.arange(8)
train, held_out, seen = list(batches()), list(batches(0)), []
def step(x, y):
    seen.append(float(x[0, 0]))
    optax.apply_updates()
"""
TENSORFLOW = """\
import keras, tensorflow as tf
ds = tf.data.Dataset.from_tensor_slices((np.ones((32, 2), "float32"), np.arange(32))).cache("cache").batch(8)
weight = tf.Variable(1.0)
def descend(x):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(weight * x)
    weight.assign_sub(0.01 * tape.gradient(loss, weight))
"""
TORCH = """\
import torch
loader = torch.utils.data.DataLoader([{"x": torch.ones(2), "name": "a"}] * 32, batch_size=8)
model = torch.nn.Linear(2, 1)
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("optax.py").write_text("def apply_updates():\n    pass\n")
    yield tmp_path
    for name in ("optax", "helper"):
        sys.modules.pop(name, None)


def write(script, start=""):
    text = START + start + textwrap.dedent(script)
    Path("t.py").write_text(text)
    return text


def line_of(text, mark):
    return text.split(mark)[0].count("\n") + 1


def take_steps(count):
    """Feed the script's loop its own data, and return the loop and what its steps have seen."""
    target = load_target("t.py", {}, (), loop_timeout=30)
    consumer = target.loop.consumer

    def feed():
        with open_inputs(target.source) as inputs:
            batch = next(iter(consumer.feed(inputs.batches)))
            for _ in range(count):
                consumer.step(batch)

    target.loop.run(feed)
    return target.loop, sys.modules["__main__"].seen


LOOPS = {
    "list": "for epoch in range(2):\n    for x, y in train:  # here\n        step(x, y)",
    "peek": "look = iter(held_out); next(look)\nfor x, y in batches():  # here\n step(x, y)",
    "wrappers": "bar = tqdm(batches())\nfor i, (x, y) in enumerate(bar):  # here\n    step(x, y)",
    "zip": "for _, (x, y) in zip(range(3), train):  # here\n    step(x, y)",
    "two lists": "xs, ys = zip(*train)\nfor x, y in zip(xs, ys):  # here\n    step(x, y)",
    "next": "it = batches(count=9)\nfor i in range(3):\n    step(*next(it))  # here",
    "primed": "it = iter(train)\nbatch = next(it)\nfor i in range(3):\n    step(*batch)\n    batch = next(it)  # here",
    "warm-up": "step(*next(iter(train)))\nfor x, y in held_out: pass\nfor x, y in train:  # here\n    step(x, y)",
    "while": "n = 0\nwhile n < 3:\n    for x, y in train:  # here\n        if n >= 3:\n            break\n"
    "        step(x, y)\n        n += 1",
    "return": "def main():\n    for i, (x, y) in enumerate(train):  # here\n        step(x, y)\n        if i == 2:\n"
    "            return\nmain()",
    "validation": "def run(data, learns):\n    for x, y in itertools.islice(data, 2):  # here\n        if learns:\n"
    "            step(x, y)\nfor epoch in range(2):\n    run(held_out, False)\n    run(train, True)",
    "exit": "for x, y in train:  # here\n    step(x, y)\n    if len(seen) > 2:\n        sys.exit()",
    "parts": "for x, y in batches():  # here\n    for part in [x]:\n        step(part, y)",
}


@pytest.mark.parametrize("name", LOOPS)
def test_the_loop_that_trains_takes_as_many_steps_as_are_wanted(project, guard, name):
    text = write(LOOPS[name] + "\nseen.append('the end')")
    loop, seen = take_steps(20)
    assert loop.line == (str(project / "t.py"), line_of(text, "# here"))
    assert loop.epochs == (2 if name in ("list", "validation") else 1)
    assert len(seen) in (21, 22) and set(seen) == {1.0}


FRAMEWORK_LOOPS = {
    "tape": "for x, y in ds.take(3):\n    tf.function(descend)(x); seen.append(isinstance(x, tf.Tensor))",
    "numpy": "it = ds.as_numpy_iterator()\nwhile True:\n    x, y = next(it)\n"
    "    descend(x); seen.append(type(x) is np.ndarray)",
    "generator": "def forever():\n    while True:\n        yield from ds\nfor x, y in forever():\n"
    "    descend(x); seen.append(True)",
    "replicas": "strategy = tf.distribute.MirroredStrategy(['CPU:0', 'CPU:1'])\n"
    "for x, y in strategy.experimental_distribute_dataset(ds):\n"
    "    strategy.run(lambda: optax.apply_updates()); seen.append(len(x.values[1]) == 4)",
    "torch": "for batch in loader:\n    model(batch.pop('x')).sum().backward()\n    for p in model.parameters():\n"
    "        p.data -= 0.1 * p.grad\n    seen.append(batch['name'] == ['a'] * 8)",
    "jax": "import jax\nfrom jax.example_libraries import optimizers\nstart, update, weights = optimizers.sgd(0.1)\n"
    "@jax.jit\ndef descend(state, x):\n    return update(0, jax.grad(lambda w: (w * x).sum())(weights(state)), state)\n"
    "state = start(1.0)\nfor x, y in batches():\n    state = descend(state, x); seen.append(True)",
}


@pytest.mark.parametrize("name", FRAMEWORK_LOOPS)
def test_a_loop_gets_its_own_types_and_leaves_a_live_cache_alone(project, guard, name):
    if name in ("torch", "jax"):
        pytest.importorskip(name)
    Path("cache_0.lockfile").write_text("another run's")
    write(FRAMEWORK_LOOPS[name], {"torch": TORCH, "jax": ""}.get(name, TENSORFLOW))
    _, seen = take_steps(10)
    assert seen == [True] * 11
    assert [path.name for path in project.glob("cache*")] == ["cache_0.lockfile"]


def test_a_loop_in_another_file_is_profiled_without_a_framework_and_saves_nothing(project):
    Path("helper.py").write_text(
        "def train(data, step):\n    for x, y in data():\n        step(x, y)\n        open('best', 'w').close()\n"
        "        assert not {'keras', 'tensorflow'} & set(__import__('sys').modules)\n"
    )
    text = write("""
        import helper
        try:
            helper.train(lambda: batches(count=50, delay=0.01), step)
        finally:
            print("clean-up", file=sys.stderr)
    """)
    command = [sys.executable, "-m", "dsource.cli", "profile", "t.py", "--duration", "1s", "--json", "-"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert (report["verdict"], report["consumer"]) == ("input-bound", "the loop at helper.py:2")
    assert report["waste"][0]["line"] == line_of(text, "# choke")
    assert "clean-up" not in done.stderr and "from changing best" in done.stderr
    assert {path.name for path in project.iterdir()} == {"helper.py", "optax.py", "t.py"}


@pytest.mark.parametrize("command", ["check t.py", "tune t.py --duration 3s", "show t.py -n 1 -o out.png"])
def test_the_other_commands_take_a_loop(project, command):
    write("for x, y in ds.shuffle(4):\n    descend(x)", TENSORFLOW)
    result = CliRunner().invoke(main, command.split())
    assert result.exit_code in (0, 1) and "Error" not in result.stderr, result.stderr
    assert not list(project.glob("cache*"))


def test_an_error_in_a_later_step_names_its_line_and_runs_no_clean_up(project, guard):
    text = write("""
        try:
            for x, y in train:
                step(x, y)
                1 / (len(seen) - 3)  # here
        finally:
            seen.clear()
    """)
    with pytest.raises(DsourceError, match=rf"(?s)step 3\. ZeroDivisionError.*t\.py:{line_of(text, '# here')}"):
        take_steps(5)
    assert len(sys.modules["__main__"].seen) == 3


def test_a_loop_that_exits_is_too_short_to_time(project, guard):
    write("for x, y in train:\n    step(x, y)\n    sys.exit()")
    with pytest.raises(DsourceError, match="ended at step 1, too soon"):
        take_steps(1)


def test_a_loop_over_row_numbers_has_no_data_to_find(project, guard):
    write("for rows in np.split(np.arange(8), 2):\n    step(train[0][0][rows], None)")
    with pytest.raises(DsourceError, match="stopped at its first step"):
        take_steps(1)


def test_a_stuck_loader_times_out_and_a_slow_step_does_not(project, hold_timeouts):
    text = write("for x, y in batches(delay=600):\n    step(x, y)")
    result = CliRunner().invoke(main, ["profile", "t.py", "--timeout", "0.3s"])
    assert result.exit_code == 2 and f"t.py:{line_of(text, '# choke')}" in result.stderr
    write("""
        for x, y in train:
            optax.is_slow = len(seen) in (0, 3)
            time.sleep(0.9 * optax.is_slow)
            optax.is_slow = False
            step(x, y)
    """)
    hold_timeouts(lambda: getattr(sys.modules.get("optax"), "is_slow", False))
    result = CliRunner().invoke(main, ["profile", "t.py", "--timeout", "0.6s", "--duration", "0.2s"])
    assert result.exit_code == 0, result.stderr


def test_a_saved_notebook_is_read_like_a_script(project, guard):
    pytest.importorskip("IPython")
    cells = [{"cell_type": "code", "source": source} for source in (START, "for x, y in train:\n    step(x, y)")]
    Path("t.ipynb").write_text(json.dumps({"cells": cells}))
    loop = load_target("t.ipynb", {}, (), loop_timeout=30).loop
    assert loop.line == (f"{project / 't.ipynb'}:cell 2", 1)
    loop.run(lambda: loop.consumer.step(loop.tap.example))
    assert sys.modules["__main__"].seen == [1.0, 1.0]


def test_code_that_a_compiler_reads_is_left_as_it_is(project, guard):
    write("""
        def jit(function):
            seen.append(function.__code__.co_names)
        @jit
        def decorated():
            for _ in train: pass
        def passed():
            for _ in train: pass
        jit(passed)
        for x, y in train:
            step(x, y)
    """)
    assert take_steps(0)[1][:2] == [("train",), ("train",)]
