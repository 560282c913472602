"""The forecast of a script that was cut short is the time that it takes when nothing cuts it."""

import textwrap
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsource.inputs import open_inputs
from dsource.profiling.rehearsal.run_waste import wastes_beside_input

from .conftest import START


def whole_run(script):
    now = [0.0]
    optax = SimpleNamespace(apply_updates=lambda _: spend(0.04))

    def spend(seconds):
        now[0] += seconds

    exec(START + textwrap.dedent(script), {"spend": spend, "optax": optax, "now": lambda: now[0]})
    return now[0]


LOOPS = {
    "epochs": "for epoch in range(20):\n    for x, y in batches(300, 0.01):\n        step(x, y)\n    spend(2)",
    "wrappers": "for epoch in range(9):\n    for i, (x, y) in enumerate(tqdm(batches(400), disable=True)):\n"
    "        step(x)",
    "list": "data = list(batches(500))\nfor epoch in range(1, 8):\n    for _, (x, y) in zip(range(300), data):\n"
    "        step(x)",
    "islice": "for x, y in itertools.islice(itertools.cycle(batches(9)), 4000):\n    step(x)",
    "next": "it = batches(10**6, 0.02)\nnext(it)\nfor i in range(3000):\n    step(*next(it))",
    "while": "n = 0\nwhile n < 5000:\n    step()\n    n += 2",
    "break": "n = 0\nwhile True:\n    step()\n    n += 1\n    if n > 3000:\n        break",
    "break in each epoch": "for epoch in range(6):\n    for i, b in enumerate(batches(10**5)):\n        if i >= 700:\n"
    "            break\n        step(b)",
    "steps over epochs": "n = 0\nwhile n < 4000:\n    for b in batches(400):\n        step(b)\n        n += 1\n"
    "    spend(3)",
    "most steps": "n = 0\nfor epoch in range(100):\n    for b in batches(400):\n        step(b)\n        n += 1\n"
    "        if n >= 2000:\n            break\n    spend(3)\n    if n >= 2000:\n        break",
    "by the clock": "start = now()\nwhile now() - start < 600.5:\n    step()",
    "nested blocks": "for i in range(1, 9001):\n    step()\n    if i % 100 == 0:\n        spend(0.5)\n"
    "        if i % 3000 == 0:\n            spend(30)",
    "nested count": "n = 0\nfor i in range(1, 9001):\n    step()\n    if i % 100 == 0:\n        n += 1\n"
    "        if n % 30 == 0:\n            spend(30)",
    "exploring first": "for t in range(9000):\n    spend(0.005)\n    if t > 1500:\n        step()",
    "exploring first, then rarely": "for t in range(9000):\n    spend(0.005)\n    if t > 300 and t % 4 == 0:\n"
    "        step()",
    "rare block": "for i in range(1, 9001):\n    step()\n    if i % 1000 == 0:\n        spend(30)",
    "block at the start": "for epoch in range(5):\n    for i in range(700):\n        step()\n        if not i % 500:\n"
    "            spend(20)",
    "guard": "def save(n):\n    if n % 800 != 0:\n        return\n    spend(25)\nfor n in range(1, 8001):\n"
    "    step()\n    save(n)",
    "flag": "for i in range(1, 9001):\n    step()\n    due = i > 0 and i % 1000 == 0\n    if due:\n        spend(30)",
    "flag of two blocks": "for i in range(1, 9001):\n    due = i % 1000 == 0\n    if due:\n        spend(7)\n"
    "    step()\n    if due or i < 0:\n        spend(30)",
    "flag as a guard": "for i in range(1, 9001):\n    step()\n    due = not i % 900\n    if not due:\n"
    "        continue\n    spend(30)",
    "function for two periods": "def every(i, n):\n    return i % n == 0\nfor i in range(1, 9001):\n    step()\n"
    "    if every(i, 300):\n        spend(4)\n    if i and every(i, 3000):\n        spend(50)",
    "function that says True": "def is_due(i):\n    if i % 1000 == 0:\n        return True\n    return False\n"
    "for i in range(1, 9001):\n    step()\n    due = is_due(i)\n    if due:\n        spend(30)",
    "method as a guard": "class Saver:\n    def is_due(self, i):\n        return i % 1000 == 0\n"
    "    def save(self, i):\n        if not self.is_due(i):\n            return\n        spend(30)\n"
    "for i in range(1, 9001):\n    step()\n    Saver().save(i)",
    "function that picks examples": "def is_even(n):\n    return n % 2 == 0\nfor i in range(9000):\n    step()\n"
    "    if is_even(i):\n        spend(0.02)\n    for k in range(6):\n        if is_even(k):\n            spend(0.01)",
    "rare else": "for i in range(1, 9001):\n    if i % 1000 != 0:\n        pass\n    else:\n        spend(30)\n"
    "    step()",
    "rare call in a test": "for i in range(1, 9001):\n    step()\n    if i % 1000 == 0 and spend(30):\n        break",
    "rare value": "for i in range(1, 9001):\n    step()\n    score = spend(30) if i % 1000 == 0 else None",
    "two periods in turn": "def is_due(i):\n    if i < 20:\n        return i % 5 == 0\n    return i % 1000 == 0\n"
    "for i in range(9000):\n    step()\n    if is_due(i):\n        spend(0.5)",
    "rare epoch": "for epoch in range(40):\n    for b in batches(200):\n        step(b)\n"
    "    if (epoch + 1) % 10 == 0:\n"
    "        spend(60)",
    "short epochs": "n = 0\nfor epoch in range(900):\n    for b in batches(5):\n        step(b)\n        n += 1\n"
    "        if n % 450 == 0:\n            spend(9)",
    "accumulating": "for n in range(400):\n    for part in range(8):\n        step()\n    spend(0.1)",
    "two trainings": "for b in batches(30):\n    step(b)\nspend(5)\nfor epoch in range(7):\n"
    "    for b in batches(600):\n"
    "        step(b)\nspend(1)",
    "folds": "for fold in range(5):\n    spend(4)\n    for epoch in range(10):\n        for b in batches(200):\n"
    "            step(b)",
    "validation": "def validate():\n    return sum(spend(0.02) or 1 for b in batches(900))\nfor epoch in range(12):\n"
    "    for b in batches(200):\n        step(b)\n    validate()",
    "generator that trains": "def training():\n    for b in batches(10**4):\n        step(b)\n        yield 1\n"
    "for _ in zip(range(2000), training()):\n    spend(0.01)",
}


