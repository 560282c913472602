"""A saved notebook as a TARGET."""

import json
import os
import sys

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from IPython import get_ipython
from IPython.core.inputtransformer2 import TransformerManager

from dsource import DsourceError
from dsource.cli.main import main
from dsource.cli.scripts import notebooks
from dsource.cli.scripts.cell_lines import on_typed_lines
from dsource.cli.scripts.loading import load_object
from dsource.cli.target import load_target
from dsource.explain import quote_line

MODEL = """\
import keras, numpy as np, tensorflow as tf
x, y = np.random.default_rng(0).random((32, 4), "float32"), np.arange(32) % 2
model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2, "softmax")])
model.compile("sgd", "sparse_categorical_crossentropy")
"""


def code(source, *tags):
    return {"cell_type": "code", "metadata": {"tags": tags}, "source": source.splitlines(keepends=True)}


def write(folder, *cells):
    """Write a notebook whose first cell is a title, so that the given ones are cells 2, 3 and so on."""
    cells = [code(cell) if isinstance(cell, str) else cell for cell in cells]
    path = folder / "train.ipynb"
    path.write_text(json.dumps({"nbformat": 4, "cells": [{"cell_type": "markdown", "source": "# Title"}, *cells]}))
    return path


def run(*arguments):
    return CliRunner().invoke(main, [str(argument) for argument in arguments])


def test_a_finding_names_the_cell_and_the_line_as_typed(tmp_path):
    pipeline = """
%%time
!echo one \\
    two
data = tf.data.Dataset.from_tensor_slices((x, y))
data = data.shuffle(32).cache()
data = data.map(lambda a, b: (a if tf.size(a) > 0 else -a, b)).batch(8)
"""
    path = write(tmp_path, MODEL, pipeline, "model.fit(data, epochs=2)")
    page, saved = tmp_path / "page.html", tmp_path / "check.json"
    result = run("check", path, "--json", saved, "--html", page)

    assert result.exit_code == 1, result.output
    [finding] = json.loads(saved.read_text())["findings"]
    assert (finding["file"], finding["line"]) == (f"{path}:cell 3", 6)
    assert finding["source"] == "data = data.shuffle(32).cache()"
    assert ">train.ipynb, cell 3, line 6<" in page.read_text()
    assert "train.ipynb, cell 3, line 6" in " ".join(result.stdout.split())


def test_magics_shell_lines_and_await_work_as_under_ipython(tmp_path, guard):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "a.txt").touch()
    path = write(
        tmp_path,
        "%matplotlib inline\n%load_ext autoreload\n%load_ext dsource\nimport matplotlib.pyplot as plt",
        "plt.plot([1])\nplt.show()\ndisplay(plt.gcf())\nplt.close()\nlen?",
        {"cell_type": "raw", "source": "not Python"},
        "%%writefile data/b.txt\ntext",
        "%cd data\nname = 'c'\n!touch {name}.txt\nfiles = !ls",
        "import argparse, asyncio\nparser = argparse.ArgumentParser()\nparser.add_argument('--rate')",
        "rate = await asyncio.sleep(0, parser.parse_args().rate)",
        code("from google.colab import drive", "skip-execution"),
        code("1 / 0", "raises-exception"),
        "found = (list(files), rate)",
    )
    assert load_object(f"{path}:found", ("--rate", "3")) == (["a.txt", "b.txt", "c.txt"], "3")
    assert (tmp_path / "data" / "b.txt").read_text() == "text\n"


@pytest.mark.parametrize(
    ("cell", "line"),
    [
        ("\n\nmodel.fit(x, y)", 3),
        ("%%time\n\nh = model.fit(x, y)", 3),
        ("%%capture\n%%time\nmodel.fit(x, y)", 3),
        ("%%timeit -n1 -r1\nmodel.fit(x, y)", 2),
        ("a = 1\n%time h = model.fit(x, y)", 2),
        ("%%dsource profile\nmodel.fit(x, y)", 2),
    ],
)
def test_fit_is_found_on_its_line_under_any_magic(tmp_path, guard, cell, line):
    path = write(tmp_path, "%load_ext dsource\n" + MODEL, cell)
    typed = cell.splitlines()[line - 1]
    assert quote_line(*load_target(str(path), {}, ()).fit_call) == f"  {path}, cell 3, line {line}\n    {typed}"


