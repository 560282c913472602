"""Operations on source text. Nothing here runs a pipeline."""

import ast
import os
import shutil
import subprocess
import textwrap
from pathlib import Path

import pytest

from dsource import DsourceError
from dsource.cells import typed_lines
from dsource.profiling.tuning.source import operations as ops
from dsource.profiling.tuning.source.draft import Draft, Sources
from dsource.profiling.tuning.source.operations import Call, CannotWrite
from dsource.profiling.tuning.source.patch import FileChange, Patch

FILE = "/project/train.py"
AHEAD = ".prefetch(tf.data.AUTOTUNE)"
WORKERS = {"values": {"num_workers": 8, "persistent_workers": True}, "present": {"num_workers": 0}}


def calls(text):
    """Each call by its name, and by `name2` and so on for later ones, placed as Python places them."""
    found = {}
    nodes = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Call)]
    for node in sorted(nodes, key=lambda node: (node.end_lineno, node.end_col_offset)):
        name = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
        key = next(key for key in (name, *(f"{name}{n}" for n in range(2, 9))) if key not in found)
        found[key] = Call(FILE, node.lineno, name, (node.end_lineno, node.end_col_offset))
    return found


def edited(text, make, unrun=()):
    content = text if isinstance(text, bytes) else textwrap.dedent(text).encode()
    at = calls(content)
    draft = Draft(Sources({FILE: content}), lambda: [call for name, call in at.items() if name not in unrun])
    for operation in make(at):
        draft.carry_out(operation)
    (change,) = draft.patch().changes
    ast.parse(change.after)
    return change.after if isinstance(text, bytes) else change.after.decode()


def same(found, expected):
    assert found == textwrap.dedent(expected)


def after(name, code, **more):
    return lambda at: [ops.Insert(call=at[name], code=code, **more)]


def move(name, *across, is_ahead):
    def make(at):
        to = at[across[0] if is_ahead else across[-1]]
        return [ops.Move(call=at[name], to=to, is_ahead=is_ahead, across=tuple(at[each] for each in across))]

    return make


def workers(at):
    positional = ("dataset", "batch_size", "num_workers")
    return [ops.SetArguments(call=at["Loader"], positional=positional, only_with="num_workers", **WORKERS)]


def test_a_call_joins_a_vertical_chain_and_comments_stay_on_their_lines():
    text = """
        ds = (
            source()  # all files
            .map(decode)  # slow
            # in eights
            .batch(8)  # last
        )
    """
    found = edited(text, lambda at: [*after("map", ".cache()")(at), *after("batch", ".repeat()")(at)])
    same(
        found, text.replace("slow\n", "slow\n            .cache()\n").replace("last\n", "last\n            .repeat()\n")
    )


def test_a_moved_call_takes_its_comments_along():
    text = """
        ds = (
            source()
            # to floats
            .map(scale)  # cheap
            .batch(8)  # last
        )
    """
    expected = """
        ds = (
            source()
            .batch(8)  # last
            # to floats
            .map(scale)  # cheap
        )
    """
    same(edited(text, move("map", "batch", is_ahead=False)), expected)


def test_calls_of_one_name_on_one_line_are_told_apart_after_wide_characters():
    found = edited("ds = source('größe').map(a).map(b)\n", after("map", ".cache()"))
    assert found == "ds = source('größe').map(a).cache().map(b)\n"


@pytest.mark.parametrize(
    "content",
    [
        b"import os\r\nif os:\r\n\tds = source().map(f)\r\n",
        b"# coding: latin-1\nimport os\nds = source('\xe9').map(f)",
        b"\xef\xbb\xbfimport os\nds = source().map(f)\n",
        b"import os\nds = source() \\\n    .map(f)\n\x0c\n",
    ],
)
def test_encoding_and_line_endings_are_kept(content):
    newline = b"\r\n" if b"\r" in content else b"\n"
    gap = b" \\\n    " if b"\\" in content else b""
    expected = content.replace(b"(f)", b"(f)" + gap + AHEAD.encode())
    expected = expected.replace(b"import os", b"import os" + newline + b"import tensorflow as tf")
    assert edited(content, after("map", AHEAD)) == expected


@pytest.mark.parametrize(
    ("head", "name"),
    [
        ("import tensorflow", "tensorflow.data.AUTOTUNE"),
        ("import tensorflow.compat.v2 as T", "T.data.AUTOTUNE"),
        ("from tensorflow import data as tfd", "tfd.AUTOTUNE"),
        ("import tensorflow as tf\nAUTO = tf.data.experimental.AUTOTUNE", "AUTO"),
        ("import tensorflow as tf\nAUTO = tf.data.AUTOTUNE\nAUTO = 1", "tf.data.AUTOTUNE"),
    ],
)
def test_new_code_uses_the_files_own_names(head, name):
    text = f"{head}\ndef build():\n    return source().map(f)\n"
    assert edited(text, after("map", AHEAD)) == text.replace("(f)", f"(f).prefetch({name})")


