"""Whole commands on scripts with loops of their own."""

import json
import shutil

import pytest

COMPILED = """
import torch
model = torch.compile(torch.nn.Linear(2, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for epoch in range(1000):
    for x in torch.utils.data.DataLoader(torch.ones(20, 2), 8):
        model(x).sum().backward()
        optimizer.step()
"""
TWO_LOADERS = """
held_out = [np.full((4, 2), np.nan, "float32")] * 3
def evaluate():
    for batch in held_out:
        print(np.mean(batch))
for epoch in range(50):
    for batch in batches:
        optax.apply_updates(batch)
    evaluate()
open("best.keras", "w").close()
"""


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
def test_a_compiled_loop_with_a_short_last_batch(project):
    pytest.importorskip("torch")
    done = project.run(COMPILED, "profile t.py --duration 1s --json -")
    assert (done.status, done.changed) == (0, set()), done.stderr
    report = json.loads(done.stdout)
    assert report["fits"][0]["steps"] == 3000
    assert "compile" in [row["part"] for row in report["account"]]
    assert "recompile" not in [waste["kind"] for waste in report["waste"]]


def test_check_takes_the_validation_data_of_a_loop(project):
    done = project.run(TWO_LOADERS, "check t.py --json -")
    [finding] = [each for each in json.loads(done.stdout)["findings"] if each["code"] == "non-finite"]
    assert ("eval" in finding["message"], done.changed) == (True, set())


@pytest.mark.parametrize(
    ("command", "outputs"), [("show t.py --output x.png", {"x.png"}), ("check t.py:batches", set())]
)
def test_other_commands_change_only_their_outputs(project, command, outputs):
    done = project.run(TWO_LOADERS, command)
    assert (done.status in (0, 1), done.changed) == (True, outputs), done.stderr


def test_a_loop_over_row_numbers_has_an_account_but_no_data_to_check(project):
    script = "for step in range(900):\n    optax.apply_updates(np.ones((4, 2))[step % 4])"
    assert json.loads(project.run(script).stdout)["fits"][0]["steps"] == 900
    refused = project.run(script, "check t.py")
    assert (refused.status, "t.py:NAME" in refused.stderr) == (2, True)
