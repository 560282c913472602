"""`tune --apply` as a user runs it, with no stand-in for the clock, the guard or the proofs."""

import json
import subprocess
import sys

import pytest

SCRIPT = """\
import time
import torch

class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, index):
        time.sleep(0.03)
        return torch.tensor([index / 24])

torch.manual_seed(0)
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
loader = torch.utils.data.DataLoader(Rows(), batch_size=2)
for epoch in range(2):
    for batch in loader:
        optimizer.zero_grad()
        (model(batch) - batch).square().mean().backward()
        optimizer.step()
open("weights.txt", "w").write(str([weight.item() for weight in model.parameters()]))
"""


def test_the_patched_script_trains_the_same_weights(tmp_path):
    pytest.importorskip("torch")
    script, weights = tmp_path / "train.py", tmp_path / "weights.txt"
    script.write_text(SCRIPT)

    def python(*arguments):
        return subprocess.check_output([sys.executable, *arguments], cwd=tmp_path)

    python("train.py")
    trained = weights.read_text()
    weights.write_text("mine")
    options = ["--apply", "--duration", "15s", "--timeout", "5m", "--json", "-"]
    report = json.loads(python("-m", "dsource", "tune", "train.py", *options))
    assert report["applied"], report
    assert weights.read_text() == "mine"
    (new_line,) = set(script.read_text().splitlines()) - set(SCRIPT.splitlines())
    assert new_line.startswith("loader = ") and "num_workers=" in new_line
    python("train.py")
    assert weights.read_text() == trained