def test_a_shadowed_import_is_not_used():
    found = edited("from tensorflow import data\ndef build(data, tf):\n    return data.map(f)\n", after("map", AHEAD))
    assert "import tensorflow as tf_2\n" in found
    assert ".prefetch(tf_2.data.AUTOTUNE)" in found


def test_a_statement_moves_past_a_condition_with_its_comment():
    text = """
        def build(training):
            ds = source()
            if training:
                ds = ds.shuffle(len(ds))
            # The slow part.
            ds = ds.map(decode)  # JPEG
            return ds.batch(8)
    """
    expected = """
        def build(training):
            ds = source()
            # The slow part.
            ds = ds.map(decode)  # JPEG
            if training:
                ds = ds.shuffle(len(ds))
            return ds.batch(8)
    """
    same(edited(text, move("map", "shuffle", is_ahead=True)), expected)


def test_a_variable_that_only_held_the_moved_call_goes():
    text = "def build():\n    raw = source()\n    scaled = raw.map(f)  # floats\n    return scaled.batch(8)\n"
    expected = "def build():\n    raw = source()\n    # floats\n    return raw.batch(8).map(f)\n"
    assert edited(text, move("map", "batch", is_ahead=False)) == expected


def test_a_call_moves_out_of_a_helper():
    text = "def rows():\n    return source().map(f)\ndef build():\n    return rows().batch(8)\n"
    expected = "def rows():\n    return source()\ndef build():\n    return rows().batch(8).map(f)\n"
    assert edited(text, move("map", "batch", is_ahead=False)) == expected


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("a = source().map(f)\ntrain = a.batch(8)\nshow(a)\n", "line 3 uses `a` too"),
        ("a = source().map(f)\nshow(a)\na = a.batch(8)\n", "line 2 uses `a` too"),
        ("def look():\n    return a\na = source().map(f)\nb = a.batch(8)\n", "line 2 uses `a` too"),
        ("a = source().map(f)\nif x:\n    a = a.filter(g)\na = a.batch(8)\n", "line 3 uses `a` too"),
        ("a = source()\nif x:\n    a = a.map(f)\na = a.batch(8)\n", "only on a condition"),
        ("a = source().map(f)\nf = g\na = a.batch(8)\n", "`f`, which is set on line 2"),
        ("def rows(f):\n    return source().map(f)\nb = rows(g).batch(8)\n", "`f`, which is not the same"),
    ],
)
def test_an_unsafe_move_is_refused(text, reason):
    with pytest.raises(CannotWrite, match=reason):
        edited(text, move("map", "batch", is_ahead=False))


@pytest.mark.parametrize("stage", ["ds.map(noise)", "augmented(ds)"])
def test_no_cache_follows_a_stage_that_a_flag_would_add(stage):
    text = f"ds = source().filter(f)\nif flag:\n    ds = {stage}\nds = ds.batch(8)\n"

    def cache(name):
        return lambda at: after(name, ".cache()", stores=(at["source"], at[name]))(at)

    with pytest.raises(CannotWrite, match="on line 3 did not run"):
        edited(text, cache("batch"), unrun=("map", "augmented"))
    assert ".filter(f).cache()" in edited(text, cache("filter"), unrun=("map", "augmented"))


def test_a_loaders_own_attributes_are_read_before_the_new_stage():
    text = "ds = load(path, batch_size=SIZE)\nnames = ds.class_names\nfit(ds)\n"
    found = edited(text, after("load", ".cache().batch(TAKEN)", takes=("batch_size", "32")))
    assert found == "ds = load(path, batch_size=None)\nnames = ds.class_names\nds = ds.cache().batch(SIZE)\nfit(ds)\n"
    with pytest.raises(CannotWrite, match="does not return just the data set"):
        edited("train, test = load(path)\n", after("load", ".cache()"))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Loader(rows)", "Loader(rows, num_workers=8, persistent_workers=True)"),
        ("Loader(rows, 4, 0)", "Loader(rows, 4, 8, persistent_workers=True)"),
        (
            "Loader(\n    rows,  # all\n)",
            "Loader(\n    rows,  # all\n    num_workers=8,\n    persistent_workers=True,\n)",
        ),
        ("N = 0\nLoader(rows, num_workers=N)", "N = 8\nLoader(rows, num_workers=N, persistent_workers=N > 0)"),
        (
            "N = 0\nLoader(rows, num_workers=N)\nother(N)",
            "N = 0\nLoader(rows, num_workers=8, persistent_workers=True)\nother(N)",
        ),
        (
            "p.add_argument('--num-jobs', default=0)\nLoader(rows, num_workers=a.num_jobs)",
            "p.add_argument('--num-jobs', default=8)\n"
            "Loader(rows, num_workers=a.num_jobs, persistent_workers=a.num_jobs > 0)",
        ),
        (
            "o = {'num_workers': 0}\nLoader(rows, **o)",
            "o = {'num_workers': 8}\nLoader(rows, **o, persistent_workers=True)",
        ),
    ],
)
def test_a_setting_is_changed_where_it_is_defined(text, expected):
    assert edited(text, workers) == expected


