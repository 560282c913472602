"""Giving recorded stacks to stages and lines."""

import threading

import pytest

from dsource.pipeline.python.stacks import Stack
from dsource.pipeline.python.stage import Code, PythonStage
from dsource.profiling.probes.python.attribution import attribute, parts_of
from dsource.profiling.probes.python.recording import Recording

GET = Code("/env/site-packages/lib/map.py", 1, "Map.__getitem__")
NEXT = Code("/env/site-packages/lib/pool.py", 1, "Pool.__next__")
RESIZE = Code("/env/site-packages/PIL/Image.py", 1, "Image.resize")
WAIT = Code(threading.__file__, 1, "Condition.wait")
LOAD = Code("/project/data.py", 1, "load")

SOURCE = PythonStage(kind="dataset", name="source", dataset=None)
FIRST = PythonStage(kind="map", name="first", dataset=None, inputs=(SOURCE,), code=frozenset([GET]))
SECOND = PythonStage(kind="map", name="second", dataset=None, inputs=(FIRST,), code=frozenset([GET]))
ROOT = PythonStage(kind="workers", name="workers", dataset=None, inputs=(SECOND,), code=frozenset([NEXT]))


def samples(*threads, cpu_share=0.5, pauses=()):
    """Each thread is seen at the times 0, 1 and 2 in the same functions, which are listed innermost first."""
    stacks = []
    for moment in range(3):
        for number, functions in enumerate(threads):
            stacks.append(Stack(1, number, moment, moment * cpu_share, tuple((code, 7) for code in functions)))
    return attribute(ROOT, Recording(stacks, 2, list(pauses)))


@pytest.mark.parametrize(("depth", "name"), [(1, "second"), (2, "first")])
def test_stages_that_share_their_code_are_told_apart_by_depth(depth, name):
    assert {sample.stage.name for sample in samples([RESIZE, *[GET] * depth])} == {name}


def test_a_library_that_waits_for_its_workers_does_no_work():
    assert samples([WAIT, NEXT], [WAIT]) == []
    assert [sample.seconds for sample in samples([NEXT], cpu_share=0.25)] == [0.25, 0.25]


def test_the_users_wait_counts_only_if_nobody_is_seen_working():
    assert len(samples([WAIT, LOAD, GET])) == 2
    assert {sample.thread[1] for sample in samples([WAIT, LOAD], [RESIZE, LOAD])} == {1}


def test_parts_are_the_users_lines_or_else_a_librarys_functions():
    parts = parts_of(samples([RESIZE, LOAD, GET], [RESIZE, LOAD, GET], [RESIZE, GET]), by_cpu=False)
    assert [(part.kind, part.file, part.line) for part in parts] == [("line", LOAD.file, 7), ("op", None, None)]
    assert (parts[1].name, parts[1].share) == ("PIL.Image.resize", pytest.approx(1 / 3))


def test_samples_within_a_pause_are_marked():
    assert [sample.is_paused for sample in samples([LOAD], pauses=[(0, 1.5)])] == [True, False]


def test_cpu_time_seen_at_a_librarys_lock_goes_to_the_work_before_it(tmp_path):
    file = tmp_path / "site-packages" / "pool.py"
    file.parent.mkdir()
    file.write_text("with self._lock:\n")
    loading, at_lock = ((LOAD, 7), (GET, 7), (GET, 7)), ((Code(str(file), 1, "Pool.acquire"), 1), (GET, 7))
    stacks = [Stack(1, 0, moment, moment / 2, frames) for moment, frames in enumerate([loading, loading, at_lock])]
    found = attribute(ROOT, Recording(stacks, 2, []))
    assert [(sample.stage, sample.cpu_seconds) for sample in found] == [(FIRST, 0.5), (FIRST, 0.5)]