@pytest.mark.parametrize("name", LOOPS)
def test_the_length_of_a_run(rehearse, name):
    found, truth = rehearse(LOOPS[name]), whole_run(LOOPS[name])
    assert found.total == pytest.approx(truth, rel=0.015), found.notes
    assert found.spent < truth / 2
    assert sum(row.share for row in found.rows) == pytest.approx(1)


@given(
    epochs=st.integers(1, 6),
    steps=st.integers(1, 400),
    period=st.integers(2, 300),
    wait=st.sampled_from([0, 0.005, 0.1]),
    rare=st.sampled_from([0.5, 7]),
)
def test_any_nest_of_loops_and_blocks(rehearse, epochs, steps, period, wait, rare):
    script = f"""
        for epoch in range({epochs}):
            for i, batch in enumerate(batches({steps}, {wait})):
                step(batch)
                if (i + 1) % {period} == 0:
                    spend({rare})
            spend(1)
    """
    assert rehearse(script).total == pytest.approx(whole_run(script), rel=0.001)


def test_each_part_and_line_of_an_own_loop(rehearse):
    found = rehearse("""
        spend(10)  # start
        def log(loss):
            spend(0.01)  # log
        def augment(x):
            spend(0.005)  # augment
            return x
        for epoch in range(20):
            for x, y in batches(1000, 0.02):
                x = augment(x)
                loss = step(x, y)
                log(loss)
            for x, y in batches(400):  # validate
                spend(0.03)
            spend(2)  # save
    """)
    expected = {"start-up": 10, "input": 500, "step": 800, "validation": 240, "loop": 240}
    assert found.parts == pytest.approx(expected, rel=0.001)
    lines = {(row.part, row.line) for row in found.rows}
    marks = {"start": "start-up", "read": "input", "validate": "validation", "log": "loop", "save": "loop"}
    assert lines >= {(part, found.line_of(f"# {mark}")) for mark, part in marks.items()}
    wastes = [waste for waste in wastes_beside_input(found.outcome, 1780, ()) if waste.share > 0.1]
    assert [(waste.kind, waste.line) for waste in wastes] == [("loop", found.line_of("# log"))]


def test_a_batch_that_is_made_by_a_call_or_inside_the_steps_own_line_is_input(rehearse):
    found = rehearse("""
        def get_batch():
            spend(0.02)
            return np.ones(3)
        for n in range(1000):
            x = get_batch()
            step(x, get_batch())
    """)
    assert found.parts == pytest.approx({"input": 40, "step": 40})


def test_what_is_not_known_is_named_and_not_guessed(rehearse):
    found = rehearse("while True:\n    step()\n    spend(0.01)  # here")
    assert found.total is None and "is unknown" in found.notes
    assert found.parts == pytest.approx({"step": 0.8, "loop": 0.2}, abs=0.001)
    assert {row.seconds for row in found.rows} == {None}
    found = rehearse(LOOPS["folds"])
    assert "repeats a training 5 times. The first 2 were rehearsed" in found.notes


def test_the_patience_of_early_stopping_is_no_limit(rehearse):
    script = """
        bad = 0
        for epoch in range(50):
            for b in batches(100):
                step(b)
            bad += 1
            if epoch % 3 == 2 or epoch > 99:
                bad = 0
            if bad >= 5:
                break
    """
    assert rehearse(script).total == pytest.approx(200)