def test_an_argument_that_needs_workers_allows_for_none():
    def prefetch(at):
        more = {"positional": ("dataset", "num_workers"), "only_with": "num_workers"}
        return [ops.SetArguments(call=at["Loader"], values={"prefetch_factor": 8}, **more)]

    assert edited("Loader(rows, jobs)", prefetch) == "Loader(rows, jobs, prefetch_factor=8 if jobs > 0 else None)"


def test_a_setting_from_elsewhere_is_not_overridden():
    with pytest.raises(CannotWrite, match=r"given as `config\.jobs`"):
        edited("Loader(rows, num_workers=config.jobs)", workers)


@pytest.mark.parametrize(
    ("function", "code", "expected"),
    [
        ("f", "lambda *key: FUNCTION(*key).batch(2)", "lambda *key: f(*key).batch(2)"),
        ("lambda p: read(p)", "lambda *key: FUNCTION(*key).batch(2)", "lambda p: read(p).batch(2)"),
        ("lambda x, y: y == x.y", "lambda a, b: FUNCTION(b, a['n'])", "lambda a, b: a['n'] == b.y"),
        ("lambda x: x + batch", "lambda batch: FUNCTION(batch)", "lambda batch_2: batch_2 + batch"),
    ],
)
def test_a_function_is_wrapped_without_capturing_names(function, code, expected):
    found = edited(f"ds.map({function})", lambda at: [ops.WrapFunction(call=at["map"], code=code)])
    assert found == f"ds.map({expected})"


@pytest.mark.parametrize(("shape", "expected"), [("[H, W]", "[-1, H, W]"), ("SHAPE", "[-1, *SHAPE]")])
def test_a_shape_keeps_its_own_expressions(shape, expected):
    found = edited(f"reshape(x, {shape})", lambda at: [ops.PrependSize(call=at["reshape"], size="-1")])
    assert found == f"reshape(x, {expected})"


def test_a_cell_keeps_its_magics():
    cell = "notes.ipynb:cell 2"
    typed_lines[cell] = ["%%time", "ds = source().map(f)"]
    try:
        draft = Draft(Sources({}))
        draft.carry_out(ops.Insert(call=Call(cell, 2, "map"), code=".cache()"))
    finally:
        del typed_lines[cell]
    assert draft.patch().has_cells
    assert draft.patch().changes[0].after == b"%%time\nds = source().map(f).cache()\n"


@pytest.fixture
def patch(tmp_path):
    (tmp_path / "my data").mkdir()
    changes = (
        FileChange(
            str(tmp_path / "my data" / "a.py"), b"a = '\xe9'\r\nb = 1\r\n", b"a = '\xe9'\r\nb = 2\r\n", "latin-1"
        ),
        FileChange(str(tmp_path / "b.py"), b"\x0c\nc = 1", b"\x0c\nc = 2", "utf-8"),
    )
    for change in changes:
        Path(change.file).write_bytes(change.before)
    return Patch(changes)


def contents(patch):
    return [Path(change.file).read_bytes() for change in patch.changes]


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_git_applies_the_diff(patch, tmp_path):
    subprocess.run(["git", "apply"], input=patch.diff(tmp_path), cwd=tmp_path, check=True, capture_output=True)
    assert contents(patch) == [change.after for change in patch.changes]
    assert "'é'" in patch.diff_text(tmp_path)
    assert patch.folder(tmp_path / "my data") == tmp_path


def test_applying_keeps_permissions(patch):
    Path(patch.changes[0].file).chmod(0o751)
    patch.apply()
    assert contents(patch) == [change.after for change in patch.changes]
    assert Path(patch.changes[0].file).stat().st_mode & 0o777 == 0o751


@pytest.mark.parametrize("reason", ["changed during the search", "read-only"])
def test_no_file_is_written_if_one_cannot_be(patch, tmp_path, monkeypatch, reason):
    last = Path(patch.changes[-1].file)
    if reason == "read-only":
        monkeypatch.setattr(os, "access", lambda path, _: path != last)  # The superuser may write to any file.
    else:
        last.write_bytes(b"c = 3")
    before, files = contents(patch), set(tmp_path.rglob("*"))
    with pytest.raises(DsourceError, match=reason):
        patch.apply()
    assert (contents(patch), set(tmp_path.rglob("*"))) == (before, files)
