import csv

import numpy as np
import pytest

from dsource.models.scoring.checkpoints import spread
from dsource.models.scoring.table import Result, Scores


def written(scores, path, by="loss"):
    scores.write_csv(path, by)
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def test_rows_are_ranked_with_broken_scores_first_and_ties_in_order(tmp_path):
    scores = Scores(np.array([1.0, 3.0, np.nan, 3.0]), np.array([9.0, np.inf, 0.5, 1e-9]))
    rows = written(scores, tmp_path / "s.csv")
    assert list(rows[0].items()) == [("rank", "1"), ("index", "2"), ("loss", "nan"), ("self_influence", "0.5")]
    assert [row["index"] for row in rows] == ["2", "1", "3", "0"]
    assert [row["index"] for row in written(scores, tmp_path / "s.csv", "self-influence")] == ["1", "0", "2", "3"]


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        ("cats/1.png", "cats/1.png"),
        ("12.png", "12.png"),
        ('a,"b"\nc', 'a,"b"\nc'),
        ("\x1b]0;title\x07\rgnp.exe", "\\x1b]0;title\\x07\\rgnp.exe"),
        ("кошка.png", "кошка.png"),
        ("caf\udce9.png", "caf\\xe9.png"),
        *((name, f"'{name}") for name in ("=1+1", "+x", "-x", "@x", " =x", "\tx", "007", "1e5", "3/4", "TRUE")),
    ],
)
def test_names_stay_text_in_a_spreadsheet(tmp_path, name, cell):
    scores = Scores(np.ones(1), -np.ones(1), np.array([[0, 1]]), names=[name], class_names=["=cat", "1"])
    (row,) = written(scores, tmp_path / "s.csv")
    assert (row["name"], row["label"], row["predicted"], row["self_influence"]) == (cell, "'=cat", "1", "-1.0")
    assert (tmp_path / "s.csv").read_bytes().startswith(b"\xef\xbb\xbf") == (not cell.isascii())


def test_names_cannot_steer_a_terminal():
    rows = list(Scores(np.ones(1), np.ones(1), names=["\x1b[2J[b]"]).rows("loss"))
    counts = {"examples": 1, "checkpoints": 1, "trained_epochs": 0, "not_finite": 0}
    assert "\\x1b[2J[b]" in Result(by="loss", top=rows, csv_file="s.csv", picture_file=None, **counts).to_text()


def test_many_checkpoints_are_thinned_evenly():
    assert spread(range(1, 4)) == [1, 2, 3]
    assert spread(range(1, 41)) == list(range(4, 41, 4))
