"""The one patcher, and finding what the user's code holds."""

import importlib
import sys
import types

import numpy as np
import tensorflow as tf

from dsource.patches import SharedPatch, patched
from dsource.pipeline.tfdata.dataflow import has_other_readers
from dsource.pipeline.tfdata.stage import read_pipeline
from dsource.variables import reachable


def test_a_shared_patch_waits_for_its_import_and_lasts_until_the_last_block_ends(tmp_path, monkeypatch):
    (tmp_path / "late_library.py").write_text("depth = 0\n")
    monkeypatch.syspath_prepend(tmp_path)

    def deepen():
        module = sys.modules["late_library"]
        return patched(module, "depth", module.depth + 1)

    patch = SharedPatch(deepen, once_imported="late_library")
    with patch.applied():
        assert "late_library" not in sys.modules
    with patch.applied():
        with patch.applied():
            library = importlib.import_module("late_library")
        assert library.depth == 1
    assert library.depth == 0
    del sys.modules["late_library"]


def test_what_a_function_holds_is_reached_but_not_a_librarys_own():
    generator = np.random.default_rng()
    settings = types.SimpleNamespace(parts=[types.SimpleNamespace(generator=generator)])
    held = {id(each) for each in reachable([lambda: (settings, np.random)])}
    assert id(generator) in held
    assert id(np.random.get_state.__self__) not in held


def test_a_caches_other_reader_is_found_in_the_callers_variables():
    cached = tf.data.Dataset.range(100).cache()
    root = read_pipeline(cached.take(5))
    assert not has_other_readers(root, root.inputs[0])
    _splits = {"train": cached.skip(5).batch(2).prefetch(1)}
    assert has_other_readers(root, root.inputs[0])
