import csv
import json
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from dsource.cli.main import main

WRONG_ROW = 40


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    """A spreadsheet's export, in which `churned` follows the town and `price` the income, apart from one row."""
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    lines = ["Customers", "", "id;income;age;town;note;churned;price"]
    while len(lines) < 200:
        income, town = rng.uniform(2e4, 9e4), rng.integers(4)
        churned = ["no", "yes"][int(town > 1) != (len(lines) + 1 == WRONG_ROW)]
        cells = [len(lines), f"{income:.2f}".replace(".", ","), rng.choice(["", 30, 50]), "abcd"[town]]
        lines.append(";".join(map(str, [*cells, f"call {rng.integers(999)}", churned, int(3 * income)])))
    Path("d.csv").write_text("\n".join(lines))


def run(line):
    result = CliRunner().invoke(main, line.split())
    assert result.exit_code == 0, result.output
    return result


def test_score_says_what_it_read_and_names_the_row_of_a_wrong_label():
    result = run("score d.csv --set label_key=churned -n 2")
    assert result.stderr.startswith("Read a table: 197 train. Features: income, age, price (number); town (category)")
    with Path("dsource-scores.csv").open() as file:
        assert next(csv.DictReader(file))["name"] == f"d.csv row {WRONG_ROW}"


def test_a_quantity_is_learned_and_a_run_keeps_its_scales():
    flags = "--widths 16 --seed 1 --batch-size 16 --output run --json -"
    assert json.loads(run(f"train d.csv --set label_key=price {flags}").stdout)["metrics"]["mae"] < 0.3
    scales = json.loads(Path("run/run.json").read_text())["data"]["scales"]
    with Path("d.csv").open("a") as file:
        file.write("\n999;1000,5;30;a;call;no;3000")
    run("train d.csv --output run --resume --epochs 6")
    assert json.loads(Path("run/run.json").read_text())["data"]["scales"] == scales
    Path("d.csv").write_text(Path("d.csv").read_text().replace(";d;", ";e;"))
    assert "column 'town' had" in CliRunner().invoke(main, ["score", "d.csv", "--model", "run"]).stderr