def test_nothing_runs_after_fit_and_nothing_is_left_behind(tmp_path, monkeypatch):
    home, project = tmp_path / "home", tmp_path / "project"
    home.mkdir()
    project.mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("IPYTHONDIR", str(home))
    fit = "%%capture\ntry:\n    model.fit(x, y)\nfinally:\n    model.save('best.keras')"
    path = write(project, MODEL, fit, "!touch later\nopen('later.txt', 'w')")
    before = (path.read_bytes(), os.getcwd(), sys.argv, sys.modules["__main__"], get_ipython())  # noqa: PTH109

    result = run("show", path, "-o", tmp_path / "grid.png")

    assert result.exit_code == 0, result.output
    assert list(project.iterdir()) == [path]
    assert [file for file in home.rglob("*") if "matplotlib" not in str(file) and file.is_file()] == []
    assert (path.read_bytes(), os.getcwd(), sys.argv, sys.modules["__main__"], get_ipython()) == before  # noqa: PTH109


def test_a_notebook_runs_once_for_its_data_and_its_model(tmp_path, guard):
    path = write(tmp_path, MODEL, "!echo ran >> runs", "model.fit(x, y)", "late = 1")
    assert load_target(str(path), {}, ()).model is load_object(f"{path}:model")
    assert (tmp_path / "runs").read_text() == "ran\n"


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("\nfrom google.colab import drive", ["cell 2, line 2\n    from google.colab import drive", "Only Colab"]),
        ("%%capture\na = 1\nb = a / 0", ["ZeroDivisionError", "cell 2, line 3\n    b = a / 0"]),
        ("a = 1\n%tensorflow_version 2.x", ["not found", "cell 2, line 2\n    %tensorflow_version 2.x"]),
        ("%%time\na = 1\nb = = 2", ["SyntaxError: invalid syntax\n", "cell 2, line 3\n    b = = 2"]),
        ("if 1:\n    a = 1\n  b = 2", ["IndentationError", "cell 2"]),
        ("raise SystemExit(3)", ["called sys.exit(3) without calling Model.fit"]),
        ("a = 1", ["ended without calling Model.fit"]),
    ],
)
def test_an_error_names_its_cell(tmp_path, cell, expected):
    result = run("show", write(tmp_path, cell))
    assert result.exit_code == 2
    assert [text for text in expected if text not in result.stderr] == [], result.stderr


def test_format_3_with_a_byte_order_mark_is_read(tmp_path):
    cells = [{"cell_type": "heading", "source": "Title"}, {"cell_type": "code", "input": ["a = 'é'\r\n", "b = 2"]}]
    path = tmp_path / "old.ipynb"
    path.write_text(json.dumps({"nbformat": 3, "worksheets": [{"cells": cells}]}, ensure_ascii=False), "utf-8-sig")
    assert notebooks.read_cells(path) == [(f"{path}:cell 2", "a = 'é'\nb = 2", False)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not JSON"),
        ('{"cells": [\n<<<<<<< HEAD', "not JSON: .* line 2"),
        ("[]", "no notebook's cells"),
        ('{"cells": [{"cell_type": "code", "source": 3}]}', "no notebook's cells"),
        ('{"cells": [], "metadata": {"kernelspec": {"language": "R"}}}', "a notebook in R"),
        (" " * 101, "the limit for a notebook"),
    ],
)
def test_a_file_that_cannot_run_is_refused(tmp_path, monkeypatch, text, message):
    monkeypatch.setattr(notebooks, "MAX_BYTES", 100)
    (tmp_path / "bad.ipynb").write_text(text)
    with pytest.raises(DsourceError, match=message):
        notebooks.read_cells(tmp_path / "bad.ipynb")


PIECES = ["", "  ", "# note", "!ls", "!ls \\\n  -a \\\n  -l", "b = %pwd", "c = 1 + \\\n  2", 'd = """\n\n!no\n"""']


@given(st.lists(st.sampled_from(PIECES), max_size=6))
def test_python_stays_on_its_line(pieces):
    typed = "\n".join([*pieces, "last = 1"])
    transformed = TransformerManager().transform_cell(typed)
    aligned = on_typed_lines(transformed, typed)
    assert aligned.splitlines().index("last = 1") == typed.count("\n")
    assert aligned.split() == transformed.split()