def test_a_loop_that_prepares_data_or_belongs_to_the_step_is_never_cut(rehearse):
    found = rehearse("""
        for b in batches(100):
            step(b)
        features = [spend(0.1) or b for b in batches(500)]
        unrolled = []
        for b in features:
            unrolled.append(len([spend(0.001) for part in features[:200]]))
            step(b)
    """)
    assert len(found.variables["features"]) == 500 and set(found.variables["unrolled"]) == {200}


def test_the_script_stops_before_it_cleans_up(rehearse):
    found = rehearse("""
        import os, tempfile
        with tempfile.TemporaryDirectory() as folder:
            for b in batches(1000):
                step(b)
            spend(1)
    """)
    assert found.variables["os"].path.isdir(found.variables["folder"]) and "cleans up" in found.notes


def test_the_costliest_training_gives_its_data_and_its_validation(rehearse):
    found = rehearse(
        """
        def rows(value, count):
            for _ in range(count):
                yield np.full((4, 2), value), np.zeros(4)
        for x, y in rows(1, 5):
            step(x, y)
        once = map(tuple, rows(2, 900))
        for n, (x, y) in enumerate(once):
            step(x, y)
            if n % 300 == 299:
                [spend(0.01) for _ in rows(3, 7)]
            if n == 899:
                break
        """,
        seconds=0,
    )
    first, second = found.outcome.fits
    assert found.outcome.costliest is second
    expected = {(first, "train"): [1] * 5, (second, "train"): [2] * 900, (second, "eval"): [3] * 7}
    for (fit, mode), values in expected.items():
        with open_inputs(found.outcome.data_of(fit).source, mode) as inputs:
            np.testing.assert_equal([x[0, 0] for x, _ in inputs.batches], values)


def test_steps_that_grow_slower_make_the_length_unknown(rehearse):
    found = rehearse("for n in range(9000):\n    step()\n    spend(n * 0.002)")
    assert (found.total, "grew steadily slower" in found.notes) == (None, True)


@pytest.mark.parametrize(
    ("test", "is_named"), [("now() > 300", True), ("n >= 5000", True), ("n in (4000, 8000)", True), ("n < 2", False)]
)
def test_a_branch_that_may_be_taken_later_is_named(rehearse, test, is_named):
    found = rehearse(f"for n in range(9000):\n    step()\n    if {test}:  # later\n        spend(1)")
    assert (f"t.py:{found.line_of('# later')} may come true" in found.notes) == is_named


@pytest.mark.parametrize(("head", "end"), [("while True", "if done: break"), ("while not done", "pass")])
def test_a_flag_that_ends_the_loop_is_never_set_early(rehearse, head, end):
    found = rehearse(f"""
        n, done = 0, False
        {head}:
            step()
            n += 1
            done = n % 4000 == 0
            if done:
                spend(1)
            {end}
    """)
    assert (found.variables["done"], found.total) == (False, None)


def test_a_block_that_fails_for_being_run_early_is_named_and_the_rest_is_forecast(rehearse):
    found = rehearse("""
        names = {n: "name" for n in range(1000, 9000, 1000)}
        for n in range(1, 9000):
            step()
            if n % 1000 == 0:  # early
                print(names[n])
    """)
    assert found.total == pytest.approx(360, rel=0.01)
    assert f"t.py:{found.line_of('# early')} in the loop" in found.notes and "was not reached" in found.notes


def test_a_decorators_words_do_not_make_a_compiler_of_it(rehearse):
    script = "option = lambda help: lambda f: f\n@option(help='Activation function')\ndef main():\n"
    assert rehearse(script + "    for n in range(9000):\n        step()\nmain()").total == pytest.approx(360)


def test_data_that_is_made_anew_for_each_epoch_is_a_waste(rehearse):
    script = "for epoch in range(50):\n    data = spend(4) or list(batches(100))  # made\n"
    found = rehearse(script + "    for batch in data:\n        step(batch)")
    [waste] = wastes_beside_input(found.outcome, found.total, ())
    assert (waste.kind, waste.line, waste.share) == ("epoch-start", found.line_of("# made"), pytest.approx(0.5))


def test_a_function_that_only_takes_the_steps_result_is_no_step(rehearse):
    script = "def log(loss):\n    print(spend(0.04))\nfor batch in batches(1000):\n    log(step(batch))"
    assert rehearse(script).parts == pytest.approx({"step": 40, "loop": 40})


def test_an_evaluation_that_waits_for_its_data_names_the_loaders_line(rehearse):
    script = "for epoch in range(50):\n    for batch in batches(100):\n        step(batch)\n"
    found = rehearse(script + "    for batch in batches(100, 0.1):\n        spend(0.01)")
    [waste] = wastes_beside_input(found.outcome, found.total, ())
    assert (waste.kind, waste.line) == ("validation", found.line_of("# read"))
